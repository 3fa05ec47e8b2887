/* Vectors of LANES floats or integers. Each operation has a plain form, which compiles for any CPU. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define NEON
#endif
#if LANES == 16 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#define ZMM
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define YMM
#endif

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
/* Unrolled, so that an array indexed by `i` can live in registers. */
#ifdef __clang__
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef long long Integers __attribute__((vector_size(4 * LANES))); /* as x86's functions take them */
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

enum { GROUP = 16, PARTS = GROUP / LANES }; /* codes are stored a group at a time */

INLINE int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
INLINE int64_t round_up(int64_t n, int64_t to) { return divide_up(n, to) * to; }

INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Ints all_ints(int32_t x) { return x + (Ints){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

/* At most `count` values; the other lanes are zero. */
INLINE Floats load_some(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    Floats x = {0};
    memcpy(&x, from, 4 * count);
    return x;
}

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, x);
    } else {
        const Floats copy = x;
        memcpy(to, &copy, 4 * count);
    }
}

/* The compiler is told not to fuse by itself, so that a value never depends on which loop computed it.
 * If either is NaN, `minimum` and `maximum` give `b`. */
#ifdef X86
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats minimum(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Ints nearest(Floats x) { return (Ints)X86(cvtps_epi32)(x); }
#else
INLINE Floats minimum(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return choose(a > b, a, b); }
#endif

#ifdef NEON
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE Ints nearest(Floats x) { return (Ints)vcvtnq_s32_f32((float32x4_t)x); }
#elif !defined(X86)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

INLINE Ints nearest(Floats x) {
    Ints n;
    for (int i = 0; i < LANES; i++) n[i] = fabsf(x[i]) < 2e9f ? (int32_t)rintf(x[i]) : INT32_MIN;
    return n;
}
#endif

INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Ints load_codes(const uint8_t *from) {
#if defined(ZMM)
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(YMM)
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#elif defined(NEON)
    uint32_t four;
    memcpy(&four, from, 4);
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(four))));
#else
    Bytes codes;
    memcpy(&codes, from, sizeof codes);
    return __builtin_convertvector(codes, Ints);
#endif
}

INLINE Ints load_some_codes(const uint8_t *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load_codes(from);
    uint8_t codes[LANES] = {0};
    memcpy(codes, from, count);
    return load_codes(codes);
}

/* A group of integers, none above 255, as bytes. Negative ones become 0. */
INLINE void store_codes(uint8_t *to, const Ints *x) {
#if defined(ZMM)
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8(_mm512_max_epi32((__m512i)x[0], _mm512_setzero_si512())));
#elif defined(YMM)
    const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), 0xD8);
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#elif defined(NEON)
    uint8x8_t halves[2];
    EACH(h, 2) halves[h] = vqmovun_s16(vcombine_s16(vqmovn_s32((int32x4_t)x[2 * h]), vqmovn_s32((int32x4_t)x[2 * h + 1])));
    vst1q_u8(to, vcombine_u8(halves[0], halves[1]));
#else
    EACH(part, PARTS) {
        const Bytes codes = __builtin_convertvector(x[part] & (x[part] > 0), Bytes);
        memcpy(to + part * LANES, &codes, sizeof codes);
    }
#endif
}

/* Each lane of `sum` gains the four products of its unsigned bytes in `codes` and its signed bytes in `weights`.
 * On x86 without VNNI that is exact only for weights of seven bits. It is assembly so that GCC leaves `sum` where it is. */
INLINE Ints dot(Ints sum, Ints codes, Ints weights) {
#if defined(ZMM) && defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
#elif defined(YMM) && defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
#elif defined(X86) && !defined(VNNI)
    sum += (Ints)X86(madd_epi16)(X86(maddubs_epi16)((Integers)codes, (Integers)weights), X86(set1_epi16)(1));
#elif defined(NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
    sum = (Ints)vusdotq_s32((int32x4_t)sum, (uint8x16_t)codes, (int8x16_t)weights);
#elif defined(NEON)
    const int8x16_t least = vdupq_n_s8(-128);
    sum = (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes ^ least, (int8x16_t)weights) - (Ints)vdotq_s32(vdupq_n_s32(0), least, (int8x16_t)weights);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (codes >> shift & 255) * ((Ints)((Bits)weights << (24 - shift)) >> 24);
#endif
    return sum;
}

#ifdef ZMM
INLINE float sum_across(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float maximum_across(Floats x) { return _mm512_reduce_max_ps(x); }
#else
INLINE float sum_across(Floats x) {
    EACH(step, __builtin_ctz(LANES)) EACH(i, LANES / 2 >> step) x[i] += x[i + (LANES / 2 >> step)];
    return x[0];
}

INLINE float maximum_across(Floats x) {
    EACH(step, __builtin_ctz(LANES)) EACH(i, LANES / 2 >> step) x[i] = MAX(x[i], x[i + (LANES / 2 >> step)]);
    return x[0];
}
#endif

/* Zero while all that it has seen is finite, and NaN after that. */
INLINE Floats watch(Floats seen, Floats x) { return multiply_add(x, all(0), seen); }

INLINE Floats sum_of_parts(const Floats *parts) {
    Floats sum = parts[0];
    EACH(part, PARTS - 1) sum += parts[part + 1];
    return sum;
}

/* Eight rows of eight 32-bit values. */
INLINE void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
#ifdef __AVX2__
    EACH(half, 2) {
        __m256 r[4];
        EACH(i, 4) r[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + 4 * half, from + i * from_stride + 4 * half);
        const __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        const __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        r[0] = _mm256_shuffle_ps(a, b, 0x44), r[1] = _mm256_shuffle_ps(a, b, 0xEE);
        r[2] = _mm256_shuffle_ps(c, d, 0x44), r[3] = _mm256_shuffle_ps(c, d, 0xEE);
        EACH(i, 4) _mm256_storeu_ps(to + (4 * half + i) * to_stride, r[i]);
    }
#elif defined(NEON)
    EACH(down, 2) EACH(across, 2) {
        float32x4x4_t r;
        float turned[16];
        EACH(i, 4) r.val[i] = vld1q_f32(from + (4 * down + i) * from_stride + 4 * across);
        vst4q_f32(turned, r);
        EACH(i, 4) memcpy(to + (4 * across + i) * to_stride + 4 * down, turned + 4 * i, 16);
    }
#else
    for (int i = 0; i < 64; i++) memcpy(to + i / 8 * to_stride + i % 8, from + i % 8 * from_stride + i / 8, 4);
#endif
}
