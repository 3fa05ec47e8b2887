/* Float attention, softmax(q k' * scale + mask) v, six queries at a time so that their scores never leave L1. */
#include <omp.h>

#include "vector.h"

enum { ROWS = 6, COLS = 16 };
#define LOG2_E 1.44269504f

typedef struct { char *data; int64_t batch, head, row; } View; /* strides, in elements; columns are adjacent */

typedef struct {
    View q, k, v, out, mask;
    int64_t batch, heads, queries, keys, width, boolean_mask, causal, threads;
    double scale;
} Attention;

INLINE int64_t offset(const View *t, int64_t b, int64_t h, int64_t row) { return b * t->batch + h * t->head + row * t->row; }
INLINE float *row_of(const View *t, int64_t b, int64_t h, int64_t row) { return (float *)t->data + offset(t, b, h, row); }

/* Six rows of `left`, `stride` apart, times a panel of [depth][16]. */
INLINE void tile(const float *left, int64_t stride, const float *panel, int64_t depth, __m256 *sum) {
    EACH(i, 2 * ROWS) sum[i] = ALL(0.f);
    for (int64_t d = 0; d < depth; d++, panel += COLS) {
        __m256 a = _mm256_load_ps(panel), b = _mm256_load_ps(panel + 8);
        EACH(r, ROWS) sum[2 * r] += a * left[r * stride + d], sum[2 * r + 1] += b * left[r * stride + d];
    }
}

INLINE void transpose_8x8(const float *from, int64_t stride, float *to) {
    EACH(half, 2) {
        __m256 r[4];
        EACH(i, 4) r[i] = _mm256_loadu2_m128(from + (i + 4) * stride + 4 * half, from + i * stride + 4 * half);
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        r[0] = _mm256_shuffle_ps(a, b, 0x44), r[1] = _mm256_shuffle_ps(a, b, 0xEE);
        r[2] = _mm256_shuffle_ps(c, d, 0x44), r[3] = _mm256_shuffle_ps(c, d, 0xEE);
        EACH(i, 4) _mm256_store_ps(to + (4 * half + i) * COLS, r[i]);
    }
}

/* One head's keys as panels of [width][16 keys], and its values as panels of [padded][16 columns]. */
static void lay_out(const Attention *a, int64_t b, int64_t h, int64_t padded, float *keys, float *values) {
    for (int64_t s = 0; s < padded; s += 8) {
        float *to = keys + s / COLS * COLS * a->width + s % COLS;
        for (int64_t d = 0; d < a->width; d += 8) {
            if (s + 8 <= a->keys) transpose_8x8(row_of(&a->k, b, h, s) + d, a->k.row, to + d * COLS);
            else for (int i = 0; i < 64; i++)
                to[(d + i % 8) * COLS + i / 8] = s + i / 8 < a->keys ? row_of(&a->k, b, h, s + i / 8)[d + i % 8] : 0;
        }
    }
    for (int64_t s = 0; s < a->keys; s++)
        for (int64_t d = 0; d < a->width; d += 8)
            _mm256_store_ps(values + d / COLS * COLS * padded + s * COLS + d % COLS, _mm256_loadu_ps(row_of(&a->v, b, h, s) + d));
}

static void apply_mask(const Attention *a, int64_t at, float *restrict scores, int64_t count) {
    if (a->boolean_mask) {
        const char *restrict keep = a->mask.data + at;
        for (int64_t s = 0; s < count; s++) scores[s] += keep[s] ? 0.f : -INFINITY;
    } else {
        const float *restrict added = (const float *)a->mask.data + at;
        for (int64_t s = 0; s < count; s++) scores[s] += added[s];
    }
}

