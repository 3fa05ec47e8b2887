/* Turns a tile's sums into outputs while they are in L1: scale, bias, batch norm, residual, activation and codes. */

enum { ROWS = 6, STRIP = 256 }; /* a tile's rows, and the most columns that are finished together */

/* All that the epilogue does to the columns from `first`, as one gain and one shift. */
typedef struct {
    _Alignas(64) float gain[STRIP], shift[STRIP];
    int64_t first, count;
} Columns;

/* It reads the model's own tensors on every call, so it is never out of date. */
INLINE void fold(const BatchNorm *n, int64_t first, int64_t count, float *restrict gain, float *restrict shift) {
    for (int64_t i = 0; i < count; i++) {
        const float own = (n->weight ? n->weight[first + i] : 1) / sqrtf(n->variance[first + i] + (float)n->eps);
        gain[i] *= own, shift[i] = (shift[i] - n->mean[first + i]) * own + (n->bias ? n->bias[first + i] : 0);
    }
}

APART void set_columns(Columns *c, const Epilogue *e, int64_t first, int64_t count, float input_scale) {
    if (c->first == first && c->count == count) return;
    c->first = first, c->count = count;
    for (int64_t i = 0; i < count; i += LANES) {
        store(c->gain + i, (e->scale ? load_some(e->scale + first + i, count - i) : all(1)) * input_scale);
        store(c->shift + i, e->bias ? load_some(e->bias + first + i, count - i) : all(0));
    }
    if (e->norm.mean) fold(&e->norm, first, count, c->gain, c->shift);
}

/* The sums of `count` rows. They are integers or floats, and each row's may have a scale of its own. */
typedef struct { float *data; int64_t stride, count, integers; const int64_t *row; const float *scale; } Sums;

enum { NO_OTHER, ADDED, CODES_ADDED, GATE };

/* All but an activation other than ReLU, for the `count` columns from `i` of one row. `other` is that row's. */
INLINE Floats combined(const int kind, const Epilogue *e, const Columns *c, Floats sums, Floats gain, const char *other, int64_t i, int64_t count) {
    const Floats y = multiply_add(sums, gain, load(c->shift + i));
    if (kind == CODES_ADDED)
        return multiply_add(to_floats(load_some_codes((const uint8_t *)other + i, count) - *e->other.zero), all(*e->other.scale), y);
    if (kind == NO_OTHER) return y;
    return kind == GATE ? y * load_some((const float *)other + i, count) : y + load_some((const float *)other + i, count);
}

INLINE const char *other_row(const int kind, const Epilogue *e, int64_t row, int64_t first) {
    return kind ? (const char *)e->other.data + (row * e->other.stride + first) * (kind == CODES_ADDED ? 1 : 4) : NULL;
}

