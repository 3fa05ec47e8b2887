/* Passes over one row of scores: its highest, and its log-softmax. */
#pragma once
#include "../activations.h"
#include "../functions.h"

typedef struct {
    float score;
    int64_t index;
} Ranked;

/* NaN is the highest score, as in torch. */
INLINE bool outranks(Ranked a, Ranked b) {
    if (a.score > b.score) return true;
    if (a.score < b.score) return false;
    const bool a_is_nan = isnan(a.score), b_is_nan = isnan(b.score);
    return a_is_nan == b_is_nan ? a.index < b.index : a_is_nan;
}

/* The best `room` of the entries that were offered, as a heap whose root is the worst of them. */
typedef struct {
    Ranked *entries;
    int64_t count, room;
} Shortlist;

NOINLINE void replace_worst(Ranked *heap, int64_t count, Ranked entry) {
    int64_t at = 0;
    for (int64_t child = 1; child < count; at = child, child = 2 * at + 1) {
        if (child + 1 < count && outranks(heap[child], heap[child + 1])) child++;
        if (!outranks(entry, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

NOINLINE void offer_entry(Shortlist *list, Ranked entry) {
    Ranked *heap = list->entries;
    if (list->count == list->room) {
        if (outranks(entry, heap[0])) replace_worst(heap, list->count, entry);
        return;
    }
    int64_t at = list->count++;
    for (; at > 0 && outranks(heap[(at - 1) / 2], entry); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

/* Puts the best first, after which nothing more can be offered. */
NOINLINE void sort_shortlist(Shortlist *list) {
    for (int64_t last = list->count - 1; last > 0; last--) {
        const Ranked worst = list->entries[0];
        replace_worst(list->entries, last, list->entries[last]);
        list->entries[last] = worst;
    }
}

/* Moves on from `at` past whole vectors in which no score is above `bar` or NaN. */
INLINE int64_t skip_low_scores(const float *scores, int64_t at, int64_t count, float bar) {
    enum { VECTORS = 4 }; /* to a branch */
    for (; at + VECTORS * LANES <= count; at += VECTORS * LANES) {
        Ints is_low = load(scores + at) <= bar;
        UNROLLED(v, VECTORS - 1) is_low &= load(scores + at + (v + 1) * LANES) <= bar;
        if (any_lane(~is_low)) break;
    }
    while (at + LANES <= count && !any_lane(~(load(scores + at) <= bar))) at += LANES;
    return at;
}

/* Ranks the `wanted` highest of at least as many scores, best first, in one pass. */
NOINLINE void rank_highest(const float *scores, int64_t count, int64_t wanted, Ranked *ranking) {
    Shortlist list = {.entries = ranking, .room = wanted};
    int64_t at = 0;
    for (; at < wanted; at++) offer_entry(&list, (Ranked){scores[at], at});
    while (at < count && !isnan(ranking[0].score)) {
        at = skip_low_scores(scores, at, count, ranking[0].score);
        for (const int64_t stop = MIN(at + LANES, count); at < stop; at++)
            if (!(scores[at] <= ranking[0].score)) offer_entry(&list, (Ranked){scores[at], at});
    }
    sort_shortlist(&list);
}

static Ranked highest_score(const float *scores, int64_t count) {
    Ranked highest;
    rank_highest(scores, count, 1, &highest);
    return highest;
}

/* Sums are taken in floats over sections of this many scores, and in doubles over the sections. */
enum { SCORES_IN_A_SECTION = 512 };

/* At most `count` scores; the other lanes are minus infinity. */
INLINE Floats load_scores(const float *scores, int64_t count) {
    if (LIKELY(count >= LANES)) return load(scores);
    return blend(lane_numbers() < (int32_t)count, load_some(scores, count), broadcast(-INFINITY));
}

/* 2 to an exponent that is not positive. What is too small to matter beside 1 is 0, since denormals are slow. */
INLINE Floats weight_of_exponent(Floats exponent) { return zero_where(exponent < -60.f, power_of_two(exponent)); }

/* The log of the sum of exp(score - highest). It is NaN if `highest` is not finite. */
NOINLINE float log_of_total(const float *scores, int64_t count, float highest) {
    if (!isfinite(highest)) return NAN;
    double total = 0;
    for (int64_t start = 0; start < count; start += SCORES_IN_A_SECTION) {
        const int64_t stop = MIN(start + SCORES_IN_A_SECTION, count);
        Floats section = broadcast(0);
        for (int64_t at = start; at < stop; at += LANES)
            section += weight_of_exponent((load_scores(scores + at, stop - at) - highest) * LOG2_E);
        total += sum_across(section);
    }
    return log(total);
}

/* `to` may be `scores`. It subtracts twice, as torch does, so that large scores keep their differences. */
NOINLINE void take_log_softmax(const float *scores, int64_t count, float *to) {
    const float highest = highest_score(scores, count).score, log_total = log_of_total(scores, count, highest);
    for (int64_t at = 0; at < count; at += LANES)
        store_some(to + at, load_some(scores + at, count - at) - highest - log_total, count - at);
}
