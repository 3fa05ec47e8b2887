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

/* By `steps` outputs, which end in the same line or at its end. */
INLINE void advance(const Windows *windows, Position *position, int64_t steps) {
    position->at[2] += steps;
    if (position->at[2] < windows->output[2]) return;
    position->at[2] = 0;
    if (++position->at[1] < windows->output[1]) return;
    position->at[1] = 0;
    if (++position->at[0] < windows->output[0]) return;
    position->at[0] = 0;
    position->image++;
}

/* Where a window starts along an axis of the input. In the padding, that is negative. */
INLINE int64_t window_start(const Windows *windows, int axis, int64_t output) {
    return output * windows->stride[axis] - windows->before[axis];
}

/* How much of an axis of the padded input `outputs` neighbouring outputs read. */
INLINE int64_t extent(const Windows *windows, int axis, int64_t outputs) {
    return (outputs - 1) * windows->stride[axis] + (windows->kernel[axis] - 1) * windows->dilation[axis] + 1;
}

INLINE bool is_inside(const Windows *windows, int axis, int64_t at) { return at >= 0 && at < windows->input[axis]; }

/* The taps along one axis from `first` up to `last`. */
typedef struct {
    int64_t first, last;
} Taps;

/* Those that miss the padding, for a window that begins at `start`. */
INLINE Taps taps_inside(const Windows *windows, int axis, int64_t start) {
    const int64_t dilation = windows->dilation[axis];
    Taps taps = {0, windows->kernel[axis]};
    while (taps.first < taps.last && start + taps.first * dilation < 0) taps.first++;
    while (taps.first < taps.last && start + (taps.last - 1) * dilation >= windows->input[axis]) taps.last--;
    return taps;
}

/* The index of the first pixel in a line of the input. */
INLINE int64_t line_start(const Windows *windows, int64_t image, int64_t z, int64_t y) {
    return ((image * windows->input[0] + z) * windows->input[1] + y) * windows->input[2];
}

/* How many rows the input has, for so many rows of output. */
INLINE int64_t input_rows(const Windows *windows, int64_t output_rows) {
    if (!has_kernel(windows)) return output_rows;
    const int64_t images = divide_up(output_rows, windows->output[0] * windows->output[1] * windows->output[2]);
    return line_start(windows, images, 0, 0);
}

/* ---- Gathering ---- */

INLINE void move_bytes(const int size, uint8_t *to, const uint8_t *from) {
    typedef uint8_t ThirtyTwo __attribute__((vector_size(32), aligned(1))); /* memcpy would move it in halves */
    if (size == VECTOR_BYTES) store(to, load(from));
    else if (size == 32) *(ThirtyTwo *)to = *(const ThirtyTwo *)from;
    else memcpy(to, from, size);
}

/* For pieces of `size` bytes up to twice that. The second move overlaps the first. */
INLINE void copy_short_pieces(const int size, uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride,
                              int64_t pieces, int64_t bytes) {
    for (; pieces > 0; pieces--, to += to_stride, from += from_stride) {
        move_bytes(size, to, from);
        if (bytes > size) move_bytes(size, to + bytes - size, from + bytes - size);
    }
}

/* A call to memcpy for each piece would cost more than the copy. */
NOINLINE void copy_pieces(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride, int64_t pieces,
                          int64_t bytes) {
    if (bytes > 2 * VECTOR_BYTES) {
        for (; pieces > 0; pieces--, to += to_stride, from += from_stride) {
            for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) {
                move_bytes(VECTOR_BYTES, to + i, from + i);
                __asm__(""); /* or the compiler makes this loop that call */
            }
            move_bytes(VECTOR_BYTES, to + bytes - VECTOR_BYTES, from + bytes - VECTOR_BYTES);
        }
        return;
    }
    if (bytes >= VECTOR_BYTES) copy_short_pieces(VECTOR_BYTES, to, to_stride, from, from_stride, pieces, bytes);
    else if (bytes >= 32) copy_short_pieces(32, to, to_stride, from, from_stride, pieces, bytes);
    else if (bytes >= 16) copy_short_pieces(16, to, to_stride, from, from_stride, pieces, bytes);
    else if (bytes >= 8) copy_short_pieces(8, to, to_stride, from, from_stride, pieces, bytes);
    else if (bytes >= 4) copy_short_pieces(4, to, to_stride, from, from_stride, pieces, bytes);
    else if (bytes >= 2) copy_short_pieces(2, to, to_stride, from, from_stride, pieces, bytes);
    else if (bytes == 1) copy_short_pieces(1, to, to_stride, from, from_stride, pieces, bytes);
}

