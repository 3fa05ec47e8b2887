/* A linear layer or convolution on floats. A strip is one panel, packed and used a piece of its depth at a time. */
#pragma once
#include "../epilogue.h"
#include "../functions.h"
#include "../split.h"
#include "../tiles/float.h"
#include "../windows.h"

/* Bands are tall, since each packs the weights again. */
enum { SHORTEST_FLOAT_BAND = 16 * FLOAT_ROWS, TALLEST_FLOAT_BAND = 42 * FLOAT_ROWS };

/* Up to a whole number of tiles, the rows past the last repeat it. */
typedef struct {
    int64_t group, top, rows;
    const float *x[TALLEST_FLOAT_BAND];
    int64_t row[TALLEST_FLOAT_BAND]; /* of the output */
} FloatBand;

/* `gathered` has room for the windows of a convolution. */
INLINE void prepare_float_band(const FloatMultiply *job, int64_t group, int64_t top, int64_t rows, FloatBand *band,
                               float *gathered) {
    const Windows *windows = &job->windows;
    const float *x = (const float *)job->x.data + group * job->channels;
    band->group = group;
    band->top = top;
    band->rows = rows;
    for (int64_t r = 0; r < rows; r++) band->row[r] = row_at(&job->rows, top + r);
    if (has_kernel(windows)) {
        const int64_t depth = job->channels * taps_of(windows);
        const Gathering gathering = {
            .x = (const uint8_t *)x,
            .end = (const uint8_t *)(x + (input_rows(windows, job->rows.count) - 1) * job->x.stride + job->channels),
            .pixel_bytes = job->channels * sizeof(float),
            .pixel_stride = job->x.stride * sizeof(float),
            .read_bytes = depth * sizeof(float),
            .copy_stride = depth * sizeof(float),
        };
        Position position = position_of(windows, top);
        for (int64_t r = 0; r < rows;) {
            uint8_t *copies = (uint8_t *)(gathered + r * depth);
            r += gather_run(windows, &gathering, &position, rows - r, 0, copies, (const uint8_t **)band->x + r);
        }
    } else {
        for (int64_t r = 0; r < rows; r++) band->x[r] = x + band->row[r] * job->x.stride;
    }
    for (int64_t r = rows; r < round_up(rows, FLOAT_ROWS); r++) band->x[r] = band->x[r - 1];
}

/* Where in a row each input is: a weight has its taps side by side, and a window its channels. */
INLINE void find_offsets(int64_t channels, int64_t taps, int64_t *offset) {
    for (int64_t channel = 0; channel < channels; channel++)
        for (int64_t tap = 0; tap < taps; tap++) offset[channel * taps + tap] = tap * channels + channel;
}

/* The band's sums for the outputs from `first`, with the weights times `factor`. */
NOINLINE void multiply_float_band(const Weights *weights, float factor, const FloatBand *band, const int64_t *offset,
                                  int64_t depth, int64_t first, float *panel, float *sums) {
    const int64_t rows = band->rows, tiles = divide_up(rows, FLOAT_ROWS);
    memset(sums, 0, tiles * FLOAT_ROWS * FLOAT_COLUMNS * sizeof(float));
    for (int64_t k = 0; k < depth; k += FLOAT_DEPTH) {
        const int64_t piece = MIN(FLOAT_DEPTH, depth - k);
        const bool is_last = k + piece == depth;
        const int64_t next_first = is_last ? first + FLOAT_COLUMNS : first, next_k = is_last ? 0 : k + piece;
        pack_float_panel(weights, first, k, piece, panel);
        for (int64_t i = 0; factor != 1 && i < piece * FLOAT_COLUMNS; i += LANES)
            store(panel + i, load(panel + i) * factor);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t r = tile * FLOAT_ROWS;
            prefetch_float_panel(weights, next_first, next_k, tile, tiles);
            float_microkernel(rows - r)(band->x + r, offset + k, panel, piece, sums + r * FLOAT_COLUMNS);
        }
    }
}

/* Integer weights are scaled only in the epilogue, so their sums can overflow where the results do not. Such a band is
 * done again with this much room. It is a power of two, so that the other sums keep their digits. */
#define HEADROOM 0x1p24f

INLINE bool has_infinite_sum(const float *sums, int64_t rows) {
    Ints is_infinite = {0};
    for (int64_t i = 0; i < rows * FLOAT_COLUMNS; i += LANES) is_infinite |= magnitude(load(sums + i)) == INFINITY;
    return any_lane(is_infinite);
}

static void float_multiply(const FloatMultiply *job, Worker *worker) {
    const int64_t rows = count_of(&job->rows), outputs = job->weights.outputs;
    if (rows * outputs == 0) return;
    const int64_t taps = taps_of(&job->windows), depth = job->channels * taps;
    const SplitLimits limits = {
        .tile_rows = FLOAT_ROWS,
        .band_rows = MAX(SHORTEST_FLOAT_BAND, MIN(TALLEST_FLOAT_BAND, BAND_BYTES / MAX(depth, 1))),
        .strip_panels = 1,
        .prefers_bands = rows >= outputs,
    };
    const int64_t groups = MAX(job->groups, 1), group_outputs = outputs / groups;
    const int64_t group_strips = divide_up(group_outputs, FLOAT_COLUMNS);
    const Split tasks = split(rows, groups * group_strips, worker->team->threads, limits);

    const int64_t panel_size = FLOAT_DEPTH * FLOAT_COLUMNS, sums_size = tasks.band_rows * FLOAT_COLUMNS;
    const int64_t gathered_size = has_kernel(&job->windows) ? tasks.band_rows * depth : 0;
    const int64_t bytes = (panel_size + sums_size + gathered_size) * sizeof(float) + depth * sizeof(int64_t);
    float *panel = begin_job(worker, tasks.bands * tasks.strips, bytes);
    if (!panel) return;
    float *sums = panel + panel_size;
    int64_t *offset = (int64_t *)(sums + sums_size);
    float *gathered = (float *)(offset + depth);

    FloatBand band;
    band.group = band.top = -1;
    Columns columns;
    clear_columns(&columns);
    FOR_EACH_TASK(task, worker) {
        const int64_t top = task / tasks.strips * tasks.band_rows, strip = task % tasks.strips;
        const int64_t group = strip / group_strips;
        const int64_t first = group * group_outputs + strip % group_strips * FLOAT_COLUMNS;
        if (band.top < 0) find_offsets(job->channels, taps, offset);
        if (band.top != top || band.group != group)
            prepare_float_band(job, group, top, MIN(tasks.band_rows, rows - top), &band, gathered);
        multiply_float_band(&job->weights, 1, &band, offset, depth, first, panel, sums);
        const bool overflows = job->then.scale && has_infinite_sum(sums, band.rows);
        if (overflows) {
            multiply_float_band(&job->weights, 1 / HEADROOM, &band, offset, depth, first, panel, sums);
            clear_columns(&columns);
        }
        const int64_t count = MIN(FLOAT_COLUMNS, (group + 1) * group_outputs - first);
        set_columns(&columns, &job->then, first, count, overflows ? HEADROOM : 1);
        const Sums result = {.data = sums, .stride = FLOAT_COLUMNS, .rows = band.rows, .row = band.row};
        run_epilogue(worker, &job->then, &columns, &result);
        if (overflows) clear_columns(&columns);
    }
}
