/* What a chooser holds. */
#pragma once
#include "chooser.h"
#include "scores.h"

/* A token that beam search appended, and the row that it continued. */
typedef struct {
    int64_t token, parent;
} BeamLink;

/* One of a sequence's best results so far. Its earlier tokens are found by following the links back from `last`. */
typedef struct {
    float score;
    bool has_ended;
    int64_t length;
    BeamLink last;
} Hypothesis;

typedef struct {
    int64_t width;           /* how many continuations of a sequence are weighed in a step */
    int64_t *prompts;        /* [rows][prompt_length] */
    int64_t *spare_tokens;   /* the rows are copied here in their new order */
    int64_t *parents;        /* [rows] */
    BeamLink *links;         /* [steps][rows] */
    float *row_scores;       /* [rows]: the sum of each row's log-probabilities */
    Ranked *continuations;   /* [sequences][width], best first; an index is row * vocabulary + token */
    Hypothesis *hypotheses;  /* [sequences][beams], best first */
    Hypothesis *contenders;  /* [beams + width], for one sequence at a time */
    bool *cannot_improve;    /* [sequences] */
} BeamSearch;

struct Chooser {
    ChoiceSettings settings; /* with its own copies of the arrays */
    Progress progress;
    int64_t prompt_length;
    int64_t *tokens;
    bool *has_ended;    /* [rows], without beams */
    float *scores;      /* one row's, where they are not its logits */
    bool *is_penalized; /* [vocabulary], all false between rules */
    Ranked *ranking;    /* room for the longest that the settings need */
    uint64_t random_state;
    BeamSearch search;
};

INLINE int64_t *row_tokens(const Chooser *self, int64_t row) { return self->tokens + row * self->progress.stride; }

static bool is_end_token(const ChoiceSettings *settings, int64_t token) {
    for (int64_t i = 0; i < settings->end_count; i++)
        if (settings->ends[i] == token) return true;
    return false;
}
