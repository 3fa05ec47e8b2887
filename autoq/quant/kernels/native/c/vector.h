/* Arithmetic on eight floats at a time. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ALL(v) _mm256_set1_ps(v)
/* Unrolled, so that an array indexed by `i` can live in registers. */
#define EACH(i, count) _Pragma("GCC unroll 12") for (int i = 0; i < (count); i++)

/* 2 to the x, for x within +-120, to a relative 2e-7. NaN stays NaN. */
INLINE __m256 power_of_two(__m256 x) {
    __m256 n = _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC), r = x - n;
    __m256 y = 1.f + r * (0.693146978f + r * (0.240222421f + r * (0.0555073375f + r * (0.00967151305f + r * 0.00132647273f))));
    return (__m256)_mm256_add_epi32((__m256i)y, _mm256_slli_epi32(_mm256_cvtps_epi32(n), 23));
}

/* Sixteen scaled values to codes. The float clamp keeps huge values from wrapping. */
INLINE __m128i encode(__m256 a, __m256 b, int zero, int top) {
    __m256 most = ALL(top - zero);
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_min_ps(a, most)), _mm256_cvtps_epi32(_mm256_min_ps(b, most)));
    words = _mm256_permute4x64_epi64(_mm256_adds_epi16(words, _mm256_set1_epi16(zero)), 0xD8);
    return _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
