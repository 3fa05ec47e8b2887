/* The tiles for weights of 4 and 5 bits, on every instruction set. A weight is its level, less the middle level of 8
 * or 16, times its group's multiplier.
 *
 * Shape:    6 rows by 4 vectors where there are 32 registers and a dot product, else by 2.
 * Weights:  each output's total weight as an int32, [groups][columns] multipliers, and then [words][columns][4] bytes.
 *           A span of 32 inputs has as many words as a level has bits (weights.h), unpacked in registers.
 * Codes:    read in place. Sums go through runs of a span or half of one, and are then multiplied.
 * Assumes:  groups of whole spans, and true sums that fit in 32 bits. Without a dot product a run is added in 16 bits,
 *           which hold 16 products of a code and a 4-bit weight, or 8 of a code and a 5-bit one.
 */
#pragma once
#include "../weights.h"
#include "tile.h"

enum {
    LOW_BIT_ROWS = 6,
    LOW_BIT_VECTORS = REGISTERS == 32 && DOT_PRODUCT ? 4 : 2,
    LOW_BIT_COLUMNS = LOW_BIT_VECTORS * LANES,
    WORD_STRIDE = 4 * LOW_BIT_COLUMNS, /* the bytes of one word of every output */
    MULTIPLIERS_OFFSET = LOW_BIT_COLUMNS * sizeof(int32_t),
};

/* ---- Packing the weights. A stored row has its words, and then its multipliers. ---- */

INLINE int64_t words_in_row(int64_t bits, int64_t depth) { return depth / LOW_BIT_SPAN * bits; }

/* Where in a panel the words begin. They come last, so that a panel is read in the order of its addresses. */
INLINE int64_t words_offset(int64_t bits, const Packed *packed) {
    return packed->bytes - words_in_row(bits, packed->depth) * WORD_STRIDE;
}

INLINE int64_t low_bit_panel_bytes(int64_t bits, int64_t depth, int64_t group) {
    const int64_t head = MULTIPLIERS_OFFSET + divide_up(depth, group) * LOW_BIT_COLUMNS;
    return round_up(head + words_in_row(bits, depth) * WORD_STRIDE, CACHE_LINE);
}

/* Of an output's weights in a stored row, with its padding. */
static int32_t total_of_row(const uint8_t *row, int64_t bits, int64_t depth, int64_t group) {
    const int8_t *multiplier = (const int8_t *)row + 4 * words_in_row(bits, depth);
    uint32_t total = 0;
    for (int64_t start = 0; start < depth; start += group, multiplier++) {
        for (int64_t k = start; k < MIN(start + group, depth); k += LOW_BIT_SPAN, row += 4 * bits) {
            uint8_t levels[LOW_BIT_SPAN];
            unpack_span(bits, row, levels);
            uint32_t span_total = -LOW_BIT_SPAN * middle_level(bits);
            for (int i = 0; i < LOW_BIT_SPAN; i++) span_total += levels[i];
            total += span_total * *multiplier;
        }
    }
    return total;
}

static int64_t pack_low_bit_panel(const Packed *packed, int64_t number, const int8_t *weights, int64_t inputs,
                                  int64_t qmax) {
    const int64_t words = words_in_row(packed->bits, packed->depth), groups = divide_up(packed->depth, packed->group);
    const int64_t outputs = MIN(LOW_BIT_COLUMNS, packed->outputs - number * LOW_BIT_COLUMNS);
    int8_t *panel = panel_at(packed, number), *first_word = panel + words_offset(packed->bits, packed);
    int8_t *multipliers = panel + MULTIPLIERS_OFFSET;
    int32_t *totals = (int32_t *)panel;
    for (int64_t column = 0; column < outputs; column++) {
        const int8_t *row = weights + (number * LOW_BIT_COLUMNS + column) * (4 * words + groups);
        for (int64_t word = 0; word < words; word++)
            memcpy(first_word + word * WORD_STRIDE + 4 * column, row + 4 * word, 4);
        totals[column] = total_of_row((const uint8_t *)row, packed->bits, packed->depth, packed->group);
        for (int64_t g = 0; g < groups; g++) multipliers[g * LOW_BIT_COLUMNS + column] = row[4 * words + g];
    }
    return 0;
}

