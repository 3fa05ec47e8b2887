/* Integers and booleans, of which masks and positions are made. Every type is widened to 64 bits, a piece at a time. */
#pragma once
#include "../tasks.h"

enum { PIECE = 256 }; /* the values that are widened together; four such arrays stay in L1 */

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

/* As on x86, what does not fit becomes the least integer. C and torch leave that undefined. */
INLINE int64_t truncated(float value, Type type) {
    const float limit = type == INT32 ? 0x1p31f : 0x1p63f;
    return (int64_t)(value >= -limit && value < limit ? value : -limit);
}

INLINE void widen_spaced(const Typed *x, int64_t at, int64_t step, int64_t count, int64_t *restrict values) {
    const uint8_t *bytes = x->data;
    const int32_t *words = x->data;
    const int64_t *longs = x->data;
    switch (x->type) {
        case BOOL: EACH(i, count) values[i] = bytes[at + i * step] != 0; break;
        case UINT8: EACH(i, count) values[i] = bytes[at + i * step]; break;
        case INT32: EACH(i, count) values[i] = words[at + i * step]; break;
        case INT64: EACH(i, count) values[i] = longs[at + i * step]; break;
        default: EACH(i, count) values[i] = 0;
    }
}

/* Reads `count` integers that are `step` apart, from the element `at`. */
NOINLINE void read_integers(const Typed *x, int64_t at, int64_t step, int64_t count, int64_t *restrict values) {
    if (x->data && step) {
        widen_spaced(x, at, step, count, values);
        return;
    }
    int64_t repeated = x->number;
    if (x->data) widen_spaced(x, at, 0, 1, &repeated);
    EACH(i, count) values[i] = repeated;
}

NOINLINE void read_floats(const Typed *x, int64_t at, int64_t step, int64_t count, float *restrict values) {
    const float *floats = x->type == FLOAT32 ? x->data : NULL;
    EACH(i, count) values[i] = floats ? floats[at + i * step] : 0;
}

NOINLINE void write_integers(const Typed *out, int64_t at, int64_t step, int64_t count, const int64_t *values) {
    uint8_t *bytes = out->data;
    int32_t *words = out->data;
    int64_t *longs = out->data;
    float *floats = out->data;
    switch (out->type) {
        case BOOL: EACH(i, count) bytes[at + i * step] = values[i] != 0; break;
        case UINT8: EACH(i, count) bytes[at + i * step] = (uint8_t)values[i]; break;
        case INT32: EACH(i, count) words[at + i * step] = (int32_t)values[i]; break;
        case INT64: EACH(i, count) longs[at + i * step] = values[i]; break;
        case FLOAT32: EACH(i, count) floats[at + i * step] = (float)values[i]; break;
    }
}

