/* Checks of the jobs in jobs/layers.h. check.h says how they are written. */
#pragma once
#include "packed.h"
#include "parts.h"

static void check_multiply_on_tile(Check *check, const Multiply *job) {
    REQUIRE(job->x.scale && !(job->rows.chosen && job->windows.kernel[0]));
    check_rows(check, &job->rows);
    const int64_t taps = reads_windows(check, &job->x, &job->windows, job->rows.count, job->channels);
    check_packed(check, &job->weights, times(job->channels, taps));
    check_epilogue(check, &job->then, job->rows.count, job->weights.outputs);
}

static void check_float_multiply(Check *check, const FloatMultiply *job) {
    REQUIRE(!job->x.scale && !(job->rows.chosen && job->windows.kernel[0]));
    check_rows(check, &job->rows);
    const int64_t taps = reads_windows(check, &job->x, &job->windows, job->rows.count, job->channels);
    const int64_t depth = times(job->channels, taps);
    check_weights(check, &job->weights, depth);
    NEEDS_SCRATCH(times(depth, MIN(job->rows.count + FLOAT_ROWS, TALLEST_FLOAT_BAND) * sizeof(float)));
    check_epilogue(check, &job->then, job->rows.count, job->weights.outputs);
}

static void check_window(Check *check, const Window *job) {
    const Windows *windows = &job->windows;
    REQUIRE(job->reduction <= AVERAGE && windows->kernel[0] == 1 && windows->input[0] == 1 && windows->output[0] == 1);
    const int64_t rows = times(job->images, times(windows->output[1], windows->output[2]));
    const int64_t taps = reads_windows(check, &job->x, windows, rows, job->channels);
    if (job->reduction == WEIGHTED) {
        REQUIRE(!job->weights.group && job->weights.outputs == job->channels);
        check_weights(check, &job->weights, taps);
    }
    const int64_t line = extent(windows, 2, windows->output[2] + 1);
    LOOPS(job->images, extent(windows, 1, windows->output[1]), line, job->channels);
    NEEDS_SCRATCH(times(times(extent(windows, 1, MIN(windows->output[1], 4)), line), WINDOW_CHANNELS * sizeof(float)));
    check_epilogue(check, &job->then, rows, job->channels);
}