static void unpack_low_bit_output(const Packed *packed, int64_t output, int8_t *weights, int64_t inputs) {
    const int64_t words = words_in_row(packed->bits, packed->depth), groups = divide_up(packed->depth, packed->group);
    const int64_t column = output % LOW_BIT_COLUMNS;
    const int8_t *panel = panel_at(packed, output / LOW_BIT_COLUMNS), *multipliers = panel + MULTIPLIERS_OFFSET;
    const int8_t *first_word = panel + words_offset(packed->bits, packed);
    int8_t *row = weights + output * (4 * words + groups);
    for (int64_t word = 0; word < words; word++)
        memcpy(row + 4 * word, first_word + word * WORD_STRIDE + 4 * column, 4);
    for (int64_t g = 0; g < groups; g++) row[4 * words + g] = multipliers[g * LOW_BIT_COLUMNS + column];
}

/* ---- A run's sum: how it starts, grows and is multiplied. It starts at minus the middle level times the sum of its
 *      codes. Of every four codes, the first two are in `front` and the last two in `back`. ---- */

INLINE Ints load_signed_bytes(const int8_t *from) {
#if defined(ZMM)
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(YMM)
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
    return (Ints)((Bits)load_codes((const uint8_t *)from) << 24) >> 24;
#endif
}

#if defined(X86) && !DOT_PRODUCT
/* Each lane is two 16-bit sums, which wrap until they are multiplied. */
INLINE int runs_in_span(const int bits) { return bits == 4 ? 1 : 2; }

INLINE int32_t run_start(uint32_t middle, uint32_t front, uint32_t back) {
    return (-middle * front & 0xFFFF) | -middle * back << 16;
}

INLINE Ints add_to_run(Ints sum, Ints codes, Ints levels) {
    sum = (Ints)X86(add_epi16)((X86Ints)sum, X86(maddubs_epi16)((X86Ints)codes, (X86Ints)levels));
    __asm__("" : "+x"(sum)); /* or the compiler regroups the additions, and spills */
    return sum;
}

/* Each in both halves of its lane. */
INLINE Ints load_multipliers(const int8_t *from) {
    const Ints low_half_twice = (lane_numbers() & 3) * 0x04040404 + 0x01000100;
    return (Ints)X86(shuffle_epi8)((X86Ints)load_signed_bytes(from), (X86Ints)low_half_twice);
}

INLINE Bits multiply_run(Ints sum, Ints multipliers) {
    return (Bits)X86(madd_epi16)((X86Ints)sum, (X86Ints)multipliers);
}
#else
INLINE int runs_in_span(const int bits) { return 1; }
INLINE int32_t run_start(uint32_t middle, uint32_t front, uint32_t back) { return -middle * (front + back); }

INLINE Ints add_to_run(Ints sum, Ints codes, Ints levels) {
#ifdef NEON
    return (Ints)vdotq_u32((uint32x4_t)sum, (uint8x16_t)codes, (uint8x16_t)levels);
#else
    return dot(sum, codes, levels);
#endif
}

INLINE Ints load_multipliers(const int8_t *from) { return load_signed_bytes(from); }
INLINE Bits multiply_run(Ints sum, Ints multipliers) { return (Bits)sum * (Bits)multipliers; }
#endif

INLINE int64_t run_starts_bytes(const int bits, int64_t depth) {
    return depth / LOW_BIT_SPAN * runs_in_span(bits) * LOW_BIT_ROWS * sizeof(int32_t);
}

/* As [runs][LOW_BIT_ROWS]. */
INLINE void find_run_starts(const int bits, Block *block, int64_t depth) {
    const uint64_t even_bytes = 0x00FF00FF00FF00FFu;
    const int length = LOW_BIT_SPAN / runs_in_span(bits);
    for (int r = 0; r < LOW_BIT_ROWS; r++) {
        const uint8_t *x = block->x[r];
        int32_t *start = (int32_t *)block->workspace + r;
        if (r > 0 && x == block->x[r - 1]) {
            for (int64_t k = 0; k < depth; k += length, start += LOW_BIT_ROWS) *start = start[-1];
            continue;
        }
        for (int64_t k = 0; k < depth; k += length, start += LOW_BIT_ROWS) {
            uint64_t eights[LOW_BIT_SPAN / 8], pairs = 0; /* four 16-bit sums of neighbouring codes */
            memcpy(eights, x + k, length);
            UNROLLED(i, length / 8) pairs += (eights[i] & even_bytes) + (eights[i] >> 8 & even_bytes);
            pairs += pairs >> 32;
            *start = run_start(middle_level(bits), pairs & 0xFFFF, pairs >> 16 & 0xFFFF);
        }
    }
}

