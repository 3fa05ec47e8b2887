/* The parts that several jobs have. */
#pragma once
#include "activations.h"

ENUM(Type, FLOAT32, BFLOAT16, INT8, UINT8, INT32, INT64, BOOL)

/* All `count` rows or, given `chosen`, the chosen[0] rows that are listed after it. The others are never touched. */
STRUCT(Rows, int64_t count; const int64_t *chosen;)

/* Floats or, given `scale`, codes from 0 to `qmax`. Each `group` rows have their own scale and zero; 0 means all rows.
 * Where it is read through windows, a group is an image.
 * With `column_zeros`, all rows share one scale, and each column has its own zero.
 * Floats are multiplied by `factor`, which is positive and one for each column, on their way to codes. */
STRUCT(Matrix,
       void *data;
       float *scale;
       int32_t *zero;
       const float *factor;
       int64_t stride, group, qmax, column_zeros;)

/* `count` columns of a result, from `first`, go to the columns from 0 of `to`: floats, or codes whose rows share a
 * scale. A list of them ends at the first without data. */
STRUCT(Store, Matrix to; int64_t first, count;)

/* How a convolution or pool reads its channels-last input, which has `before` zeros ahead of each axis.
 * Without a `kernel`, each output reads its own row. */
STRUCT(Windows, int64_t input[3], output[3], kernel[3], stride[3], dilation[3], before[3];)

/* Present if it has a `mean`. In an epilogue, a `weight` alone multiplies each column. */
STRUCT(BatchNorm, const float *mean, *variance, *weight, *bias; double eps;)

/* out = activation(norm(sums * scale + bias) + other). With `gates`, `other` multiplies, and with `adds_last` it is
 * added after the activation. Where `other` or `out` holds codes, all its rows share one scale. A gate holds floats.
 * The result `also` goes to those places, and then `out` is optional. */
STRUCT(Epilogue,
       const float *scale, *bias;
       BatchNorm norm;
       Matrix other;
       int64_t gates, adds_last;
       Activation activation;
       Matrix out;
       Store also[4];)

/* Weights as a tile has packed them, in panels of `bytes` each: of 8 `bits` or, with a `group` of inputs for each
 * multiplier, of 4 or 5. `depth` is the number of `inputs`, padded, and `qmax` the highest code that they may
 * meet. The excess is described in tiles/panels.h. */
STRUCT(Packed,
       int64_t outputs, depth, bytes, group, bits;
       int8_t *data;
       int64_t *first_excess;
       int8_t *excess;
       int32_t *excess_input;
       int64_t inputs, qmax;)

/* Weights as the model stores them: [outputs][channels * taps], at any strides. With a `group`, a row has weights of
 * 4 or 5 `bits`, and from the byte `multipliers` each group's multiplier. */
STRUCT(Weights, const void *data; Type type; int64_t outputs, output_stride, input_stride, group, bits, multipliers;)
