/* Turns a tile's sums into outputs while they are in L1: scale, bias, batch norm, residual, activation and codes.
 *
 * It works on a quad of vectors at a time, whose codes fill one vector. The quad lies across a row where the columns
 * allow, and else down four rows, so a narrow layer wastes nothing. Each column's constants stay in registers while the
 * rows go by.
 */
#pragma once
#include "activations.h"
#include "codes.h"
#include "columns.h"

/* Sums for a strip of Columns. Each row has room for whole vectors. */
typedef struct {
    float *data;
    int64_t stride, rows;
    bool are_integers;
    const int64_t *row; /* which row of the output each is */
    const float *scale; /* each row's own, or NULL */
} Sums;

/* ---- One pass over the sums ---- */

typedef enum { NO_OTHER, FLOAT_RESIDUAL, CODE_RESIDUAL, GATE } OtherKind;
typedef enum { TO_CODES, TO_FLOATS, IN_PLACE } Destination;

/* What a pass does, in this order. */
typedef struct {
    bool scales; /* else the sums are floats that an earlier pass left */
    OtherKind before;
    ActivationKind activation;
    OtherKind after;
    Destination destination;
    Floats *taint; /* of what it encodes */
} Pass;

/* Goes down a matrix, a quad at a time. Its distances are in bytes. */
typedef struct {
    char *at;
    int64_t gap;  /* between the vectors of a quad that lies down the rows */
    int64_t next; /* to the next quad */
} Cursor;

/* For quads of so many `rows`. Down a single row, all four vectors are the same one. */
INLINE Cursor cursor_at(const void *data, int64_t size, int64_t stride, int64_t row, int64_t column, int64_t rows) {
    const uintptr_t at = (uintptr_t)data + (row * stride + column) * size; /* `data` may be NULL */
    return (Cursor){(char *)at, rows > 1 ? stride * size : 0, rows * stride * size};
}

INLINE void *vector_at(const bool across, const Cursor *cursor, int v, int64_t size) {
    return cursor->at + v * (across ? LANES * size : cursor->gap);
}

INLINE void next_quad(Cursor *cursor) {
    cursor->at = (char *)((uintptr_t)cursor->at + cursor->next);
    __asm__("" : "+r"(cursor->at)); /* or the compiler keeps a pointer for each vector, and spills */
}

/* Each of the quad's vectors has `count` values that matter. `scale` and `zero` are those of its first column. */
INLINE void apply_other(const bool across, OtherKind kind, const Cursor *other, const float *scale, const int32_t *zero,
                        int64_t count, Floats y[QUAD]) {
    if (kind == NO_OTHER) return;
    if (kind == CODE_RESIDUAL) {
        UNROLLED(v, QUAD) {
            const Ints codes = load_some_codes(vector_at(across, other, v, sizeof(uint8_t)), count);
            const int i = across ? v * LANES : 0;
            y[v] = multiply_add(to_floats(codes - load_ints(zero + i)), load(scale + i), y[v]);
        }
        return;
    }
    Floats values[QUAD];
    UNROLLED(v, QUAD) values[v] = load_some(vector_at(across, other, v, sizeof(float)), count);
    if (kind == GATE) {
        UNROLLED(v, QUAD) y[v] *= values[v];
    } else {
        UNROLLED(v, QUAD) y[v] += values[v];
    }
}

/* The activations that follow most convolutions are applied on the way. The others get a pass of their own. */
INLINE bool is_applied_on_the_way(const Activation *activation) {
    const ActivationKind kind = activation->kind;
    const bool is_common_curve = kind == SILU || kind == HARDSWISH || kind == LEAKY_RELU;
    return kind == NO_ACTIVATION || limits_of(activation).clamps || is_common_curve;
}

INLINE void apply_activation(ActivationKind kind, Limits limits, float slope, Floats y[QUAD]) {
    if (kind == NO_ACTIVATION) return;
    if (kind == SILU) {
        UNROLLED(v, QUAD) y[v] = activated(SILU, y[v]);
    } else if (kind == HARDSWISH) {
        UNROLLED(v, QUAD) y[v] = activated(HARDSWISH, y[v]);
    } else if (kind == LEAKY_RELU) {
        UNROLLED(v, QUAD) y[v] = leaky_relu(y[v], broadcast(slope));
    } else {
        UNROLLED(v, QUAD) y[v] = clamp(y[v], limits.low, limits.high);
    }
}