/* ---- The microkernels ---- */

/* The levels of four inputs, for a vector of outputs. */
INLINE Ints levels_of_quad(const int bits, const int quad, const int8_t *span) {
    Bits words[5];
    UNROLLED(word, bits) words[word] = load_bits(span + word * WORD_STRIDE); /* the compiler drops those not needed */
    return (Ints)(bits == 4 ? FOUR_BIT_QUAD(words, quad) : FIVE_BIT_QUAD(words, quad));
}

typedef Bits LowBitSums[LOW_BIT_ROWS][LOW_BIT_VECTORS];

/* Adds the products of the span from the input `k`. */
INLINE void add_span(const int bits, const int rows, const int vectors, const uint8_t *const *x, int64_t k,
                     const int32_t *starts, const int8_t *span, const int8_t *multipliers, LowBitSums sum) {
    const int quads = LOW_BIT_SPAN / 4 / runs_in_span(bits);
    UNROLLED(number, runs_in_span(bits)) {
        Ints run[LOW_BIT_ROWS][LOW_BIT_VECTORS];
        UNROLLED(r, rows) UNROLLED(v, vectors) run[r][v] = broadcast_int(starts[number * LOW_BIT_ROWS + r]);
        UNROLLED(i, quads) {
            const int quad = number * quads + i;
            if (bits == 5 && quad > 4) __asm__("" : "+r"(span)); /* or the words are kept until now, and spill */
            Ints levels[LOW_BIT_VECTORS];
            UNROLLED(v, vectors) levels[v] = levels_of_quad(bits, quad, span + v * VECTOR_BYTES);
            UNROLLED(r, rows) {
                const Ints codes = broadcast_bytes(x[r] + k + 4 * quad);
                UNROLLED(v, vectors) run[r][v] = add_to_run(run[r][v], codes, levels[v]);
            }
        }
        UNROLLED(v, vectors) {
            const Ints multiplier = load_multipliers(multipliers + v * LANES);
            UNROLLED(r, rows) sum[r][v] += multiply_run(run[r][v], multiplier);
        }
    }
}

/* `vectors` of a panel's outputs, from the vector `first`. */
INLINE void multiply_low_bit_vectors(const int bits, const int rows, const int vectors, int first, const Packed *packed,
                                     const int8_t *panel, const Block *block, int32_t *sums, Prefetch *prefetch) {
    const int64_t depth = packed->depth, group = packed->group;
    const int8_t *totals = panel + first * VECTOR_BYTES, *span = totals + words_offset(bits, packed);
    const int8_t *multipliers = panel + MULTIPLIERS_OFFSET + first * LANES;
    const int32_t *starts = block->workspace;
    const uint8_t *x[LOW_BIT_ROWS];
    LowBitSums sum;
    UNROLLED(r, rows) x[r] = block->x[r];
    UNROLLED(r, rows) UNROLLED(v, vectors) sum[r][v] = load_bits(totals + v * VECTOR_BYTES) * (uint32_t)-block->zero[r];
    for (int64_t k = 0, group_end = group; k < depth; k += LOW_BIT_SPAN) {
        if (k == group_end) {
            multipliers += LOW_BIT_COLUMNS;
            group_end += group;
        }
        if (first == 0) prefetch_weights(prefetch, LOW_BIT_SPAN);
        add_span(bits, rows, vectors, x, k, starts, span, multipliers, sum);
        span += bits * WORD_STRIDE;
        starts += runs_in_span(bits) * LOW_BIT_ROWS;
    }
    UNROLLED(r, rows) UNROLLED(v, vectors) store_bits(sums + r * SUMS_STRIDE + (first + v) * LANES, sum[r][v]);
}

/* Each output needs two accumulators, so with many rows the registers hold only some of a panel's at a time. */
INLINE void multiply_low_bit_panel(const int bits, const int rows, const Packed *packed, int64_t number,
                                   const Block *block, int32_t *sums, Prefetch *prefetch) {
    const int vectors = rows <= 2 ? LOW_BIT_VECTORS : REGISTERS / 16;
    const int8_t *panel = panel_at(packed, number);
    Prefetch in_registers = *prefetch;
#pragma GCC unroll 1
    for (int first = 0; first < LOW_BIT_VECTORS; first += vectors)
        multiply_low_bit_vectors(bits, rows, vectors, first, packed, panel, block, sums, &in_registers);
    *prefetch = in_registers;
}

