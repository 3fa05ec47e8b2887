/* Draws a token as transformers' temperature, top-k and top-p do, in that order, without sorting the vocabulary. */
#pragma once
#include "state.h"

/* From 0 up to 1, by SplitMix64. */
static double next_uniform(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

NOINLINE double total_weight(const float *weights, int64_t count) {
    double total = 0;
    for (int64_t start = 0; start < count; start += SCORES_IN_A_SECTION) {
        const int64_t stop = MIN(start + SCORES_IN_A_SECTION, count);
        Floats section = broadcast(0);
        for (int64_t at = start; at < stop; at += LANES) section += load_some(weights + at, stop - at);
        total += sum_across(section);
    }
    return total;
}

/* The token at which the running sum of the weights passes `point`. Some weight must be positive. */
static int64_t token_at_weight(const float *weights, int64_t count, double point) {
    int64_t token = 0;
    for (; token + SCORES_IN_A_SECTION < count; token += SCORES_IN_A_SECTION) {
        const double section = total_weight(weights + token, SCORES_IN_A_SECTION);
        if (point < section) break;
        point -= section;
    }
    for (; token < count; token++) {
        if (point < weights[token]) return token;
        point -= weights[token];
    }
    do token--; /* rounding has left the point past the end */
    while (weights[token] == 0);
    return token;
}

/* Sets to 0 the weight of `token` and of all that it outranks. */
static void drop_from_token(float *weights, int64_t count, int64_t token) {
    const float bar = weights[token];
    for (int64_t at = 0; at < count; at += LANES) {
        const Floats some = load_some(weights + at, count - at);
        const Ints is_dropped = (some < bar) | ((some == bar) & (lane_numbers() >= (int32_t)(token - at)));
        store_some(weights + at, zero_where(is_dropped, some), count - at);
    }
}

/* How many of the highest scores sampling has to rank. */
INLINE int64_t ranked_for_sampling(const ChoiceSettings *settings) {
    return settings->top_k > 0 && settings->top_k < settings->vocabulary ? settings->top_k : 1;
}

/* Fills the chooser's `scores` with weights in proportion to the probabilities. Returns false if there are none. */
static bool weigh_tokens(Chooser *self, const float *scores) {
    const ChoiceSettings *settings = &self->settings;
    const int64_t count = settings->vocabulary, ranked = ranked_for_sampling(settings);
    rank_highest(scores, count, ranked, self->ranking);
    const float highest = self->ranking[0].score;
    if (!isfinite(highest)) return false;
    const float lowest_kept = ranked == settings->top_k ? self->ranking[ranked - 1].score : -INFINITY;
    /* Neither 0 nor infinite, so that no product below is NaN. */
    const float scale = MAX(FLT_MIN, MIN(LOG2_E / settings->temperature, FLT_MAX));
    for (int64_t at = 0; at < count; at += LANES) {
        const Floats some = load_some(scores + at, count - at);
        const Floats weights = weight_of_exponent((some - highest) * scale);
        store_some(self->scores + at, zero_where(some < lowest_kept, weights), count - at);
    }
    return true;
}

/* Returns -1 if the scores give no probabilities.
 *
 * Top-p keeps a token if those that outrank it have less than p together. A draw that fails this test rules out all
 * that it outranks too, and the next is among the rest. That takes about 1 + log(1 / p) draws. */
NOINLINE int64_t sample_token(Chooser *self, const float *scores) {
    if (!weigh_tokens(self, scores)) return -1;
    float *weights = self->scores;
    const int64_t count = self->settings.vocabulary;
    double remaining = total_weight(weights, count);
    const double nucleus = self->settings.top_p * remaining;
    for (;;) {
        const int64_t token = token_at_weight(weights, count, next_uniform(&self->random_state) * remaining);
        if (self->settings.top_p == 1) return token;
        drop_from_token(weights, count, token);
        remaining = total_weight(weights, count);
        if (remaining < nucleus || remaining == 0) return token;
    }
}
