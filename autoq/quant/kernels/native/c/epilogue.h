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

enum { NO_OTHER, FLOAT_OTHER, CODED_OTHER };

INLINE Floats scaled(Floats sums, int integers, const float *own, const Columns *c, int64_t i) {
    const Floats y = integers ? to_floats((Ints)sums) : sums;
    return multiply_add(y, own ? load(c->gain + i) * *own : load(c->gain + i), load(c->shift + i));
}

/* The usual epilogues in one pass, since they take as long as a shallow multiply. */
INLINE void finish_quickly(const int other, const int encodes, Worker *w, const Epilogue *e, const Columns *c, const Sums *s) {
    const Floats least = all(e->activation ? 0 : -INFINITY), other_scale = all(other == CODED_OTHER ? *e->other.scale : 0);
    const Ints other_zero = all_ints(other == CODED_OTHER ? *e->other.zero : 0);
    const Encoding to = encoding(encodes ? *e->out.scale : 1, encodes ? *e->out.zero : 0, e->out.qmax);
    const int64_t count = c->count;
    Floats seen[PARTS] = {0};
    for (int64_t r = 0; r < s->count; r++) {
        const float *sums = s->data + r * s->stride;
        const int64_t read = s->row[r] * e->other.stride + c->first, written = s->row[r] * e->out.stride + c->first;
        const char *added = other ? (const char *)e->other.data + read * (other == FLOAT_OTHER ? 4 : 1) : NULL;
        char *out = (char *)e->out.data + written * (encodes ? 1 : 4);
        for (int64_t group = 0; group < count; group += GROUP) {
            Ints codes[PARTS];
            EACH(part, PARTS) {
                const int64_t i = group + part * LANES;
                Floats y = scaled(load(sums + i), 1, NULL, c, i);
                if (other == FLOAT_OTHER) y += load(added + 4 * i);
                if (other == CODED_OTHER) y = multiply_add(to_floats(load_codes((const uint8_t *)added + i) - other_zero), other_scale, y);
                y = maximum(least, y);
                if (encodes && other == FLOAT_OTHER) seen[part] = watch(seen[part], y);
                if (encodes) codes[part] = encode(y, &to);
                else store(out + 4 * i, y);
            }
            if (encodes) store_codes((uint8_t *)out + group, codes);
        }
    }
    if (encodes && other == FLOAT_OTHER && !saw_only_finite(seen[0] + seen[PARTS - 1])) fail(w, NOT_FINITE);
}

INLINE void finish_row(Worker *w, const Epilogue *e, const Columns *c, const Sums *s, int64_t r) {
    const Matrix *other = &e->other;
    const int64_t count = c->count, at = s->row[r] * other->stride + c->first;
    float *y = s->data + r * s->stride;
    for (int64_t i = 0; i < count; i += LANES) store(y + i, scaled(load(y + i), s->integers, s->scale ? s->scale + r : NULL, c, i));
    for (int64_t i = 0; i < count && other->scale; i += LANES) {
        const Ints codes = load_some_codes((const uint8_t *)other->data + at + i, count - i);
        store(y + i, multiply_add(to_floats(codes - *other->zero), all(*other->scale), load(y + i)));
    }
    for (int64_t i = 0; i < count && other->data && !other->scale; i += LANES) {
        const Floats values = load_some((const float *)other->data + at + i, count - i);
        store(y + i, e->gates ? load(y + i) * values : load(y + i) + values);
    }
    if (e->activation) activate(y, count, e->activation);
    put(w, &e->out, s->row[r], c->first, y, count);
}

/* The sums have room for whole vectors, and are overwritten. */
APART void finish(Worker *w, const Epilogue *e, const Columns *c, const Sums *s) {
    if (s->integers && !s->scale && c->count % GROUP == 0 && e->activation <= RELU && !e->gates && !e->out.factor) {
#define QUICKLY(other) (e->out.scale ? finish_quickly(other, 1, w, e, c, s) : finish_quickly(other, 0, w, e, c, s))
        e->other.scale ? QUICKLY(CODED_OTHER) : e->other.data ? QUICKLY(FLOAT_OTHER) : QUICKLY(NO_OTHER);
#undef QUICKLY
    } else {
        for (int64_t r = 0; r < s->count; r++) finish_row(w, e, c, s, r);
    }
}

/* Asks for the lines that `finish` will touch in these columns, a multiply ahead of time. */
INLINE void expect(const Matrix *m, const int64_t *row, int rows, int64_t first, int64_t count) {
    const int64_t size = m->scale ? 1 : 4;
    if (!m->data || (size == 1 && first % 64 >= count)) return;
    for (int r = 0; r < rows; r++)
        for (int64_t i = 0; i < count * size; i += 64) __builtin_prefetch((const char *)m->data + (row[r] * m->stride + first) * size + i);
}
