/* What the compiler generates for one model, and the runtime executes. Not a public interface. */
#ifndef EDGEPACK_MODEL_H
#define EDGEPACK_MODEL_H

#include <stddef.h>
#include <stdint.h>

#define EP_MAX_RANK 8

/* Does tasks [begin, end) of one stage of one round. Returns 0. */
typedef int32_t (*ep_kernel)(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin,
                             int32_t end);

enum ep_space {
    EP_ARENA,   /* activations: ep_model.arena_bytes, reused between calls */
    EP_WEIGHTS, /* ep_model.weights, read-only */
    EP_ZEROS    /* ep_model.zeros_bytes of zeros that nothing writes */
};

typedef struct {
    enum ep_space space;
    size_t offset;
} ep_arg;

/* One kernel call: `rounds` times over, each stage in turn. The tasks of a stage are independent of each
 * other, and all end before the next stage begins. */
typedef struct {
    ep_kernel kernel;
    const ep_arg *args;
    int32_t arg_count;
    int32_t rounds;
    int32_t stage_count;
    const int32_t *tasks;   /* for each stage */
    int32_t shared_scratch; /* 1: every thread gets the shared scratch; 0: each its own */
    /* Under --trace, this part of the arena is appended to the trace file after the call. */
    size_t trace_offset, trace_bytes;
} ep_call;

/* The type of a tensor's elements. */
typedef struct {
    char name[12]; /* NumPy's, such as "float32" */
    char npy[4];   /* as .npy headers spell it, such as "<f4" */
    size_t bytes;
} ep_dtype;

/* A tensor in C order. Inputs and outputs keep their place in the arena for a whole run. */
typedef struct {
    size_t offset;
    int32_t rank;
    int64_t shape[EP_MAX_RANK];
    ep_dtype dtype;
} ep_tensor;

/* Kernels expect the arena, the zeros and each scratch to be aligned to 64 bytes. */
typedef struct {
    const ep_call *calls;
    int32_t call_count;
    const ep_tensor *inputs;
    int32_t input_count;
    const ep_tensor *outputs;
    int32_t output_count;
    const unsigned char *weights;
    size_t weight_bytes, arena_bytes, zeros_bytes, thread_scratch_bytes, shared_scratch_bytes;
    /* The board's cluster: its CPU part id (0 for any) and how many threads to use by default. */
    int32_t cpu_part, threads;
} ep_model;

extern const ep_model ep_the_model;

#endif
