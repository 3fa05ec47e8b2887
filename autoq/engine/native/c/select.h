/* Finds the tokens that something reads. */

/* Whether a mask lets a token through. No score makes up for adding -1e9. */
INLINE int passes(const Mask *m, int64_t at) {
    if (m->masking == ADDS) return !(((const float *)m->data)[at] <= -1e9f);
    if (m->masking == SCALES) return ((const float *)m->data)[at] != 0;
    return !((const uint8_t *)m->data)[at] == (m->masking == FILLS);
}

INLINE void widen(int64_t *span, int64_t start, int64_t stop) {
    if (start < stop) span[0] = MIN(span[0], start), span[1] = MAX(span[1], stop);
}

static void select_tokens(const Select *j, Worker *w) {
    begin(w, 1, 0);
    TASKS(task, w) {
        int64_t count = 0;
        for (int64_t b = 0; b < j->batch; b++) {
            int64_t span[] = {j->tokens, 0};
            for (const Demand *d = j->demands; d < j->demands + 4; d++) {
                const Mask *m = &d->mask;
                widen(span, MAX(d->start, 0), MIN(d->stop, j->tokens));
                for (int64_t h = 0; m->data && h < (m->head ? d->heads : 1); h++) {
                    for (int64_t query = 0; query < (m->row ? d->queries : 1); query++) {
                        const int64_t at = b * m->batch + h * m->head + query * m->row;
                        int64_t start = 0, stop = j->tokens;
                        while (start < stop && !passes(m, at + start)) start++;
                        while (stop > MAX(start, span[1]) && !passes(m, at + stop - 1)) stop--;
                        /* Where all scores are equally low but finite, a softmax weighs every key. */
                        widen(span, start == j->tokens && isfinite(m->fill) ? 0 : start, stop);
                    }
                }
            }
            j->spans[2 * b] = MIN(span[0], span[1]), j->spans[2 * b + 1] = span[1];
            for (int64_t token = span[0]; token < span[1]; token++) j->chosen[++count] = b * j->tokens + token;
        }
        j->chosen[0] = count;
    }
}
