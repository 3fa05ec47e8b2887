/* A multiply in float, straight from the model's own weights: each panel is laid out in L1, a piece at a time. */

#define WIDE (FLOAT_VECTORS * LANES) /* the columns of a float tile */
enum { PIECE = 4096 / WIDE * MAX(LANES / 8, 1), TALLEST_FLOAT_BAND = 42 * ROWS };

INLINE float weight_at(const Weights *m, int64_t at) {
    if (m->type == FLOAT32) return ((const float *)m->data)[at];
    if (m->type == INT8) return ((const int8_t *)m->data)[at];
    const uint32_t bits = (uint32_t)((const uint16_t *)m->data)[at] << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE float four_bit_weight(const Weights *m, int64_t output, uint32_t input) {
    const uint8_t *row = (const uint8_t *)m->data + output * m->output_stride;
    return ((row[input / 8 * 4 + input % 4] >> (input & 4) & 15) - 8) * (int8_t)row[m->multipliers + input / (uint32_t)m->group];
}

/* Fills [depth][WIDE] with the weights of the outputs from `first`, for the inputs from `start`. */
APART void lay_out_weights(const Weights *weights, int64_t first, int64_t start, int64_t depth, float *panel) {
    const Weights m = *weights;
    const int64_t outputs = MIN(WIDE, m.outputs - first), corner = first * m.output_stride + start * m.input_stride;
    if (m.type == FLOAT32 && m.output_stride == 1 && outputs == WIDE) {
        for (int64_t k = 0; k < depth; k++) memcpy(panel + k * WIDE, (const float *)m.data + corner + k * m.input_stride, 4 * WIDE);
        return;
    }
    for (int64_t n = 0; n < WIDE; n += 8) {
        float staged[8][PIECE];
        const float *from = staged[0];
        int64_t stride = PIECE;
        if (m.type == FLOAT32 && m.input_stride == 1 && n + 8 <= outputs && depth % 8 == 0) {
            from = (const float *)m.data + corner + n * (stride = m.output_stride);
        } else {
            for (int64_t i = 0; i < 8; i++) {
                const int64_t own = corner + (n + i) * m.output_stride, known = n + i < outputs ? depth : 0;
                for (int64_t k = 0; k < known && !m.group; k++) staged[i][k] = weight_at(&m, own + k * m.input_stride);
                for (int64_t k = 0; k < known && m.group; k++) staged[i][k] = four_bit_weight(&m, first + n + i, start + k);
                memset(staged[i] + known, 0, 4 * (round_up(depth, 8) - known));
            }
        }
        for (int64_t k = 0; k < depth; k += 8) transpose_8x8(from + k, stride, panel + k * WIDE + n, WIDE);
    }
}

/* `offset` says where in a row each of the panel's inputs is. */
INLINE void add_products(const int rows, const float *const *from, const int32_t *offset, const float *panel, int64_t depth, float *sums) {
    Floats sum[ROWS][FLOAT_VECTORS];
    const float *x[ROWS];
    EACH(r, rows) x[r] = from[r];
    EACH(r, rows) EACH(v, FLOAT_VECTORS) sum[r][v] = load(sums + r * WIDE + v * LANES);
#pragma GCC unroll 1
    for (const int32_t *end = offset + depth; offset < end; offset++, panel += WIDE) {
        Floats w[FLOAT_VECTORS];
        EACH(v, FLOAT_VECTORS) w[v] = load(panel + v * LANES);
        EACH(r, rows) EACH(v, FLOAT_VECTORS) sum[r][v] = multiply_add(all(x[r][*offset]), w[v], sum[r][v]);
    }
    EACH(r, rows) EACH(v, FLOAT_VECTORS) store(sums + r * WIDE + v * LANES, sum[r][v]);
}

#define ADD_PRODUCTS(rows) \
    APART void add_products_##rows(const float *const *x, const int32_t *offset, const float *panel, int64_t depth, float *sums) { \
        add_products(rows, x, offset, panel, depth, sums); \
    }
