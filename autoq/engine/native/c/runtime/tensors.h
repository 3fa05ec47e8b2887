/* Between the caller's tensors and a program's views. */
#pragma once
#include "model.h"
#include "threads.h"

enum { SHARED_WORK = 200000 }; /* below this many multiplications, waking other threads costs more than it saves */

/* A StoredView at given sizes. The offset and the strides count values. */
typedef struct {
    int rank;
    int64_t item_bytes, values, offset, shape[AUTOQ_MOST_AXES], strides[AUTOQ_MOST_AXES];
} Layout;

static int threads_for_work(const autoq_model *model, int64_t work) {
    return work > SHARED_WORK ? threads_for_call(model->threads) : 1;
}

/* Or -1, if a size is negative or there would be 2^31 values or more without the empty axes. */
static int64_t values_in(const int64_t *shape, int rank) {
    int64_t values = 1, without_empty_axes = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0 || shape[axis] > INT32_MAX) return -1;
        without_empty_axes *= MAX(shape[axis], 1);
        if (without_empty_axes > INT32_MAX) return -1;
        values *= shape[axis];
    }
    return values;
}

static Layout layout_of(const StoredView *view, const autoq_tensor *tensor, const int64_t *sizes) {
    Layout layout = {.rank = tensor->rank, .item_bytes = TYPES[tensor->type].bytes, .offset = sizes[view->offset]};
    for (int axis = 0; axis < layout.rank; axis++) {
        layout.shape[axis] = sizes[view->shape[axis]];
        layout.strides[axis] = layout.shape[axis] > 1 ? sizes[view->strides[axis]] : 0;
    }
    layout.values = values_in(layout.shape, layout.rank);
    return layout;
}

/* For one with a count of values. */
static bool stays_within(const Layout *layout, int64_t bytes) {
    if (!layout->values) return true;
    const int64_t items = bytes / layout->item_bytes;
    if (layout->offset < 0 || layout->offset >= items) return false;
    int64_t left = items - 1 - layout->offset;
    for (int axis = 0; axis < layout->rank; axis++) {
        const int64_t steps = layout->shape[axis] - 1, stride = layout->strides[axis];
        if (stride < 0 || (steps && stride > left / steps)) return false;
        left -= steps * stride;
    }
    return true;
}

static Layout row_major(Layout layout) {
    layout.offset = 0;
    for (int64_t axis = layout.rank - 1, stride = 1; axis >= 0; stride *= layout.shape[axis--])
        layout.strides[axis] = layout.shape[axis] > 1 ? stride : 0;
    return layout;
}

/* Whether it is all of a buffer, in row-major order. */
static bool is_flat(const Layout *layout, int64_t bytes) {
    const Layout dense = row_major(*layout);
    return !layout->offset && layout->values * layout->item_bytes == bytes &&
           !memcmp(layout->strides, dense.strides, sizeof dense.strides);
}

/* Moves the axis with this stride of 1 to `place`, unless it is there or later already. */
static void move_adjacent_axis(Move *move, const int64_t *strides, int place) {
    for (int axis = 0; axis < place; axis++) {
        if (strides[axis] != 1) continue;
        int64_t *fields[] = {move->size, move->from_stride, move->to_stride};
        for (int i = 0; i < LENGTH(fields); i++) {
            const int64_t moved = fields[i][axis];
            memmove(fields[i] + axis, fields[i] + axis + 1, (place - axis) * sizeof moved);
            fields[i][place] = moved;
        }
        return;
    }
}

/* By the engine's own job, which transposes in vectors. Both layouts stay within their memory. */
static void copy_values(const autoq_model *model, const char *from, const Layout *source, char *to,
                        const Layout *target) {
    enum { AXES = AUTOQ_MOST_AXES };
    if (!source->values) return;
    struct {
        Header header;
        Move move;
    } job = {.header = {.kind = KIND_Move, .words = WORDS_OF(Move), .waits = true}};
    Move *move = &job.move;
    _Static_assert(LENGTH(job.move.size) == AXES, "a Move takes any tensor");
    move->from = from + source->offset * source->item_bytes;
    move->to = to + target->offset * target->item_bytes;
    move->bytes = source->item_bytes;
    for (int axis = source->rank - 1, place = AXES - 1; place >= 0; axis--, place--) {
        move->size[place] = axis >= 0 ? source->shape[axis] : 1;
        move->from_stride[place] = axis >= 0 ? source->strides[axis] : 0;
        move->to_stride[place] = axis >= 0 ? target->strides[axis] : 0;
    }
    move_adjacent_axis(move, move->to_stride, AXES - 1);
    move_adjacent_axis(move, move->from_stride, AXES - 2);
    const int threads = threads_for_work(model, 8 * source->values);
    model->engine.run((const int64_t *)&job, WORDS_OF(job), threads, run_with_crew, own_seat, NULL);
}

typedef struct {
    char text[24 * AUTOQ_MOST_AXES];
} ShapeText;

static ShapeText shape_text(const int64_t *shape, int rank) {
    ShapeText shown = {"["};
    char *end = shown.text + 1;
    for (int axis = 0; axis < rank; axis++) end += sprintf(end, "%s%lld", axis ? ", " : "", (long long)shape[axis]);
    strcpy(end, "]");
    return shown;
}

static int place_of_input(const Function *function, const char *name) {
    for (int place = 0; place < function->input_count; place++)
        if (!strcmp(function->inputs[place].name, name)) return place;
    return -1;
}

/* Puts the given inputs in the model's order, in `ordered`, which starts as NULLs. */
static autoq_status match_inputs(const Function *function, const autoq_tensor *given, int count,
                                 const autoq_tensor **ordered, autoq_error *error) {
    if (count < 0 || count > function->input_count || (count && !given))
        return report(error, AUTOQ_BAD_INPUT, "the model takes %d inputs, and was given %d", function->input_count,
                      count);
    for (int i = 0; i < count; i++) {
        const autoq_tensor *input = given + i;
        const int place = input->name ? place_of_input(function, input->name) : i;
        if (place < 0) return report(error, AUTOQ_BAD_INPUT, "the model has no input \"%s\"", input->name);
        const autoq_tensor *wanted = function->inputs + place;
        const char *name = wanted->name;
        if (ordered[place]) return report(error, AUTOQ_BAD_INPUT, "the input \"%s\" is given twice", name);
        if (input->type != wanted->type)
            return report(error, AUTOQ_BAD_INPUT, "the input \"%s\" must be %s, not %s", name, TYPES[wanted->type].name,
                          (unsigned)input->type < LENGTH(TYPES) ? TYPES[input->type].name : "an unknown type");
        if (input->rank != wanted->rank)
            return report(error, AUTOQ_BAD_INPUT, "the input \"%s\" must have %d axes, not %d", name, wanted->rank,
                          input->rank);
        const int64_t values = values_in(input->shape, input->rank);
        if (values < 0)
            return report(error, AUTOQ_TOO_LARGE, "the input \"%s\" has the shape %s; it must have from 0 up to 2^31 "
                          "values", name, shape_text(input->shape, input->rank).text);
        if (values && (!input->data || (uintptr_t)input->data % TYPES[input->type].bytes))
            return report(error, AUTOQ_BAD_INPUT, "the data of the input \"%s\" is NULL or not aligned", name);
        ordered[place] = input;
    }
    for (int place = 0; place < function->input_count; place++)
        if (!ordered[place])
            return report(error, AUTOQ_BAD_INPUT, "the input \"%s\" is missing", function->inputs[place].name);
    return AUTOQ_OK;
}
