/* Weights laid out for an exact uint8 x int8 multiply on x86 CPUs without VNNI.
 *
 * vpmaddubsw yields 16-bit sums, and the usual kernels widen every one of them, which takes
 * a second multiply. Weights are known ahead, so `pack` cuts each panel of 16 outputs into
 * runs whose 16-bit sums cannot overflow for any input, and `multiply` widens once per run.
 */
#include "vector.h"

enum { COLS = 16, STEP = 64, LANES = 32 }; /* a step: 16 outputs x 4 inputs */

typedef struct { int32_t segment, start, steps; } Run;

typedef struct {
    int64_t outputs, segments, length; /* each output reads `segments` spans of `length` bytes */
    int8_t *data;                      /* per run: its starting sums, then its steps */
    Run *runs;
    int64_t *panels;                   /* per panel and one more: first data byte, first run */
    int32_t *offsets, *sums;           /* per output: total of starting sums; total of weights */
} Packed;
