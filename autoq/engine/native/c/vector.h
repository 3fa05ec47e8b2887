/* Vectors of LANES floats or integers. Each operation has a plain form, which compiles for any CPU. */
#pragma once
#include "compiler.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define NEON
#endif

/* X86(name) is the intrinsic of that name for this width. */
#if LANES == 16 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#define ZMM
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define YMM
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));     /* for shifts, and sums that wrap */
typedef long long X86Ints __attribute__((vector_size(4 * LANES))); /* as the intrinsics take them */
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

enum {
    VECTOR_BYTES = 4 * LANES,
    CHUNK = 16, /* codes are stored this many at a time */
    CHUNK_VECTORS = CHUNK / LANES,
};

INLINE Floats broadcast(float x) { return x - (Floats){0}; }
INLINE Ints broadcast_int(int32_t x) { return x + (Ints){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

/* `where` is the result of a comparison. */
INLINE Floats blend(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }
INLINE Floats zero_where(Ints where, Floats x) { return (Floats)(~where & (Ints)x); }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE Ints load_ints(const void *from) { return (Ints)load(from); }
INLINE Bits load_bits(const void *from) { return (Bits)load(from); }
INLINE void store_bits(void *to, Bits x) { store(to, (Floats)x); }

/* The same four bytes in every lane. */
INLINE Ints broadcast_bytes(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return broadcast_int(four);
}

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(numbers);
}

/* Fewer than LANES bytes, without a call, which would cost the caller all its vector registers. */
INLINE void copy_few_bytes(uint8_t *to, const uint8_t *from, int64_t count) {
    UNROLLED(step, __builtin_ctz(LANES)) {
        const int size = LANES / 2 >> step;
        if (count & size) {
            memcpy(to, from, size);
            to += size;
            from += size;
        }
    }
}

/* At most `count` values; the other lanes are zero. */
INLINE Floats load_some(const float *from, int64_t count) {
    if (LIKELY(count >= LANES)) return load(from);
#if defined(ZMM)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(YMM)
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
    Floats x = {0};
    UNROLLED(i, LANES - 1) if (i < count) x[i] = from[i];
    return x;
#endif
}

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (LIKELY(count >= LANES)) {
        store(to, x);
        return;
    }
#if defined(ZMM)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#elif defined(YMM)
    /* A masked store takes AMD's cores before Zen 4 some forty operations. */
    __m128 part = _mm256_castps256_ps128(x);
    if (count & 4) {
        _mm_storeu_ps(to, part);
        part = _mm256_extractf128_ps(x, 1);
    }
    if (count & 2) {
        _mm_storel_epi64((__m128i *)(to + (count & 4)), (__m128i)part);
        part = _mm_movehl_ps(part, part);
    }
    if (count & 1) _mm_store_ss(to + count - 1, part);
#else
    UNROLLED(i, LANES - 1) if (i < count) to[i] = x[i];
#endif
}

/* If either is NaN, these give `b`, as x86 does. */
#ifdef X86
INLINE Floats minimum(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return X86(max_ps)(a, b); }
#else
INLINE Floats minimum(Floats a, Floats b) { return blend(a < b, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return blend(a > b, a, b); }
#endif

/* The compiler is told not to fuse by itself, so that a value never depends on which loop computed it. */
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(NEON)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
#endif
}

/* Ties go to even. What is too low gives INT32_MIN; what is too high, or NaN, depends on the CPU. */
INLINE Ints nearest(Floats x) {
#if defined(X86)
    return (Ints)X86(cvtps_epi32)(x);
#elif defined(NEON)
    return (Ints)vcvtnq_s32_f32((float32x4_t)x);
#else
    Ints n;
    for (int i = 0; i < LANES; i++) n[i] = fabsf(x[i]) < 2e9f ? (int32_t)rintf(x[i]) : INT32_MIN;
    return n;
#endif
}

INLINE Ints load_codes(const uint8_t *from) {
#if defined(ZMM)
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(YMM)
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#elif defined(NEON)
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)broadcast_bytes(from)))));
#else
    Bytes codes;
    memcpy(&codes, from, sizeof codes);
    return __builtin_convertvector(codes, Ints);
#endif
}

INLINE Ints load_some_codes(const uint8_t *from, int64_t count) {
    if (LIKELY(count >= LANES)) return load_codes(from);
#ifdef ZMM
    return (Ints)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
    uint8_t codes[LANES] = {0};
    copy_few_bytes(codes, from, count);
    return load_codes(codes);
#endif
}

