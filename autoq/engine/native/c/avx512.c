/* AVX-512 without VNNI, as on Skylake. */
#define LANES 16
#define FLOAT_VECTORS 4
#define TILE "tile_avx2.h"
#ifdef __AVX512BW__
#define COLS 32
#else /* as the tests build it on a CPU with AVX2 alone */
#define COLS 16
#endif
#define BAND_BYTES 460000
#include "engine.h"
