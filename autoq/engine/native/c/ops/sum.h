/* Sums and means. A task is one block of columns. */
#pragma once
#include "../tasks.h"
#include "../vector.h"

/* To keep a long sum's rounding small, rows are added in runs, runs in sections, and sections in double. */
enum { SUM_COLUMNS = 64, SUM_RUN = 64, SUM_SECTION = 64 * SUM_RUN };

INLINE void sum_section(const float *x, int64_t rows, int64_t stride, int64_t columns, float total[SUM_COLUMNS]) {
    memset(total, 0, SUM_COLUMNS * sizeof(float));
    for (int64_t start = 0; start < rows; start += SUM_RUN) {
        const int64_t stop = MIN(start + SUM_RUN, rows);
        for (int64_t i = 0; i < columns; i += LANES) {
            Floats run = {0};
            for (int64_t row = start; row < stop; row++) run += load_some(x + row * stride + i, columns - i);
            store(total + i, load(total + i) + run);
        }
    }
}

NOINLINE void sum(const Sum *job, Worker *worker) {
    const int64_t blocks = divide_up(job->width, SUM_COLUMNS);
    const double divisor = job->averages ? job->count : 1;
    begin_job(worker, job->outer * blocks, 0);
    FOR_EACH_TASK(task, worker) {
        const int64_t outer = task / blocks, first = task % blocks * SUM_COLUMNS;
        const int64_t columns = MIN(SUM_COLUMNS, job->width - first);
        const float *x = job->x + outer * job->outer_stride + first;
        double total[SUM_COLUMNS] = {0};
        for (int64_t start = 0; start < job->count; start += SUM_SECTION) {
            float section[SUM_COLUMNS];
            sum_section(x + start * job->stride, MIN(SUM_SECTION, job->count - start), job->stride, columns, section);
            for (int i = 0; i < SUM_COLUMNS; i++) total[i] += section[i];
        }
        float *out = job->out + outer * job->width + first;
        for (int64_t i = 0; i < columns; i++) out[i] = total[i] / divisor;
    }
}
