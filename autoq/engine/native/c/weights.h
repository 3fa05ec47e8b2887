/* Reads single weights as the model stores them. */
#pragma once
#include "autoq.h"
#include "compiler.h"

INLINE int64_t bytes_of_type(int64_t type) {
    if (type == FLOAT32) return 4;
    return type == BFLOAT16 ? 2 : 1;
}

INLINE float weight_at(const Weights *weights, int64_t at) {
    if (weights->type == FLOAT32) return ((const float *)weights->data)[at];
    if (weights->type == INT8) return ((const int8_t *)weights->data)[at];
    const uint32_t bits = (uint32_t)((const uint16_t *)weights->data)[at] << 16; /* bfloat16 is a float's high half */
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* ---- Weights of 4 and 5 bits. Each is stored as a level from 0. A span of inputs has as many words of four bytes as
 *      a level has bits. A quad is four neighbouring inputs, whose levels lie alike in the four bytes. ---- */

enum { LOW_BIT_SPAN = 32 };

INLINE bool is_low_bit(int64_t bits) { return bits == 4 || bits == 5; }
INLINE int middle_level(int64_t bits) { return 1 << (bits - 1); } /* it stands for zero */

/* These give a quad's levels, one in each byte, from an array of words or of vectors of words. */

/* A word has two quads, the first in the low halves. */
#define FOUR_BIT_QUAD(words, quad) (words[(quad) / 2] >> (quad) % 2 * 4 & 0x0F0F0F0F)

/* The words' low five bits are the first five quads. Their top three bits, with the first word's lowest, form a number
 * of 15 bits that has the other three. */
#define TOP_BITS(words, i) (words[i] & ~0x1F1F1F1Fu)
#define FIVE_BIT_QUAD(words, quad) \
    (0x1F1F1F1Fu & ((quad) == 5   ? TOP_BITS(words, 0) >> 5 | TOP_BITS(words, 1) >> 2 \
                    : (quad) == 6 ? TOP_BITS(words, 1) >> 7 | TOP_BITS(words, 2) >> 4 | TOP_BITS(words, 3) >> 1 \
                    : (quad) == 7 ? TOP_BITS(words, 3) >> 6 | TOP_BITS(words, 4) >> 3 \
                                  : words[(quad) % 5]))

/* All the levels of the span at `from`, in the order of their inputs. */
INLINE void unpack_span(int64_t bits, const uint8_t *from, uint8_t levels[LOW_BIT_SPAN]) {
    uint32_t words[5], quads[LOW_BIT_SPAN / 4];
    if (bits == 4) {
        memcpy(words, from, 4 * sizeof *words);
        UNROLLED(quad, LOW_BIT_SPAN / 4) quads[quad] = FOUR_BIT_QUAD(words, quad);
    } else {
        memcpy(words, from, 5 * sizeof *words);
        UNROLLED(quad, LOW_BIT_SPAN / 4) quads[quad] = FIVE_BIT_QUAD(words, quad);
    }
    memcpy(levels, quads, sizeof quads);
}

/* `count` of an output's weights, from the input `first`, where a span begins. */
NOINLINE void read_low_bit_weights(const Weights *weights, int64_t output, int64_t first, int64_t count, float *to) {
    const uint8_t *row = (const uint8_t *)weights->data + output * weights->output_stride;
    const int middle = middle_level(weights->bits);
    for (int64_t done = 0; done < count; done += LOW_BIT_SPAN) {
        const uint32_t input = first + done; /* a division in 32 bits is several times as fast */
        const int multiplier = (int8_t)row[weights->multipliers + input / (uint32_t)weights->group];
        uint8_t levels[LOW_BIT_SPAN];
        unpack_span(weights->bits, row + input / LOW_BIT_SPAN * 4 * weights->bits, levels);
        for (int64_t i = 0; i < MIN(count - done, LOW_BIT_SPAN); i++) to[done + i] = (levels[i] - middle) * multiplier;
    }
}