/* A quad's constants, apart from those of `other`. */
typedef struct {
    Floats gain[QUAD], shift[QUAD], factor[QUAD];
    Ints zero[QUAD], lowest, highest;
} QuadConstants;

INLINE void load_encoding(const bool across, const Columns *columns, int64_t column, QuadConstants *constants) {
    Ints lowest[QUAD], highest[QUAD];
    UNROLLED(v, QUAD) {
        const int64_t i = across ? column + v * LANES : column;
        constants->factor[v] = load(columns->factor + i);
        constants->zero[v] = load_ints(columns->zero + i);
        lowest[v] = load_codes(columns->lowest + i);
        highest[v] = load_codes(columns->highest + i);
    }
    constants->lowest = across ? load_ints(columns->lowest + column) : narrow(lowest);
    constants->highest = across ? load_ints(columns->highest + column) : narrow(highest);
}

INLINE Ints encode_quad(const bool is_plain, const QuadConstants *constants, bool has_scale, Floats inverse_scale,
                        Floats y[QUAD]) {
    UNROLLED(v, QUAD) y[v] *= constants->factor[v];
    if (has_scale) {
        UNROLLED(v, QUAD) y[v] *= inverse_scale;
    }
    Ints codes[QUAD];
    UNROLLED(v, QUAD) codes[v] = nearest(is_plain ? y[v] : minimum(y[v], broadcast(MOST_STEPS))) + constants->zero[v];
    return clamp_bytes(narrow(codes), constants->lowest, constants->highest);
}

/* The quads of one column, from the row `top` of the sums, while there are `quad_rows` rows for another. The rows of
 * the output are consecutive. A plain pass takes integers with no scales of their own to codes, and need not check what
 * it writes. Returns the taint of what is encoded. */
INLINE Floats pass_down_column(const bool is_plain, const bool across, const Epilogue *epilogue, const Columns *columns,
                               const Sums *sums, Pass pass, int64_t column, int64_t top, int64_t quad_rows) {
    const Matrix *out = &epilogue->out, *other = &epilogue->other;
    const bool encodes = is_plain || pass.destination == TO_CODES, has_scale = encodes && columns->inverse_scale != 1;
    const bool adds_codes = other->scale, are_integers = is_plain || sums->are_integers;
    const int64_t row = sums->row[0] + top, first = columns->first + column;
    const int64_t count = across ? LANES : columns->count - column;
    const int64_t other_size = is_plain || adds_codes ? sizeof(uint8_t) : sizeof(float);
    Cursor from = cursor_at(sums->data, sizeof(float), sums->stride, top, column, quad_rows);
    Cursor with = cursor_at(other->data, other_size, other->stride, row, first, quad_rows);
    Cursor to = cursor_at(out->data, encodes ? sizeof(uint8_t) : sizeof(float), out->stride, row, first, quad_rows);
    const float *row_scale = !is_plain && sums->scale ? sums->scale + top : NULL;

    const Limits limits = limits_of(&epilogue->activation);
    const float slope = epilogue->activation.parameters[0], *other_scale = columns->other_scale + column;
    const int32_t *other_zero = columns->other_zero + column;
    const Floats inverse_scale = broadcast(has_scale ? columns->inverse_scale : 1);
    QuadConstants constants = {0};
    UNROLLED(v, QUAD) {
        constants.gain[v] = load(columns->gain + column + (across ? v * LANES : 0));
        constants.shift[v] = load(columns->shift + column + (across ? v * LANES : 0));
    }
    /* Where registers are short, the constants of the encoding are better read where they are. */
    const bool keeps_encoding = !across || (is_plain && REGISTERS == 32);
    if (encodes && keeps_encoding) load_encoding(across, columns, column, &constants);

    Floats taint = {0};
    for (int64_t rows = sums->rows - top; rows >= quad_rows; rows -= quad_rows) {
        Floats y[QUAD];
        if (are_integers) {
            UNROLLED(v, QUAD) y[v] = to_floats(load_ints(vector_at(across, &from, v, sizeof(float))));
        } else {
            UNROLLED(v, QUAD) y[v] = load_some(vector_at(across, &from, v, sizeof(float)), count);
        }
        if (row_scale) {
            UNROLLED(v, QUAD) {
                const Floats gain = constants.gain[v] * row_scale[quad_rows > 1 ? v : 0];
                y[v] = multiply_add(y[v], gain, constants.shift[v]);
            }
            row_scale += quad_rows;
        } else if (is_plain || pass.scales) {
            UNROLLED(v, QUAD) y[v] = multiply_add(y[v], constants.gain[v], constants.shift[v]);
        }

        if (is_plain) {
            if (adds_codes) apply_other(across, CODE_RESIDUAL, &with, other_scale, other_zero, count, y);
        } else {
            apply_other(across, pass.before, &with, other_scale, other_zero, count, y);
            apply_activation(pass.activation, limits, slope, y);
            apply_other(across, pass.after, &with, other_scale, other_zero, count, y);
        }

        if (encodes) {
            if (!is_plain) taint += add_taint(add_taint(add_taint(y[0] * 0, y[1]), y[2]), y[3]);
            if (!keeps_encoding) load_encoding(across, columns, column, &constants);
            const Ints codes = encode_quad(is_plain, &constants, has_scale, inverse_scale, y);
            if (across) {
                store(to.at, (Floats)codes);
            } else {
                UNROLLED(v, QUAD) store_quarter(vector_at(across, &to, v, sizeof(uint8_t)), codes, v, count);
            }
        } else if (pass.destination == TO_FLOATS) {
            UNROLLED(v, QUAD) store_some(vector_at(across, &to, v, sizeof(float)), y[v], count);
        } else {
            UNROLLED(v, QUAD) store(vector_at(across, &from, v, sizeof(float)), y[v]);
        }
        next_quad(&from);
        next_quad(&with);
        next_quad(&to);
    }
    return taint;
}

