/* Attention for one query, as in decoding: packing the keys would take longer than reading them in place.
 * It is always in float. A task is one head. */
#pragma once
#include "../codes.h"
#include "../softmax.h"
#include "attention_history.h"
#include "heads.h"

enum { KEYS_TOGETHER = 4, VALUE_VECTORS = 4 };

/* One head's keys or values, from the token `first`. */
typedef struct {
    const Heads *heads;
    const History *history;
    int64_t sequence, head, first;
} CachedTokens;

INLINE const float *cached_token(const CachedTokens *tokens, int64_t token) {
    token += tokens->first;
    return token_at(tokens->heads, origin_of(tokens->history, tokens->sequence, token), tokens->head, token);
}

INLINE void score_keys(const Attention *job, const float *query, const CachedTokens *keys, int64_t count,
                       float *scores) {
    const int64_t width = job->width;
    for (int64_t s = 0; s < count; s += KEYS_TOGETHER) {
        const float *key[KEYS_TOGETHER];
        UNROLLED(i, KEYS_TOGETHER) key[i] = cached_token(keys, MIN(s + i, count - 1));
        Floats sum[KEYS_TOGETHER] = {0};
        for (int64_t d = 0; d < width; d += LANES) {
            const Floats part = load_some(query + d, width - d);
            UNROLLED(i, KEYS_TOGETHER) sum[i] = multiply_add(part, load_some(key[i] + d, width - d), sum[i]);
        }
        UNROLLED(i, KEYS_TOGETHER) scores[s + i] = sum_across(sum[i]) * (float)job->scale;
    }
}

/* Adds the columns from `first` up to `width` of these values, each times its weight. */
INLINE void add_weighted_values(const float *weights, const CachedTokens *values, Span span, int64_t first,
                                int64_t width, Floats sum[VALUE_VECTORS]) {
    for (int64_t s = span.start; s < span.stop; s++) {
        const float *value = cached_token(values, s);
        UNROLLED(v, VALUE_VECTORS) {
            const int64_t at = MIN(first + v * LANES, width);
            sum[v] = multiply_add(broadcast(weights[s]), load_some(value + at, width - at), sum[v]);
        }
    }
}

static void attend_one_query(const Attention *job, Worker *worker) {
    const int64_t width = job->value_width, padded_width = round_up(width, VALUE_VECTORS * LANES);
    float *y = begin_job(worker, job->batch * job->heads, (padded_width + round_up(job->keys, CHUNK)) * sizeof(float));
    FOR_EACH_TASK(task, worker) {
        const int64_t sequence = task / job->heads, head = task % job->heads;
        const Span queries = span_of(job->query_spans, sequence, 1);
        if (queries.start >= queries.stop) continue;
        const Span span = span_of(job->key_spans, sequence, job->keys);
        const int64_t count = visible_keys(job, span, 0), padded_count = round_up(count, CHUNK);
        const CachedTokens keys = {&job->k, job->history, sequence, head / job->shared, span.start};
        const CachedTokens values = {&job->v, job->history, sequence, head / job->shared, span.start};
        float *scores = y + padded_width;

        score_keys(job, token_at(&job->q, sequence, head, 0), &keys, count, scores);
        apply_masks(job, sequence, head, 0, span.start, scores, count);
        hide_scores(scores, count, padded_count);
        float normalizer;
        exponentiate(1, scores, 0, padded_count, job->blind, &normalizer);

        for (int64_t d = 0; d < padded_width; d += VALUE_VECTORS * LANES) {
            Floats sum[VALUE_VECTORS] = {0};
            for (int64_t s = 0; s < count; s += KEYS_IN_A_SECTION) {
                Floats section[VALUE_VECTORS] = {0};
                add_weighted_values(scores, &values, (Span){s, MIN(s + KEYS_IN_A_SECTION, count)}, d, width, section);
                UNROLLED(v, VALUE_VECTORS) sum[v] += section[v];
            }
            UNROLLED(v, VALUE_VECTORS) store(y + d + v * LANES, sum[v] * normalizer);
        }
        write_rows(worker, &job->out, &sequence, 1, head * width, y, padded_width, width);
    }
}
