#include "json.h"

#include <inttypes.h>
#include <math.h>

#define MAX_UNASKED_VALUES 4096

static void print_text(FILE *out, const char *text) {
    if (!text) {
        fputs("null", out);
        return;
    }
    fputc('"', out);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at == '"' || *at == '\\')
            fprintf(out, "\\u%04x", *at);
        else
            fputc(*at, out);
    }
    fputc('"', out);
}

static void print_box(FILE *out, const float box[4]) {
    fprintf(out, "\"box\": [%.2f, %.2f, %.2f, %.2f]", box[0], box[1], box[2], box[3]);
}

static void print_keypoints(FILE *out, const edgepack_keypoint *points, int32_t count) {
    fputs(", \"keypoints\": [", out);
    for (int32_t k = 0; k < count; k++)
        fprintf(out, "%s[%.2f, %.2f, %.4g]", k ? ", " : "", points[k].x, points[k].y, points[k].score);
    fputc(']', out);
}

static void print_items(FILE *out, const edgepack_answer *answer, int32_t keypoints) {
    fprintf(out, "\"%s\": [", answer->task == EDGEPACK_DETECT ? "boxes" : "classes");
    for (int32_t i = 0; i < answer->count; i++) {
        const edgepack_item *item = &answer->items[i];
        fprintf(out, "%s{\"index\": %" PRId32 ", \"label\": ", i ? ", " : "", item->index);
        print_text(out, item->label);
        fprintf(out, ", \"score\": %.6g", item->score);
        if (answer->task == EDGEPACK_DETECT) {
            fputs(", ", out);
            print_box(out, item->box);
        }
        if (keypoints) print_keypoints(out, answer->keypoints + (size_t)i * keypoints, keypoints);
        fputc('}', out);
    }
    fputc(']', out);
}

static void print_map(FILE *out, const edgepack_answer *answer) {
    fprintf(out, ", \"map\": {\"width\": %" PRId32 ", \"height\": %" PRId32 ", ", answer->map_width,
            answer->map_height);
    print_box(out, answer->map_box);
    fputs(", \"runs\": [", out);
    const int32_t *map = answer->map;
    for (int32_t start = 0, end = 0, cells = answer->map_width * answer->map_height; start < cells;
         start = end) {
        while (end < cells && map[end] == map[start]) end++;
        fprintf(out, "%s[%" PRId32 ", %" PRId32 "]", start ? ", " : "", map[start], end - start);
    }
    fputs("]}", out);
}

static void print_output(FILE *out, const ep_tensor *tensor, const float *values, bool raw) {
    size_t count = ep_tensor_bytes(tensor) / sizeof *values, best = 0;
    fputs("{\"name\": ", out);
    print_text(out, tensor->name);
    fputs(", \"shape\": [", out);
    for (int axis = 0; axis < tensor->rank; axis++)
        fprintf(out, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    fputc(']', out);
    if (raw || count <= MAX_UNASKED_VALUES) {
        fputs(", \"values\": [", out);
        for (size_t i = 0; i < count; i++) {
            if (values[i] > values[best]) best = i;
            if (i) fputs(", ", out);
            if (isfinite(values[i]))
                fprintf(out, "%.9g", values[i]);
            else
                fputs("null", out);
        }
        fprintf(out, "], \"argmax\": %zu", best);
    }
    fputc('}', out);
}

void ep_print_answer(FILE *out, const ep_vision *vision, bool raw) {
    const edgepack_answer *answer = &vision->answers.answer;
    if (answer->task != EDGEPACK_NO_TASK) {
        print_items(out, answer, vision->table.head.keypoint_shape[0]);
        if (answer->map) print_map(out, answer);
        if (!raw) return;
        fputs(", ", out);
    }
    fputs("\"outputs\": [", out);
    for (int32_t i = 0; i < vision->table.output_count; i++) {
        const ep_tensor *tensor = &vision->table.outputs[i];
        if (i) fputs(", ", out);
        print_output(out, tensor, (const float *)(vision->engine.arena + tensor->offset), raw);
    }
    fputc(']', out);
}
