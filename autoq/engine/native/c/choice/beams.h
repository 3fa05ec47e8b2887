/* Beam search, with the float arithmetic of transformers' `_beam_search`.
 *
 * A step ranks each sequence's best continuations. The best that do not end go on as its rows. Those that end, if they
 * are among the first `beams`, compete with its hypotheses, by their score over their length to the `length_penalty`.
 */
#pragma once
#include "rules.h"

/* What transformers adds to a score to put it out of the running. */
#define RULED_OUT -1e9f

/* So many that `beams` of them go on even if every row's best tokens are the ends. */
INLINE int64_t beam_search_width(const ChoiceSettings *settings) {
    return MAX(2, 1 + settings->end_count) * settings->beams;
}

/* A sequence's rows start alike, so only the first counts. */
static void start_beam_search(Chooser *self) {
    BeamSearch *search = &self->search;
    for (int64_t row = 0; row < self->settings.rows; row++) {
        search->parents[row] = row;
        search->row_scores[row] = row % self->settings.beams ? RULED_OUT : 0;
        search->hypotheses[row] = (Hypothesis){.score = RULED_OUT, .length = self->prompt_length, .last.parent = row};
    }
}

/* Ranks a row's best tokens by their log-probabilities after the rules. */
static void rank_log_probabilities(Chooser *self, int64_t row, const float *logits, int64_t wanted) {
    const int64_t vocabulary = self->settings.vocabulary;
    Ranked *ranking = self->ranking;
    if (any_rule_applies(self)) {
        take_log_softmax(logits, vocabulary, self->scores);
        apply_rules(self, row);
        rank_highest(self->scores, vocabulary, wanted, ranking);
        return;
    }
    /* The log-softmax keeps the order, so only the best need it. */
    rank_highest(logits, vocabulary, wanted, ranking);
    const float highest = ranking[0].score, log_total = log_of_total(logits, vocabulary, highest);
    for (int64_t i = 0; i < wanted; i++) ranking[i].score = ranking[i].score - highest - log_total;
}

/* Returns false if a score is NaN. */
static bool find_continuations(Chooser *self, int64_t sequence, const float *logits, int64_t row_stride) {
    BeamSearch *search = &self->search;
    const int64_t beams = self->settings.beams, vocabulary = self->settings.vocabulary;
    const int64_t from_each_row = MIN(search->width, vocabulary);
    Shortlist best = {.entries = search->continuations + sequence * search->width, .room = search->width};
    for (int64_t row = sequence * beams; row < (sequence + 1) * beams; row++) {
        rank_log_probabilities(self, row, logits + row * row_stride, from_each_row);
        for (const Ranked *token = self->ranking; token < self->ranking + from_each_row; token++)
            offer_entry(&best, (Ranked){token->score + search->row_scores[row], row * vocabulary + token->index});
    }
    sort_shortlist(&best);
    return !isnan(best.entries[0].score);
}

INLINE BeamLink link_of(const Chooser *self, Ranked continuation) {
    const int64_t vocabulary = self->settings.vocabulary;
    return (BeamLink){.token = continuation.index % vocabulary, .parent = continuation.index / vocabulary};
}

static bool continuation_ends(const Chooser *self, Ranked continuation) {
    if (self->progress.length + 1 >= self->settings.max_length) return true;
    return is_end_token(&self->settings, link_of(self, continuation).token);
}

/* Writes the sequence's next rows to the spare tokens. */
static void continue_rows(Chooser *self, int64_t sequence) {
    BeamSearch *search = &self->search;
    const int64_t beams = self->settings.beams, length = self->progress.length;
    const Ranked *continuations = search->continuations + sequence * search->width;
    Shortlist best = {.entries = self->ranking, .room = beams};
    for (int64_t i = 0; i < search->width; i++) {
        const float handicap = continuation_ends(self, continuations[i]) ? RULED_OUT : 0;
        offer_entry(&best, (Ranked){continuations[i].score + handicap, i});
    }
    sort_shortlist(&best);
    BeamLink *links = search->links + (length - self->prompt_length) * self->settings.rows;
    for (int64_t beam = 0; beam < beams; beam++) {
        const int64_t row = sequence * beams + beam;
        const BeamLink link = link_of(self, continuations[best.entries[beam].index]);
        int64_t *tokens = search->spare_tokens + row * self->progress.stride;
        memcpy(tokens, row_tokens(self, link.parent), length * sizeof *tokens);
        tokens[length] = link.token;
        links[row] = link;
        search->parents[row] = link.parent;
        search->row_scores[row] = best.entries[beam].score;
    }
}

static float length_divisor(const Chooser *self, int64_t length) {
    return pow(length - self->prompt_length, self->settings.length_penalty);
}