/* Whole groups of integer sums, in one pass: to codes, to the output's floats or, with `stay`, back to where they are. */
INLINE void finish_quickly(const int kind, const int scaled, const int encodes, int stay, Worker *w, const Epilogue *from, const Columns *c, const Sums *s) {
    float other_scale = kind == CODES_ADDED ? *from->other.scale : 0; /* copies, which no store can be thought to change */
    int32_t other_zero = kind == CODES_ADDED ? *from->other.zero : 0;
    const Epilogue e = {.other = {from->other.data, &other_scale, &other_zero, .stride = from->other.stride}, .out = from->out};
    const int relu = from->activation == RELU;
    const Floats least = all(relu ? 0 : -INFINITY);
    const Encoding to = encoding(encodes ? *e.out.scale : 1, encodes ? *e.out.zero : 0, e.out.qmax);
    const int64_t count = c->count, first = c->first;
    Floats seen[PARTS] = {0};
    for (int64_t r = 0; r < s->count; r++) {
        float *sums = s->data + r * s->stride;
        const float own = scaled ? s->scale[r] : 1;
        const char *other = other_row(kind, &e, s->row[r], first);
        char *out = stay ? (char *)sums : (char *)e.out.data + (s->row[r] * e.out.stride + first) * (encodes ? 1 : 4);
        int64_t group = 0;
#ifdef ZMM
        for (; encodes && group + 4 * LANES <= count; group += 4 * LANES) {
            Floats y[4];
            EACH(v, 4) {
                const int64_t i = group + v * LANES;
                y[v] = combined(kind, &e, c, to_floats((Ints)load(sums + i)), scaled ? load(c->gain + i) * own : load(c->gain + i), other, i, LANES);
                if (kind == ADDED || kind == GATE) seen[0] = watch(seen[0], maximum(least, y[v]));
            }
            encode_line((uint8_t *)out + group, y, &to, relu ? to.zero[0] : 0);
        }
#endif
        for (; group < count; group += GROUP) {
            Ints codes[PARTS];
            EACH(part, PARTS) {
                const int64_t i = group + part * LANES;
                const Floats gain = scaled ? load(c->gain + i) * own : load(c->gain + i);
                const Floats y = maximum(least, combined(kind, &e, c, to_floats((Ints)load(sums + i)), gain, other, i, LANES));
                if (encodes && (kind == ADDED || kind == GATE)) seen[part] = watch(seen[part], y);
                if (encodes) codes[part] = encode(y, &to);
                else store(out + 4 * i, y);
            }
            if (encodes) store_codes((uint8_t *)out + group, codes);
        }
    }
    if (encodes && (kind == ADDED || kind == GATE)) require_finite(w, sum_of_parts(seen));
}

/* Any sums, back to where they are. */
INLINE void finish_in_place(const int kind, const Epilogue *e, const Columns *c, const Sums *s) {
    const Floats least = all(e->activation == RELU ? 0 : -INFINITY);
    const int64_t count = c->count, integers = s->integers;
    for (int64_t r = 0; r < s->count; r++) {
        float *y = s->data + r * s->stride;
        const float own = s->scale ? s->scale[r] : 1;
        const char *other = other_row(kind, e, s->row[r], c->first);
        for (int64_t i = 0; i < count; i += LANES) {
            const Floats sums = integers ? to_floats((Ints)load(y + i)) : load(y + i);
            store(y + i, maximum(least, combined(kind, e, c, sums, load(c->gain + i) * own, other, i, count - i)));
        }
    }
}

/* Returns whether the output is written. */
INLINE int start_finishing(const int kind, Worker *w, const Epilogue *e, const Columns *c, const Sums *s) {
    const int whole = s->integers && c->count % GROUP == 0, stay = e->activation > RELU || e->out.factor;
    if (!whole) finish_in_place(kind, e, c, s);
    else if (e->out.scale && !stay) s->scale ? finish_quickly(kind, 1, 1, 0, w, e, c, s) : finish_quickly(kind, 0, 1, 0, w, e, c, s);
    else s->scale ? finish_quickly(kind, 1, 0, stay, w, e, c, s) : finish_quickly(kind, 0, 0, stay, w, e, c, s);
    return whole && !stay;
}

/* The sums have room for whole vectors, and are overwritten. */
APART void finish(Worker *w, const Epilogue *e, const Columns *c, const Sums *s) {
#define START(kind) start_finishing(kind, w, e, c, s)
    if (e->other.scale ? START(CODES_ADDED) : e->gates ? START(GATE) : e->other.data ? START(ADDED) : START(NO_OTHER)) return;
#undef START
    if (e->activation > RELU) activate(s->data, s->count, s->stride, c->count, e->activation);
    put(w, &e->out, s->row, s->count, c->first, s->data, s->stride, c->count);
}

/* Asks for the lines that `finish` will touch in these columns, a multiply ahead of time. */
INLINE void expect(const Matrix *m, const int64_t *row, int rows, int64_t first, int64_t count) {
    const int64_t size = m->scale ? 1 : 4;
    if (!m->data || (size == 1 && first % 64 >= count)) return;
    for (int r = 0; r < rows; r++)
        for (int64_t i = 0; i < count * size; i += 64) __builtin_prefetch((const char *)m->data + (row[r] * m->stride + first) * size + i);
}
