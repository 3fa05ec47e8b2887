/* The int8 tile for Arm's smmla, which multiplies two rows by two outputs over eight signed bytes.
 *
 * Shape:    3 pairs of rows by 8 pairs of outputs. The loop is in assembly, since compilers spill its 24 accumulators.
 * Weights:  as in panels.h, eight inputs side by side.
 * Codes:    packed as in neon.h, so that a vector has eight inputs of two rows.
 * Assumes:  vectors of four lanes, and true sums that fit in 32 bits.
 */
#pragma once

enum { ROWS = 6, COLUMNS = 16, INTERLEAVE = 8, ROW_STEP = 8 };

#include "neon.h"

/* The low half of `sum` is the first row's. */
INLINE Ints two_by_two(Ints sum, Ints x, Ints weights) {
#ifdef NEON
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(weights));
#else
    for (int i = 0; i < 4; i++) sum[i] += byte_products(x, i / 2 * 8, weights, i % 2 * 8, 8);
#endif
    return sum;
}

INLINE void multiply_signed(const int rows, int64_t depth, const int8_t *x, const int8_t *panel, int32_t *sums,
                            Prefetch *prefetch) {
    const int row_pairs = (rows + 1) / 2;
    Ints sum[ROWS / 2][COLUMNS / 2], codes[ROWS / 2];
    UNROLLED(r, row_pairs) UNROLLED(c, COLUMNS / 2) sum[r][c] = broadcast_int(0);
#pragma GCC unroll 1
    for (const int8_t *end = panel + depth * COLUMNS; panel < end; x += ROWS * ROW_STEP, panel += ROW_STEP * COLUMNS) {
        prefetch_weights(prefetch, ROW_STEP);
        UNROLLED(r, row_pairs) codes[r] = load_in_order(x + r * VECTOR_BYTES);
        UNROLLED(c, COLUMNS / 2) {
            const Ints weights = load_in_order(panel + c * VECTOR_BYTES);
            UNROLLED(r, row_pairs) sum[r][c] = two_by_two(sum[r][c], codes[r], weights);
        }
    }
    UNROLLED(r, row_pairs) UNROLLED(c, COLUMNS / 2) {
        const Ints four = sum[r][c];
        UNROLLED(half, 2) memcpy(sums + (2 * r + half) * SUMS_STRIDE + 2 * c, (const char *)&four + 8 * half, 8);
    }
}

INLINE void multiply_panel(const int rows, const Packed *packed, int64_t number, const Block *block, int32_t *sums,
                           Prefetch *prefetch) {
    const int8_t *panel = panel_at(packed, number);
    Prefetch in_registers = *prefetch;
    multiply_signed(rows, packed->depth, block->workspace, panel, sums, &in_registers);
    *prefetch = in_registers;
    move_to_zeros(rows, totals_of(packed, panel), block, sums);
}

MICROKERNEL(int8_1, multiply_panel, 1, COLUMNS)
MICROKERNEL(int8_2, multiply_panel, 2, COLUMNS)
MICROKERNEL(int8_4, multiply_panel, 4, COLUMNS)
MICROKERNEL(int8_6, multiply_panel, 6, COLUMNS)

static const Tile INT8_TILE = {
    .rows = ROWS,
    .columns = COLUMNS,
    .depth_step = 16,
    .panel_bytes = plain_panel_bytes,
    .pack_panel = pack_plain_panel,
    .unpack_output = unpack_plain_output,
    .workspace_bytes = packed_block_bytes,
    .prepare_block = pack_block,
    .microkernels = {NULL, int8_1, int8_2, int8_4, int8_4, int8_6, int8_6},
};
