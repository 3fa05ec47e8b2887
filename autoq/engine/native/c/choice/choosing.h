/* The functions that chooser.h declares. */
#pragma once
#include <stdio.h>

#include "beams.h"
#include "sampling.h"

/* No product of these overflows. */
enum {
    MOST_CHOICE_ROWS = 1 << 20,
    MOST_BEAMS = 1 << 12,
    MOST_END_TOKENS = 1 << 12,
    MOST_VOCABULARY = 1 << 26,
    MOST_RULE_WORDS = 1 << 26,
    MOST_PROMPT_TOKENS = 1 << 30,
};

INLINE bool is_from_to(int64_t number, int64_t low, int64_t high) { return low <= number && number <= high; }

/* Returns what is wrong with them, or NULL. */
static const char *fault_in_choice_settings(const ChoiceSettings *settings, int64_t length) {
    if (!is_from_to(settings->rows, 1, MOST_CHOICE_ROWS)) return "there must be from 1 to 2^20 rows";
    if (!is_from_to(settings->vocabulary, 1, MOST_VOCABULARY)) return "the vocabulary must have from 1 to 2^26 tokens";
    if (!is_from_to(length, 0, MOST_PROMPT_TOKENS)) return "a prompt must have from 0 to 2^30 tokens";
    if (settings->max_length <= length) return "max_length leaves no room for a token after the prompt";
    if (!is_from_to(settings->end_count, 0, MOST_END_TOKENS)) return "there must be from 0 to 4096 end tokens";
    if (!(settings->temperature >= 0 && isfinite(settings->temperature)))
        return "temperature must be finite and not negative";
    if (!(settings->top_p >= 0 && settings->top_p <= 1)) return "top_p must be from 0 to 1";
    if (settings->top_k < 0) return "top_k must not be negative";
    if (!is_from_to(settings->beams, 1, MOST_BEAMS)) return "there must be from 1 to 4096 beams";
    if (settings->rows % settings->beams) return "the rows must be a multiple of the beams";
    if (!is_from_to(settings->returned, 1, settings->beams)) return "from one beam to all of them must be returned";
    if (!isfinite(settings->length_penalty)) return "length_penalty must be finite";
    if (!is_from_to(settings->stop, 0, WHEN_UNABLE_TO_IMPROVE)) return "beam search stops in no known way";
    if (settings->beams > 1 && settings->temperature > 0) return "beam search does not sample";
    if (settings->beams > 1 && beam_search_width(settings) > settings->beams * settings->vocabulary)
        return "beam search needs a vocabulary of two tokens or more, and of more than its end tokens";
    if (!is_from_to(settings->rule_words, 0, MOST_RULE_WORDS)) return "the rules must take from 0 to 2^26 words";
    return fault_in_rules(settings);
}

/* Zeros, or a copy of `source`. A failure clears `has_memory`. */
NOINLINE void *new_choice_array(int64_t count, int64_t item_bytes, const void *source, bool *has_memory) {
    void *array = calloc(MAX(count, 1), item_bytes);
    if (!array) *has_memory = false;
    else if (source) memcpy(array, source, count * item_bytes);
    return array;
}

static bool allocate_choice_arrays(Chooser *self, const int64_t *prompts) {
    ChoiceSettings *settings = &self->settings;
    BeamSearch *search = &self->search;
    const int64_t rows = settings->rows, beams = settings->beams, prompt_tokens = rows * self->prompt_length;
    bool has_memory = true;
#define ALLOCATE(array, count, source) array = new_choice_array(count, sizeof *array, source, &has_memory)
    ALLOCATE(settings->ends, settings->end_count, settings->ends);
    ALLOCATE(settings->rules, settings->rule_words, settings->rules);
    ALLOCATE(self->tokens, prompt_tokens, prompts);
    ALLOCATE(self->scores, settings->vocabulary, NULL);
    ALLOCATE(self->is_penalized, settings->vocabulary, NULL);
    if (beams == 1) {
        ALLOCATE(self->has_ended, rows, NULL);
        ALLOCATE(self->ranking, ranked_for_sampling(settings), NULL);
        return has_memory;
    }
    search->width = beam_search_width(settings);
    ALLOCATE(self->ranking, search->width, NULL);
    ALLOCATE(search->prompts, prompt_tokens, prompts);
    ALLOCATE(search->parents, rows, NULL);
    ALLOCATE(search->row_scores, rows, NULL);
    ALLOCATE(search->continuations, rows / beams * search->width, NULL);
    ALLOCATE(search->hypotheses, rows, NULL);
    ALLOCATE(search->contenders, beams + search->width, NULL);
    ALLOCATE(search->cannot_improve, rows / beams, NULL);
#undef ALLOCATE
    return has_memory;
}

int64_t free_chooser(Chooser *self) {
    if (!self) return DONE;
    const BeamSearch *search = &self->search;
    const void *arrays[] = {
        self->settings.ends, self->settings.rules,  self->tokens,       self->has_ended,    self->scores,
        self->is_penalized,  self->ranking,         search->prompts,    search->parents,    search->spare_tokens,
        search->links,       search->continuations, search->row_scores, search->hypotheses, search->contenders,
        search->cannot_improve,
    };
    for (int64_t i = 0; i < LENGTH(arrays); i++) free((void *)arrays[i]);
    free(self);
    return DONE;
}

