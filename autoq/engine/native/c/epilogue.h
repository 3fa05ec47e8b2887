/* Turns a tile's sums into outputs while they are in L1: scale, bias, batch norm, residual, activation and codes. */
#pragma once
#include "activations.h"
#include "codes.h"

enum { STRIP = 256 }; /* the most columns that are finished together */

/* The scale, bias and batch norm of `count` columns from `first`, folded into one gain and one shift. */
typedef struct {
    _Alignas(CACHE_LINE) float gain[STRIP], shift[STRIP];
    int64_t first, count;
    bool may_overflow; /* whether some 32-bit sum would become infinite or NaN; known only where the output is codes */
} Columns;

/* Sums for those columns. Each row has room for whole vectors. */
typedef struct {
    float *data;
    int64_t stride, rows;
    bool are_integers;
    const int64_t *row; /* which row of the output each is */
    const float *scale; /* each row's own, or NULL */
} Sums;

/* It reads the model's own tensors on every call, so it is never out of date. */
INLINE void fold_batch_norm(const BatchNorm *norm, int64_t first, int64_t count, float *restrict gain,
                            float *restrict shift) {
    for (int64_t i = 0; i < count; i++) {
        const float weight = norm->weight ? norm->weight[first + i] : 1, bias = norm->bias ? norm->bias[first + i] : 0;
        const float factor = weight / sqrtf(norm->variance[first + i] + (float)norm->eps);
        gain[i] *= factor;
        shift[i] = (shift[i] - norm->mean[first + i]) * factor + bias;
    }
}

INLINE bool may_overflow(const Columns *columns) {
    Floats taint = {0};
    for (int64_t i = 0; i < columns->count; i += LANES) {
        const Floats gain = magnitude(load(columns->gain + i)), shift = magnitude(load(columns->shift + i));
        taint = add_taint(taint, multiply_add(gain, broadcast(0x1p31f), shift));
    }
    return is_tainted(taint);
}

INLINE void clear_columns(Columns *columns) { columns->first = columns->count = -1; }

/* `input_scale` is the same throughout a job. */
NOINLINE void set_columns(Columns *columns, const Epilogue *epilogue, int64_t first, int64_t count, float input_scale) {
    if (columns->first == first && columns->count == count) return;
    columns->first = first;
    columns->count = count;
    for (int64_t i = 0; i < count; i += LANES) {
        const Floats scale = epilogue->scale ? load_some(epilogue->scale + first + i, count - i) : broadcast(1);
        store(columns->gain + i, scale * input_scale);
        store(columns->shift + i, epilogue->bias ? load_some(epilogue->bias + first + i, count - i) : broadcast(0));
    }
    if (epilogue->norm.mean) fold_batch_norm(&epilogue->norm, first, count, columns->gain, columns->shift);
    columns->may_overflow = epilogue->out.scale && may_overflow(columns);
}

typedef enum { NO_OTHER, FLOAT_RESIDUAL, CODE_RESIDUAL, GATE } OtherKind;

/* The epilogue's `other`, copied so that the compiler knows that no store changes it. */
typedef struct {
    const char *data;
    int64_t stride;
    float scale;
    int32_t zero;
} Other;

INLINE Other other_of(const OtherKind kind, const Epilogue *epilogue) {
    const Matrix *other = &epilogue->other;
    if (kind == CODE_RESIDUAL) return (Other){other->data, other->stride, *other->scale, *other->zero};
    return (Other){other->data, other->stride, 0, 0};
}

INLINE const void *other_row(const OtherKind kind, const Other *other, int64_t row, int64_t first) {
    if (kind == NO_OTHER) return NULL;
    return other->data + (row * other->stride + first) * (kind == CODE_RESIDUAL ? sizeof(uint8_t) : sizeof(float));
}

