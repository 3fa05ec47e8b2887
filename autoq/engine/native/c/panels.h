/* What the integer tiles have in common.
 *
 * Weights lie in panels of COLS outputs. A panel has RUN inputs' weights for every output, then the next RUN, and at
 * its end each output's total weight. A step is four inputs.
 * A tile header defines, for its own instructions:
 *   DEPTH_STEP                what a row's length is padded to
 *   panel_bytes, seal_panel   the room that a panel takes, and what it keeps after the totals
 *   study_bytes, study        what it works out once for a tile's rows
 *   accumulate                the sums of (code - zero) * weight, for some rows and a panel
 */

#ifndef RUN
#define RUN 4
#endif

enum { STEP = 4 * COLS, SUMS = STRIP + GROUP }; /* the bytes in a step, and the stride of a tile's sums */

/* Rows past the end repeat the last one. */
typedef struct {
    const uint8_t *x[ROWS];
    int64_t row[ROWS];
    float scale[ROWS];
    int32_t zero[ROWS], uniform, centre;
    void *studied;
} Tile;

/* Weights that will be needed soon. `rate` bytes of them are fetched for each step that a tile takes. */
typedef struct { const int8_t *next, *end; int64_t rate; } Ahead;

INLINE void fetch_ahead(Ahead *ahead, int64_t steps) {
    if (ahead->next >= ahead->end) return;
    const int8_t *line = ahead->next;
    for (ahead->next += ahead->rate * steps; line < ahead->next; line += 64) __builtin_prefetch(line, 0, 2);
}

INLINE int32_t *totals_of(const Packed *p, const int8_t *panel) { return (int32_t *)(panel + p->depth * COLS); }
