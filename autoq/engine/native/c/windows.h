/* Presents a convolution as a multiply (im2col): the window that an output position reads is gathered into one row.
 * Axes 0, 1 and 2 are depth, height and width. A tap is one position in the window. */
#pragma once
#include "autoq.h"
#include "vector.h"

typedef struct {
    int64_t image, at[3];
} Position;

INLINE bool has_kernel(const Windows *windows) { return windows->kernel[0]; }

INLINE int64_t taps_of(const Windows *windows) {
    return has_kernel(windows) ? windows->kernel[0] * windows->kernel[1] * windows->kernel[2] : 1;
}

/* Of a row of the output. */
INLINE Position position_of(const Windows *windows, int64_t row) {
    Position position = {0};
    if (!has_kernel(windows)) return position;
    for (int axis = 2; axis >= 0; axis--) {
        position.at[axis] = row % windows->output[axis];
        row /= windows->output[axis];
    }
    position.image = row;
    return position;
}

INLINE void advance(const Windows *windows, Position *position) {
    if (++position->at[2] < windows->output[2]) return;
    position->at[2] = 0;
    if (++position->at[1] < windows->output[1]) return;
    position->at[1] = 0;
    if (++position->at[0] < windows->output[0]) return;
    position->at[0] = 0;
    position->image++;
}

/* For short stretches, where a call to memcpy costs more than the copy. The last move overlaps the one before. */
INLINE void copy_bytes(uint8_t *to, const uint8_t *from, int64_t count) {
    if (count >= VECTOR_BYTES) {
        for (int64_t i = 0; i < count - VECTOR_BYTES; i += VECTOR_BYTES) {
            store(to + i, load(from + i));
            __asm__(""); /* or the compiler makes this loop that call */
        }
        store(to + count - VECTOR_BYTES, load(from + count - VECTOR_BYTES));
    } else if (count >= 16 && count <= 32) {
        memcpy(to, from, 16);
        memcpy(to + count - 16, from + count - 16, 16);
    } else if (count >= 8 && count < 16) {
        memcpy(to, from, 8);
        memcpy(to + count - 8, from + count - 8, 8);
    } else {
        memcpy(to, from, count);
    }
}

/* Where a window starts along an axis of the input. In the padding, that is negative. */
INLINE int64_t window_start(const Windows *windows, const Position *position, int axis) {
    return position->at[axis] * windows->stride[axis] - windows->before[axis];
}

INLINE bool is_inside(const Windows *windows, int axis, int64_t at) { return at >= 0 && at < windows->input[axis]; }

/* The index of the first pixel in a line of the input. */
INLINE int64_t line_start(const Windows *windows, int64_t image, int64_t z, int64_t y) {
    return ((image * windows->input[0] + z) * windows->input[1] + y) * windows->input[2];
}

/* One line of a window, tap by tap. */
INLINE void gather_taps(const Windows *windows, const uint8_t *line, int64_t left, int64_t pixel_bytes, int padding,
                        uint8_t *to) {
    for (int64_t tap = 0, at = left; tap < windows->kernel[2]; tap++, at += windows->dilation[2], to += pixel_bytes) {
        if (is_inside(windows, 2, at)) copy_bytes(to, line + at * pixel_bytes, pixel_bytes);
        else memset(to, padding, pixel_bytes);
    }
}

/* Returns the window as [taps][pixel_bytes]: in `row`, or in `x` if it is one piece there. `padding` is a byte. */
INLINE const uint8_t *gather(const Windows *windows, const uint8_t *x, int64_t pixel_bytes, const Position *position,
                             int padding, uint8_t *row) {
    const int64_t front = window_start(windows, position, 0), top = window_start(windows, position, 1);
    const int64_t left = window_start(windows, position, 2), line_bytes = windows->kernel[2] * pixel_bytes;
    const int64_t last_line = top + (windows->kernel[1] - 1) * windows->dilation[1];
    const bool whole_lines = windows->dilation[2] == 1 && left >= 0 && left + windows->kernel[2] <= windows->input[2];
    uint8_t *to = row;

    /* Most windows are flat, and touch no padding. */
    if (whole_lines && windows->kernel[0] == 1 && is_inside(windows, 0, front) && top >= 0 &&
        last_line < windows->input[1]) {
        const uint8_t *from = x + (line_start(windows, position->image, front, top) + left) * pixel_bytes;
        if (windows->kernel[1] == 1) return from;
        const int64_t down = windows->dilation[1] * windows->input[2] * pixel_bytes;
        for (const uint8_t *end = row + windows->kernel[1] * line_bytes; to < end; to += line_bytes, from += down)
            copy_bytes(to, from, line_bytes);
        return row;
    }

    for (int64_t i = 0, z = front; i < windows->kernel[0]; i++, z += windows->dilation[0]) {
        for (int64_t k = 0, y = top; k < windows->kernel[1]; k++, y += windows->dilation[1], to += line_bytes) {
            if (!is_inside(windows, 0, z) || !is_inside(windows, 1, y)) {
                memset(to, padding, line_bytes);
                continue;
            }
            const uint8_t *line = x + line_start(windows, position->image, z, y) * pixel_bytes;
            if (whole_lines) copy_bytes(to, line + left * pixel_bytes, line_bytes);
            else gather_taps(windows, line, left, pixel_bytes, padding, to);
        }
    }
    return row;
}
