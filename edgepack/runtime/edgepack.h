/* One model, built by edgepack, as a C library. Link with -ledgepack_model.
 *
 * Tensors are in C order, with PyTorch's layout (NCHW). Only one thread at a time may use a loaded model. */
#ifndef EDGEPACK_H
#define EDGEPACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct edgepack_model edgepack_model;

/* Allocates the model's working memory and starts its threads. With 0 threads it takes one for each core of
 * the board's cluster. Returns NULL and sets errno on failure: EINVAL for threads outside 0 to 256, ENOMEM or
 * EAGAIN when memory or threads run out, ENOEXEC on a CPU that lacks the model's instructions. Several may be
 * loaded at once; they share the weights. */
edgepack_model *edgepack_load(int threads);

/* Why this CPU cannot run the model, with the board that it was built for; NULL if it can. */
const char *edgepack_cpu_error(void);

/* Accepts NULL. */
void edgepack_free(edgepack_model *model);

/* Tensors */

typedef struct {
    int32_t rank;
    int64_t shape[8];
    size_t size; /* the number of elements */
} edgepack_tensor;

int edgepack_input_count(void);
int edgepack_output_count(void);

/* An index out of range gives a size of 0. */
edgepack_tensor edgepack_input(int index);
edgepack_tensor edgepack_output(int index);

/* One inference, from one array for each input into one for each output. Returns 0, or -1 with errno EINVAL
 * if a pointer is NULL, or ENOTSUP if the model has a tensor that is not float32. */
int edgepack_run(edgepack_model *model, const float *const *inputs, float *const *outputs);

/* A loaded model's own copy of a tensor, which stays in its place until the model is freed. */
typedef struct {
    const char *name;
    const char *type; /* as NumPy calls it: "float32", "uint8", "int64", ... */
    void *data;
    size_t bytes;
} edgepack_port;

/* A NULL model, or an index out of range, gives NULLs. */
edgepack_port edgepack_input_port(edgepack_model *model, int index);
edgepack_port edgepack_output_port(edgepack_model *model, int index);

/* One inference, from the input ports to the output ports. Returns 0, or -1 with errno EINVAL for NULL. */
int edgepack_invoke(edgepack_model *model);

/* Frames */

#define EDGEPACK_MAX_SIDE 8192
#define EDGEPACK_MAX_STRIDE 131072

typedef enum {
    EDGEPACK_RGB,
    EDGEPACK_BGR,
    EDGEPACK_GRAY,
    EDGEPACK_YUV420, /* planes of Y, U and V */
    EDGEPACK_NV12,   /* planes of Y and UV */
    EDGEPACK_NV21,   /* planes of Y and VU */
    EDGEPACK_YUYV,
    EDGEPACK_RGBX, /* with a fourth byte, which is ignored */
    EDGEPACK_BGRX
} edgepack_format;

/* What YUV means. Unless the range is full, black is 16 and white 235. */
typedef enum { EDGEPACK_BT601, EDGEPACK_BT709, EDGEPACK_BT601_FULL, EDGEPACK_BT709_FULL } edgepack_colours;

typedef struct {
    edgepack_format format;
    int32_t width, height;
    /* A later plane that is NULL follows the one before. */
    const void *planes[3];
    /* Bytes from row to row. A first of 0 means no padding, and a later 0 follows from the first. */
    size_t strides[3];
    edgepack_colours colours;
} edgepack_frame;

typedef struct {
    int32_t top;     /* the most items of an answer; at least 1 */
    float min_score; /* 0 to 1 */
    float overlap; /* 0 to 1: the intersection over union past which a box hides a weaker one of its class */
} edgepack_limits;

typedef struct {
    int32_t index;     /* of its class */
    const char *label; /* UTF-8, or NULL if the classes have no names */
    float score;       /* a probability; of a segmenter's class, its share of the map */
    float box[4];      /* a detector's: left, top, right and bottom, in the frame's pixels */
} edgepack_item;

typedef struct {
    float x, y;  /* in the frame's pixels, and within the frame */
    float score; /* 0 to 1: how sure the model is that it shows; 1 if the model does not say */
} edgepack_keypoint;

typedef enum { EDGEPACK_NO_TASK, EDGEPACK_CLASSIFY, EDGEPACK_DETECT, EDGEPACK_SEGMENT } edgepack_task;

typedef struct {
    edgepack_task task;
    int32_t count;
    const edgepack_item *items; /* the best first */
    /* A segmenter's class for each cell, row by row, and the part of the frame that the cells cover. */
    const int32_t *map;
    int32_t map_width, map_height;
    float map_box[4];
    /* A pose model is a detector with edgepack_keypoint_count() of these for each item in turn; else NULL. */
    const edgepack_keypoint *keypoints;
} edgepack_answer;

/* Of each item; 0 unless the model finds poses. */
int edgepack_keypoint_count(void);

/* A class's name in UTF-8. NULL for an index out of range, or if the classes have no names. */
const char *edgepack_label(int index);

/* Those for the model's task. */
edgepack_limits edgepack_default_limits(void);

/* Resizes and normalises a frame, and runs the model on it. `limits` may be NULL. The answer is the model's
 * memory, and lasts until its next frame; the raw outputs are in the output ports. NULL and errno on failure:
 * EINVAL for a bad frame or limits, ENOTSUP for a model that takes no frames, or ENOMEM. */
const edgepack_answer *edgepack_run_frame(edgepack_model *model, const edgepack_frame *frame,
                                          const edgepack_limits *limits);

/* A detector skips what cannot become a box, until an output port is asked for. That call computes the rest
 * of the last frame's outputs, and each later frame computes them whole. This goes back to skipping: ask for
 * a port again before reading it after a frame. Accepts NULL. */
void edgepack_release_outputs(edgepack_model *model);

/* Why this model's last frame was refused, in words; NULL if it was not. */
const char *edgepack_frame_error(const edgepack_model *model);

/* Several models in one application: build each with `--name NAME`, link with -ledgepack_NAME, and declare
 * EDGEPACK_MODEL(NAME) for edgepack_NAME_load and all the rest. */
#ifdef __cplusplus
#define EDGEPACK_NAMED(name, function) extern "C" decltype(edgepack_##function) edgepack_##name##_##function
#else
#define EDGEPACK_NAMED(name, function) extern __typeof__(edgepack_##function) edgepack_##name##_##function
#endif
#define EDGEPACK_MODEL(name)                                                                                 \
    EDGEPACK_NAMED(name, load);                                                                              \
    EDGEPACK_NAMED(name, cpu_error);                                                                         \
    EDGEPACK_NAMED(name, free);                                                                              \
    EDGEPACK_NAMED(name, input_count);                                                                       \
    EDGEPACK_NAMED(name, output_count);                                                                      \
    EDGEPACK_NAMED(name, input);                                                                             \
    EDGEPACK_NAMED(name, output);                                                                            \
    EDGEPACK_NAMED(name, run);                                                                               \
    EDGEPACK_NAMED(name, input_port);                                                                        \
    EDGEPACK_NAMED(name, output_port);                                                                       \
    EDGEPACK_NAMED(name, invoke);                                                                            \
    EDGEPACK_NAMED(name, keypoint_count);                                                                    \
    EDGEPACK_NAMED(name, label);                                                                             \
    EDGEPACK_NAMED(name, default_limits);                                                                    \
    EDGEPACK_NAMED(name, run_frame);                                                                         \
    EDGEPACK_NAMED(name, release_outputs);                                                                   \
    EDGEPACK_NAMED(name, frame_error)

#ifdef __cplusplus
}
#endif

#endif
