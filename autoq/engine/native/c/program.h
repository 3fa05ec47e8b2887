/* A program: a list of jobs for inputs of any size, as one block of words that holds no address.
 *
 * The block is a Program, and then in this order:
 *   Formula[formulas]                  each gives one more size, from earlier ones
 *   SizeGuard[guards]
 *   int64_t[inputs + outputs + slots]  for each such region, the size that is its length in bytes
 *   int64_t[literals]                  numbers that jobs read from memory
 *   int64_t[words]                     the jobs, each after its Header
 *   Relocation[relocations]            in the order of their words
 *
 * Sizes are numbered: 0 is zero, then come the symbols, and then the formulas' results. So are the regions of memory
 * that a job may point into: 0 is none, 1 the literals, and then come the weights, inputs, outputs and slots.
 */
#pragma once
#include <stdbool.h>

#include "jobs/declare.h"

#define WORDS_OF(type) ((int64_t)(sizeof(type) / sizeof(int64_t)))

STRUCT(Program, int64_t symbols, formulas, guards, weights, inputs, outputs, slots, literals, words, relocations, work;)

/* `a` and `b` are sizes, except that a SIZE_CONSTANT is `a` itself. A quotient is floored. */
ENUM(SizeOperator, SIZE_CONSTANT, SIZE_SUM, SIZE_PRODUCT, SIZE_QUOTIENT, SIZE_MAXIMUM)
STRUCT(Formula, SizeOperator kind; int64_t a, b;)

ENUM(SizeRelation, IS_ZERO, IS_NOT_ZERO, IS_NOT_NEGATIVE, IS_NEGATIVE)
STRUCT(SizeGuard, int64_t size; SizeRelation relation;)

/* Adds a size, and the address of a region, to one of the jobs' words. */
STRUCT(Relocation, int64_t word, size, region;)

enum { NO_REGION, LITERAL_REGION, FIRST_WEIGHT_REGION };
enum { MOST_PROGRAM_WORDS = 1 << 26, MOST_SYMBOLS = 1 << 12, REASON_BYTES = 256 };

typedef struct {
    char *start;
    int64_t bytes;
} Memory;

/* The caller sets the symbols among the sizes, and `bind_sizes` all else. */
typedef struct {
    int64_t arena_bytes;
    int64_t work;         /* it takes about as long as this many int8 multiplications */
    int64_t failed_guard; /* or -1 */
    int64_t sizes[];
} Binding;

typedef struct {
    int64_t memory;     /* the most bytes in the arena and outputs together, and in a thread's scratch memory */
    bool trusts_inputs; /* an input may be a list of rows or spans, which an earlier program wrote */
} CheckLimits;

/* A program with its weights and its own copy of the jobs, for one caller at a time. */
typedef struct Instance Instance;

/* The block and the weights must outlive it. Returns DONE, NO_MEMORY, or INVALID with a `reason`. */
EXPORT int64_t new_instance(const int64_t *block, int64_t words, const Memory *weights, int64_t weight_count,
                            Instance **instance, char reason[REASON_BYTES]);
EXPORT int64_t free_instance(Instance *instance);

/* Works out the sizes, tests the guards and lays out the arena. Returns DONE, OTHER_BRANCH or TOO_LARGE. */
EXPORT int64_t bind_sizes(Instance *instance, Binding *binding);

/* After `bind_sizes`. */
EXPORT int64_t region_bytes(const Instance *instance, int64_t region);

/* Whether the jobs stay within their regions at these sizes, whatever the inputs hold. Returns DONE, or INVALID or
 * TOO_LARGE with a `reason`. */
EXPORT int64_t check_instance(Instance *instance, const Binding *binding, const CheckLimits *limits,
                              char reason[REASON_BYTES]);

typedef void Parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags); /* GOMP_parallel */
typedef int ThreadNumber(void);                                                                /* omp_get_thread_num */

/* After `bind_sizes`, as `run` does. The addresses are the arena's, the inputs' and the outputs'. */
EXPORT int64_t run_instance(Instance *instance, const Binding *binding, char *const *addresses, int64_t threads,
                            Parallel *parallel, ThreadNumber *thread_number, double *seconds);