/* What windows are gathered from and into. All sizes are in bytes. */
typedef struct {
    const uint8_t *x, *end;
    int64_t pixel_bytes, pixel_stride;
    int64_t read_bytes; /* of each window, by its multiply, which may be more than it has */
    int64_t copy_stride;
} Gathering;

/* Gathers a run of windows: up to `most` neighbours in a line, in all of which the same taps miss the padding. Each is
 * [taps][pixel_bytes], in `copies` or, if it is one piece there, in the input. `row` receives where. `padding` is a
 * byte. Returns how many there were, and advances the position past them. */
NOINLINE int64_t gather_run(const Windows *windows, const Gathering *gathering, Position *position, int64_t most,
                            int padding, uint8_t *copies, const uint8_t **row) {
    const int64_t pixel_bytes = gathering->pixel_bytes, pixel_stride = gathering->pixel_stride;
    const int64_t copy_stride = gathering->copy_stride, next_window = windows->stride[2] * pixel_stride;
    const int64_t image = position->image;
    int64_t start[3];
    Taps taps[3];
    bool touches_padding = false;
    UNROLLED(axis, 3) {
        start[axis] = window_start(windows, axis, position->at[axis]);
        taps[axis] = taps_inside(windows, axis, start[axis]);
        touches_padding |= taps[axis].last - taps[axis].first < windows->kernel[axis];
    }
    const int64_t width = taps[2].last - taps[2].first;
    int64_t count = 1;
    if (width == windows->kernel[2]) {
        const int64_t room = windows->input[2] - start[2] - extent(windows, 2, 1);
        count = MIN(most, windows->output[2] - position->at[2]);
        if ((count - 1) * windows->stride[2] > room) count = room / windows->stride[2] + 1;
    }
    advance(windows, position, count);

    const bool lines_are_whole = windows->kernel[2] == 1 || (windows->dilation[2] == 1 && pixel_stride == pixel_bytes);
    if (lines_are_whole && !touches_padding && windows->kernel[0] * windows->kernel[1] == 1) {
        const uint8_t *from = gathering->x + (line_start(windows, image, start[0], start[1]) + start[2]) * pixel_stride;
        if (gathering->end - from >= (count - 1) * next_window + gathering->read_bytes) {
            for (int64_t i = 0; i < count; i++) row[i] = from + i * next_window;
            return count;
        }
    }

    for (int64_t i = 0; i < count; i++) row[i] = copies + i * copy_stride;
    if (touches_padding) memset(copies, padding, count * copy_stride);
    const int64_t piece_taps = lines_are_whole ? width : 1;
    for (int64_t i = taps[0].first; i < taps[0].last; i++) {
        for (int64_t j = taps[1].first; j < taps[1].last; j++) {
            const int64_t z = start[0] + i * windows->dilation[0], y = start[1] + j * windows->dilation[1];
            const int64_t first_pixel = line_start(windows, image, z, y) + start[2];
            const int64_t first_tap = (i * windows->kernel[1] + j) * windows->kernel[2];
            for (int64_t k = taps[2].first; k < taps[2].last; k += piece_taps) {
                const uint8_t *from = gathering->x + (first_pixel + k * windows->dilation[2]) * pixel_stride;
                uint8_t *to = copies + (first_tap + k) * pixel_bytes;
                copy_pieces(to, copy_stride, from, next_window, count, piece_taps * pixel_bytes);
            }
        }
    }
    return count;
}