INLINE int64_t wrapping_sum(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
INLINE int64_t wrapping_difference(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
INLINE int64_t wrapping_product(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }

INLINE int64_t floor_quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return wrapping_product(a, b); /* either could trap */
    const bool was_rounded_up = a % b != 0 && (a < 0) != (b < 0);
    return a / b - was_rounded_up;
}

INLINE int64_t floor_remainder(int64_t a, int64_t b) {
    return wrapping_difference(a, wrapping_product(floor_quotient(a, b), b));
}

/* The results take the place of `a`. `first` is the index of the first along the last axis. */
NOINLINE void apply_to_integers(IntegerFunction function, int64_t *restrict a, const int64_t *restrict b,
                                const int64_t *restrict c, int64_t first, int64_t count) {
    switch (function) {
        case INTEGER_ADD: EACH(i, count) a[i] = wrapping_sum(a[i], b[i]); break;
        case INTEGER_SUBTRACT: EACH(i, count) a[i] = wrapping_difference(a[i], b[i]); break;
        case INTEGER_MULTIPLY: EACH(i, count) a[i] = wrapping_product(a[i], b[i]); break;
        case INTEGER_FLOOR_DIVIDE: EACH(i, count) a[i] = floor_quotient(a[i], b[i]); break;
        case INTEGER_REMAINDER: EACH(i, count) a[i] = floor_remainder(a[i], b[i]); break;
        case INTEGER_MINIMUM: EACH(i, count) a[i] = MIN(a[i], b[i]); break;
        case INTEGER_MAXIMUM: EACH(i, count) a[i] = MAX(a[i], b[i]); break;
        case INTEGER_ABS: EACH(i, count) a[i] = a[i] < 0 ? wrapping_difference(0, a[i]) : a[i]; break;
        case INTEGER_AND: EACH(i, count) a[i] &= b[i]; break;
        case INTEGER_OR: EACH(i, count) a[i] |= b[i]; break;
        case INTEGER_XOR: EACH(i, count) a[i] ^= b[i]; break;
        case INTEGER_EQUAL: EACH(i, count) a[i] = a[i] == b[i]; break;
        case INTEGER_NOT_EQUAL: EACH(i, count) a[i] = a[i] != b[i]; break;
        case INTEGER_LESS: EACH(i, count) a[i] = a[i] < b[i]; break;
        case INTEGER_LESS_EQUAL: EACH(i, count) a[i] = a[i] <= b[i]; break;
        case INTEGER_CHOOSE: EACH(i, count) a[i] = a[i] ? b[i] : c[i]; break;
        case INTEGER_COUNT: EACH(i, count) a[i] = wrapping_sum(a[i], wrapping_product(b[i], first + i)); break;
    }
}

NOINLINE void apply_to_floats(const Evaluate *job, const float *a, const float *b, int64_t count, int64_t *restrict y) {
    switch (job->function) {
        case INTEGER_EQUAL: EACH(i, count) y[i] = a[i] == b[i]; break;
        case INTEGER_NOT_EQUAL: EACH(i, count) y[i] = a[i] != b[i]; break;
        case INTEGER_LESS: EACH(i, count) y[i] = a[i] < b[i]; break;
        case INTEGER_LESS_EQUAL: EACH(i, count) y[i] = a[i] <= b[i]; break;
        default: EACH(i, count) y[i] = truncated(a[i], job->out.type);
    }
}

/* Of an operand's elements. One that is not given has no strides. */
INLINE int64_t element_at(const Typed *x, const int64_t index[5]) {
    int64_t at = 0;
    for (int axis = 0; x->data && axis < 5; axis++) at += index[axis] * x->stride[axis];
    return at;
}

/* `count` values along the last axis, from `index`. */
INLINE void evaluate_piece(const Evaluate *job, const int64_t index[5], int64_t count) {
    const Typed *operands[] = {&job->a, &job->b, &job->c};
    const bool is_unary = job->function == INTEGER_CONVERT || job->function == INTEGER_ABS;
    const int arity = is_unary ? 1 : job->function == INTEGER_CHOOSE ? 3 : 2;
    const int64_t out = element_at(&job->out, index), out_step = job->out.stride[4];
    int64_t integers[3][PIECE];
    if (job->a.type == FLOAT32) {
        float floats[2][PIECE];
        for (int i = 0; i < 2; i++)
            read_floats(operands[i], element_at(operands[i], index), operands[i]->stride[4], count, floats[i]);
        if (job->function == INTEGER_CONVERT && job->out.type == FLOAT32) {
            EACH(i, count) ((float *)job->out.data)[out + i * out_step] = floats[0][i];
            return;
        }
        apply_to_floats(job, floats[0], floats[1], count, integers[0]);
    } else {
        for (int i = 0; i < arity; i++)
            read_integers(operands[i], element_at(operands[i], index), operands[i]->stride[4], count, integers[i]);
        apply_to_integers(job->function, integers[0], integers[1], integers[2], index[4], count);
    }
    write_integers(&job->out, out, out_step, count, integers[0]);
}

NOINLINE void evaluate(const Evaluate *job, Worker *worker) {
    const int64_t *size = job->size, width = size[4], in_a_line = divide_up(width, PIECE);
    const int64_t pieces = size[0] * size[1] * size[2] * size[3] * in_a_line;
    const int64_t in_a_task = rows_in_a_task(worker, pieces, MIN(width, PIECE));
    begin_job(worker, divide_up(pieces, in_a_task), 0);
    FOR_EACH_TASK(task, worker) {
        const int64_t first = task * in_a_task;
        int64_t index[5] = {[4] = first % in_a_line * PIECE};
        int64_t line = first / in_a_line;
        for (int axis = 3; axis >= 0; axis--) {
            index[axis] = line % size[axis];
            line /= size[axis];
        }
        for (int64_t piece = first; piece < MIN(first + in_a_task, pieces); piece++) {
            evaluate_piece(job, index, MIN(PIECE, width - index[4]));
            index[4] += PIECE;
            for (int axis = 4; axis > 0 && index[axis] >= size[axis]; axis--) {
                index[axis] = 0;
                index[axis - 1]++;
            }
        }
    }
}

INLINE void scan_row(const Scan *job, int64_t row) {
    const int64_t x = row * job->x.stride[0], step = job->x.stride[1];
    const int64_t out = row * job->out.stride[0], out_step = job->out.stride[1];
    int64_t values[PIECE], sum = 0, least = INT64_MAX, greatest = INT64_MIN, greatest_at = 0;
    for (int64_t first = 0; first < job->count; first += PIECE) {
        const int64_t count = MIN(PIECE, job->count - first);
        read_integers(&job->x, x + first * step, step, count, values);
        EACH(i, count) {
            least = MIN(least, values[i]);
            greatest_at = values[i] > greatest ? first + i : greatest_at;
            greatest = MAX(greatest, values[i]);
            values[i] = sum = wrapping_sum(sum, values[i]);
        }
        if (job->tally == TALLY_CUMULATIVE_SUM)
            write_integers(&job->out, out + first * out_step, out_step, count, values);
    }
    switch (job->tally) {
        case TALLY_SUM: write_integers(&job->out, out, 0, 1, &sum); break;
        case TALLY_MINIMUM: write_integers(&job->out, out, 0, 1, &least); break;
        case TALLY_MAXIMUM: write_integers(&job->out, out, 0, 1, &greatest); break;
        case TALLY_ARGMAX: write_integers(&job->out, out, 0, 1, &greatest_at); break;
    }
}

NOINLINE void scan(const Scan *job, Worker *worker) {
    const int64_t task_rows = rows_in_a_task(worker, job->rows, job->count);
    begin_job(worker, divide_up(job->rows, task_rows), 0);
    FOR_EACH_TASK(task, worker) {
        for (int64_t row = task * task_rows; row < MIN((task + 1) * task_rows, job->rows); row++) scan_row(job, row);
    }
}

NOINLINE void require_value(const Require *job, Worker *worker) {
    begin_job(worker, 1, 0);
    FOR_EACH_TASK(task, worker) {
        int64_t value;
        read_integers(&job->x, 0, 0, 1, &value);
        if (value != job->expected) fail(worker, OTHER_BRANCH);
    }
}

#undef EACH
