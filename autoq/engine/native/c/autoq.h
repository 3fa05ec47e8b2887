/* The engine's interface: the jobs that a caller describes, and the functions that it calls.
 *
 * Python reads these declarations from the library as text, so every field takes eight bytes. Strides count elements,
 * and an optional pointer is NULL where it is not given. The engine trusts every size and pointer.
 */
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define STRUCT(name, ...) typedef struct { __VA_ARGS__ } name; EXPORT const char struct_##name[] = #__VA_ARGS__;
#define ENUM(name, ...) enum { __VA_ARGS__ }; EXPORT const char enum_##name[] = #__VA_ARGS__;

ENUM(Kind, MULTIPLY, FLOAT_MULTIPLY, WINDOW, ATTENTION, NORMALIZE, FIT, MAP, SUM, LOOKUP, SELECT)
ENUM(Status, DONE, NO_MEMORY, NOT_FINITE, BAD_INDEX)
ENUM(Activation, NO_ACTIVATION, RELU, RELU6, GELU, GELU_TANH, QUICK_GELU, SILU, SIGMOID, TANH, HARDSWISH, HARDSIGMOID)
ENUM(Type, FLOAT32, BFLOAT16, INT8, UINT8, INT32, INT64)

/* Precedes each job, whose struct takes `words` words. With `waits`, all jobs so far end before the next begins. */
STRUCT(Header, int64_t kind, words, waits;)

/* ---- Parts of jobs ---- */

/* All `count` rows or, given `chosen`, the chosen[0] rows that are listed after it. The others are never touched. */
STRUCT(Rows, int64_t count; const int64_t *chosen;)

/* Floats or, given `scale`, codes from 0 to `qmax`. Each `group` rows have their own scale and zero; 0 means all rows.
 * Where it is read through windows, a group is an image.
 * Floats are multiplied by `factor`, one for each column, on their way to codes. */
STRUCT(Matrix,
       void *data;
       float *scale;
       int32_t *zero;
       const float *factor;
       int64_t stride, group, qmax;)

/* How a convolution or pool reads its channels-last input, which has `before` zeros ahead of each axis.
 * Without a `kernel`, each output reads its own row. */
STRUCT(Windows, int64_t input[3], output[3], kernel[3], stride[3], dilation[3], before[3];)

/* Present if it has a `mean`. */
STRUCT(BatchNorm, const float *mean, *variance, *weight, *bias; double eps;)

/* out = activation(norm(sums * scale + bias) + other), or with `gates`, times `other`.
 * Where `other` or `out` holds codes, all its rows share one scale. A gate holds floats. */
STRUCT(Epilogue,
       const float *scale, *bias;
       BatchNorm norm;
       Matrix other;
       int64_t gates, activation;
       Matrix out;)

/* Weights as a tile has packed them, in panels of `bytes` each: of 8 bits or, with a `group` of inputs for each
 * multiplier, of 4. `depth` is the number of inputs, padded. The excess is described in tiles/panels.h. */
STRUCT(Packed,
       int64_t outputs, depth, bytes, group;
       int8_t *data;
       int64_t *first_excess;
       int8_t *excess;
       int32_t *excess_input;)

/* Weights as the model stores them: [outputs][channels * taps], at any strides. With a `group`, a row has 4-bit
 * weights, and from the byte `multipliers` each group's multiplier. */
STRUCT(Weights, const void *data; int64_t type, outputs, output_stride, input_stride, group, multipliers;)

/* Floats to add, booleans that say where to keep a value or to put `fill`, or floats to multiply by.
 * `batch`, `head` and `row` are strides. Attention takes the first three kinds, and Select all four. */
ENUM(Masking, ADDS, KEEPS, FILLS, SCALES)
STRUCT(Mask, const void *data; int64_t masking, batch, head, row; double fill;)

/* ---- Jobs ---- */

/* A linear layer or a convolution. In integers there is at least one input, and 255 times the sum of an output's
 * |weights| is below 2^31. */
