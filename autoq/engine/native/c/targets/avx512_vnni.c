/* AVX-512 with VNNI: Cascade Lake and later, and Zen 4 and later. */
#define LANES 16
#define REGISTERS 32
#define DOT_PRODUCT 1
#define BAND_BYTES 460000

#include "../tiles/vnni.h"

#include "../engine.h"
