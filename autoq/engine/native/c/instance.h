/* Turns the block of program.h into jobs that can run: its structure, its sizes and its addresses. */
#pragma once
#include <stdio.h>

#include "autoq.h"
#include "compiler.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

enum { SLOT_STAGGER = 5 * CACHE_LINE }; /* slots that started at one place in a page would compete for cache sets */

struct Instance {
    Program counts;
    const Formula *formulas;
    const SizeGuard *guards;
    const int64_t *region_sizes, *literals, *stored_words;
    const Relocation *relocations;

    int64_t first_input, first_output, first_slot, region_count;
    Memory *regions;
    int64_t *slot_offsets;
    int64_t *words;
    Relocation *varying; /* those relocations that can differ between calls */
    int64_t varying_count;
    bool *holds_sound_weights; /* for each word, whether it starts a Packed whose contents have been checked */
    bool *holds_tested_indices; /* for each region, whether the last check found a job that needs it to stay the same */
};

/* Returns what is wrong with the counts, or NULL. */
static const char *find_sections(Instance *self, const int64_t *block, int64_t words) {
    if (words < WORDS_OF(Program) || words > MOST_PROGRAM_WORDS) return "its length is out of range";
    for (int64_t i = 0; i < WORDS_OF(Program); i++)
        if (block[i] < 0 || block[i] > MOST_PROGRAM_WORDS) return "one of its counts is out of range";
    memcpy(&self->counts, block, sizeof(Program));
    const Program *counts = &self->counts;
    if (counts->symbols > MOST_SYMBOLS) return "it has too many symbols";
    const int64_t sized_regions = counts->inputs + counts->outputs + counts->slots;
    const int64_t total = WORDS_OF(Program) + counts->formulas * WORDS_OF(Formula) +
                          counts->guards * WORDS_OF(SizeGuard) + sized_regions + counts->literals + counts->words +
                          counts->relocations * WORDS_OF(Relocation);
    if (total != words) return "its parts do not add up to its length";
    self->formulas = (const Formula *)(block + WORDS_OF(Program));
    self->guards = (const SizeGuard *)(self->formulas + counts->formulas);
    self->region_sizes = (const int64_t *)(self->guards + counts->guards);
    self->literals = self->region_sizes + sized_regions;
    self->stored_words = self->literals + counts->literals;
    self->relocations = (const Relocation *)(self->stored_words + counts->words);
    self->first_input = FIRST_WEIGHT_REGION + counts->weights;
    self->first_output = self->first_input + counts->inputs;
    self->first_slot = self->first_output + counts->outputs;
    self->region_count = self->first_slot + counts->slots;
    return NULL;
}

INLINE bool is_below(int64_t number, int64_t count) { return number >= 0 && number < count; }

static const char *fault_in_numbering(const Instance *self) {
    const Program *counts = &self->counts;
    int64_t sizes = 1 + counts->symbols;
    for (int64_t i = 0; i < counts->formulas; i++, sizes++) {
        const Formula formula = self->formulas[i];
        if (!is_below(formula.kind, SIZE_MAXIMUM + 1)) return "a formula is of no known kind";
        if (formula.kind != SIZE_CONSTANT && !(is_below(formula.a, sizes) && is_below(formula.b, sizes)))
            return "a formula needs a size that does not precede it";
    }
    for (int64_t i = 0; i < counts->guards; i++)
        if (!is_below(self->guards[i].size, sizes) || !is_below(self->guards[i].relation, IS_NEGATIVE + 1))
            return "a guard is out of range";
    for (int64_t i = 0; i < self->region_count - self->first_input; i++)
        if (!is_below(self->region_sizes[i], sizes)) return "a buffer has no size";
    if (!is_below(counts->work, sizes)) return "its work has no size";
    for (int64_t i = 0, last_word = -1; i < counts->relocations; last_word = self->relocations[i++].word) {
        const Relocation relocation = self->relocations[i];
        if (relocation.word <= last_word || relocation.word >= counts->words) return "a relocation is out of order";
        if (!is_below(relocation.size, sizes) || !is_below(relocation.region, self->region_count))
            return "a relocation is out of range";
    }
    return NULL;
}

