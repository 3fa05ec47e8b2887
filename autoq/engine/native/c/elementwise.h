/* Jobs that do little with each value: elementwise arithmetic, sums and lookups. */

enum { STRETCH = 512 }; /* the values that pass through an activation together */

/* Along the last axis, a value is repeated or its neighbours follow it. */
INLINE Floats operand(const float *x, int64_t step, int64_t at, int64_t count) { return step ? load_some(x + at, count) : all(*x); }

/* Writes `count` results, for the columns from `first`. */
INLINE void map_stretch(const Map *j, const int64_t *at, int64_t first, int64_t count, float *y) {
    const float *a = (const float *)j->a.data + at[0];
    const int64_t a_step = j->a.stride[4], b_step = j->b.stride[4], half = j->size[4] / 2;
#define A(shift) operand(a, a_step, first + i + (shift), count - i)
#define B operand((const float *)j->b.data + at[1], b_step, first + i, count - i)
#define C operand((const float *)j->c.data + at[2], j->c.stride[4], first + i, count - i)
#define FLAGS (const uint8_t *)j->b.data + at[1]
#define APPLY(name, formula) \
    case name: \
        for (int64_t i = 0; i < count; i += LANES) store_some(y + i, formula, count - i); \
        break;
    switch (j->operation) {
        APPLY(COPY, A(0))
        APPLY(ADD, A(0) + B)
        APPLY(SUBTRACT, A(0) - B)
        APPLY(TIMES, A(0) * B)
        APPLY(DIVIDE, A(0) / B)
        APPLY(FILL, choose((b_step ? load_some_codes(FLAGS + first + i, count - i) : all_ints(*(FLAGS))) == 0, A(0), C))
        APPLY(MASK, choose(B == 0, all(0), A(0) * B))
        APPLY(ROTATE, A(0) * B + (first < half ? -A(half) : A(-half)) * C)
    }
#undef A
#undef B
#undef C
#undef FLAGS
#undef APPLY
}

/* A copy that changes which axis is last. */
INLINE void transpose(const Map *j, const float *from, float *to) {
    const int64_t rows = j->size[3], width = j->size[4], from_row = j->a.stride[3], step = j->a.stride[4];
    const int64_t to_row = j->out.stride[3], to_step = j->out.stride[4];
    for (int64_t top = 0; top < rows; top += 64)
        for (int64_t i = 0; i < width; i++)
            for (int64_t r = top; r < MIN(top + 64, rows); r++) to[r * to_row + i * to_step] = from[r * from_row + i * step];
}

static void map(const Map *j, Worker *w) {
    const int in_place = j->operation == COPY && j->a.data == j->out.data; /* as a key-value cache that grows is */
    const int64_t rows = in_place ? 0 : count_of(&j->rows), width = j->size[4], height = rows_in_a_task(w, rows, j->size[3] * width);
    const int64_t end = j->operation == ROTATE ? width / 2 : width;
    const Strided *operands[] = {&j->a, &j->b, &j->c, &j->out};
    _Alignas(64) float y[STRETCH] = {0};
    begin(w, divide_up(rows, height), 0);
    TASKS(task, w) {
        for (int64_t place = task * height; place < MIN((task + 1) * height, rows); place++) {
            const int64_t row = row_at(&j->rows, place), outer = row / j->size[2];
            const int64_t index[] = {outer / j->size[1], outer % j->size[1], row % j->size[2]};
            int64_t at[4] = {0};
            EACH(o, 4) EACH(axis, 3) at[o] += index[axis] * operands[o]->stride[axis];
            if (j->a.stride[4] > 1 || j->out.stride[4] > 1) {
                transpose(j, (const float *)j->a.data + at[0], (float *)j->out.data + at[3]);
                continue;
            }
            for (int64_t line = 0; line < j->size[3]; line++) {
                for (int64_t first = 0, count; first < width; first += count) {
                    float *out = (float *)j->out.data + at[3] + first;
                    count = MIN(STRETCH, (first < end ? end : width) - first);
                    map_stretch(j, at, first, count, j->activation ? y : out);
                    if (j->activation) activate(y, 1, 0, count, j->activation), memcpy(out, y, 4 * count);
                }
                EACH(o, 4) at[o] += operands[o]->stride[3];
            }
        }
    }
}

static void sum(const Sum *j, Worker *w) {
    enum { WIDTH = 64, PORTION = 64 }; /* short runs keep a long sum's rounding small */
    const int64_t blocks = divide_up(j->width, WIDTH);
    begin(w, j->outer * blocks, 0);
    TASKS(task, w) {
        const int64_t first = task % blocks * WIDTH, count = MIN(WIDTH, j->width - first);
        const float *x = j->x + task / blocks * j->outer_stride + first;
        Floats total[WIDTH / LANES] = {0};
        for (int64_t start = 0; start < j->count; start += PORTION) {
            for (int64_t i = 0; i < count; i += LANES) {
                Floats run = {0};
                for (int64_t m = start; m < MIN(start + PORTION, j->count); m++) run += load_some(x + m * j->stride + i, count - i);
                total[i / LANES] += run;
            }
        }
        for (int64_t i = 0; i < count; i += LANES)
            store_some(j->out + task / blocks * j->width + first + i, total[i / LANES] / (float)(j->averages ? j->count : 1), count - i);
    }
}

static void lookup(const Lookup *j, Worker *w) {
    const int64_t rows = count_of(&j->rows), width = j->width, height = rows_in_a_task(w, rows, width);
    begin(w, divide_up(rows, height), 0);
    TASKS(task, w) {
        for (int64_t place = task * height; place < MIN((task + 1) * height, rows); place++) {
            const int64_t row = row_at(&j->rows, place), at = row / j->inner * j->outer_stride + row % j->inner * j->inner_stride;
            const int64_t index = j->type == INT32 ? ((const int32_t *)j->indices)[at] : ((const int64_t *)j->indices)[at];
            float *out = j->out + row * width;
            if (index < 0 || index >= j->table.outputs) {
                fail(w, BAD_INDEX);
            } else if (!j->scale) {
                memcpy(out, (const float *)j->table.data + index * width, 4 * width);
            } else if (j->table.group) {
                for (int64_t i = 0; i < width; i++) out[i] = four_bit_weight(&j->table, index, i) * j->scale[index];
            } else {
                for (int64_t i = 0; i < width; i += LANES) {
                    const Floats codes = to_floats(load_some_codes((const uint8_t *)j->table.data + index * width + i, width - i));
                    store_some(out + i, codes * j->scale[index] + j->offset[index], width - i);
                }
            }
        }
    }
}