/* `count` panels from `first`, which lie `apart`. Their sums stay in memory, so one loop serves any count. */
INLINE void multiply_row_by_low_bit_panels(const int bits, int64_t count, const Packed *packed, int64_t first,
                                           int64_t apart, const Block *block, int32_t *sums) {
    const int64_t gap = apart * packed->bytes, sums_gap = apart * LOW_BIT_COLUMNS;
    const int64_t depth = packed->depth, group = packed->group;
    const int8_t *panel = panel_at(packed, first), *span = panel + words_offset(bits, packed);
    const int8_t *multipliers = panel + MULTIPLIERS_OFFSET;
    const int32_t *starts = block->workspace;
    const uint8_t *x = block->x[0];
    for (int64_t n = 0; n < count; n++) {
        UNROLLED(v, LOW_BIT_VECTORS) {
            const Bits totals = load_bits(panel + n * gap + v * VECTOR_BYTES);
            store_bits(sums + n * sums_gap + v * LANES, totals * (uint32_t)-block->zero[0]);
        }
    }
    for (int64_t k = 0, group_end = group; k < depth; k += LOW_BIT_SPAN) {
        if (k == group_end) {
            multipliers += LOW_BIT_COLUMNS;
            group_end += group;
        }
#pragma GCC unroll 1
        for (int64_t n = 0; n < count; n++) {
            LowBitSums sum;
            UNROLLED(v, LOW_BIT_VECTORS) sum[0][v] = load_bits(sums + n * sums_gap + v * LANES);
            add_span(bits, 1, LOW_BIT_VECTORS, &x, k, starts, span + n * gap, multipliers + n * gap, sum);
            UNROLLED(v, LOW_BIT_VECTORS) store_bits(sums + n * sums_gap + v * LANES, sum[0][v]);
        }
        span += bits * WORD_STRIDE;
        starts += runs_in_span(bits) * LOW_BIT_ROWS;
    }
}

/* Defines the tile `name`, and the copies of the functions above that it points to. */
#define LOW_BIT_TILE(name, bits) \
    static int64_t panel_bytes_##bits(int64_t depth, int64_t group) { \
        return low_bit_panel_bytes(bits, depth, group); \
    } \
    static int64_t run_starts_bytes_##bits(int64_t depth) { return run_starts_bytes(bits, depth); } \
    static void find_run_starts_##bits(Block *block, int64_t depth) { find_run_starts(bits, block, depth); } \
    INLINE void multiply_panel_##bits(const int rows, const Packed *packed, int64_t number, const Block *block, \
                                      int32_t *sums, Prefetch *prefetch) { \
        multiply_low_bit_panel(bits, rows, packed, number, block, sums, prefetch); \
    } \
    INLINE void multiply_row_##bits(int64_t count, const Packed *packed, int64_t first, int64_t apart, \
                                    const Block *block, int32_t *sums) { \
        multiply_row_by_low_bit_panels(bits, count, packed, first, apart, block, sums); \
    } \
    MICROKERNEL(int##bits##_2, multiply_panel_##bits, 2, LOW_BIT_COLUMNS) \
    MICROKERNEL(int##bits##_4, multiply_panel_##bits, 4, LOW_BIT_COLUMNS) \
    MICROKERNEL(int##bits##_6, multiply_panel_##bits, 6, LOW_BIT_COLUMNS) \
    ONE_ROW_MICROKERNEL(int##bits##_1, multiply_row_##bits, LOW_BIT_COLUMNS) \
    static const Tile name = { \
        .rows = LOW_BIT_ROWS, \
        .columns = LOW_BIT_COLUMNS, \
        .depth_step = LOW_BIT_SPAN, \
        .panel_bytes = panel_bytes_##bits, \
        .pack_panel = pack_low_bit_panel, \
        .unpack_output = unpack_low_bit_output, \
        .workspace_bytes = run_starts_bytes_##bits, \
        .prepare_block = find_run_starts_##bits, \
        .microkernels = {NULL, int##bits##_1, int##bits##_2, int##bits##_4, int##bits##_4, int##bits##_6, \
                         int##bits##_6}, \
        .one_row = int##bits##_1, \
        .streams = STREAMS, \
    };

LOW_BIT_TILE(INT4_TILE, 4)
LOW_BIT_TILE(INT5_TILE, 5)

/* The target has defined the tile for 8 bits. */
static const Tile *tile_for(int64_t bits) {
    if (bits == 4) return &INT4_TILE;
    return bits == 5 ? &INT5_TILE : &INT8_TILE;
}
