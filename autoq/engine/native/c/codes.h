/* Quantizes floats: code = clamp(round(x / scale) + zero, 0, qmax). No code stands for NaN or infinity. */
#pragma once
#include "tasks.h"
#include "vector.h"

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

#ifdef ZMM
/* Four vectors at once, which lets most of the work be done on narrower integers. No code is below `lowest`. */
INLINE void encode_cache_line(uint8_t *to, const Floats x[4], const Encoding *encoding, int lowest) {
    __m512i steps[4], words[2];
    UNROLLED(v, 4) steps[v] = (__m512i)steps_from_zero(x[v], encoding);
    const __m512i zero = _mm512_set1_epi16(encoding->zero[0]);
    UNROLLED(h, 2) words[h] = _mm512_adds_epi16(_mm512_packs_epi32(steps[2 * h], steps[2 * h + 1]), zero);
    /* Packing interleaves its operands, 128 bits at a time. */
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m512i codes = _mm512_permutexvar_epi32(order, _mm512_packus_epi16(words[0], words[1]));
    _mm512_storeu_si512(to, _mm512_max_epu8(codes, _mm512_set1_epi8(lowest)));
}
#endif

/* `x`, which holds the values from the column `at`, times their factors if there are any. */
INLINE Floats times_factor(Floats x, const float *factor, int64_t at, int64_t count) {
    return factor ? x * load_some(factor + at, count) : x;
}

INLINE Floats load_times_factor(const float *x, const float *factor, int64_t at, int64_t count) {
    return times_factor(load_some(x + at, count), factor, at, count);
}

/* Returns the taint of `x`. A finite value that its factor makes infinite is clamped like any other. */
INLINE Floats encode_row(uint8_t *to, const float *x, const float *factor, int64_t count, const Encoding encoding) {
    Floats taint[CHUNK_VECTORS] = {0};
    Ints codes[CHUNK_VECTORS];
    int64_t i = 0;
#ifdef ZMM
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        Floats values[4], pairs[2] = {0};
        UNROLLED(v, 4) {
            values[v] = load(x + i + v * LANES);
            pairs[v / 2] = add_taint(pairs[v / 2], values[v]);
            values[v] = times_factor(values[v], factor, i + v * LANES, LANES);
        }
        taint[0] += pairs[0] + pairs[1];
        encode_cache_line(to + i, values, &encoding, 0);
    }
#endif
    for (; i + CHUNK <= count; i += CHUNK) {
        UNROLLED(v, CHUNK_VECTORS) {
            const Floats values = load(x + i + v * LANES);
            taint[v] = add_taint(taint[v], values);
            codes[v] = encode(times_factor(values, factor, i + v * LANES, LANES), &encoding);
        }
        store_codes(to + i, codes);
    }
    if (i < count) {
        UNROLLED(v, CHUNK_VECTORS) {
            const int64_t at = MIN(i + v * LANES, count);
            const Floats values = load_some(x + at, count - at);
            taint[v] = add_taint(taint[v], values);
            codes[v] = encode(times_factor(values, factor, at, count - at), &encoding);
        }
        uint8_t last[CHUNK];
        store_codes(last, codes);
        memcpy(to + i, last, count - i);
    }
    return sum_of_chunk(taint);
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
    Floats taint = {0};
    for (int64_t r = 0; r < rows; r++, y += stride) {
        uint8_t *to = (uint8_t *)out->data + row[r] * out->stride + first;
        if (out->factor) taint += encode_row(to, y, out->factor + first, count, encoding);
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
