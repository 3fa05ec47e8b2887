/* What the integer tiles have in common.
 *
 * Weights lie in panels of COLS outputs. A panel is a run of steps, each with four inputs' weights for every output,
 * and then each output's total weight. A tile header defines, for its own instructions:
 *   DEPTH_STEP                what a row's length is padded to
 *   panel_bytes, seal_panel   the room that a panel takes, and what it keeps after the totals
 *   study_bytes, study        what it works out once for a tile's rows
 *   accumulate                the sums of (code - zero) * weight, for some rows and a panel
 */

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

INLINE int32_t *totals_of(const Packed *p, const int8_t *panel) { return (int32_t *)(panel + p->depth * COLS); }
