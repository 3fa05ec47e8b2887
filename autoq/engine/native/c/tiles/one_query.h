/* The microkernels for attention with one query, on every instruction set.
 *
 * Shape:    up to 3 query heads that share their keys, by 4 keys or by 4 vectors of a value.
 * Tokens:   rows of floats or of the cache's codes, each at an address of its own. Codes are multiplied as floats, so
 *           nothing else is rounded.
 * Digits:   a head's results depend neither on the heads beside it, nor on a key's place among its four.
 * Assumes:  queries filled up to whole vectors with zeros; addresses for a multiple of KEYS_TOGETHER keys; and that
 *           VALUE_COLUMNS bytes can be read after any row of codes.
 */
#pragma once
#include "../cache_codes.h"

enum { HEADS_TOGETHER = 3, KEYS_TOGETHER = 4, VALUE_VECTORS = 4, VALUE_COLUMNS = VALUE_VECTORS * LANES };

/* The most tokens in a product. Answers depend on it in their last digits. */
enum { SECTION_KEYS = 128 };

typedef struct {
    const char *const *tokens;
    int64_t count, width;
    float *scores;     /* [heads][SECTION_KEYS]: written by the product with keys, read by that with values */
    float *vectors;    /* [heads][stride]: the queries, or the sums of values up to a multiple of VALUE_COLUMNS */
    int64_t stride;
    const char *ahead; /* as many rows, which the next product reads, are prefetched meanwhile */
    int64_t ahead_stride, ahead_bytes;
} CacheProduct;

/* Writes each vector's sum. */
INLINE void store_four_sums(float *to, const Floats x[4]) {
#if defined(X86)
    const Floats front = X86(unpacklo_ps)(x[0], x[1]) + X86(unpackhi_ps)(x[0], x[1]);
    const Floats back = X86(unpacklo_ps)(x[2], x[3]) + X86(unpackhi_ps)(x[2], x[3]);
    const Floats sums = X86(shuffle_ps)(front, back, 0x44) + X86(shuffle_ps)(front, back, 0xEE);
#ifdef ZMM
    const __m256 halves = _mm512_castps512_ps256(sums) + _mm512_extractf32x8_ps(sums, 1);
#else
    const __m256 halves = sums;
#endif
    _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
#elif defined(NEON)
    const float32x4_t front = vpaddq_f32((float32x4_t)x[0], (float32x4_t)x[1]);
    vst1q_f32(to, vpaddq_f32(front, vpaddq_f32((float32x4_t)x[2], (float32x4_t)x[3])));
#else
    UNROLLED(i, 4) to[i] = sum_across(x[i]);
#endif
}

/* At most `count` floats from the column `at`, or a whole vector of codes. */
INLINE Floats load_cached(const bool int8, const char *token, int64_t at, int64_t count) {
    return int8 ? load_signed_codes(token + at) : load_some((const float *)token + at, count);
}

INLINE void add_key_products(const int heads, const bool int8, const CacheProduct *product, const char *const *keys,
                             int64_t at, int64_t count, Floats sum[HEADS_TOGETHER][KEYS_TOGETHER]) {
    Floats query[HEADS_TOGETHER];
    UNROLLED(h, heads) query[h] = load(product->vectors + h * product->stride + at);
    UNROLLED(i, KEYS_TOGETHER) {
        const Floats key = load_cached(int8, keys[i], at, count);
        UNROLLED(h, heads) sum[h][i] = multiply_add(query[h], key, sum[h][i]);
    }
}

INLINE void score_keys(const int heads, const bool int8, const CacheProduct product) {
    const int64_t whole = int8 ? product.width : product.width / LANES * LANES;
    const char *ahead = product.ahead;
    for (int64_t s = 0; s < product.count; s += KEYS_TOGETHER, ahead += KEYS_TOGETHER * product.ahead_stride) {
        for (int64_t byte = 0; byte < product.ahead_bytes; byte += CACHE_LINE) {
            UNROLLED(i, KEYS_TOGETHER) prefetch_to_l2(ahead + i * product.ahead_stride + byte);
        }
        Floats sum[HEADS_TOGETHER][KEYS_TOGETHER];
        UNROLLED(h, heads) UNROLLED(i, KEYS_TOGETHER) sum[h][i] = broadcast(0);
        if (whole < product.width)
            add_key_products(heads, int8, &product, product.tokens + s, whole, product.width - whole, sum);
#pragma GCC unroll 1
        for (int64_t d = 0; d < whole; d += LANES)
            add_key_products(heads, int8, &product, product.tokens + s, d, LANES, sum);
        UNROLLED(h, heads) store_four_sums(product.scores + h * SECTION_KEYS + s, sum[h]);
    }
}

