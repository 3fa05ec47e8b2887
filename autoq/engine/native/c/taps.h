/* Which places along one axis of its input an output of a Resample is made from, and with what weights.
 * Coordinates are computed in float and in torch's order, so that they round to the same pixels. */
#pragma once
#include "autoq.h"
#include "compiler.h"

enum { TAP_WEIGHTS = 4 };

/* `count` places, `step` apart. One outside the input stands for the nearest inside. */
typedef struct {
    int64_t first, count, step;
    float weights[TAP_WEIGHTS]; /* the last is also that of any further taps */
} Samples;

INLINE int64_t tap_place(const Samples *taps, int64_t tap, int64_t size) {
    return MAX(0, MIN(taps->first + tap * taps->step, size - 1));
}

INLINE float tap_weight(const Samples *taps, int64_t tap) { return taps->weights[MIN(tap, TAP_WEIGHTS - 1)]; }

INLINE Samples even_taps(int64_t first, int64_t count, int64_t step, float weight) {
    return (Samples){first, count, step, {weight, weight, weight, weight}};
}

INLINE Samples one_tap(int64_t place) { return even_taps(place, 1, 1, 1); }

INLINE Samples window_taps(const Resample *job, const SampledAxis *axis, int64_t at) {
    const int64_t start = at * axis->stride - axis->before, step = axis->dilation;
    const int64_t skipped = start < 0 ? divide_up(-start, step) : 0;
    const int64_t count = MAX(0, MIN(axis->kernel, divide_up(axis->input - start, step)) - skipped);
    int64_t divisor = job->counts_padding ? MIN(axis->kernel, axis->input + axis->before - start) : count;
    if (job->divisor) divisor = axis == job->axes + LENGTH(job->axes) - 1 ? job->divisor : 1;
    return even_taps(start + skipped * step, count, step, job->takes_maximum ? 1 : 1.f / divisor);
}

INLINE Samples bin_taps(const Resample *job, const SampledAxis *axis, int64_t at) {
    const int64_t start = at * axis->input / axis->output;
    const int64_t count = divide_up((at + 1) * axis->input, axis->output) - start;
    return even_taps(start, count, 1, job->takes_maximum ? 1 : 1.f / count);
}

/* How far neighbouring outputs are apart in the input. */
INLINE float pitch_of(const Resample *job, const SampledAxis *axis) {
    if (job->aligns_corners) return axis->output > 1 ? (float)(axis->input - 1) / (axis->output - 1) : 0;
    return axis->scale > 0 ? (float)(1 / axis->scale) : (float)axis->input / axis->output;
}

INLINE int64_t pixel_at(const SampledAxis *axis, float coordinate) {
    return (int64_t)fmaxf(-1, fminf(floorf(coordinate), axis->input));
}

/* Keys's kernel with a = -0.75, within one pixel of its centre and beyond that. */
INLINE float cubic_near(float x) { return (1.25f * x - 2.25f) * x * x + 1; }
INLINE float cubic_far(float x) { return ((-0.75f * x + 3.75f) * x - 6) * x + 3; }

INLINE Samples interpolating_taps(const Resample *job, const SampledAxis *axis, int64_t at) {
    const float pitch = pitch_of(job, axis);
    float coordinate = job->aligns_corners ? pitch * at : fmaf(pitch, at + .5f, -.5f);
    if (job->sampling == BY_LINEAR) coordinate = fmaxf(coordinate, 0);
    const int64_t left = MIN(pixel_at(axis, coordinate), axis->input - 1);
    const float t = fminf(fmaxf(coordinate - left, 0), 1);
    if (job->sampling == BY_LINEAR) return (Samples){left, 2, 1, {1 - t, t}};
    return (Samples){left - 1, 4, 1, {cubic_far(t + 1), cubic_near(t), cubic_near(1 - t), cubic_far(1 - t + 1)}};
}

INLINE Samples padding_taps(const Resample *job, const SampledAxis *axis, int64_t at) {
    const int64_t place = at - axis->before, size = axis->input;
    if ((place >= 0 && place < size) || job->sampling == PAD_REPLICATE) return one_tap(place);
    if (job->sampling == PAD_REFLECT) return one_tap(place < 0 ? -place : 2 * (size - 1) - place);
    if (job->sampling == PAD_CIRCULAR) return one_tap(place < 0 ? place + size : place - size);
    return even_taps(0, 0, 1, 1);
}

NOINLINE Samples taps_at(const Resample *job, int number, int64_t at) {
    const SampledAxis *axis = job->axes + number;
    if (number < LENGTH(job->axes) - job->dims) return one_tap(0);
    switch (job->sampling) {
        case BY_WINDOW: return window_taps(job, axis, at);
        case BY_BINS: return bin_taps(job, axis, at);
        case BY_NEAREST: return one_tap(pixel_at(axis, at * pitch_of(job, axis)));
        case BY_NEAREST_EXACT: return one_tap(pixel_at(axis, (at + .5f) * pitch_of(job, axis)));
        case BY_LINEAR:
        case BY_CUBIC: return interpolating_taps(job, axis, at);
        default: return padding_taps(job, axis, at);
    }
}
