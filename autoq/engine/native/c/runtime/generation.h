/* One generation: a start turns the prompts into logits and a state, and the engine's decoder goes on from there. */
#pragma once
#include <math.h>

#include "calls.h"

/* It owns all that it points to but the model, the caller and the error. */
typedef struct {
    autoq_model *model;
    Caller *caller;
    autoq_error *error;
    autoq_generation options;
    ChoiceSettings choice;
    autoq_tensor prompts[START_INPUTS]; /* with a row for each beam */
    int64_t *rules;
    autoq_tensor *started;
    Chooser *chooser;
    Decoder *decoder;
} Generating;

static void end_generating(Generating *self) {
    self->model->engine.free_decoder(self->decoder);
    self->model->engine.free_chooser(self->chooser);
    autoq_release(self->started);
    free(self->rules);
    for (int i = 0; i < START_INPUTS; i++) free(self->prompts[i].data);
}

static autoq_status refuse_generation(const Generating *self, const char *why) {
    return report(self->error, AUTOQ_BAD_INPUT, "%s", why);
}

/* All of the chooser's settings that do not depend on the prompts. */
static autoq_status apply_options(Generating *self) {
    const Generation *generation = &self->model->generation;
    const autoq_generation *options = &self->options;
    if (options->max_new_tokens < 0 || options->min_new_tokens < 0 || options->num_beams < 0 || options->top_k < 0)
        return refuse_generation(self, "max_new_tokens, min_new_tokens, num_beams and top_k must not be negative");
    if (!(options->temperature >= 0 && isfinite(options->temperature)))
        return refuse_generation(self, "temperature must be finite and not negative");
    if (!(options->top_p >= 0 && options->top_p <= 1)) return refuse_generation(self, "top_p must be from 0 to 1");
    const bool samples = options->temperature || options->top_k || options->top_p;
    if (samples && options->num_beams > 1)
        return refuse_generation(self, "beam search takes no temperature, top_k or top_p");

    ChoiceSettings *choice = &self->choice;
    *choice = generation->choice;
    if (samples) choice->temperature = options->temperature ? options->temperature : 1;
    choice->top_k = options->top_k;
    choice->top_p = options->top_p ? options->top_p : 1;
    choice->seed = options->seed;
    if (samples || options->num_beams) choice->beams = MAX(options->num_beams, 1);
    choice->returned = MIN(choice->returned, choice->beams);
    if (choice->beams == 1) return AUTOQ_OK;
    choice->pad = generation->beam_pad;
    if (generation->serves_beams) return AUTOQ_OK;
    return refuse_generation(self, "this model's beams cannot share a cache, so num_beams must be 1");
}

/* Without a mask, the ids stand in for one while their types and shapes are checked. */
static autoq_status check_prompts(const Generating *self, const autoq_tensor *ids, const autoq_tensor *mask) {
    autoq_tensor given[START_INPUTS] = {*ids, mask ? *mask : *ids};
    const autoq_tensor *ordered[START_INPUTS] = {0};
    for (int i = 0; i < START_INPUTS; i++) given[i].name = NULL;
    const autoq_status status = match_inputs(&self->model->generation.start, given, START_INPUTS, ordered, self->error);
    if (status) return status;
    const int64_t rows = ids->shape[0], length = ids->shape[1];
    if (!rows || !length) return refuse_generation(self, "input_ids needs at least one row and one token");
    if (mask && (mask->shape[0] != rows || mask->shape[1] != length))
        return report(self->error, AUTOQ_BAD_INPUT, "attention_mask has the shape %s, and input_ids %s",
                      shape_text(mask->shape, 2).text, shape_text(ids->shape, 2).text);
    const int64_t tokens = rows * length * self->choice.beams;
    if (tokens > INT32_MAX || tokens * START_INPUTS * (int64_t)sizeof(int64_t) > self->model->limits.memory)
        return report(self->error, AUTOQ_TOO_LARGE, "the sizes are past a limit: the prompts have %lld tokens, over "
                      "all their beams", (long long)tokens);
    return AUTOQ_OK;
}

