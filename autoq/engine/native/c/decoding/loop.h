/* Takes steps: binds a program to the state, finds memory for its outputs, runs it, and makes those the state. */
#pragma once
#include "origins.h"
#include "steps.h"

struct Decoder {
    int64_t count;
    HeldTensor *held;
    Origins origins;
    Owned arena, logits;

    /* Of the program that took the last step. */
    const int64_t *words;
    History *histories;
    int64_t history_count;
};

/* One step in the making. */
typedef struct {
    Decoder *decoder;
    const StepProgram *program;
    StepParts step;
    char **addresses; /* as `run_instance` takes them */
    char *reason;
} Stepping;

static int64_t refuse_step(char reason[REASON_BYTES], const char *fault) {
    snprintf(reason, REASON_BYTES, "%s", fault);
    return INVALID;
}

static void forget_histories(Decoder *self) {
    for (int64_t i = 0; i < self->history_count; i++) release_history(self->histories + i);
    free(self->histories);
    self->words = NULL;
    self->histories = NULL;
    self->history_count = 0;
}

__attribute__((cold)) int64_t free_decoder(Decoder *self) {
    if (!self) return DONE;
    forget_histories(self);
    for (int64_t i = 0; i < self->count; i++) {
        release(&self->held[i].memory);
        release(&self->held[i].spare);
    }
    release(&self->arena);
    release(&self->logits);
    free(self->origins.table);
    free(self->held);
    free(self);
    return DONE;
}

__attribute__((cold)) int64_t new_decoder(const StateTensor *state, int64_t count, Decoder **decoder,
                                          char reason[REASON_BYTES]) {
    if (count < 1 || count > MOST_STATES) return refuse_step(reason, "the state has no tensors, or too many");
    for (const StateTensor *tensor = state + 1; tensor < state + count; tensor++) {
        const bool is_known = is_below(tensor->rank, STATE_AXES + 1) && is_below(tensor->item_bytes - 1, 8);
        if (!is_known || (tensor->bytes && !has_its_values(tensor)))
            return refuse_step(reason, "a tensor of the state reaches outside its memory");
    }
    Decoder *self = calloc(1, sizeof *self);
    if (self) self->held = calloc(count, sizeof(HeldTensor));
    if (!self || !self->held) {
        free(self);
        return NO_MEMORY;
    }
    self->count = count;
    self->held[0].tensor = (StateTensor){.item_bytes = sizeof(int64_t), .rank = 2};
    for (int64_t i = 1; i < count; i++) {
        self->held[i].tensor = state[i];
        /* Any of these may turn out to be the longest cache. */
        if (state[i].rank == 4 && state[i].bytes)
            self->origins.positions = MAX(self->origins.positions, state[i].shape[TOKEN_AXIS]);
    }
    *decoder = self;
    return DONE;
}

static int64_t hold_tokens(Decoder *self, const int64_t *tokens, int64_t rows, int64_t length, int64_t stride) {
    HeldTensor *held = self->held;
    if (rows < 1 || length < 1 || rows > INT32_MAX / length) return TOO_LARGE;
    const int64_t row_bytes = length * sizeof(int64_t);
    if (!reserve(&held->memory, rows * row_bytes, 0)) return NO_MEMORY;
    for (int64_t row = 0; row < rows; row++)
        memcpy(held->memory.start + row * row_bytes, tokens + row * stride, row_bytes);
    held->tensor = (StateTensor){
        .data = held->memory.start,
        .bytes = rows * row_bytes,
        .item_bytes = sizeof(int64_t),
        .rank = 2,
        .shape = {rows, length},
        .strides = {length, 1},
    };
    return DONE;
}

/* At the sizes that are bound. Its `bytes` are its region's, from its offset on, and it has no `data`. */
static StateTensor tensor_of(const Stepping *stepping, const StepView *view, int64_t rank, int64_t item_bytes) {
    const int64_t *sizes = stepping->program->binding->sizes, offset = sizes[view->offset];
    const int64_t bytes = stepping->program->instance->regions[view->region].bytes;
    StateTensor tensor = {.item_bytes = item_bytes, .rank = rank};
    if (is_below(offset, bytes / item_bytes)) tensor.bytes = bytes - offset * item_bytes;
    for (int axis = 0; axis < rank; axis++) {
        tensor.shape[axis] = sizes[view->shape[axis]];
        tensor.strides[axis] = sizes[view->strides[axis]];
    }
    return tensor;
}

