/* Arm with the dot-product instructions: Neoverse N1 (Graviton 2), Apple M1 and later. A tile has 24 accumulators. */
#define LANES 4
#define FLOAT_VECTORS 4
#define TILE "tile_neon.h"
#define COLS 16
#define BAND_BYTES 460000
#include "engine.h"
