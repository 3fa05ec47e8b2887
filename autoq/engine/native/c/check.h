/* What a job's check is written in. A check says which memory its job reads and writes, and what else the job assumes.
 * It runs before a program from a file first runs at given sizes. The job that `function` runs is checked by
 * `check_<function>`, in checks/, so a job without a check does not compile.
 *
 * A check is given a copy of its job. Every number in it is from 0 up to 2^31, and a pointer tells only whether it is
 * NULL. The job is refused if it has a pointer, or a number outside that range, that its check does not mention.
 * A failure leaves the check at once, so what follows a REQUIRE can rely on it.
 *
 *   READS(pointer, bytes of an item, {count, stride}, ...)   at all these indices; strides count items
 *   MAY_READ, WRITES                                         the same, for a pointer that may be NULL; for an output
 *   REQUIRE(condition)
 *   ANY_VALUE(field)         for a double, a 64-bit constant, or whatever else never decides an address or a loop
 *   SIGNED(number)           gives a number that may be as low as -2^31, such as a stride that runs backwards
 *   LOOPS(count, ...)        for nested loops that are longer than any one access
 *   NEEDS_SCRATCH(bytes)     for scratch memory that can be far larger than what the job reads and writes
 *   times(a, b)              a product that cannot overflow
 *
 * An index that comes from data must be tested by the job itself, unless it is in a list that a job has worked out:
 *   WRITES_LIST, READS_LIST(pointer, ListKind, entries, bound)
 * If it tests an index and later reads it again, no job may write there meanwhile: STAYS_THE_SAME(pointer).
 * A list's region is written in no other way from its phase on, since a thread that lags still reads it.
 */
#pragma once
#include <setjmp.h>

#include "instance.h"

#define JOB_MEMBER(name, function) name name##_job;
typedef union {
    JOBS(JOB_MEMBER)
} AnyJob;

typedef enum {
    NO_LIST,
    ROW_LIST,  /* a count of at most `entries`, and then that many numbers below `bound` */
    SPAN_LIST, /* `entries` pairs, each with 0 <= start <= stop <= `bound` */
} ListKind;

/* What the jobs so far have done to a region. */
typedef struct {
    int64_t last_written, last_relied_on; /* phases, from 1 */
    ListKind list;
    int64_t offset, entries, bound;
} RegionUse;

typedef struct {
    int64_t value;  /* for a pointer, its offset in its region */
    int64_t region;
    bool varies, needs_mention;
} CheckedWord;

typedef struct {
    Instance *instance;
    const CheckLimits *limits;
    RegionUse *uses;
    int64_t phase, job_number, first_word;
    const char *job_name;
    AnyJob job;
    CheckedWord words[WORDS_OF(AnyJob)];
    char *reason;
    int64_t status;
    jmp_buf refused;
} Check;

typedef struct {
    int64_t count, stride;
} CheckedAxis;

typedef enum { IS_READ, MAY_BE_READ, IS_WRITTEN } CheckedAccess;

#define CHECKING static __attribute__((cold, noinline, unused))
#define MOST_NUMBER ((int64_t)INT32_MAX)
#define BEYOND_ALL_LIMITS ((int64_t)1 << 56)

enum { STEPS_PER_BYTE = 64 }; /* how much longer than the limit on memory a job's loops may be */

CHECKING __attribute__((noreturn)) void refuse_job(Check *check, int64_t status, const char *what, const char *why) {
    snprintf(check->reason, REASON_BYTES, "job %lld (%s): %s %s", (long long)check->job_number, check->job_name, what,
             why);
    check->status = status;
    longjmp(check->refused, 1);
}

/* For numbers that are not negative. */
CHECKING int64_t times(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? BEYOND_ALL_LIMITS : MIN(product, BEYOND_ALL_LIMITS);
}

INLINE CheckedWord *checked_word(Check *check, const void *field) {
    return check->words + ((const int64_t *)field - (const int64_t *)&check->job);
}

CHECKING void allow_any_value(Check *check, const void *field, int64_t bytes) {
    for (int64_t i = 0; i < bytes / (int64_t)sizeof(int64_t); i++) checked_word(check, field)[i].needs_mention = false;
}

CHECKING int64_t signed_number(Check *check, const int64_t *field, const char *name) {
    CheckedWord *word = checked_word(check, field);
    if (word->region || word->value < -MOST_NUMBER || word->value > MOST_NUMBER)
        refuse_job(check, INVALID, name, "is out of range");
    word->needs_mention = false;
    return word->value;
}

/* An empty loop counts as one step, since the loops around it still run. */
CHECKING void limit_loops(Check *check, const char *name, const int64_t *counts, int rank) {
    int64_t steps = 1;
    for (int i = 0; i < rank; i++) steps = times(steps, MAX(counts[i], 1));
    if (steps > times(check->limits->memory, STEPS_PER_BYTE) || steps == BEYOND_ALL_LIMITS)
        refuse_job(check, TOO_LARGE, name, "takes too many steps");
}

