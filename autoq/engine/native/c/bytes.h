/* Vectors of VECTOR_BYTES bytes, held as Ints. A quad is the four vectors of integers that such bytes widen to. */
#pragma once
#include "vector.h"

enum { QUAD = 4 };

/* Each integer, clamped to what a byte holds. x86 packs 128 bits at a time, which a permutation makes up for. */
INLINE Ints narrow(const Ints x[QUAD]) {
#if defined(X86)
    const X86Ints front = X86(packs_epi32)((X86Ints)x[0], (X86Ints)x[1]);
    const X86Ints back = X86(packs_epi32)((X86Ints)x[2], (X86Ints)x[3]);
    const X86Ints bytes = X86(packus_epi16)(front, back);
#endif
#if defined(ZMM)
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (Ints)_mm512_permutexvar_epi32(order, bytes);
#elif defined(YMM)
    return (Ints)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#elif defined(NEON)
    const int16x8_t front = vqmovn_high_s32(vqmovn_s32((int32x4_t)x[0]), (int32x4_t)x[1]);
    const int16x8_t back = vqmovn_high_s32(vqmovn_s32((int32x4_t)x[2]), (int32x4_t)x[3]);
    return (Ints)vqmovun_high_s16(vqmovun_s16(front), back);
#else
    uint8_t bytes[VECTOR_BYTES];
    for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = MIN(MAX(x[i / LANES][i % LANES], 0), 255);
    return load_ints(bytes);
#endif
}

/* The order in which `widen_bytes` wants a vector's bytes, since x86 unpacks 128 bits at a time. */
INLINE Ints ready_to_widen(Ints bytes) {
#if defined(ZMM)
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (Ints)_mm512_permutexvar_epi32(order, (__m512i)bytes);
#elif defined(YMM)
    return (Ints)_mm256_permutevar8x32_epi32((__m256i)bytes, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
#else
    return bytes;
#endif
}

/* Alternates the items of `size` bytes, 1 or 2, from the low or the high halves of `a` and `b`. */
INLINE Ints zip(const int size, const int half, Ints a, Ints b) {
#if defined(X86)
    const X86Ints x = (X86Ints)a, y = (X86Ints)b;
    if (size == 1) return (Ints)(half ? X86(unpackhi_epi8)(x, y) : X86(unpacklo_epi8)(x, y));
    return (Ints)(half ? X86(unpackhi_epi16)(x, y) : X86(unpacklo_epi16)(x, y));
#elif defined(NEON)
    const uint8x16_t x = (uint8x16_t)a, y = (uint8x16_t)b;
    if (size == 1) return (Ints)(half ? vzip2q_u8(x, y) : vzip1q_u8(x, y));
    return (Ints)(half ? vzip2q_u16((uint16x8_t)a, (uint16x8_t)b) : vzip1q_u16((uint16x8_t)a, (uint16x8_t)b));
#else
    uint8_t zipped[VECTOR_BYTES];
    for (int i = 0; i < VECTOR_BYTES / 2; i += size) {
        memcpy(zipped + 2 * i, (const uint8_t *)&a + half * VECTOR_BYTES / 2 + i, size);
        memcpy(zipped + 2 * i + size, (const uint8_t *)&b + half * VECTOR_BYTES / 2 + i, size);
    }
    return load_ints(zipped);
#endif
}

/* The quad's lane i gets the byte i of each of `count` vectors: four as bytes, or two as 16-bit integers. */
INLINE void widen_bytes(const int count, const Ints *bytes, Ints quad[QUAD]) {
    UNROLLED(half, 2) {
        const Ints front = zip(1, half, bytes[0], bytes[1]);
        UNROLLED(i, 2) {
            if (count == 2) quad[2 * half + i] = zip(1, i, front, broadcast_int(0));
            else quad[2 * half + i] = zip(2, i, front, zip(1, half, bytes[count - 2], bytes[count - 1]));
        }
    }
}

INLINE Ints clamp_bytes(Ints x, Ints low, Ints high) {
#if defined(X86)
    return (Ints)X86(min_epu8)(X86(max_epu8)((X86Ints)x, (X86Ints)low), (X86Ints)high);
#elif defined(NEON)
    return (Ints)vminq_u8(vmaxq_u8((uint8x16_t)x, (uint8x16_t)low), (uint8x16_t)high);
#else
    uint8_t *bytes = (uint8_t *)&x;
    for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = MIN(MAX(bytes[i], ((uint8_t *)&low)[i]), ((uint8_t *)&high)[i]);
    return x;
#endif
}

/* At most `count` of the LANES bytes that came from one vector of a quad. */
INLINE void store_quarter(uint8_t *to, Ints bytes, const int quarter, int64_t count) {
#if defined(ZMM)
    __m128i part = _mm512_castsi512_si128((__m512i)bytes);
    if (quarter == 1) part = _mm512_extracti32x4_epi32((__m512i)bytes, 1);
    if (quarter == 2) part = _mm512_extracti32x4_epi32((__m512i)bytes, 2);
    if (quarter == 3) part = _mm512_extracti32x4_epi32((__m512i)bytes, 3);
    if (LIKELY(count >= LANES)) _mm_storeu_si128((__m128i *)to, part);
    else _mm_mask_storeu_epi8(to, (1u << count) - 1, part);
#else
    Bytes part;
    memcpy(&part, (const uint8_t *)&bytes + quarter * LANES, LANES);
    if (LIKELY(count >= LANES)) {
        memcpy(to, &part, LANES);
    } else {
        const Bytes copy = part; /* so that `part` itself stays in a register */
        copy_few_bytes(to, (const uint8_t *)&copy, count);
    }
#endif
}
