/* Reductions over the middle axis of [outer][count][width], and softmax over rows.
 * A vector's lanes hold neighbouring columns or, where there is one column, neighbouring values of it. */
#pragma once
#include "../functions.h"
#include "../tasks.h"

enum { RUN_VECTORS = 64 }; /* a sum is taken in runs of this many, which are added in double */

/* `count` vectors, `stride` apart. Each has `lanes` values, and the last `last_lanes`. */
typedef struct {
    const float *x;
    int64_t count, stride, lanes, last_lanes;
} Series;

INLINE Series along_row(const float *x, int64_t count) {
    return (Series){x, divide_up(count, LANES), LANES, LANES, count - (count - 1) / LANES * LANES};
}

/* The lanes that it lacks hold `missing`. */
INLINE Floats member(Series series, int64_t i, Floats missing) {
    const int64_t lanes = i + 1 < series.count ? series.lanes : series.last_lanes;
    const float *x = series.x + i * series.stride;
    return LIKELY(lanes == LANES) ? load(x) : blend(lane_numbers() < (int32_t)lanes, load_some(x, lanes), missing);
}

/* Each lane's sum of distances from `centre`, or of their `squares`. */
INLINE void add_up(const bool squares, Series series, Floats centre, Doubles *total) {
    *total = (Doubles){0};
    for (int64_t start = 0; start < series.count; start += RUN_VECTORS) {
        Floats run = {0};
        for (int64_t i = start; i < MIN(start + RUN_VECTORS, series.count); i++) {
            const Floats x = member(series, i, centre);
            run += squares ? (x - centre) * (x - centre) : x - centre;
        }
        *total += __builtin_convertvector(run, Doubles);
    }
}

INLINE double total_across(const Doubles *total) {
    double lanes[LANES];
    memcpy(lanes, total, sizeof lanes);
    UNROLLED(step, __builtin_ctz(LANES)) {
        const int half = LANES / 2 >> step;
        UNROLLED(i, half) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

/* With `across`, all lanes get the one result. */
INLINE Floats divided_total(const bool squares, Series series, bool across, Floats centre, double divisor) {
    Doubles total;
    add_up(squares, series, centre, &total);
    return across ? broadcast(total_across(&total) / divisor) : __builtin_convertvector(total / divisor, Floats);
}

/* Of the values times `sign`. */
INLINE Floats highest_of(Series series, bool across, float sign) {
    Floats highest = broadcast(-INFINITY);
    Ints is_nan = {0};
    for (int64_t i = 0; i < series.count; i++) {
        const Floats x = member(series, i, broadcast(-INFINITY * sign)) * sign;
        highest = maximum(x, highest);
        is_nan |= x != x;
    }
    if (across) return broadcast(any_lane(is_nan) ? NAN : maximum_across(highest));
    return blend(is_nan, broadcast(NAN), highest);
}

/* The mean is measured from one of the values, so that equal values have no variance at all. */
INLINE Floats variance_of(Series series, bool across, int64_t count) {
    const Floats origin = across ? broadcast(*series.x) : member(series, 0, broadcast(0));
    const Floats mean = origin + divided_total(false, series, across, origin, count);
    return divided_total(true, series, across, mean, count);
}

NOINLINE Floats summary_of(int64_t summary, Series series, bool across, int64_t count) {
    if (summary == HIGHEST || summary == FIRST_HIGHEST) return highest_of(series, across, 1);
    if (summary == LOWEST || summary == FIRST_LOWEST) return -highest_of(series, across, -1);
    if (summary == VARIANCE && count) return variance_of(series, across, count);
    return divided_total(false, series, across, broadcast(0), summary == TOTAL ? 1 : count);
}

/* NaN finds NaN. */
INLINE int64_t first_place_of(float value, const float *x, int64_t count, int64_t stride) {
    int64_t i = 0;
    while (i + 1 < count && x[i * stride] != value && x[i * stride] == x[i * stride]) i++;
    return i;
}

NOINLINE void summarize(const Summarize *job, Worker *worker) {
    const int64_t count = job->count, width = job->width, blocks = divide_up(width, LANES);
    const bool across = width == 1 && job->stride == 1;
    const int64_t units = job->outer * blocks, task_units = rows_in_a_task(worker, units, count * MIN(width, LANES));
    begin_job(worker, divide_up(units, task_units), 0);
    FOR_EACH_TASK(task, worker) {
        int64_t outer = task * task_units / blocks, first = task * task_units % blocks * LANES;
        for (int64_t left = MIN(task_units, units - task * task_units); left > 0; left--) {
            const float *x = job->x + outer * job->outer_stride + first;
            const int64_t lanes = MIN(LANES, width - first), at = outer * width + first;
            const Series series = across ? along_row(x, count) : (Series){x, count, job->stride, lanes, lanes};
            const Floats y = summary_of(job->summary, series, across, count);
            /* torch adds these squares in double, and takes the root for a deviation there. */
            if (job->summary == VARIANCE && any_lane(y == INFINITY)) fail(worker, NOT_FINITE);
            if (job->summary == FIRST_HIGHEST || job->summary == FIRST_LOWEST) {
                for (int64_t i = 0; i < lanes; i++)
                    ((int64_t *)job->out)[at + i] = first_place_of(y[i], x + i, count, job->stride);
            } else {
                store_some((float *)job->out + at, y, lanes);
            }
            first += LANES;
            if (first >= width) first = 0, outer++;
        }
    }
}

INLINE void softmax_row(const Softmax *job, const float *x, float *out) {
    const int64_t width = job->width;
    const Series series = along_row(x, width);
    const Floats highest = highest_of(series, true, 1);
    Doubles total = {0};
    for (int64_t i = 0; i < series.count; i++) {
        const int64_t lanes = MIN(LANES, width - i * LANES);
        const Floats distance = member(series, i, highest) - highest;
        /* A weight that would underflow is not computed, since that is very slow. */
        const Ints vanishes = (distance < -104) | (lane_numbers() >= (int32_t)lanes);
        const Floats weights = zero_where(vanishes, exponential(zero_where(vanishes, distance)));
        total += __builtin_convertvector(weights, Doubles);
        store_some(out + i * LANES, job->takes_logarithm ? distance : weights, lanes);
    }
    const double sum = total_across(&total);
    const float factor = job->takes_logarithm ? 1 : 1 / sum, shift = job->takes_logarithm ? logf(sum) : 0;
    for (int64_t i = 0; i < width; i += LANES)
        store_some(out + i, load_some(out + i, width - i) * factor - shift, width - i);
}

NOINLINE void softmax(const Softmax *job, Worker *worker) {
    const int64_t rows = job->width ? job->rows : 0, task_rows = rows_in_a_task(worker, rows, job->width);
    begin_job(worker, divide_up(rows, task_rows), 0);
    FOR_EACH_TASK(task, worker) {
        for (int64_t row = task * task_rows; row < MIN((task + 1) * task_rows, rows); row++)
            softmax_row(job, job->x + row * job->stride, job->out + row * job->width);
    }
}