CHECKING void check_access(Check *check, CheckedAccess access, const void *field, const char *name, int64_t item_bytes,
                           const CheckedAxis *axes, int rank) {
    int64_t items = 1, steps = 1, ahead = 0, behind = 0;
    for (int i = 0; i < rank; i++) {
        if (axes[i].count < 0) refuse_job(check, INVALID, name, "has a negative size");
        items = times(items, axes[i].count);
        steps = times(steps, MAX(axes[i].count, 1));
        const int64_t reach = times(times(MAX(axes[i].count - 1, 0), llabs(axes[i].stride)), item_bytes);
        if (axes[i].stride < 0) behind += reach;
        else ahead += reach;
    }
    limit_loops(check, name, &steps, 1);
    if (ahead + behind >= BEYOND_ALL_LIMITS) refuse_job(check, INVALID, name, "reaches too far");

    CheckedWord *word = checked_word(check, field);
    if (!word->region) {
        if (word->value || access != MAY_BE_READ) refuse_job(check, INVALID, name, "points to no buffer");
        return;
    }
    word->needs_mention = false;
    const Instance *instance = check->instance;
    const int64_t offset = word->value, bytes = instance->regions[word->region].bytes;
    /* An empty view may start past its buffer's end. */
    const bool is_within = items ? offset >= behind && offset <= bytes - ahead - item_bytes
                                 : offset >= 0 && offset < BEYOND_ALL_LIMITS;
    if (!is_within) refuse_job(check, INVALID, name, "reaches outside its buffer");
    if (item_bytes < 1 || offset % MIN(item_bytes & -item_bytes, 8)) refuse_job(check, INVALID, name, "is not aligned");
    if (access != IS_WRITTEN) return;

    RegionUse *use = check->uses + word->region;
    if (word->region < instance->first_output) refuse_job(check, INVALID, name, "writes to an input or a weight");
    if (use->list) refuse_job(check, INVALID, name, "overwrites a list of rows or spans");
    if (use->last_relied_on == check->phase) refuse_job(check, INVALID, name, "overwrites indices that are in use");
    if (times(items, item_bytes) > bytes) refuse_job(check, INVALID, name, "writes more than its buffer holds");
    if (items > MOST_NUMBER) refuse_job(check, TOO_LARGE, name, "has 2^31 values or more");
    use->last_written = check->phase;
}

CHECKING void check_list(Check *check, CheckedAccess access, const void *field, const char *name, ListKind kind,
                         int64_t entries, int64_t bound) {
    const CheckedWord *word = checked_word(check, field);
    RegionUse *use = check->uses + word->region;
    const bool is_written_in_this_phase = use->last_written == check->phase;
    const CheckedAxis words = {kind == ROW_LIST ? 1 + entries : 2 * entries, 1};
    check_access(check, access, field, name, sizeof(int64_t), &words, 1);
    if (is_written_in_this_phase) refuse_job(check, INVALID, name, "is used while it is written");
    if (access == IS_WRITTEN) {
        *use = (RegionUse){check->phase, use->last_relied_on, kind, word->value, entries, bound};
        return;
    }
    const Instance *instance = check->instance;
    const bool is_input = word->region >= instance->first_input && word->region < instance->first_output;
    if (is_input && check->limits->trusts_inputs) return;
    if (use->list != kind || use->offset != word->value || use->entries != entries || use->bound > bound)
        refuse_job(check, INVALID, name, "is not a list that an earlier job made for these sizes");
}

CHECKING void forbid_writes(Check *check, const void *field, const char *name) {
    RegionUse *use = check->uses + checked_word(check, field)->region;
    if (use->last_written == check->phase) refuse_job(check, INVALID, name, "is used while it is written");
    use->last_relied_on = check->phase;
}

/* Where a pointer into a weight points, for a check of what is there. Its extent is the caller's to check. */
CHECKING Memory weight_behind(Check *check, const void *field, const char *name) {
    CheckedWord *word = checked_word(check, field);
    if (!word->region && !word->value && !word->varies) return (Memory){0};
    const Memory region = check->instance->regions[word->region];
    const bool is_weight = word->region >= FIRST_WEIGHT_REGION && word->region < check->instance->first_input;
    if (!is_weight || word->varies || word->value < 0 || word->value > region.bytes)
        refuse_job(check, INVALID, name, "is not in a weight");
    word->needs_mention = false;
    return (Memory){region.start + word->value, region.bytes - word->value};
}

#define ARRAY_OF(type, ...) (const type[]){__VA_ARGS__}, sizeof((const type[]){__VA_ARGS__}) / sizeof(type)
#define ACCESS(access, field, name, item_bytes, ...) \
    check_access(check, access, &(field), name, item_bytes, ARRAY_OF(CheckedAxis, __VA_ARGS__))

#define READS(field, item_bytes, ...) ACCESS(IS_READ, field, #field, item_bytes, __VA_ARGS__)
#define MAY_READ(field, item_bytes, ...) ACCESS(MAY_BE_READ, field, #field, item_bytes, __VA_ARGS__)
#define WRITES(field, item_bytes, ...) ACCESS(IS_WRITTEN, field, #field, item_bytes, __VA_ARGS__)
#define READS_LIST(field, kind, entries, bound) check_list(check, IS_READ, &(field), #field, kind, entries, bound)
#define WRITES_LIST(field, kind, entries, bound) check_list(check, IS_WRITTEN, &(field), #field, kind, entries, bound)
#define STAYS_THE_SAME(field) forbid_writes(check, &(field), #field)
#define REQUIRE(condition) ((condition) ? (void)0 : refuse_job(check, INVALID, "it needs", #condition))
#define ANY_VALUE(field) allow_any_value(check, &(field), sizeof(field))
#define SIGNED(field) signed_number(check, &(field), #field)
#define LOOPS(...) limit_loops(check, "it", ARRAY_OF(int64_t, __VA_ARGS__))
#define NEEDS_SCRATCH(bytes) \
    ((bytes) <= check->limits->memory ? (void)0 : refuse_job(check, TOO_LARGE, "it", "needs too much scratch memory"))
