/* Shares a job's tasks among threads.
 *
 * Every thread goes through every job. It has a queue of neighbouring tasks, and when those are gone it steals from the
 * other queues. Threads wait for tasks to be done and never for each other, so any number of them may turn up, and one
 * that the system holds back delays nobody unless it is in the middle of a task.
 */
#pragma once
#include <sched.h>

#include "autoq.h"
#include "compiler.h"

typedef struct {
    _Alignas(CACHE_LINE) int64_t value;
} Counter;

typedef struct {
    Counter done, status;
    Counter *queues; /* in the high half the job that each is at, and in the low half how many of its tasks are taken */
    int64_t threads;
} Team;

/* One thread's state. */
typedef struct {
    Team *team;
    int64_t number;
    int64_t job, tasks, queues_left;     /* of the current job */
    int64_t queue, first_task, length;   /* of the queue that it is taking from */
    int64_t tasks_so_far, unreported;    /* of all jobs, and those that it has done but not yet added to the team's */
    const int64_t *later_jobs, *end;     /* the words after the current job's, which only prefetches may follow */
    const int8_t *wanted, *wanted_end;   /* weights that a later job will read, which it fetches while it waits */
    char *scratch;
    int64_t scratch_bytes;
} Worker;

INLINE int64_t read_counter(const Counter *counter) { return __atomic_load_n(&counter->value, __ATOMIC_ACQUIRE); }

/* The run ends at the next wait. */
INLINE void fail(Worker *worker, int64_t status) {
    __atomic_store_n(&worker->team->status.value, status, __ATOMIC_RELEASE);
}

INLINE void enter_queue(Worker *worker, int64_t queue) {
    const int64_t queues = MIN(worker->team->threads, worker->tasks);
    worker->queue = queue % queues;
    worker->first_task = worker->queue * worker->tasks / queues;
    worker->length = (worker->queue + 1) * worker->tasks / queues - worker->first_task;
}

/* For a job that has work, every thread calls this once, with the same `tasks`. Returns `bytes` of the thread's own,
 * uninitialized. If memory has run out it returns NULL, and the thread gets no task. */
NOINLINE void *begin_job(Worker *worker, int64_t tasks, int64_t bytes) {
    worker->job++;
    worker->tasks = tasks;
    worker->tasks_so_far += tasks;
    worker->queues_left = MIN(worker->team->threads, tasks);
    if (tasks) enter_queue(worker, worker->number);
    if (bytes > worker->scratch_bytes) {
        free(worker->scratch);
        worker->scratch_bytes = round_up(bytes, CACHE_LINE);
        worker->scratch = aligned_alloc(CACHE_LINE, worker->scratch_bytes);
        if (!worker->scratch) {
            fail(worker, NO_MEMORY);
            worker->scratch_bytes = 0;
            worker->queues_left = 0;
        }
    }
    return worker->scratch;
}

/* Or -1, when all are taken. */
NOINLINE int64_t next_task(Worker *worker) {
    const int64_t none_taken = worker->job << 32;
    while (worker->queues_left) {
        Counter *queue = worker->team->queues + worker->queue;
        int64_t state = read_counter(queue);
        const int64_t taken = MAX(state - none_taken, 0);
        if (taken >= worker->length) {
            worker->queues_left--;
            enter_queue(worker, worker->queue + 1);
            continue;
        }
        const int64_t one_more = none_taken + taken + 1;
        if (__atomic_compare_exchange_n(&queue->value, &state, one_more, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
            worker->unreported++;
            return worker->first_task + taken;
        }
    }
    return -1;
}

#define FOR_EACH_TASK(task, worker) for (int64_t task; (task = next_task(worker)) >= 0;)

/* A few lines at a time, so that the end of the wait is soon noticed. */
INLINE void prefetch_wanted(Worker *worker) {
    enum { LINES_IN_A_SPIN = 8 };
    if (worker->wanted >= worker->wanted_end) return;
    UNROLLED(line, LINES_IN_A_SPIN) prefetch_to_l2(worker->wanted + line * CACHE_LINE);
    worker->wanted += LINES_IN_A_SPIN * CACHE_LINE;
}

/* Until every task of every job so far is done. Returns whether all has gone well. */
INLINE bool wait_for_tasks(Worker *worker) {
    enum { SPINS_BEFORE_YIELDING = 2000 }; /* whoever has the last task may need this core */
    Team *team = worker->team;
    if (worker->unreported) __atomic_fetch_add(&team->done.value, worker->unreported, __ATOMIC_ACQ_REL);
    worker->unreported = 0;
    for (int64_t spins = 0; read_counter(&team->done) < worker->tasks_so_far && !read_counter(&team->status); spins++) {
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
        prefetch_wanted(worker);
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return !read_counter(&team->status);
}

INLINE int64_t count_of(const Rows *rows) { return rows->chosen ? rows->chosen[0] : rows->count; }
INLINE int64_t row_at(const Rows *rows, int64_t place) { return rows->chosen ? rows->chosen[1 + place] : place; }

/* How many rows of `width` values make a task: enough to be worth taking, in a few tasks for each thread. */
INLINE int64_t rows_in_a_task(const Worker *worker, int64_t rows, int64_t width) {
    enum { LEAST_VALUES = 2048, TASKS_PER_THREAD = 4 };
    return MAX(divide_up(LEAST_VALUES, MAX(width, 1)), divide_up(rows, TASKS_PER_THREAD * worker->team->threads));
}
