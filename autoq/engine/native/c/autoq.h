/* The engine's interface: the jobs that a caller describes, and the functions that it calls. */
#pragma once
#include "jobs/images.h"
#include "jobs/indices.h"
#include "jobs/layers.h"
#include "jobs/recurrent.h"
#include "jobs/tensors.h"
#include "program.h"

/* Every kind of job, as JOB(its struct, the function that runs it). A job's kind is its place in this list. */
#define JOBS(JOB) LAYER_JOBS(JOB) IMAGE_JOBS(JOB) TENSOR_JOBS(JOB) INDEX_JOBS(JOB) RECURRENT_JOBS(JOB)
#define JOB_KIND(name, function) KIND_##name,
#define JOB_NAME(name, function) #name " "
enum { JOBS(JOB_KIND) };
EXPORT const char job_names[] = JOBS(JOB_NAME);

/* OTHER_BRANCH says that a guard has failed, so the program is not the one for these inputs. */
ENUM(Status, DONE, NO_MEMORY, NOT_FINITE, BAD_INDEX, OTHER_BRANCH, TOO_LARGE, INVALID)

/* A hash of the sources. A stored program runs only on the build that it was made for. */
EXPORT extern const int64_t engine_build;

/* Precedes each job, whose struct takes `words` words. With `waits`, all jobs so far end before the next begins. */
STRUCT(Header, int64_t kind, words, waits;)

/* Runs the jobs in `count` words, and returns a Status. Without `parallel`, it runs them on the calling thread.
 * `seconds`, if given, receives the time that each job took. */
EXPORT int64_t run(const int64_t *words, int64_t count, int64_t threads, Parallel *parallel,
                   ThreadNumber *thread_number, double *seconds);

/* The sizes of packed weights. `group` is 0 for 8 `bits`. */
EXPORT int64_t panel_outputs(int64_t bits);
EXPORT int64_t packed_depth(int64_t inputs, int64_t bits);
EXPORT int64_t panel_bytes(int64_t depth, int64_t group, int64_t bits);

/* Fills `data` and `first_excess` from contiguous rows of weights, for input codes up to `qmax`. Returns how many steps
 * of excess there are. If any, call it again with room for them. */
EXPORT int64_t pack(const Packed *packed, const int8_t *weights, int64_t inputs, int64_t qmax);
EXPORT void unpack(const Packed *packed, int8_t *weights, int64_t inputs);

/* For packed weights that are not trusted, with the bytes that each of their arrays has room for. Returns what is wrong
 * with them, or NULL. */
typedef struct {
    int64_t data, first_excess, excess, excess_input;
} PackedBytes;
EXPORT const char *fault_in_packed(const Packed *packed, const PackedBytes *bytes);

/* For large, fresh memory: faulting it in 4 KiB at a time can cost as much as the multiply that fills it. */
EXPORT int64_t prefer_huge_pages(char *start, int64_t bytes);
