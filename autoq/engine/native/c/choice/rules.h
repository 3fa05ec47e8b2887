/* Checks and applies the rules, which stand for transformers' logits processors. */
#pragma once
#include "state.h"

INLINE const ChoiceRule *first_rule(const ChoiceSettings *settings) { return (const ChoiceRule *)settings->rules; }
INLINE const int64_t *rule_numbers(const ChoiceRule *rule) { return (const int64_t *)(rule + 1); }
INLINE const ChoiceRule *next_rule(const ChoiceRule *rule) {
    return (const ChoiceRule *)(rule_numbers(rule) + rule->count);
}

INLINE int64_t words_from_rule(const ChoiceSettings *settings, const ChoiceRule *rule) {
    return settings->rule_words - ((const int64_t *)rule - settings->rules);
}

INLINE bool is_token(const ChoiceSettings *settings, int64_t token) {
    return token >= 0 && token < settings->vocabulary;
}

static const char *fault_in_rule(const ChoiceSettings *settings, const ChoiceRule *rule) {
    const int64_t *numbers = rule_numbers(rule);
    if (rule->origin < 0 || rule->origin > FROM_MAX_LENGTH) return "a rule counts from no known origin";
    switch (rule->kind) {
    case BANS_TOKENS:
    case FORCES_TOKENS:
    case BANS_PHRASE:
        if (rule->count == 0 && rule->kind != BANS_TOKENS) return "a rule has no tokens";
        for (int64_t i = 0; i < rule->count; i++)
            if (!is_token(settings, numbers[i])) return "a rule's token is not in the vocabulary";
        return NULL;
    case BANS_NGRAMS:
        return rule->count == 1 && numbers[0] > 0 ? NULL : "a rule against n-grams needs one positive size";
    case PENALIZES_REPEATS:
        if (!(rule->penalty > 0 && isfinite(rule->penalty)))
            return "the repetition penalty must be positive and finite";
        if (rule->count > 1 && rule->count != settings->rows) return "the repetition penalty is for other rows";
        for (int64_t i = 0; i < rule->count; i++)
            if (numbers[i] < 0) return "the repetition penalty ignores a negative number of tokens";
        return NULL;
    case NORMALIZES: return rule->count == 0 ? NULL : "a rule that normalizes takes no numbers";
    default: return "a rule is of no known kind";
    }
}

/* Returns what is wrong with them, or NULL. */
static const char *fault_in_rules(const ChoiceSettings *settings) {
    for (const ChoiceRule *rule = first_rule(settings); words_from_rule(settings, rule); rule = next_rule(rule)) {
        const int64_t room = words_from_rule(settings, rule) - WORDS_OF(ChoiceRule);
        if (room < 0 || rule->count < 0 || rule->count > room) return "a rule is cut short";
        const char *fault = fault_in_rule(settings, rule);
        if (fault) return fault;
    }
    return NULL;
}

static bool rule_applies(const Chooser *self, const ChoiceRule *rule) {
    int64_t length = self->progress.length;
    if (rule->origin == FROM_PROMPT_END) length -= self->prompt_length;
    if (rule->origin == FROM_MAX_LENGTH) length -= self->settings.max_length;
    return rule->first <= length && length <= rule->last;
}

NOINLINE bool any_rule_applies(const Chooser *self) {
    const ChoiceSettings *settings = &self->settings;
    for (const ChoiceRule *rule = first_rule(settings); words_from_rule(settings, rule); rule = next_rule(rule))
        if (rule_applies(self, rule)) return true;
    return false;
}

static bool ends_with_tokens(const int64_t *tokens, int64_t length, const int64_t *ending, int64_t count) {
    if (count > length) return false;
    for (int64_t i = 0; i < count; i++)
        if (tokens[length - count + i] != ending[i]) return false;
    return true;
}

/* A prompt may hold tokens that have no score, such as those that stand for an image. */
static void ban_ngrams(Chooser *self, const int64_t *tokens, int64_t size) {
    const int64_t length = self->progress.length;
    for (int64_t last = size - 1; last < length; last++) {
        const bool would_repeat = ends_with_tokens(tokens, length, tokens + last - (size - 1), size - 1);
        if (would_repeat && is_token(&self->settings, tokens[last])) self->scores[tokens[last]] = -INFINITY;
    }
}

static void penalize_repeats(Chooser *self, const int64_t *tokens, int64_t ignored, float penalty) {
    for (int64_t i = ignored; i < self->progress.length; i++) {
        const int64_t token = tokens[i];
        if (!is_token(&self->settings, token) || self->is_penalized[token]) continue;
        const float score = self->scores[token];
        self->scores[token] = score < 0 ? score * penalty : score / penalty;
        self->is_penalized[token] = true;
    }
    for (int64_t i = ignored; i < self->progress.length; i++)
        if (is_token(&self->settings, tokens[i])) self->is_penalized[tokens[i]] = false;
}

static void apply_rule(Chooser *self, const ChoiceRule *rule, int64_t row) {
    const int64_t *numbers = rule_numbers(rule), *tokens = row_tokens(self, row);
    const int64_t count = rule->count, vocabulary = self->settings.vocabulary;
    float *scores = self->scores;
    switch (rule->kind) {
    case BANS_TOKENS:
        for (int64_t i = 0; i < count; i++) scores[numbers[i]] = -INFINITY;
        break;
    case FORCES_TOKENS:
        for (int64_t token = 0; token < vocabulary; token++) scores[token] = -INFINITY;
        for (int64_t i = 0; i < count; i++) scores[numbers[i]] = 0;
        break;
    case BANS_PHRASE:
        if (ends_with_tokens(tokens, self->progress.length, numbers, count - 1)) scores[numbers[count - 1]] -= INFINITY;
        break;
    case BANS_NGRAMS: ban_ngrams(self, tokens, numbers[0]); break;
    case PENALIZES_REPEATS: penalize_repeats(self, tokens, count ? numbers[row % count] : 0, rule->penalty); break;
    case NORMALIZES: take_log_softmax(scores, vocabulary, scores); break;
    }
}

/* To the chooser's `scores`, which are this row's. */
NOINLINE void apply_rules(Chooser *self, int64_t row) {
    const ChoiceSettings *settings = &self->settings;
    for (const ChoiceRule *rule = first_rule(settings); words_from_rule(settings, rule); rule = next_rule(rule))
        if (rule_applies(self, rule)) apply_rule(self, rule, row);
}
