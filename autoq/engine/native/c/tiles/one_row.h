/* The microkernel for one row of codes, for any tile whose panels are those of panels.h with an INTERLEAVE of 4. */
#pragma once
#include "panels.h"

_Static_assert(INTERLEAVE == 4, "`dot` takes four inputs of an output");

/* `count` panels from `first`, which lie `apart`. */
INLINE void multiply_row_by_panels(const int count, const Packed *packed, int64_t first, int64_t apart,
                                   const Block *block, int32_t *sums) {
    enum { VECTORS = COLUMNS / LANES };
    const int8_t *panel = panel_at(packed, first);
    const int64_t gap = apart * packed->bytes, depth = packed->depth;
    const uint8_t *x = block->x[0];
    Ints sum[STREAMS][VECTORS];
    UNROLLED(n, count) UNROLLED(v, VECTORS) sum[n][v] = broadcast_int(0);
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; k += 4) {
        const Ints codes = broadcast_bytes(x + k);
        UNROLLED(n, count) UNROLLED(v, VECTORS) {
            sum[n][v] = dot(sum[n][v], codes, load_ints(panel + n * gap + k * COLUMNS + v * VECTOR_BYTES));
        }
    }
    UNROLLED(n, count) {
        const int64_t number = first + n * apart;
        for (int64_t step = packed->first_excess[number]; step < packed->first_excess[number + 1]; step++) {
            const Ints codes = broadcast_bytes(x + packed->excess_input[step]);
            const int8_t *excess = packed->excess + step * STEP_BYTES;
            UNROLLED(v, VECTORS) sum[n][v] = dot(sum[n][v], codes, load_ints(excess + v * VECTOR_BYTES));
        }
        UNROLLED(v, VECTORS) {
            const Bits totals = load_bits(totals_of(packed, panel + n * gap) + v * LANES);
            store_bits(sums + n * apart * COLUMNS + v * LANES, (Bits)sum[n][v] - totals * (uint32_t)block->zero[0]);
        }
    }
}

/* The sums stay in registers, so each count has its own copy. */
INLINE void multiply_row_by_some_panels(int64_t count, const Packed *packed, int64_t first, int64_t apart,
                                        const Block *block, int32_t *sums) {
    UNROLLED(i, STREAMS) if (count == i + 1) multiply_row_by_panels(i + 1, packed, first, apart, block, sums);
}

ONE_ROW_MICROKERNEL(int8_one_row, multiply_row_by_some_panels, COLUMNS)
