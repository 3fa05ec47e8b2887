/* One pool of threads for all models and callers. A caller starts on its jobs at once and offers seats in its crew,
 * which idle threads take. The engine copes with any number of them turning up, so no caller waits for a thread. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "../compiler.h"
#include "quota.h"

enum {
    MOST_POOL_THREADS = 255,
    THREAD_STACK_BYTES = 1 << 20,
    SPIN_NANOSECONDS = 200000,      /* after a call, so that the next of a series need not wake the thread */
    QUOTA_NANOSECONDS = 1000000000, /* for which a reading of the quota is used */
};

/* Where a thread may run. */
typedef struct {
    int count;
#ifdef __linux__
    cpu_set_t set; /* empty if it is not known */
#endif
} Affinity;

typedef struct Crew {
    void (*work)(void *);
    void *argument;
    Affinity affinity;
    int seats, taken; /* besides the caller's */
    int working;
    struct Crew *next;
} Crew;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t offer;
    Crew *crews; /* those with a free seat, oldest first */
    int seats;   /* of all calls in progress */
    int threads, models;
    pthread_t ids[MOST_POOL_THREADS];
    intptr_t generation; /* a thread ends when that is no longer its own */
    int64_t offers;
    int quota;
    int64_t quota_expires;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .offer = PTHREAD_COND_INITIALIZER};

static _Thread_local int seat;

static void lock_pool(void) { pthread_mutex_lock(&pool.lock); }
static void unlock_pool(void) { pthread_mutex_unlock(&pool.lock); }

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

INLINE void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static Affinity own_affinity(void) {
    Affinity affinity = {0};
#ifdef __linux__
    if (!sched_getaffinity(0, sizeof affinity.set, &affinity.set)) affinity.count = CPU_COUNT(&affinity.set);
#endif
    if (!affinity.count) affinity.count = sysconf(_SC_NPROCESSORS_ONLN);
    return affinity;
}

static void follow_affinity(Affinity *own, const Affinity *callers) {
#ifdef __linux__
    if (!CPU_EQUAL(&own->set, &callers->set) && !sched_setaffinity(0, sizeof callers->set, &callers->set))
        *own = *callers;
#endif
}

/* With the lock. */
static int usable_cpus(const Affinity *affinity) {
    const int64_t time = nanoseconds();
    if (time >= pool.quota_expires) {
        pool.quota = cpu_quota("");
        pool.quota_expires = time + QUOTA_NANOSECONDS;
    }
    return MAX(1, MIN(MIN(affinity->count, pool.quota), MOST_POOL_THREADS + 1));
}

/* `asked` is 0 for as many as can run. */
static int threads_for_call(int asked) {
    if (asked == 1) return 1;
    const Affinity affinity = own_affinity();
    lock_pool();
    const int cpus = usable_cpus(&affinity);
    unlock_pool();
    return asked ? MIN(asked, cpus) : cpus;
}

static void *serve_crews(void *generation) {
    Affinity affinity = own_affinity();
    lock_pool();
    while (pool.generation == (intptr_t)generation) {
        Crew *crew = pool.crews;
        if (!crew) {
            pthread_cond_wait(&pool.offer, &pool.lock);
            continue;
        }
        seat = ++crew->taken;
        if (crew->taken == crew->seats) pool.crews = crew->next;
        __atomic_add_fetch(&crew->working, 1, __ATOMIC_RELAXED);
        const int64_t offers = pool.offers;
        const bool others_wait = pool.crews && pool.crews != crew;
        unlock_pool();

        follow_affinity(&affinity, &crew->affinity);
        crew->work(crew->argument);
        __atomic_sub_fetch(&crew->working, 1, __ATOMIC_RELEASE);
        const int64_t end = nanoseconds() + SPIN_NANOSECONDS;
        while (!others_wait && __atomic_load_n(&pool.offers, __ATOMIC_RELAXED) == offers && nanoseconds() < end)
            relax();
        lock_pool();
    }
    unlock_pool();
    return NULL;
}

/* With the lock. If the system gives no more threads, the callers do the work. The program's signals are not theirs. */
static void start_threads(int wanted) {
    if (pool.threads >= wanted) return;
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return;
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.threads < wanted &&
           !pthread_create(pool.ids + pool.threads, &attributes, serve_crews, (void *)pool.generation))
        pool.threads++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

/* Where the crew is in the list, or else the list's end. */
static Crew **link_to(const Crew *crew) {
    Crew **link = &pool.crews;
    while (*link && *link != crew) link = &(*link)->next;
    return link;
}

/* The engine's Parallel and ThreadNumber. */
static void run_with_crew(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
    Crew crew = {.work = work, .argument = argument, .affinity = own_affinity(), .seats = threads - 1};
    lock_pool();
    pool.seats += crew.seats;
    start_threads(MIN(pool.seats, usable_cpus(&crew.affinity) - 1));
    *link_to(&crew) = &crew;
    __atomic_add_fetch(&pool.offers, 1, __ATOMIC_RELAXED);
    unlock_pool();
    for (int i = 0; i < crew.seats; i++) pthread_cond_signal(&pool.offer);

    work(argument);

    lock_pool();
    pool.seats -= crew.seats;
    Crew **link = link_to(&crew);
    if (*link) *link = crew.next;
    unlock_pool();
    enum { SPINS_BEFORE_YIELDING = 2000 };
    for (int64_t spins = 0; __atomic_load_n(&crew.working, __ATOMIC_ACQUIRE); spins++) {
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
        relax();
    }
}

static int own_seat(void) { return seat; }

/* A forked process has none of the threads, and none of the calls that were in progress. */
static void forget_threads(void) {
    pool.crews = NULL;
    pool.seats = pool.threads = 0;
    pool.quota_expires = 0;
    pool.offer = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    unlock_pool();
}

__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(lock_pool, unlock_pool, forget_threads);
}

static void join_pool(void) {
    lock_pool();
    pool.models++;
    unlock_pool();
}

/* The last model ends the threads, so that the library can be unloaded. */
static void leave_pool(void) {
    pthread_t ending[MOST_POOL_THREADS];
    int count = 0;
    lock_pool();
    if (--pool.models == 0) {
        count = pool.threads;
        memcpy(ending, pool.ids, count * sizeof(pthread_t));
        pool.threads = 0;
        pool.generation++;
        pthread_cond_broadcast(&pool.offer);
    }
    unlock_pool();
    for (int i = 0; i < count; i++) pthread_join(ending[i], NULL);
}
