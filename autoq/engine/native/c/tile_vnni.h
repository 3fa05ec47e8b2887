/* The integer tile for CPUs with a dot-product instruction: all its sums stay in registers. */
#include "panels.h"

enum { DEPTH_STEP = 4, VECTORS = COLS / LANES };

EXPORT int64_t panel_bytes(int64_t depth) { return (depth + 4) * COLS; }
INLINE int64_t seal_panel(const Packed *p, int8_t *panel, int64_t qmax, int64_t excess) { return excess; }
INLINE int64_t study_bytes(int64_t depth) { return 0; }
INLINE void study(Tile *t, int64_t depth) {}

INLINE void accumulate(const int rows, const Packed *p, int64_t number, const int8_t *panel, const Tile *t, int32_t *sums, Ahead *ahead) {
    Ints sum[ROWS][VECTORS];
    const uint8_t *x[ROWS];
    EACH(r, rows) x[r] = t->x[r];
    EACH(v, VECTORS) {
        const Bits total = (Bits)load(totals_of(p, panel) + v * LANES);
        sum[0][v] = (Ints)(total * (uint32_t)-t->zero[0]);
        EACH(r, rows - 1) sum[r + 1][v] = t->uniform ? sum[0][v] : (Ints)(total * (uint32_t)-t->zero[r + 1]);
    }
    const int64_t depth = p->depth, rate = ahead->next < ahead->end ? MIN(ahead->rate, 64) : 0;
    uintptr_t next = (uintptr_t)ahead->next;
    int64_t k = 0;
#pragma GCC unroll 1
    do {
        Ints w[VECTORS];
        EACH(v, VECTORS) w[v] = (Ints)load(panel + v * 4 * LANES);
        __builtin_prefetch((const void *)next, 0, 2);
        EACH(r, rows) {
            int32_t four;
            memcpy(&four, x[r] + k, 4);
            EACH(v, VECTORS) sum[r][v] = dot(sum[r][v], all_ints(four), w[v]);
        }
        panel += STEP, next += rate, k += 4;
    } while (k < depth);
    ahead->next = (const int8_t *)next;
    EACH(r, rows) EACH(v, VECTORS) store(sums + r * SUMS + v * LANES, (Floats)sum[r][v]);
}
