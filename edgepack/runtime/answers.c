#include "answers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "suppress.h"

#define CHUNK 1024 /* cells whose best scores stay in the first cache */

typedef float floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(16), aligned(4), may_alias));

edgepack_limits ep_default_limits(const ep_model *model) {
    edgepack_task task = model->head.task;
    return (edgepack_limits){task == EDGEPACK_CLASSIFY ? 5 : 100, task == EDGEPACK_DETECT ? 0.25f : 0, 0.45f};
}

const char *ep_label(const ep_head *head, int32_t index) {
    return index >= 0 && index < head->label_count ? head->labels[index] : NULL;
}

bool ep_answers_start(ep_answers *a, const ep_model *model, const unsigned char *arena, const ep_plan *plan) {
    const ep_head *head = &model->head;
    size_t room = 1 + (size_t)head->cells + head->classes;
    size_t items = 1 + (head->task == EDGEPACK_DETECT ? head->cells : head->classes);
    *a = (ep_answers){.model = model,
                      .arena = arena,
                      .plan = plan,
                      .scores = calloc(room, sizeof *a->scores),
                      .classes = calloc(room, sizeof *a->classes),
                      .boxes = calloc(items, 4 * sizeof *a->boxes),
                      .kept = calloc(items, sizeof *a->kept),
                      .cells = calloc(items, sizeof *a->cells),
                      .items = calloc(items, sizeof *a->items),
                      .keypoints = calloc(1 + items * head->keypoint_shape[0], sizeof *a->keypoints)};
    return a->scores && a->classes && a->boxes && a->kept && a->cells && a->items && a->keypoints;
}

void ep_answers_free(ep_answers *a) {
    free(a->scores);
    free(a->classes);
    free(a->boxes);
    free(a->kept);
    free(a->cells);
    free(a->items);
    free(a->keypoints);
}

static inline const float *place_of(const ep_answers *a, const ep_field *field, int32_t cell, int32_t part) {
    return (const float *)(a->arena + field->offset) + cell * field->cell_stride + part * field->part_stride;
}

static edgepack_item *add_item(ep_answers *a, int32_t index, float score) {
    edgepack_item *item = &a->items[a->answer.count++];
    *item = (edgepack_item){index, ep_label(&a->model->head, index), score, {0}};
    return item;
}

/* The probability of a class with this score. Scores that add up to one already are not passed through a
 * second softmax. */
typedef struct {
    bool is_needed;
    float largest, total;
} softmax;

static softmax softmax_of(const ep_answers *a, int32_t cell) {
    const ep_head *head = &a->model->head;
    softmax s = {false, -INFINITY, 0};
    double sum = 0;
    for (int32_t c = 0; c < head->classes; c++) {
        float score = *place_of(a, &head->scores, cell, c);
        s.is_needed |= score < 0;
        s.largest = score > s.largest ? score : s.largest;
        sum += score;
    }
    s.is_needed = head->activation == EP_SOFTMAX && (s.is_needed || !(fabs(sum - 1) <= 1e-3));
    for (int32_t c = 0; c < head->classes && s.is_needed; c++)
        s.total += expf(*place_of(a, &head->scores, cell, c) - s.largest);
    return s;
}

static float probability(softmax s, float score) {
    return s.is_needed ? expf(score - s.largest) / s.total : score;
}

static void classify(ep_answers *a) {
    const ep_head *head = &a->model->head;
    const float *scores = place_of(a, &head->scores, 0, 0);
    memcpy(a->scores, scores, head->classes * sizeof *scores);
    int32_t count = ep_suppress(NULL, a->scores, NULL, head->classes, -INFINITY, 1, a->limits.top, a->kept);
    softmax s = softmax_of(a, 0);
    for (int32_t i = 0; i < count; i++) {
        float given = scores[a->kept[i]];
        float score = head->activation == EP_SIGMOID ? 1 / (1 + expf(-given)) : probability(s, given);
        if (score >= a->limits.min_score) add_item(a, a->kept[i], score);
    }
}

/* The best score and its class, the first of equals, of each of these cells. */
static void find_best(ep_answers *a, int32_t first, int32_t end) {
    const ep_head *head = &a->model->head;
    for (int32_t cell = first; cell < end; cell++) {
        a->scores[cell] = -INFINITY;
        a->classes[cell] = head->first_class;
    }
    int32_t in_vectors = first + (head->scores.cell_stride == 1 ? (end - first) / 4 * 4 : 0);
    for (int32_t start = first; start < in_vectors; start += CHUNK) {
        int32_t vectors = (in_vectors - start < CHUNK ? in_vectors - start : CHUNK) / 4;
        integers *best = (integers *)(a->scores + start), *which = (integers *)(a->classes + start);
        for (int32_t c = head->first_class; c < head->classes; c++) {
            const floats *scores = (const floats *)place_of(a, &head->scores, start, c);
            for (int32_t i = 0; i < vectors; i++) {
                integers wins = scores[i] > (floats)best[i];
                best[i] = (wins & (integers)scores[i]) | (~wins & best[i]);
                which[i] = (wins & c) | (~wins & which[i]);
            }
        }
    }
    for (int32_t cell = in_vectors; cell < end; cell++) {
        if (head->presence.cell_stride && *place_of(a, &head->presence, cell, 0) < a->limits.min_score)
            continue;
        float best = -INFINITY;
        for (int32_t c = head->first_class; c < head->classes; c++) {
            float score = *place_of(a, &head->scores, cell, c);
            if (score > best) best = score, a->classes[cell] = c;
        }
        a->scores[cell] = best;
    }
}

