/* The inner loops of a depthwise convolution in integers, on every instruction set.
 *
 * Shape:    a lane is one channel, and holds LANE_TAPS neighbouring taps of a line: four bytes where one instruction
 *           multiplies and adds those, and else two 16-bit integers. Such taps are a piece of the window.
 *           DEPTHWISE_PIXELS outputs by one vector of channels are summed at once.
 * Weights:  widened like the codes. A line's last piece is filled up with zeros, so the codes there may be anything.
 * Assumes:  true sums that fit in 32 bits. They may wrap on the way.
 */
#pragma once
#include "../bytes.h"

enum { LANE_TAPS = DOT_PRODUCT ? 4 : 2, DEPTHWISE_PIXELS = 8 };

typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));

/* One pixel's codes, as `widen_pixels` takes them. Arm multiplies signed bytes, so there they are less 128. */
INLINE Ints staged_codes(Ints codes) {
#ifdef NEON
    codes ^= (int32_t)0x80808080;
#endif
    return ready_to_widen(codes);
}

/* From the bytes of each tap of a piece. */
INLINE void widen_weights(const Ints taps[LANE_TAPS], Ints weights[QUAD]) {
    Ints ready[LANE_TAPS];
    UNROLLED(t, LANE_TAPS) ready[t] = ready_to_widen(taps[t]);
    widen_bytes(LANE_TAPS, ready, weights);
    if (LANE_TAPS == 2) {
        UNROLLED(v, QUAD) weights[v] = (Ints)((Shorts)((Bits)weights[v] << 8) >> 8); /* extends their signs */
    }
}

INLINE Bits add_piece(Bits sum, Ints codes, Ints weights) {
#if defined(NEON)
    return (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)weights);
#elif DOT_PRODUCT
    return (Bits)dot((Ints)sum, codes, weights);
#elif defined(X86)
    return sum + (Bits)X86(madd_epi16)((X86Ints)codes, (X86Ints)weights);
#else
    return sum + (Bits)((codes & 255) * ((Ints)((Bits)weights << 16) >> 16) + (codes >> 16) * (weights >> 16));
#endif
}

/* Makes `count` pieces, which begin `stride` pixels apart and have their taps `dilation` apart. Their first `vectors`
 * vectors of channels go to planes that are `plane` apart. */
INLINE void widen_pixels(const Ints *pixels, int64_t count, int64_t stride, int64_t dilation, int64_t vectors,
                         Ints *to, int64_t plane) {
    for (const Ints *end = to + count; to < end; to++, pixels += stride) {
        Ints taps[LANE_TAPS], quad[QUAD];
        UNROLLED(t, LANE_TAPS) taps[t] = pixels[t * dilation];
        widen_bytes(LANE_TAPS, taps, quad);
        UNROLLED(v, QUAD) if (v < 2 || vectors > 2) to[v * plane] = quad[v];
    }
}

/* The sums of `count` neighbouring outputs, rounded up to DEPTHWISE_PIXELS, as [count][QUAD] vectors. For each of
 * `pieces`, there is where its codes begin in the first plane, and a quad of weights. */
NOINLINE void sum_pieces(const Ints *const *codes, const Ints *weights, int64_t pieces, const Bits start[QUAD],
                         int64_t count, int64_t vectors, int64_t plane, Bits *sums) {
    for (int64_t v = 0; v < vectors; v++) {
        for (int64_t at = 0; at < count; at += DEPTHWISE_PIXELS) {
            const int64_t offset = v * plane + at;
            Bits sum[DEPTHWISE_PIXELS];
            UNROLLED(p, DEPTHWISE_PIXELS) sum[p] = start[v];
#pragma GCC unroll 1
            for (int64_t piece = 0; piece < pieces; piece++) {
                const Ints *from = codes[piece] + offset, weight = weights[piece * QUAD + v];
                __asm__("" : "+r"(from)); /* or the compiler gives each pixel's offset a register */
                UNROLLED(p, DEPTHWISE_PIXELS) sum[p] = add_piece(sum[p], from[p], weight);
            }
            UNROLLED(p, DEPTHWISE_PIXELS) sums[(at + p) * QUAD + v] = sum[p];
        }
    }
}