/* Turns scores into weights, and returns what makes them sum to 1. As in torch, a row that sees no key gives zeros. */
INLINE float softmax(float *scores, int64_t count) {
    __m256 highs = ALL(-0x1.fffffep127f), sums = ALL(0.f);
    for (int64_t s = 0; s < count; s += COLS)
        highs = _mm256_max_ps(_mm256_max_ps(_mm256_load_ps(scores + s), _mm256_load_ps(scores + s + 8)), highs);
    highs = _mm256_max_ps(highs, _mm256_permute2f128_ps(highs, highs, 1));
    highs = _mm256_max_ps(highs, _mm256_permute_ps(highs, 0x4E));
    highs = _mm256_max_ps(highs, _mm256_permute_ps(highs, 0xB1));
    for (int64_t s = 0; s < count; s += 8) {
        /* Tiny weights become 0, since denormal products are very slow. */
        __m256 x = (_mm256_load_ps(scores + s) - highs) * LOG2_E;
        __m256 weights = _mm256_and_ps(power_of_two(x), _mm256_cmp_ps(x, ALL(-60.f), _CMP_NLT_UQ));
        _mm256_store_ps(scores + s, weights), sums += weights;
    }
    sums += _mm256_permute2f128_ps(sums, sums, 1);
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return sum == 0 ? 0 : 1 / sum;
}

static void attend_rows(const Attention *a, int64_t b, int64_t h, int64_t first, int64_t padded, const float *keys,
                        const float *values, float *queries, float *scores) {
    const int64_t width = a->width, seen = a->causal ? MIN(a->keys, first + ROWS) : a->keys;
    const int64_t count = (seen + COLS - 1) / COLS * COLS;
    const float scale = a->scale;
    int64_t row[ROWS];
    float share[ROWS];
    __m256 sum[2 * ROWS];
    for (int r = 0; r < ROWS; r++) {
        const float *q = row_of(&a->q, b, h, row[r] = MIN(first + r, a->queries - 1));
        for (int64_t d = 0; d < width; d += 8) _mm256_store_ps(queries + r * width + d, _mm256_loadu_ps(q + d) * scale);
        for (int64_t d = 0; d < width; d += COLS)
            __builtin_prefetch(q + ROWS * a->q.row + d), __builtin_prefetch(row_of(&a->out, b, h, row[r]) + d, 1);
    }
    for (int64_t s = 0; s < count; s += COLS) {
        tile(queries, width, keys + s * width, width, sum);
        EACH(i, 2 * ROWS) _mm256_store_ps(scores + i / 2 * padded + s + i % 2 * 8, sum[i]);
    }
    for (int r = 0; r < ROWS; r++) {
        float *own = scores + r * padded;
        if (a->mask.data) apply_mask(a, offset(&a->mask, b, h, row[r]), own, seen);
        for (int64_t s = a->causal ? MIN(seen, row[r] + 1) : seen; s < count; s++) own[s] = -INFINITY;
    }
    for (int r = 0; r < ROWS; r++) share[r] = softmax(scores + r * padded, count);
    for (int64_t d = 0; d < width; d += COLS) {
        tile(scores, padded, values + d * padded, seen, sum);
        EACH(i, 2 * ROWS) _mm256_storeu_ps(row_of(&a->out, b, h, row[i / 2]) + d + i % 2 * 8, sum[i] * share[i / 2]);
    }
}

/* `width` is a multiple of 16. `scratch` is aligned, and has (2 * padded + 6) * width + 6 * padded floats for each
 * thread, where `padded` is the number of keys rounded up to 16. */
void attend(const Attention *a, float *scratch) {
    const int64_t padded = (a->keys + COLS - 1) / COLS * COLS, heads = a->batch * a->heads, size = padded * a->width;
    const int64_t tiles = (a->queries + ROWS - 1) / ROWS;
    const int64_t parts = MIN(tiles, (2 * a->threads + heads - 1) / heads); /* few heads are shared among threads */
#pragma omp parallel for num_threads(a->threads) schedule(dynamic)
    for (int64_t task = 0; task < heads * parts; task++) {
        float *keys = scratch + omp_get_thread_num() * (2 * size + ROWS * (a->width + padded));
        float *values = keys + size, *queries = values + size, *scores = queries + ROWS * a->width;
        const int64_t b = task / parts / a->heads, h = task / parts % a->heads;
        lay_out(a, b, h, padded, keys, values);
        for (int64_t t = task % parts; t < tiles; t += parts) attend_rows(a, b, h, t * ROWS, padded, keys, values, queries, scores);
    }
}
