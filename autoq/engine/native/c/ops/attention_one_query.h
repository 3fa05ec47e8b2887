/* Attention for one query, as in decoding: packing the keys would take longer than reading them in place.
 * It is always in float. A task is one head. */
#pragma once
#include "../codes.h"
#include "../softmax.h"
#include "heads.h"

enum { KEYS_TOGETHER = 4, VALUE_VECTORS = 4, KEYS_AHEAD = 16 };

/* With `prefetches`, it fetches later keys, and the values that are read next. */
INLINE void score_keys(const Attention *job, const float *query, const float *keys, const float *values, int64_t count,
                       bool prefetches, float *scores) {
    const int64_t width = job->width;
    for (int64_t s = 0; s < count; s += KEYS_TOGETHER) {
        int64_t key[KEYS_TOGETHER];
        UNROLLED(i, KEYS_TOGETHER) key[i] = MIN(s + i, count - 1);
        for (int64_t d = 0; prefetches && d < width; d += CACHE_LINE / sizeof(float)) {
            UNROLLED(i, KEYS_TOGETHER) {
                prefetch_to_l2(keys + (key[i] + KEYS_AHEAD) * job->k.row + d);
                prefetch_to_l2(values + key[i] * job->v.row + d);
            }
        }
        Floats sum[KEYS_TOGETHER] = {0};
        for (int64_t d = 0; d < width; d += LANES) {
            const Floats part = load_some(query + d, width - d);
            UNROLLED(i, KEYS_TOGETHER) {
                sum[i] = multiply_add(part, load_some(keys + key[i] * job->k.row + d, width - d), sum[i]);
            }
        }
        UNROLLED(i, KEYS_TOGETHER) scores[s + i] = sum_across(sum[i]) * (float)job->scale;
    }
}

/* Adds the first `width` columns of `count` values, each times its weight. */
INLINE void add_weighted_values(const float *weights, const float *values, int64_t stride, int64_t count, int64_t width,
                                Floats sum[VALUE_VECTORS]) {
    if (width >= VALUE_VECTORS * LANES) {
        for (int64_t s = 0; s < count; s++) {
            UNROLLED(v, VALUE_VECTORS) {
                sum[v] = multiply_add(broadcast(weights[s]), load(values + s * stride + v * LANES), sum[v]);
            }
        }
        return;
    }
    for (int64_t s = 0; s < count; s++) {
        UNROLLED(v, VALUE_VECTORS) {
            const int64_t at = MIN(v * LANES, width);
            sum[v] = multiply_add(broadcast(weights[s]), load_some(values + s * stride + at, width - at), sum[v]);
        }
    }
}

static void attend_one_query(const Attention *job, Worker *worker) {
    const int64_t width = job->value_width, padded_width = round_up(width, VALUE_VECTORS * LANES);
    float *y = begin_job(worker, job->batch * job->heads, (padded_width + round_up(job->keys, CHUNK)) * sizeof(float));
    const float *last_keys = NULL; /* neighbouring heads may share them */
    FOR_EACH_TASK(task, worker) {
        const int64_t sequence = task / job->heads, head = task % job->heads;
        const Span queries = span_of(job->query_spans, sequence, 1);
        if (queries.start >= queries.stop) continue;
        const Span span = span_of(job->key_spans, sequence, job->keys);
        const int64_t count = visible_keys(job, span, 0), padded_count = round_up(count, CHUNK);
        const float *keys = token_at(&job->k, sequence, head / job->shared, span.start);
        const float *values = token_at(&job->v, sequence, head / job->shared, span.start);
        float *scores = y + padded_width;

        score_keys(job, token_at(&job->q, sequence, head, 0), keys, values, count, keys != last_keys, scores);
        last_keys = keys;
        apply_masks(job, sequence, head, 0, span.start, scores, count);
        hide_scores(scores, count, padded_count);
        float normalizer;
        exponentiate(1, scores, 0, padded_count, job->blind, &normalizer);

        for (int64_t d = 0; d < padded_width; d += VALUE_VECTORS * LANES) {
            Floats sum[VALUE_VECTORS] = {0};
            for (int64_t s = 0; s < count; s += KEYS_IN_A_SECTION) {
                Floats section[VALUE_VECTORS] = {0};
                const int64_t length = MIN(KEYS_IN_A_SECTION, count - s);
                add_weighted_values(scores + s, values + s * job->v.row + d, job->v.row, length, width - d, section);
                UNROLLED(v, VALUE_VECTORS) sum[v] += section[v];
            }
            UNROLLED(v, VALUE_VECTORS) store(y + d + v * LANES, sum[v] * normalizer);
        }
        write_rows(worker, &job->out, &sequence, 1, head * width, y, padded_width, width);
    }
}
