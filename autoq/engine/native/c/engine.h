/* Runs a list of jobs on a team of threads. Each C file here compiles this for one instruction set, having defined:
 *   LANES, FLOAT_VECTORS   the floats in a vector, and the vectors across a float tile
 *   TILE, COLS             the integer tile's header, and its columns
 *   BAND_BYTES             how much of L2 a band of rows may take
 */
#include <sched.h>
#include <sys/mman.h>
#include <time.h>

#include "jobs.h"
#include "vector.h"

#include "activations.h"
#include "tasks.h"
#include "codes.h"
#include "epilogue.h"
#include "windows.h"
#include TILE
#include "nibbles.h"
#include "one_row.h"
#include "pack.h"
#include "multiply.h"
#include "float_multiply.h"
#include "window.h"
#include "attention.h"
#include "normalize.h"
#include "elementwise.h"
#include "select.h"

/* A job's words follow this. With `waits`, all jobs up to it are done before the next begins. */
STRUCT(Header, int64_t kind, words, waits;)

/* The threads are those of torch's OpenMP runtime, whose two functions Python looks up. */
typedef void Parallel(void (*)(void *), void *, unsigned, unsigned);
typedef struct { Team team; const int64_t *words, *end; int (*thread_number)(void); double *seconds; } Run;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

/* Returns whether all has gone well. */
static int wait_for_tasks(Worker *w) {
    if (w->done) __atomic_fetch_add(&w->team->done.value, w->done, __ATOMIC_ACQ_REL), w->done = 0;
    for (int spins = 0; peek(&w->team->done) < w->total && !peek(&w->team->status); spins++) {
        if (spins > 2000) sched_yield(); /* whoever has the last task may need this core */
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return !peek(&w->team->status);
}

static void work(void *argument) {
    Run *run = argument;
    Worker w = {.team = &run->team, .number = run->team.threads > 1 ? run->thread_number() : 0};
    double *seconds = w.number ? NULL : run->seconds, then = seconds ? now() : 0;
    for (const int64_t *words = run->words; words < run->end;) {
        const Header *header = (const Header *)words;
        const void *job = header + 1;
        switch (header->kind) {
            case MULTIPLY: multiply(job, &w); break;
            case FLOAT_MULTIPLY: float_multiply(job, &w); break;
            case WINDOW: window(job, &w); break;
            case ATTENTION: attention(job, &w); break;
            case NORMALIZE: normalize(job, &w); break;
            case FIT: fit_groups(job, &w); break;
            case MAP: map(job, &w); break;
            case SUM: sum(job, &w); break;
            case LOOKUP: lookup(job, &w); break;
            case SELECT: select_tokens(job, &w); break;
        }
        if (header->waits && !wait_for_tasks(&w)) break;
        if (seconds) *seconds = now() - then, then += *seconds++;
        words = (const int64_t *)job + header->words;
    }
    free(w.memory);
}

/* Faulting fresh memory in 4 KiB at a time can cost as much as the multiply that fills it. */
EXPORT int64_t prefer_huge_pages(char *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const int64_t before = -(uintptr_t)start % 4096;
    return madvise(start + before, (bytes - before) / 4096 * 4096, MADV_HUGEPAGE);
#else
    return 0;
#endif
}

/* Returns a Status. `seconds`, if given, receives the time that each job took. */
EXPORT int64_t run(const int64_t *words, int64_t count, int64_t threads, Parallel *parallel, int (*thread_number)(void), double *seconds) {
    threads = parallel ? MAX(1, MIN(threads, 256)) : 1;
    Counter lanes[threads];
    Run own = {{.lanes = memset(lanes, 0, sizeof lanes), .threads = threads}, words, words + count, thread_number, seconds};
    threads > 1 ? parallel(work, &own, threads, 0) : work(&own);
    return own.team.status.value;
}
