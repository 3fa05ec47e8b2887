/* softmax(q k' * scale + mask) v. A task packs one head's keys and values, and takes its queries a tile at a time.
 * In int8, each query and each row of weights has a scale of its own. */
#pragma once
#include "../softmax.h"
#include "../tiles/attention.h"
#include "attention_one_query.h"
#include "heads.h"

/* A thread's scratch memory. */
typedef struct {
    Span span; /* of the keys that are packed */
    HeadPanels keys, values;
    float *queries, *scores, *staging;
    float *rounded; /* the keys, and then the values, as the 8-bit cache holds them */
    int64_t scores_stride;
} Head;

/* Up to HEAD_ROWS neighbouring queries of one head. */
typedef struct {
    int64_t sequence, head, top;
    int rows;
} Queries;

INLINE void pack_head(Worker *worker, const Attention *job, int64_t sequence, int64_t key_head, Head *head) {
    head->span = span_of(job->key_spans, sequence, job->keys);
    head->values.depth = round_up(head->span.stop - head->span.start, CHUNK);
    head->scores_stride = head->values.depth + CHUNK;
    Tokens keys = tokens_in(&job->k, sequence, key_head, head->span, job->width);
    if (job->int8_cache) keys = rounded_tokens(worker, keys, head->rounded);
    pack_keys(worker, job->int8, keys, head->keys, head->staging);
    Tokens values = tokens_in(&job->v, sequence, key_head, head->span, job->value_width);
    if (job->int8_cache) values = rounded_tokens(worker, values, head->rounded);
    pack_values(worker, job->int8, values, head->values);
}

/* Floats are multiplied by the job's scale. Codes get `scales` instead, and the queries' taint is returned. */
INLINE Floats pack_queries(const Attention *job, Queries queries, const Head *head, float scales[HEAD_ROWS]) {
    const int64_t width = job->width;
    const float scale = job->scale;
    Floats taint = {0};
    for (int r = 0; r < padded_head_rows(queries.rows); r++) {
        const float *query = token_at(&job->q, queries.sequence, queries.head, queries.top + MIN(r, queries.rows - 1));
        float *to = head->queries + r * head->keys.depth;
        for (int64_t d = 0; d < width; d += CACHE_LINE / sizeof(float))
            prefetch_to_l1(query + HEAD_ROWS * job->q.row + d);
        if (job->int8) {
            const float step = scale_for(query, width, 127);
            taint += encode_row((uint8_t *)to, query, NULL, width, encoding_for(step, 128, 255));
            scales[r] = step * scale;
        } else {
            for (int64_t d = 0; d < width; d += LANES)
                store_some(to + d, load_some(query + d, width - d) * scale, width - d);
        }
    }
    return taint;
}

INLINE void dequantize_scores(const HeadPanels keys, float query_scale, float *scores, int64_t count) {
    for (int64_t s = 0; s < count; s += LANES) {
        const Floats sums = load(scores + s) - load(keys.offsets + s);
        store(scores + s, sums * load(keys.scales + s) * query_scale);
    }
}

/* In place, with the values' scales folded in. Returns their scale. */
INLINE float encode_weights(const float *value_scales, float *weights, int64_t count, Floats *taint) {
    for (int64_t s = 0; s < count; s += LANES) store(weights + s, load(weights + s) * load(value_scales + s));
    const float scale = scale_for(weights, count, 255);
    *taint += encode_row((uint8_t *)weights, weights, NULL, count, encoding_for(scale, 0, 255));
    return scale;
}

NOINLINE void attend(Worker *worker, const Attention *job, Queries queries, const Head *head) {
    const bool int8 = job->int8;
    const int rows = queries.rows;
    const int64_t keys = visible_keys(job, head->span, queries.top + rows - 1), padded_keys = round_up(keys, CHUNK);
    const int64_t width = job->value_width, padded_width = round_up(width, CHUNK);
    float query_scales[HEAD_ROWS], output_scales[HEAD_ROWS];
    Floats taint = pack_queries(job, queries, head, query_scales);

    const HeadProduct by_keys = {
        .left = head->queries,
        .left_stride = head->keys.depth,
        .panels = head->keys.data,
        .panel_size = head->keys.depth * HEAD_COLUMNS,
        .depth = depth_of(int8, job->width),
        .columns = padded_keys,
        .out = head->scores,
        .out_stride = head->scores_stride,
    };
    multiply_head(int8, rows, by_keys);

    for (int r = 0; r < rows; r++) {
        float *scores = head->scores + r * head->scores_stride;
        if (int8) dequantize_scores(head->keys, query_scales[r], scores, padded_keys);
        apply_masks(job, queries.sequence, queries.head, queries.top + r, head->span.start, scores, keys);
        hide_scores(scores, visible_keys(job, head->span, queries.top + r), padded_keys);
    }
    enum { TOGETHER = REGISTERS > 16 ? HEAD_ROWS : 2 }; /* the tile has filled two rows, or all */
    float highest[HEAD_ROWS], totals[HEAD_ROWS];
    for (int r = 0; r < rows; r += TOGETHER) {
        float *scores = head->scores + r * head->scores_stride;
        if (rows > 2) exponentiate(TOGETHER, scores, head->scores_stride, padded_keys, highest + r, totals + r);
        else exponentiate(2, scores, head->scores_stride, padded_keys, highest, totals);
    }
    for (int r = 0; r < rows; r++) output_scales[r] = normalizer_of(totals[r], job->blind);
    for (int r = 0; int8 && r < rows; r++) {
        float *scores = head->scores + r * head->scores_stride;
        output_scales[r] *= encode_weights(head->values.scales, scores, padded_keys, &taint);
    }

    const HeadProduct by_values = {
        .left = head->scores,
        .left_stride = head->scores_stride,
        .panels = head->values.data,
        .panel_size = head->values.depth * HEAD_COLUMNS,
        .depth = depth_of(int8, keys),
        .columns = padded_width,
        .out = head->staging,
        .out_stride = padded_width,
    };
    multiply_head(int8, rows, by_values);

    int64_t out_row[HEAD_ROWS] = {0};
    for (int r = 0; r < rows; r++) {
        float *y = head->staging + r * padded_width;
        for (int64_t d = 0; d < padded_width; d += LANES) store(y + d, load(y + d) * output_scales[r]);
        out_row[r] = queries.sequence * job->queries + queries.top + r;
    }
    write_rows(worker, &job->out, out_row, rows, queries.head * width, head->staging, padded_width, width);
    if (int8) require_finite(worker, taint);
}

