/* Pools, interpolation and padding. All are separable: the lines of input that a line of output needs are combined
 * into one, which stays in L1, and then that line's pixels are. Axes 0, 1 and 2 are depth, height and width. */
#pragma once
#include "../stores.h"
#include "../taps.h"

typedef enum { WEIGHTED_FLOATS, LARGEST_FLOATS, LARGEST_CODES } Combination;

/* Compilers make one instruction of the loop. */
INLINE void largest_bytes(const int count, uint8_t *to, const uint8_t *a, const uint8_t *b) {
    uint8_t first[VECTOR_BYTES], second[VECTOR_BYTES];
    memcpy(first, a, count);
    memcpy(second, b, count);
    for (int i = 0; i < count; i++) first[i] = MAX(first[i], second[i]);
    memcpy(to, first, count);
}

/* The last vector overlaps the one before, so nothing past `count` is touched. */
INLINE void largest_in_steps(const int step, uint8_t *to, const uint8_t *a, const uint8_t *b, int64_t count) {
    for (int64_t i = 0; i < count - step; i += step) largest_bytes(step, to + i, a + i, b + i);
    largest_bytes(step, to + count - step, a + count - step, b + count - step);
}

/* `a` may be `to`, and `b` is NULL for a lone tap. Floats are written in whole vectors. */
INLINE void combine_two(const Combination how, void *to, const void *a, float a_weight, const void *b, float b_weight,
                        int64_t count) {
    if (how == LARGEST_CODES) {
        if (count >= VECTOR_BYTES) largest_in_steps(VECTOR_BYTES, to, a, b ? b : a, count);
        else if (count >= 16) largest_in_steps(16, to, a, b ? b : a, count);
        else largest_in_steps(1, to, a, b ? b : a, count);
        return;
    }
    for (int64_t i = 0; i < count; i += LANES) {
        Floats values = load_some((const float *)a + i, count - i);
        if (how == WEIGHTED_FLOATS) values *= a_weight;
        if (b) {
            const Floats others = load_some((const float *)b + i, count - i);
            if (how == WEIGHTED_FLOATS) values = multiply_add(others, broadcast(b_weight), values);
            else values = blend(values != values, values, maximum(values, others));
        }
        store((float *)to + i, values);
    }
}

INLINE int64_t value_bytes(const Combination how) { return how == LARGEST_CODES ? sizeof(uint8_t) : sizeof(float); }

/* Pixels of `channels` values, `stride` bytes apart. With no `data`, they are all padding. */
typedef struct {
    const char *data;
    int64_t stride;
} Pixels;

/* The line of input that a line of output is made from: in `room`, unless it is one of the input's own. */
INLINE Pixels combine_lines(const Combination how, const Resample *job, int64_t line, char *room) {
    const SampledAxis *axes = job->axes;
    const int64_t plane = line / axes[1].output, image = plane / axes[0].output, width = axes[2].input;
    const Samples deep = taps_at(job, 0, plane % axes[0].output), down = taps_at(job, 1, line % axes[1].output);
    const int64_t stride = job->x.stride * value_bytes(how), pixel_bytes = job->channels * value_bytes(how);
    const int64_t run_pixels = stride == pixel_bytes ? width : 1, count = deep.count * down.count;
    Pixels so_far = {NULL, stride};
    float weight_so_far = 1;
    for (int64_t i = 0; i < deep.count; i++) {
        for (int64_t k = 0; k < down.count; k++) {
            const int64_t z = tap_place(&deep, i, axes[0].input), y = tap_place(&down, k, axes[1].input);
            const char *next = job->x.data;
            next += ((image * axes[0].input + z) * axes[1].input + y) * width * stride;
            const float weight = tap_weight(&deep, i) * tap_weight(&down, k);
            if (!so_far.data) {
                so_far.data = next;
                weight_so_far = weight;
                if (count > 1 || weight == 1) continue;
                next = NULL;
            }
            /* Pixels that are combined one by one get whole vectors, so that none spoils the next one's result. */
            const int64_t room_stride = run_pixels > 1 ? pixel_bytes : round_up(pixel_bytes, VECTOR_BYTES);
            for (int64_t x = 0; x < width; x += run_pixels) {
                combine_two(how, room + x * room_stride, so_far.data + x * so_far.stride, weight_so_far,
                            next ? next + x * stride : NULL, weight, run_pixels * job->channels);
            }
            so_far = (Pixels){room, room_stride};
            weight_so_far = 1;
        }
    }
    return so_far;
}

