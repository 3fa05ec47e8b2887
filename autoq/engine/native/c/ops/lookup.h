/* Embeddings. */
#pragma once
#include "../tasks.h"
#include "../vector.h"
#include "../weights.h"

INLINE int64_t index_at(const Lookup *job, int64_t row) {
    const int64_t at = row / job->inner * job->outer_stride + row % job->inner * job->inner_stride;
    return job->type == INT32 ? ((const int32_t *)job->indices)[at] : ((const int64_t *)job->indices)[at];
}

INLINE void read_entry(const Lookup *job, int64_t index, float *out) {
    const int64_t width = job->width;
    if (!job->scale) {
        memcpy(out, (const float *)job->table.data + index * width, width * sizeof(float));
    } else if (job->table.group) {
        const float scale = job->scale[index];
        read_low_bit_weights(&job->table, index, 0, width, out);
        for (int64_t i = 0; i < width; i++) out[i] *= scale;
    } else {
        const uint8_t *entry = (const uint8_t *)job->table.data + index * width;
        for (int64_t i = 0; i < width; i += LANES) {
            const Floats codes = to_floats(load_some_codes(entry + i, width - i));
            store_some(out + i, codes * job->scale[index] + job->offset[index], width - i);
        }
    }
}

static void lookup(const Lookup *job, Worker *worker) {
    const int64_t rows = count_of(&job->rows), task_rows = rows_in_a_task(worker, rows, job->width);
    begin_job(worker, divide_up(rows, task_rows), 0);
    FOR_EACH_TASK(task, worker) {
        for (int64_t place = task * task_rows; place < MIN((task + 1) * task_rows, rows); place++) {
            const int64_t row = row_at(&job->rows, place), index = index_at(job, row);
            if (index < 0 || index >= job->table.outputs) fail(worker, BAD_INDEX);
            else read_entry(job, index, job->out + row * job->width);
        }
    }
}