/* Copies each prompt once for each of its beams. */
static autoq_status copy_prompts(Generating *self, const autoq_tensor *ids, const autoq_tensor *mask) {
    const Generation *generation = &self->model->generation;
    const int64_t beams = self->choice.beams, rows = ids->shape[0] * beams, length = ids->shape[1];
    for (autoq_tensor *copy = self->prompts; copy < self->prompts + START_INPUTS; copy++) {
        *copy = (autoq_tensor){.type = AUTOQ_INT64, .rank = 2, .shape = {rows, length}};
        copy->data = malloc(rows * length * sizeof(int64_t));
        if (!copy->data) return out_of_memory(self->error);
    }
    const int64_t *given_ids = ids->data, *given_mask = mask ? mask->data : NULL;
    for (int64_t row = 0; row < rows; row++) {
        int64_t *tokens = (int64_t *)self->prompts[START_IDS].data + row * length;
        int64_t *is_real = (int64_t *)self->prompts[START_MASK].data + row * length;
        for (int64_t at = 0, from = row / beams * length; at < length; at++, from++) {
            tokens[at] = given_ids[from];
            is_real[at] = given_mask ? given_mask[from] : tokens[at] != generation->masked_token;
            if (is_real[at] != 0 && is_real[at] != 1)
                return refuse_generation(self, "attention_mask must hold only 0 and 1");
        }
        /* A lone prompt without a mask is not padded, whatever token it ends in. */
        if (generation->continues_prompts && !is_real[length - 1] && (mask || ids->shape[0] > 1))
            return report(self->error, AUTOQ_BAD_INPUT, "row %lld ends in padding; pad the prompts on the left",
                          (long long)(row / beams));
    }
    self->choice.rows = rows;
    return AUTOQ_OK;
}

static autoq_status limit_length(Generating *self) {
    const Generation *generation = &self->model->generation;
    const int64_t length = generation->continues_prompts ? self->prompts[START_IDS].shape[1] : 1;
    const int64_t asked = self->options.max_new_tokens, new_tokens = asked ? asked : generation->new_tokens;
    int64_t max_length = length + (new_tokens ? MIN(new_tokens, INT32_MAX) : INT32_MAX);
    if (!asked && generation->max_length) max_length = MIN(max_length, generation->max_length);
    if (max_length <= length)
        return report(self->error, AUTOQ_BAD_INPUT, "the prompt has %lld tokens, and the model ends at %lld unless it "
                      "is given max_new_tokens", (long long)length, (long long)max_length);
    if (max_length > self->model->limits.memory / (int64_t)sizeof(int64_t) / self->choice.rows)
        return report(self->error, AUTOQ_TOO_LARGE, "the sizes are past a limit: %lld rows of up to %lld tokens need "
                      "more than memory_limit", (long long)self->choice.rows, (long long)max_length);
    self->choice.max_length = max_length;
    return AUTOQ_OK;
}

/* Writes a rule that bans the end tokens until there are `min_new_tokens`, and returns the word after it. */
static int64_t *ban_early_ends(const Generating *self, int64_t *words) {
    const ChoiceSettings *choice = &self->choice;
    ChoiceRule rule = {BANS_TOKENS, FROM_PROMPT_END, .first = 0, .last = self->options.min_new_tokens - 1};
    int64_t *tokens = words + WORDS_OF(ChoiceRule);
    for (const int64_t *end = choice->ends; end < choice->ends + choice->end_count; end++)
        if (*end >= 0 && *end < choice->vocabulary) tokens[rule.count++] = *end;
    if (!rule.count || !self->options.min_new_tokens) return words;
    memcpy(words, &rule, sizeof rule);
    return tokens + rule.count;
}

static int64_t padding_before(const autoq_tensor *mask, int64_t row) {
    const int64_t length = mask->shape[1], *is_real = (const int64_t *)mask->data + row * length;
    int64_t padding = 0;
    while (padding < length && !is_real[padding]) padding++;
    return padding;
}

