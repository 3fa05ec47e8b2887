/* Arm with the int8 matrix instructions too: Neoverse V1 (Graviton 3), Apple M2 and later. */
#define LANES 4
#define REGISTERS 32
#define DOT_PRODUCT 1
#define BAND_BYTES 460000

#include "../tiles/smmla.h"

#include "../engine.h"
