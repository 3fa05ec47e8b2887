/* Gathers values of any size. A line is the last axis. */
#pragma once
#include "../odometer.h"
#include "../tasks.h"

enum { TAKE_AXES = 6, TAKEN_TOGETHER = 256 };

/* Adds what `count` indices from `at` contribute to their values' offsets. Returns whether all are in range. */
INLINE bool add_offsets(const Index *index, bool wraps, int64_t at, int64_t count, int64_t *offsets) {
    const int64_t stride = index->stride[TAKE_AXES - 1], limit = index->limit, step = index->step;
    const int64_t wrap = wraps ? limit : 0;
    const bool is_narrow = index->type == INT32;
    for (int64_t i = 0; i < count; i++, at += stride) {
        int64_t value = is_narrow ? ((const int32_t *)index->data)[at] : ((const int64_t *)index->data)[at];
        value += value < 0 ? wrap : 0;
        if ((uint64_t)value >= (uint64_t)limit) return false;
        offsets[i] += value * step;
    }
    return true;
}

/* For `count` values of a line from the column `first`. */
NOINLINE bool find_taken(const Take *job, const Odometer *line, int64_t first, int64_t count, int64_t *offsets) {
    const int64_t start = strided_offset(TAKE_AXES - 1, job->stride, line), step = job->stride[TAKE_AXES - 1];
    for (int64_t i = 0; i < count; i++) offsets[i] = start + (first + i) * step;
    for (const Index *index = job->indices; index < job->indices + LENGTH(job->indices) && index->data; index++) {
        const int64_t at = strided_offset(TAKE_AXES - 1, index->stride, line) + first * index->stride[TAKE_AXES - 1];
        if (!add_offsets(index, job->wraps, at, count, offsets)) return false;
    }
    return true;
}

INLINE void take_values(const int bytes, const char *x, const int64_t *offsets, int64_t count, char *out) {
    for (int64_t i = 0; i < count; i++) memcpy(out + i * bytes, x + offsets[i] * bytes, bytes);
}

INLINE bool take_line(const Take *job, const Odometer *line, bool is_one_run, char *out) {
    const int64_t width = job->size[TAKE_AXES - 1], bytes = job->bytes;
    int64_t offsets[TAKEN_TOGETHER];
    if (is_one_run) {
        if (!find_taken(job, line, 0, 1, offsets)) return false;
        memcpy(out, (const char *)job->x + offsets[0] * bytes, width * bytes);
        return true;
    }
    for (int64_t first = 0; first < width; first += TAKEN_TOGETHER) {
        const int64_t count = MIN(TAKEN_TOGETHER, width - first);
        if (!find_taken(job, line, first, count, offsets)) return false;
        switch (bytes) {
            case 1: take_values(1, job->x, offsets, count, out + first); break;
            case 2: take_values(2, job->x, offsets, count, out + first * 2); break;
            case 4: take_values(4, job->x, offsets, count, out + first * 4); break;
            case 8: take_values(8, job->x, offsets, count, out + first * 8); break;
        }
    }
    return true;
}

NOINLINE void take(const Take *job, Worker *worker) {
    const int64_t lines = positions_in(TAKE_AXES - 1, job->size), width = job->size[TAKE_AXES - 1];
    if (!lines || !width) return;
    bool is_one_run = job->stride[TAKE_AXES - 1] == 1;
    for (int i = 0; i < LENGTH(job->indices); i++) is_one_run &= job->indices[i].stride[TAKE_AXES - 1] == 0;
    const int64_t task_lines = rows_in_a_task(worker, lines, width);
    begin_job(worker, divide_up(lines, task_lines), 0);
    FOR_EACH_TASK(task, worker) {
        Odometer position = odometer_at(TAKE_AXES - 1, job->size, task * task_lines);
        for (int64_t line = task * task_lines; line < MIN((task + 1) * task_lines, lines); line++) {
            char *out = (char *)job->out + line * width * job->bytes;
            if (!take_line(job, &position, is_one_run, out)) fail(worker, BAD_INDEX);
            tick(TAKE_AXES - 1, job->size, &position);
        }
    }
}
