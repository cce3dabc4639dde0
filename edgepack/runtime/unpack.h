/* Decoding DCT-packed weights into the kernels' panels, once, at start-up. */
#ifndef EDGEPACK_UNPACK_H
#define EDGEPACK_UNPACK_H

#include <stdint.h>

/* An ep_kernel with a task for each tensor. Its arguments are the block that compiler/unpacking.py writes,
 * and the zeroed space that the panels go to. */
int32_t ep_unpack(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin, int32_t end);

#endif
