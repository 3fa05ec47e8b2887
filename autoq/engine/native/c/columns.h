/* What an epilogue does to each column, worked out once for a strip of them. */
#pragma once
#include "autoq.h"
#include "bytes.h"

enum { STRIP = 256 }; /* the most columns that are finished together */

/* The constants of `count` columns from `first`. Those from `factor` on are set only where there are such codes. */
typedef struct {
    _Alignas(CACHE_LINE) float gain[STRIP], shift[STRIP]; /* the scale, bias and batch norm, folded */
    float factor[STRIP];                                  /* a value times this and `inverse_scale` counts steps */
    int32_t zero[STRIP];
    uint8_t lowest[STRIP], highest[STRIP];                /* codes, with the activation's own limits */
    float other_scale[STRIP];
    int32_t other_zero[STRIP];
    int64_t first, count;
    float inverse_scale;
    bool is_plain; /* the activation only clamps, `other` is codes if anything, and no sum can overflow on the way */
} Columns;

/* It reads the model's own tensors on every call, so it is never out of date. */
INLINE void fold_batch_norm(const BatchNorm *norm, int64_t first, int64_t count, float *restrict gain,
                            float *restrict shift) {
    for (int64_t i = 0; i < count; i++) {
        const float weight = norm->weight ? norm->weight[first + i] : 1, bias = norm->bias ? norm->bias[first + i] : 0;
        const float factor = weight / sqrtf(norm->variance[first + i] + (float)norm->eps);
        gain[i] *= factor;
        shift[i] = (shift[i] - norm->mean[first + i]) * factor + bias;
    }
}

/* Copies the columns' own of the optional `values`, which take four bytes each. Without them, and from the last column
 * to the end of its quad, it writes the bits of `otherwise`. */
NOINLINE void copy_columns(const Columns *columns, const void *values, Ints otherwise, void *to) {
    const int64_t count = values ? columns->count : 0, padded = round_up(columns->count, VECTOR_BYTES);
    const float *from = values ? (const float *)values + columns->first : NULL;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        store((float *)to + i, load(from + i));
        __asm__(""); /* or the compiler makes this loop a call */
    }
    if (i < count) {
        const Ints is_given = lane_numbers() < (int32_t)(count - i);
        store((float *)to + i, blend(is_given, load_some(from + i, count - i), (Floats)otherwise));
        i += LANES;
    }
    for (; i < padded; i += LANES) store((float *)to + i, (Floats)otherwise);
}

INLINE void copy_floats(const Columns *columns, const float *values, float otherwise, float *to) {
    copy_columns(columns, values, (Ints)broadcast(otherwise), to);
}

INLINE void copy_zeros(const Columns *columns, const Matrix *codes, int32_t *to) {
    copy_columns(columns, codes->column_zeros ? codes->zero : NULL, broadcast_int(*codes->zero), to);
}

/* What an activation clamps to, if that is all it does. */
typedef struct {
    bool clamps;
    float low, high;
} Limits;

INLINE Limits limits_of(const Activation *activation) {
    if (activation->kind == RELU) return (Limits){true, 0, INFINITY};
    if (activation->kind == RELU6) return (Limits){true, 0, 6};
    const float low = activation->parameters[0], high = activation->parameters[1];
    if (activation->kind == CLAMP && low <= high) return (Limits){true, low, high};
    return (Limits){false, -INFINITY, INFINITY};
}

#define MOST_STEPS 256.f /* from any zero, this many pass the highest code */

/* Encoding keeps the order of values, so the codes of an activation's limits stand in for the activation. */
INLINE void set_encoding(Columns *columns, const Epilogue *epilogue) {
    const Matrix *out = &epilogue->out;
    const Limits limits = epilogue->adds_last ? limits_of(&(Activation){0}) : limits_of(&epilogue->activation);
    const float inverse_scale = 1.f / *out->scale;
    columns->inverse_scale = out->factor ? inverse_scale : 1; /* a lone multiplier is kept as the factor */
    copy_floats(columns, out->factor, out->factor ? 1 : inverse_scale, columns->factor);
    copy_zeros(columns, out, columns->zero);
    const Ints qmax = broadcast_int(out->qmax * 0x01010101u);
    Floats taint = {0};
    for (int64_t start = 0; start < columns->count; start += VECTOR_BYTES) {
        Ints lowest[QUAD], highest[QUAD];
        UNROLLED(v, QUAD) {
            const int64_t i = start + v * LANES;
            const Floats factor = load(columns->factor + i);
            const Ints zero = load_ints(columns->zero + i);
            lowest[v] = nearest(minimum(limits.low * factor * columns->inverse_scale, broadcast(MOST_STEPS))) + zero;
            highest[v] = nearest(minimum(limits.high * factor * columns->inverse_scale, broadcast(MOST_STEPS))) + zero;

            Floats largest = magnitude(load(columns->gain + i)) * 0x1p31f + magnitude(load(columns->shift + i));
            if (epilogue->other.scale) largest += load(columns->other_scale + i) * MOST_STEPS;
            taint = add_taint(taint, largest * factor * columns->inverse_scale * 0x1p98f); /* from 2^30 steps */
        }
        store(columns->lowest + start, (Floats)narrow(lowest));
        store(columns->highest + start, (Floats)clamp_bytes(narrow(highest), broadcast_int(0), qmax));
    }
    const bool only_clamps = limits.clamps || epilogue->activation.kind == NO_ACTIVATION;
    const bool has_floats_as_other = epilogue->other.data && !epilogue->other.scale;
    columns->is_plain = only_clamps && !has_floats_as_other && !is_tainted(taint);
}

INLINE void clear_columns(Columns *columns) { columns->first = columns->count = -1; }

/* `input_scale` is the same throughout a job. */
NOINLINE void set_columns(Columns *columns, const Epilogue *epilogue, int64_t first, int64_t count, float input_scale) {
    if (columns->first == first && columns->count == count) return;
    columns->first = first;
    columns->count = count;
    const BatchNorm *norm = &epilogue->norm;
    const Matrix *other = &epilogue->other;
    copy_floats(columns, epilogue->scale, epilogue->scale ? 0 : 1, columns->gain);
    copy_floats(columns, epilogue->bias, 0, columns->shift);
    for (int64_t i = 0; input_scale != 1 && i < count; i += LANES)
        store(columns->gain + i, load(columns->gain + i) * input_scale);
    if (norm->mean) {
        fold_batch_norm(norm, first, count, columns->gain, columns->shift);
    } else if (norm->weight) {
        for (int64_t i = 0; i < count; i += LANES) {
            const Floats weight = load_some(norm->weight + first + i, count - i);
            store(columns->gain + i, load(columns->gain + i) * weight);
            store(columns->shift + i, load(columns->shift + i) * weight);
        }
    }
    if (other->scale) {
        copy_floats(columns, other->factor, 1, columns->other_scale);
        for (int64_t i = 0; i < count; i += LANES)
            store(columns->other_scale + i, *other->scale / load(columns->other_scale + i));
        copy_zeros(columns, other, columns->other_zero);
    }
    columns->is_plain = false;
    if (epilogue->out.scale && !epilogue->also[0].to.data) set_encoding(columns, epilogue);
}
