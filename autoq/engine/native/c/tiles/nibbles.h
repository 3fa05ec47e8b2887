/* The tile for 4-bit weights, on every instruction set. A weight is (nibble - 8) times its group's multiplier.
 *
 * Shape:    6 rows by 4 vectors where there are 32 registers and a dot product, else by 2.
 * Weights:  [depth / 8][columns][4] bytes, with the first four of eight inputs in the low halves. Then each output's
 *           total weight as an int32, and then [groups][columns] multipliers. They are unpacked in registers.
 * Codes:    read in place. Sums go through spans of 32 inputs, and are then multiplied.
 * Assumes:  groups of whole spans, and true sums that fit in 32 bits. A span's sum of code * (nibble - 8) is at most
 *           16 * 255 * 8 for each pair of bytes, so without a dot product it is added in 16 bits.
 */
#pragma once
#include "tile.h"

enum {
    NIBBLE_ROWS = 6,
    NIBBLE_VECTORS = REGISTERS == 32 && DOT_PRODUCT ? 4 : 2,
    NIBBLE_COLUMNS = NIBBLE_VECTORS * LANES,
    NIBBLE_SPAN = 32,
    NIBBLE_STEP_BYTES = 4 * NIBBLE_COLUMNS, /* eight inputs of every output */
};

/* ---- Packing the weights. A stored row has depth / 2 bytes of nibbles, and then its multipliers. ---- */

INLINE int64_t nibble_totals_offset(int64_t depth) { return depth / 2 * NIBBLE_COLUMNS; }
INLINE int64_t multipliers_offset(int64_t depth) { return (depth / 2 + sizeof(int32_t)) * NIBBLE_COLUMNS; }

static int64_t nibble_panel_bytes(int64_t depth, int64_t group) {
    return round_up(multipliers_offset(depth) + divide_up(depth, group) * NIBBLE_COLUMNS, CACHE_LINE);
}

/* Of an output's weights in a stored row, with its padding. */
static int32_t total_of_nibbles(const uint8_t *row, int64_t depth, int64_t group) {
    const int8_t *multiplier = (const int8_t *)row + depth / 2;
    uint32_t total = 0;
    for (int64_t start = 0; start < depth; start += group, multiplier++) {
        const int64_t stop = MIN(start + group, depth);
        uint32_t group_total = 0;
        for (int64_t i = start / 2; i < stop / 2; i++) group_total += (row[i] & 15) + (row[i] >> 4) - 2 * 8;
        total += group_total * *multiplier;
    }
    return total;
}

static int64_t pack_nibble_panel(const Packed *packed, int64_t number, const int8_t *weights, int64_t inputs,
                                 int64_t qmax) {
    const int64_t depth = packed->depth, groups = divide_up(depth, packed->group);
    const int64_t outputs = MIN(NIBBLE_COLUMNS, packed->outputs - number * NIBBLE_COLUMNS);
    int8_t *panel = panel_at(packed, number), *multipliers = panel + multipliers_offset(depth);
    int32_t *totals = (int32_t *)(panel + nibble_totals_offset(depth));
    for (int64_t column = 0; column < outputs; column++) {
        const int8_t *row = weights + (number * NIBBLE_COLUMNS + column) * (depth / 2 + groups);
        for (int64_t step = 0; step < depth / 8; step++)
            memcpy(panel + step * NIBBLE_STEP_BYTES + 4 * column, row + 4 * step, 4);
        totals[column] = total_of_nibbles((const uint8_t *)row, depth, packed->group);
        for (int64_t g = 0; g < groups; g++) multipliers[g * NIBBLE_COLUMNS + column] = row[depth / 2 + g];
    }
    return 0;
}

static void unpack_nibble_output(const Packed *packed, int64_t output, int8_t *weights, int64_t inputs) {
    const int64_t depth = packed->depth, groups = divide_up(depth, packed->group), column = output % NIBBLE_COLUMNS;
    const int8_t *panel = panel_at(packed, output / NIBBLE_COLUMNS), *multipliers = panel + multipliers_offset(depth);
    int8_t *row = weights + output * (depth / 2 + groups);
    for (int64_t step = 0; step < depth / 8; step++)
        memcpy(row + 4 * step, panel + step * NIBBLE_STEP_BYTES + 4 * column, 4);
    for (int64_t g = 0; g < groups; g++) row[depth / 2 + g] = multipliers[g * NIBBLE_COLUMNS + column];
}

/* ---- A span's sum: how it starts, grows and is multiplied. It starts at -8 times the sum of its codes.
 *      Of every four codes, the first two are in `front` and the last two in `back`. ---- */

#if defined(X86) && !DOT_PRODUCT
/* Each lane is two 16-bit sums, which wrap until they are multiplied. */
INLINE int32_t span_start(uint32_t front, uint32_t back) { return (-8 * front & 0xFFFF) | -8 * back << 16; }