/* -1 for what is no class's number. */
static int32_t stated_class(const ep_answers *a, int32_t cell) {
    float index = *place_of(a, &a->model->head.index, cell, 0);
    return index >= 0 && index < 1 << 24 ? (int32_t)index : -1;
}

/* An x, or on axis 1 a y, from the input's pixels to the frame's. */
static float in_frame(const ep_plan *plan, float value, int axis) {
    const ep_place *p = &plan->place;
    double share = axis ? (value - p->top) / p->height : (value - p->left) / p->width;
    double at = plan->box[axis] + share * (plan->box[axis + 2] - plan->box[axis]);
    return (float)fmin(fmax(at, 0), axis ? plan->height : plan->width);
}

static void to_frame(const ep_plan *plan, float box[4]) {
    for (int i = 0; i < 4; i++) box[i] = in_frame(plan, box[i], i % 2);
}

static float cell_score(const ep_answers *a, int32_t cell) {
    const ep_head *head = &a->model->head;
    float score = a->scores[cell];
    if (head->presence.cell_stride) return score * *place_of(a, &head->presence, cell, 0);
    if (head->activation == EP_SIGMOID) return 1 / (1 + expf(-score));
    if (head->activation != EP_SOFTMAX) return score;
    /* Against the background alone a class has its top probability, and most cells are background. */
    float bound = 1 / (1 + expf(*place_of(a, &head->scores, cell, 0) - score));
    return bound < a->limits.min_score ? bound : probability(softmax_of(a, cell), score);
}

/* One of the four numbers of a cell's box, x first, in the input's pixels. */
static float box_part(const ep_answers *a, int32_t cell, int part) {
    const ep_head *head = &a->model->head;
    float value = *place_of(a, &head->boxes, cell, part ^ head->y_first);
    if (head->anchors) {
        const float *anchor = head->anchors + 4 * cell, offset = value * head->variances[part];
        value = part < 2 ? anchor[part] + offset * anchor[part + 2] : anchor[part] * expf(offset);
    }
    return value * head->units[part % 2];
}

/* Adds the boxes of these cells to the `count` of earlier ones, and returns how many there are then. */
static int32_t add_boxes(ep_answers *a, int32_t first, int32_t end, int32_t count) {
    const ep_head *head = &a->model->head;
    find_best(a, first, end);
    for (int32_t cell = first; cell < end; cell++) {
        float score = cell_score(a, cell), given[4], *box = a->boxes + 4 * count;
        if (!(score >= a->limits.min_score)) continue;
        for (int i = 0; i < 4; i++) given[i] = box_part(a, cell, i);
        for (int i = 0; i < 4; i++)
            box[i] = head->centred ? given[i % 2] + (i < 2 ? -0.5f : 0.5f) * given[i % 2 + 2] : given[i];
        int32_t index = head->index.cell_stride ? stated_class(a, cell) : a->classes[cell];
        float seen[] = {box[0], box[1], box[2], box[3]};
        to_frame(a->plan, seen);
        bool is_finite = isfinite(box[0] + box[1] + box[2] + box[3] + score);
        if (!is_finite || index < 0 || seen[0] >= seen[2] || seen[1] >= seen[3]) continue;
        a->classes[count] = index;
        a->cells[count] = cell;
        a->scores[count++] = score;
    }
    return count;
}

/* The first cell from this one on that the sieve has kept, or has not; or else the count of cells. */
static int32_t next_cell(const ep_answers *a, int32_t cell, bool is_kept) {
    const ep_sieve *sieve = ep_sieve_in(a->model, a->arena);
    int32_t cells = a->model->head.cells;
    if (!sieve) return is_kept ? cell : cells;
    const uint8_t *found = memchr(sieve->is_kept + cell, is_kept, cells - cell);
    return found ? (int32_t)(found - sieve->is_kept) : cells;
}

/* Returns a cell's keypoints, which it has made those of the answer's next item. */
static const edgepack_keypoint *add_keypoints(ep_answers *a, int32_t cell) {
    const ep_head *head = &a->model->head;
    int32_t count = head->keypoint_shape[0], parts = head->keypoint_shape[1];
    edgepack_keypoint *points = a->keypoints + (size_t)a->answer.count * count;
    for (int32_t k = 0; k < count; k++) {
        float at[2], score = parts > 2 ? *place_of(a, &head->keypoints, cell, k * parts + 2) : 1;
        for (int axis = 0; axis < 2; axis++) {
            float given = *place_of(a, &head->keypoints, cell, k * parts + (axis ^ head->y_first));
            at[axis] = in_frame(a->plan, given * head->keypoint_units[axis], axis);
        }
        points[k] = (edgepack_keypoint){at[0], at[1], fminf(fmaxf(score, 0), 1)};
    }
    return points;
}

