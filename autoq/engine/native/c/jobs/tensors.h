/* The jobs on tensors of floats at any strides, and those that choose tokens. */
#pragma once
#include "parts.h"

/* Floats to add, times `factor`; booleans that say where to keep a value or to put `fill`; or floats to multiply by.
 * `batch`, `head` and `row` are strides. Attention takes the first three kinds, and Select all four. */
ENUM(Masking, ADDS, KEEPS, FILLS, SCALES)
STRUCT(Mask, const void *data; Masking masking; int64_t batch, head, row; double fill, factor;)

typedef struct HistoryMemory HistoryMemory;

/* What a decoding loop keeps for an attention job with one query, from step to step. Programs have none.
 *
 * The loop sets the first three fields, and zeroes the rest at the start. It promises that what a sequence's own memory
 * holds at a position never changes once a step has seen it, though its address may. The answer is the same to the last
 * digit as without a history. */
typedef struct {
    int64_t first; /* the position of the job's key 0, which rises as a sliding window drops keys, and never falls */
    /* NULL, or for beams: key s of sequence b, and its value, are in the memory of the sequence
     * origins[(first + s) * origins_stride + b]. The stride is 0 for cross-attention. */
    const int32_t *origins;
    int64_t origins_stride;
    HistoryMemory *memory;
} History;

/* Each `shared` heads of queries read one of keys and values. The spans are Select's. A query whose scores are all
 * minus infinity gets `blind`, which is 0 or NaN. The output has a row for each query, with its heads side by side.
 * `int8` multiplies several queries in integers. `int8_cache` rounds the keys and values, for any number of queries. */
STRUCT(Heads, const float *data; int64_t batch, head, row;)
STRUCT(Attention,
       Heads q, k, v;
       Mask masks[4];
       Matrix out;
       const int64_t *query_spans, *key_spans;
       int64_t batch, heads, shared, queries, keys, width, value_width, causal, int8, int8_cache;
       double scale, blind;
       History *history;)

/* Elementwise, over five axes. `rows` counts through the first three. FILL puts `c` where `b` is true, MASK multiplies
 * without looking at what is multiplied by zero, and ROTATE is a rotary embedding with cosines `b` and sines `c`.
 * GATED multiplies the activation of `a` by `b`, and CLAMPED keeps `a` between `b` and `c`.
 * The last strides are 0 or 1. `out` has a row for each place in the first four axes, with one scale for all codes. */
ENUM(Operation,
     COPY, ADD, SUBTRACT, TIMES, DIVIDE, FILL, MASK, ROTATE, GATED, POWER, LOWER, HIGHER, CLAMPED,
     ABSOLUTE, ROOT, INVERSE_ROOT, EXPONENTIAL, LOGARITHM, LOGARITHM_1P, ERROR_FUNCTION, SINE, COSINE,
     FLOOR, CEILING, ROUND, TRUNCATE, SIGNUM)
STRUCT(Strided, const void *data; int64_t stride[5];)
STRUCT(Map, Rows rows; int64_t size[5]; Operation operation; Activation activation; Strided a, b, c; Matrix out;)

/* Copies values of 1, 2, 4 or 8 `bytes`. An axis that `flips` is read from its end. To transpose is quickest with the
 * source's adjacent values along the last axis but one. A copy onto its own source, as of a growing cache, does
 * nothing. */
STRUCT(Move, const void *from; void *to; int64_t bytes, size[8], from_stride[8], to_stride[8], flips[8];)

/* Gathers values of 1, 2, 4 or 8 `bytes` into a dense `out` of this `size`. A value's place in `x` is its position
 * times `stride`, plus each of its indices times that one's `step`. With `wraps`, a negative index counts from its
 * `limit`. */
STRUCT(Index, const void *data; Type type; int64_t stride[6], limit, step;)
STRUCT(Take, const void *x; int64_t bytes, size[6], stride[6]; Index indices[3]; int64_t wraps; void *out;)

/* For three axes of matrices, out[rows][columns] = a[rows][depth] b[depth][columns]. With `picks`, which are int64 of
 * [rows][picked], a row of `out` has only the columns that they name. All have adjacent columns, but `b` may have
 * adjacent rows instead. */
STRUCT(Matrices, void *data; int64_t batch[3], row, column;)
STRUCT(Matmul, int64_t batch[3], rows, depth, columns, picked; Matrices a, b, picks, out;)

/* Over the middle axis of [outer][count][width], where `count` is at least 1. The last two give places, as int64. */
ENUM(Summary, TOTAL, MEAN, VARIANCE, HIGHEST, LOWEST, FIRST_HIGHEST, FIRST_LOWEST)
STRUCT(Summarize, Summary summary; const float *x; int64_t outer, outer_stride, count, stride, width; void *out;)

STRUCT(Softmax, const float *x; int64_t rows, stride, width, takes_logarithm; float *out;)

/* Rows of a table of floats; of codes with a scale and offset for each row; or of low-bit weights with a scale.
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

#define TENSOR_JOBS(JOB)                                                                       \
    JOB(Attention, attention) JOB(Map, map) JOB(Move, move) JOB(Take, take) JOB(Matmul, matmul) \
    JOB(Summarize, summarize) JOB(Softmax, softmax) JOB(Lookup, lookup) JOB(Select, select_tokens)
