/* The tensors that a decoder holds, and their memory. */
#pragma once
#include "../compiler.h"
#include "../odometer.h"
#include "decoder.h"

/* Of the decoder's own, or with no `allocation`, none. */
typedef struct {
    void *allocation;
    char *start;
    int64_t bytes;
} Owned;

typedef struct {
    StateTensor tensor;
    Owned memory, spare; /* a step writes the next value to the spare one */
    bool is_shared;      /* it is a cache, whose rows are found through the beams' origins */
} HeldTensor;

static void release(Owned *memory) {
    free(memory->allocation);
    *memory = (Owned){0};
}

/* Its contents are lost. It gets room to grow, and starts as zeros, so that no file can show what was there. */
static bool reserve(Owned *memory, int64_t bytes, int64_t least_room) {
    enum { HUGE_BYTES = 4 << 20 };
    if (memory->allocation && memory->bytes >= bytes) return true;
    release(memory);
    bytes += MAX(bytes / 2, least_room);
    char *allocation = calloc(bytes + CACHE_LINE, 1);
    if (!allocation) return false;
    *memory = (Owned){allocation, allocation + -(uintptr_t)allocation % CACHE_LINE, bytes};
    if (bytes >= HUGE_BYTES) prefer_huge_pages(memory->start, bytes);
    return true;
}

/* The bytes from its first value to the end of its last; or -1 for a size below 1, a negative stride or too many. */
static int64_t bytes_spanned(const StateTensor *tensor) {
    int64_t last = 0, values = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t size = tensor->shape[axis], stride = size > 1 ? tensor->strides[axis] : 0;
        if (size < 1 || size > INT32_MAX || stride < 0 || stride > INT32_MAX) return -1;
        last += (size - 1) * stride;
        values *= size;
        if (last > INT32_MAX || values > INT32_MAX) return -1;
    }
    return (last + 1) * tensor->item_bytes;
}

static bool has_its_values(const StateTensor *tensor) {
    const int64_t bytes = bytes_spanned(tensor);
    return bytes >= 0 && bytes <= tensor->bytes;
}

/* For two of one rank. */
static bool have_same_shape(const StateTensor *a, const StateTensor *b) {
    return !memcmp(a->shape, b->shape, a->rank * sizeof(int64_t));
}

/* For two of one shape. */
static bool have_same_strides(const StateTensor *a, const StateTensor *b) {
    for (int axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] > 1 && a->strides[axis] != b->strides[axis]) return false;
    return true;
}

/* Between two of one shape that have their values. */
static void copy_tensor(const StateTensor *from, const StateTensor *to) {
    const int64_t last = from->rank - 1;
    const bool has_lines = last >= 0 && from->strides[last] == 1 && to->strides[last] == 1;
    const int64_t piece_bytes = (has_lines ? from->shape[last] : 1) * from->item_bytes;
    int64_t pieces[STATE_AXES];
    for (int axis = 0; axis < STATE_AXES; axis++) pieces[axis] = axis < from->rank - has_lines ? from->shape[axis] : 1;
    Odometer position = {{0}};
    for (int64_t left = positions_in(STATE_AXES, pieces); left > 0; left--) {
        memcpy(to->data + strided_offset(STATE_AXES, to->strides, &position) * from->item_bytes,
               from->data + strided_offset(STATE_AXES, from->strides, &position) * from->item_bytes, piece_bytes);
        tick(STATE_AXES, pieces, &position);
    }
}

/* The spare memory holds the next value, at `offset` bytes. A cache keeps no spare, since that would double it. */
static void move_to_spare(HeldTensor *held, StateTensor next, int64_t offset, bool keeps_spare) {
    const Owned old = held->memory;
    held->memory = held->spare;
    held->spare = old;
    if (!keeps_spare) release(&held->spare);
    next.data = held->memory.start + offset;
    next.bytes = held->memory.bytes - offset;
    next.may_grow = true;
    held->tensor = next;
}

/* Gives it the strides of `wanted`, in at least that one's bytes. Returns false if memory has run out. */
static bool lay_out(HeldTensor *held, StateTensor wanted) {
    if (have_same_strides(&held->tensor, &wanted) && held->tensor.bytes >= wanted.bytes) return true;
    if (!reserve(&held->spare, wanted.bytes, 0)) return false;
    wanted.data = held->spare.start;
    copy_tensor(&held->tensor, &wanted);
    move_to_spare(held, wanted, 0, false);
    return true;
}