static const char *fault_in_headers(const Instance *self) {
#define JOB_WORDS(name, function) WORDS_OF(name),
    static const int64_t job_words[] = {JOBS(JOB_WORDS)};
    const Relocation *relocation = self->relocations, *end = relocation + self->counts.relocations;
    for (int64_t at = 0; at < self->counts.words;) {
        const Header *header = (const Header *)(self->stored_words + at);
        at += WORDS_OF(Header);
        if (at > self->counts.words) return "its last job is cut short";
        if (!is_below(header->kind, LENGTH(job_words))) return "a job is of no known kind";
        if (header->words != job_words[header->kind]) return "a job has the wrong length";
        if (relocation < end && relocation->word < at) return "a job's header is relocated";
        at += header->words;
        if (at > self->counts.words) return "its last job is cut short";
        while (relocation < end && relocation->word < at) relocation++;
    }
    return NULL;
}

/* It wraps, since only `check_instance` knows whether the result makes sense. */
INLINE void relocate(Instance *self, Relocation relocation, int64_t size) {
    const uint64_t address = (uintptr_t)self->regions[relocation.region].start;
    self->words[relocation.word] = (uint64_t)self->stored_words[relocation.word] + size + address;
}

__attribute__((cold)) int64_t free_instance(Instance *self) {
    if (!self) return DONE;
    free(self->regions);
    free(self->slot_offsets);
    free(self->words);
    free(self->varying);
    free(self->holds_sound_weights);
    free(self->holds_tested_indices);
    free(self);
    return DONE;
}

__attribute__((cold)) int64_t new_instance(const int64_t *block, int64_t words, const Memory *weights,
                                           int64_t weight_count, Instance **instance, char reason[REASON_BYTES]) {
    Instance parsed = {0};
    const char *fault = find_sections(&parsed, block, words);
    if (!fault && parsed.counts.weights != weight_count) fault = "it is given another number of weights";
    if (!fault) fault = fault_in_numbering(&parsed);
    if (!fault) fault = fault_in_headers(&parsed);
    if (fault) {
        snprintf(reason, REASON_BYTES, "%s", fault);
        return INVALID;
    }

    Instance *self = malloc(sizeof *self);
    if (!self) return NO_MEMORY;
    *self = parsed;
    const Program *counts = &self->counts;
    self->regions = calloc(self->region_count, sizeof(Memory));
    self->slot_offsets = calloc(counts->slots + 1, sizeof(int64_t));
    self->words = calloc(counts->words + 1, sizeof(int64_t));
    self->varying = calloc(counts->relocations + 1, sizeof(Relocation));
    self->holds_sound_weights = calloc(counts->words + 1, sizeof(bool));
    self->holds_tested_indices = calloc(self->region_count, sizeof(bool));
    if (!(self->regions && self->slot_offsets && self->words && self->varying && self->holds_sound_weights &&
          self->holds_tested_indices)) {
        free_instance(self);
        return NO_MEMORY;
    }
    self->regions[LITERAL_REGION] = (Memory){(char *)self->literals, counts->literals * sizeof(int64_t)};
    for (int64_t i = 0; i < weight_count; i++) self->regions[FIRST_WEIGHT_REGION + i] = weights[i];
    memcpy(self->words, self->stored_words, counts->words * sizeof(int64_t));
    for (int64_t i = 0; i < counts->relocations; i++) {
        const Relocation relocation = self->relocations[i];
        const bool varies = relocation.size || relocation.region >= self->first_input;
        if (varies) self->varying[self->varying_count++] = relocation;
        else relocate(self, relocation, 0);
    }
    *instance = self;
    return DONE;
}

