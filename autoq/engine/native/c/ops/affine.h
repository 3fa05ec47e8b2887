/* Scales and shifts each channel of an image. A task is some pixels of one image. */
#pragma once
#include "../activations.h"
#include "../stores.h"

/* One image's values, in whole vectors. */
INLINE void load_by_channel(float *to, const ByChannel *from, int64_t image, int64_t width, float otherwise) {
    for (int64_t i = 0; i < width; i += LANES) {
        if (from->data) store(to + i, load_some(from->data + image * from->image_stride + i, width - i));
        else store(to + i, broadcast(otherwise));
    }
}

INLINE void divide_by_deviation(float *restrict gain, const float *restrict variance, float eps, int64_t width) {
    for (int64_t i = 0; i < width; i++) gain[i] /= sqrtf(variance[i] + eps);
}

/* `centre` is followed by the gain and the shift. They and the rows of `y` are `stride` apart. */
INLINE void affine_rows(const bool adds, const Affine *job, int64_t top, int64_t rows, const float *centre, float *y,
                        int64_t stride) {
    const int64_t width = job->width, x_stride = job->x.stride, other_stride = job->other.stride;
    const float *gain = centre + stride, *shift = gain + stride;
    const float *x = (const float *)job->x.data + top * x_stride;
    const float *other = adds ? (const float *)job->other.data + top * other_stride : NULL;
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t i = 0; i < width; i += LANES) {
            const Floats centred = load_some(x + r * x_stride + i, width - i) - load(centre + i);
            Floats values = multiply_add(centred, load(gain + i), load(shift + i));
            if (adds) values += load_some(other + r * other_stride + i, width - i);
            store(y + r * stride + i, values);
        }
    }
}

NOINLINE void affine(const Affine *job, Worker *worker) {
    const int64_t pixels = job->pixels, width = job->width, stride = round_up(width, LANES);
    if (job->images * pixels * width == 0) return;
    const int64_t block_rows = rows_in_a_block(stride);
    const int64_t task_rows = rows_in_a_task(worker, job->images * pixels, width);
    const int64_t image_tasks = divide_up(pixels, task_rows);
    float *centre = begin_job(worker, job->images * image_tasks, (3 + block_rows) * stride * sizeof(float));
    const bool only_stores = !(job->centre.data || job->gain.data || job->shift.data || job->variance.data ||
                               job->other.data || job->activation.kind);
    FOR_EACH_TASK(task, worker) {
        const int64_t image = task / image_tasks, start = image * pixels + task % image_tasks * task_rows;
        const int64_t stop = MIN(start + task_rows, (image + 1) * pixels);
        float *y = centre + 3 * stride;
        load_by_channel(centre, &job->centre, image, width, 0);
        load_by_channel(centre + stride, &job->gain, image, width, 1);
        load_by_channel(centre + 2 * stride, &job->shift, image, width, -0.f); /* which keeps the sign of a zero */
        const ByChannel variance = job->variance;
        if (variance.data)
            divide_by_deviation(centre + stride, variance.data + image * variance.image_stride, job->eps, width);
        for (int64_t top = start; top < stop; top += block_rows) {
            const int64_t rows = MIN(block_rows, stop - top);
            if (only_stores) {
                const float *x = (const float *)job->x.data + top * job->x.stride;
                write_stores(worker, &job->stores, top, rows, x, job->x.stride);
                continue;
            }
            if (job->other.data) affine_rows(true, job, top, rows, centre, y, stride);
            else affine_rows(false, job, top, rows, centre, y, stride);
            if (job->activation.kind) activate(&job->activation, y, rows, stride, 0, width);
            write_stores(worker, &job->stores, top, rows, y, stride);
        }
    }
}
