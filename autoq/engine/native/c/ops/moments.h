/* The statistics of a group norm. Each section of an image's pixels is measured from its own mean, while it is in the
 * cache, and the sections are then combined in double. Their size does not depend on the number of threads. */
#pragma once
#include "../tasks.h"
#include "../vector.h"

/* What is kept for each channel of a section: a centre near its mean, and the sums of distances from that. */
enum { CENTRES, DISTANCES, SQUARED_DISTANCES, SECTION_MOMENTS };

/* `moments` is [SECTION_MOMENTS][padded_width]. Rows are added among themselves first, so that few sums wait. */
INLINE void add_distances(const int rows, const bool squares, const float *x, int64_t stride, int64_t width,
                          float *moments, int64_t padded_width) {
    float *distances = moments + DISTANCES * padded_width, *squared = moments + SQUARED_DISTANCES * padded_width;
    for (int64_t i = 0; i < width; i += LANES) {
        Floats sum = {0}, sum_of_squares = {0};
        UNROLLED(r, rows) {
            Floats distance = load_some(x + r * stride + i, width - i);
            if (squares) {
                distance -= load(moments + i);
                sum_of_squares = multiply_add(distance, distance, sum_of_squares);
            }
            sum = r ? sum + distance : distance;
        }
        store(distances + i, load(distances + i) + sum);
        if (squares) store(squared + i, load(squared + i) + sum_of_squares);
    }
}

INLINE void add_section(const bool squares, const float *x, int64_t rows, int64_t stride, int64_t width,
                        float *moments, int64_t padded_width) {
    enum { TOGETHER = 8 };
    memset(moments + DISTANCES * padded_width, 0, 2 * padded_width * sizeof(float));
    int64_t r = 0;
    for (; r + TOGETHER <= rows; r += TOGETHER)
        add_distances(TOGETHER, squares, x + r * stride, stride, width, moments, padded_width);
    for (; r < rows; r++) add_distances(1, squares, x + r * stride, stride, width, moments, padded_width);
}

NOINLINE void measure_moments(const Moments *job, Worker *worker) {
    const int64_t width = job->width, padded_width = round_up(width, LANES), stride = job->x.stride;
    if (job->images * job->pixels * width == 0) return;
    const int64_t sections = divide_up(job->pixels, job->section);
    float *moments = begin_job(worker, job->images * sections, SECTION_MOMENTS * padded_width * sizeof(float));
    FOR_EACH_TASK(task, worker) {
        const int64_t top = task % sections * job->section, rows = MIN(job->section, job->pixels - top);
        const float *x = (const float *)job->x.data + (task / sections * job->pixels + top) * stride;
        add_section(false, x, rows, stride, width, moments, padded_width);
        for (int64_t i = 0; i < width; i += LANES)
            store(moments + i, load(moments + DISTANCES * padded_width + i) / (float)rows);
        add_section(true, x, rows, stride, width, moments, padded_width);
        for (int64_t kind = 0; kind < SECTION_MOMENTS; kind++) {
            float *to = job->moments + (task * SECTION_MOMENTS + kind) * width;
            memcpy(to, moments + kind * padded_width, width * sizeof(float));
        }
    }
}

/* Of the `count` channels of one image whose first section's moments start at `moments`. */
INLINE void combine_sections(const FitGroups *job, const float *moments, int64_t count, double *mean,
                             double *variance) {
    const int64_t width = job->width;
    const double origin = moments[0], values = (double)job->pixels * count; /* distances from it cancel little */
    double sum = 0, sum_of_squares = 0;
    for (int64_t top = 0; top < job->pixels; top += job->section, moments += SECTION_MOMENTS * width) {
        const double rows = MIN(job->section, job->pixels - top);
        for (int64_t i = 0; i < count; i++) {
            const double offset = moments[CENTRES * width + i] - origin, distances = moments[DISTANCES * width + i];
            sum += distances + rows * offset;
            sum_of_squares += moments[SQUARED_DISTANCES * width + i] + offset * (2 * distances + rows * offset);
        }
    }
    const double from_origin = sum / values, spread = sum_of_squares / values - from_origin * from_origin;
    *mean = origin + from_origin;
    *variance = spread < 0 ? 0 : spread;
}

NOINLINE void fit_group_norm(const FitGroups *job, Worker *worker) {
    const int64_t width = job->width, groups = job->images * job->groups;
    if (groups * job->pixels * width == 0) return;
    const int64_t sections = divide_up(job->pixels, job->section), count = width / job->groups;
    const int64_t task_groups = rows_in_a_task(worker, groups, sections * count);
    begin_job(worker, divide_up(groups, task_groups), 0);
    FOR_EACH_TASK(task, worker) {
        for (int64_t group = task * task_groups; group < MIN((task + 1) * task_groups, groups); group++) {
            const int64_t image = group / job->groups, first = group % job->groups * count;
            double mean, variance;
            combine_sections(job, job->moments + image * sections * SECTION_MOMENTS * width + first, count, &mean,
                             &variance);
            if (isinf(variance)) fail(worker, NOT_FINITE); /* an overflow must not pass for a gain of zero */
            const double inverse_deviation = 1 / sqrt(variance + job->eps);
            for (int64_t i = first; i < first + count; i++) {
                job->centre[image * width + i] = mean;
                job->gain[image * width + i] = job->weight ? inverse_deviation * job->weight[i] : inverse_deviation;
            }
        }
    }
}
