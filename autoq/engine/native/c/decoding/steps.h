/* Reads the words that describe a step, and says what is wrong with them. */
#pragma once
#include "../instance.h"
#include "decoder.h"

typedef struct {
    const Step *counts;
    const Carry *carries;
    const SymbolSource *sources;
    const AttentionLink *links;
} StepParts;

INLINE bool is_cache(const Carry *carry) { return carry->change == EXTENDED; }

static bool has_known_sizes(const Instance *instance, const StepView *view) {
    const int64_t sizes = 1 + instance->counts.symbols + instance->counts.formulas;
    bool are_known = is_below(view->offset, sizes);
    for (int axis = 0; axis < STATE_AXES; axis++)
        are_known &= is_below(view->shape[axis], sizes) && is_below(view->strides[axis], sizes);
    return are_known;
}

/* `claimed` has a flag for each region. */
static bool claim_region(bool *claimed, int64_t region, int64_t first, int64_t end) {
    if (region == NO_REGION) return true;
    if (region < first || region >= end || claimed[region]) return false;
    return claimed[region] = true;
}

static const char *fault_in_carries(const Instance *instance, const StepParts *step, bool *claimed) {
    const int64_t inputs = instance->first_input, outputs = instance->first_output, slots = instance->first_slot;
    for (const Carry *carry = step->carries; carry < step->carries + step->counts->states; carry++) {
        if (!is_below(carry->change, EXTENDED + 1)) return "a state changes in no known way";
        if (!has_known_sizes(instance, &carry->before) || !has_known_sizes(instance, &carry->after))
            return "a state has a size that its program lacks";
        if (!claim_region(claimed, carry->before.region, inputs, outputs) ||
            !claim_region(claimed, carry->after.region, outputs, slots))
            return "a state has no buffer of its own";
        if (carry->change == UNCHANGED && carry->after.region) return "a state that is unchanged is written";
        if (is_cache(carry) && (carry->rank != 4 || !carry->before.region || !carry->after.region))
            return "a cache is not a tensor of four axes that is read and written";
    }
    if (step->carries[0].change != UNCHANGED) return "a step changes its tokens";
    const StepView *logits = &step->counts->logits;
    if (!logits->region || !claim_region(claimed, logits->region, outputs, slots) || !has_known_sizes(instance, logits))
        return "the logits have no buffer of their own";
    for (int64_t region = inputs; region < slots; region++)
        if (!claimed[region]) return "one of a step's buffers is no part of the state";
    return NULL;
}

static const char *fault_in_links(const Instance *instance, const StepParts *step) {
    const AttentionLink *link = step->links, *end = link + step->counts->links;
    for (int64_t at = 0; at < instance->counts.words && link < end;) {
        const Header *header = (const Header *)(instance->stored_words + at);
        at += WORDS_OF(Header);
        if (link->word == at && header->kind == KIND_Attention && is_below(link->keys, step->counts->states)) link++;
        at += header->words;
    }
    return link < end ? "a link leads to no attention, or to no state" : NULL;
}

/* Returns DONE, NO_MEMORY, or INVALID with a `fault`. */
__attribute__((cold)) static int64_t read_step(const StepProgram *program, int64_t states, StepParts *step,
                                               const char **fault) {
    const Instance *instance = program->instance;
    const int64_t symbols = instance->counts.symbols;
    *fault = "a step's parts do not add up to its length";
    if (program->word_count < WORDS_OF(Step)) return INVALID;
    step->counts = (const Step *)program->words;
    if (step->counts->states != states || !is_below(step->counts->links, program->word_count)) return INVALID;
    const int64_t total = WORDS_OF(Step) + states * WORDS_OF(Carry) + symbols * WORDS_OF(SymbolSource) +
                          step->counts->links * WORDS_OF(AttentionLink);
    if (total != program->word_count) return INVALID;
    step->carries = (const Carry *)(step->counts + 1);
    step->sources = (const SymbolSource *)(step->carries + states);
    step->links = (const AttentionLink *)(step->sources + symbols);

    *fault = "a symbol is no axis of the state";
    for (const SymbolSource *source = step->sources; source < step->sources + symbols; source++)
        if (!is_below(source->state, states) || !is_below(source->axis, STATE_AXES)) return INVALID;
    bool *claimed = calloc(instance->region_count, sizeof(bool));
    if (!claimed) return NO_MEMORY;
    *fault = fault_in_carries(instance, step, claimed);
    free(claimed);
    if (!*fault) *fault = fault_in_links(instance, step);
    return *fault ? INVALID : DONE;
}
