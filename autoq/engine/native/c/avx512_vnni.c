/* AVX-512 with VNNI: Cascade Lake and later, and Zen 4 and later. A tile has 24 accumulators. */
#define VNNI
#define LANES 16
#define FLOAT_VECTORS 4
#define TILE "tile_vnni.h"
#define COLS 64
#define BAND_BYTES 460000
#include "engine.h"
