/* AVX-512 without VNNI, as on Skylake. Its three 256-bit integer ports suit the AVX2 tile. */
#define LANES 16
#define FLOAT_VECTORS 4
#define TILE "tile_avx2.h"
#define COLS 16
#define BAND_BYTES 460000
#include "engine.h"
