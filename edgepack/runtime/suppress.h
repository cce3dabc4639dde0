/* Non-maximum suppression, for a detector's answer and for the operator of that name. */
#ifndef EDGEPACK_SUPPRESS_H
#define EDGEPACK_SUPPRESS_H

#include <stdint.h>

/* Writes the indices of at most `most` boxes to `kept`, best first, and returns how many. A box is two lower
 * bounds, then two upper ones. It is kept if its score is above `least_score`, and no better box of its class
 * has an intersection over union with it above `overlap`. `classes` may be NULL, and without `boxes` this
 * only ranks. The scores are spoilt. */
int32_t ep_suppress(const float *boxes, float *scores, const int32_t *classes, int32_t count,
                    float least_score, float overlap, int32_t most, int32_t *kept);

#endif
