/* What the two int8 tiles for Arm share. Their instructions take signed bytes on both sides, so they pack a block's
 * codes less 128. Besides the constants of panels.h, such a tile first defines ROWS, and
 *   ROW_STEP   how many inputs of a row it reads at once: 8 or 16
 */
#pragma once
#include "panels.h"

static int64_t packed_block_bytes(int64_t depth) { return ROWS * depth; }

/* As [depth / ROW_STEP][ROWS][ROW_STEP]. */
static void pack_block(Block *block, int64_t depth) {
    uint8_t *to = block->workspace;
    for (int64_t k = 0; k < depth; k += ROW_STEP) {
        UNROLLED(r, ROWS) {
            uint64_t words[ROW_STEP / 8];
            memcpy(words, block->x[r] + k, ROW_STEP);
            UNROLLED(i, ROW_STEP / 8) words[i] ^= 0x8080808080808080u;
            memcpy(to, words, ROW_STEP);
            to += ROW_STEP;
        }
    }
}

/* From sums of (code - 128) * weight to sums of (code - zero) * weight. */
INLINE void move_to_zeros(const int rows, const int32_t *totals, const Block *block, int32_t *sums) {
    UNROLLED(r, rows) UNROLLED(v, COLUMNS / LANES) {
        int32_t *sum = sums + r * SUMS_STRIDE + v * LANES;
        store_bits(sum, load_bits(sum) + load_bits(totals + v * LANES) * (uint32_t)(128 - block->zero[r]));
    }
}

/* In the order written: a compiler would load many vectors ahead, and run out of registers. */
INLINE Ints load_in_order(const int8_t *from) {
#ifdef NEON
    Ints x;
    __asm__ volatile("ldr %q0, %1" : "=w"(x) : "m"(*(const int8_t (*)[16])from));
    return x;
#else
    return load_ints(from);
#endif
}

/* What the instructions do, for a CPU without them: the sum of `count` products of bytes. */
INLINE int32_t byte_products(Ints a, int from_a, Ints b, int from_b, int count) {
    int32_t sum = 0;
    for (int i = 0; i < count; i++) sum += ((const int8_t *)&a)[from_a + i] * ((const int8_t *)&b)[from_b + i];
    return sum;
}
