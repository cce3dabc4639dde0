#include "engine.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "cpus.h"

#define ALIGNMENT 64

static uint64_t aligned(uint64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

size_t ep_tensor_bytes(const ep_tensor *tensor) {
    size_t bytes = tensor->dtype.bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

/* One block holds the arena, the zeros, the shared scratch, each thread's scratch and the unpacked weights.
 */
static bool lay_out(ep_engine *engine) {
    const ep_model *model = engine->model;
    uint64_t zeros_at = aligned(model->arena_bytes);
    uint64_t shared_at = zeros_at + aligned(model->zeros_bytes);
    uint64_t own_at = shared_at + aligned(model->shared_scratch_bytes);
    uint64_t stride = aligned(model->thread_scratch_bytes);
    uint64_t unpacked_at = own_at + engine->threads * stride;
    uint64_t total = unpacked_at + model->unpacked_bytes + ALIGNMENT;
    size_t arg_count = model->setup ? model->setup->arg_count : 0;
    for (int32_t i = 0; i < model->call_count; i++) arg_count += model->calls[i].arg_count;

    /* Fresh pages are aligned and zero, and cost nothing until a kernel touches them. */
    unsigned char *base = MAP_FAILED;
    if (total <= PTRDIFF_MAX)
        base = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    engine->arena = base == MAP_FAILED ? NULL : base;
    engine->mapped_bytes = (size_t)total;
    engine->stages = calloc(model->call_count + 1, sizeof *engine->stages);
    engine->args = calloc(arg_count + 1, sizeof *engine->args);
    if (!engine->arena || !engine->stages || !engine->args) {
        errno = ENOMEM;
        return false;
    }
    unsigned char *spaces[] = {[EP_ARENA] = base,
                               [EP_WEIGHTS] = (unsigned char *)model->weights,
                               [EP_ZEROS] = base + zeros_at,
                               [EP_UNPACKED] = base + unpacked_at};
    void **next = engine->args;
    for (int32_t i = 0; i < model->call_count + (model->setup != NULL); i++) {
        const ep_call *call = i < model->call_count ? &model->calls[i] : model->setup;
        engine->stages[i] = (ep_stage){.kernel = call->kernel,
                                       .args = next,
                                       .scratch = base + (call->shared_scratch ? shared_at : own_at),
                                       .scratch_stride = call->shared_scratch ? 0 : (size_t)stride};
        for (int32_t a = 0; a < call->arg_count; a++)
            *next++ = spaces[call->args[a].space] + call->args[a].offset;
    }
    return true;
}

/* Threads are bound to the cluster, never to a core: only the kernel knows which cores other programs use. */
bool ep_engine_start_threads(ep_engine *engine, bool bind_caller) {
    const cpu_set_t *cluster = engine->has_cluster ? &engine->cpus : NULL;
    if (cluster && bind_caller) sched_setaffinity(0, sizeof *cluster, cluster);
    if (engine->threads == 1) return true;
    engine->pool = ep_pool_start(engine->threads, cluster, engine->threads > CPU_COUNT(&engine->cpus));
    return engine->pool != NULL;
}

ep_engine *ep_engine_create(const ep_model *model, int threads, bool bind_caller) {
    if (threads < 0 || threads > EP_MAX_THREADS) {
        errno = EINVAL;
        return NULL;
    }
    ep_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return NULL;
    engine->model = model;
    engine->has_cluster = ep_find_cluster(model->cpu_part, &engine->cpus);
    if (threads == 0) {
        int usable = CPU_COUNT(&engine->cpus);
        threads = usable > 0 && usable < model->threads ? usable : model->threads;
    }
    engine->threads = threads < EP_MAX_THREADS ? threads : EP_MAX_THREADS;
    if (lay_out(engine) && ep_engine_start_threads(engine, bind_caller)) {
        if (model->setup) ep_engine_make(engine, model->setup, &engine->stages[model->call_count]);
        return engine;
    }
    int error = errno;
    ep_engine_free(engine);
    errno = error;
    return NULL;
}

void ep_engine_free(ep_engine *engine) {
    if (!engine) return;
    if (engine->pool) ep_pool_stop(engine->pool);
    if (engine->arena) munmap(engine->arena, engine->mapped_bytes);
    free(engine->stages);
    free(engine->args);
    free(engine);
}

void ep_engine_run(ep_engine *engine) {
    const ep_model *model = engine->model;
    if (engine->pool)
        ep_pool_run(engine->pool, model->calls, engine->stages, model->call_count);
    else
        for (int32_t i = 0; i < model->call_count; i++) ep_engine_call(engine, i);
}

void ep_engine_sift(ep_engine *engine, float min_score) {
    if (!engine->model->sifted_calls) return;
    ep_sieve *sieve = (ep_sieve *)(engine->arena + engine->model->sieve_offset);
    /* A little less, since a sigmoid is rounded, and ends at 2e-35. */
    float least = sieve->least_score = min_score * 0.999f - 1e-30f;
    sieve->least_logit = least > 0 ? logf(least / (1 - least)) : 0;
}

void ep_engine_complete(ep_engine *engine) {
    const ep_model *model = engine->model;
    if (!ep_sieve_in(model, engine->arena)) return;
    ep_engine_sift(engine, 0);
    for (int32_t i = model->call_count - model->sifted_calls; i < model->call_count; i++)
        ep_engine_call(engine, i);
}