/* Begins the job, and lays the thread's scratch memory out. Returns false if there is none. */
INLINE bool begin_attention(Worker *worker, const Attention *job, int64_t tasks, Head *head) {
    const int64_t depth = round_up(depth_of(job->int8, job->width), 8);
    const int64_t keys = round_up(job->keys, HEAD_COLUMNS), width = round_up(job->value_width, HEAD_COLUMNS);
    const struct {
        float **start;
        int64_t floats;
    } parts[] = {
        {&head->keys.data, keys * depth},
        {&head->values.data, keys * width},
        {&head->keys.scales, keys},
        {&head->keys.offsets, keys},
        {&head->values.scales, keys},
        {&head->scores, HEAD_ROWS * (keys + CHUNK)},
        {&head->queries, round_up(HEAD_ROWS * depth, CHUNK)},
        {&head->staging, MAX(8 * depth, HEAD_ROWS * width)},
        {&head->rounded, job->int8_cache ? keys * coded_width(MAX(job->width, job->value_width)) : 0},
    };
    int64_t floats = 0;
    UNROLLED(i, LENGTH(parts)) floats += parts[i].floats;
    float *memory = begin_job(worker, tasks, floats * sizeof(float));
    if (!memory) return false;
    UNROLLED(i, LENGTH(parts)) {
        *parts[i].start = memory;
        memory += parts[i].floats;
    }
    head->keys.depth = depth;
    return true;
}

static void attention(const Attention *job, Worker *worker) {
    if (job->batch * job->heads * job->queries == 0) return;
    if (job->queries == 1) {
        attend_one_query(job, worker);
        return;
    }
    /* Where heads are few, several tasks share one, and each of them packs the keys. */
    enum { LEAST_TILES_IN_A_TASK = 4, TASKS_PER_THREAD = 3 };
    const int64_t heads = job->batch * job->heads, threads = worker->team->threads;
    int64_t shares = MIN(divide_up(job->queries, LEAST_TILES_IN_A_TASK * HEAD_ROWS),
                         divide_up(TASKS_PER_THREAD * threads, heads));
    /* Long heads are shared too, or nine would take two threads as long as ten. A thread's next task is mostly of the
     * same head, whose keys it then has packed. */
    enum { TILES_IN_A_LONG_TASK = 24 };
    if (threads > 1) shares = MAX(shares, job->queries / (TILES_IN_A_LONG_TASK * HEAD_ROWS));
    /* Where the keys are few too, packing costs little. Each thread then takes all the heads of a part of the queries:
     * those that it has most likely just made, and whose results share no cache line with another thread's. */
    const bool splits_queries = threads > 1 && job->batch < threads && job->queries >= 4 * job->keys;
    const int64_t parts = splits_queries ? round_up(shares, threads) : shares;
    Head scratch = {0};
    if (!begin_attention(worker, job, heads * parts, &scratch)) return;
    int64_t packed = -1; /* which head of keys, counting through all sequences */
    FOR_EACH_TASK(task, worker) {
        const int64_t number = splits_queries ? task % heads : task / parts;
        const int64_t part = splits_queries ? task / heads : task % parts;
        const int64_t sequence = number / job->heads, head = number % job->heads, key_head = number / job->shared;
        const Span span = span_of(job->query_spans, sequence, job->queries);
        const int64_t tiles = divide_up(span.stop - span.start, HEAD_ROWS);
        /* Later queries have more keys under a causal mask, so there the parts take the tiles in turn. */
        const int64_t first = job->causal ? part : part * tiles / parts, step = job->causal ? parts : 1;
        const int64_t stop = job->causal ? tiles : (part + 1) * tiles / parts;
        for (int64_t tile = first; tile < stop; tile += step) {
            const int64_t top = span.start + tile * HEAD_ROWS;
            if (packed != key_head) pack_head(worker, job, sequence, head / job->shared, &scratch);
            packed = key_head;
            attend(worker, job, (Queries){sequence, head, top, MIN(HEAD_ROWS, span.stop - top)}, &scratch);
        }
    }
}