/* A model that gives only keypoints finds one object, with the box around them and their mean score. */
static void outline_pose(ep_answers *a) {
    int32_t count = a->model->head.keypoint_shape[0];
    const edgepack_keypoint *points = add_keypoints(a, 0);
    float box[] = {INFINITY, INFINITY, 0, 0}, total = 0;
    for (const edgepack_keypoint *point = points; point < points + count; point++) {
        for (int i = 0; i < 4; i++) box[i] = (i < 2 ? fminf : fmaxf)(box[i], i % 2 ? point->y : point->x);
        total += point->score;
    }
    if (total / count >= a->limits.min_score) memcpy(add_item(a, 0, total / count)->box, box, sizeof box);
}

static void detect(ep_answers *a) {
    const ep_head *head = &a->model->head;
    int32_t count = 0;
    for (int32_t first, end = 0; (first = next_cell(a, end, true)) < head->cells;)
        count = add_boxes(a, first, end = next_cell(a, first, false), count);
    /* Suppression spoils the scores, so the items keep a copy. */
    for (int32_t i = 0; i < count; i++) a->items[i].score = a->scores[i];
    const float *rivals = head->end_to_end ? NULL : a->boxes;
    count = ep_suppress(rivals, a->scores, a->classes, count, -1, a->limits.overlap, a->limits.top, a->kept);
    for (int32_t i = 0; i < count; i++) a->scores[i] = a->items[a->kept[i]].score;
    for (int32_t i = 0; i < count; i++) {
        add_keypoints(a, a->cells[a->kept[i]]);
        float *box = add_item(a, a->classes[a->kept[i]], a->scores[i])->box;
        memcpy(box, a->boxes + 4 * a->kept[i], 4 * sizeof *box);
        to_frame(a->plan, box);
    }
}

static void find_classes(ep_answers *a) {
    const ep_head *head = &a->model->head;
    if (head->scores.cell_stride && head->activation != EP_THRESHOLD) {
        find_best(a, 0, head->cells);
        return;
    }
    for (int32_t cell = 0; cell < head->cells; cell++)
        a->classes[cell] = head->index.cell_stride ? stated_class(a, cell)
                                                   : *place_of(a, &head->scores, cell, 0) > head->threshold;
}

/* The cells that show only a letterbox's margins are cut off. */
static void segment(ep_answers *a) {
    const ep_head *head = &a->model->head;
    const ep_picture *picture = a->model->picture;
    const ep_place *p = &a->plan->place;
    edgepack_answer *answer = &a->answer;
    find_classes(a);
    int64_t columns = head->map_width, rows = head->cells / columns;
    int64_t left = p->left * columns / picture->width, top = p->top * rows / picture->height;
    int64_t right = ((p->left + p->width) * columns + picture->width - 1) / picture->width;
    int64_t bottom = ((p->top + p->height) * rows + picture->height - 1) / picture->height;
    int64_t edges[] = {left, top, right, bottom};
    for (int i = 0; i < 4; i++)
        answer->map_box[i] =
            i % 2 ? (float)edges[i] * picture->height / rows : (float)edges[i] * picture->width / columns;
    to_frame(a->plan, answer->map_box);
    answer->map = a->classes;
    answer->map_width = (int32_t)(right - left);
    answer->map_height = (int32_t)(bottom - top);

    int32_t *counts = a->classes + head->cells, cells = 0;
    memset(counts, 0, head->classes * sizeof *counts);
    for (int64_t y = top; y < bottom; y++) {
        const int32_t *row = a->classes + y * columns + left;
        for (int32_t x = 0; x < answer->map_width; x++) {
            int32_t index = a->classes[cells++] = row[x];
            if (index >= 0 && index < head->classes) counts[index]++;
        }
    }
    for (int32_t c = 0; c < head->classes; c++) a->scores[c] = (float)counts[c];
    int32_t count = ep_suppress(NULL, a->scores, NULL, head->classes, 0, 1, a->limits.top, a->kept);
    for (int32_t i = 0; i < count; i++) {
        float share = (float)counts[a->kept[i]] / cells;
        if (share >= a->limits.min_score) add_item(a, a->kept[i], share);
    }
}

void ep_find_answer(ep_answers *a) {
    const ep_head *head = &a->model->head;
    a->answer = (edgepack_answer){.task = head->task, .items = a->items};
    if (head->keypoint_shape[0]) a->answer.keypoints = a->keypoints;
    switch (a->answer.task) {
    case EDGEPACK_CLASSIFY: classify(a); break;
    case EDGEPACK_DETECT: (head->boxes.cell_stride ? detect : outline_pose)(a); break;
    case EDGEPACK_SEGMENT: segment(a); break;
    case EDGEPACK_NO_TASK: break;
    }
}
