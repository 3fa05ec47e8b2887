/* A depthwise convolution on floats. A task copies a band of lines of one block of channels once, padded, and slides
 * over them. */
#pragma once
#include "../epilogue.h"
#include "../weights.h"
#include "../windows.h"

enum {
    WINDOW_VECTORS = 4,
    WINDOW_CHANNELS = WINDOW_VECTORS * LANES, /* in a block */
    WINDOW_POSITIONS = 2,                     /* outputs that are computed together */
    WINDOW_BAND_BYTES = 48000,
};

/* The channels from `first` of one line of an image, as [width][WINDOW_CHANNELS] from the padding's left edge. */
INLINE void copy_padded_line(const FloatDepthwise *job, int64_t image, int64_t y, int64_t first, int64_t width,
                             float *to) {
    const Windows *windows = &job->windows;
    const int64_t count = MIN(WINDOW_CHANNELS, job->channels - first), stride = job->x.stride;
    const int64_t left = is_inside(windows, 1, y) ? MIN(windows->before[2], width) : width;
    const int64_t right = MIN(left + windows->input[2], width);
    memset(to, 0, left * WINDOW_CHANNELS * sizeof(float));
    memset(to + right * WINDOW_CHANNELS, 0, (width - right) * WINDOW_CHANNELS * sizeof(float));

    const float *x = job->x.data;
    int64_t from = line_start(windows, image, 0, y) * stride + first;
    for (float *pixel = to + left * WINDOW_CHANNELS; pixel < to + right * WINDOW_CHANNELS; pixel += WINDOW_CHANNELS) {
        UNROLLED(v, WINDOW_VECTORS) {
            const int64_t i = v * LANES;
            store(pixel + i, i < count ? load_some(x + from + i, count - i) : broadcast(0));
        }
        from += stride;
    }
}

/* As [taps][WINDOW_CHANNELS]. Past the last of `count` channels, they repeat it. They are scaled here, since sums of
 * integer weights could overflow where the results do not. */
INLINE void pack_window_weights(const FloatDepthwise *job, int64_t first, int64_t count, float *to) {
    const Weights *weights = &job->weights;
    const int64_t taps = taps_of(&job->windows);
    for (int64_t channel = 0; channel < WINDOW_CHANNELS; channel++) {
        const int64_t output = first + MIN(channel, count - 1), start = output * weights->output_stride;
        const float scale = job->then.scale ? job->then.scale[output] : 1;
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t at = start + tap * weights->input_stride;
            to[tap * WINDOW_CHANNELS + channel] = weight_at(weights, at) * scale;
        }
    }
}

/* One line of outputs, as [outputs rounded up to WINDOW_POSITIONS][WINDOW_CHANNELS]. */
INLINE void slide_along_line(const Windows *windows, const float *lines, int64_t width, const float *weights,
                             float *out) {
    const int64_t next_output = windows->stride[2] * WINDOW_CHANNELS, next_tap = windows->dilation[2] * WINDOW_CHANNELS;
    for (int64_t at = 0; at < windows->output[2]; at += WINDOW_POSITIONS) {
        Floats result[WINDOW_POSITIONS][WINDOW_VECTORS];
        UNROLLED(p, WINDOW_POSITIONS) UNROLLED(v, WINDOW_VECTORS) result[p][v] = broadcast(0);
        const float *weight = weights;
        for (int64_t y = 0; y < windows->kernel[1]; y++) {
            const float *x = lines + y * windows->dilation[1] * width * WINDOW_CHANNELS;
            for (int64_t tap = 0; tap < windows->kernel[2]; tap++, x += next_tap, weight += WINDOW_CHANNELS) {
                UNROLLED(v, WINDOW_VECTORS) UNROLLED(p, WINDOW_POSITIONS) {
                    const Floats values = load(x + p * next_output + v * LANES);
                    result[p][v] = multiply_add(values, load(weight + v * LANES), result[p][v]);
                }
            }
        }
        UNROLLED(p, WINDOW_POSITIONS) UNROLLED(v, WINDOW_VECTORS) {
            store(out + p * WINDOW_CHANNELS + v * LANES, result[p][v]);
        }
        lines += WINDOW_POSITIONS * next_output;
        out += WINDOW_POSITIONS * WINDOW_CHANNELS;
    }
}

/* The lines of output in a band: as many as L1 holds the input of, or fewer so that each thread gets a few tasks. */
INLINE int64_t window_band_lines(const FloatDepthwise *job, int64_t blocks, int64_t line_size, int64_t threads) {
    enum { LEAST_LINES = 4, TASKS_PER_THREAD = 4 };
    const int64_t fitting = WINDOW_BAND_BYTES / (line_size * (int64_t)sizeof(float)) / job->windows.stride[1];
    const int64_t wanted_bands = divide_up(TASKS_PER_THREAD * threads, job->images * blocks);
    return MIN(MAX(LEAST_LINES, fitting), divide_up(job->windows.output[1], wanted_bands));
}

static void float_depthwise(const FloatDepthwise *job, Worker *worker) {
    const Windows *windows = &job->windows;
    const int64_t height = windows->output[1], outputs = windows->output[2];
    if (job->images * job->channels * height * outputs == 0) return;
    const int64_t padded_outputs = round_up(outputs, WINDOW_POSITIONS), width = extent(windows, 2, padded_outputs);
    const int64_t blocks = divide_up(job->channels, WINDOW_CHANNELS), line_size = width * WINDOW_CHANNELS;
    const int64_t band_lines = window_band_lines(job, blocks, line_size, worker->team->threads);
    const int64_t bands = divide_up(height, band_lines);

    const int64_t weights_size = taps_of(windows) * WINDOW_CHANNELS, sums_size = padded_outputs * WINDOW_CHANNELS;
    const int64_t lines_size = extent(windows, 1, band_lines) * line_size;
    const int64_t bytes = (weights_size + sums_size + lines_size) * sizeof(float) + outputs * sizeof(int64_t);
    float *weights = begin_job(worker, job->images * bands * blocks, bytes);
    if (!weights) return;
    float *sums = weights + weights_size, *lines = sums + sums_size;
    int64_t *out_row = (int64_t *)(lines + lines_size);

    Epilogue unscaled = job->then;
    unscaled.scale = NULL;
    Columns columns;
    clear_columns(&columns);
    FOR_EACH_TASK(task, worker) {
        const int64_t first = task % blocks * WINDOW_CHANNELS, count = MIN(WINDOW_CHANNELS, job->channels - first);
        const int64_t image = task / blocks / bands;
        const int64_t top = task / blocks % bands * band_lines, bottom = MIN(top + band_lines, height);
        if (columns.first != first) pack_window_weights(job, first, count, weights);
        set_columns(&columns, &unscaled, first, count, 1);

        const int64_t first_line = top * windows->stride[1] - windows->before[1];
        for (int64_t line = 0; line < extent(windows, 1, bottom - top); line++)
            copy_padded_line(job, image, first_line + line, first, width, lines + line * line_size);
        for (int64_t y = top; y < bottom; y++) {
            slide_along_line(windows, lines + (y - top) * windows->stride[1] * line_size, width, weights, sums);
            const int64_t first_row = (image * height + y) * outputs;
            for (int64_t at = 0; at < outputs; at++) out_row[at] = first_row + at;
            const Sums result = {.data = sums, .stride = WINDOW_CHANNELS, .rows = outputs, .row = out_row};
            run_epilogue(worker, &unscaled, &columns, &result);
        }
    }
}
