/* x86 with AVX2 and no more, such as Haswell and Zen 1 to 3. */
#define LANES 8
#define REGISTERS 16
#define DOT_PRODUCT 0
#define BAND_BYTES 300000

#include "../tiles/maddubs.h"

#include "../engine.h"
