/* From a model's outputs to classes, boxes or a class map. */
#ifndef EDGEPACK_ANSWERS_H
#define EDGEPACK_ANSWERS_H

#include "frames.h"

typedef struct {
    const ep_model *model;
    const unsigned char *arena;
    const ep_plan *plan;
    edgepack_limits limits;
    edgepack_answer answer;
    /* Room for every cell and class, so that no frame allocates. */
    float *scores, *boxes;
    int32_t *classes, *cells, *kept;
    edgepack_item *items;
    edgepack_keypoint *keypoints;
} ep_answers;

edgepack_limits ep_default_limits(const ep_model *model);
const char *ep_label(const ep_head *head, int32_t index);

/* Even after a failure, the caller frees. */
bool ep_answers_start(ep_answers *answers, const ep_model *model, const unsigned char *arena,
                      const ep_plan *plan);
void ep_answers_free(ep_answers *answers);

void ep_find_answer(ep_answers *answers);

#endif
