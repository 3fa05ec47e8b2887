/* Checks of the parts that several jobs have. check.h says how they are written. */
#pragma once
#include "../check.h"

CHECKING void check_rows(Check *check, const Rows *rows) {
    if (rows->chosen) READS_LIST(rows->chosen, ROW_LIST, rows->count, rows->count);
}

CHECKING void check_activation(Check *check, const Activation *activation, int64_t width) {
    ANY_VALUE(activation->parameters);
    if (activation->kind == PRELU) READS(activation->slopes, sizeof(float), {activation->shares_slope ? 1 : width, 1});
}

/* How many scales a matrix has, unless it is read through windows. */
INLINE int64_t scales_of(const Matrix *matrix, int64_t rows) {
    return matrix->group ? divide_up(rows, matrix->group) : 1;
}

/* Floats or codes. The scales and zeros are only read. */
CHECKING void check_matrix(Check *check, CheckedAccess access, const Matrix *matrix, int64_t rows, int64_t width,
                           int64_t scales) {
    const int64_t item_bytes = matrix->scale ? sizeof(uint8_t) : sizeof(float);
    ACCESS(access, matrix->data, "a matrix", item_bytes, {rows, matrix->stride}, {width, 1});
    MAY_READ(matrix->factor, sizeof(float), {width, 1});
    if (!matrix->scale) return;
    REQUIRE(matrix->qmax <= 255);
    READS(matrix->scale, sizeof(float), {scales, 1});
    READS(matrix->zero, sizeof(int32_t), {scales, 1});
    if (matrix->column_zeros) READS(matrix->zero, sizeof(int32_t), {width, 1});
}

CHECKING void reads_matrix(Check *check, const Matrix *matrix, int64_t rows, int64_t width) {
    check_matrix(check, IS_READ, matrix, rows, width, scales_of(matrix, rows));
}

CHECKING void writes_matrix(Check *check, const Matrix *matrix, int64_t rows, int64_t width) {
    check_matrix(check, IS_WRITTEN, matrix, rows, width, scales_of(matrix, rows));
}

enum { MOST_WINDOW_REACH = 1 << 28 }; /* along an axis, with the padding */

/* The input of `rows` outputs, through windows or without. Returns the number of taps. */
CHECKING int64_t reads_windows(Check *check, const Matrix *x, const Windows *windows, int64_t rows, int64_t width) {
    if (!windows->kernel[0]) {
        reads_matrix(check, x, rows, width);
        return 1;
    }
    int64_t pixels = 1, positions = 1, taps = 1;
    for (int axis = 0; axis < 3; axis++) {
        const int64_t input = windows->input[axis], output = windows->output[axis], kernel = windows->kernel[axis];
        const int64_t stride = windows->stride[axis], dilation = windows->dilation[axis];
        REQUIRE(input > 0 && output > 0 && kernel > 0 && stride > 0 && dilation > 0);
        REQUIRE(times(output, stride) + times(kernel, dilation) + windows->before[axis] <= MOST_WINDOW_REACH);
        pixels = times(pixels, input);
        positions = times(positions, output);
        taps = times(taps, kernel);
    }
    REQUIRE(rows % positions == 0);
    LOOPS(rows, taps, width);
    const int64_t images = rows / positions;
    check_matrix(check, IS_READ, x, times(images, pixels), width, x->group ? images : 1);
    return taps;
}

/* A layer norm has a weight and a bias alone. */
CHECKING void check_norm(Check *check, const BatchNorm *norm, int64_t width) {
    ANY_VALUE(norm->eps);
    MAY_READ(norm->weight, sizeof(float), {width, 1});
    MAY_READ(norm->bias, sizeof(float), {width, 1});
    if (!norm->mean) return;
    READS(norm->mean, sizeof(float), {width, 1});
    READS(norm->variance, sizeof(float), {width, 1});
}

CHECKING void check_epilogue(Check *check, const Epilogue *then, int64_t rows, int64_t width) {
    MAY_READ(then->scale, sizeof(float), {width, 1});
    MAY_READ(then->bias, sizeof(float), {width, 1});
    check_norm(check, &then->norm, width);
    if (then->other.data || then->other.scale || then->gates) reads_matrix(check, &then->other, rows, width);
    check_activation(check, &then->activation, width);
    if (then->out.data || !then->also[0].to.data) writes_matrix(check, &then->out, rows, width);
    for (int i = 0; i < LENGTH(then->also) && then->also[i].to.data; i++) {
        REQUIRE(then->also[i].first + then->also[i].count <= width);
        writes_matrix(check, &then->also[i].to, rows, then->also[i].count);
    }
}

/* As `read_low_bit_weights` and `weight_at` read them. */
CHECKING void check_weights(Check *check, const Weights *weights, int64_t inputs) {
    if (weights->group) {
        REQUIRE(weights->type == UINT8 && inputs <= MOST_NUMBER);
        REQUIRE(is_low_bit(weights->bits) && weights->group % LOW_BIT_SPAN == 0);
        const int64_t levels_bytes = divide_up(inputs, LOW_BIT_SPAN) * 4 * weights->bits;
        const int64_t bytes = MAX(levels_bytes, weights->multipliers + divide_up(inputs, weights->group));
        READS(weights->data, 1, {weights->outputs, weights->output_stride}, {bytes, 1});
        return;
    }
    REQUIRE(weights->type == FLOAT32 || weights->type == BFLOAT16 || weights->type == INT8);
    READS(weights->data, bytes_of_type(weights->type), {weights->outputs, weights->output_stride},
          {inputs, weights->input_stride});
}
