/* Finds the tokens that something reads, so that later jobs can skip the others. */
#pragma once
#include "../softmax.h"
#include "../tasks.h"
#include "heads.h"

#define HIDING_BIAS -1e9f /* no score makes up for adding this */

INLINE bool lets_through(const Mask *mask, int64_t at) {
    const float *floats = mask->data;
    const uint8_t *flags = mask->data;
    switch (mask->masking) {
        case ADDS: return !(floats[at] <= HIDING_BIAS); /* true for NaN */
        case SCALES: return floats[at] != 0;
        case FILLS: return !flags[at];
        default: return flags[at];
    }
}

INLINE void widen(Span *span, int64_t start, int64_t stop) {
    if (start >= stop) return;
    span->start = MIN(span->start, start);
    span->stop = MAX(span->stop, stop);
}

/* To cover what the row of a mask that starts at `at` lets through. */
INLINE void widen_for_row(Span *span, const Mask *mask, int64_t at, int64_t tokens) {
    int64_t start = 0, stop = tokens;
    while (start < stop && !lets_through(mask, at + start)) start++;
    while (stop > MAX(start, span->stop) && !lets_through(mask, at + stop - 1)) stop--;
    /* Where all scores are equally low but finite, a softmax weighs every key. */
    if (start == tokens && isfinite(mask->fill)) start = 0;
    widen(span, start, stop);
}

INLINE void widen_for_demand(Span *span, const Demand *demand, int64_t sequence, int64_t tokens) {
    const Mask *mask = &demand->mask;
    widen(span, MAX(demand->start, 0), MIN(demand->stop, tokens));
    if (!mask->data) return;
    /* With a stride of zero, one row stands for all. */
    const int64_t heads = mask->head ? demand->heads : 1, queries = mask->row ? demand->queries : 1;
    for (int64_t head = 0; head < heads; head++)
        for (int64_t query = 0; query < queries; query++)
            widen_for_row(span, mask, mask_row(mask, sequence, head, query), tokens);
}

static void select_tokens(const Select *job, Worker *worker) {
    begin_job(worker, 1, 0);
    FOR_EACH_TASK(task, worker) {
        int64_t count = 0;
        for (int64_t sequence = 0; sequence < job->batch; sequence++) {
            Span span = {job->tokens, 0};
            for (int i = 0; i < LENGTH(job->demands); i++)
                widen_for_demand(&span, &job->demands[i], sequence, job->tokens);
            job->spans[2 * sequence] = MIN(span.start, span.stop);
            job->spans[2 * sequence + 1] = span.stop;
            for (int64_t token = span.start; token < span.stop; token++)
                job->chosen[1 + count++] = sequence * job->tokens + token;
        }
        job->chosen[0] = count;
    }
}