static StateTensor tensor_before(const Stepping *stepping, const Carry *carry) {
    return tensor_of(stepping, &carry->before, carry->rank, carry->item_bytes);
}

static StateTensor tensor_after(const Stepping *stepping, const Carry *carry) {
    return tensor_of(stepping, &carry->after, carry->rank, carry->item_bytes);
}

static StateTensor logits_of(const Stepping *stepping) {
    return tensor_of(stepping, &stepping->step.counts->logits, 2, sizeof(float));
}

/* Returns OTHER_BRANCH unless the program takes the state's shapes. */
static int64_t bind_state(const Stepping *stepping) {
    const Decoder *decoder = stepping->decoder;
    const StepProgram *program = stepping->program;
    for (int64_t i = 0; i < program->instance->counts.symbols; i++) {
        const SymbolSource source = stepping->step.sources[i];
        program->binding->sizes[1 + i] = decoder->held[source.state].tensor.shape[source.axis];
    }
    const int64_t status = bind_sizes(program->instance, program->binding);
    if (status) return status;
    for (int64_t i = 0; i < decoder->count; i++) {
        const Carry *carry = stepping->step.carries + i;
        const HeldTensor *held = decoder->held + i;
        if (carry->rank != held->tensor.rank || carry->item_bytes != held->tensor.item_bytes) return OTHER_BRANCH;
        if (held->is_shared && !is_cache(carry)) return OTHER_BRANCH;
        const StateTensor wanted = tensor_before(stepping, carry);
        if (!have_same_shape(&wanted, &held->tensor)) return OTHER_BRANCH;
    }
    return DONE;
}

static const char *fault_in_views(const Stepping *stepping) {
    const Decoder *decoder = stepping->decoder;
    const int64_t rows = decoder->held[0].tensor.shape[0];
    for (int64_t i = 0; i < decoder->count; i++) {
        const Carry *carry = stepping->step.carries + i;
        const StateTensor before = tensor_before(stepping, carry), after = tensor_after(stepping, carry);
        const bool starts_its_region = !stepping->program->binding->sizes[carry->before.offset];
        if (carry->before.region && !(starts_its_region && has_its_values(&before) && decoder->held[i].tensor.bytes))
            return "a step reads a state outside its memory";
        if (carry->after.region && !has_its_values(&after)) return "a step leaves a state outside its buffer";
        if (!is_cache(carry)) continue;
        const int64_t tokens = before.shape[TOKEN_AXIS];
        if (after.shape[TOKEN_AXIS] > tokens + 1 || tokens > decoder->origins.positions)
            return "a cache has more tokens than it was given";
        if (decoder->origins.table && after.shape[ROW_AXIS] != rows) return "a cache has no row for each beam";
    }
    const StateTensor logits = logits_of(stepping);
    const bool are_rows = logits.shape[0] == rows && (logits.strides[1] == 1 || logits.shape[1] == 1);
    return are_rows && has_its_values(&logits) ? NULL : "the logits have no row for each sequence";
}

/* Memory that is both an input and an output could change between a job's test of an index and its use. */
static bool extends_in_place(const Stepping *stepping, int64_t state) {
    const Instance *instance = stepping->program->instance;
    const Carry *carry = stepping->step.carries + state;
    const HeldTensor *held = stepping->decoder->held + state;
    if (!is_cache(carry) || !held->tensor.may_grow || instance->holds_tested_indices[carry->before.region]) return false;
    const StateTensor after = tensor_after(stepping, carry);
    const int64_t token_bytes = bytes_spanned(&held->tensor) / held->tensor.shape[TOKEN_AXIS];
    const int64_t bytes = instance->regions[carry->after.region].bytes;
    const bool has_tokens_first = after.strides[TOKEN_AXIS] == token_bytes / after.item_bytes;
    return has_tokens_first && have_same_strides(&held->tensor, &after) && held->tensor.bytes >= bytes;
}

static char **address_of(const Stepping *stepping, int64_t region) {
    return stepping->addresses + 1 + region - stepping->program->instance->first_input;
}

