/* Cuts weights into the runs that packed.h describes. */
#include "packed.h"

typedef struct { Packed *p; int64_t bytes, runs, head, panel; int open; int lo[LANES], hi[LANES]; } Packer;

static void close_run(Packer *s) {
    if (!s->open) return;
    s->open = 0;
    if (!s->p->data) return;
    /* Start each lane where its lowest possible sum lands on INT16_MIN. */
    int16_t *start = (int16_t *)(s->p->data + s->head);
    uint32_t *offsets = (uint32_t *)s->p->offsets + s->panel * COLS;
    for (int l = 0; l < LANES; l++) {
        start[l] = (int16_t)(-32768 - s->lo[l]);
        offsets[l / 2] += (uint32_t)start[l];
    }
}

static void add_step(Packer *s, const int8_t *w, int top, int segment, int start) {
    int lo[LANES], hi[LANES], overflows = 0;
    for (int l = 0; l < LANES; l++) {
        int a = w[2 * l], b = w[2 * l + 1];
        lo[l] = top * (MIN(a, 0) + MIN(b, 0));
        hi[l] = top * (a + b) - lo[l];
        overflows |= s->hi[l] + hi[l] - s->lo[l] - lo[l] > 65535;
    }
    if (overflows) close_run(s);
    if (!s->open) {
        if (s->p->data) s->p->runs[s->runs] = (Run){segment, start, 0};
        s->open = 1, s->head = s->bytes, s->bytes += STEP, s->runs++;
        memset(s->lo, 0, sizeof s->lo), memset(s->hi, 0, sizeof s->hi);
    }
    for (int l = 0; l < LANES; l++) s->lo[l] += lo[l], s->hi[l] += hi[l];
    if (s->p->data) memcpy(s->p->data + s->bytes, w, STEP), s->p->runs[s->runs - 1].steps++;
    s->bytes += STEP;
}

/* `w` is [panel][segment][step][16][4]; `top` is the largest input code.
 * With p->data NULL, only fills p->panels, whose last entry gives the sizes to allocate. */
void pack(Packed *p, const int8_t *w, int top) {
    Packer s = {.p = p};
    for (;; s.panel++) {
        p->panels[2 * s.panel] = s.bytes, p->panels[2 * s.panel + 1] = s.runs;
        if (s.panel * COLS >= p->outputs) return;
        for (int segment = 0; segment < p->segments; segment++) {
            for (int k = 0; k < p->length; k += 4, w += STEP) {
                int saturates = 0;
                for (int l = 0; l < LANES; l++) {
                    int pair = (w[2 * l] + w[2 * l + 1]) * top;
                    saturates |= (pair > 32767) | (pair < -32768);
                }
                if (!saturates) { add_step(&s, w, top, segment, k); continue; }
                /* One pair alone could saturate: multiply by its two halves in turn. */
                int8_t half[STEP], rest[STEP];
                for (int i = 0; i < STEP; i++) half[i] = w[i] / 2, rest[i] = w[i] - half[i];
                add_step(&s, half, top, segment, k);
                close_run(&s);
                add_step(&s, rest, top, segment, k);
            }
            close_run(&s);
        }
    }
}
