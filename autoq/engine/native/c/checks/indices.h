/* Checks of the jobs in jobs/indices.h. check.h says how they are written. */
#pragma once
#include "parts.h"

/* Over its first `rank` axes. */
CHECKING void check_typed(Check *check, CheckedAccess access, const Typed *x, const int64_t *size, int rank) {
    REQUIRE(x->type == BOOL || x->type == UINT8 || x->type == INT32 || x->type == INT64 || x->type == FLOAT32);
    const int64_t item_bytes = x->type == INT64 ? 8 : x->type == INT32 || x->type == FLOAT32 ? 4 : 1;
    CheckedAxis axes[5];
    for (int axis = 0; axis < rank; axis++) axes[axis] = (CheckedAxis){size[axis], x->stride[axis]};
    check_access(check, access, &x->data, "a typed view", item_bytes, axes, rank);
    ANY_VALUE(x->number);
}

static void check_evaluate(Check *check, const Evaluate *job) {
    REQUIRE(job->function <= INTEGER_COUNT);
    check_typed(check, MAY_BE_READ, &job->a, job->size, 5);
    check_typed(check, MAY_BE_READ, &job->b, job->size, 5);
    check_typed(check, MAY_BE_READ, &job->c, job->size, 5);
    check_typed(check, IS_WRITTEN, &job->out, job->size, 5);
}

static void check_scan(Check *check, const Scan *job) {
    REQUIRE(job->tally <= TALLY_ARGMAX);
    const int64_t read[] = {job->rows, job->count};
    const int64_t written[] = {job->rows, job->tally == TALLY_CUMULATIVE_SUM ? job->count : 1};
    check_typed(check, IS_READ, &job->x, read, 2);
    check_typed(check, IS_WRITTEN, &job->out, written, 2);
}

static void check_require_value(Check *check, const Require *job) {
    check_typed(check, IS_READ, &job->x, NULL, 0);
    ANY_VALUE(job->expected);
}
