/* Runs each job of a program through its check. */
#pragma once
#include "../check.h"
#include "images.h"
#include "indices.h"
#include "layers.h"
#include "recurrent.h"
#include "tensors.h"

/* Makes the copy that the check sees. Returns the first relocation of the next job. */
static const Relocation *copy_job(Check *check, int64_t length, const Relocation *relocation, const int64_t *sizes) {
    const Instance *instance = check->instance;
    const Relocation *end = instance->relocations + instance->counts.relocations;
    int64_t *copy = (int64_t *)&check->job;
    for (int64_t i = 0; i < length; i++) {
        CheckedWord word = {.value = instance->stored_words[check->first_word + i]};
        if (relocation < end && relocation->word == check->first_word + i) {
            word.value = (uint64_t)word.value + sizes[relocation->size];
            const int64_t region = relocation->region;
            const bool is_null = region < instance->first_input && !instance->regions[region].start;
            word.region = is_null ? NO_REGION : region; /* as an excess is that a packing lacks */
            word.varies = relocation->size;
            relocation++;
        }
        const bool is_in_range = word.value >= 0 && word.value <= MOST_NUMBER;
        word.needs_mention = word.region || !is_in_range;
        if (word.region) copy[i] = CACHE_LINE; /* any small number but 0 */
        else copy[i] = is_in_range ? word.value : 0;
        check->words[i] = word;
    }
    return relocation;
}

CHECKING void check_jobs(Check *check, const int64_t *sizes) {
    const Instance *instance = check->instance;
    const Relocation *relocation = instance->relocations;
    for (int64_t at = 0; at < instance->counts.words; check->job_number++) {
        const Header *header = (const Header *)(instance->stored_words + at);
        check->first_word = at + WORDS_OF(Header);
        relocation = copy_job(check, header->words, relocation, sizes);
#define CHECK_JOB(name, function) \
    case KIND_##name: \
        check->job_name = #name; \
        check_##function(check, &check->job.name##_job); \
        break;
        switch (header->kind) { JOBS(CHECK_JOB) }
        for (int64_t i = 0; i < header->words; i++) {
            const CheckedWord word = check->words[i];
            if (!word.needs_mention) continue;
            char name[32];
            snprintf(name, sizeof name, "word %d", (int)i);
            if (word.region) refuse_job(check, INVALID, name, "is a pointer that its check does not mention");
            refuse_job(check, word.value < 0 ? INVALID : TOO_LARGE, name, "is not from 0 up to 2^31");
        }
        if (header->waits) check->phase++;
        at = check->first_word + header->words;
    }
}

/* By itself, so that no variable changes between the jump's two ends. */
CHECKING void check_until_refused(Check *check, const int64_t *sizes) {
    if (!setjmp(check->refused)) check_jobs(check, sizes);
}

__attribute__((cold)) int64_t check_instance(Instance *instance, const Binding *binding, const CheckLimits *limits,
                                             char reason[REASON_BYTES]) {
    int64_t bytes = binding->arena_bytes;
    for (int64_t region = instance->first_output; region < instance->first_slot; region++)
        bytes = MIN(bytes + instance->regions[region].bytes, BEYOND_ALL_LIMITS);
    if (bytes > limits->memory) {
        snprintf(reason, REASON_BYTES, "it needs %lld bytes of memory, and the limit is %lld", (long long)bytes,
                 (long long)limits->memory);
        return TOO_LARGE;
    }
    Check check = {.instance = instance, .limits = limits, .phase = 1, .reason = reason};
    check.uses = calloc(instance->region_count, sizeof(RegionUse));
    if (!check.uses) return NO_MEMORY;
    check_until_refused(&check, binding->sizes);
    for (int64_t region = 0; region < instance->region_count; region++)
        instance->holds_tested_indices[region] = check.uses[region].last_relied_on;
    free(check.uses);
    return check.status;
}