/* Each is a function of its own, so that its loop has the registers to itself. */
#define COLUMN_PASSES(name, is_plain) \
    NOINLINE void name##_across(const Epilogue *restrict epilogue, const Columns *columns, const Sums *restrict sums, \
                                const Pass *given) { \
        const Pass pass = is_plain ? (Pass){0} : *given; \
        Floats taint = {0}; \
        for (int64_t column = 0, end = columns->count - VECTOR_BYTES; column <= end; column += VECTOR_BYTES) \
            taint += pass_down_column(is_plain, true, epilogue, columns, sums, pass, column, 0, 1); \
        if (!is_plain) *pass.taint += taint; \
    } \
    NOINLINE void name##_down(const Epilogue *epilogue, const Columns *columns, const Sums *sums, const Pass *given, \
                              int64_t column, int64_t top, int64_t quad_rows) { \
        const Pass pass = is_plain ? (Pass){0} : *given; \
        const Floats taint = pass_down_column(is_plain, false, epilogue, columns, sums, pass, column, top, quad_rows); \
        if (!is_plain) *pass.taint += taint; \
    }
COLUMN_PASSES(plain_quads, true)
COLUMN_PASSES(quads, false)

/* How many of the rows from `top` are consecutive in the output. They are in ascending order. */
INLINE int64_t consecutive_rows(const Sums *sums, int64_t top) {
    const int64_t *row = sums->row + top, most = sums->rows - top;
    if (LIKELY(row[most - 1] - row[0] == most - 1)) return most;
    int64_t count = 1;
    while (count < most && row[count] == row[0] + count) count++;
    return count;
}

INLINE void run_pass(const bool is_plain, const Epilogue *epilogue, const Columns *columns, const Sums *sums,
                     const Pass *pass) {
    for (int64_t top = 0; top < sums->rows;) {
        const Sums run = {
            .data = sums->data + top * sums->stride,
            .stride = sums->stride,
            .rows = consecutive_rows(sums, top),
            .are_integers = sums->are_integers,
            .row = sums->row + top,
            .scale = sums->scale ? sums->scale + top : NULL,
        };
        const int64_t in_whole_quads = run.rows & -QUAD;
        if (columns->count >= VECTOR_BYTES)
            (is_plain ? plain_quads_across : quads_across)(epilogue, columns, &run, pass);
        for (int64_t column = columns->count & -VECTOR_BYTES; column < columns->count; column += LANES) {
            __typeof__(quads_down) *down = is_plain ? plain_quads_down : quads_down;
            if (in_whole_quads) down(epilogue, columns, &run, pass, column, 0, QUAD);
            if (in_whole_quads < run.rows) down(epilogue, columns, &run, pass, column, in_whole_quads, 1);
        }
        top += run.rows;
    }
}

