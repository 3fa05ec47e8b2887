/* A model that is open. */
#pragma once
#include "engines.h"

#define DEFAULT_MEMORY_LIMIT ((int64_t)1 << 34)

static const struct {
    const char *name;
    int64_t bytes;
} TYPES[] = {{"float32", 4}, {"int64", 8}, {"int32", 4}, {"bool", 1}, {"uint8", 1}, {"int8", 1}};

/* Where a program has an input's or an output's values. All but the region are the numbers of sizes. */
typedef struct {
    int64_t region, offset, shape[AUTOQ_MOST_AXES], strides[AUTOQ_MOST_AXES];
} StoredView;

/* A symbol is the size of an input's axis. The program was made for the `example`. */
typedef struct {
    int64_t input, axis, example;
} StoredSymbol;

/* The program for one branch of the model. */
typedef struct {
    const int64_t *block;
    int64_t words;
    Program counts;
    Memory *weights;
    const char **guard_texts;
    StoredSymbol *symbols;
    StoredView *inputs, *outputs;

    /* A step of generation has these in place of the four above. */
    const int64_t *step;
    int64_t step_words;
    bool copies_caches; /* on each step, so it is used only until another program fits */
} Branch;

/* What can be called. Its programs are the model's from `first_branch` on. */
typedef struct {
    int input_count, output_count;
    const autoq_tensor *inputs, *outputs;
    int64_t first_branch, branch_count;
} Function;

/* A start takes the prompts and their mask. It gives logits, and then the state that steps go on from. */
enum { START_IDS, START_MASK, START_INPUTS };
enum { START_LOGITS, START_STATE };

/* How a model generates. A count of 0 is none, and so is a token or a place of -1. */
typedef struct {
    Function start, steps;
    int64_t continues_prompts, positions;
    int64_t new_tokens, max_length; /* the default limits */
    int64_t masked_token;           /* which is padding, where no mask is given */
    int64_t serves_beams, beam_pad;
    int64_t padding_rule; /* the first word of a rule that gets each row's count of padding as its numbers */
    ChoiceSettings choice;
} Generation;

INLINE int64_t first_input_region(const Branch *branch) { return FIRST_WEIGHT_REGION + branch->counts.weights; }
INLINE int64_t size_count(const Branch *branch) { return 1 + branch->counts.symbols + branch->counts.formulas; }

typedef struct Caller Caller;

typedef struct Allocation {
    struct Allocation *next;
    char bytes[];
} Allocation;

struct autoq_model {
    autoq_info info;
    Engine engine;
    int threads;
    CheckLimits limits;
    Function forward;
    Generation generation;
    Branch *branches;
    int64_t branch_count;
    Caller *idle_callers; /* under the pool's lock */
    Memory mapping;
    Allocation *allocations;
};

INLINE char *aligned_up(char *address) { return address + -(uintptr_t)address % CACHE_LINE; }
