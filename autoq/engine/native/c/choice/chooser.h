/* A chooser turns logits into the next token of each sequence: greedily, by sampling, or by beam search.
 *
 * Greedy choice and beam search follow transformers' `_sample` and `_beam_search`. Among equal scores the lower row and
 * token wins, as in torch.argmax. torch.topk promises no order, and torch's log-softmax rounds its sum in its own way,
 * so beams that tie to the last digit may come out differently. A row is one sequence, or one beam of one.
 */
#pragma once
#include "../autoq.h"

/* What a rule does to a row's scores, with its numbers:
 *   BANS_TOKENS         gives these tokens minus infinity
 *   FORCES_TOKENS       gives these tokens 0, and all others minus infinity
 *   BANS_PHRASE         adds minus infinity to the last of these tokens, if the row ends in the others
 *   BANS_NGRAMS         bans each token that would repeat an n-gram of the row; the one number is n
 *   PENALIZES_REPEATS   divides the score of each token in the row by `penalty`, or multiplies a negative one; the
 *                       numbers are how many leading tokens to ignore: none, one for all rows, or one for each
 *   NORMALIZES          takes the log-softmax
 */
ENUM(RuleKind, BANS_TOKENS, FORCES_TOKENS, BANS_PHRASE, BANS_NGRAMS, PENALIZES_REPEATS, NORMALIZES)

/* What a rule counts lengths from, so that one list of rules serves any prompt and `max_length`. */
ENUM(RuleOrigin, FROM_START, FROM_PROMPT_END, FROM_MAX_LENGTH)

/* It applies while first <= the rows' length - origin <= last. Its `count` numbers follow it. */
STRUCT(ChoiceRule, RuleKind kind; RuleOrigin origin; int64_t first, last; double penalty; int64_t count;)

/* When a sequence's beam search ends. These are transformers' early_stopping=False, True and "never". */
ENUM(BeamStop, WHEN_UNLIKELY_TO_IMPROVE, WHEN_ENOUGH_HAVE_ENDED, WHEN_UNABLE_TO_IMPROVE)

/* rows          the sequences times `beams`; a sequence's beams are neighbours
 * max_length    of a row, with its prompt
 * ends          the tokens that end a row, which is then filled with `pad`
 * rules         ChoiceRules, each with its numbers, applied in order
 * temperature   0 takes the highest score. Above 0, the token is drawn from the `top_k` highest (0 for all), and of
 *               those from the fewest highest whose probabilities reach `top_p`
 * beams         1 for no beam search, which then ignores `length_penalty` and `stop`
 * returned      how many of each sequence's best beams are in the result, from 1
 */
STRUCT(ChoiceSettings, int64_t rows, vocabulary, max_length, pad; const int64_t *ends; int64_t end_count;
       const int64_t *rules; int64_t rule_words; double temperature, top_p; int64_t top_k, seed;
       int64_t beams, returned; double length_penalty; BeamStop stop;)

typedef struct {
    int64_t rows, length, vocabulary, is_finished, stride;
    const int64_t *tokens;  /* [rows][stride], with the prompts. Each choice may move them and change the stride. */
    const int64_t *parents; /* the row that each row continued in the last choice; NULL without beams */
} Progress;

/* For one caller at a time. */
typedef struct Chooser Chooser;

/* `prompts` is [rows][length]. It copies what it needs, and trusts only that the arrays are as long as they are said
 * to be. Returns DONE, NO_MEMORY, or INVALID with a `reason`. */
EXPORT int64_t new_chooser(const ChoiceSettings *settings, const int64_t *prompts, int64_t length, Chooser **chooser,
                           char reason[REASON_BYTES]);
EXPORT int64_t free_chooser(Chooser *chooser);

/* It stays valid, and up to date, while the chooser lives. */
EXPORT const Progress *chooser_progress(const Chooser *chooser);

/* Appends a token to every row. Returns DONE, or else appends none: NO_MEMORY; INVALID if it has finished; NOT_FINITE
 * if sampling or beam search finds that a row's scores give no probabilities, as with a NaN. */
EXPORT int64_t choose_tokens(Chooser *chooser, const float *logits, int64_t row_stride);

/* The result has rows / beams * returned sequences of this length, with their prompts. */
EXPORT int64_t chosen_length(const Chooser *chooser);

/* Beam search also fills `scores`, one for each sequence, and `parents`, which has for each token after the prompt the
 * row that it continued, or -1 for padding. Either may be NULL. */
EXPORT int64_t read_chosen(const Chooser *chooser, int64_t *sequences, float *scores, int32_t *parents);