/* The stored rules with what this call adds: a least length, and the padding that a repetition penalty skips. */
static autoq_status complete_rules(Generating *self) {
    ChoiceSettings *choice = &self->choice;
    const int64_t most_words = WORDS_OF(ChoiceRule) + choice->end_count + choice->rule_words + choice->rows;
    self->rules = malloc(most_words * sizeof(int64_t));
    if (!self->rules) return out_of_memory(self->error);
    int64_t *stored = ban_early_ends(self, self->rules), *end = stored + choice->rule_words;
    memcpy(stored, choice->rules, choice->rule_words * sizeof(int64_t));
    if (self->model->generation.padding_rule >= 0) {
        ChoiceRule *rule = (ChoiceRule *)(stored + self->model->generation.padding_rule);
        int64_t *numbers = (int64_t *)(rule + 1);
        memmove(numbers + choice->rows, numbers, (end - numbers) * sizeof(int64_t));
        for (int64_t row = 0; row < choice->rows; row++) numbers[row] = padding_before(self->prompts + START_MASK, row);
        rule->count = choice->rows;
        end += choice->rows;
    }
    choice->rules = self->rules;
    choice->rule_words = end - self->rules;
    return AUTOQ_OK;
}

/* Adds the likely cause to an error, if rows of this length are too long for the model. */
static autoq_status blame_positions(const Generating *self, autoq_status status, int64_t length) {
    const int64_t positions = self->model->generation.positions;
    if (status != AUTOQ_BAD_INPUT || !positions || length <= positions) return status;
    const autoq_error cause = *self->error;
    return report(self->error, status, "the model has %lld positions, and cannot read %lld tokens (%.400s)",
                  (long long)positions, (long long)length, cause.message);
}

static autoq_status run_start(Generating *self) {
    const Function *start = &self->model->generation.start;
    const autoq_tensor *inputs[START_INPUTS] = {self->prompts + START_IDS, self->prompts + START_MASK};
    self->started = new_outputs(start->output_count);
    if (!self->started) return out_of_memory(self->error);
    const autoq_status status = call_function(self->model, start, self->caller, inputs, self->started, self->error);
    if (status) return blame_positions(self, status, self->prompts[START_IDS].shape[1]);
    const autoq_tensor *logits = self->started + START_LOGITS, *tokens = self->started + START_STATE;
    if (logits->shape[0] != self->choice.rows || tokens->shape[0] != self->choice.rows)
        return report_check(self->error, INVALID, "a start gives no row for each prompt");
    self->choice.vocabulary = logits->shape[1];
    return AUTOQ_OK;
}

/* For a Status of the chooser or the decoder, other than DONE. */
static autoq_status report_stop(const Generating *self, int64_t status, const char *reason) {
    const long long length = self->model->engine.chooser_progress(self->chooser)->length;
    const char *why;
    switch (status) {
        case NOT_FINITE: why = "the model's numbers hold NaN or infinity"; break;
        case BAD_INDEX: why = "an index, such as a position, is out of range"; break;
        case OTHER_BRANCH: why = "the export has no program that goes on from there; README.md says why"; break;
        default: return report_check(self->error, status, reason);
    }
    report(self->error, AUTOQ_BAD_INPUT, "generation has stopped at a length of %lld, since %s", length, why);
    return blame_positions(self, AUTOQ_BAD_INPUT, length);
}

static autoq_status choose_first(Generating *self) {
    const Engine *engine = &self->model->engine;
    const autoq_tensor *logits = self->started + START_LOGITS, *tokens = self->started + START_STATE;
    char reason[REASON_BYTES] = "";
    int64_t status = engine->new_chooser(&self->choice, tokens->data, tokens->shape[1], &self->chooser, reason);
    if (status == NO_MEMORY) return out_of_memory(self->error);
    if (status) return report(self->error, AUTOQ_BAD_INPUT, "tokens cannot be chosen so: %s", reason);
    status = engine->choose_tokens(self->chooser, logits->data, logits->shape[1]);
    return status ? report_stop(self, status, reason) : AUTOQ_OK;
}

