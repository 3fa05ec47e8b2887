/* AVX-512 without VNNI, as on Skylake. */
#define LANES 16
#define REGISTERS 32
#define DOT_PRODUCT 0
#define BAND_BYTES 460000

#include "../tiles/maddubs.h"

#include "../engine.h"
