/* Products of two matrices of floats, on attention's tile. A task is one band of a matrix's rows by one strip of its
 * columns, and packs each panel of the strip when a tile first needs it. With picks, the strip is the whole matrix,
 * and a tile computes only the columns from the least to the greatest that its rows pick. */
#pragma once
#include "../odometer.h"
#include "../tiles/attention.h"

enum { MATMUL_AXES = 3, STRIP_FLOATS = 32768 };

/* One task's matrices, and its thread's scratch memory. */
typedef struct {
    const float *a, *b;
    const int64_t *picks;
    float *out;
    int64_t columns, padded_depth, sums_stride;
    float *panels, *sums, *staging;
    bool *is_packed;
} MatmulStrip;

INLINE void pack_strip_panel(Worker *worker, const Matmul *job, const MatmulStrip *strip, int64_t number) {
    const int64_t first = number * HEAD_COLUMNS, count = MIN(HEAD_COLUMNS, strip->columns - first);
    const float *b = strip->b + first * job->b.column;
    float unused[HEAD_COLUMNS];
    const HeadPanels panel = {strip->panels + first * strip->padded_depth, strip->padded_depth, unused, unused};
    if (job->b.column == 1) pack_values(worker, false, (Tokens){b, job->b.row, job->depth, count}, panel);
    else pack_keys(worker, false, (Tokens){b, job->b.column, count, job->depth}, panel, strip->staging);
    strip->is_packed[number] = true;
}

/* The sums of up to HEAD_ROWS rows from `top`, for the strip's columns from `start` to `stop` at least. */
INLINE void multiply_strip(Worker *worker, const Matmul *job, const MatmulStrip *strip, int64_t top, int rows,
                           int64_t start, int64_t stop) {
    start = start / HEAD_COLUMNS * HEAD_COLUMNS;
    for (int64_t number = start / HEAD_COLUMNS; number * HEAD_COLUMNS < stop; number++)
        if (!strip->is_packed[number]) pack_strip_panel(worker, job, strip, number);
    HeadProduct product = {
        .left = strip->a + top * job->a.row,
        .left_stride = job->a.row,
        .panels = strip->panels + start * strip->padded_depth,
        .panel_size = strip->padded_depth * HEAD_COLUMNS,
        .depth = job->depth,
        .columns = round_up(stop - start, CHUNK),
        .out = strip->sums + start,
        .out_stride = strip->sums_stride,
    };
    if (rows < padded_head_rows(rows)) { /* the tile would read past the last row */
        for (int r = 0; r < padded_head_rows(rows); r++) {
            const float *row = product.left + MIN(r, rows - 1) * job->a.row;
            memcpy(strip->staging + r * job->depth, row, job->depth * sizeof(float));
        }
        product.left = strip->staging;
        product.left_stride = job->depth;
    }
    multiply_head(false, rows, product);
}

INLINE void matmul_tile(Worker *worker, const Matmul *job, const MatmulStrip *strip, int64_t top, int rows) {
    const int64_t picked = job->picked;
    int64_t least = 0, greatest = strip->columns - 1;
    if (strip->picks) {
        least = INT64_MAX, greatest = INT64_MIN;
        for (int r = 0; r < rows; r++) {
            const int64_t *picks = strip->picks + (top + r) * job->picks.row;
            for (int64_t i = 0; i < picked; i++) {
                least = MIN(least, picks[i]);
                greatest = MAX(greatest, picks[i]);
            }
        }
        if (least < 0 || greatest >= strip->columns) {
            fail(worker, BAD_INDEX);
            return;
        }
    }
    multiply_strip(worker, job, strip, top, rows, least, greatest + 1);
    for (int r = 0; r < rows; r++) {
        const float *sums = strip->sums + r * strip->sums_stride;
        float *out = strip->out + (top + r) * job->out.row;
        if (strip->picks) {
            const int64_t *picks = strip->picks + (top + r) * job->picks.row;
#pragma GCC unroll 4
            for (int64_t i = 0; i < picked; i++) memcpy(out + i, sums + picks[i], sizeof(float));
        } else {
            for (int64_t i = 0; i < strip->columns; i += LANES) store_some(out + i, load(sums + i), strip->columns - i);
        }
    }
}

NOINLINE void matmul(const Matmul *job, Worker *worker) {
    enum { TASKS_PER_THREAD = 3, LEAST_TILES_IN_A_BAND = 4 };
    const int64_t matrices = positions_in(MATMUL_AXES, job->batch);
    if (!matrices || !job->rows || !job->columns || (job->picks.data && !job->picked)) return;
    const int64_t depth = round_up(MAX(job->depth, 1), 8), panels = divide_up(job->columns, HEAD_COLUMNS);
    const int64_t threads = worker->team->threads;
    const int64_t wanted = divide_up(threads > 1 ? TASKS_PER_THREAD * threads : 1, matrices);
    const int64_t in_cache = STRIP_FLOATS / (depth * HEAD_COLUMNS);
    const int64_t strip_panels = job->picks.data ? panels : MAX(1, MIN(in_cache, panels / wanted));
    const int64_t strips = divide_up(panels, strip_panels), strip_columns = strip_panels * HEAD_COLUMNS;
    const int64_t most_bands = divide_up(job->rows, LEAST_TILES_IN_A_BAND * HEAD_ROWS);
    const int64_t band_rows = round_up(divide_up(job->rows, MIN(most_bands, divide_up(wanted, strips))), HEAD_ROWS);
    const int64_t size[] = {job->batch[0], job->batch[1], job->batch[2], strips, divide_up(job->rows, band_rows)};

    MatmulStrip strip = {.padded_depth = depth, .sums_stride = strip_columns + CHUNK};
    const int64_t floats = strip_columns * depth + HEAD_ROWS * strip.sums_stride + 8 * depth;
    strip.panels = begin_job(worker, positions_in(LENGTH(size), size), floats * sizeof(float) + strip_panels);
    FOR_EACH_TASK(task, worker) {
        const Odometer position = odometer_at(LENGTH(size), size, task);
        const int64_t first = position.index[MATMUL_AXES] * strip_columns;
        const int64_t top = position.index[MATMUL_AXES + 1] * band_rows, bottom = MIN(top + band_rows, job->rows);
        const float *b = (const float *)job->b.data + strided_offset(MATMUL_AXES, job->b.batch, &position);
        const int64_t columns = MIN(strip_columns, job->columns - first);
        strip.sums = strip.panels + strip_columns * depth;
        strip.staging = strip.sums + HEAD_ROWS * strip.sums_stride;
        strip.is_packed = (bool *)(strip.panels + floats);
        if (strip.b != b + first * job->b.column || strip.columns != columns) memset(strip.is_packed, 0, strip_panels);
        strip.b = b + first * job->b.column;
        strip.columns = columns;
        strip.a = (const float *)job->a.data + strided_offset(MATMUL_AXES, job->a.batch, &position);
        strip.out = (float *)job->out.data + strided_offset(MATMUL_AXES, job->out.batch, &position) + first;
        if (job->picks.data)
            strip.picks = (const int64_t *)job->picks.data + strided_offset(MATMUL_AXES, job->picks.batch, &position);
        for (int64_t row = top; row < bottom; row += HEAD_ROWS)
            matmul_tile(worker, job, &strip, row, MIN(HEAD_ROWS, bottom - row));
    }
}
