/* VNNI on 256-bit vectors, as on Alder Lake. */
#define VNNI
#define LANES 8
#define FLOAT_VECTORS 2
#define TILE "tile_vnni.h"
#define COLS 16
#define BAND_BYTES 460000
#include "engine.h"
