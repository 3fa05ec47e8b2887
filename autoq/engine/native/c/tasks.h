/* Shares a job's tasks among threads.
 *
 * Every thread goes through every job. It has a lane of neighbouring tasks, and when those are gone it takes from the
 * other lanes. Threads wait for tasks to be done and never for each other, so any number of them may turn up, and one
 * that the system holds back delays nobody unless it is in the middle of a task.
 */

typedef struct { _Alignas(64) int64_t value; } Counter; /* a cache line each */

typedef struct {
    Counter done, status;
    Counter *lanes; /* the job that each is at, and below that how many of its tasks are taken */
    int64_t threads;
} Team;

typedef struct {
    Team *team;
    int64_t number, job;
    int64_t tasks, lanes_left, lane, first, count; /* of this job, and of the lane that it is taking from */
    int64_t total, done;                           /* of all jobs so far, and its own that it has not yet reported */
    char *memory;
    int64_t bytes;
} Worker;

INLINE int64_t peek(const Counter *c) { return __atomic_load_n(&c->value, __ATOMIC_ACQUIRE); }
static void fail(Worker *w, int64_t status) { __atomic_store_n(&w->team->status.value, status, __ATOMIC_RELEASE); }

INLINE void enter_lane(Worker *w, int64_t lane) {
    const int64_t lanes = MIN(w->team->threads, w->tasks);
    w->lane = lane % lanes, w->first = w->lane * w->tasks / lanes, w->count = (w->lane + 1) * w->tasks / lanes - w->first;
}

/* Starts on a job. Returns `bytes` of this thread's own, which hold anything. */
APART void *begin(Worker *w, int64_t tasks, int64_t bytes) {
    w->job++, w->tasks = tasks, w->total += tasks, w->lanes_left = MIN(w->team->threads, tasks);
    if (tasks) enter_lane(w, w->number);
    if (bytes > w->bytes) {
        free(w->memory);
        w->bytes = round_up(bytes, 64);
        if (!(w->memory = aligned_alloc(64, w->bytes))) fail(w, NO_MEMORY), w->bytes = w->lanes_left = 0;
    }
    return w->memory;
}

/* The next task, or -1. */
APART int64_t take(Worker *w) {
    while (w->lanes_left) {
        Counter *lane = w->team->lanes + w->lane;
        int64_t seen = peek(lane);
        const int64_t taken = MAX(seen - (w->job << 32), 0);
        if (taken >= w->count) w->lanes_left--, enter_lane(w, w->lane + 1);
        else if (__atomic_compare_exchange_n(&lane->value, &seen, (w->job << 32) + taken + 1, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return w->done++, w->first + taken;
    }
    return -1;
}

#define TASKS(task, w) for (int64_t task; (task = take(w)) >= 0;)

INLINE int64_t count_of(const Rows *rows) { return rows->chosen ? rows->chosen[0] : rows->count; }
INLINE int64_t row_at(const Rows *rows, int64_t place) { return rows->chosen ? rows->chosen[1 + place] : place; }

/* How many rows of `width` values make a task: enough to be worth taking, in a few tasks for each thread. */
INLINE int64_t rows_in_a_task(const Worker *w, int64_t rows, int64_t width) {
    return MAX(divide_up(2048, width), divide_up(rows, 4 * w->team->threads));
}
