/* Checks of the jobs in jobs/tensors.h. check.h says how they are written. */
#pragma once
#include "parts.h"

static void check_mask(Check *check, const Mask *mask, int64_t batch, int64_t heads, int64_t queries, int64_t keys) {
    REQUIRE(mask->masking <= SCALES);
    ANY_VALUE(mask->fill);
    ANY_VALUE(mask->factor);
    const int64_t item_bytes = mask->masking == ADDS || mask->masking == SCALES ? sizeof(float) : sizeof(uint8_t);
    READS(mask->data, item_bytes, {batch, mask->batch}, {heads, mask->head}, {queries, mask->row}, {keys, 1});
}

static void check_heads(Check *check, const Heads *x, int64_t batch, int64_t heads, int64_t tokens, int64_t width) {
    READS(x->data, sizeof(float), {batch, x->batch}, {heads, x->head}, {tokens, x->row}, {width, 1});
}

static void check_attention(Check *check, const Attention *job) {
    const int64_t batch = job->batch, heads = job->heads, queries = job->queries, keys = job->keys;
    REQUIRE(job->shared > 0 && heads % job->shared == 0);
    REQUIRE(!job->history);
    ANY_VALUE(job->scale);
    ANY_VALUE(job->blind);
    LOOPS(batch, heads, queries, keys);
    NEEDS_SCRATCH(times(keys + 1, times(job->width + job->value_width + 1, sizeof(float))));
    if (queries == 1) { /* what a History holds */
        NEEDS_SCRATCH(times(times(batch, heads), times(sections_of(job), partial_bytes(job))));
        const int64_t coded_heads = job->int8_cache ? times(batch, heads / job->shared) : 0;
        NEEDS_SCRATCH(times(coded_heads, times(keys + CHUNK, coded_head_bytes(job, 1))));
    }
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
    ACCESS(access, x->data, "an operand", item_bytes, {size[0], x->stride[0]}, {size[1], x->stride[1]},
           {size[2], x->stride[2]}, {size[3], x->stride[3]}, {size[4], x->stride[4]});
}

static void check_map(Check *check, const Map *job) {
    const int64_t *size = job->size, operation = job->operation;
    REQUIRE(operation <= SIGNUM && job->rows.count == times(size[0], times(size[1], size[2])));
    check_rows(check, &job->rows);
    check_activation(check, &job->activation, size[4]);
    check_strided(check, IS_READ, &job->a, sizeof(float), size);
    const bool has_b = operation != COPY && operation < ABSOLUTE;
    const bool has_c = operation == FILL || operation == ROTATE || operation == CLAMPED;
    check_strided(check, has_b ? IS_READ : MAY_BE_READ, &job->b, operation == FILL ? 1 : sizeof(float), size);
    check_strided(check, has_c ? IS_READ : MAY_BE_READ, &job->c, sizeof(float), size);
    writes_matrix(check, &job->out, times(job->rows.count, size[3]), size[4]);
}

INLINE bool is_size_of_a_value(int64_t bytes) { return bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8; }

static void check_move(Check *check, const Move *job) {
    REQUIRE(is_size_of_a_value(job->bytes));
    CheckedAxis from[MOVE_AXES], to[MOVE_AXES];
    for (int axis = 0; axis < MOVE_AXES; axis++) {
        from[axis] = (CheckedAxis){job->size[axis], job->from_stride[axis]};
        to[axis] = (CheckedAxis){job->size[axis], job->to_stride[axis]};
    }
    check_access(check, IS_READ, &job->from, "job->from", job->bytes, from, MOVE_AXES);
    check_access(check, IS_WRITTEN, &job->to, "job->to", job->bytes, to, MOVE_AXES);
}

static void check_take(Check *check, const Take *job) {
    REQUIRE(is_size_of_a_value(job->bytes));
    CheckedAxis axes[TAKE_AXES], indexed[LENGTH(job->indices)];
    int indices = 0;
    for (; indices < LENGTH(job->indices) && job->indices[indices].data; indices++) {
        const Index *index = &job->indices[indices];
        REQUIRE(index->type == INT32 || index->type == INT64);
        for (int axis = 0; axis < TAKE_AXES; axis++) axes[axis] = (CheckedAxis){job->size[axis], index->stride[axis]};
        check_access(check, IS_READ, &index->data, "an index", index->type == INT32 ? 4 : 8, axes, TAKE_AXES);
        indexed[indices] = (CheckedAxis){index->limit, index->step};
    }
    /* It reads no more values than it writes, so for `x` only the farthest one counts. */
    int64_t values = 1, reach = 0;
    for (int axis = 0; axis < TAKE_AXES; axis++) {
        values = times(values, job->size[axis]);
        reach += times(MAX(job->size[axis] - 1, 0), job->stride[axis]);
    }
    bool reads = values > 0;
    for (int i = 0; i < indices; i++) {
        reads &= indexed[i].count > 0;
        reach += times(MAX(indexed[i].count - 1, 0), indexed[i].stride);
    }
    LOOPS(job->size[0], job->size[1], job->size[2], job->size[3], job->size[4], job->size[5]);
    READS(job->x, job->bytes, {reads ? 2 : 0, reach});
    REQUIRE(reach < BEYOND_ALL_LIMITS);
    WRITES(job->out, job->bytes, {values, 1});
}

static void check_matrices(Check *check, CheckedAccess access, const Matrices *x, int64_t item_bytes,
                           const int64_t batch[3], CheckedAxis rows, CheckedAxis columns) {
    ACCESS(access, x->data, "a matrix", item_bytes, {batch[0], x->batch[0]}, {batch[1], x->batch[1]},
           {batch[2], x->batch[2]}, rows, columns);
}

static void check_matmul(Check *check, const Matmul *job) {
    const int64_t rows = job->rows, depth = job->depth, columns = job->columns;
    const int64_t written = job->picks.data ? job->picked : columns;
    NEEDS_SCRATCH(times(times(depth + 8, job->picks.data ? columns + 8 : 8), sizeof(float)));
    check_matrices(check, IS_READ, &job->a, sizeof(float), job->batch, (CheckedAxis){rows, job->a.row},
                   (CheckedAxis){depth, 1});
    check_matrices(check, IS_READ, &job->b, sizeof(float), job->batch,
                   (CheckedAxis){depth, job->b.column == 1 ? job->b.row : 1}, (CheckedAxis){columns, job->b.column});
    if (job->picks.data) {
        check_matrices(check, IS_READ, &job->picks, sizeof(int64_t), job->batch, (CheckedAxis){rows, job->picks.row},
                       (CheckedAxis){written, 1});
        STAYS_THE_SAME(job->picks.data);
    }
    check_matrices(check, IS_WRITTEN, &job->out, sizeof(float), job->batch, (CheckedAxis){rows, job->out.row},
                   (CheckedAxis){written, 1});
}

static void check_summarize(Check *check, const Summarize *job) {
    REQUIRE(job->summary <= FIRST_LOWEST && job->count > 0);
    READS(job->x, sizeof(float), {job->outer, job->outer_stride}, {job->count, job->stride}, {job->width, 1});
    const bool gives_places = job->summary == FIRST_HIGHEST || job->summary == FIRST_LOWEST;
    WRITES(job->out, gives_places ? sizeof(int64_t) : sizeof(float), {job->outer, job->width}, {job->width, 1});
}

static void check_softmax(Check *check, const Softmax *job) {
    READS(job->x, sizeof(float), {job->rows, job->stride}, {job->width, 1});
    WRITES(job->out, sizeof(float), {job->rows, job->width}, {job->width, 1});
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
