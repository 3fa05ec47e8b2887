/* Depthwise convolutions and pools. A task decodes the lines of one block of channels once, padded, and slides over
 * them. Floats hold the integer sums exactly. */

enum { SLIDE_VECTORS = 4, CHANNELS = SLIDE_VECTORS * LANES, LINES_BYTES = 48000, POSITIONS = 2 };

/* One line of an image as [width][CHANNELS], beginning at the padding's left edge. Codes lose their zero point. */
INLINE void decode_line(Worker *w, const Window *j, int64_t image, int64_t y, int64_t first, int64_t width, float *to) {
    const Windows *g = &j->windows;
    const int64_t count = MIN(CHANNELS, j->channels - first), start = (image * g->input[1] + y) * g->input[2];
    const Floats padding = all(j->reduction == MAXIMUM ? -INFINITY : 0);
    const Ints zero = all_ints(j->x.scale ? j->x.zero[j->x.group ? image : 0] : 0);
    const int64_t left = y < 0 || y >= g->input[1] ? width : MIN(g->before[2], width), right = MIN(left + g->input[2], width);
    Floats seen = {0};
    for (int64_t i = 0; i < left * SLIDE_VECTORS; i++) store(to + i * LANES, padding);
    for (int64_t i = right * SLIDE_VECTORS; i < width * SLIDE_VECTORS; i++) store(to + i * LANES, padding);
    for (int64_t at = left; at < right; at++) {
        const int64_t from = (start + at - left) * j->channels + first;
        if (j->x.scale && count == CHANNELS) {
            EACH(v, SLIDE_VECTORS) store(to + at * CHANNELS + v * LANES, to_floats(load_codes((const uint8_t *)j->x.data + from + v * LANES) - zero));
            continue;
        }
        for (int64_t i = 0; i < CHANNELS; i += LANES) {
            Floats values = {0};
            if (i < count && j->x.scale) values = to_floats(load_some_codes((const uint8_t *)j->x.data + from + i, count - i) - zero);
            else if (i < count) values = load_some((const float *)j->x.data + from + i, count - i), seen += watch(all(0), values);
            store(to + at * CHANNELS + i, values);
        }
    }
    if (j->reduction == MAXIMUM) require_finite(w, seen); /* `maximum` would lose a NaN */
}

/* One line of outputs, as [outputs rounded up to POSITIONS][CHANNELS]. */
INLINE void slide(const int pools, const Windows *g, const float *lines, int64_t width, const float *weights, float *out) {
    const int64_t step = g->stride[2] * CHANNELS;
    for (int64_t at = 0; at < g->output[2]; at += POSITIONS, lines += POSITIONS * step, out += POSITIONS * CHANNELS) {
        Floats sum[POSITIONS][SLIDE_VECTORS];
        const float *weight = weights;
        EACH(p, POSITIONS) EACH(v, SLIDE_VECTORS) sum[p][v] = all(pools ? -INFINITY : 0);
        for (int64_t y = 0; y < g->kernel[1]; y++) {
            const float *x = lines + y * g->dilation[1] * width * CHANNELS;
            for (int64_t tap = 0; tap < g->kernel[2]; tap++, x += g->dilation[2] * CHANNELS, weight += CHANNELS) {
                EACH(v, SLIDE_VECTORS) EACH(p, POSITIONS) {
                    const Floats values = load(x + p * step + v * LANES);
                    sum[p][v] = pools ? maximum(sum[p][v], values) : multiply_add(values, load(weight + v * LANES), sum[p][v]);
                }
            }
        }
        EACH(p, POSITIONS) EACH(v, SLIDE_VECTORS) store(out + p * CHANNELS + v * LANES, sum[p][v]);
    }
}

static void window(const Window *j, Worker *w) {
    const Windows *g = &j->windows;
    const int64_t taps = taps_of(g), blocks = divide_up(j->channels, CHANNELS), outputs = round_up(g->output[2], POSITIONS);
    const int64_t width = (outputs - 1) * g->stride[2] + (g->kernel[2] - 1) * g->dilation[2] + 1;
    const int64_t reach = (g->kernel[1] - 1) * g->dilation[1] + 1, fitting = LINES_BYTES / (4 * CHANNELS * width) / g->stride[1];
    const int64_t height = MIN(MAX(4, fitting), divide_up(g->output[1], divide_up(4 * w->team->threads, j->images * blocks)));
    const int64_t bands = divide_up(g->output[1], height), most_lines = (height - 1) * g->stride[1] + reach;
    float *weights = begin(w, j->images * bands * blocks, 4 * CHANNELS * (taps + outputs + most_lines * width) + 12 * outputs);
    if (!weights) return;
    float *sums = weights + taps * CHANNELS, *lines = sums + outputs * CHANNELS;
    int64_t *row = (int64_t *)(lines + most_lines * width * CHANNELS);
    float *scale = (float *)(row + outputs);
    Columns columns;
    columns.first = columns.count = -1;
    TASKS(task, w) {
        const int64_t first = task % blocks * CHANNELS, count = MIN(CHANNELS, j->channels - first);
        const int64_t image = task / blocks / bands, top = task / blocks % bands * height, bottom = MIN(top + height, g->output[1]);
        for (int64_t c = 0; c < CHANNELS && j->reduction != MAXIMUM && columns.first != first; c++) {
            const int64_t own = (first + MIN(c, count - 1)) * j->weights.output_stride;
            for (int64_t tap = 0; tap < taps; tap++)
                weights[tap * CHANNELS + c] = j->reduction == AVERAGE ? 1.f / taps : weight_at(&j->weights, own + tap * j->weights.input_stride);
        }
        set_columns(&columns, &j->then, first, count, j->x.scale && !j->x.group ? *j->x.scale : 1);
        for (int64_t line = 0; line < (bottom - top - 1) * g->stride[1] + reach; line++)
            decode_line(w, j, image, top * g->stride[1] - g->before[1] + line, first, width, lines + line * width * CHANNELS);
        for (int64_t y = top; y < bottom; y++) {
            const float *from = lines + (y - top) * g->stride[1] * width * CHANNELS;
            j->reduction == MAXIMUM ? slide(1, g, from, width, weights, sums) : slide(0, g, from, width, weights, sums);
            for (int64_t at = 0; at < g->output[2]; at++) row[at] = (image * g->output[1] + y) * g->output[2] + at;
            for (int64_t at = 0; at < g->output[2] && j->x.group; at++) scale[at] = j->x.scale[image];
            finish(w, &j->then, &columns, &(Sums){sums, CHANNELS, g->output[2], 0, row, j->x.group ? scale : NULL});
        }
    }
}
