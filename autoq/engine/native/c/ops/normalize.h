/* Normalizes and quantizes rows, a block at a time. */
#pragma once
#include "../activations.h"
#include "../hadamard.h"
#include "../stores.h"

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

/* Up to LISTED_ROWS rows of a job. */
typedef struct {
    int64_t count, row[LISTED_ROWS];
} RowList;

INLINE const float *input_row(const Normalize *job, int64_t row) {
    return (const float *)job->x.data + row * job->x.stride;
}

/* A row is standardized as (x - mean) * inverse_deviation. Each step is a long chain of instructions, so it is done
 * for all rows before the next, and their chains overlap. */
INLINE void measure_rows(Worker *worker, const Normalize *job, const RowList *rows, float *mean,
                         float *inverse_deviation) {
    const int64_t width = job->width;
    const bool is_centred = job->kind == LAYER_NORM;
    float variance[LISTED_ROWS];
    for (int64_t r = 0; r < rows->count; r++)
        mean[r] = is_centred ? moment(1, input_row(job, rows->row[r]), width, 0) : 0;
    for (int64_t r = 0; r < rows->count; r++) variance[r] = moment(2, input_row(job, rows->row[r]), width, mean[r]);
    /* In a nearly constant row, such as a masked one, the mean's rounding or overflow would pass for its spread.
     * Distances from one of its own values are exact. */
    for (int64_t r = 0; is_centred && r < rows->count; r++) {
        if (LIKELY(variance[r] > NEARLY_CONSTANT * mean[r] * mean[r] && isfinite(variance[r]))) continue;
        const float *x = input_row(job, rows->row[r]);
        mean[r] = x[0] + moment(1, x, width, x[0]);
        variance[r] = moment(2, x, width, mean[r]);
        if (isinf(variance[r])) fail(worker, NOT_FINITE); /* an overflow must not pass for a gain of zero */
    }
    for (int64_t r = 0; r < rows->count; r++) inverse_deviation[r] = 1 / sqrtf(variance[r] + (float)job->norm.eps);
}

/* The rows of `y` have room for whole vectors. */
INLINE void normalize_rows(Worker *worker, const Normalize *job, const RowList *rows, float *y, int64_t stride) {
    const int64_t width = job->width;
    const float *gain = job->norm.weight, *shift = job->norm.bias;
    float means[LISTED_ROWS], inverse_deviations[LISTED_ROWS];
    measure_rows(worker, job, rows, means, inverse_deviations);
    for (int64_t r = 0; r < rows->count; r++) {
        const float *x = input_row(job, rows->row[r]);
        const float mean = means[r], inverse_deviation = inverse_deviations[r];
        float *out = job->out && !job->activation.kind ? job->out + rows->row[r] * width : NULL;
        for (int64_t i = 0; i < width; i += LANES) {
            const Floats standard = (load_some(x + i, width - i) - mean) * inverse_deviation;
            const Floats gains = gain ? load_some(gain + i, width - i) : broadcast(1);
            const Floats shifts = shift ? load_some(shift + i, width - i) : broadcast(0);
            const Floats values = multiply_add(standard, gains, shifts);
            store(y + r * stride + i, values);
            if (out) store_some(out + i, values, width - i);
        }
    }
    if (!job->activation.kind) return;
    activate(&job->activation, y, rows->count, stride, 0, width);
    const Matrix out = {.data = job->out, .stride = width};
    if (job->out) write_rows(worker, &out, rows->row, rows->count, 0, y, stride, width);
}

INLINE void quantize_row(Worker *worker, const Quantization *quantization, int64_t row, const float *y, int64_t width) {
    const Matrix *to = &quantization->to;
    float range[2];
    if (quantization->range != GIVEN) measure_range(y, to->factor, width, range);
    if (quantization->range == MEASURED) fit_range(range, quantization->symmetric, to, row);
    if (quantization->range == NOTED) memcpy((float *)to->data + 2 * row, range, sizeof range);
    else write_rows(worker, to, &row, 1, 0, y, 0, width);
}

/* The listed rows' values are `stride` apart in `y`. A rotation needs room for one row in `rotated`. */
INLINE void quantize_rows(Worker *worker, const Quantization *quantization, const RowList *rows, const float *y,
                          int64_t stride, int64_t width, float *rotated) {
    const Matrix *to = &quantization->to;
    if (quantization->rotation) {
        Quantization plain = *quantization;
        plain.to.factor = NULL;
        for (int64_t r = 0; r < rows->count; r++) {
            hadamard(rotated, y + r * stride, to->factor, width, quantization->rotation);
            quantize_row(worker, &plain, rows->row[r], rotated, width);
        }
    } else if (quantization->range == GIVEN && group_of(to, rows->row[0]) == group_of(to, rows->row[rows->count - 1])) {
        write_rows(worker, to, rows->row, rows->count, 0, y, stride, width);
    } else {
        for (int64_t r = 0; r < rows->count; r++) quantize_row(worker, quantization, rows->row[r], y + r * stride, width);
    }
}

INLINE bool rotates(const Normalize *job) {
    for (int i = 0; i < LENGTH(job->codes); i++)
        if (job->codes[i].rotation) return true;
    return false;
}

NOINLINE void normalize(const Normalize *job, Worker *worker) {
    const int64_t rows = count_of(&job->rows), width = job->width, padded_width = round_up(width, LANES);
    if (width == 0) return;
    const int64_t task_rows = rows_in_a_task(worker, rows, width);
    const bool has_norm = job->kind != NO_NORM;
    /* Without a norm the rows are read where they are, and chosen ones are not evenly spaced. */
    const int64_t block_rows = !has_norm && job->rows.chosen ? 1 : MIN(rows_in_a_block(padded_width), LISTED_ROWS);
    const int64_t scratch_rows = (has_norm ? block_rows : 0) + rotates(job);
    float *staging = begin_job(worker, divide_up(rows, task_rows), scratch_rows * padded_width * sizeof(float));
    FOR_EACH_TASK(task, worker) {
        float *rotated = has_norm ? staging + block_rows * padded_width : staging;
        const int64_t stop = MIN((task + 1) * task_rows, rows);
        for (int64_t start = task * task_rows; start < stop; start += block_rows) {
            RowList block;
            block.count = MIN(block_rows, stop - start);
            for (int64_t r = 0; r < block.count; r++) block.row[r] = row_at(&job->rows, start + r);
            if (has_norm) normalize_rows(worker, job, &block, staging, padded_width);
            const float *y = has_norm ? staging : input_row(job, row_at(&job->rows, start));
            const int64_t stride = has_norm ? padded_width : job->x.stride;
            for (int i = 0; i < LENGTH(job->codes) && job->codes[i].to.data; i++)
                quantize_rows(worker, &job->codes[i], &block, y, stride, width, rotated);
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