/* Returns DONE, OTHER_BRANCH for a division by zero, or TOO_LARGE. */
INLINE int64_t evaluate_formula(Formula formula, const int64_t *sizes, int64_t *result) {
    *result = formula.a;
    if (formula.kind == SIZE_CONSTANT) return DONE;
    const int64_t a = sizes[formula.a], b = sizes[formula.b];
    switch (formula.kind) {
        case SIZE_SUM: return __builtin_add_overflow(a, b, result) ? TOO_LARGE : DONE;
        case SIZE_PRODUCT: return __builtin_mul_overflow(a, b, result) ? TOO_LARGE : DONE;
        case SIZE_MAXIMUM: *result = MAX(a, b); return DONE;
    }
    if (b == 0) return OTHER_BRANCH;
    if (a == INT64_MIN) return TOO_LARGE;
    *result = a / b - (a % b != 0 && (a < 0) != (b < 0));
    return DONE;
}

INLINE bool guard_holds(SizeGuard guard, const int64_t *sizes) {
    const int64_t size = sizes[guard.size];
    switch (guard.relation) {
        case IS_ZERO: return size == 0;
        case IS_NOT_ZERO: return size != 0;
        case IS_NOT_NEGATIVE: return size >= 0;
        default: return size < 0;
    }
}

static int64_t lay_out_regions(Instance *self, Binding *binding) {
    const int64_t most_bytes = (int64_t)1 << 46; /* no machine has more, and sums of such sizes cannot overflow */
    int64_t end = 0;
    for (int64_t region = self->first_input; region < self->region_count; region++) {
        const int64_t bytes = binding->sizes[self->region_sizes[region - self->first_input]];
        if (bytes < 0) return OTHER_BRANCH;
        if (bytes > most_bytes || end > most_bytes) return TOO_LARGE;
        self->regions[region].bytes = bytes;
        if (region >= self->first_slot) {
            self->slot_offsets[region - self->first_slot] = end;
            end += round_up(bytes, CACHE_LINE) + SLOT_STAGGER;
        }
    }
    binding->arena_bytes = end;
    binding->work = binding->sizes[self->counts.work];
    return DONE;
}

int64_t bind_sizes(Instance *self, Binding *binding) {
    int64_t *sizes = binding->sizes, *results = sizes + 1 + self->counts.symbols;
    int64_t status = DONE, known = 0;
    sizes[0] = 0;
    while (known < self->counts.formulas && !(status = evaluate_formula(self->formulas[known], sizes, results + known)))
        known++;
    /* A guard that can be tested says best what is wrong, and its formulas come first. */
    for (int64_t i = 0; i < self->counts.guards; i++) {
        if (sizes + self->guards[i].size < results + known && !guard_holds(self->guards[i], sizes)) {
            binding->failed_guard = i;
            return OTHER_BRANCH;
        }
    }
    binding->failed_guard = -1;
    return status ? status : lay_out_regions(self, binding);
}

int64_t region_bytes(const Instance *self, int64_t region) { return self->regions[region].bytes; }

/* So that AddressSanitizer sees a job leave its slot. */
static void guard_slots(const Instance *self, bool on) {
#ifdef __SANITIZE_ADDRESS__
    for (int64_t region = self->first_slot; region < self->region_count; region++) {
        const Memory slot = self->regions[region];
        (on ? __asan_poison_memory_region : __asan_unpoison_memory_region)(slot.start + slot.bytes, SLOT_STAGGER);
    }
#endif
}

static void place_jobs(Instance *self, const Binding *binding, char *const *addresses) {
    for (int64_t region = self->first_input; region < self->first_slot; region++)
        self->regions[region].start = addresses[1 + region - self->first_input];
    for (int64_t slot = 0; slot < self->counts.slots; slot++)
        self->regions[self->first_slot + slot].start = addresses[0] + self->slot_offsets[slot];
    for (int64_t i = 0; i < self->varying_count; i++)
        relocate(self, self->varying[i], binding->sizes[self->varying[i].size]);
}
