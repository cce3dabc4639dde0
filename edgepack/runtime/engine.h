/* Executes a model's table of calls. The program and the library are both built on it. */
#ifndef EDGEPACK_ENGINE_H
#define EDGEPACK_ENGINE_H

#include "model.h"
#include "pool.h"

typedef struct {
    const ep_model *model;
    int threads;
    bool has_cluster; /* whether CPUs of the model's part id were found */
    cpu_set_t cpus;   /* those that the threads use */
    unsigned char *arena;
    ep_stage *stages; /* one for each call and then the setup, with its addresses worked out */
    ep_pool *pool;    /* NULL with one thread */
    size_t mapped_bytes;
    void **args;
} ep_engine;

/* With 0 threads, takes the model's default or as many as there are CPUs for. With `bind_caller`, the calling
 * thread is bound to the cluster for good. NULL and errno on failure. */
ep_engine *ep_engine_create(const ep_model *model, int threads, bool bind_caller);
void ep_engine_free(ep_engine *engine);

/* For an engine that has none, as after fork(). If it fails, the caller does all the work. */
bool ep_engine_start_threads(ep_engine *engine, bool bind_caller);

/* One inference. */
void ep_engine_run(ep_engine *engine);

/* From now on the engine may skip the boxes that score less than this. With 0 it gives whole outputs. */
void ep_engine_sift(ep_engine *engine, float min_score);

/* Computes what the last inference has skipped, if anything. From now on the engine gives whole outputs. */
void ep_engine_complete(ep_engine *engine);

/* NULL unless the engine skips boxes. */
static inline const ep_sieve *ep_sieve_in(const ep_model *model, const unsigned char *arena) {
    const ep_sieve *sieve = (const ep_sieve *)(arena + model->sieve_offset);
    return model->sifted_calls && sieve->least_score > 0 ? sieve : NULL;
}

/* Inlined, so that timing or counting call by call adds next to nothing. */
static inline __attribute__((always_inline)) void ep_engine_make(ep_engine *engine, const ep_call *call,
                                                                 const ep_stage *s) {
    if (engine->pool) {
        ep_pool_run(engine->pool, call, s, 1);
        return;
    }
    for (int32_t round = 0; round < call->rounds; round++)
        for (int32_t stage = 0; stage < call->stage_count; stage++)
            if (call->tasks[stage] > 0) s->kernel(s->args, s->scratch, round, stage, 0, call->tasks[stage]);
}

/* One call of an inference. */
static inline __attribute__((always_inline)) void ep_engine_call(ep_engine *engine, int32_t index) {
    ep_engine_make(engine, &engine->model->calls[index], &engine->stages[index]);
}

size_t ep_tensor_bytes(const ep_tensor *tensor);

#endif