/* `y` combined with at most `count` values of a row of `other`, from the column `i`. */
INLINE Floats with_other(const OtherKind kind, const Other *other, const void *row, int64_t i, int64_t count,
                         Floats y) {
    if (kind == FLOAT_RESIDUAL) return y + load_some((const float *)row + i, count);
    if (kind == GATE) return y * load_some((const float *)row + i, count);
    if (kind == CODE_RESIDUAL) {
        const Ints codes = load_some_codes((const uint8_t *)row + i, count);
        return multiply_add(to_floats(codes - other->zero), broadcast(other->scale), y);
    }
    return y;
}

INLINE Floats dequantized(const bool row_scales, const Columns *columns, const float *sums, float row_scale,
                          int64_t i) {
    const Floats gain = row_scales ? load(columns->gain + i) * row_scale : load(columns->gain + i);
    return multiply_add(to_floats(load_ints(sums + i)), gain, load(columns->shift + i));
}

/* ReLU costs so little that every loop applies it, or else a floor that changes nothing. */
INLINE Floats floor_of(const Epilogue *epilogue) {
    return broadcast(epilogue->activation.kind == RELU ? 0 : -INFINITY);
}

/* Whole chunks of integer sums, straight to the output's codes. */
INLINE void integers_to_codes(const OtherKind kind, const bool row_scales, Worker *worker, const Epilogue *epilogue,
                              const Columns *columns, const Sums *sums) {
    const bool may_be_tainted = kind == FLOAT_RESIDUAL || kind == GATE || row_scales;
    const Other other = other_of(kind, epilogue);
    const Matrix out = epilogue->out;
    const Encoding encoding = encoding_for(*out.scale, *out.zero, out.qmax);
    const Floats floor = floor_of(epilogue);
    const int64_t count = columns->count, first = columns->first;
#ifdef ZMM
    const int lowest_code = epilogue->activation.kind == RELU ? *out.zero : 0;
#endif
    Floats taint[CHUNK_VECTORS] = {0};
    for (int64_t r = 0; r < sums->rows; r++) {
        const float *from = sums->data + r * sums->stride;
        const float row_scale = row_scales ? sums->scale[r] : 1;
        const void *others = other_row(kind, &other, sums->row[r], first);
        uint8_t *to = (uint8_t *)out.data + sums->row[r] * out.stride + first;
        int64_t start = 0;
#ifdef ZMM
        for (; start + 4 * LANES <= count; start += 4 * LANES) {
            Floats y[4];
            UNROLLED(v, 4) {
                const int64_t i = start + v * LANES;
                y[v] = with_other(kind, &other, others, i, LANES, dequantized(row_scales, columns, from, row_scale, i));
                if (may_be_tainted) taint[0] = add_taint(taint[0], maximum(floor, y[v]));
            }
            encode_cache_line(to + start, y, &encoding, lowest_code);
        }
#endif
        for (; start < count; start += CHUNK) {
            Ints codes[CHUNK_VECTORS];
            UNROLLED(v, CHUNK_VECTORS) {
                const int64_t i = start + v * LANES;
                Floats y = dequantized(row_scales, columns, from, row_scale, i);
                y = maximum(floor, with_other(kind, &other, others, i, LANES, y));
                if (may_be_tainted) taint[v] = add_taint(taint[v], y);
                codes[v] = encode(y, &encoding);
            }
            store_codes(to + start, codes);
        }
    }
    if (may_be_tainted) require_finite(worker, sum_of_chunk(taint));
}

/* Whole chunks of integer sums, to the output's floats or back to where they are. */
INLINE void integers_to_floats(const OtherKind kind, const bool row_scales, bool in_place, const Epilogue *epilogue,
                               const Columns *columns, const Sums *sums) {
    const Other other = other_of(kind, epilogue);
    const Matrix out = epilogue->out;
    const Floats floor = floor_of(epilogue);
    const int64_t count = columns->count, first = columns->first;
    for (int64_t r = 0; r < sums->rows; r++) {
        float *from = sums->data + r * sums->stride;
        const float row_scale = row_scales ? sums->scale[r] : 1;
        const void *others = other_row(kind, &other, sums->row[r], first);
        float *to = in_place ? from : (float *)out.data + sums->row[r] * out.stride + first;
        for (int64_t start = 0; start < count; start += CHUNK) {
            UNROLLED(v, CHUNK_VECTORS) {
                const int64_t i = start + v * LANES;
                const Floats y = dequantized(row_scales, columns, from, row_scale, i);
                store(to + i, maximum(floor, with_other(kind, &other, others, i, LANES, y)));
            }
        }
    }
}

