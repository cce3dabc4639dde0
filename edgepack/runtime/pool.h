/* A thread pool for stages that last microseconds. */
#ifndef EDGEPACK_POOL_H
#define EDGEPACK_POOL_H

#include <sched.h>
#include <stdbool.h>

#include "model.h"

#define EP_MAX_THREADS 256

typedef struct ep_pool ep_pool;

typedef struct {
    ep_kernel kernel;
    void **args;
    unsigned char *scratch;
    size_t scratch_stride; /* thread i gets scratch + i * scratch_stride */
    int32_t round, stage;
} ep_stage;

/* For an emulator's counts, which must be repeatable: a pool started while this is set has no workers. Its
 * caller does each thread's range in turn, in the same pieces and with that thread's scratch (marks.h). */
extern bool ep_pool_in_turn;

/* Starts threads - 1 workers; the thread that calls ep_pool_run is thread 0. They stay on `cpus`, which
 * must outlive the pool, unless it is NULL. `crowded` says that there are more threads than CPUs. NULL and
 * errno on failure. */
ep_pool *ep_pool_start(int threads, const cpu_set_t *cpus, bool crowded);

/* Returns when `count` calls are done, each with its own addresses. Any thread may run any of their tasks. */
void ep_pool_run(ep_pool *pool, const ep_call *calls, const ep_stage *addresses, int32_t count);

void ep_pool_stop(ep_pool *pool);

/* Kernels compute on the stale bits in the padding of their tiles, and x86 cores can take a hundred cycles
 * over a denormal. ep_flush_denormals returns the mode to restore. */
#ifdef __x86_64__
static inline unsigned ep_flush_denormals(void) {
    unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040); /* flush to zero, denormals are zero */
    return mode;
}
static inline void ep_restore_denormals(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
static inline unsigned ep_flush_denormals(void) { return 0; }
static inline void ep_restore_denormals(unsigned mode) { (void)mode; }
#endif

#endif
