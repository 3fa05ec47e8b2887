/* Presents a convolution as a multiply: the window that an output position reads is gathered into one row. */

typedef struct { int64_t image, at[3]; } Position;

INLINE int64_t taps_of(const Windows *g) { return MAX(g->kernel[0] * g->kernel[1] * g->kernel[2], 1); }

INLINE Position position_of(const Windows *g, int64_t row) {
    Position p;
    for (int axis = 2; axis >= 0; axis--) p.at[axis] = row % g->output[axis], row /= g->output[axis];
    p.image = row;
    return p;
}

INLINE void advance(const Windows *g, Position *p) {
    if (++p->at[2] < g->output[2]) return;
    p->at[2] = 0;
    if (++p->at[1] < g->output[1]) return;
    p->at[1] = 0;
    if (++p->at[0] == g->output[0]) p->at[0] = 0, p->image++;
}

/* For short stretches, where a call to memcpy costs more than the copy. */
INLINE void copy_bytes(uint8_t *to, const uint8_t *from, int64_t count) {
    if (count >= 4 * LANES) {
        for (int64_t i = 0; i < count - 4 * LANES; i += 4 * LANES) {
            store(to + i, load(from + i));
            __asm__(""); /* or the compiler makes this loop that call */
        }
        store(to + count - 4 * LANES, load(from + count - 4 * LANES));
    } else if (count >= 16 && count <= 32) {
        memcpy(to, from, 16), memcpy(to + count - 16, from + count - 16, 16);
    } else if (count >= 8 && count < 16) {
        memcpy(to, from, 8), memcpy(to + count - 8, from + count - 8, 8);
    } else {
        memcpy(to, from, count);
    }
}

/* Returns the window as [taps][pixel bytes]: in `row`, or where it already lies. Padding is filled with `zero`. */
INLINE const uint8_t *gather(const Windows *g, const uint8_t *x, int64_t pixel, const Position *p, int zero, uint8_t *row) {
    const int64_t left = p->at[2] * g->stride[2] - g->before[2], width = g->kernel[2], step = g->dilation[2];
    const int whole = step == 1 && left >= 0 && left + width <= g->input[2];
    const int64_t front = p->at[0] * g->stride[0] - g->before[0], top = p->at[1] * g->stride[1] - g->before[1];
    uint8_t *to = row;
    if (whole && g->kernel[0] == 1 && front >= 0 && front < g->input[0] && top >= 0 && top + (g->kernel[1] - 1) * g->dilation[1] < g->input[1]) {
        const uint8_t *from = x + (((p->image * g->input[0] + front) * g->input[1] + top) * g->input[2] + left) * pixel;
        const int64_t count = width * pixel, down = g->dilation[1] * g->input[2] * pixel;
        if (g->kernel[1] == 1) return from;
        for (const uint8_t *end = row + g->kernel[1] * count; to < end; to += count, from += down) copy_bytes(to, from, count);
        return row;
    }
    for (int64_t i = 0, z = front; i < g->kernel[0]; i++, z += g->dilation[0]) {
        for (int64_t k = 0, y = top; k < g->kernel[1]; k++, y += g->dilation[1], to += width * pixel) {
            if (z < 0 || z >= g->input[0] || y < 0 || y >= g->input[1]) {
                memset(to, zero, width * pixel);
                continue;
            }
            const uint8_t *line = x + ((p->image * g->input[0] + z) * g->input[1] + y) * g->input[2] * pixel;
            if (whole) copy_bytes(to, line + left * pixel, width * pixel);
            for (int64_t tap = 0, at = left; !whole && tap < width; tap++, at += step) {
                if (at >= 0 && at < g->input[2]) copy_bytes(to + tap * pixel, line + at * pixel, pixel);
                else memset(to + tap * pixel, zero, pixel);
            }
        }
    }
    return row;
}
