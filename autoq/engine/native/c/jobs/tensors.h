/* The jobs on tensors of floats at any strides, and those that choose tokens. */
#pragma once
#include "parts.h"

/* Floats to add, booleans that say where to keep a value or to put `fill`, or floats to multiply by.
 * `batch`, `head` and `row` are strides. Attention takes the first three kinds, and Select all four. */
ENUM(Masking, ADDS, KEEPS, FILLS, SCALES)
STRUCT(Mask, const void *data; Masking masking; int64_t batch, head, row; double fill;)

/* Each `shared` heads of queries read one of keys and values. The spans are Select's. A query whose scores are all
 * minus infinity gets `blind`, which is 0 or NaN. The output has a row for each query, with its heads side by side. */
STRUCT(Heads, const float *data; int64_t batch, head, row;)
STRUCT(Attention,
       Heads q, k, v;
       Mask masks[2];
       Matrix out;
       const int64_t *query_spans, *key_spans;
       int64_t batch, heads, shared, queries, keys, width, value_width, causal, int8;
       double scale, blind;)

/* Elementwise, over five axes. `rows` counts through the first three. FILL puts `c` where `b` is true, MASK multiplies
 * without looking at what is multiplied by zero, and ROTATE is a rotary embedding with cosines `b` and sines `c`.
 * The last strides are 0 or 1, except in a COPY with no activation. A COPY onto its own source does nothing. */
ENUM(Operation, COPY, ADD, SUBTRACT, TIMES, DIVIDE, FILL, MASK, ROTATE)
STRUCT(Strided, void *data; int64_t stride[5];)
STRUCT(Map, Rows rows; int64_t size[5]; Operation operation; Activation activation; Strided a, b, c, out;)

/* Rows of a table of floats; of codes with a scale and offset for each row; or of 4-bit weights with a scale.
 * The indices are [outer][inner]. */
STRUCT(Lookup,
       Rows rows;
       const void *indices;
       Type type;
       int64_t inner, outer_stride, inner_stride;
       Weights table;
       const float *scale, *offset;
       int64_t width;
       float *out;)

/* For each sequence, the span of tokens that covers every demand: `start` to `stop`, or what a mask lets through.
 * It also lists those tokens for Rows. */
STRUCT(Demand, Mask mask; int64_t heads, queries, start, stop;)
STRUCT(Select, Demand demands[4]; int64_t batch, tokens; int64_t *spans, *chosen;)

#define TENSOR_JOBS(JOB) JOB(Attention, attention) JOB(Map, map) JOB(Lookup, lookup) JOB(Select, select_tokens)