int64_t new_chooser(const ChoiceSettings *settings, const int64_t *prompts, int64_t length, Chooser **chooser,
                    char reason[REASON_BYTES]) {
    *chooser = NULL;
    const char *fault = fault_in_choice_settings(settings, length);
    if (fault) {
        snprintf(reason, REASON_BYTES, "%s", fault);
        return INVALID;
    }
    Chooser *self = malloc(sizeof *self);
    if (!self) return NO_MEMORY;
    *self = (Chooser){.settings = *settings, .prompt_length = length, .random_state = settings->seed};
    if (!allocate_choice_arrays(self, prompts)) {
        free_chooser(self);
        return NO_MEMORY;
    }
    self->progress = (Progress){
        .rows = settings->rows,
        .length = length,
        .vocabulary = settings->vocabulary,
        .stride = length,
        .tokens = self->tokens,
        .parents = self->search.parents,
    };
    if (settings->beams > 1) start_beam_search(self);
    *chooser = self;
    return DONE;
}

const Progress *chooser_progress(const Chooser *self) { return &self->progress; }

/* Doubles the room for new tokens. On failure, the rows are as they were. */
static bool lengthen_rows(Chooser *self) {
    enum { FIRST_STEPS = 32 };
    BeamSearch *search = &self->search;
    const int64_t rows = self->settings.rows, length = self->progress.length;
    const int64_t stride = MIN(length + MAX(FIRST_STEPS, length - self->prompt_length), self->settings.max_length);
    if (self->settings.beams > 1) {
        BeamLink *links = realloc(search->links, (stride - self->prompt_length) * rows * sizeof *links);
        if (!links) return false;
        search->links = links;
        int64_t *spare_tokens = realloc(search->spare_tokens, rows * stride * sizeof *spare_tokens);
        if (!spare_tokens) return false;
        search->spare_tokens = spare_tokens;
    }
    int64_t *tokens = malloc(rows * stride * sizeof *tokens);
    if (!tokens) return false;
    for (int64_t row = 0; row < rows; row++)
        memcpy(tokens + row * stride, row_tokens(self, row), length * sizeof *tokens);
    free(self->tokens);
    self->progress.tokens = self->tokens = tokens;
    self->progress.stride = stride;
    return true;
}

/* Returns -1 if none can be sampled. */
static int64_t choose_row_token(Chooser *self, int64_t row, const float *logits) {
    const int64_t vocabulary = self->settings.vocabulary;
    const float *scores = logits;
    if (any_rule_applies(self)) {
        scores = memcpy(self->scores, logits, vocabulary * sizeof *logits);
        apply_rules(self, row);
    }
    return self->settings.temperature > 0 ? sample_token(self, scores) : highest_score(scores, vocabulary).index;
}

static int64_t choose_for_each_row(Chooser *self, const float *logits, int64_t row_stride) {
    const int64_t rows = self->settings.rows, length = self->progress.length;
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = self->settings.pad;
        if (!self->has_ended[row]) {
            token = choose_row_token(self, row, logits + row * row_stride);
            if (token < 0) return NOT_FINITE;
        }
        row_tokens(self, row)[length] = token;
    }
    bool all_have_ended = true;
    for (int64_t row = 0; row < rows; row++) {
        if (is_end_token(&self->settings, row_tokens(self, row)[length])) self->has_ended[row] = true;
        all_have_ended &= self->has_ended[row];
    }
    self->progress.is_finished = all_have_ended;
    return DONE;
}

int64_t choose_tokens(Chooser *self, const float *logits, int64_t row_stride) {
    Progress *progress = &self->progress;
    if (progress->is_finished) return INVALID;
    if (progress->length == progress->stride && !lengthen_rows(self)) return NO_MEMORY;
    const int64_t status = self->settings.beams > 1 ? choose_by_beams(self, logits, row_stride)
                                                    : choose_for_each_row(self, logits, row_stride);
    if (status != DONE) return status;
    progress->length++;
    if (progress->length == self->settings.max_length) progress->is_finished = true;
    return DONE;
}

INLINE int64_t returned_count(const ChoiceSettings *settings) {
    return settings->rows / settings->beams * settings->returned;
}

int64_t chosen_length(const Chooser *self) {
    if (self->settings.beams == 1) return self->progress.length;
    int64_t length = 0;
    for (int64_t place = 0; place < returned_count(&self->settings); place++)
        length = MAX(length, returned_hypothesis(self, place)->length);
    return length;
}

int64_t read_chosen(const Chooser *self, int64_t *sequences, float *scores, int32_t *parents) {
    const int64_t length = chosen_length(self), steps = length - self->prompt_length;
    for (int64_t place = 0; place < returned_count(&self->settings); place++) {
        int64_t *tokens = sequences + place * length;
        if (self->settings.beams == 1) {
            memcpy(tokens, row_tokens(self, place), length * sizeof *tokens);
            continue;
        }
        const Hypothesis *hypothesis = returned_hypothesis(self, place);
        read_hypothesis(self, hypothesis, length, tokens, parents ? parents + place * steps : NULL);
        if (scores) scores[place] = hypothesis->score;
    }
    return DONE;
}
