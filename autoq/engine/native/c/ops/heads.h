/* Where an attention job's tokens are. */
#pragma once
#include "../autoq.h"
#include "../cache_codes.h"

typedef struct {
    int64_t start, stop;
} Span;

/* The tokens of a sequence that Select has found, or all of them. */
INLINE Span span_of(const int64_t *spans, int64_t sequence, int64_t tokens) {
    return spans ? (Span){spans[2 * sequence], spans[2 * sequence + 1]} : (Span){0, tokens};
}

/* How many of these keys a query may see. */
INLINE int64_t visible_keys(const Attention *job, Span keys, int64_t query) {
    const int64_t stop = job->causal ? MIN(keys.stop, query + 1) : keys.stop;
    return MAX(0, stop - keys.start);
}

INLINE const float *token_at(const Heads *heads, int64_t sequence, int64_t head, int64_t token) {
    return heads->data + sequence * heads->batch + head * heads->head + token * heads->row;
}

INLINE Tokens tokens_in(const Heads *heads, int64_t sequence, int64_t head, Span span, int64_t width) {
    return (Tokens){token_at(heads, sequence, head, span.start), heads->row, span.stop - span.start, width};
}
