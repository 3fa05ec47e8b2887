/* The driver of every integer tile. A task is one band of rows, which stays in L2, by one strip of panels. */

enum { STRIP_BYTES = 40000, LOWEST_BAND = 2 * ROWS };

typedef struct { int64_t width, strips, height, bands; } Split;

/* Threads split the rows or the columns, whichever makes each read less. Both are cut finer for many threads. */
static Split split(int64_t rows, int64_t panels, int64_t width, int64_t tallest, int64_t threads, int by_rows) {
    const int64_t wanted = threads > 1 ? 6 * threads : 1;
    int64_t bands = divide_up(rows, tallest);
    if (by_rows) bands = MAX(bands, MIN(round_up(bands, threads), rows / LOWEST_BAND));
    if (by_rows) bands = MAX(bands, MIN(round_up(divide_up(wanted, divide_up(panels, width)), threads), rows / (4 * ROWS)));
    width = MAX(1, MIN(width, bands * panels / wanted));
    const int64_t strips = divide_up(panels, width);
    bands = MAX(bands, MIN(divide_up(wanted / 2, strips), rows / LOWEST_BAND));
    const int64_t height = round_up(divide_up(rows, MAX(bands, 1)), ROWS);
    return (Split){width, strips, height, rows ? divide_up(rows, height) : 0};
}

/* Strips hold whole sets of streams, unless that would leave threads idle. */
static Split split_one_row(int64_t panels, int64_t threads) {
    const int64_t sets = MAX(1, panels / (2 * threads * STREAMS)), width = MIN(MIN(STRIP / COLS, sets * STREAMS), divide_up(panels, threads));
    return (Split){width, divide_up(panels, width), ROWS, 1};
}

INLINE int64_t studied_bytes(const Packed *p) { return round_up(p->group ? nibble_study_bytes(p->depth) : study_bytes(p->depth), 64); }

/* The tiles of the rows from `top` to `bottom`. `memory` has room for what they study, and for a copy of them. */
APART void prepare(const Multiply *j, int64_t top, int64_t bottom, Tile *t, uint8_t *memory) {
    const Matrix *x = &j->x;
    const Windows g = j->windows;
    const int64_t depth = j->weights.depth, inputs = j->channels * taps_of(&g);
    Position at = g.kernel[0] ? position_of(&g, top) : (Position){0};
    for (; top < bottom; top += ROWS, t++) {
        t->studied = memory, t->uniform = !x->group, memory += studied_bytes(&j->weights);
        for (int r = 0; r < ROWS; r++) {
            if (top + r >= bottom) {
                t->x[r] = t->x[r - 1], t->zero[r] = t->zero[r - 1];
                continue;
            }
            const int64_t row = t->row[r] = row_at(&j->rows, top + r), group = g.kernel[0] && x->group ? at.image : group_of(x, row);
            t->scale[r] = x->scale[group], t->zero[r] = x->zero[group];
            if (inputs < depth && j->weights.group) memset(memory + inputs, 0, depth - inputs);
            else if (inputs < depth) memset(memory + depth - DEPTH_STEP, t->zero[r], DEPTH_STEP);
            if (g.kernel[0]) t->x[r] = gather(&g, x->data, j->channels, &at, t->zero[r], memory), advance(&g, &at);
            else t->x[r] = (const uint8_t *)x->data + row * x->stride;
            if (inputs < depth && t->x[r] != memory) copy_bytes(memory, t->x[r], inputs), t->x[r] = memory;
            if (t->x[r] == memory) memory += round_up(depth, 64);
        }
        j->weights.group ? study_for_nibbles(t, depth) : study(t, depth);
    }
}

/* One tile by a strip of panels. Not inlined, so that the loops have the general registers to themselves. */
#define SWEEP(name, add, rows) \
    APART void name(const Packed *p, int64_t first, int64_t last, const Tile *t, int32_t *sums, Ahead *ahead) { \
        for (; first < last; first++, sums += COLS) add(rows, p, first, p->data + first * p->bytes, t, sums, ahead); \
    }
#define SWEEPS(name, add) \
    SWEEP(name##_1, add, 1) SWEEP(name##_2, add, 2) SWEEP(name##_4, add, 4) SWEEP(name##_6, add, 6) \
    INLINE __typeof__(name##_1) *name##_for(int rows) { return rows > 4 ? name##_6 : rows > 2 ? name##_4 : rows > 1 ? name##_2 : name##_1; }
SWEEPS(sweep, accumulate) SWEEPS(nibble_sweep, accumulate_nibbles)

static void multiply(const Multiply *j, Worker *w) {
    const Packed *p = &j->weights;
    const int64_t rows = count_of(&j->rows), panels = divide_up(p->outputs, COLS), bytes = p->bytes;
    const int64_t width = MAX(1, MIN(STRIP_BYTES / bytes, STRIP / COLS)), tallest = MAX(8 * ROWS, BAND_BYTES / (p->depth + 512));
    const int streams = rows == 1 && (p->group || RUN == 4);
    const Split s = streams ? split_one_row(panels, w->team->threads)
                            : split(rows, panels, width, tallest, w->team->threads, rows * (j->windows.kernel[0] ? 4 : 2) >= p->outputs);
    const int64_t most = s.height / ROWS, tile_bytes = studied_bytes(p) + ROWS * round_up(p->depth, 64);
    Tile *tiles = begin(w, s.bands * s.strips, round_up(most * sizeof *tiles, 64) + most * tile_bytes);
    _Alignas(64) int32_t sums[ROWS * SUMS];
    Columns columns;
    columns.first = columns.count = -1;
    int64_t prepared = -1;
    TASKS(task, w) {
        const int64_t top = task / s.strips * s.height, bottom = MIN(top + s.height, rows);
        const int64_t first = task % s.strips * s.width, last = MIN(first + s.width, panels), next = last % panels;
        if (prepared != top) prepare(j, prepared = top, bottom, tiles, (uint8_t *)tiles + round_up(most * sizeof *tiles, 64));
        set_columns(&columns, &j->then, first * COLS, MIN(last * COLS, p->outputs) - first * COLS, j->x.group ? 1 : *j->x.scale);
        Ahead ahead = {p->data + next * bytes, p->data + (s.strips > 1 ? MIN(next + s.width, panels) : 0) * bytes,
                       divide_up(STEP * bytes, p->depth * COLS * divide_up(bottom - top, ROWS))};
        const Tile *t = tiles;
        for (int64_t m = top; m < bottom; m += ROWS, t++) {
            const int count = MIN(ROWS, bottom - m);
            expect(&j->then.out, t->row, count, columns.first, columns.count);
            expect(&j->then.other, t->row, count, columns.first, columns.count);
            (streams ? p->group ? nibble_sweep_one_row : sweep_one_row : p->group ? nibble_sweep_for(count) : sweep_for(count))(p, first, last, t, sums, &ahead);
            finish(w, &j->then, &columns, &(Sums){(float *)sums, SUMS, count, 1, t->row, t->uniform ? NULL : t->scale});
        }
    }
}
