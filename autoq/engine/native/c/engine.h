/* Runs a list of jobs on a team of threads.
 *
 * Each file in targets/ compiles this for one instruction set. It includes a tile for int8 weights first, and defines:
 *   LANES         the floats in a vector
 *   REGISTERS     how many vector registers there are
 *   DOT_PRODUCT   1 if one instruction adds four products of bytes to a 32-bit sum, else 0
 *   BAND_BYTES    how much of L2 a band of rows may take
 */
#pragma once
#include <sys/mman.h>
#include <time.h>

#include "autoq.h"
#include "ops/images.h"
#include "ops/indices.h"
#include "ops/layers.h"
#include "ops/recurrence.h"
#include "ops/tensors.h"
#include "tasks.h"

#ifndef ENGINE_BUILD
#define ENGINE_BUILD 0
#endif
const int64_t engine_build = ENGINE_BUILD;

#ifndef PACKING_ONLY
#include "checks/all.h" /* they use the constants of the jobs' own code */
#include "choice/choosing.h"

int64_t prefer_huge_pages(char *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    enum { PAGE = 4096 };
    const int64_t to_next_page = -(uintptr_t)start % PAGE;
    return madvise(start + to_next_page, (bytes - to_next_page) / PAGE * PAGE, MADV_HUGEPAGE);
#else
    return 0;
#endif
}

typedef struct {
    Team team;
    const int64_t *words, *end;
    ThreadNumber *thread_number;
    double *seconds;
} Run;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

INLINE void run_job(int64_t kind, const void *job, Worker *worker) {
#define RUN_JOB(name, function) case KIND_##name: function(job, worker); break;
    switch (kind) { JOBS(RUN_JOB) }
}

/* What each thread does. */
static void run_jobs(void *argument) {
    Run *run = argument;
    Worker worker = {.team = &run->team, .number = run->team.threads > 1 ? run->thread_number() : 0};
    worker.end = run->end;
    double *seconds = worker.number == 0 ? run->seconds : NULL;
    double started = seconds ? now() : 0;
    for (const int64_t *words = run->words; words < run->end;) {
        const Header *header = (const Header *)words;
        const int64_t *job = (const int64_t *)(header + 1);
        worker.later_jobs = job + header->words;
        run_job(header->kind, job, &worker);
        if (header->waits && !wait_for_tasks(&worker)) break;
        if (seconds) {
            const double finished = now();
            *seconds++ = finished - started;
            started = finished;
        }
        words = job + header->words;
    }
    free(worker.scratch);
}

NOINLINE int64_t run_on_team(const int64_t *words, int64_t count, int64_t threads, Parallel *parallel,
                             ThreadNumber *thread_number, double *seconds) {
    enum { MOST_THREADS = 256 }; /* their queues are on the stack */
    threads = parallel ? MAX(1, MIN(threads, MOST_THREADS)) : 1;
    Counter queues[threads];
    memset(queues, 0, sizeof queues);
    Run shared = {
        .team = {.queues = queues, .threads = threads},
        .words = words,
        .end = words + count,
        .thread_number = thread_number,
        .seconds = seconds,
    };
    if (threads > 1) parallel(run_jobs, &shared, threads, 0);
    else run_jobs(&shared);
    return shared.team.status.value;
}

int64_t run(const int64_t *words, int64_t count, int64_t threads, Parallel *parallel, ThreadNumber *thread_number,
            double *seconds) {
    return run_on_team(words, count, threads, parallel, thread_number, seconds);
}

/* After `place_jobs`. */
static int64_t run_placed(Instance *instance, int64_t threads, Parallel *parallel, ThreadNumber *thread_number,
                          double *seconds) {
    guard_slots(instance, true);
    const int64_t status =
        run_on_team(instance->words, instance->counts.words, threads, parallel, thread_number, seconds);
    guard_slots(instance, false);
    return status;
}

int64_t run_instance(Instance *instance, const Binding *binding, char *const *addresses, int64_t threads,
                     Parallel *parallel, ThreadNumber *thread_number, double *seconds) {
    place_jobs(instance, binding, addresses);
    return run_placed(instance, threads, parallel, thread_number, seconds);
}

#include "decoding/loop.h"
#endif
