/* Depthwise convolutions on floats, and pools. A task decodes a band of lines of one block of channels once, padded,
 * and slides over them. */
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

/* The channels from `first` of one line of an image, as [width][WINDOW_CHANNELS] from the padding's left edge.
 * Codes lose their zero point. Returns the taint of floats. */
INLINE Floats decode_line(const Window *job, int64_t image, int64_t y, int64_t first, int64_t width, float *to) {
    const Windows *windows = &job->windows;
    const int64_t count = MIN(WINDOW_CHANNELS, job->channels - first);
    const int64_t left = is_inside(windows, 1, y) ? MIN(windows->before[2], width) : width;
    const int64_t right = MIN(left + windows->input[2], width);
    const Floats padding = broadcast(job->reduction == MAXIMUM ? -INFINITY : 0);
    for (int64_t i = 0; i < left * WINDOW_VECTORS; i++) store(to + i * LANES, padding);
    for (int64_t i = right * WINDOW_VECTORS; i < width * WINDOW_VECTORS; i++) store(to + i * LANES, padding);

    const uint8_t *codes = job->x.scale ? job->x.data : NULL;
    const float *floats = job->x.data;
    const int64_t group = job->x.group ? image : 0;
    const Ints zero = broadcast_int(codes ? job->x.zero[group] : 0);
    int64_t from = (image * windows->input[1] + y) * windows->input[2] * job->x.stride + first;
    Floats taint = {0};
    for (float *pixel = to + left * WINDOW_CHANNELS; pixel < to + right * WINDOW_CHANNELS; pixel += WINDOW_CHANNELS) {
        if (codes && count == WINDOW_CHANNELS) {
            UNROLLED(v, WINDOW_VECTORS) {
                store(pixel + v * LANES, to_floats(load_codes(codes + from + v * LANES) - zero));
            }
        } else {
            for (int64_t i = 0; i < WINDOW_CHANNELS; i += LANES) {
                Floats values = {0};
                if (i < count && codes) {
                    values = to_floats(load_some_codes(codes + from + i, count - i) - zero);
                } else if (i < count) {
                    values = load_some(floats + from + i, count - i);
                    taint += add_taint(broadcast(0), values);
                }
                store(pixel + i, values);
            }
        }
        from += job->x.stride;
    }
    return taint;
}

/* As [taps][WINDOW_CHANNELS]. Past the last of `count` channels, they repeat it. */
INLINE void pack_window_weights(const Window *job, int64_t first, int64_t count, float *to) {
    const Weights *weights = &job->weights;
    const int64_t taps = taps_of(&job->windows);
    for (int64_t channel = 0; channel < WINDOW_CHANNELS; channel++) {
        const int64_t start = (first + MIN(channel, count - 1)) * weights->output_stride;
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t at = start + tap * weights->input_stride;
            to[tap * WINDOW_CHANNELS + channel] = job->reduction == AVERAGE ? 1.f / taps : weight_at(weights, at);
        }
    }
}

typedef enum { WEIGHTED_SUM, LARGEST, LARGEST_OR_NAN } Slide;

INLINE Floats reduce(const Slide slide, Floats so_far, Floats values, const float *weights) {
    if (slide == LARGEST) return maximum(so_far, values);
    if (slide == LARGEST_OR_NAN) return blend(so_far != so_far, so_far, maximum(so_far, values));
    return multiply_add(values, load(weights), so_far);
}

