/* The tile for float inputs, on every instruction set.
 *
 * Shape:    6 rows by 4 vectors with 32 registers, or by 2 with 16.
 * Weights:  packed on every call from the model's own, of any type, as floats of [FLOAT_DEPTH][FLOAT_COLUMNS].
 *           Such a panel stays in L1.
 * Inputs:   read in place, through a table of where in a row each input is.
 */
#pragma once
#include "../vector.h"
#include "../weights.h"

enum {
    FLOAT_ROWS = 6,
    FLOAT_VECTORS = REGISTERS / 8,
    FLOAT_COLUMNS = FLOAT_VECTORS * LANES,
    FLOAT_PANEL_BYTES = LANES == 16 ? 32768 : 16384,
    FLOAT_DEPTH = FLOAT_PANEL_BYTES / sizeof(float) / FLOAT_COLUMNS,
};

_Static_assert(FLOAT_DEPTH % LOW_BIT_SPAN == 0, "a panel begins where a span does");

/* One output's `depth` weights from the input `start`. */
INLINE void convert_weights(const Weights *weights, int64_t output, int64_t start, int64_t depth, float *to) {
    if (weights->group) {
        read_low_bit_weights(weights, output, start, depth, to);
        return;
    }
    const int64_t first = output * weights->output_stride + start * weights->input_stride;
    for (int64_t k = 0; k < depth; k++) to[k] = weight_at(weights, first + k * weights->input_stride);
}

/* The outputs from `first`, for `depth` inputs from `start`. */
NOINLINE void pack_float_panel(const Weights *stored, int64_t first, int64_t start, int64_t depth, float *panel) {
    const Weights weights = *stored;
    const int64_t outputs = MIN(FLOAT_COLUMNS, weights.outputs - first);
    const int64_t corner = first * weights.output_stride + start * weights.input_stride;
    const float *floats = weights.type == FLOAT32 ? (const float *)weights.data + corner : NULL;
    if (floats && weights.output_stride == 1 && outputs == FLOAT_COLUMNS) {
        for (int64_t k = 0; k < depth; k++)
            memcpy(panel + k * FLOAT_COLUMNS, floats + k * weights.input_stride, FLOAT_COLUMNS * sizeof(float));
        return;
    }
    for (int64_t n = 0; n < FLOAT_COLUMNS; n += 8) {
        float converted[8][FLOAT_DEPTH];
        const float *from = converted[0];
        int64_t stride = FLOAT_DEPTH;
        if (floats && weights.input_stride == 1 && n + 8 <= outputs && depth % 8 == 0) {
            stride = weights.output_stride;
            from = floats + n * stride;
        } else {
            for (int64_t i = 0; i < 8; i++) {
                const int64_t known = n + i < outputs ? depth : 0;
                convert_weights(&weights, first + n + i, start, known, converted[i]);
                memset(converted[i] + known, 0, (round_up(depth, 8) - known) * sizeof(float));
            }
        }
        for (int64_t k = 0; k < depth; k += 8)
            transpose_8x8(from + k, stride, panel + k * FLOAT_COLUMNS + n, FLOAT_COLUMNS);
    }
}

/* Fetches one of `shares` shares of the weights that a panel will be packed from. */
INLINE void prefetch_float_panel(const Weights *weights, int64_t first, int64_t start, int64_t share, int64_t shares) {
    const int64_t size = bytes_of_type(weights->type);
    const bool line_is_an_output = weights->input_stride == 1;
    const int64_t lines = line_is_an_output ? FLOAT_COLUMNS : FLOAT_DEPTH;
    const int64_t line_bytes = (line_is_an_output ? FLOAT_DEPTH : FLOAT_COLUMNS) * size;
    const int64_t line_stride = (line_is_an_output ? weights->output_stride : weights->input_stride) * size;
    const int64_t corner = (first * weights->output_stride + start * weights->input_stride) * size;
    for (int64_t line = share * lines / shares; line < (share + 1) * lines / shares; line++) {
        const uintptr_t address = (uintptr_t)weights->data + corner + line * line_stride;
        for (int64_t i = 0; i < line_bytes; i += CACHE_LINE) prefetch_to_l2((const void *)(address + i));
    }
}

/* Adds to `sums`, which are [rows][FLOAT_COLUMNS]. `offset` says where in a row each of the panel's inputs is. */
INLINE void add_float_products(const int rows, const float *const *row, const int64_t *offset, const float *panel,
                               int64_t depth, float *sums) {
    Floats sum[FLOAT_ROWS][FLOAT_VECTORS];
    const float *x[FLOAT_ROWS];
    UNROLLED(r, rows) x[r] = row[r];
    UNROLLED(r, rows) UNROLLED(v, FLOAT_VECTORS) sum[r][v] = load(sums + r * FLOAT_COLUMNS + v * LANES);
#pragma GCC unroll 1
    for (const int64_t *end = offset + depth; offset < end; offset++, panel += FLOAT_COLUMNS) {
        Floats weights[FLOAT_VECTORS];
        UNROLLED(v, FLOAT_VECTORS) weights[v] = load(panel + v * LANES);
        UNROLLED(r, rows) UNROLLED(v, FLOAT_VECTORS) {
            sum[r][v] = multiply_add(broadcast(x[r][*offset]), weights[v], sum[r][v]);
        }
    }
    UNROLLED(r, rows) UNROLLED(v, FLOAT_VECTORS) store(sums + r * FLOAT_COLUMNS + v * LANES, sum[r][v]);
}

typedef void FloatMicrokernel(const float *const *x, const int64_t *offset, const float *panel, int64_t depth,
                              float *sums);

NOINLINE void float_2(const float *const *x, const int64_t *offset, const float *panel, int64_t depth, float *sums) {
    add_float_products(2, x, offset, panel, depth, sums);
}

NOINLINE void float_6(const float *const *x, const int64_t *offset, const float *panel, int64_t depth, float *sums) {
    add_float_products(FLOAT_ROWS, x, offset, panel, depth, sums);
}

/* It may read and write up to FLOAT_ROWS rows. */
INLINE FloatMicrokernel *float_microkernel(int64_t rows) { return rows > 2 ? float_6 : float_2; }
