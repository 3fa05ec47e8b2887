/* Moves int8 weights between [outputs][inputs] and the panels that panels.h describes. */

EXPORT const int64_t panel_outputs = COLS, depth_step = DEPTH_STEP;

/* `qmax` is the largest input code. Returns how many steps p->excess must hold; without it they are only counted. */
EXPORT int64_t pack(const Packed *p, const int8_t *weights, int64_t inputs, int64_t qmax) {
    p->first_excess[0] = 0;
    int64_t number = 0;
    for (; number * COLS < p->outputs; number++) {
        int8_t *panel = memset(p->data + number * p->bytes, 0, p->bytes);
        for (int64_t n = 0; n < MIN(COLS, p->outputs - number * COLS); n++) {
            const int8_t *own = weights + (number * COLS + n) * inputs;
            int32_t total = 0;
            int64_t k = 0;
            for (; k + RUN <= inputs; k += RUN) memcpy(panel + k * COLS + RUN * n, own + k, RUN);
            memcpy(panel + k * COLS + RUN * n, own + k, inputs - k);
            for (k = 0; k < inputs; k++) total += own[k];
            totals_of(p, panel)[n] = total;
        }
        p->first_excess[number + 1] = seal_panel(p, panel, qmax, p->first_excess[number]);
    }
    return p->first_excess[number];
}

EXPORT void unpack(const Packed *p, int8_t *weights, int64_t inputs) {
    for (int64_t output = 0; output < p->outputs; output++) {
        const int64_t number = output / COLS, lane = RUN * (output % COLS);
        const int8_t *from = p->data + number * p->bytes + lane;
        int8_t *own = weights + output * inputs;
        int64_t k = 0;
        for (; k + RUN <= inputs; k += RUN) memcpy(own + k, from + k * COLS, RUN);
        memcpy(own + k, from + k * COLS, inputs - k);
        for (int64_t e = p->first_excess[number]; e < p->first_excess[number + 1]; e++)
            for (k = p->excess_input[e]; k < MIN(p->excess_input[e] + 4, inputs); k++) own[k] += p->excess[e * STEP + lane + k % 4];
    }
}
