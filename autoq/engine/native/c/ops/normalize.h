/* Normalizes and quantizes a row at a time. */
#pragma once
#include "../epilogue.h"

/* The mean of a row's distances from `centre`, to the `power` 1 or 2. */
INLINE float moment(const int power, const float *x, int64_t width, float centre) {
    Floats sum[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES) {
        UNROLLED(v, 4) {
            const Floats distance = load(x + i + v * LANES) - centre;
            sum[v] = power == 2 ? multiply_add(distance, distance, sum[v]) : sum[v] + distance;
        }
    }
    for (; i < width; i += LANES) {
        const Ints is_past_the_end = lane_numbers() >= (int32_t)(width - i);
        const Floats distance = zero_where(is_past_the_end, load_some(x + i, width - i) - centre);
        sum[0] = power == 2 ? multiply_add(distance, distance, sum[0]) : sum[0] + distance;
    }
    return sum_across((sum[0] + sum[1]) + (sum[2] + sum[3])) / width;
}

#define NEARLY_CONSTANT 1e-4f /* a variance, as a share of the mean's square */

/* A row is standardized as (x - mean) * inverse_deviation. */
typedef struct {
    float mean, inverse_deviation;
} Statistics;

INLINE Statistics statistics_of(const Normalize *job, const float *x) {
    if (job->kind == BATCH_NORM) return (Statistics){0, 1}; /* its statistics are in the gain and shift */
    float mean = job->kind == LAYER_NORM ? moment(1, x, job->width, 0) : 0;
    float variance = moment(2, x, job->width, mean);
    /* In a nearly constant row, such as a masked one, the mean's rounding or overflow would pass for its spread.
     * Distances from one of its own values are exact. */
    if (job->kind == LAYER_NORM && !(variance > NEARLY_CONSTANT * mean * mean && isfinite(variance))) {
        mean = x[0] + moment(1, x, job->width, x[0]);
        variance = moment(2, x, job->width, mean);
    }
    return (Statistics){mean, 1 / sqrtf(variance + (float)job->norm.eps)};
}

/* `gain` and `shift` are optional, and `staging` has room for whole vectors. Returns where the result is. */
INLINE const float *normalize_row(const Normalize *job, int64_t row, const float *x, const float *gain,
                                  const float *shift, float *staging) {
    const int64_t width = job->width;
    const Statistics statistics = statistics_of(job, x);
    const bool is_staged = !job->out || job->activation.kind;
    float *y = is_staged ? staging : job->out + row * width;
    for (int64_t i = 0; i < width; i += LANES) {
        const Floats standard = (load_some(x + i, width - i) - statistics.mean) * statistics.inverse_deviation;
        const Floats gains = gain ? load_some(gain + i, width - i) : broadcast(1);
        const Floats shifts = shift ? load_some(shift + i, width - i) : broadcast(0);
        store_some(y + i, multiply_add(standard, gains, shifts), is_staged ? LANES : width - i);
    }
    if (job->activation.kind) {
        activate(&job->activation, y, 1, 0, 0, width);
        if (job->out) memcpy(job->out + row * width, y, width * sizeof(float));
    }
    return y;
}

INLINE void quantize_row(Worker *worker, const Quantization *quantization, int64_t row, const float *x, int64_t width) {
    const Matrix *to = &quantization->to;
    if (quantization->range == NOTED) {
        measure_range(x, to->factor, width, (float *)to->data + 2 * row);
        return;
    }
    if (quantization->range == MEASURED) {
        float range[2];
        measure_range(x, to->factor, width, range);
        fit_range(range, quantization->symmetric, to, row);
    }
    write_rows(worker, to, &row, 1, 0, x, 0, width);
}

NOINLINE void normalize(const Normalize *job, Worker *worker) {
    const int64_t rows = count_of(&job->rows), width = job->width, padded_width = round_up(width, LANES);
    if (width == 0) return;
    const int64_t task_rows = rows_in_a_task(worker, rows, width);
    const int64_t bytes = job->kind == NO_NORM ? 0 : 3 * padded_width * sizeof(float);
    float *staging = begin_job(worker, divide_up(rows, task_rows), bytes);
    const float *gain = job->norm.weight, *shift = job->norm.bias;
    if (job->kind == BATCH_NORM && staging) {
        float *folded_gain = staging + padded_width, *folded_shift = staging + 2 * padded_width;
        for (int64_t i = 0; i < width; i++) {
            folded_gain[i] = 1;
            folded_shift[i] = 0;
        }
        fold_batch_norm(&job->norm, 0, width, folded_gain, folded_shift);
        gain = folded_gain;
        shift = folded_shift;
    }
    FOR_EACH_TASK(task, worker) {
        for (int64_t place = task * task_rows; place < MIN((task + 1) * task_rows, rows); place++) {
            const int64_t row = row_at(&job->rows, place);
            const float *x = (const float *)job->x.data + row * job->x.stride;
            if (job->kind != NO_NORM) x = normalize_row(job, row, x, gain, shift, staging);
            for (int i = 0; i < LENGTH(job->codes) && job->codes[i].to.data; i++)
                quantize_row(worker, &job->codes[i], row, x, width);
        }
    }
}

static void fit_groups(const Fit *job, Worker *worker) {
    if (job->rows == 0) return;
    const int64_t group_rows = job->to.group ? job->to.group : job->rows;
    begin_job(worker, job->rows / group_rows, 0);
    FOR_EACH_TASK(group, worker) {
        float range[2];
        measure_range(job->ranges + 2 * group * group_rows, NULL, 2 * group_rows, range);
        fit_range(range, job->symmetric, &job->to, group);
    }
}
