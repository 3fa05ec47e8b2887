/* Masks one query's scores, and turns them into weights. The scores have room for whole chunks. */
#pragma once
#include <float.h>

#include "activations.h"

/* Sums over keys are taken in sections of this many, so that a long one loses little to rounding. */
enum { KEYS_IN_A_SECTION = 2048 };

/* Where a query's row of the mask starts. */
INLINE int64_t mask_row(const Mask *mask, int64_t sequence, int64_t head, int64_t query) {
    return sequence * mask->batch + head * mask->head + query * mask->row;
}

INLINE void apply_mask(const Mask *mask, int64_t at, float *scores, int64_t count) {
    if (mask->masking == ADDS) {
        const float *bias = (const float *)mask->data + at;
        const Floats factor = broadcast(mask->factor);
        for (int64_t s = 0; s < count; s += LANES)
            store(scores + s, multiply_add(load_some(bias + s, count - s), factor, load(scores + s)));
        return;
    }
    const uint8_t *flags = (const uint8_t *)mask->data + at;
    const Ints inverts = broadcast_int(mask->masking == FILLS ? -1 : 0);
    const Floats fill = broadcast(mask->fill);
    for (int64_t s = 0; s < count; s += LANES) {
        const Ints is_false = load_some_codes(flags + s, count - s) == 0;
        store(scores + s, blend(is_false ^ inverts, fill, load(scores + s)));
    }
}

/* To the scores of `count` keys from `first_key`. */
INLINE void apply_masks(const Attention *job, int64_t sequence, int64_t head, int64_t query, int64_t first_key,
                        float *scores, int64_t count) {
    for (const Mask *mask = job->masks; mask < job->masks + LENGTH(job->masks) && mask->data; mask++)
        apply_mask(mask, mask_row(mask, sequence, head, query) + first_key, scores, count);
}

/* Sets the scores from `visible` up to `count` to minus infinity. */
INLINE void hide_scores(float *scores, int64_t visible, int64_t count) {
    int64_t s = visible / LANES * LANES;
    if (s >= count) return;
    store(scores + s, blend(lane_numbers() < (int32_t)(visible - s), load(scores + s), broadcast(-INFINITY)));
    for (s += LANES; s < count; s += LANES) store(scores + s, broadcast(-INFINITY));
}

/* exp(scores - highest). Tiny weights become 0, since denormal products are very slow. */
INLINE Floats weights_of(Floats scores, Floats highest) {
    const Floats exponent = (scores - highest) * LOG2_E;
    return zero_where(exponent < -60.f, power_of_two(exponent));
}

/* What weights with this total must be multiplied by to add up to 1. */
INLINE float normalizer_of(float total, float if_all_hidden) { return total == 0 ? if_all_hidden : 1 / total; }

/* Turns whole chunks of scores into weights, and gives each row's highest score and total weight. Where every score is
 * minus infinity, the weights are all 0.
 * Each step of a row waits for the one before, so short rows keep the CPU busy only if several go together. */
INLINE void exponentiate(const int rows, float *scores, int64_t stride, int64_t count, float *highest_scores,
                         float *totals) {
    enum { MOST_ROWS = 6 };
    Floats highest[MOST_ROWS], total[MOST_ROWS];
    UNROLLED(r, rows) highest[r] = broadcast(-FLT_MAX), total[r] = broadcast(0);
    for (int64_t s = 0; s < count; s += LANES) {
        UNROLLED(r, rows) highest[r] = maximum(load(scores + r * stride + s), highest[r]);
    }
    UNROLLED(r, rows) highest[r] = broadcast(maximum_across(highest[r]));
    for (int64_t start = 0; start < count; start += KEYS_IN_A_SECTION) {
        const int64_t stop = MIN(start + KEYS_IN_A_SECTION, count);
        Floats section[MOST_ROWS];
        UNROLLED(r, rows) section[r] = broadcast(0);
        for (int64_t s = start; s < stop; s += LANES) {
            UNROLLED(r, rows) {
                const Floats weights = weights_of(load(scores + r * stride + s), highest[r]);
                store(scores + r * stride + s, weights);
                section[r] += weights;
            }
        }
        UNROLLED(r, rows) total[r] += section[r];
    }
    UNROLLED(r, rows) {
        highest_scores[r] = highest[r][0];
        totals[r] = sum_across(total[r]);
    }
}
