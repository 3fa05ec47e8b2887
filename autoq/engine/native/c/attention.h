/* softmax(q k' * scale + mask) v, six queries at a time so that their scores never leave L1.
 *
 * In int8, each query, key, value and row of weights has its own scale, so a masked token still changes nothing.
 * Keys and values get seven bits, which every instruction set multiplies exactly. Four codes then take a float's place.
 */

typedef struct {
    int64_t first, count, padded; /* the keys in use */
    int64_t depth, value_width;   /* of a laid-out key, and of a value; both padded */
    float *keys, *values;         /* panels of [depth][WIDE keys], and of [padded][WIDE columns] */
    float *key_scales, *key_totals, *value_scales;
    float *queries, *scores, *staged;
} Head;

INLINE const float *head_row(const Heads *t, int64_t b, int64_t h, int64_t row) {
    return t->data + b * t->batch + h * t->head + row * t->row;
}

INLINE void tile(const int rows, const int vectors, const int int8, const float *left, int64_t stride, const float *panel,
                 int64_t depth, float *out, int64_t out_stride) {
    Floats sum[ROWS][FLOAT_VECTORS];
    Ints total[ROWS][FLOAT_VECTORS];
    EACH(r, rows) EACH(v, vectors) sum[r][v] = all(0), total[r][v] = all_ints(0);
#pragma GCC unroll 1
    for (const float *end = left + depth; left < end; left++, panel += WIDE) {
        Floats right[FLOAT_VECTORS];
        EACH(v, vectors) right[v] = load(panel + v * LANES);
        EACH(r, rows) EACH(v, vectors) {
            if (int8) total[r][v] = dot(total[r][v], all_ints(((const int32_t *)left)[r * stride]), (Ints)right[v]);
            else sum[r][v] = multiply_add(all(left[r * stride]), right[v], sum[r][v]);
        }
    }
    EACH(r, rows) EACH(v, vectors) store(out + r * out_stride + v * LANES, int8 ? (Floats)total[r][v] : sum[r][v]);
}

/* Rows of `left` times `columns` of the panels, which lie `size` apart. Columns come in whole groups.
 * In int8 the results are integers. */
#define PRODUCT(name, rows, int8) \
    APART void name(const float *left, int64_t stride, const float *panel, int64_t size, int64_t depth, int64_t columns, \
                    float *out, int64_t out_stride) { \
        for (; columns >= WIDE; columns -= WIDE, panel += size, out += WIDE) \
            tile(rows, FLOAT_VECTORS, int8, left, stride, panel, depth, out, out_stride); \
        if (WIDE > 2 * GROUP && columns >= 2 * GROUP) { \
            tile(rows, MIN(2 * PARTS, FLOAT_VECTORS), int8, left, stride, panel, depth, out, out_stride); \
            columns -= 2 * GROUP, panel += 2 * GROUP, out += 2 * GROUP; \
        } \
        if (WIDE > GROUP && columns) tile(rows, PARTS, int8, left, stride, panel, depth, out, out_stride); \
    }
PRODUCT(product_2, 2, 0) PRODUCT(product_6, 6, 0) PRODUCT(int8_product_2, 2, 1) PRODUCT(int8_product_6, 6, 1)

/* The scale at which a row's largest magnitude becomes `most`. */
INLINE float scale_for(const float *x, int64_t count, float most) {
    Floats high = {0};
    for (int64_t i = 0; i < count; i += LANES) high = maximum(magnitude(load_some(x + i, count - i)), high);
    return MAX(maximum_across(high) / most, 1e-30f);
}

/* Returns the scale, and writes seven-bit codes, padded to `padded` bytes. */
INLINE float encode_key(Floats *seen, const float *x, int64_t count, uint8_t *to, int64_t padded, float *total) {
    const float scale = scale_for(x, count, 63);
    int32_t sum = 0;
    *seen += encode_row(to, x, NULL, count, encoding(scale, 64, 127));
    for (int64_t i = 0; i < count; i++) sum += to[i], to[i] -= 64;
    if (count < padded) memset(to + count, 0, padded - count);
    *total = 128 * (sum - 64 * count);
    return scale;
}