static bool find_memory(const Stepping *stepping) {
    enum { LEAST_NEW_TOKENS = 64 }; /* that a cache has room for, after it has moved */
    Decoder *decoder = stepping->decoder;
    const Memory *regions = stepping->program->instance->regions;
    for (int64_t i = 0; i < decoder->count; i++) {
        const Carry *carry = stepping->step.carries + i;
        HeldTensor *held = decoder->held + i;
        if (carry->before.region) {
            if (!lay_out(held, tensor_before(stepping, carry))) return false;
            *address_of(stepping, carry->before.region) = held->tensor.data;
        }
        if (!carry->after.region) continue;
        if (extends_in_place(stepping, i)) {
            *address_of(stepping, carry->after.region) = held->tensor.data;
            continue;
        }
        const int64_t bytes = regions[carry->after.region].bytes;
        const int64_t token_bytes = is_cache(carry) ? bytes / (held->tensor.shape[TOKEN_AXIS] + 1) : 0;
        if (!reserve(&held->spare, bytes, LEAST_NEW_TOKENS * token_bytes)) return false;
        *address_of(stepping, carry->after.region) = held->spare.start;
    }
    const int64_t logits = stepping->step.counts->logits.region;
    if (!reserve(&decoder->logits, regions[logits].bytes, 0)) return false;
    if (!reserve(&decoder->arena, stepping->program->binding->arena_bytes, 0)) return false;
    *address_of(stepping, logits) = decoder->logits.start;
    stepping->addresses[0] = decoder->arena.start;
    return !decoder->origins.table || extend_origins(&decoder->origins, decoder->origins.positions);
}

static Attention *linked_job(const Stepping *stepping, int64_t link) {
    return (Attention *)(stepping->program->instance->words + stepping->step.links[link].word);
}

/* For jobs that are placed. A history is of one program, since another may treat the state in another way. */
static int64_t attach_histories(const Stepping *stepping) {
    Decoder *decoder = stepping->decoder;
    const Origins *origins = &decoder->origins;
    const int64_t links = stepping->step.counts->links;
    if (decoder->words != stepping->program->words) {
        forget_histories(decoder);
        decoder->histories = calloc(links + 1, sizeof(History));
        if (!decoder->histories) return NO_MEMORY;
        decoder->words = stepping->program->words;
        decoder->history_count = links;
    }
    for (int64_t i = 0; i < links; i++) {
        Attention *job = linked_job(stepping, i);
        History *history = decoder->histories + i;
        const bool grows = is_cache(stepping->step.carries + stepping->step.links[i].keys);
        history->first = grows ? origins->positions + 1 - job->keys : 0;
        if (job->queries != 1 || history->first < 0 || (origins->table && job->batch != origins->rows))
            return refuse_step(stepping->reason, "an attention does not read the state that it is linked to");
        if (origins->table) history->origins = grows ? origins_at(origins, 0) : origins_of_unchanged(origins);
        history->origins_stride = grows ? origins->rows : 0;
        job->history = history;
        const int64_t status = prepare_history(job);
        if (status) return status;
    }
    return DONE;
}

static int64_t run_step(const Stepping *stepping) {
    const StepProgram *program = stepping->program;
    Instance *instance = program->instance;
    place_jobs(instance, program->binding, stepping->addresses);
    int64_t status = attach_histories(stepping);
    if (!status) status = run_placed(instance, program->threads, program->parallel, program->thread_number, NULL);
    for (int64_t i = 0; i < stepping->step.counts->links; i++) linked_job(stepping, i)->history = NULL;
    if (status) forget_histories(stepping->decoder); /* they may have seen a token that the state does not get */
    return status;
}

static void advance_state(const Stepping *stepping) {
    Decoder *decoder = stepping->decoder;
    for (int64_t i = 0; i < decoder->count; i++) {
        const Carry *carry = stepping->step.carries + i;
        HeldTensor *held = decoder->held + i;
        if (carry->change == UNCHANGED) continue;
        StateTensor next = tensor_after(stepping, carry);
        const int64_t offset = stepping->program->instance->regions[carry->after.region].bytes - next.bytes;
        if (!carry->after.region) {
            held->tensor = next;
        } else if (extends_in_place(stepping, i)) {
            next.data = held->tensor.data + offset;
            next.bytes = held->tensor.bytes - offset;
            next.may_grow = true;
            held->tensor = next;
        } else {
            move_to_spare(held, next, offset, !is_cache(carry));
        }
        held->is_shared = is_cache(carry) && decoder->origins.table;
    }
    decoder->origins.positions++;
}

