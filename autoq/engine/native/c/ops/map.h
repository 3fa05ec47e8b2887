/* Elementwise arithmetic and functions. A line is the last of the five axes. */
#pragma once
#include "../activations.h"
#include "../codes.h"
#include "../functions.h"
#include "../tasks.h"

enum { STRETCH = 512 }; /* the values that pass through an activation together */

/* One line of an operand. Its values lie side by side, or it repeats one. */
typedef struct {
    const void *data;
    int64_t step;
} Line;

typedef struct {
    Line a, b, c;
    int64_t half; /* of a line's length */
} Operands;

INLINE Floats floats_at(Line line, int64_t at, int64_t count) {
    const float *values = line.data;
    return line.step ? load_some(values + at, count) : broadcast(*values);
}

INLINE Ints flags_at(Line line, int64_t at, int64_t count) {
    const uint8_t *flags = line.data;
    return line.step ? load_some_codes(flags + at, count) : broadcast_int(*flags);
}

INLINE Floats function_of(int64_t operation, Floats a) {
    switch (operation) {
        case ABSOLUTE: return magnitude(a);
        case ROOT: return square_root(a);
        case INVERSE_ROOT: return 1.f / square_root(a);
        case EXPONENTIAL: return exponential(a);
        case LOGARITHM: return logarithm(a);
        case LOGARITHM_1P: return logarithm_1p(a);
        case ERROR_FUNCTION: return error_function(a);
        case SINE: return sine(a, false);
        case COSINE: return sine(a, true);
        case FLOOR: return rounded_down(a);
        case CEILING: return -rounded_down(-a);
        case ROUND: return rounded_to_even(a);
        case TRUNCATE: return with_sign_of(a, rounded_down(magnitude(a)));
        default: return zero_where(~(magnitude(a) > 0), with_sign_of(a, broadcast(1)));
    }
}

/* The rarer operations share one loop, which the compiler may specialize as it sees fit. */
NOINLINE void map_function(int64_t operation, Operands x, int64_t first, int64_t count, float *y) {
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t at = first + i, left = count - i;
        Floats a = floats_at(x.a, at, left);
        if (left < LANES) a = blend(lane_numbers() < (int32_t)left, a, broadcast(1)); /* which no function finds hard */
        switch (operation) {
            case POWER: a = raised(a, floats_at(x.b, at, left)); break;
            case LOWER: a = lower(a, floats_at(x.b, at, left)); break;
            case HIGHER: a = higher(a, floats_at(x.b, at, left)); break;
            case CLAMPED: a = lower(higher(a, floats_at(x.b, at, left)), floats_at(x.c, at, left)); break;
            default: a = function_of(operation, a);
        }
        store_some(y + i, a, left);
    }
}

/* At most `count` results from the column `at`. */
INLINE Floats mapped(const int operation, Operands x, bool in_first_half, int64_t at, int64_t count) {
    const Floats a = floats_at(x.a, at, count);
    if (operation == COPY) return a;
    if (operation == FILL) return blend(flags_at(x.b, at, count) == 0, a, floats_at(x.c, at, count));
    const Floats b = floats_at(x.b, at, count);
    if (operation == ADD) return a + b;
    if (operation == SUBTRACT) return a - b;
    if (operation == TIMES) return a * b;
    if (operation == DIVIDE) return a / b;
    if (operation == MASK) return zero_where(b == 0, a * b);
    const Floats partner = in_first_half ? -floats_at(x.a, at + x.half, count) : floats_at(x.a, at - x.half, count);
    return a * b + partner * floats_at(x.c, at, count);
}

/* A stretch that is rotated lies in one half of its line. */
INLINE void map_values(const int operation, Operands x, int64_t first, int64_t count, float *y) {
    const bool in_first_half = first < x.half;
    for (int64_t i = 0; i < count; i += LANES)
        store_some(y + i, mapped(operation, x, in_first_half, first + i, count - i), count - i);
}