/* A chunk of integers, none above 255, as bytes. Negative ones become 0. */
INLINE void store_codes(uint8_t *to, const Ints x[CHUNK_VECTORS]) {
#if defined(ZMM)
    const __m512i positive = _mm512_max_epi32((__m512i)x[0], _mm512_setzero_si512());
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8(positive));
#elif defined(YMM)
    const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), 0xD8);
    const __m128i low = _mm256_castsi256_si128(words), high = _mm256_extracti128_si256(words, 1);
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi16(low, high));
#elif defined(NEON)
    uint8x8_t halves[2];
    UNROLLED(h, 2) {
        const int16x8_t words = vcombine_s16(vqmovn_s32((int32x4_t)x[2 * h]), vqmovn_s32((int32x4_t)x[2 * h + 1]));
        halves[h] = vqmovun_s16(words);
    }
    vst1q_u8(to, vcombine_u8(halves[0], halves[1]));
#else
    UNROLLED(v, CHUNK_VECTORS) {
        const Bytes codes = __builtin_convertvector(x[v] & (x[v] > 0), Bytes);
        memcpy(to + v * LANES, &codes, sizeof codes);
    }
#endif
}

/* Each lane of `sum` gains the four products of its unsigned bytes in `codes` and its signed bytes in `weights`.
 * Without DOT_PRODUCT, each pair of products must fit in 16 bits, as it does for weights of seven bits.
 * VNNI is written in assembly so that GCC leaves `sum` in its register. */
INLINE Ints dot(Ints sum, Ints codes, Ints weights) {
#if defined(X86) && !DOT_PRODUCT
    const X86Ints pairs = X86(maddubs_epi16)((X86Ints)codes, (X86Ints)weights);
    sum += (Ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
#elif defined(ZMM) && defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
#elif defined(YMM) && defined(HAS_AVX_VNNI)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
#elif defined(NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
    sum = (Ints)vusdotq_s32((int32x4_t)sum, (uint8x16_t)codes, (int8x16_t)weights);
#elif defined(NEON)
    const int8x16_t minus_128 = vdupq_n_s8(-128);
    const Ints centred = (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes ^ minus_128, (int8x16_t)weights);
    sum = centred - (Ints)vdotq_s32(vdupq_n_s32(0), minus_128, (int8x16_t)weights);
#else
    for (int shift = 0; shift < 32; shift += 8) {
        const Ints code = codes >> shift & 255, weight = (Ints)((Bits)weights << (24 - shift)) >> 24;
        sum += code * weight;
    }
#endif
    return sum;
}

#ifdef ZMM
INLINE float sum_across(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float maximum_across(Floats x) { return _mm512_reduce_max_ps(x); }
#else
INLINE float sum_across(Floats x) {
    UNROLLED(step, __builtin_ctz(LANES)) {
        const int half = LANES / 2 >> step;
        UNROLLED(i, half) x[i] += x[i + half];
    }
    return x[0];
}

INLINE float maximum_across(Floats x) {
    UNROLLED(step, __builtin_ctz(LANES)) {
        const int half = LANES / 2 >> step;
        UNROLLED(i, half) x[i] = MAX(x[i], x[i + half]);
    }
    return x[0];
}
#endif

/* A taint starts at zero, and is NaN from the first `x` that is NaN or infinite. */
INLINE Floats add_taint(Floats taint, Floats x) { return multiply_add(x, broadcast(0), taint); }
INLINE bool is_tainted(Floats taint) { return sum_across(taint) != 0; }

INLINE Floats sum_of_chunk(const Floats x[CHUNK_VECTORS]) {
    Floats sum = x[0];
    UNROLLED(v, CHUNK_VECTORS - 1) sum += x[v + 1];
    return sum;
}

/* Eight rows of eight 32-bit values. */
INLINE void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
#if defined(__AVX2__)
    UNROLLED(half, 2) {
        __m256 r[4];
        UNROLLED(i, 4) {
            const __m128 upper = _mm_loadu_ps(from + i * from_stride + 4 * half);
            const __m128 lower = _mm_loadu_ps(from + (i + 4) * from_stride + 4 * half);
            r[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(upper), lower, 1);
        }
        const __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        const __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        r[0] = _mm256_shuffle_ps(a, b, 0x44);
        r[1] = _mm256_shuffle_ps(a, b, 0xEE);
        r[2] = _mm256_shuffle_ps(c, d, 0x44);
        r[3] = _mm256_shuffle_ps(c, d, 0xEE);
        UNROLLED(i, 4) _mm256_storeu_ps(to + (4 * half + i) * to_stride, r[i]);
    }
#elif defined(NEON)
    UNROLLED(down, 2) UNROLLED(across, 2) {
        float32x4x4_t rows;
        float columns[16];
        UNROLLED(i, 4) rows.val[i] = vld1q_f32(from + (4 * down + i) * from_stride + 4 * across);
        vst4q_f32(columns, rows);
        UNROLLED(i, 4) memcpy(to + (4 * across + i) * to_stride + 4 * down, columns + 4 * i, 4 * sizeof(float));
    }
#else
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            memcpy(to + column * to_stride + row, from + row * from_stride + column, sizeof(float));
#endif
}
