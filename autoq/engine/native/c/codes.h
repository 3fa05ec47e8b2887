/* Floats to codes. */

typedef struct { Floats inverse, most; Ints zero; } Encoding;

INLINE void require_finite(Worker *w, Floats seen) {
    if (sum_across(seen) != 0) fail(w, NOT_FINITE);
}

INLINE int64_t group_of(const Matrix *m, int64_t row) { return m->group > 1 ? row / m->group : m->group * row; }

INLINE Encoding encoding(float scale, int32_t zero, int64_t qmax) {
    return (Encoding){all(1.f / scale), all(qmax - zero), all_ints(zero)};
}

/* The float limit keeps huge values from wrapping. */
INLINE Ints encode(Floats x, const Encoding *e) { return nearest(minimum(x * e->inverse, e->most)) + e->zero; }

#ifdef ZMM
/* Four vectors at once, which lets most of the work be done on narrower integers. No code is below `lowest`. */
INLINE void encode_line(uint8_t *to, const Floats *x, const Encoding *e, int lowest) {
    __m512i n[4];
    EACH(v, 4) n[v] = (__m512i)nearest(minimum(x[v] * e->inverse, e->most));
    const __m512i zero = _mm512_set1_epi16(e->zero[0]), order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m512i codes = _mm512_packus_epi16(_mm512_adds_epi16(_mm512_packs_epi32(n[0], n[1]), zero), _mm512_adds_epi16(_mm512_packs_epi32(n[2], n[3]), zero));
    _mm512_storeu_si512(to, _mm512_max_epu8(_mm512_permutexvar_epi32(order, codes), _mm512_set1_epi8(lowest)));
}
#endif

/* As fit_range in observers.py, for a range that includes zero. */
INLINE void fit(float low, float high, int64_t qmax, int64_t symmetric, float *scale, int32_t *zero) {
    *scale = fmaxf(symmetric ? fmaxf(-low, high) / (qmax * .5f) : (high - low) / qmax, 1e-30f);
    *zero = symmetric ? (qmax + 1) / 2 : (int32_t)fminf(rintf(-low / *scale), qmax);
}

INLINE Floats load_times(const float *x, const float *factor, int64_t at, int64_t count) {
    const Floats values = load_some(x + at, count);
    return factor ? values * load_some(factor + at, count) : values;
}

/* Returns what `watch` makes of the values. */
INLINE Floats encode_row(uint8_t *to, const float *x, const float *factor, int64_t count, const Encoding e) {
    Floats seen[PARTS] = {0};
    Ints codes[PARTS];
    int64_t i = 0;
#ifdef ZMM
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        Floats values[4];
        EACH(v, 4) values[v] = load_times(x, factor, i + v * LANES, LANES);
        seen[0] += watch(watch(all(0), values[0]), values[1]) + watch(watch(all(0), values[2]), values[3]);
        encode_line(to + i, values, &e, 0);
    }
#endif
    for (; i + GROUP <= count; i += GROUP) {
        EACH(part, PARTS) {
            const Floats values = load_times(x, factor, i + part * LANES, LANES);
            seen[part] = watch(seen[part], values), codes[part] = encode(values, &e);
        }
        store_codes(to + i, codes);
    }
    if (i < count) {
        uint8_t last[GROUP];
        EACH(part, PARTS) {
            const Floats values = load_times(x, factor, MIN(i + part * LANES, count), MAX(count - i - part * LANES, 0));
            seen[part] = watch(seen[part], values), codes[part] = encode(values, &e);
        }
        store_codes(last, codes), memcpy(to + i, last, count - i);
    }
    return sum_of_parts(seen);
}

/* Writes `count` values of each of these rows, from column `first`. The rows share their scale.
 * No code stands for NaN or infinity, so those end the run. */
APART void put(Worker *w, const Matrix *m, const int64_t *row, int64_t rows, int64_t first, const float *y, int64_t stride, int64_t count) {
    if (!m->scale) {
        for (int64_t r = 0; r < rows; r++, y += stride) {
            float *to = (float *)m->data + row[r] * m->stride + first;
            for (int64_t i = 0; i < count; i += LANES) store_some(to + i, load_some(y + i, count - i), count - i);
        }
        return;
    }
    const Encoding e = encoding(m->scale[group_of(m, *row)], m->zero[group_of(m, *row)], m->qmax);
    Floats seen = {0};
    for (int64_t r = 0; r < rows; r++, y += stride) {
        uint8_t *to = (uint8_t *)m->data + row[r] * m->stride + first;
        seen += m->factor ? encode_row(to, y, m->factor + first, count, e) : encode_row(to, y, NULL, count, e);
    }
    require_finite(w, seen);
}

/* The least and the greatest of a row's values and zero. */
APART void measure(const float *x, const float *factor, int64_t count, float *range) {
    Floats low[2] = {0}, high[2] = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        EACH(half, 2) {
            const Floats values = load_times(x, factor, i + half * LANES, LANES);
            low[half] = minimum(values, low[half]), high[half] = maximum(values, high[half]);
        }
    }
    for (; i < count; i += LANES) {
        const Floats values = load_times(x, factor, i, count - i);
        low[0] = minimum(values, low[0]), high[0] = maximum(values, high[0]);
    }
    range[0] = -maximum_across(-minimum(low[0], low[1])), range[1] = maximum_across(maximum(high[0], high[1]));
}
