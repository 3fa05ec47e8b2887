/* x86 with AVX2 and no more, such as Haswell and Zen 1 to 3. */
#define LANES 8
#define FLOAT_VECTORS 2
#define TILE "tile_avx2.h"
#define COLS 16
#define BAND_BYTES 300000
#include "engine.h"
