/* This target's packing of weights alone, compiled for any CPU of the platform, so that any can export for it. */
#pragma GCC diagnostic ignored "-Wunused-function"
#define PACKING_ONLY
#include "../targets/avx512_vnni.c"