static bool has_enough_hypotheses(const Chooser *self, int64_t sequence) {
    const int64_t beams = self->settings.beams;
    if (self->settings.stop != WHEN_ENOUGH_HAVE_ENDED) return false;
    for (int64_t beam = 0; beam < beams; beam++)
        if (!self->search.hypotheses[sequence * beams + beam].has_ended) return false;
    return true;
}

static void update_hypotheses(Chooser *self, int64_t sequence) {
    BeamSearch *search = &self->search;
    const int64_t beams = self->settings.beams, length = self->progress.length + 1;
    const Ranked *continuations = search->continuations + sequence * search->width;
    Hypothesis *hypotheses = search->hypotheses + sequence * beams, *contenders = search->contenders;
    const bool has_enough = has_enough_hypotheses(self, sequence);
    const float divisor = length_divisor(self, length);
    memcpy(contenders, hypotheses, beams * sizeof *contenders);
    for (int64_t i = 0; i < search->width; i++) {
        const bool has_ended = i < beams && continuation_ends(self, continuations[i]);
        float score = continuations[i].score / divisor;
        if (has_enough) score += RULED_OUT;
        if (search->cannot_improve[sequence]) score += RULED_OUT;
        if (!has_ended) score += RULED_OUT;
        contenders[beams + i] = (Hypothesis){score, has_ended, length, link_of(self, continuations[i])};
    }
    Shortlist best = {.entries = self->ranking, .room = beams};
    for (int64_t i = 0; i < beams + search->width; i++) offer_entry(&best, (Ranked){contenders[i].score, i});
    sort_shortlist(&best);
    for (int64_t beam = 0; beam < beams; beam++) hypotheses[beam] = contenders[best.entries[beam].index];
}

/* Whether the sequence's best row, with its new token, could yet displace a hypothesis. */
static bool could_improve(const Chooser *self, int64_t sequence) {
    const ChoiceSettings *settings = &self->settings;
    const Hypothesis *hypotheses = self->search.hypotheses + sequence * settings->beams;
    const bool assumes_longest = settings->stop == WHEN_UNABLE_TO_IMPROVE && settings->length_penalty > 0;
    const int64_t length = assumes_longest ? settings->max_length : self->progress.length + 1;
    const float best_possible = self->search.row_scores[sequence * settings->beams] / length_divisor(self, length);
    const float worst = hypotheses[settings->beams - 1].score;
    for (int64_t beam = 0; beam < settings->beams; beam++)
        if (best_possible > (hypotheses[beam].has_ended ? worst : RULED_OUT)) return true;
    return false;
}

NOINLINE int64_t choose_by_beams(Chooser *self, const float *logits, int64_t row_stride) {
    BeamSearch *search = &self->search;
    const int64_t sequences = self->settings.rows / self->settings.beams;
    for (int64_t sequence = 0; sequence < sequences; sequence++)
        if (!find_continuations(self, sequence, logits, row_stride)) return NOT_FINITE;
    bool none_can_improve = true, all_have_enough = true;
    for (int64_t sequence = 0; sequence < sequences; sequence++) {
        continue_rows(self, sequence);
        update_hypotheses(self, sequence);
        if (!could_improve(self, sequence)) search->cannot_improve[sequence] = true;
        none_can_improve &= search->cannot_improve[sequence];
        all_have_enough &= has_enough_hypotheses(self, sequence);
    }
    int64_t *old_tokens = self->tokens;
    self->progress.tokens = self->tokens = search->spare_tokens;
    search->spare_tokens = old_tokens;
    self->progress.is_finished = none_can_improve || all_have_enough;
    return DONE;
}

/* The one at this place in the result. */
static const Hypothesis *returned_hypothesis(const Chooser *self, int64_t place) {
    const int64_t returned = self->settings.returned;
    return self->search.hypotheses + place / returned * self->settings.beams + place % returned;
}

/* Pads its tokens to `length`. `parents` starts after the prompt, and may be NULL. */
static void read_hypothesis(const Chooser *self, const Hypothesis *hypothesis, int64_t length, int64_t *tokens,
                            int32_t *parents) {
    const int64_t prompt_length = self->prompt_length;
    BeamLink link = hypothesis->last;
    for (int64_t step = length - prompt_length - 1; step >= 0; step--) {
        const bool is_padding = prompt_length + step >= hypothesis->length;
        tokens[prompt_length + step] = is_padding ? self->settings.pad : link.token;
        if (parents) parents[step] = is_padding ? -1 : link.parent;
        if (!is_padding && step > 0) link = self->search.links[(step - 1) * self->settings.rows + link.parent];
    }
    memcpy(tokens, self->search.prompts + link.parent * prompt_length, prompt_length * sizeof *tokens);
}