/* One pixel of output, from at least one tap. */
INLINE void combine_pixels(const Combination how, const Samples *taps, Pixels line, int64_t width, int64_t channels,
                           void *to) {
    const char *first = line.data + tap_place(taps, 0, width) * line.stride;
    if (taps->count == 1) combine_two(how, to, first, taps->weights[0], NULL, 0, channels);
    for (int64_t tap = 1; tap < taps->count; tap++) {
        const char *next = line.data + tap_place(taps, tap, width) * line.stride;
        combine_two(how, to, tap == 1 ? first : to, tap == 1 ? taps->weights[0] : 1, next, tap_weight(taps, tap),
                    channels);
    }
}

/* `count` pixels of output, from the row `top`. Codes go straight to their one store, and floats through `block`. */
INLINE void resample_line(const Combination how, Worker *worker, const Resample *job, const Samples *taps, Pixels line,
                          int64_t top, int64_t count, float *block) {
    const int64_t channels = job->channels, width = job->axes[2].input;
    const int64_t block_rows = how == LARGEST_CODES ? count : rows_in_a_block(channels);
    const Matrix codes = job->stores.each[0].to;
    for (int64_t start = 0; start < count; start += block_rows) {
        const int64_t rows = MIN(block_rows, count - start);
        for (int64_t r = 0; r < rows; r++, taps++) {
            void *to = how == LARGEST_CODES ? (void *)((uint8_t *)codes.data + (top + r) * codes.stride)
                                            : (void *)(block + r * channels);
            if (LIKELY(line.data && taps->count)) combine_pixels(how, taps, line, width, channels, to);
            else if (how == LARGEST_CODES) fail(worker, NOT_FINITE); /* the maximum of nothing is minus infinity */
            else for (int64_t i = 0; i < channels; i += LANES) store((float *)to + i, broadcast(job->fill));
        }
        if (how != LARGEST_CODES) write_stores(worker, &job->stores, top + start, rows, block, channels);
    }
}

/* A task is some whole lines, or a segment of a signal's only line. */
INLINE void resample_as(const Combination how, const Resample *job, Worker *worker) {
    const SampledAxis *axes = job->axes;
    const int64_t channels = job->channels, outputs = axes[2].output;
    const int64_t lines = job->images * axes[0].output * axes[1].output;
    if (lines * outputs * channels == 0) return;
    enum { SEGMENT = 256 };
    const int64_t segment = job->dims == 1 ? MIN(SEGMENT, outputs) : outputs, segments = divide_up(outputs, segment);
    const int64_t task_lines = rows_in_a_task(worker, lines, segment * channels);
    const int64_t bands = divide_up(lines, task_lines);

    const int64_t padded_pixel = round_up(channels * value_bytes(how), VECTOR_BYTES);
    const int64_t line_bytes = job->dims == 1 ? 0 : axes[2].input * padded_pixel;
    const int64_t block_bytes = round_up((rows_in_a_block(channels) * channels + LANES) * sizeof(float), CACHE_LINE);
    char *room = begin_job(worker, segments * bands, line_bytes + block_bytes + segment * sizeof(Samples));
    int64_t known_left = -1;
    FOR_EACH_TASK(task, worker) {
        Samples *taps = (Samples *)(room + line_bytes + block_bytes);
        const int64_t left = task / bands * segment, count = MIN(segment, outputs - left);
        for (int64_t at = 0; left != known_left && at < count; at++) taps[at] = taps_at(job, 2, left + at);
        known_left = left;
        const int64_t top = task % bands * task_lines;
        for (int64_t line = top; line < MIN(top + task_lines, lines); line++) {
            const Pixels input = combine_lines(how, job, line, room);
            resample_line(how, worker, job, taps, input, line * outputs + left, count, (float *)(room + line_bytes));
        }
    }
}

NOINLINE void resample(const Resample *job, Worker *worker) {
    if (job->x.scale) resample_as(LARGEST_CODES, job, worker);
    else if (job->takes_maximum) resample_as(LARGEST_FLOATS, job, worker);
    else resample_as(WEIGHTED_FLOATS, job, worker);
}
