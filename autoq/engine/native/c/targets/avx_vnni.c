/* VNNI on 256-bit vectors, as on Alder Lake. */
#define LANES 8
#define REGISTERS 16
#define DOT_PRODUCT 1
#define BAND_BYTES 460000

#include "../tiles/vnni.h"

#include "../engine.h"