/* On the tokens that the decoder holds. */
static int64_t step_once(const Stepping *stepping, Logits *logits) {
    const StepProgram *program = stepping->program;
    if (stepping->decoder->origins.table && !stepping->step.counts->serves_beams) return OTHER_BRANCH;
    int64_t status = bind_state(stepping);
    if (!status && program->limits)
        status = check_instance(program->instance, program->binding, program->limits, stepping->reason);
    if (status) return status;
    const char *fault = fault_in_views(stepping);
    if (fault) return refuse_step(stepping->reason, fault);
    if (!find_memory(stepping)) return NO_MEMORY;
    if ((status = run_step(stepping))) return status;
    advance_state(stepping);

    const StateTensor found = logits_of(stepping);
    const int64_t offset = program->binding->sizes[stepping->step.counts->logits.offset];
    *logits = (Logits){(const float *)stepping->decoder->logits.start + offset, found.shape[0], found.shape[1],
                       found.shape[0] > 1 ? found.strides[0] : found.shape[1]};
    return DONE;
}

/* The caller frees its addresses. */
static int64_t begin_stepping(Stepping *stepping) {
    const char *fault;
    const int64_t status = read_step(stepping->program, stepping->decoder->count, &stepping->step, &fault);
    if (status) return status == INVALID ? refuse_step(stepping->reason, fault) : status;
    const Program *counts = &stepping->program->instance->counts;
    stepping->addresses = calloc(1 + counts->inputs + counts->outputs, sizeof(char *));
    return stepping->addresses ? DONE : NO_MEMORY;
}

int64_t decode_step(Decoder *self, const StepProgram *program, const int64_t *tokens, int64_t rows, int64_t length,
                  Logits *logits, char reason[REASON_BYTES]) {
    if (self->origins.table) return refuse_step(reason, "beams have begun, and only their chooser can go on");
    Stepping stepping = {.decoder = self, .program = program, .reason = reason};
    int64_t status = begin_stepping(&stepping);
    if (!status) status = hold_tokens(self, tokens, rows, length, length);
    if (!status) status = step_once(&stepping, logits);
    free(stepping.addresses);
    return status;
}

static int64_t decode_token(const Stepping *stepping, Chooser *chooser) {
    Decoder *decoder = stepping->decoder;
    Origins *origins = &decoder->origins;
    const Progress *progress = chooser_progress(chooser);
    if (progress->parents && !origins->table && !start_origins(origins, progress->rows)) return NO_MEMORY;
    if (origins->table && !(progress->parents && progress->rows == origins->rows))
        return refuse_step(stepping->reason, "beams have begun, and only their chooser can go on");
    Logits logits;
    int64_t status = hold_tokens(decoder, progress->tokens, progress->rows, progress->length, progress->stride);
    if (!status) status = step_once(stepping, &logits);
    if (status) return status;
    if (logits.vocabulary != progress->vocabulary)
        return refuse_step(stepping->reason, "the logits are of another vocabulary");
    status = choose_tokens(chooser, logits.data, logits.stride);
    if (status == NOT_FINITE)
        snprintf(stepping->reason, REASON_BYTES, "no token can be chosen: a row's scores hold NaN or infinity, or rule "
                 "out every token");
    if (!status && origins->table) follow_parents(origins, progress->parents);
    return status;
}

int64_t decode(Decoder *self, const StepProgram *program, Chooser *chooser, int64_t most_steps,
               char reason[REASON_BYTES]) {
    Stepping stepping = {.decoder = self, .program = program, .reason = reason};
    reason[0] = '\0';
    int64_t status = begin_stepping(&stepping);
    for (int64_t steps = 0; !status && steps < most_steps && !chooser_progress(chooser)->is_finished; steps++)
        status = decode_token(&stepping, chooser);
    free(stepping.addresses);
    return status;
}

int64_t describe_state(const Decoder *self, StateTensor *state) {
    for (int64_t i = 0; i < self->count; i++) state[i] = self->held[i].tensor;
    return DONE;
}

int64_t read_state(const Decoder *self, int64_t number, char *to) {
    const HeldTensor *held = self->held + number;
    if (held->is_shared) gather_cache(&self->origins, &held->tensor, to);
    else if (held->tensor.bytes) memcpy(to, held->tensor.data, bytes_spanned(&held->tensor));
    return DONE;
}
