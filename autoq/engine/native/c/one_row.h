/* One row of codes, as in decoding. Each weight is used once, so the time is that of reading them from memory.
 *
 * A core reads fastest from several places at once, with the prefetching left to the hardware, so the row goes through
 * a few panels together.
 */

enum { STREAMS = 4 };

/* `count` panels from `first`, which lie `apart`. */
INLINE void row_by_panels(const int count, const Packed *p, int64_t first, int64_t apart, const Tile *t, int32_t *sums) {
    const int8_t *panel = p->data + first * p->bytes;
    const int64_t gap = apart * p->bytes, depth = p->depth;
    const uint8_t *x = t->x[0];
    Ints sum[STREAMS][ACROSS];
    int32_t four;
    EACH(n, count) EACH(v, ACROSS) sum[n][v] = all_ints(0);
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; k += 4) {
        memcpy(&four, x + k, 4);
        EACH(n, count) EACH(v, ACROSS) sum[n][v] = dot(sum[n][v], all_ints(four), (Ints)load(panel + n * gap + k * COLS + v * 4 * LANES));
    }
    EACH(n, count) {
        const int64_t number = first + n * apart;
        for (int64_t e = p->first_excess[number]; e < p->first_excess[number + 1]; e++) {
            memcpy(&four, x + p->excess_input[e], 4);
            EACH(v, ACROSS) sum[n][v] = dot(sum[n][v], all_ints(four), (Ints)load(p->excess + e * STEP + v * 4 * LANES));
        }
        EACH(v, ACROSS) {
            const Bits total = (Bits)load(totals_of(p, panel + n * gap) + v * LANES);
            store(sums + n * apart * COLS + v * LANES, (Floats)((Bits)sum[n][v] - total * (uint32_t)t->zero[0]));
        }
    }
}

INLINE void row_by_nibbles(const int count, const Packed *p, int64_t first, int64_t apart, const Tile *t, int32_t *sums) {
    const int64_t gap = apart * p->bytes, depth = p->depth, group = p->group;
    const int8_t *w = p->data + first * p->bytes, *totals = w + depth / 2 * COLS, *multipliers = totals + 4 * COLS;
    const int32_t *starts = t->studied;
    Bits total[STREAMS][ACROSS];
    EACH(n, count) EACH(v, ACROSS) total[n][v] = (Bits){0};
    for (int64_t k = 0, end = group; k < depth; k += NIBBLE_BLOCK, starts += ROWS, w += NIBBLE_BLOCK / 8 * STEP) {
        if (k == end) multipliers += COLS, end += group;
        EACH(n, count) {
            Ints sum[ACROSS];
            EACH(v, ACROSS) sum[v] = all_ints(*starts);
            EACH(eight, NIBBLE_BLOCK / 8) EACH(v, ACROSS) {
                const Bits both = (Bits)load(w + n * gap + eight * STEP + v * 4 * LANES);
                EACH(half, 2) {
                    int32_t four;
                    memcpy(&four, t->x[0] + k + 8 * eight + 4 * half, 4);
                    sum[v] = nibble_dot(sum[v], all_ints(four), (Ints)(both >> 4 * half & 0x0F0F0F0F));
                }
            }
            EACH(v, ACROSS) total[n][v] += multiplied(sum[v], load_multipliers(multipliers + n * gap + v * LANES));
        }
    }
    EACH(n, count) EACH(v, ACROSS)
        store(sums + n * apart * COLS + v * LANES, (Floats)(total[n][v] - (Bits)load(totals + n * gap + v * 4 * LANES) * (uint32_t)t->zero[0]));
}

#define ONE_ROW(name, add) \
    APART void name(const Packed *p, int64_t first, int64_t last, const Tile *t, int32_t *sums, Ahead *ahead) { \
        const int64_t apart = (last - first) / STREAMS; \
        for (int64_t n = 0; n < apart; n++) add(STREAMS, p, first + n, apart, t, sums + n * COLS); \
        for (int64_t n = apart * STREAMS; n < last - first; n++) add(1, p, first + n, 0, t, sums + n * COLS); \
    }
ONE_ROW(sweep_one_row, row_by_panels) ONE_ROW(nibble_sweep_one_row, row_by_nibbles)