/* One line of outputs, as [outputs rounded up to WINDOW_POSITIONS][WINDOW_CHANNELS]. */
INLINE void slide_along_line(const Slide slide, const Windows *windows, const float *lines, int64_t width,
                             const float *weights, float *out) {
    const int64_t next_output = windows->stride[2] * WINDOW_CHANNELS, next_tap = windows->dilation[2] * WINDOW_CHANNELS;
    for (int64_t at = 0; at < windows->output[2]; at += WINDOW_POSITIONS) {
        Floats result[WINDOW_POSITIONS][WINDOW_VECTORS];
        UNROLLED(p, WINDOW_POSITIONS) UNROLLED(v, WINDOW_VECTORS) {
            result[p][v] = broadcast(slide == WEIGHTED_SUM ? 0 : -INFINITY);
        }
        const float *weight = weights;
        for (int64_t y = 0; y < windows->kernel[1]; y++) {
            const float *x = lines + y * windows->dilation[1] * width * WINDOW_CHANNELS;
            for (int64_t tap = 0; tap < windows->kernel[2]; tap++, x += next_tap, weight += WINDOW_CHANNELS) {
                UNROLLED(v, WINDOW_VECTORS) UNROLLED(p, WINDOW_POSITIONS) {
                    const Floats values = load(x + p * next_output + v * LANES);
                    result[p][v] = reduce(slide, result[p][v], values, weight + v * LANES);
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
INLINE int64_t window_band_lines(const Window *job, int64_t blocks, int64_t line_size, int64_t threads) {
    enum { LEAST_LINES = 4, TASKS_PER_THREAD = 4 };
    const int64_t fitting = WINDOW_BAND_BYTES / (line_size * (int64_t)sizeof(float)) / job->windows.stride[1];
    const int64_t wanted_bands = divide_up(TASKS_PER_THREAD * threads, job->images * blocks);
    return MIN(MAX(LEAST_LINES, fitting), divide_up(job->windows.output[1], wanted_bands));
}

static void window(const Window *job, Worker *worker) {
    const Windows *windows = &job->windows;
    const int64_t height = windows->output[1], outputs = windows->output[2];
    if (job->images * job->channels * height * outputs == 0) return;
    const int64_t padded_outputs = round_up(outputs, WINDOW_POSITIONS), width = extent(windows, 2, padded_outputs);
    const int64_t blocks = divide_up(job->channels, WINDOW_CHANNELS), line_size = width * WINDOW_CHANNELS;
    const int64_t band_lines = window_band_lines(job, blocks, line_size, worker->team->threads);
    const int64_t bands = divide_up(height, band_lines);

    const int64_t weights_size = taps_of(windows) * WINDOW_CHANNELS, sums_size = padded_outputs * WINDOW_CHANNELS;
    const int64_t lines_size = extent(windows, 1, band_lines) * line_size;
    const int64_t bytes = (weights_size + sums_size + lines_size + outputs) * sizeof(float) + outputs * sizeof(int64_t);
    float *weights = begin_job(worker, job->images * bands * blocks, bytes);
    if (!weights) return;
    float *sums = weights + weights_size, *lines = sums + sums_size;
    int64_t *out_row = (int64_t *)(lines + lines_size);
    float *row_scale = job->x.group ? (float *)(out_row + outputs) : NULL;

    Columns columns;
    clear_columns(&columns);
    FOR_EACH_TASK(task, worker) {
        const int64_t first = task % blocks * WINDOW_CHANNELS, count = MIN(WINDOW_CHANNELS, job->channels - first);
        const int64_t image = task / blocks / bands;
        const int64_t top = task / blocks % bands * band_lines, bottom = MIN(top + band_lines, height);
        if (job->reduction != MAXIMUM && columns.first != first) pack_window_weights(job, first, count, weights);
        set_columns(&columns, &job->then, first, count, job->x.scale && !job->x.group ? *job->x.scale : 1);

        const int64_t first_line = top * windows->stride[1] - windows->before[1];
        Floats taint = {0};
        for (int64_t line = 0; line < extent(windows, 1, bottom - top); line++)
            taint += decode_line(job, image, first_line + line, first, width, lines + line * line_size);
        const bool may_hold_nan = is_tainted(taint);

        for (int64_t at = 0; row_scale && at < outputs; at++) row_scale[at] = job->x.scale[image];
        for (int64_t y = top; y < bottom; y++) {
            const float *from = lines + (y - top) * windows->stride[1] * line_size;
            if (job->reduction != MAXIMUM) slide_along_line(WEIGHTED_SUM, windows, from, width, weights, sums);
            else if (may_hold_nan) slide_along_line(LARGEST_OR_NAN, windows, from, width, weights, sums);
            else slide_along_line(LARGEST, windows, from, width, weights, sums);
            const int64_t first_row = (image * height + y) * outputs;
            for (int64_t at = 0; at < outputs; at++) out_row[at] = first_row + at;
            const Sums result = {
                .data = sums,
                .stride = WINDOW_CHANNELS,
                .rows = outputs,
                .row = out_row,
                .scale = row_scale,
            };
            run_epilogue(worker, &job->then, &columns, &result);
        }
    }
}
