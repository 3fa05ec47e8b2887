/* Checks of the jobs in jobs/images.h. check.h says how they are written. */
#pragma once
#include "parts.h"

static void check_quantization(Check *check, const Quantization *codes, int64_t rows, int64_t width) {
    const Matrix *to = &codes->to;
    if (codes->range == NOTED) {
        MAY_READ(to->factor, sizeof(float), {width, 1});
        WRITES(to->data, sizeof(float), {2 * rows, 1});
        return;
    }
    if (codes->range == MEASURED) {
        WRITES(to->scale, sizeof(float), {rows, 1});
        WRITES(to->zero, sizeof(int32_t), {rows, 1});
    }
    writes_matrix(check, to, rows, width);
}

static void check_normalize(Check *check, const Normalize *job) {
    const int64_t rows = job->rows.count, width = job->width;
    REQUIRE(!job->x.scale && job->kind <= BATCH_NORM && (job->kind != BATCH_NORM || job->norm.mean));
    check_rows(check, &job->rows);
    reads_matrix(check, &job->x, rows, width);
    check_norm(check, &job->norm, width);
    check_activation(check, &job->activation, width);
    NEEDS_SCRATCH(times(width, sizeof(float)));
    if (job->out) WRITES(job->out, sizeof(float), {rows, width}, {width, 1});
    for (int i = 0; i < LENGTH(job->codes) && job->codes[i].to.data; i++)
        check_quantization(check, &job->codes[i], rows, width);
}

static void check_fit_groups(Check *check, const Fit *job) {
    const int64_t groups = scales_of(&job->to, job->rows);
    READS(job->ranges, sizeof(float), {2 * job->rows, 1});
    WRITES(job->to.scale, sizeof(float), {groups, 1});
    WRITES(job->to.zero, sizeof(int32_t), {groups, 1});
    REQUIRE(job->to.qmax <= 255);
    ANY_VALUE(job->to.data);
    ANY_VALUE(job->to.factor);
}

static void check_sum(Check *check, const Sum *job) {
    READS(job->x, sizeof(float), {job->outer, job->outer_stride}, {job->count, job->stride}, {job->width, 1});
    WRITES(job->out, sizeof(float), {job->outer, job->width}, {job->width, 1});
}
