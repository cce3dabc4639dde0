/* What the compiler generates for one model, and the runtime executes. Not a public interface. */
#ifndef EDGEPACK_MODEL_H
#define EDGEPACK_MODEL_H

#include "edgepack.h"

#define EP_MAX_RANK 8

/* Does tasks [begin, end) of one stage of one round. Returns 0. */
typedef int32_t (*ep_kernel)(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin,
                             int32_t end);

enum ep_space {
    EP_ARENA,   /* activations: ep_model.arena_bytes, reused between calls */
    EP_WEIGHTS, /* ep_model.weights, read-only */
    EP_ZEROS,   /* ep_model.zeros_bytes of zeros that nothing writes */
    EP_UNPACKED /* ep_model.unpacked_bytes of weights, which ep_model.setup decodes */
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
    const char *name;
} ep_tensor;

/* How a frame becomes what the first layer reads. */
typedef struct {
    ep_kernel across[2], down[2]; /* of whole pixel values, and of finer ones */
    int32_t band, scratch_bytes;  /* of those kernels */
    int32_t channels, height, width, bgr, bicubic, resize;
    enum { EP_CROP, EP_STRETCH, EP_LETTERBOX } fit;
    /* A frame is fitted as if to this width and height, and the part within these shares of it is kept. */
    int32_t outer[2];
    double window[4];
    size_t table_offset; /* in the weights: what each pixel value of each channel becomes */
    size_t offset;       /* in the arena */
    int32_t first_call;  /* those before it only bring the input there */
} ep_picture;

/* Floats in the arena, of which each cell has some. A cell stride of 0 means that there are none. */
typedef struct {
    size_t offset;
    int32_t cell_stride, part_stride;
} ep_field;

/* What the outputs mean. A cell is a detector's anchor or a segmenter's pixel; a classifier has one. */
typedef struct {
    edgepack_task task;
    int32_t cells, classes, first_class, map_width;
    ep_field scores, boxes, presence, index, keypoints;
    enum { EP_AS_GIVEN, EP_SOFTMAX, EP_SIGMOID, EP_THRESHOLD } activation;
    float threshold;
    int32_t centred; /* a box is a centre and a size, instead of two corners */
    float units[2];  /* of a box, in the input's pixels */
    /* Each cell's centre and size, if a box is an offset from that. These and the variances have x first. */
    const float *anchors;
    float variances[4];
    int32_t y_first;    /* in the model's boxes and keypoints */
    int32_t end_to_end; /* it gives each object once, so no box hides another */
    int32_t keypoint_shape[2]; /* the keypoints of a cell, and the numbers of each */
    float keypoint_units[2];
    const char *const *labels;
    int32_t label_count;
} ep_head;

/* A detector's last calls skip what cannot reach the least score, and so leave parts of the outputs stale. */
typedef struct {
    float least_score, least_logit; /* with a score of 0, they skip nothing */
    _Alignas(64) uint8_t is_kept[]; /* for each cell: whether they have computed its scores, box and keypoints */
} ep_sieve;

/* What the kernels may use beyond the runtime's own instructions: a bit in one of the CPU's words of
 * features. */
typedef struct {
    enum { EP_HWCAP, EP_HWCAP2, EP_LEAF1_ECX, EP_LEAF7_EBX, EP_LEAF7_ECX, EP_EXTENDED_ECX, EP_XCR0 } word;
    int32_t bit;
    const char *error; /* what to say if it is not set */
} ep_feature;

/* Kernels expect the arena, the zeros and each scratch to be aligned to 64 bytes. */
typedef struct {
    const ep_call *calls;
    int32_t call_count;
    const ep_call *setup; /* made once before all others, or NULL */
    size_t unpacked_bytes;
    const ep_tensor *inputs;
    int32_t input_count;
    const ep_tensor *outputs;
    int32_t output_count;
    const unsigned char *weights;
    size_t weight_bytes, arena_bytes, zeros_bytes, thread_scratch_bytes, shared_scratch_bytes;
    /* The board's cluster: its CPU part id (0 for any) and how many threads to use by default. */
    int32_t cpu_part, threads;
    const ep_feature *features;
    int32_t feature_count;
    const ep_picture *picture;
    const char *no_picture; /* why there is none, and what to do */
    ep_head head;
    int32_t takes_pixels; /* the input is pixels from 0 to 255, as they are */
    size_t sieve_offset;  /* in the arena */
    int32_t sifted_calls; /* at the end, whose inputs stay in the arena; 0 if there is no sieve */
} ep_model;

extern const ep_model ep_the_model;

#endif
