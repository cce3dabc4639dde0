/* Each thread is dealt one contiguous range of a stage's tasks, the same one stage after stage, so that its
 * data tends to stay in its own cache. It works from the front of that range, then takes from the back of the
 * others. A stage ends when its tasks are done, not when every thread has turned up, and whichever thread
 * ends it deals the next. So a thread that is asleep or has lost its CPU delays nothing, unless it holds
 * tasks.
 *
 * A range is one atomic word. A thread reads the stage only after it has claimed tasks, and the stage cannot
 * end before they are reported. So a claim is valid even if the word was dealt anew since it was loaded. */
#include "pool.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "marks.h"

#define CACHE_LINE 64
#define STACK_BYTES (4 << 20) /* musl's default of 128 KiB is too little for a kernel's local buffers */
#define LOOKS 64              /* at a word, between two at the clock */
#define SPIN_NS 50000         /* of waiting, before a thread starts to yield its CPU */
#define SLEEP_NS 2000000      /* of waiting, before it sleeps */
#define OFFER_NS 250000       /* of work, after which it yields anyway */
#define SLICE_NS 3000000      /* about what a yield costs when another program takes the CPU */
#define FUTEX_SLEEP 128       /* FUTEX_WAIT_PRIVATE */
#define FUTEX_ROUSE 129       /* FUTEX_WAKE_PRIVATE */

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t range; /* end << 32 | begin */
    _Alignas(CACHE_LINE) int64_t offer_ns,
        last_offer_ns; /* when it next yields though it has work, and till when it does */
    ep_pool *pool;
    pthread_t thread;
} member;

