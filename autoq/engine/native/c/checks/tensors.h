/* Checks of the jobs in jobs/tensors.h. check.h says how they are written. */
#pragma once
#include "parts.h"

static void check_mask(Check *check, const Mask *mask, int64_t batch, int64_t heads, int64_t queries, int64_t keys) {
    REQUIRE(mask->masking <= SCALES);
    ANY_VALUE(mask->fill);
    const int64_t item_bytes = mask->masking == ADDS || mask->masking == SCALES ? sizeof(float) : sizeof(uint8_t);
    READS(mask->data, item_bytes, {batch, mask->batch}, {heads, mask->head}, {queries, mask->row}, {keys, 1});
}

static void check_heads(Check *check, const Heads *x, int64_t batch, int64_t heads, int64_t tokens, int64_t width) {
    READS(x->data, sizeof(float), {batch, x->batch}, {heads, x->head}, {tokens, x->row}, {width, 1});
}

static void check_attention(Check *check, const Attention *job) {
    const int64_t batch = job->batch, heads = job->heads, queries = job->queries, keys = job->keys;
    REQUIRE(job->shared > 0 && heads % job->shared == 0);
    ANY_VALUE(job->scale);
    ANY_VALUE(job->blind);
    LOOPS(batch, heads, queries, keys);
    NEEDS_SCRATCH(times(keys + 1, times(job->width + job->value_width + 1, sizeof(float))));
    check_heads(check, &job->q, batch, heads, queries, job->width);
    check_heads(check, &job->k, batch, heads / job->shared, keys, job->width);
    check_heads(check, &job->v, batch, heads / job->shared, keys, job->value_width);
    for (int i = 0; i < LENGTH(job->masks) && job->masks[i].data; i++)
        check_mask(check, &job->masks[i], batch, heads, queries, keys);
    if (job->query_spans) READS_LIST(job->query_spans, SPAN_LIST, batch, queries);
    if (job->key_spans) READS_LIST(job->key_spans, SPAN_LIST, batch, keys);
    writes_matrix(check, &job->out, times(batch, queries), times(heads, job->value_width));
}

static void check_strided(Check *check, CheckedAccess access, const Strided *x, int64_t item_bytes,
                          const int64_t size[5]) {
    const int64_t step = access == IS_WRITTEN ? MAX(x->stride[4], 1) : x->stride[4];
    ACCESS(access, x->data, "an operand", item_bytes, {size[0], x->stride[0]}, {size[1], x->stride[1]},
           {size[2], x->stride[2]}, {size[3], x->stride[3]}, {size[4], step});
}

static void check_map(Check *check, const Map *job) {
    const int64_t *size = job->size, operation = job->operation;
    REQUIRE(operation <= ROTATE && job->rows.count == times(size[0], times(size[1], size[2])));
    check_rows(check, &job->rows);
    check_activation(check, &job->activation, size[4]);
    check_strided(check, IS_READ, &job->a, sizeof(float), size);
    check_strided(check, operation == COPY ? MAY_BE_READ : IS_READ, &job->b, operation == FILL ? 1 : sizeof(float), size);
    check_strided(check, operation == FILL || operation == ROTATE ? IS_READ : MAY_BE_READ, &job->c, sizeof(float), size);
    check_strided(check, IS_WRITTEN, &job->out, sizeof(float), size);
}

static void check_lookup(Check *check, const Lookup *job) {
    const int64_t rows = job->rows.count, entries = job->table.outputs, width = job->width;
    REQUIRE((job->type == INT32 || job->type == INT64) && (job->inner > 0 || rows == 0));
    check_rows(check, &job->rows);
    READS(job->indices, job->type == INT32 ? sizeof(int32_t) : sizeof(int64_t),
          {divide_up(rows, MAX(job->inner, 1)), job->outer_stride}, {job->inner, job->inner_stride});
    MAY_READ(job->scale, sizeof(float), {entries, 1});
    MAY_READ(job->offset, sizeof(float), {entries, 1});
    if (job->scale && job->table.group) {
        check_weights(check, &job->table, width);
    } else {
        REQUIRE(!job->scale || job->offset);
        READS(job->table.data, job->scale ? sizeof(uint8_t) : sizeof(float), {entries, width}, {width, 1});
    }
    WRITES(job->out, sizeof(float), {rows, width}, {width, 1});
}

static void check_select_tokens(Check *check, const Select *job) {
    for (const Demand *demand = job->demands; demand < job->demands + LENGTH(job->demands); demand++) {
        const Mask *mask = &demand->mask;
        SIGNED(demand->start);
        SIGNED(demand->stop);
        if (mask->data)
            check_mask(check, mask, job->batch, mask->head ? demand->heads : 1, mask->row ? demand->queries : 1,
                       job->tokens);
    }
    const int64_t rows = times(job->batch, job->tokens);
    WRITES_LIST(job->spans, SPAN_LIST, job->batch, job->tokens);
    WRITES_LIST(job->chosen, ROW_LIST, rows, rows);
}