INLINE Ints add_to_span(Ints sum, Ints codes, Ints nibbles) {
    sum = (Ints)X86(add_epi16)((X86Ints)sum, X86(maddubs_epi16)((X86Ints)codes, (X86Ints)nibbles));
    __asm__("" : "+x"(sum)); /* or the compiler regroups the additions, and spills */
    return sum;
}

INLINE Bits multiply_span(Ints sum, Ints multipliers) {
    const Bits twice = (Bits)multipliers << 16 | ((Bits)multipliers & 0xFFFF);
    return (Bits)X86(madd_epi16)((X86Ints)sum, (X86Ints)twice);
}
#else
INLINE int32_t span_start(uint32_t front, uint32_t back) { return -8 * (front + back); }

INLINE Ints add_to_span(Ints sum, Ints codes, Ints nibbles) {
#ifdef NEON
    return (Ints)vdotq_u32((uint32x4_t)sum, (uint8x16_t)codes, (uint8x16_t)nibbles);
#else
    return dot(sum, codes, nibbles);
#endif
}

INLINE Bits multiply_span(Ints sum, Ints multipliers) { return (Bits)sum * (Bits)multipliers; }
#endif

static int64_t span_starts_bytes(int64_t depth) { return depth / NIBBLE_SPAN * NIBBLE_ROWS * sizeof(int32_t); }

/* As [spans][NIBBLE_ROWS]. */
static void find_span_starts(Block *block, int64_t depth) {
    const uint64_t even_bytes = 0x00FF00FF00FF00FFu;
    int32_t *start = block->workspace;
    for (int64_t k = 0; k < depth; k += NIBBLE_SPAN) {
        for (int r = 0; r < NIBBLE_ROWS; r++, start++) {
            if (r > 0 && block->x[r] == block->x[r - 1]) {
                *start = start[-1];
                continue;
            }
            uint64_t words[NIBBLE_SPAN / 8], pairs = 0; /* four 16-bit sums of neighbouring codes */
            memcpy(words, block->x[r] + k, NIBBLE_SPAN);
            UNROLLED(i, NIBBLE_SPAN / 8) pairs += (words[i] & even_bytes) + (words[i] >> 8 & even_bytes);
            pairs += pairs >> 32;
            *start = span_start(pairs & 0xFFFF, pairs >> 16 & 0xFFFF);
        }
    }
}

/* ---- The microkernels ---- */

INLINE Ints nibbles_in(const int half, Bits both) { return (Ints)(both >> 4 * half & 0x0F0F0F0F); }

INLINE Ints load_multipliers(const int8_t *from) {
    return (Ints)((Bits)load_codes((const uint8_t *)from) << 24) >> 24; /* extends their signs */
}

/* `vectors` of a panel's outputs, from the vector `first`. */
INLINE void multiply_nibble_vectors(const int rows, const int vectors, int first, const Packed *packed,
                                    const int8_t *panel, const Block *block, int32_t *sums, Prefetch *prefetch) {
    const int64_t depth = packed->depth, group = packed->group;
    const int8_t *weights = panel + first * VECTOR_BYTES, *totals = weights + nibble_totals_offset(depth);
    const int8_t *multipliers = panel + multipliers_offset(depth) + first * LANES;
    const int32_t *starts = block->workspace;
    const uint8_t *x[NIBBLE_ROWS];
    Bits sum[NIBBLE_ROWS][NIBBLE_VECTORS];
    UNROLLED(r, rows) x[r] = block->x[r];
    UNROLLED(r, rows) UNROLLED(v, vectors) sum[r][v] = load_bits(totals + v * VECTOR_BYTES) * (uint32_t)-block->zero[r];
    for (int64_t k = 0, group_end = group; k < depth; k += NIBBLE_SPAN, starts += NIBBLE_ROWS) {
        if (k == group_end) {
            multipliers += NIBBLE_COLUMNS;
            group_end += group;
        }
        if (first == 0) prefetch_weights(prefetch, NIBBLE_SPAN);
        Ints span[NIBBLE_ROWS][NIBBLE_VECTORS];
        UNROLLED(r, rows) UNROLLED(v, vectors) span[r][v] = broadcast_int(starts[r]);
        UNROLLED(step, NIBBLE_SPAN / 8) {
            Bits both[NIBBLE_VECTORS];
            UNROLLED(v, vectors) both[v] = load_bits(weights + v * VECTOR_BYTES);
            UNROLLED(half, 2) UNROLLED(r, rows) {
                const Ints codes = broadcast_bytes(x[r] + k + 8 * step + 4 * half);
                UNROLLED(v, vectors) span[r][v] = add_to_span(span[r][v], codes, nibbles_in(half, both[v]));
            }
            weights += NIBBLE_STEP_BYTES;
        }
        UNROLLED(v, vectors) {
            const Ints multiplier = load_multipliers(multipliers + v * LANES);
            UNROLLED(r, rows) sum[r][v] += multiply_span(span[r][v], multiplier);
        }
    }
    UNROLLED(r, rows) UNROLLED(v, vectors) store_bits(sums + r * SUMS_STRIDE + (first + v) * LANES, sum[r][v]);
}