struct ep_pool {
    _Alignas(CACHE_LINE) ep_stage stage;
    /* The call that it is of, and the last. Only the thread that deals touches these. */
    const ep_call *call, *last;
    const ep_stage *addresses;
    int64_t quickest_ns; /* of the runs of several calls; the caller's alone */
    _Alignas(CACHE_LINE) _Atomic int32_t unfinished;
    _Alignas(CACHE_LINE) int threads;
    int started, spin_ns;
    const cpu_set_t *cpus;
    atomic_bool running, stopping;
    _Atomic uint32_t alarm; /* odd while a thread may be asleep on it */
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

static void wake_all(ep_pool *pool) {
    uint32_t alarm = pool->alarm;
    if (alarm % 2 && atomic_compare_exchange_strong(&pool->alarm, &alarm, alarm + 1))
        syscall(SYS_futex, &pool->alarm, FUTEX_ROUSE, INT_MAX, NULL);
}

static void deal(ep_pool *pool, int32_t tasks) {
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    uint32_t share = (uint32_t)tasks / pool->threads, extra = (uint32_t)tasks % pool->threads, end = tasks;
    for (int i = pool->threads - 1; i >= 0; i--) {
        uint32_t begin = end - share - ((uint32_t)i < extra);
        if (begin != end)
            atomic_store_explicit(&pool->members[i].range, pack(begin, end), memory_order_release);
        end = begin;
    }
}

static void begin_call(ep_pool *pool) {
    pool->stage = *pool->addresses;
    pool->stage.round = 0;
    pool->stage.stage = -1;
}

/* Deals the next stage that has several tasks, and does those of one on the way. False if there is none. */
static bool advance(ep_pool *pool, int self) {
    for (ep_stage *s = &pool->stage;;) {
        const ep_call *call = pool->call;
        if (++s->stage >= call->stage_count) s->stage = 0, s->round++;
        if (s->round >= call->rounds || call->stage_count == 0) {
            if (call == pool->last) return false;
            pool->call++, pool->addresses++;
            begin_call(pool);
            continue;
        }
        int32_t tasks = call->tasks[s->stage];
        if (tasks > 1) {
            deal(pool, tasks);
            return true;
        }
        if (tasks == 1) s->kernel(s->args, s->scratch + self * s->scratch_stride, s->round, s->stage, 0, 1);
    }
}

/* True if this thread has ended the stage. */
static bool take_part(ep_pool *pool, int self) {
    int32_t done = 0;
    for (int owner = self; owner < pool->threads; owner++) done += drain(pool, self, owner);
    for (int owner = 0; owner < self; owner++) done += drain(pool, self, owner);
    return done && atomic_fetch_sub_explicit(&pool->unfinished, done, memory_order_acq_rel) == done;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Lets another program have this CPU now, while the thread holds no task, lest Linux take it in the middle of
 * one and so stall all the others. If none wants it, this costs a microsecond. */
static void yield_cpu(member *m) {
    sched_yield();
    m->offer_ns = now_ns() + OFFER_NS;
}

static inline bool offers(const member *m, int64_t now) {
    return now > m->offer_ns && now < m->last_offer_ns;
}

static inline bool is_over(ep_pool *pool, int self) { return self == 0 ? !pool->running : pool->stopping; }

/* Spins, then yields, then sleeps. False when the caller's run has ended, or a worker's pool stops. */
static bool await_tasks(ep_pool *pool, int self) {
    member *m = &pool->members[self];
    for (int64_t since = now_ns(), now = since; !is_over(pool, self); now = now_ns()) {
        if (now - since >= pool->spin_ns || offers(m, now)) yield_cpu(m);
        for (int look = 0; look < LOOKS && !is_over(pool, self); look++) {
            if (has_tasks(m)) return true;
            relax();
        }
        if (now - since < SLEEP_NS) continue;
        /* A stage dealt just now may miss this sleeper. The others then do its share; the next wakes it. */
        uint32_t alarm = atomic_fetch_or(&pool->alarm, 1) | 1;
        if (!is_over(pool, self) && !has_tasks(m)) syscall(SYS_futex, &pool->alarm, FUTEX_SLEEP, alarm, NULL);
        since = now_ns();
    }
    return false;
}

static void serve(ep_pool *pool, int self, bool deals) {
    for (;; deals = take_part(pool, self)) {
        if (!deals) {
            if (!await_tasks(pool, self)) return;
        } else if (advance(pool, self)) {
            wake_all(pool);
            if (offers(&pool->members[self], now_ns())) yield_cpu(&pool->members[self]);
        } else {
            pool->running = false;
            if (self == 0) return;
            wake_all(pool);
        }
    }
}

static void *work(void *argument) {
    member *self = argument;
    ep_pool *pool = self->pool;
    if (pool->cpus) sched_setaffinity(0, sizeof *pool->cpus, pool->cpus);
    ep_flush_denormals();
    serve(pool, (int)(self - pool->members), false);
    return NULL;
}

void ep_pool_run(ep_pool *pool, const ep_call *calls, const ep_stage *addresses, int32_t count) {
    if (count == 0) return;
    pool->call = calls;
    pool->last = calls + count - 1;
    pool->addresses = addresses;
    begin_call(pool);
    if (!ep_pool_in_turn) {
        /* The run cannot return without this thread, so it offers its CPU only if it will be back in time. */
        int64_t start = now_ns();
        pool->members[0].last_offer_ns = count > 1 ? start + pool->quickest_ns - SLICE_NS : 0;
        pool->running = true;
        serve(pool, 0, true);
        int64_t taken = now_ns() - start;
        if (count > 1 && (taken < pool->quickest_ns || !pool->quickest_ns)) pool->quickest_ns = taken;
        return;
    }
    while (advance(pool, 0)) {
        for (int i = 0; i < pool->threads; i++) {
            ep_mark(EP_MARK_SHARE(i));
            drain(pool, i, i);
        }
        ep_mark(EP_MARK_JOIN);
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
    pool->spin_ns = crowded ? 0 : SPIN_NS;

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
        worker->last_offer_ns = INT64_MAX;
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
    free(pool);
}