ADD_PRODUCTS(2) ADD_PRODUCTS(6)

/* Fetches one of `parts` shares of the weights that the next piece will lay out. */
INLINE void expect_weights(const Weights *m, int64_t first, int64_t start, int64_t part, int64_t parts) {
    const int by_output = m->input_stride == 1;
    const int64_t size = m->type == FLOAT32 ? 4 : m->type == BFLOAT16 ? 2 : 1, lines = by_output ? WIDE : PIECE;
    const uintptr_t corner = (uintptr_t)m->data + (first * m->output_stride + start * m->input_stride) * size;
    for (int64_t line = part * lines / parts; line < (part + 1) * lines / parts; line++)
        for (int64_t i = 0; i < (by_output ? PIECE : WIDE) * size; i += 64)
            __builtin_prefetch((const void *)(corner + line * (by_output ? m->output_stride : m->input_stride) * size + i), 0, 2);
}

static void float_multiply(const FloatMultiply *j, Worker *w) {
    const Windows *g = &j->windows;
    const int64_t rows = count_of(&j->rows), taps = taps_of(g), depth = j->channels * taps, outputs = j->weights.outputs;
    const int64_t tallest = MAX(16 * ROWS, MIN(TALLEST_FLOAT_BAND, BAND_BYTES / depth));
    const Split s = split(rows, divide_up(outputs, WIDE), 1, tallest, w->team->threads, rows >= outputs);
    float *panel = begin(w, s.bands * s.strips, 4 * ((PIECE + s.height) * WIDE + (g->kernel[0] ? s.height * depth : 0) + depth));
    if (!panel) return;
    float *sums = panel + PIECE * WIDE, *gathered = sums + s.height * WIDE + depth;
    int32_t *offset = (int32_t *)(sums + s.height * WIDE);
    const float *x[TALLEST_FLOAT_BAND];
    int64_t row[TALLEST_FLOAT_BAND], prepared = -1;
    Columns columns;
    columns.first = columns.count = -1;
    TASKS(task, w) {
        const int64_t top = task / s.strips * s.height, count = MIN(s.height, rows - top), first = task % s.strips * WIDE;
        const int64_t tiles = divide_up(count, ROWS);
        /* A weight has its taps side by side, and a window its channels. */
        for (int64_t c = 0; c < j->channels && prepared < 0; c++)
            for (int64_t tap = 0; tap < taps; tap++) offset[c * taps + tap] = tap * j->channels + c;
        Position at = g->kernel[0] ? position_of(g, top) : (Position){0};
        for (int64_t r = 0; r < tiles * ROWS && prepared != top; r++) {
            row[r] = row_at(&j->rows, top + MIN(r, count - 1));
            if (r >= count) x[r] = x[r - 1];
            else if (!g->kernel[0]) x[r] = (const float *)j->x.data + row[r] * j->x.stride;
            else x[r] = (const float *)gather(g, j->x.data, 4 * j->channels, &at, 0, (uint8_t *)(gathered + r * depth)), advance(g, &at);
        }
        prepared = top;
        memset(sums, 0, 4 * tiles * ROWS * WIDE);
        for (int64_t k = 0; k < depth; k += PIECE) {
            lay_out_weights(&j->weights, first, k, MIN(PIECE, depth - k), panel);
            for (int64_t r = 0; r < count; r += ROWS) {
                expect_weights(&j->weights, first + (k + PIECE < depth ? 0 : WIDE), k + PIECE < depth ? k + PIECE : 0, r / ROWS, tiles);
                (count - r > 2 ? add_products_6 : add_products_2)(x + r, offset + k, panel, MIN(PIECE, depth - k), sums + r * WIDE);
            }
        }
        set_columns(&columns, &j->then, first, MIN(WIDE, outputs - first), 1);
        finish(w, &j->then, &columns, &(Sums){sums, WIDE, count, 0, row, NULL});
    }
}