APART void lay_out_keys(Worker *w, const Attention *a, int64_t b, int64_t h, const Head *head) {
    Floats seen = {0};
    for (int64_t s = 0; s < head->padded; s += 8) {
        const float *from = head->staged;
        int64_t stride = head->depth;
        if (!a->int8 && s + 8 <= head->count && a->width == head->depth) {
            from = head_row(&a->k, b, h, head->first + s), stride = a->k.row;
        } else {
            memset(head->staged, 0, 4 * 8 * stride);
            for (int64_t i = 0; i < 8; i++) head->key_scales[s + i] = head->key_totals[s + i] = 0;
            for (int64_t i = 0; i < MIN(8, head->count - s); i++) {
                const float *key = head_row(&a->k, b, h, head->first + s + i);
                if (!a->int8) memcpy(head->staged + i * stride, key, 4 * a->width);
                else head->key_scales[s + i] = encode_key(&seen, key, a->width, (uint8_t *)(head->staged + i * stride), 4 * stride, head->key_totals + s + i);
            }
        }
        float *to = head->keys + s / WIDE * WIDE * head->depth + s % WIDE;
        for (int64_t d = 0; d < head->depth; d += 8) transpose_8x8(from + d, stride, to + d * WIDE, WIDE);
    }
    require_finite(w, seen);
}

APART void lay_out_values(Worker *w, const Attention *a, int64_t b, int64_t h, const Head *head) {
    const int64_t width = a->value_width, padded = head->value_width;
    Floats seen = {0};
    if (a->int8) memset(head->value_scales, 0, 4 * head->padded);
    for (int64_t s = 0; s < head->count; s++) {
        const float *value = head_row(&a->v, b, h, head->first + s);
        const float inverse = a->int8 ? 1 / (head->value_scales[s] = scale_for(value, width, 63)) : 0;
        for (int64_t d = 0; d < padded; d += LANES) {
            float *to = head->values + d / WIDE * WIDE * head->padded + (a->int8 ? s / 4 : s) * WIDE + d % WIDE;
            Floats x = d < width ? load_some(value + d, width - d) : all(0);
            if (a->int8) {
                seen += watch(all(0), x);
                x = (Floats)(((Bits)nearest(x * inverse) & 255) << s % 4 * 8 | (s % 4 ? (Bits)load(to) : (Bits){0}));
            }
            store(to, x);
        }
    }
    require_finite(w, seen);
}

INLINE void apply_mask(const Mask *m, int64_t at, float *scores, int64_t count) {
    if (m->masking == ADDS) {
        for (int64_t s = 0; s < count; s += LANES) store(scores + s, load(scores + s) + load_some((const float *)m->data + at + s, count - s));
        return;
    }
    const Ints fills = all_ints(-(m->masking == FILLS));
    for (int64_t s = 0; s < count; s += LANES) {
        const Ints off = load_some_codes((const uint8_t *)m->data + at + s, count - s) == 0;
        store(scores + s, choose(off ^ fills, all(m->fill), load(scores + s)));
    }
}

/* Turns scores into weights, and returns their sum. */
INLINE float exponentiate(float *scores, int64_t count) {
    Floats highs = all(-0x1.fffffep127f), sums = all(0);
    for (int64_t s = 0; s < count; s += GROUP) {
        Floats high = load(scores + s);
        EACH(part, PARTS - 1) high = maximum(high, load(scores + s + (part + 1) * LANES));
        highs = maximum(high, highs);
    }
    highs = all(maximum_across(highs));
    for (int64_t s = 0; s < count; s += LANES) {
        /* Tiny weights become 0, since denormal products are very slow. */
        const Floats x = (load(scores + s) - highs) * LOG2_E, weights = (Floats)((Ints)power_of_two(x) & ~(x < -60.f));
        store(scores + s, weights), sums += weights;
    }
    return sum_across(sums);
}

