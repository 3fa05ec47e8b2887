/* Arm with the dot-product instructions: Neoverse N1 (Graviton 2), Apple M1 and later. */
#define LANES 4
#define REGISTERS 32
#define DOT_PRODUCT 1
#define BAND_BYTES 460000

#include "../tiles/sdot.h"

#include "../engine.h"