STRUCT(Multiply, Rows rows; Matrix x; int64_t channels; Windows windows; Packed weights; Epilogue then;)
STRUCT(FloatMultiply, Rows rows; Matrix x; int64_t channels; Windows windows; Weights weights; Epilogue then;)

/* Each channel by itself, over two axes: a depthwise convolution, or a pool. An average counts the padding. */
ENUM(Reduction, WEIGHTED, MAXIMUM, AVERAGE)
STRUCT(Window, int64_t images, channels, reduction; Matrix x; Windows windows; Weights weights; Epilogue then;)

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

/* Normalizes each row, or not, and writes it as floats and as codes. A row's range may be given, measured and used at
 * once, or only noted in `data`, as two floats for Fit. `activation` and `out` need a `kind`. */
ENUM(Norm, NO_NORM, LAYER_NORM, RMS_NORM, BATCH_NORM)
ENUM(Range, GIVEN, MEASURED, NOTED)
STRUCT(Quantization, Matrix to; int64_t range, symmetric;)
STRUCT(Normalize,
       Rows rows;
       Matrix x;
       int64_t width, kind;
       BatchNorm norm;
       int64_t activation;
       float *out;
       Quantization codes[3];)

/* Finds the scale and zero of each group of rows in `to`, from the ranges that Normalize noted. */
STRUCT(Fit, const float *ranges; int64_t rows, symmetric; Matrix to;)

/* Elementwise, over five axes. `rows` counts through the first three. FILL puts `c` where `b` is true, MASK multiplies
 * without looking at what is multiplied by zero, and ROTATE is a rotary embedding with cosines `b` and sines `c`.
 * The last strides are 0 or 1, except in a COPY with no activation. A COPY onto its own source does nothing. */
ENUM(Operation, COPY, ADD, SUBTRACT, TIMES, DIVIDE, FILL, MASK, ROTATE)
STRUCT(Strided, void *data; int64_t stride[5];)
STRUCT(Map, Rows rows; int64_t size[5], operation, activation; Strided a, b, c, out;)

/* Over the middle axis of [outer][count][width]. */
STRUCT(Sum, const float *x; int64_t outer, outer_stride, count, stride, width, averages; float *out;)

/* Rows of a table of floats; of codes with a scale and offset for each row; or of 4-bit weights with a scale.
 * The indices are [outer][inner]. */
STRUCT(Lookup,
       Rows rows;
       const void *indices;
       int64_t type, inner, outer_stride, inner_stride;
       Weights table;
       const float *scale, *offset;
       int64_t width;
       float *out;)

/* For each sequence, the span of tokens that covers every demand: `start` to `stop`, or what a mask lets through.
 * It also lists those tokens for Rows. */
STRUCT(Demand, Mask mask; int64_t heads, queries, start, stop;)
STRUCT(Select, Demand demands[4]; int64_t batch, tokens; int64_t *spans, *chosen;)

/* ---- Functions ---- */

typedef void Parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags); /* GOMP_parallel */
typedef int ThreadNumber(void);                                                                /* omp_get_thread_num */

/* Runs the jobs in `count` words, and returns a Status. Without `parallel`, it runs them on the calling thread.
 * `seconds`, if given, receives the time that each job took. */
EXPORT int64_t run(const int64_t *words, int64_t count, int64_t threads, Parallel *parallel,
                   ThreadNumber *thread_number, double *seconds);

/* The sizes of packed weights. `group` is 0 for 8 bits. */
EXPORT int64_t panel_outputs(int64_t group);
EXPORT int64_t packed_depth(int64_t inputs, int64_t group);
EXPORT int64_t panel_bytes(int64_t depth, int64_t group);

/* Fills `data` and `first_excess` from contiguous rows of weights, for input codes up to `qmax`. Returns how many steps
 * of excess there are. If any, call it again with room for them. */
EXPORT int64_t pack(const Packed *packed, const int8_t *weights, int64_t inputs, int64_t qmax);
EXPORT void unpack(const Packed *packed, int8_t *weights, int64_t inputs);

/* For large, fresh memory: faulting it in 4 KiB at a time can cost as much as the multiply that fills it. */
EXPORT int64_t prefer_huge_pages(char *start, int64_t bytes);
