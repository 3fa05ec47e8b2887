/* The integer tile for Arm. Its instructions take signed bytes on both sides, so a tile's rows are copied less 128.
 * The loops are in assembly because 31 of the 32 registers are in use, and compilers spill. */
#include "panels.h"

enum { DEPTH_STEP = 16, VECTORS = COLS / LANES, CHUNK = RUN == 8 ? 8 : 16 }; /* a chunk of each row is read at once */

EXPORT int64_t panel_bytes(int64_t depth) { return (depth + 4) * COLS; }
INLINE int64_t seal_panel(const Packed *p, int8_t *panel, int64_t qmax, int64_t excess) { return excess; }
INLINE int64_t study_bytes(int64_t depth) { return ROWS * depth; }

/* Lays the rows out as [depth / CHUNK][ROWS][CHUNK]. */
INLINE void study(Tile *t, int64_t depth) {
    uint8_t *to = t->studied;
    for (int64_t k = 0; k < depth; k += CHUNK) {
        EACH(r, ROWS) {
            uint64_t words[CHUNK / 8];
            memcpy(words, t->x[r] + k, CHUNK);
            EACH(i, CHUNK / 8) words[i] ^= 0x8080808080808080u;
            memcpy(to, words, CHUNK), to += CHUNK;
        }
    }
}

/* In the order written: a compiler would load many vectors ahead, and run out of registers. */
INLINE Ints load_now(const int8_t *from) {
#ifdef NEON
    Ints x;
    __asm__ volatile("ldr %q0, %1" : "=w"(x) : "m"(*(const int8_t (*)[16])from));
    return x;
#else
    return (Ints)load(from);
#endif
}

/* What the instructions do, for a CPU without them: the sum of `count` products of bytes. */
INLINE int32_t products(Ints a, int from_a, Ints b, int from_b, int count) {
    int32_t sum = 0;
    for (int i = 0; i < count; i++) sum += ((const int8_t *)&a)[from_a + i] * ((const int8_t *)&b)[from_b + i];
    return sum;
}

#if RUN == 8
/* Two rows by two outputs, over eight inputs. */
INLINE Ints two_by_two(Ints sum, Ints x, Ints w) {
#ifdef NEON
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
#else
    for (int i = 0; i < 4; i++) sum[i] += products(x, i / 2 * 8, w, i % 2 * 8, 8);
#endif
    return sum;
}

INLINE void add_up(const int rows, int64_t depth, const int8_t *x, const int8_t *w, int32_t *sums, Ahead *ahead) {
    const int pairs = (rows + 1) / 2;
    Ints sum[ROWS / 2][COLS / 2], own[ROWS / 2];
    EACH(r, pairs) EACH(c, COLS / 2) sum[r][c] = all_ints(0);
#pragma GCC unroll 1
    for (const int8_t *end = w + depth * COLS; w < end; x += ROWS * CHUNK, w += CHUNK * COLS) {
        fetch_ahead(ahead, CHUNK / 4);
        EACH(r, pairs) own[r] = load_now(x + 16 * r);
        EACH(c, COLS / 2) {
            const Ints weights = load_now(w + 16 * c);
            EACH(r, pairs) sum[r][c] = two_by_two(sum[r][c], own[r], weights);
        }
    }
    EACH(r, pairs) EACH(c, COLS / 2) {
        const Ints four = sum[r][c];
        EACH(half, 2) memcpy(sums + (2 * r + half) * SUMS + 2 * c, (const char *)&four + 8 * half, 8);
    }
}
#else
/* Four outputs, over the four inputs in one lane of `x`. */
INLINE Ints by_lane(const int lane, Ints sum, Ints x, Ints w) {
#ifdef NEON
#define LANE(n) if (lane == n) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(sum) : "w"(w), "w"(x));
    LANE(0) LANE(1) LANE(2) LANE(3)
#undef LANE
#else
    for (int i = 0; i < 4; i++) sum[i] += products(x, 4 * lane, w, 4 * i, 4);
#endif
    return sum;
}

INLINE void add_up(const int rows, int64_t depth, const int8_t *x, const int8_t *w, int32_t *sums, Ahead *ahead) {
    Ints sum[ROWS][VECTORS], own[ROWS];
    EACH(r, rows) EACH(v, VECTORS) sum[r][v] = all_ints(0);
#pragma GCC unroll 1
    for (const int8_t *end = w + depth * COLS; w < end; x += ROWS * CHUNK, w += CHUNK * COLS) {
        fetch_ahead(ahead, CHUNK / 4);
        EACH(r, rows) own[r] = load_now(x + 16 * r);
        EACH(lane, 4) EACH(v, VECTORS) {
            const Ints weights = load_now(w + lane * STEP + 16 * v);
            EACH(r, rows) sum[r][v] = by_lane(lane, sum[r][v], own[r], weights);
        }
    }
    EACH(r, rows) EACH(v, VECTORS) store(sums + r * SUMS + v * LANES, (Floats)sum[r][v]);
}
#endif

INLINE void accumulate(const int rows, const Packed *p, int64_t number, const int8_t *panel, const Tile *t, int32_t *sums, Ahead *ahead) {
    Ahead own = *ahead;
    add_up(rows, p->depth, t->studied, panel, sums, &own);
    *ahead = own;
    EACH(r, rows) EACH(v, VECTORS) {
        int32_t *sum = sums + r * SUMS + v * LANES;
        store(sum, (Floats)((Bits)load(sum) + (Bits)load(totals_of(p, panel) + v * LANES) * (uint32_t)(128 - t->zero[r])));
    }
}
