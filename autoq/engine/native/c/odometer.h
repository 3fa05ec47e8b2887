/* Counts through several axes as an odometer does, so that only a task's first position takes divisions. */
#pragma once
#include "compiler.h"

typedef struct {
    int64_t index[8];
} Odometer;

/* The one that has this number in row-major order. */
INLINE Odometer odometer_at(const int axes, const int64_t *size, int64_t number) {
    Odometer position = {{0}};
    for (int axis = axes - 1; axis >= 0 && number; axis--) {
        position.index[axis] = number % size[axis];
        number /= size[axis];
    }
    return position;
}

INLINE void tick(const int axes, const int64_t *size, Odometer *position) {
    for (int axis = axes - 1; axis >= 0 && ++position->index[axis] == size[axis]; axis--) position->index[axis] = 0;
}

INLINE int64_t strided_offset(const int axes, const int64_t *stride, const Odometer *position) {
    int64_t offset = 0;
    UNROLLED(axis, axes) offset += position->index[axis] * stride[axis];
    return offset;
}

INLINE int64_t positions_in(const int axes, const int64_t *size) {
    int64_t count = 1;
    UNROLLED(axis, axes) count *= size[axis];
    return count;
}
