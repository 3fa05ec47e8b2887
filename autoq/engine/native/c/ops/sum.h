/* Sums and means. A task is one block of columns. */
#pragma once
#include "../tasks.h"
#include "../vector.h"

enum { SUM_COLUMNS = 64, SUM_RUN = 64 }; /* short runs keep a long sum's rounding small */

static void sum(const Sum *job, Worker *worker) {
    const int64_t blocks = divide_up(job->width, SUM_COLUMNS);
    const float divisor = job->averages ? job->count : 1;
    begin_job(worker, job->outer * blocks, 0);
    FOR_EACH_TASK(task, worker) {
        const int64_t outer = task / blocks, first = task % blocks * SUM_COLUMNS;
        const int64_t columns = MIN(SUM_COLUMNS, job->width - first);
        const float *x = job->x + outer * job->outer_stride + first;
        Floats total[SUM_COLUMNS / LANES] = {0};
        for (int64_t start = 0; start < job->count; start += SUM_RUN) {
            for (int64_t i = 0; i < columns; i += LANES) {
                Floats run = {0};
                for (int64_t row = start; row < MIN(start + SUM_RUN, job->count); row++)
                    run += load_some(x + row * job->stride + i, columns - i);
                total[i / LANES] += run;
            }
        }
        float *out = job->out + outer * job->width + first;
        for (int64_t i = 0; i < columns; i += LANES) store_some(out + i, total[i / LANES] / divisor, columns - i);
    }
}
