/* Checks of the jobs in jobs/layers.h. check.h says how they are written. */
#pragma once
#include "packed.h"
#include "parts.h"

/* Returns the width of the input. */
CHECKING int64_t check_groups(Check *check, int64_t groups, int64_t channels, int64_t outputs) {
    REQUIRE(outputs % MAX(groups, 1) == 0);
    return times(MAX(groups, 1), channels);
}

static void check_multiply_on_tile(Check *check, const Multiply *job) {
    REQUIRE(job->x.scale && !job->x.column_zeros && !(job->rows.chosen && job->windows.kernel[0]));
    check_rows(check, &job->rows);
    const int64_t width = check_groups(check, job->groups, job->channels, job->weights.outputs);
    const int64_t taps = reads_windows(check, &job->x, &job->windows, job->rows.count, width);
    check_packed(check, &job->weights, times(job->channels, taps));
    check_epilogue(check, &job->then, job->rows.count, job->weights.outputs);
}

static void check_float_multiply(Check *check, const FloatMultiply *job) {
    REQUIRE(!job->x.scale && !(job->rows.chosen && job->windows.kernel[0]));
    check_rows(check, &job->rows);
    const int64_t width = check_groups(check, job->groups, job->channels, job->weights.outputs);
    const int64_t taps = reads_windows(check, &job->x, &job->windows, job->rows.count, width);
    const int64_t depth = times(job->channels, taps);
    check_weights(check, &job->weights, depth);
    NEEDS_SCRATCH(times(depth, MIN(job->rows.count + FLOAT_ROWS, TALLEST_FLOAT_BAND) * sizeof(float)));
    check_epilogue(check, &job->then, job->rows.count, job->weights.outputs);
}

static void check_depthwise(Check *check, const Depthwise *job) {
    const Windows *windows = &job->windows;
    REQUIRE(job->x.scale && job->multiplier > 0 && job->channels % job->multiplier == 0);
    REQUIRE(windows->kernel[0] == 1 && windows->input[0] == 1 && windows->output[0] == 1);
    const int64_t rows = times(job->images, times(windows->output[1], windows->output[2]));
    const int64_t taps = reads_windows(check, &job->x, windows, rows, job->channels / job->multiplier);
    READS(job->weights, sizeof(int8_t), {taps, job->channels}, {job->channels, 1});
    LOOPS(job->images, extent(windows, 1, windows->output[1]), extent(windows, 2, windows->output[2]), job->channels);
    const int64_t stretch = MIN(round_up(windows->output[2], DEPTHWISE_PIXELS), WIDEST_PATCH);
    const int64_t ring = times(extent(windows, 1, 1), QUAD * stretch * divide_up(windows->kernel[2], LANE_TAPS));
    NEEDS_SCRATCH(times(ring + extent(windows, 2, stretch) + LANE_TAPS * windows->dilation[2], VECTOR_BYTES));
    check_epilogue(check, &job->then, rows, job->channels);
}

static void check_float_depthwise(Check *check, const FloatDepthwise *job) {
    const Windows *windows = &job->windows;
    REQUIRE(!job->x.scale && windows->kernel[0] == 1 && windows->input[0] == 1 && windows->output[0] == 1);
    const int64_t rows = times(job->images, times(windows->output[1], windows->output[2]));
    const int64_t taps = reads_windows(check, &job->x, windows, rows, job->channels);
    REQUIRE(!job->weights.group && job->weights.outputs == job->channels);
    check_weights(check, &job->weights, taps);
    const int64_t line = extent(windows, 2, windows->output[2] + 1);
    LOOPS(job->images, extent(windows, 1, windows->output[1]), line, job->channels);
    NEEDS_SCRATCH(times(times(extent(windows, 1, MIN(windows->output[1], 4)), line), WINDOW_CHANNELS * sizeof(float)));
    check_epilogue(check, &job->then, rows, job->channels);
}
