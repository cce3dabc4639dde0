#include "suppress.h"

#include <math.h>
#include <stdbool.h>

static inline float shared_length(const float *a, const float *b) {
    float length = (a[2] < b[2] ? a[2] : b[2]) - (a[0] > b[0] ? a[0] : b[0]);
    return length > 0 ? length : 0;
}

static inline float area(const float *box) { return (box[2] - box[0]) * (box[3] - box[1]); }

static inline bool overlaps(const float *a, const float *b, float overlap) {
    float shared = shared_length(a, b) * shared_length(a + 1, b + 1);
    return shared > 0 && shared / (area(a) + area(b) - shared) > overlap;
}

/* Each pass drops what the last box hides and finds the best of the rest, so nothing is sorted. */
int32_t ep_suppress(const float *boxes, float *scores, const int32_t *classes, int32_t count,
                    float least_score, float overlap, int32_t most, int32_t *kept) {
    int32_t found = 0;
    for (int32_t last = -1; found < most; kept[found++] = last) {
        int32_t best = -1;
        for (int32_t i = 0; i < count; i++) {
            if (!(scores[i] > least_score)) continue;
            if (boxes && last >= 0 && (!classes || classes[i] == classes[last]) &&
                overlaps(boxes + 4 * i, boxes + 4 * last, overlap))
                scores[i] = -INFINITY;
            else if (best < 0 || scores[i] > scores[best])
                best = i;
        }
        if (best < 0) break;
        scores[last = best] = -INFINITY;
    }
    return found;
}