/* One pass over the values, for `columns` of them from `first`. */
INLINE void weigh_columns(const int heads, const bool int8, const CacheProduct *product, int64_t first,
                          int64_t columns) {
    /* Each pass prefetches its share: the same columns of each row, or where the rows adjoin, the next stretch. */
    const int64_t item_bytes = int8 ? 1 : sizeof(float), pass_bytes = VALUE_COLUMNS * item_bytes;
    const bool adjoin = product->ahead_stride == product->ahead_bytes;
    const char *ahead = product->ahead + first * item_bytes * (adjoin ? product->count : 1);
    const int64_t ahead_stride = adjoin ? pass_bytes : product->ahead_stride;

    Floats sum[HEADS_TOGETHER][VALUE_VECTORS];
    UNROLLED(h, heads) UNROLLED(v, VALUE_VECTORS) sum[h][v] = broadcast(0);
#pragma GCC unroll 1
    for (int64_t s = 0; s < product->count; s++, ahead += ahead_stride) {
        UNROLLED(line, (int)divide_up(pass_bytes, CACHE_LINE)) prefetch_to_l2(ahead + line * CACHE_LINE);
        Floats weight[HEADS_TOGETHER];
        UNROLLED(h, heads) weight[h] = broadcast(product->scores[h * SECTION_KEYS + s]);
        const char *token = product->tokens[s] + first * item_bytes;
        UNROLLED(v, VALUE_VECTORS) {
            const int64_t at = MIN(v * LANES, columns);
            const Floats value = load_cached(int8, token, at, columns - at);
            UNROLLED(h, heads) sum[h][v] = multiply_add(weight[h], value, sum[h][v]);
        }
    }
    UNROLLED(h, heads) UNROLLED(v, VALUE_VECTORS) {
        store(product->vectors + h * product->stride + first + v * LANES, sum[h][v]);
    }
}

INLINE void weigh_values(const int heads, const bool int8, const CacheProduct product) {
    const int64_t whole = int8 ? product.width : product.width / VALUE_COLUMNS * VALUE_COLUMNS;
    for (int64_t d = 0; d < whole; d += VALUE_COLUMNS) weigh_columns(heads, int8, &product, d, VALUE_COLUMNS);
    if (whole < product.width) weigh_columns(heads, int8, &product, whole, product.width - whole);
}

typedef struct {
    void (*by_keys)(const CacheProduct *product);
    void (*by_values)(const CacheProduct *product);
} CacheMicrokernels;

#define CACHE_MICROKERNELS(heads, kind, int8)                                                                  \
    NOINLINE void score_##kind##_##heads(const CacheProduct *product) { score_keys(heads, int8, *product); }   \
    NOINLINE void weigh_##kind##_##heads(const CacheProduct *product) { weigh_values(heads, int8, *product); }
CACHE_MICROKERNELS(1, floats, false)
CACHE_MICROKERNELS(2, floats, false)
CACHE_MICROKERNELS(3, floats, false)
CACHE_MICROKERNELS(1, codes, true)
CACHE_MICROKERNELS(2, codes, true)
CACHE_MICROKERNELS(3, codes, true)

INLINE CacheMicrokernels cache_microkernels(bool int8, int heads) {
    static const CacheMicrokernels all[2][HEADS_TOGETHER] = {
        {{score_floats_1, weigh_floats_1}, {score_floats_2, weigh_floats_2}, {score_floats_3, weigh_floats_3}},
        {{score_codes_1, weigh_codes_1}, {score_codes_2, weigh_codes_2}, {score_codes_3, weigh_codes_3}},
    };
    return all[int8][heads - 1];
}
