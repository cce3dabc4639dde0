/* NumPy's .npy files, streamed one inference at a time. Every fault ends in ep_fail. */
#ifndef EDGEPACK_NPY_H
#define EDGEPACK_NPY_H

#include <stdbool.h>
#include <stdio.h>

#include "files.h"
#include "model.h"

typedef struct {
    const char *path;
    FILE *file;
    enum { EP_SAME, EP_DOUBLES, EP_LEVELS } stored;
    int64_t batches;      /* how many times the file holds the tensor */
    edgepack_frame frame; /* complete, if the file holds pixels instead; else its width is 0 */
} ep_npy;

/* Accepts the tensor's type, or float64 for float32, in C order, shaped like `tensor`, with its first
 * dimension multiplied, or without it if it is 1. Or bytes: pixels, for a model that takes them, which are
 * whole frames in any shape if `frame` has a width. */
ep_npy ep_npy_open(const char *path, const ep_model *model, const ep_tensor *tensor,
                   const edgepack_frame *frame);
void ep_npy_read(ep_npy *input, void *data, size_t bytes);

/* Fails if anything is left. */
void ep_npy_close(ep_npy *input);

/* The header for `batches` tensors, joined along the first dimension. */
void ep_npy_write_header(ep_output *output, const ep_tensor *tensor, int64_t batches);

#endif
