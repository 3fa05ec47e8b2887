/* Sums and means. To keep a long sum's rounding small, rows are added in sections, and the sections in double. */
#pragma once
#include "../tasks.h"
#include "../vector.h"

enum { SUM_COLUMNS = 64, SUM_SECTION = 128 };

/* `total` gets whole vectors. */
NOINLINE void sum_section(const float *x, int64_t rows, int64_t stride, int64_t columns, float total[SUM_COLUMNS]) {
    for (int64_t i = 0; i < columns; i += LANES) {
        Floats sums[4] = {0};
        int64_t row = 0;
        for (; row + 4 <= rows; row += 4) UNROLLED(r, 4) sums[r] += load_some(x + (row + r) * stride + i, columns - i);
        for (; row < rows; row++) sums[0] += load_some(x + row * stride + i, columns - i);
        store(total + i, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
}

/* A task is one section, so each thread reads the rows that it has just written. */
INLINE void sum_sections(const Sum *job, Worker *worker, int64_t sections) {
    begin_job(worker, job->outer * sections, 0);
    FOR_EACH_TASK(task, worker) {
        const int64_t top = task % sections * SUM_SECTION, rows = MIN(SUM_SECTION, job->count - top);
        const float *x = job->x + task / sections * job->outer_stride + top * job->stride;
        for (int64_t first = 0; first < job->width; first += SUM_COLUMNS) {
            const int64_t columns = MIN(SUM_COLUMNS, job->width - first);
            float total[SUM_COLUMNS];
            sum_section(x + first, rows, job->stride, columns, total);
            memcpy(job->sections + task * job->width + first, total, columns * sizeof(float));
        }
    }
}

/* A task is one block of columns. */
NOINLINE void sum(const Sum *job, Worker *worker) {
    enum { FEW_SECTIONS = 2 }; /* which are not worth a job of their own */
    const int64_t sections = divide_up(job->count, SUM_SECTION), blocks = divide_up(job->width, SUM_COLUMNS);
    const bool in_two_jobs = job->sections && sections > FEW_SECTIONS;
    if (!job->out) {
        if (in_two_jobs) sum_sections(job, worker, sections);
        return;
    }
    const double divisor = job->averages ? job->count : 1;
    begin_job(worker, job->outer * blocks, 0);
    FOR_EACH_TASK(task, worker) {
        const int64_t outer = task / blocks, first = task % blocks * SUM_COLUMNS;
        const int64_t columns = MIN(SUM_COLUMNS, job->width - first);
        const float *x = job->x + outer * job->outer_stride + first;
        double total[SUM_COLUMNS] = {0};
        for (int64_t section = 0, top = 0; section < sections; section++, top += SUM_SECTION) {
            float fresh[SUM_COLUMNS];
            const float *sums = in_two_jobs ? job->sections + (outer * sections + section) * job->width + first : fresh;
            if (!in_two_jobs)
                sum_section(x + top * job->stride, MIN(SUM_SECTION, job->count - top), job->stride, columns, fresh);
            for (int64_t i = 0; i < columns; i++) total[i] += sums[i];
        }
        float *out = job->out + outer * job->width + first;
        for (int64_t i = 0; i < columns; i++) out[i] = total[i] / divisor;
    }
}
