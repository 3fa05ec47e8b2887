/* Normalizes and quantizes a row at a time. */

/* The sum of a row's distances from `centre`, or of their squares. */
INLINE float moment(const int squares, const float *x, int64_t width, float centre) {
    Floats sum[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES) {
        EACH(v, 4) {
            const Floats d = load(x + i + v * LANES) - centre;
            sum[v] = squares ? multiply_add(d, d, sum[v]) : sum[v] + d;
        }
    }
    for (; i < width; i += LANES) {
        const Floats d = choose(lane_numbers() < (int32_t)(width - i), load_some(x + i, width - i) - centre, all(0));
        sum[0] = squares ? multiply_add(d, d, sum[0]) : sum[0] + d;
    }
    return sum_across((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

INLINE void quantize(Worker *w, const Quantization *q, int64_t row, const float *x, int64_t width) {
    const Matrix *to = &q->to;
    float range[2];
    if (q->range != GIVEN) measure(x, to->factor, width, q->range == NOTED ? (float *)to->data + 2 * row : range);
    if (q->range == MEASURED) fit(range[0], range[1], to->qmax, q->symmetric, to->scale + row, to->zero + row);
    if (q->range != NOTED) put(w, to, &row, 1, 0, x, 0, width);
}

static void normalize(const Normalize *j, Worker *w) {
    const int64_t rows = count_of(&j->rows), width = j->width, padded = round_up(width, LANES), height = rows_in_a_task(w, rows, width);
    float *y = begin(w, divide_up(rows, height), j->kind ? 12 * padded : 0);
    const float *gain = j->norm.weight, *shift = j->norm.bias;
    if (j->kind == BATCH_NORM && y) {
        for (int64_t i = 0; i < width; i++) y[padded + i] = 1, y[2 * padded + i] = 0;
        fold(&j->norm, 0, width, y + padded, y + 2 * padded);
        gain = y + padded, shift = y + 2 * padded;
    }
    TASKS(task, w) {
        for (int64_t place = task * height; place < MIN((task + 1) * height, rows); place++) {
            const int64_t row = row_at(&j->rows, place);
            const float *x = (const float *)j->x.data + row * j->x.stride;
            if (j->kind) {
                const float mean = j->kind == LAYER_NORM ? moment(0, x, width, 0) / width : 0;
                const float inverse = j->kind == BATCH_NORM ? 1 : 1 / sqrtf(moment(1, x, width, mean) / width + (float)j->norm.eps);
                float *out = j->out && !j->activation ? j->out + row * width : y;
                for (int64_t i = 0; i < width; i += LANES) {
                    const Floats unit = (load_some(x + i, width - i) - mean) * inverse;
                    const Floats own = gain ? load_some(gain + i, width - i) : all(1);
                    store_some(out + i, multiply_add(unit, own, shift ? load_some(shift + i, width - i) : all(0)), out == y ? LANES : width - i);
                }
                if (j->activation) activate(y, 1, 0, width, j->activation);
                if (j->activation && j->out) memcpy(j->out + row * width, y, 4 * width);
                x = out;
            }
            for (const Quantization *q = j->codes; q < j->codes + 3 && q->to.data; q++) quantize(w, q, row, x, width);
        }
    }
}

static void fit_groups(const Fit *j, Worker *w) {
    const int64_t size = j->to.group ? j->to.group : j->rows;
    begin(w, j->rows / size, 0);
    TASKS(group, w) {
        float range[2];
        measure(j->ranges + 2 * group * size, NULL, 2 * size, range);
        fit(range[0], range[1], j->to.qmax, j->symmetric, j->to.scale + group, j->to.zero + group);
    }
}
