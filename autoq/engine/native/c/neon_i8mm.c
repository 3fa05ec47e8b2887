/* Arm with the int8 matrix instructions too: Neoverse V1 (Graviton 3), Apple M2 and later. */
#define RUN 8
#include "neon_dot.c"
