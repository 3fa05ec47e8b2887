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

/* From -8 to 7. A stored row has eight inputs to four bytes, the first four in the low halves, each plus 8. */
INLINE int nibble_at(const uint8_t *row, uint32_t input) {
    const uint8_t both = row[input / 8 * 4 + input % 4];
    return (both >> (input & 4) & 15) - 8;
}

/* The division is in 32 bits, where it is several times as fast. */
INLINE float four_bit_weight(const Weights *weights, int64_t output, uint32_t input) {
    const uint8_t *row = (const uint8_t *)weights->data + output * weights->output_stride;
    const int8_t multiplier = (int8_t)row[weights->multipliers + input / (uint32_t)weights->group];
    return nibble_at(row, input) * multiplier;
}
