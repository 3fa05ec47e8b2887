/* The 8-bit cache. Each head's key and value of each token is rounded to signed codes with a scale of its own, so its
 * codes depend on no other token. */
#pragma once
#include "codes.h"

enum { HIGHEST_CACHE_CODE = 127 };

/* Rows of `width` floats. */
typedef struct {
    const float *data;
    int64_t stride, count, width;
} Tokens;

/* The scale at which a row's largest magnitude becomes `most`. */
INLINE float scale_for(const float *x, int64_t count, float most) {
    Floats largest = {0};
    for (int64_t i = 0; i < count; i += LANES) largest = maximum(magnitude(load_some(x + i, count - i)), largest);
    return MAX(maximum_across(largest) / most, LEAST_SCALE);
}

/* A row of codes is filled up to whole chunks with zeros. */
INLINE int64_t coded_width(int64_t width) { return round_up(width, CHUNK); }

INLINE Floats load_signed_codes(const void *from) {
#if defined(ZMM)
    return to_floats((Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif defined(YMM)
    return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#elif defined(NEON)
    return to_floats((Ints)vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)broadcast_bytes(from))))));
#else
    return to_floats((load_codes(from) ^ 128) - 128);
#endif
}

/* A token that holds NaN or infinity gets NaN as its scale. That is an error only once a query reads it. */
NOINLINE void encode_tokens(Tokens tokens, uint8_t *codes, float *scales) {
    const int64_t width = tokens.width;
    for (int64_t token = 0; token < tokens.count; token++, codes += coded_width(width)) {
        enum { TOKENS_AHEAD = 8 };
        const float *x = tokens.data + token * tokens.stride;
        const float scale = scale_for(x, width, HIGHEST_CACHE_CODE), inverse_scale = 1 / scale;
        Floats taint = {0};
        for (int64_t d = 0; d < width; d += CHUNK) {
            prefetch_to_l1(x + TOKENS_AHEAD * tokens.stride + d);
            Ints chunk[CHUNK_VECTORS];
            UNROLLED(v, CHUNK_VECTORS) {
                const int64_t at = MIN(d + v * LANES, width);
                const Floats part = load_some(x + at, width - at);
                taint = add_taint(taint, part);
                chunk[v] = nearest(part * inverse_scale) & 255;
            }
            store_codes(codes + d, chunk);
        }
        scales[token] = scale + sum_across(taint);
    }
}

/* The floats that the tokens' codes stand for, in `memory`, which has room for their coded width. */
NOINLINE Tokens rounded_tokens(Worker *worker, Tokens tokens, float *memory) {
    const int64_t width = coded_width(tokens.width);
    Floats taint = {0};
    for (int64_t token = 0; token < tokens.count; token++) {
        float *row = memory + token * width, scale;
        uint8_t *codes = (uint8_t *)row;
        encode_tokens((Tokens){tokens.data + token * tokens.stride, tokens.stride, 1, tokens.width}, codes, &scale);
        /* In place, from the end, so that no code is overwritten before it is read. */
        for (int64_t d = width - LANES; d >= 0; d -= LANES) store(row + d, load_signed_codes(codes + d) * scale);
        taint = add_taint(taint, broadcast(scale));
    }
    require_finite(worker, taint);
    return (Tokens){memory, width, tokens.count, tokens.width};
}
