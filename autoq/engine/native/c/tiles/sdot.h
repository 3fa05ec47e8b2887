/* The int8 tile for Arm's sdot, which adds four products of signed bytes to each 32-bit lane.
 *
 * Shape:    6 rows by 4 vectors. The loop is in assembly: 31 of the 32 registers are in use, and compilers spill.
 * Weights:  as in panels.h, four inputs side by side.
 * Codes:    packed as in neon.h, a vector of each row at a time.
 * Assumes:  vectors of four lanes, and true sums that fit in 32 bits.
 */
#pragma once

enum { ROWS = 6, VECTORS = 4, COLUMNS = VECTORS * LANES, INTERLEAVE = 4, ROW_STEP = 16 };

#include "neon.h"
#include "one_row.h"

/* Four outputs, over the four inputs in one lane of `x`. The lane is a part of the instruction. */
INLINE Ints dot_by_lane(const int lane, Ints sum, Ints x, Ints weights) {
#ifdef NEON
    if (lane == 0) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(x));
    if (lane == 1) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(sum) : "w"(weights), "w"(x));
    if (lane == 2) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[2]" : "+w"(sum) : "w"(weights), "w"(x));
    if (lane == 3) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[3]" : "+w"(sum) : "w"(weights), "w"(x));
#else
    for (int i = 0; i < 4; i++) sum[i] += byte_products(x, 4 * lane, weights, 4 * i, 4);
#endif
    return sum;
}

INLINE void multiply_signed(const int rows, int64_t depth, const int8_t *x, const int8_t *panel, int32_t *sums,
                            Prefetch *prefetch) {
    Ints sum[ROWS][VECTORS], codes[ROWS];
    UNROLLED(r, rows) UNROLLED(v, VECTORS) sum[r][v] = broadcast_int(0);
#pragma GCC unroll 1
    for (const int8_t *end = panel + depth * COLUMNS; panel < end; x += ROWS * ROW_STEP, panel += ROW_STEP * COLUMNS) {
        prefetch_weights(prefetch, ROW_STEP);
        UNROLLED(r, rows) codes[r] = load_in_order(x + r * VECTOR_BYTES);
        UNROLLED(lane, LANES) UNROLLED(v, VECTORS) {
            const Ints weights = load_in_order(panel + lane * STEP_BYTES + v * VECTOR_BYTES);
            UNROLLED(r, rows) sum[r][v] = dot_by_lane(lane, sum[r][v], codes[r], weights);
        }
    }
    UNROLLED(r, rows) UNROLLED(v, VECTORS) store_bits(sums + r * SUMS_STRIDE + v * LANES, (Bits)sum[r][v]);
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
    .one_row = int8_one_row,
    .streams = STREAMS,
};