/* Any sums, back to where they are. */
INLINE void any_sums_in_place(const OtherKind kind, const Epilogue *epilogue, const Columns *columns,
                              const Sums *sums) {
    const Other other = other_of(kind, epilogue);
    const Floats floor = floor_of(epilogue);
    const int64_t count = columns->count;
    const bool are_integers = sums->are_integers;
    for (int64_t r = 0; r < sums->rows; r++) {
        float *values = sums->data + r * sums->stride;
        const float row_scale = sums->scale ? sums->scale[r] : 1;
        const void *others = other_row(kind, &other, sums->row[r], columns->first);
        for (int64_t i = 0; i < count; i += LANES) {
            const Floats sum = are_integers ? to_floats(load_ints(values + i)) : load(values + i);
            const Floats y = multiply_add(sum, load(columns->gain + i) * row_scale, load(columns->shift + i));
            store(values + i, maximum(floor, with_other(kind, &other, others, i, count - i, y)));
        }
    }
}

INLINE bool needs_own_pass(int64_t activation) { return activation != NO_ACTIVATION && activation != RELU; }

/* All of the epilogue that one loop can do. Returns whether the output is written; else the sums hold floats. */
INLINE bool first_pass(const OtherKind kind, Worker *worker, const Epilogue *epilogue, const Columns *columns,
                       const Sums *sums) {
    if (!sums->are_integers || columns->count % CHUNK) {
        any_sums_in_place(kind, epilogue, columns, sums);
        return false;
    }
    const bool in_place = needs_own_pass(epilogue->activation.kind) || epilogue->out.factor || columns->may_overflow;
    if (epilogue->out.scale && !in_place) {
        if (sums->scale) integers_to_codes(kind, true, worker, epilogue, columns, sums);
        else integers_to_codes(kind, false, worker, epilogue, columns, sums);
    } else {
        if (sums->scale) integers_to_floats(kind, true, in_place, epilogue, columns, sums);
        else integers_to_floats(kind, false, in_place, epilogue, columns, sums);
    }
    return !in_place;
}

/* The sums are overwritten. */
NOINLINE void run_epilogue(Worker *worker, const Epilogue *epilogue, const Columns *columns, const Sums *sums) {
    bool is_written;
    if (epilogue->other.scale) is_written = first_pass(CODE_RESIDUAL, worker, epilogue, columns, sums);
    else if (epilogue->gates) is_written = first_pass(GATE, worker, epilogue, columns, sums);
    else if (epilogue->other.data) is_written = first_pass(FLOAT_RESIDUAL, worker, epilogue, columns, sums);
    else is_written = first_pass(NO_OTHER, worker, epilogue, columns, sums);
    if (is_written) return;
    if (needs_own_pass(epilogue->activation.kind))
        activate(&epilogue->activation, sums->data, sums->rows, sums->stride, columns->first, columns->count);
    write_rows(worker, &epilogue->out, sums->row, sums->rows, columns->first, sums->data, sums->stride, columns->count);
}

/* Asks for the cache lines that the epilogue will touch in these rows, a multiply ahead of time. */
INLINE void prefetch_rows(const Matrix *matrix, const int64_t *row, int rows, const Columns *columns) {
    const int64_t first = columns->first, count = columns->count;
    const int64_t size = matrix->scale ? sizeof(uint8_t) : sizeof(float);
    const bool fetched_by_last_strip = matrix->scale && first % CACHE_LINE >= count;
    if (!matrix->data || fetched_by_last_strip) return;
    for (int r = 0; r < rows; r++) {
        const char *start = (const char *)matrix->data + (row[r] * matrix->stride + first) * size;
        for (int64_t i = 0; i < count * size; i += CACHE_LINE) prefetch_to_l1(start + i);
    }
}
