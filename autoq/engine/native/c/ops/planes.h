/* Quantizes an image that has a plane for each channel, and writes its codes channels last. The codes of four planes
 * are put together in vectors, so that a pixel takes one store for them. */
#pragma once
#include "../codes.h"

enum { PLANES_TOGETHER = sizeof(uint32_t), PLANES_TASK_BYTES = 8192 };

/* Adds the codes of `count` pixels to their words, as the byte `place`. Returns their taint. */
INLINE Floats encode_plane(const float *x, int64_t count, float factor, const Encoding *encoding, int place,
                           uint32_t *words) {
    Floats taint = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const Floats values = load_some(x + i, count - i);
        const Ints codes = encode(values * factor, encoding);
        const Bits bytes = (Bits)(codes & (codes > 0)) << (8 * place);
        store_bits(words + i, place ? load_bits(words + i) | bytes : bytes);
        taint += add_taint(broadcast(0), values);
    }
    return taint;
}

NOINLINE void quantize_planes(const QuantizePlanes *job, Worker *worker) {
    const Matrix *to = &job->to;
    const int64_t channels = job->channels, pixels = job->pixels;
    if (job->images * channels * pixels == 0) return;
    const int64_t task_pixels = round_up(divide_up(PLANES_TASK_BYTES, MAX(channels, PLANES_TOGETHER)), CACHE_LINE);
    const int64_t image_tasks = divide_up(pixels, task_pixels);
    const int64_t bytes = task_pixels * (sizeof(uint32_t) + channels) + sizeof(uint32_t);
    uint32_t *words = begin_job(worker, job->images * image_tasks, bytes);
    FOR_EACH_TASK(task, worker) {
        const int64_t image = task / image_tasks, top = task % image_tasks * task_pixels;
        const int64_t count = MIN(task_pixels, pixels - top);
        const float *x = job->x + image * job->image_stride + top;
        const Encoding encoding = encoding_for(*to->scale, *to->zero, to->qmax);
        uint8_t *codes = (uint8_t *)(words + task_pixels);
        Floats taint = {0};
        /* The last planes go first, since their words may run into the next pixel. */
        for (int64_t first = (channels - 1) / PLANES_TOGETHER * PLANES_TOGETHER; first >= 0; first -= PLANES_TOGETHER) {
            for (int64_t plane = first; plane < MIN(first + PLANES_TOGETHER, channels); plane++) {
                const float factor = to->factor ? to->factor[plane] : 1;
                taint += encode_plane(x + plane * job->plane_stride, count, factor, &encoding, plane - first, words);
            }
            for (int64_t i = 0; i < count; i++) memcpy(codes + i * channels + first, words + i, sizeof(uint32_t));
        }
        memcpy((uint8_t *)to->data + (image * pixels + top) * channels, codes, count * channels);
        require_finite(worker, taint);
    }
}