NOINLINE void run_any_pass(Worker *worker, const Epilogue *epilogue, const Columns *columns, const Sums *sums,
                           Pass pass) {
    Floats taint = {0};
    pass.taint = &taint;
    run_pass(false, epilogue, columns, sums, &pass);
    if (pass.destination == TO_CODES) require_finite(worker, taint);
}

/* ---- The epilogue ---- */

INLINE OtherKind other_kind(const Epilogue *epilogue) {
    if (!epilogue->other.data) return NO_OTHER;
    if (epilogue->other.scale) return CODE_RESIDUAL;
    return epilogue->gates ? GATE : FLOAT_RESIDUAL;
}

/* Writes finished floats to each of the epilogue's several places. */
INLINE void write_everywhere(Worker *worker, const Epilogue *epilogue, const Columns *columns, const Sums *y) {
    const int64_t first = columns->first, end = first + columns->count;
    if (epilogue->out.data) write_rows(worker, &epilogue->out, y->row, y->rows, first, y->data, y->stride, end - first);
    for (int i = 0; i < LENGTH(epilogue->also) && epilogue->also[i].to.data; i++) {
        const Store *place = &epilogue->also[i];
        const int64_t left = MAX(first, place->first), right = MIN(end, place->first + place->count);
        if (left >= right) continue;
        const float *from = y->data + (left - first);
        write_rows(worker, &place->to, y->row, y->rows, left - place->first, from, y->stride, right - left);
    }
}

NOINLINE void run_any_epilogue(Worker *worker, const Epilogue *epilogue, const Columns *columns, const Sums *sums) {
    const Activation *activation = &epilogue->activation;
    const bool has_several_places = epilogue->also[0].to.data;
    const Destination one_place = epilogue->out.scale ? TO_CODES : TO_FLOATS;
    const Destination destination = has_several_places ? IN_PLACE : one_place;
    const OtherKind before = epilogue->adds_last ? NO_OTHER : other_kind(epilogue);
    const OtherKind after = epilogue->adds_last ? other_kind(epilogue) : NO_OTHER;
    const Sums floats = {.data = sums->data, .stride = sums->stride, .rows = sums->rows, .row = sums->row};
    if (is_applied_on_the_way(activation)) {
        const Pass all = {.scales = true, before, activation->kind, after, destination, NULL};
        run_any_pass(worker, epilogue, columns, sums, all);
        if (!has_several_places) return;
    } else {
        const Pass up_to_activation = {.scales = true, .before = before, .destination = IN_PLACE};
        run_any_pass(worker, epilogue, columns, sums, up_to_activation);
        activate(activation, sums->data, sums->rows, sums->stride, columns->first, columns->count);
        if (after) run_any_pass(worker, epilogue, columns, &floats, (Pass){.after = after, .destination = IN_PLACE});
    }
    write_everywhere(worker, epilogue, columns, &floats);
}

/* The sums may be overwritten. */
INLINE void run_epilogue(Worker *worker, const Epilogue *epilogue, const Columns *columns, const Sums *sums) {
    if (columns->is_plain && sums->are_integers && !sums->scale) run_pass(true, epilogue, columns, sums, NULL);
    else run_any_epilogue(worker, epilogue, columns, sums);
}

/* Asks for the cache lines that the epilogue will touch in the rows from `top`, a multiply ahead of time. Rows that are
 * shorter than a line follow each other closely enough for the hardware. */
INLINE void prefetch_rows(const Matrix *matrix, int64_t top, int64_t rows, const Columns *columns) {
    const int64_t first = columns->first, count = columns->count;
    const int64_t size = matrix->scale ? sizeof(uint8_t) : sizeof(float), row_bytes = matrix->stride * size;
    const bool fetched_by_last_strip = matrix->scale && (first & (CACHE_LINE - 1)) >= count;
    if (row_bytes < CACHE_LINE || fetched_by_last_strip) return;
    const uintptr_t start = (uintptr_t)matrix->data + top * row_bytes + first * size;
    for (uintptr_t line = start; line < start + count * size; line += CACHE_LINE)
        for (int64_t r = 0; r < rows; r++) prefetch_to_l1((const void *)(line + r * row_bytes));
}