static autoq_status hand_over_state(Generating *self) {
    const int64_t count = self->model->generation.start.output_count - START_STATE;
    StateTensor *state = calloc(count, sizeof(StateTensor));
    if (!state) return out_of_memory(self->error);
    for (int64_t i = 0; i < count; i++) {
        const autoq_tensor *tensor = self->started + START_STATE + i;
        state[i] = (StateTensor){.data = tensor->data, .item_bytes = TYPES[tensor->type].bytes, .rank = tensor->rank};
        memcpy(state[i].shape, tensor->shape, sizeof tensor->shape);
        if (!tensor->data) continue; /* a counter */
        int64_t values = 1;
        for (int axis = tensor->rank - 1; axis >= 0; values *= tensor->shape[axis--]) state[i].strides[axis] = values;
        state[i].bytes = values * state[i].item_bytes;
    }
    char reason[REASON_BYTES] = "";
    const int64_t status = self->model->engine.new_decoder(state, count, &self->decoder, reason);
    free(state);
    return status ? report_check(self->error, status, reason) : AUTOQ_OK;
}

/* With one program, for as long as that is the best. Returns a Status. */
static int64_t take_steps(Generating *self, int64_t number, char reason[REASON_BYTES]) {
    enum { STEPS_AT_ONCE = 32 }; /* after which the threads are counted again, since a quota may have changed */
    const autoq_model *model = self->model;
    const Branch *branch = model->branches + number;
    BoundBranch *bound = self->caller->branches + number;
    if (!instantiate(&model->engine, branch, bound)) return NO_MEMORY;
    StepProgram program = {
        .instance = bound->instance,
        .binding = bound->binding,
        .words = branch->step,
        .word_count = branch->step_words,
        .limits = &model->limits,
        .parallel = run_with_crew,
        .thread_number = own_seat,
    };
    const Progress *progress = model->engine.chooser_progress(self->chooser);
    for (int64_t steps = 1;; steps = STEPS_AT_ONCE) {
        /* Only a step tells how much work a step is. */
        program.threads = threads_for_work(model, steps == 1 ? INT64_MAX : bound->binding->work);
        const int64_t status = model->engine.decode(self->decoder, &program, self->chooser, steps, reason);
        if (status || progress->is_finished || branch->copies_caches) return status;
    }
}

/* Whenever a program has gone as far as it can, the first that fits goes on. */
static autoq_status decode_to_the_end(Generating *self) {
    const Function *steps = &self->model->generation.steps;
    const Progress *progress = self->model->engine.chooser_progress(self->chooser);
    for (int64_t number = 0; !progress->is_finished;) {
        if (number == steps->branch_count) return report_stop(self, OTHER_BRANCH, "");
        char reason[REASON_BYTES] = "";
        const int64_t length = progress->length, status = take_steps(self, steps->first_branch + number, reason);
        if (status && status != OTHER_BRANCH) return report_stop(self, status, reason);
        number = progress->length > length ? 0 : number + 1;
    }
    return AUTOQ_OK;
}

static autoq_status read_tokens(const Generating *self, autoq_tensor **result) {
    const Engine *engine = &self->model->engine;
    const int64_t rows = self->choice.rows / self->choice.beams * self->choice.returned;
    const int64_t length = engine->chosen_length(self->chooser);
    autoq_tensor *tokens = new_outputs(1);
    if (!tokens) return out_of_memory(self->error);
    *tokens = (autoq_tensor){"tokens", AUTOQ_INT64, 2, {rows, length}, malloc(MAX(rows * length, 1) * sizeof(int64_t))};
    if (!tokens->data) {
        autoq_release(tokens);
        return out_of_memory(self->error);
    }
    engine->read_chosen(self->chooser, tokens->data, NULL, NULL);
    *result = tokens;
    return AUTOQ_OK;
}

static autoq_status generate(Generating *self, const autoq_tensor *ids, const autoq_tensor *mask,
                             autoq_tensor **tokens) {
    autoq_status status = apply_options(self);
    if (!status) status = check_prompts(self, ids, mask);
    if (!status) status = copy_prompts(self, ids, mask);
    if (!status) status = limit_length(self);
    if (!status) status = run_start(self);
    if (!status) status = complete_rules(self);
    if (!status) status = choose_first(self);
    if (!status) status = hand_over_state(self);
    if (!status) status = decode_to_the_end(self);
    return status ? status : read_tokens(self, tokens);
}