APART void attend_rows(Worker *w, const Attention *a, int64_t b, int64_t h, int64_t top, int rows, const Head *head) {
    const int64_t seen = a->causal ? MAX(0, MIN(head->count, top + rows - head->first)) : head->count;
    const int64_t count = round_up(seen, GROUP), stride = head->padded + GROUP, width = a->width;
    const float scale = a->scale;
    float own[ROWS];
    int64_t row[ROWS];
    Floats watched = {0};
    for (int r = 0; r < (rows > 2 ? ROWS : 2); r++) {
        const float *q = head_row(&a->q, b, h, top + MIN(r, rows - 1));
        float *to = head->queries + r * head->depth;
        for (int64_t d = 0; d < width; d += GROUP) __builtin_prefetch(q + ROWS * a->q.row + d);
        if (a->int8) watched += encode_row((uint8_t *)to, q, NULL, width, encoding(own[r] = scale_for(q, width, 127), 128, 255));
        for (int64_t d = 0; d < width && !a->int8; d += LANES) store_some(to + d, load_some(q + d, width - d) * scale, width - d);
    }
    __typeof__(product_2) *product = a->int8 ? rows > 2 ? int8_product_6 : int8_product_2 : rows > 2 ? product_6 : product_2;
    product(head->queries, head->depth, head->keys, head->depth * WIDE, a->int8 ? divide_up(width, 4) : width, count, head->scores, stride);
    for (int r = 0; r < rows; r++) {
        float *scores = head->scores + r * stride;
        for (int64_t s = 0; s < count && a->int8; s += LANES)
            store(scores + s, (to_floats((Ints)load(scores + s)) - load(head->key_totals + s)) * load(head->key_scales + s) * (own[r] * scale));
        for (const Mask *m = a->masks; m < a->masks + 2 && m->data; m++)
            apply_mask(m, b * m->batch + h * m->head + (top + r) * m->row + head->first, scores, seen);
        const int32_t last = a->causal ? MAX(0, MIN(seen, top + r + 1 - head->first)) : seen;
        for (int32_t s = last / LANES * LANES; s < count; s += LANES)
            store(scores + s, choose(lane_numbers() + s < last, load(scores + s), all(-INFINITY)));
    }
    for (int r = 0; r < rows; r++) {
        float *weights = head->scores + r * stride;
        const float sum = exponentiate(weights, count);
        own[r] = sum == 0 ? a->blind : 1 / sum;
        if (!a->int8) continue;
        for (int64_t s = 0; s < count; s += LANES) store(weights + s, load(weights + s) * load(head->value_scales + s));
        const float step = scale_for(weights, count, 255);
        watched += encode_row((uint8_t *)weights, weights, NULL, count, encoding(step, 0, 255));
        own[r] *= step;
    }
    product(head->scores, stride, head->values, head->padded * WIDE, a->int8 ? divide_up(seen, 4) : seen, head->value_width, head->staged, head->value_width);
    for (int r = 0; r < rows; r++) {
        float *y = head->staged + r * head->value_width;
        for (int64_t d = 0; d < head->value_width; d += LANES) store(y + d, (a->int8 ? to_floats((Ints)load(y + d)) : load(y + d)) * own[r]);
        row[r] = b * a->queries + top + r;
    }
    put(w, &a->out, row, rows, h * a->value_width, head->staged, head->value_width, a->value_width);
    if (a->int8) require_finite(w, watched);
}

