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
#include "ops/attention.h"
#include "ops/float_multiply.h"
#include "ops/lookup.h"
#include "ops/map.h"
#include "ops/multiply.h"
#include "ops/normalize.h"
#include "ops/select.h"
#include "ops/sum.h"
#include "ops/window.h"
#include "tasks.h"
#include "tiles/nibbles.h"

static const Tile *tile_for(int64_t group) { return group ? &NIBBLE_TILE : &INT8_TILE; }

int64_t panel_outputs(int64_t group) { return tile_for(group)->columns; }
int64_t packed_depth(int64_t inputs, int64_t group) { return round_up(inputs, tile_for(group)->depth_step); }
int64_t panel_bytes(int64_t depth, int64_t group) { return tile_for(group)->panel_bytes(depth, group); }

int64_t pack(const Packed *packed, const int8_t *weights, int64_t inputs, int64_t qmax) {
    const Tile *tile = tile_for(packed->group);
    const int64_t panels = divide_up(packed->outputs, tile->columns);
    packed->first_excess[0] = 0;
    for (int64_t number = 0; number < panels; number++) {
        memset(panel_at(packed, number), 0, packed->bytes);
        const int64_t excess = tile->pack_panel(packed, number, weights, inputs, qmax);
        packed->first_excess[number + 1] = packed->first_excess[number] + excess;
    }
    return packed->first_excess[panels];
}

void unpack(const Packed *packed, int8_t *weights, int64_t inputs) {
    const Tile *tile = tile_for(packed->group);
    for (int64_t output = 0; output < packed->outputs; output++) tile->unpack_output(packed, output, weights, inputs);
}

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
    switch (kind) {
        case MULTIPLY: multiply(job, tile_for(((const Multiply *)job)->weights.group), worker); break;
        case FLOAT_MULTIPLY: float_multiply(job, worker); break;
        case WINDOW: window(job, worker); break;
        case ATTENTION: attention(job, worker); break;
        case NORMALIZE: normalize(job, worker); break;
        case FIT: fit_groups(job, worker); break;
        case MAP: map(job, worker); break;
        case SUM: sum(job, worker); break;
        case LOOKUP: lookup(job, worker); break;
        case SELECT: select_tokens(job, worker); break;
    }
}

/* What each thread does. */
static void run_jobs(void *argument) {
    Run *run = argument;
    Worker worker = {.team = &run->team, .number = run->team.threads > 1 ? run->thread_number() : 0};
    double *seconds = worker.number == 0 ? run->seconds : NULL;
    double started = seconds ? now() : 0;
    for (const int64_t *words = run->words; words < run->end;) {
        const Header *header = (const Header *)words;
        const int64_t *job = (const int64_t *)(header + 1);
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

int64_t run(const int64_t *words, int64_t count, int64_t threads, Parallel *parallel, ThreadNumber *thread_number,
            double *seconds) {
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