/* Writes `count` results, for the columns from `first`. */
INLINE void map_stretch(int64_t operation, Operands x, int64_t first, int64_t count, float *y) {
    switch (operation) {
        case COPY: map_values(COPY, x, first, count, y); break;
        case ADD: map_values(ADD, x, first, count, y); break;
        case SUBTRACT: map_values(SUBTRACT, x, first, count, y); break;
        case TIMES: map_values(TIMES, x, first, count, y); break;
        case DIVIDE: map_values(DIVIDE, x, first, count, y); break;
        case FILL: map_values(FILL, x, first, count, y); break;
        case MASK: map_values(MASK, x, first, count, y); break;
        case ROTATE: map_values(ROTATE, x, first, count, y); break;
        default: map_function(operation, x, first, count, y);
    }
}

/* Writes this row of `out`. `staging` has room for a stretch. */
INLINE void map_line(Worker *worker, const Map *job, Operands x, int64_t line, float *staging) {
    const int64_t width = job->size[4], boundary = job->operation == ROTATE ? x.half : width;
    const bool is_gated = job->operation == GATED, is_staged = job->activation.kind || job->out.scale;
    for (int64_t first = 0, count; first < width; first += count) {
        count = MIN(STRETCH, (first < boundary ? boundary : width) - first);
        float *y = is_staged ? staging : (float *)job->out.data + line * job->out.stride + first;
        map_stretch(is_gated ? COPY : job->operation, x, first, count, y);
        if (job->activation.kind) activate(&job->activation, y, 1, 0, first, count);
        for (int64_t i = 0; is_gated && i < count; i += LANES)
            store_some(y + i, load_some(y + i, count - i) * floats_at(x.b, first + i, count - i), count - i);
        if (is_staged) write_rows(worker, &job->out, &line, 1, first, y, 0, count);
    }
}

/* Of an operand's elements, for an index into the first three axes. */
INLINE int64_t row_offset(const Strided *x, const int64_t index[3]) {
    return index[0] * x->stride[0] + index[1] * x->stride[1] + index[2] * x->stride[2];
}

/* An operand that is not given has no data and no strides. */
INLINE Line line_of(const Strided *x, int64_t offset, int64_t element_bytes) {
    return (Line){(const void *)((uintptr_t)x->data + offset * element_bytes), x->stride[4]};
}

INLINE void map_row(Worker *worker, const Map *job, int64_t row, float *staging) {
    const int64_t outer = row / job->size[2];
    const int64_t index[] = {outer / job->size[1], outer % job->size[1], row % job->size[2]};
    int64_t a = row_offset(&job->a, index), b = row_offset(&job->b, index), c = row_offset(&job->c, index);
    const int64_t b_bytes = job->operation == FILL ? sizeof(uint8_t) : sizeof(float);
    for (int64_t line = 0; line < job->size[3]; line++) {
        const Operands x = {
            .a = line_of(&job->a, a, sizeof(float)),
            .b = line_of(&job->b, b, b_bytes),
            .c = line_of(&job->c, c, sizeof(float)),
            .half = job->size[4] / 2,
        };
        map_line(worker, job, x, row * job->size[3] + line, staging);
        a += job->a.stride[3];
        b += job->b.stride[3];
        c += job->c.stride[3];
    }
}

NOINLINE void map(const Map *job, Worker *worker) {
    const int64_t rows = count_of(&job->rows);
    const int64_t task_rows = rows_in_a_task(worker, rows, job->size[3] * job->size[4]);
    _Alignas(CACHE_LINE) float staging[STRETCH] = {0};
    begin_job(worker, divide_up(rows, task_rows), 0);
    FOR_EACH_TASK(task, worker) {
        for (int64_t place = task * task_rows; place < MIN((task + 1) * task_rows, rows); place++)
            map_row(worker, job, row_at(&job->rows, place), staging);
    }
}