/* One query, as in decoding: laying the keys out would take longer than using them where they lie. */
static void attend_singly(const Attention *a, Worker *w) {
    enum { TOGETHER = 4, FAR = 16 }; /* keys, and vectors of the output; how many keys ahead are fetched */
    const int64_t width = a->width, columns = round_up(a->value_width, TOGETHER * LANES);
    float *y = begin(w, a->batch * a->heads, 4 * (columns + round_up(a->keys, GROUP)));
    const float *fetched = NULL; /* neighbouring heads may share their keys */
    TASKS(task, w) {
        const int64_t b = task / a->heads, h = task % a->heads, first = a->key_spans ? a->key_spans[2 * b] : 0;
        const int64_t stop = a->key_spans ? a->key_spans[2 * b + 1] : a->keys, count = MAX(0, (a->causal ? MIN(stop, 1) : stop) - first);
        const float *q = head_row(&a->q, b, h, 0), *k = head_row(&a->k, b, h / a->shared, first), *v = head_row(&a->v, b, h / a->shared, first);
        float *scores = y + columns;
        if (a->query_spans && a->query_spans[2 * b] >= a->query_spans[2 * b + 1]) continue;
        const int cold = k != fetched;
        fetched = k;
        for (int64_t s = 0; s < count; s += TOGETHER) {
            Floats sum[TOGETHER] = {0};
            int64_t own[TOGETHER];
            EACH(i, TOGETHER) own[i] = MIN(s + i, count - 1);
            for (int64_t d = 0; cold && d < width; d += 16) {
                EACH(i, TOGETHER) {
                    __builtin_prefetch(k + (own[i] + FAR) * a->k.row + d, 0, 2);
                    __builtin_prefetch(v + own[i] * a->v.row + d, 0, 2);
                }
            }
            for (int64_t d = 0; d < width; d += LANES) {
                const Floats part = load_some(q + d, width - d);
                EACH(i, TOGETHER) sum[i] = multiply_add(part, load_some(k + own[i] * a->k.row + d, width - d), sum[i]);
            }
            EACH(i, TOGETHER) scores[s + i] = sum_across(sum[i]) * (float)a->scale;
        }
        for (const Mask *m = a->masks; m < a->masks + 2 && m->data; m++) apply_mask(m, b * m->batch + h * m->head + first, scores, count);
        for (int64_t s = count; s < round_up(count, GROUP); s++) scores[s] = -INFINITY;
        const float total = exponentiate(scores, round_up(count, GROUP)), inverse = total == 0 ? a->blind : 1 / total;
        for (int64_t d = 0; d < columns; d += TOGETHER * LANES) {
            Floats sum[TOGETHER] = {0};
            const int whole = d + TOGETHER * LANES <= a->value_width;
            for (int64_t s = 0; s < count && whole; s++)
                EACH(i, TOGETHER) sum[i] = multiply_add(all(scores[s]), load(v + s * a->v.row + d + i * LANES), sum[i]);
            for (int64_t s = 0; s < count && !whole; s++) {
                EACH(i, TOGETHER) {
                    const int64_t at = MIN(d + i * LANES, a->value_width);
                    sum[i] = multiply_add(all(scores[s]), load_some(v + s * a->v.row + at, a->value_width - at), sum[i]);
                }
            }
            EACH(i, TOGETHER) store(y + d + i * LANES, sum[i] * inverse);
        }
        put(w, &a->out, &b, 1, h * a->value_width, y, columns, a->value_width);
    }
}

static void attention(const Attention *a, Worker *w) {
    if (a->queries == 1) return attend_singly(a, w);
    /* Few heads are shared among threads, each of which then lays the keys out. */
    const int64_t heads = a->batch * a->heads, parts = MIN(divide_up(a->queries, 4 * ROWS), divide_up(3 * w->team->threads, heads));
    const int64_t keys = round_up(a->keys, WIDE), columns = round_up(a->value_width, WIDE);
    Head head = {.depth = round_up(a->int8 ? divide_up(a->width, 4) : a->width, 8), .value_width = round_up(a->value_width, GROUP)};
    const int64_t floats = keys * (head.depth + columns + 3) + ROWS * (keys + GROUP) + 8 * (2 * head.depth + columns);
    if (!(head.keys = begin(w, heads * parts, 4 * floats))) return;
    head.values = head.keys + keys * head.depth, head.key_scales = head.values + keys * columns;
    head.key_totals = head.key_scales + keys, head.value_scales = head.key_totals + keys, head.scores = head.value_scales + keys;
    head.queries = head.scores + ROWS * (keys + GROUP), head.staged = head.queries + 8 * head.depth;
    int64_t laid_out = -1;
    TASKS(task, w) {
        const int64_t b = task / parts / a->heads, h = task / parts % a->heads;
        const int64_t start = a->query_spans ? a->query_spans[2 * b] : 0, stop = a->query_spans ? a->query_spans[2 * b + 1] : a->queries;
        for (int64_t top = start + task % parts * ROWS; top < stop; top += parts * ROWS) {
            if (laid_out != task / parts / a->shared) {
                laid_out = task / parts / a->shared, head.first = a->key_spans ? a->key_spans[2 * b] : 0;
                head.count = (a->key_spans ? a->key_spans[2 * b + 1] : a->keys) - head.first, head.padded = round_up(head.count, GROUP);
                lay_out_keys(w, a, b, h / a->shared, &head), lay_out_values(w, a, b, h / a->shared, &head);
            }
            attend_rows(w, a, b, h, top, MIN(ROWS, stop - top), &head);
        }
    }
}
