/* Quantizes floats: code = clamp(round(x / scale) + zero, 0, qmax). No code stands for NaN or infinity. */
#pragma once
#include "bytes.h"
#include "tasks.h"

INLINE void require_finite(Worker *worker, Floats taint) {
    if (is_tainted(taint)) fail(worker, NOT_FINITE);
}

/* Which of a matrix's scales and zeros a row has. Most often that needs no division. */
INLINE int64_t group_of(const Matrix *matrix, int64_t row) {
    if (matrix->group > 1) return row / matrix->group;
    return matrix->group ? row : 0;
}

typedef struct {
    Floats inverse_scale, highest; /* `highest` is qmax - zero */
    Ints zero;
} Encoding;

INLINE Encoding encoding_for(float scale, int32_t zero, int64_t qmax) {
    return (Encoding){broadcast(1.f / scale), broadcast(qmax - zero), broadcast_int(zero)};
}

/* The upper limit is applied in float, where huge values cannot wrap. Storing the codes applies the lower one. */
INLINE Ints steps_from_zero(Floats x, const Encoding *encoding) {
    return nearest(minimum(x * encoding->inverse_scale, encoding->highest));
}

INLINE Ints encode(Floats x, const Encoding *encoding) { return steps_from_zero(x, encoding) + encoding->zero; }

/* `x`, which holds the values from the column `at`, times their factors if there are any. */
INLINE Floats times_factor(Floats x, const float *factor, int64_t at, int64_t count) {
    return factor ? x * load_some(factor + at, count) : x;
}

INLINE Floats load_times_factor(const float *x, const float *factor, int64_t at, int64_t count) {
    return times_factor(load_some(x + at, count), factor, at, count);
}

/* At most `count` values from the column `at`, as codes that may still be too low. `zeros` is optional. */
INLINE Ints encode_some(const float *x, const float *factor, const int32_t *zeros, int64_t at, int64_t count,
                        Encoding encoding, Floats *taint) {
    const Floats values = load_some(x + at, count);
    *taint = add_taint(*taint, values);
    if (zeros) {
        const Ints column_zeros = (Ints)load_some((const float *)zeros + at, count);
        encoding.highest += to_floats(encoding.zero - column_zeros);
        encoding.zero = column_zeros;
    }
    return encode(times_factor(values, factor, at, count), &encoding);
}

/* Returns the taint of `x`. A finite value that its factor makes infinite is clamped like any other. */
INLINE Floats encode_columns(uint8_t *to, const float *x, const float *factor, const int32_t *zeros, int64_t count,
                             const Encoding encoding) {
    Floats taint[QUAD] = {0};
    Ints codes[QUAD];
    int64_t i = 0;
    for (; i + VECTOR_BYTES <= count; i += VECTOR_BYTES) {
        UNROLLED(v, QUAD) codes[v] = encode_some(x, factor, zeros, i + v * LANES, LANES, encoding, taint + v);
        store(to + i, (Floats)narrow(codes));
    }
    for (; i < count; i += LANES) {
        codes[0] = encode_some(x, factor, zeros, i, count - i, encoding, taint);
        UNROLLED(v, QUAD) codes[v] = codes[0];
        store_quarter(to + i, narrow(codes), 0, count - i);
    }
    return (taint[0] + taint[1]) + (taint[2] + taint[3]);
}

INLINE Floats encode_row(uint8_t *to, const float *x, const float *factor, int64_t count, const Encoding encoding) {
    return encode_columns(to, x, factor, NULL, count, encoding);
}

/* Writes `count` values of each of the listed rows of `out`, from the column `first`. The rows share their scale. */
NOINLINE void write_rows(Worker *worker, const Matrix *out, const int64_t *row, int64_t rows, int64_t first,
                         const float *y, int64_t stride, int64_t count) {
    if (!out->scale) {
        for (int64_t r = 0; r < rows; r++, y += stride) {
            float *to = (float *)out->data + row[r] * out->stride + first;
            for (int64_t i = 0; i < count; i += LANES) store_some(to + i, load_some(y + i, count - i), count - i);
        }
        return;
    }
    const int64_t group = group_of(out, row[0]);
    const Encoding encoding = encoding_for(out->scale[group], out->zero[group], out->qmax);
    const float *factor = out->factor ? out->factor + first : NULL;
    const int32_t *zeros = out->column_zeros ? out->zero + first : NULL;
    uint8_t *codes = (uint8_t *)out->data + first;
    const int64_t out_stride = out->stride;
    Floats taint = {0};
    for (int64_t r = 0; r < rows; r++, y += stride) {
        uint8_t *to = codes + row[r] * out_stride;
        if (zeros) taint += encode_columns(to, y, factor, zeros, count, encoding);
        else if (factor) taint += encode_row(to, y, factor, count, encoding);
        else taint += encode_row(to, y, NULL, count, encoding);
    }
    require_finite(worker, taint);
}

/* The least and the greatest of a row's values and zero. NaN is passed over here, and found by `write_rows`. */
NOINLINE void measure_range(const float *x, const float *factor, int64_t count, float range[2]) {
    Floats low[2] = {0}, high[2] = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        UNROLLED(half, 2) {
            const Floats values = load_times_factor(x, factor, i + half * LANES, LANES);
            low[half] = minimum(values, low[half]);
            high[half] = maximum(values, high[half]);
        }
    }
    for (; i < count; i += LANES) {
        const Floats values = load_times_factor(x, factor, i, count - i);
        low[0] = minimum(values, low[0]);
        high[0] = maximum(values, high[0]);
    }
    range[0] = -maximum_across(-minimum(low[0], low[1]));
    range[1] = maximum_across(maximum(high[0], high[1]));
}

#define LEAST_SCALE 1e-30f /* so that its inverse is finite */

/* Sets one group's scale and zero, as fit_range in observers.py does, for a range that includes zero. */
INLINE void fit_range(const float range[2], bool symmetric, const Matrix *to, int64_t group) {
    const float low = range[0], high = range[1];
    if (symmetric) {
        to->scale[group] = fmaxf(fmaxf(-low, high) / (to->qmax * .5f), LEAST_SCALE);
        to->zero[group] = (to->qmax + 1) / 2;
    } else {
        to->scale[group] = fmaxf((high - low) / to->qmax, LEAST_SCALE);
        to->zero[group] = (int32_t)fminf(rintf(-low / to->scale[group]), to->qmax);
    }
}
