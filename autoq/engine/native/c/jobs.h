/* The jobs that Python describes. It reads these declarations from the library, so every field takes eight bytes.
 * Strides count elements, and a pointer that is optional is NULL where it is not given. */
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define STRUCT(name, ...) typedef struct { __VA_ARGS__ } name; EXPORT const char struct_##name[] = #__VA_ARGS__;
#define ENUM(name, ...) enum { __VA_ARGS__ }; EXPORT const char enum_##name[] = #__VA_ARGS__;

ENUM(Kind, MULTIPLY, FLOAT_MULTIPLY, WINDOW, ATTENTION, NORMALIZE, FIT, MAP, SUM, LOOKUP, SELECT)
ENUM(Status, DONE, NO_MEMORY, NOT_FINITE, BAD_INDEX)
ENUM(Activation, NO_ACTIVATION, RELU, RELU6, GELU, GELU_TANH, QUICK_GELU, SILU, SIGMOID, TANH, HARDSWISH, HARDSIGMOID)
ENUM(Type, FLOAT32, BFLOAT16, INT8, UINT8, INT32, INT64)

/* All `count` rows or, given `chosen`, the chosen[0] rows that are listed after it. The others are never touched. */
STRUCT(Rows, int64_t count; const int64_t *chosen;)

/* Floats or, given `scale`, codes from 0 to `qmax`. Each `group` rows have their own scale and zero; 0 means all rows.
 * Where it is read through windows, a group is an image.
 * Floats are multiplied by `factor`, one for each column, on their way to codes. */
STRUCT(Matrix, void *data; float *scale; int32_t *zero; const float *factor; int64_t stride, group, qmax;)

/* How a convolution or pool reads its channels-last input. Without a `kernel`, each output reads its own row. */
STRUCT(Windows, int64_t input[3], output[3], kernel[3], stride[3], dilation[3], before[3];)

/* Present if it has a `mean`. */
STRUCT(BatchNorm, const float *mean, *variance, *weight, *bias; double eps;)

/* out = activation(norm(sums * scale + bias) + other), or with `gates`, times `other`. */
STRUCT(Epilogue, const float *scale, *bias; BatchNorm norm; Matrix other; int64_t gates, activation; Matrix out;)

/* Weights in panels of `bytes` each: of 8 bits or, with a `group` of inputs for each multiplier, of 4. */
STRUCT(Packed, int64_t outputs, depth, bytes, group; int8_t *data; int64_t *first_excess; int8_t *excess; int32_t *excess_input;)

/* Weights as they lie in the model: [outputs][channels * taps], at any strides. With a `group`, a row has 4-bit
 * weights, and from the byte `multipliers` each group's multiplier. */
STRUCT(Weights, const void *data; int64_t type, outputs, output_stride, input_stride, group, multipliers;)

STRUCT(Multiply, Rows rows; Matrix x; int64_t channels; Windows windows; Packed weights; Epilogue then;)
STRUCT(FloatMultiply, Rows rows; Matrix x; int64_t channels; Windows windows; Weights weights; Epilogue then;)

/* Each channel by itself, over two axes: a depthwise convolution, or a pool. */
ENUM(Reduction, WEIGHTED, MAXIMUM, AVERAGE)
STRUCT(Window, int64_t images, channels, reduction; Matrix x; Windows windows; Weights weights; Epilogue then;)

/* Floats to add, booleans that say where to keep a value or to put `fill`, or floats to multiply by. */
ENUM(Masking, ADDS, KEEPS, FILLS, SCALES)
STRUCT(Mask, const void *data; int64_t masking, batch, head, row; double fill;)

/* Each `shared` heads of queries read one of keys and values. The spans are Select's. A row that sees no key gets
 * `blind`. The output has a row for each query, with its heads side by side. */
STRUCT(Heads, const float *data; int64_t batch, head, row;)
STRUCT(Attention, Heads q, k, v; Mask masks[2]; Matrix out; const int64_t *query_spans, *key_spans;
       int64_t batch, heads, shared, queries, keys, width, value_width, causal, int8; double scale, blind;)

/* Normalizes each row, or not, and writes it as floats and as codes. A row's range may be given, measured and used at
 * once, or only noted in `data`, as two floats for Fit. */
ENUM(Norm, NO_NORM, LAYER_NORM, RMS_NORM, BATCH_NORM)
ENUM(Range, GIVEN, MEASURED, NOTED)
STRUCT(Quantization, Matrix to; int64_t range, symmetric;)
STRUCT(Normalize, Rows rows; Matrix x; int64_t width, kind; BatchNorm norm; int64_t activation; float *out;
       Quantization codes[3];)
STRUCT(Fit, const float *ranges; int64_t rows, symmetric; Matrix to;)

/* Elementwise, over five axes. `rows` counts through the first three. FILL puts `c` where `b` is true, MASK multiplies
 * without looking at what is multiplied by zero, and ROTATE is a rotary embedding with cosines `b` and sines `c`. */
ENUM(Operation, COPY, ADD, SUBTRACT, TIMES, DIVIDE, FILL, MASK, ROTATE)
STRUCT(Strided, void *data; int64_t stride[5];)
STRUCT(Map, Rows rows; int64_t size[5], operation, activation; Strided a, b, c, out;)

/* Over the middle axis of [outer][count][width]. */
STRUCT(Sum, const float *x; int64_t outer, outer_stride, count, stride, width, averages; float *out;)

/* Rows of a table of floats; of codes with a scale and offset for each row; or of 4-bit weights with a scale.
 * The indices are [outer][inner]. */
STRUCT(Lookup, Rows rows; const void *indices; int64_t type, inner, outer_stride, inner_stride; Weights table;
       const float *scale, *offset; int64_t width; float *out;)

/* For each sequence, the span of tokens that covers every demand: `start` to `stop`, or what a mask lets through.
 * It also lists those tokens for Rows. */
STRUCT(Demand, Mask mask; int64_t heads, queries, start, stop;)
STRUCT(Select, Demand demands[4]; int64_t batch, tokens; int64_t *spans, *chosen;)
