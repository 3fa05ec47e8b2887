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
        for (int64_t s = 0; s < count; s += LANES) store(scores + s, load(scores + s) + load_some(bias + s, count - s));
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

/* Turns whole chunks of scores into exp(score - highest), and returns what those must be multiplied by to add up to 1.
 * Where every score is minus infinity they are all 0, and it returns `if_all_hidden`. */
INLINE float exponentiate(float *scores, int64_t count, float if_all_hidden) {
    Floats highest = broadcast(-FLT_MAX), total = broadcast(0);
    for (int64_t s = 0; s < count; s += CHUNK) {
        Floats of_chunk = load(scores + s);
        UNROLLED(v, CHUNK_VECTORS - 1) of_chunk = maximum(of_chunk, load(scores + s + (v + 1) * LANES));
        highest = maximum(of_chunk, highest);
    }
    highest = broadcast(maximum_across(highest));
    for (int64_t start = 0; start < count; start += KEYS_IN_A_SECTION) {
        const int64_t stop = MIN(start + KEYS_IN_A_SECTION, count);
        Floats section = broadcast(0);
        for (int64_t s = start; s < stop; s += LANES) {
            const Floats exponent = (load(scores + s) - highest) * LOG2_E;
            /* Tiny weights become 0, since denormal products are very slow. */
            const Floats weights = zero_where(exponent < -60.f, power_of_two(exponent));
            store(scores + s, weights);
            section += weights;
        }
        total += section;
    }
    const float sum = sum_across(total);
    return sum == 0 ? if_all_hidden : 1 / sum;
}
