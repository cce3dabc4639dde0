/* Each thread is dealt one contiguous range of a stage's tasks, the same one stage after stage, so that its
 * data tends to stay in its own cache. It works from the front of that range, then takes from the back of the
 * others. A stage ends when its tasks are done, not when every thread has turned up, so a worker that is
 * asleep or has lost its CPU delays nothing.
 *
 * A range is one atomic word. A thread reads the stage only after it has claimed tasks, and the stage cannot
 * end before they are reported. So a claim is valid even if the word was dealt anew since it was loaded. */
#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "marks.h"

#define CACHE_LINE 64
#define SPINS 2000             /* looks at a word before a thread starts to yield its CPU */
#define SLEEP_AFTER_NS 2000000 /* of yielding, before a worker sleeps */
#define STACK_BYTES (4 << 20)  /* musl's default of 128 KiB is too little for a kernel's local buffers */

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t range; /* end << 32 | begin */
    ep_pool *pool;
    pthread_t thread;
} member;

struct ep_pool {
    _Alignas(CACHE_LINE) ep_stage stage;
    _Alignas(CACHE_LINE) _Atomic int32_t unfinished;
    _Alignas(CACHE_LINE) int threads;
    int started, spins;
    const cpu_set_t *cpus;
    atomic_bool sleepers, stopping;
    pthread_mutex_t lock;
    pthread_cond_t alarm;
    member members[];
};

bool ep_pool_in_turn;

static inline void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static inline uint64_t pack(uint32_t begin, uint32_t end) { return (uint64_t)end << 32 | begin; }

static inline bool has_tasks(member *m) {
    uint64_t range = atomic_load_explicit(&m->range, memory_order_relaxed);
    return (uint32_t)range != range >> 32;
}

/* Runs what is left of one member's range on thread `self`, and returns how many tasks that was. */
static int32_t drain(ep_pool *pool, int self, int owner) {
    _Atomic uint64_t *word = &pool->members[owner].range;
    int32_t done = 0;
    for (;;) {
        uint64_t range = atomic_load_explicit(word, memory_order_relaxed), rest;
        uint32_t begin = (uint32_t)range, end = (uint32_t)(range >> 32), left = end - begin;
        if (left == 0) return done;
        /* Shrinking shares keep the calls few and still leave something for an idle thread. */
        if (owner == self) {
            rest = pack(end - left / 3, end);
            end -= left / 3;
        } else {
            rest = pack(begin, begin + left / 2);
            begin += left / 2;
        }
        if (!atomic_compare_exchange_weak_explicit(word, &range, rest, memory_order_acquire,
                                                   memory_order_relaxed))
            continue;
        const ep_stage *s = &pool->stage;
        s->kernel(s->args, s->scratch + self * s->scratch_stride, s->round, s->stage, (int32_t)begin,
                  (int32_t)end);
        done += (int32_t)(end - begin);
    }
}

static void take_part(ep_pool *pool, int self) {
    int32_t done = 0;
    for (int owner = self; owner < pool->threads; owner++) done += drain(pool, self, owner);
    for (int owner = 0; owner < self; owner++) done += drain(pool, self, owner);
    if (done) atomic_fetch_sub_explicit(&pool->unfinished, done, memory_order_release);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Spins, then yields, then sleeps. False when the pool stops. */
static bool await_tasks(ep_pool *pool, member *self) {
    for (;;) {
        for (int spin = pool->spins; spin > 0; spin--) {
            if (has_tasks(self)) return true;
            relax();
        }
        for (int64_t since = now_ns(); now_ns() - since < SLEEP_AFTER_NS; sched_yield()) {
            if (has_tasks(self)) return true;
            if (pool->stopping) return false;
        }
        /* A stage dealt just now may miss this sleeper. The others then do its share; the next one wakes it.
         */
        pthread_mutex_lock(&pool->lock);
        pool->sleepers = true;
        if (!pool->stopping && !has_tasks(self)) pthread_cond_wait(&pool->alarm, &pool->lock);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void wake_all(ep_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->sleepers = false;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->alarm);
}

static void *work(void *argument) {
    member *self = argument;
    ep_pool *pool = self->pool;
    if (pool->cpus) sched_setaffinity(0, sizeof *pool->cpus, pool->cpus);
    ep_flush_denormals();
    while (await_tasks(pool, self)) take_part(pool, (int)(self - pool->members));
    return NULL;
}

void ep_pool_run(ep_pool *pool, const ep_stage *stage, int32_t tasks) {
    pool->stage = *stage;
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    uint32_t share = (uint32_t)tasks / pool->threads, extra = (uint32_t)tasks % pool->threads, end = tasks;
    for (int i = pool->threads - 1; i >= 0; i--) {
        uint32_t begin = end - share - ((uint32_t)i < extra);
        if (begin != end)
            atomic_store_explicit(&pool->members[i].range, pack(begin, end), memory_order_release);
        end = begin;
    }
    if (ep_pool_in_turn) {
        for (int i = 0; i < pool->threads; i++) {
            ep_mark(EP_MARK_SHARE(i));
            drain(pool, i, i);
        }
        ep_mark(EP_MARK_JOIN);
        return;
    }
    if (atomic_load_explicit(&pool->sleepers, memory_order_relaxed)) wake_all(pool);
    take_part(pool, 0);
    for (int spin = pool->spins; atomic_load_explicit(&pool->unfinished, memory_order_acquire) != 0;) {
        if (spin > 0) {
            spin--;
            relax();
        } else {
            sched_yield();
        }
    }
}

ep_pool *ep_pool_start(int threads, const cpu_set_t *cpus, bool crowded) {
    size_t bytes = sizeof(ep_pool) + threads * sizeof(member);
    ep_pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;
    pool->cpus = cpus;
    pool->started = 1;
    pool->spins = crowded ? 0 : SPINS;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->alarm, NULL);

    /* Workers inherit a full signal mask, so that an application's handlers run on its own threads. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = 0;
    while (!error && !ep_pool_in_turn && pool->started < threads) {
        member *worker = &pool->members[pool->started];
        worker->pool = pool;
        error = pthread_create(&worker->thread, &attributes, work, worker);
        if (!error) pool->started++;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!error) return pool;
    ep_pool_stop(pool);
    errno = error;
    return NULL;
}

void ep_pool_stop(ep_pool *pool) {
    pool->stopping = true;
    wake_all(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->alarm);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
