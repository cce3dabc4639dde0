/* Plans how a frame becomes the model's input, for the two kernels of kernels/ops/frames.py. */
#ifndef EDGEPACK_FRAMES_H
#define EDGEPACK_FRAMES_H

#include <stdbool.h>

#include "edgepack.h"
#include "model.h"

/* The kernels read the next four records as arrays of words. */

typedef struct {
    const uint8_t *pixels; /* the part that is needed */
    intptr_t stride, rows, bytes, first_channel, end_channel;
} ep_plane;

/* For each pixel that is made, its first tap and as many weights as there are taps. */
typedef struct {
    int32_t *starts, *weights;
    intptr_t taps;
} ep_axis;

typedef struct {
    intptr_t offset, step; /* of its first sample in a row of the plane, and to the next */
    void *narrowed;        /* after the first pass */
    ep_axis across, down;
} ep_channel;

typedef struct {
    intptr_t left, top, width, height; /* of the picture within the input */
    intptr_t pitch, channels;          /* of what is narrowed */
    const int32_t *colours;
    intptr_t mixes; /* whether that matrix is needed */
} ep_place;

typedef struct {
    ep_place place;
    ep_plane planes[3];
    ep_channel channels[3];
    bool is_fine;
    int32_t plane_count, bands[3];
    int32_t colours[3][4];
    double box[4]; /* the part of the frame that is shown in the place */
    unsigned char *scratch;
    size_t scratch_stride;
    /* The frames that it is for; a width of 0 for none. */
    edgepack_format format;
    int32_t width, height;
    intptr_t first_row[3], first_byte[3];
    uint8_t *widened[3]; /* room for a copy of a plane whose rows are shorter than a vector */
} ep_plan;

/* Fills in the strides. Returns what is wrong with the frame, apart from its planes, or NULL. */
const char *ep_frame_complete(edgepack_frame *frame);

/* Of a complete frame whose planes follow one another. */
size_t ep_frame_bytes(const edgepack_frame *frame);

/* The frame that lies in `data`. Unless `height` is 0, the stored rows beyond it are padding. */
edgepack_frame ep_frame_in(const edgepack_frame *stored, const uint8_t *data, int32_t height);

/* Points a plan, which starts as zeros, at a complete frame. Only a new size or format allocates. */
bool ep_plan_frame(ep_plan *plan, const ep_picture *picture, const edgepack_frame *frame, int threads);
void ep_plan_free(ep_plan *plan);

#endif