/* Each output needs two accumulators, so with many rows the registers hold only some of a panel's at a time. */
INLINE void multiply_nibble_panel(const int rows, const Packed *packed, int64_t number, const Block *block,
                                  int32_t *sums, Prefetch *prefetch) {
    const int vectors = rows <= 2 ? NIBBLE_VECTORS : REGISTERS / 16;
    const int8_t *panel = panel_at(packed, number);
    Prefetch in_registers = *prefetch;
#pragma GCC unroll 1
    for (int first = 0; first < NIBBLE_VECTORS; first += vectors)
        multiply_nibble_vectors(rows, vectors, first, packed, panel, block, sums, &in_registers);
    *prefetch = in_registers;
}

/* `count` panels from `first`, which lie `apart`. */
INLINE void multiply_row_by_nibble_panels(const int count, const Packed *packed, int64_t first, int64_t apart,
                                          const Block *block, int32_t *sums) {
    const int64_t gap = apart * packed->bytes, depth = packed->depth, group = packed->group;
    const int8_t *weights = panel_at(packed, first), *totals = weights + nibble_totals_offset(depth);
    const int8_t *multipliers = weights + multipliers_offset(depth);
    const int32_t *starts = block->workspace;
    Bits sum[STREAMS][NIBBLE_VECTORS];
    UNROLLED(n, count) UNROLLED(v, NIBBLE_VECTORS) sum[n][v] = (Bits){0};
    for (int64_t k = 0, group_end = group; k < depth; k += NIBBLE_SPAN, starts += NIBBLE_ROWS) {
        if (k == group_end) {
            multipliers += NIBBLE_COLUMNS;
            group_end += group;
        }
        UNROLLED(n, count) {
            Ints span[NIBBLE_VECTORS];
            UNROLLED(v, NIBBLE_VECTORS) span[v] = broadcast_int(*starts);
            UNROLLED(step, NIBBLE_SPAN / 8) UNROLLED(v, NIBBLE_VECTORS) {
                const Bits both = load_bits(weights + n * gap + step * NIBBLE_STEP_BYTES + v * VECTOR_BYTES);
                UNROLLED(half, 2) {
                    const Ints codes = broadcast_bytes(block->x[0] + k + 8 * step + 4 * half);
                    span[v] = add_to_span(span[v], codes, nibbles_in(half, both));
                }
            }
            UNROLLED(v, NIBBLE_VECTORS) {
                sum[n][v] += multiply_span(span[v], load_multipliers(multipliers + n * gap + v * LANES));
            }
        }
        weights += NIBBLE_SPAN / 8 * NIBBLE_STEP_BYTES;
    }
    UNROLLED(n, count) UNROLLED(v, NIBBLE_VECTORS) {
        const Bits total = load_bits(totals + n * gap + v * VECTOR_BYTES);
        store_bits(sums + n * apart * NIBBLE_COLUMNS + v * LANES, sum[n][v] - total * (uint32_t)block->zero[0]);
    }
}

MICROKERNEL(nibbles_1, multiply_nibble_panel, 1, NIBBLE_COLUMNS)
MICROKERNEL(nibbles_2, multiply_nibble_panel, 2, NIBBLE_COLUMNS)
MICROKERNEL(nibbles_4, multiply_nibble_panel, 4, NIBBLE_COLUMNS)
MICROKERNEL(nibbles_6, multiply_nibble_panel, 6, NIBBLE_COLUMNS)
ONE_ROW_MICROKERNEL(nibbles_one_row, multiply_row_by_nibble_panels, NIBBLE_COLUMNS)

static const Tile NIBBLE_TILE = {
    .rows = NIBBLE_ROWS,
    .columns = NIBBLE_COLUMNS,
    .depth_step = NIBBLE_SPAN,
    .panel_bytes = nibble_panel_bytes,
    .pack_panel = pack_nibble_panel,
    .unpack_output = unpack_nibble_output,
    .workspace_bytes = span_starts_bytes,
    .prepare_block = find_span_starts,
    .microkernels = {NULL, nibbles_1, nibbles_2, nibbles_4, nibbles_4, nibbles_6, nibbles_6},
    .one_row = nibbles_one_row,
    .streams = STREAMS,
};
