/* The geometry is that of models/pictures.py, and the weights are Pillow's, to the last bit. */
#include "frames.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

#define SIDE 16 /* the least that the first pass reads of a row; it makes no more at once */
#define TAP_BITS 22
#define COLOUR_BITS 20
#define FINE_BITS 6
#define TEXT(number) QUOTED(number)
#define QUOTED(number) #number

/* Where a channel's samples lie, and by how many bits its width and height are shifted down. */
typedef struct {
    int8_t plane, offset, step, narrower, shorter;
} sampling;

/* R, G and B, or Y, U and V. Those of a plane stand together. */
static const sampling SAMPLINGS[][3] = {
    [EDGEPACK_RGB] = {{0, 0, 3, 0, 0}, {0, 1, 3, 0, 0}, {0, 2, 3, 0, 0}},
    [EDGEPACK_BGR] = {{0, 2, 3, 0, 0}, {0, 1, 3, 0, 0}, {0, 0, 3, 0, 0}},
    [EDGEPACK_GRAY] = {{0, 0, 1, 0, 0}, {0, 0, 1, 0, 0}, {0, 0, 1, 0, 0}},
    [EDGEPACK_YUV420] = {{0, 0, 1, 0, 0}, {1, 0, 1, 1, 1}, {2, 0, 1, 1, 1}},
    [EDGEPACK_NV12] = {{0, 0, 1, 0, 0}, {1, 0, 2, 1, 1}, {1, 1, 2, 1, 1}},
    [EDGEPACK_NV21] = {{0, 0, 1, 0, 0}, {1, 1, 2, 1, 1}, {1, 0, 2, 1, 1}},
    [EDGEPACK_YUYV] = {{0, 0, 2, 0, 0}, {0, 1, 4, 1, 0}, {0, 3, 4, 1, 0}},
    [EDGEPACK_RGBX] = {{0, 0, 4, 0, 0}, {0, 1, 4, 0, 0}, {0, 2, 4, 0, 0}},
    [EDGEPACK_BGRX] = {{0, 2, 4, 0, 0}, {0, 1, 4, 0, 0}, {0, 0, 4, 0, 0}},
};

static intptr_t least(intptr_t a, intptr_t b) { return a < b ? a : b; }
static intptr_t most(intptr_t a, intptr_t b) { return a > b ? a : b; }
static intptr_t round_up(intptr_t a, intptr_t unit) { return (a + unit - 1) / unit * unit; }
static intptr_t reduced(intptr_t size, int bits) { return (size + (1 << bits) - 1) >> bits; }

static bool has_chroma(edgepack_format format) { return SAMPLINGS[format][2].narrower; }
static bool is_colour(edgepack_format format) { return format != EDGEPACK_GRAY && !has_chroma(format); }
static int count_planes(edgepack_format format) { return SAMPLINGS[format][2].plane + 1; }

/* The last channel in a plane is the one whose samples reach furthest. */
static const sampling *last_of(edgepack_format format, int plane) {
    return &SAMPLINGS[format][plane + 1 == count_planes(format) ? 2 : plane];
}

static size_t row_bytes(edgepack_format format, int plane, intptr_t width) {
    return reduced(width, last_of(format, plane)->narrower) * last_of(format, plane)->step;
}

static size_t plane_bytes(const edgepack_frame *frame, int plane) {
    return reduced(frame->height, last_of(frame->format, plane)->shorter) * frame->strides[plane];
}

const char *ep_frame_complete(edgepack_frame *frame) {
    if ((unsigned)frame->format > EDGEPACK_BGRX) return "its format is unknown";
    if ((unsigned)frame->colours > EDGEPACK_BT709_FULL) return "its colours are unknown";
    if (least(frame->width, frame->height) < 1 || most(frame->width, frame->height) > EDGEPACK_MAX_SIDE)
        return "a frame's width and height are each 1 to " TEXT(EDGEPACK_MAX_SIDE) " pixels";
    for (int plane = 0; plane < count_planes(frame->format); plane++) {
        size_t *stride = &frame->strides[plane];
        if (*stride == 0) *stride = row_bytes(frame->format, plane, plane ? frame->strides[0] : frame->width);
        if (*stride < row_bytes(frame->format, plane, frame->width) || *stride > EDGEPACK_MAX_STRIDE)
            return "a stride counts bytes, from those of a row to " TEXT(EDGEPACK_MAX_STRIDE);
    }
    return NULL;
}

size_t ep_frame_bytes(const edgepack_frame *frame) {
    size_t bytes = 0;
    for (int plane = 0; plane < count_planes(frame->format); plane++) bytes += plane_bytes(frame, plane);
    return bytes;
}

edgepack_frame ep_frame_in(const edgepack_frame *stored, const uint8_t *data, int32_t height) {
    edgepack_frame frame = *stored;
    for (int plane = 0; plane < count_planes(frame.format); data += plane_bytes(stored, plane++))
        frame.planes[plane] = data;
    if (height) frame.height = height;
    return frame;
}

static void fit(ep_plan *plan, const ep_picture *picture) {
    double sides[] = {plan->width, plan->height}, wanted[] = {picture->outer[0], picture->outer[1]};
    double size[] = {picture->width, picture->height};
    double across = wanted[0] / sides[0], down = wanted[1] / sides[1], inner[2];
    for (int axis = 0; axis < 2; axis++) {
        double side = sides[axis], kept = wanted[axis], scaled = kept;
        inner[axis] = size[axis];
        if (picture->fit == EP_LETTERBOX) inner[axis] = fmax(1, rint(side * fmin(across, down)));
        if (picture->fit == EP_CROP) {
            double scale = fmax(picture->resize / fmin(sides[0], sides[1]), fmax(across, down));
            scaled = fmax(floor(side * scale + 1e-6), kept);
        }
        double start = rint((scaled - kept) / 2);
        double from = start * side / scaled, to = (start + kept) * side / scaled;
        double first = picture->window[axis], last = picture->window[axis + 2];
        plan->box[axis] = from + first * (to - from);
        plan->box[axis + 2] = last < 1 ? from + last * (to - from) : to;
    }
    plan->place = (ep_place){.left = (intptr_t)(size[0] - inner[0]) / 2,
                             .top = (intptr_t)(size[1] - inner[1]) / 2,
                             .width = (intptr_t)inner[0],
                             .height = (intptr_t)inner[1],
                             .pitch = round_up((intptr_t)inner[0], picture->band),
                             .colours = plan->colours[0]};
}

/* A triangle, or Keys' cubic with a = -1/2. */
static double response(double x, bool bicubic) {
    x = fabs(x);
    if (!bicubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* `count` pixels from the span of an axis of `size` samples; the last is repeated to fill a block. A filter
 * widens with the reduction, which is what antialiases. All get as many taps as the longest, within the axis.
 */
static bool plan_axis(ep_axis *axis, intptr_t size, float from, float to, intptr_t count, bool bicubic,
                      int32_t one) {
    double scale = (double)(to - from) / count, width = fmax(scale, 1), reach = (bicubic ? 2 : 1) * width;
    bool copies = scale == 1 && from == floorf(from);
    if (copies) reach = 0.5;
    intptr_t padded = round_up(count, SIDE);
    for (int pass = 0; pass < 2; pass++) {
        for (intptr_t i = 0; i < padded; i++) {
            double centre = from + (least(i, count - 1) + 0.5) * scale, total = 0;
            intptr_t first = most((intptr_t)(centre - reach + 0.5), 0);
            intptr_t end = least((intptr_t)(centre + reach + 0.5), size);
            if (pass == 0) {
                axis->taps = most(axis->taps, end - first);
                continue;
            }
            intptr_t start = axis->starts[i] = (int32_t)least(first, size - axis->taps);
            for (intptr_t at = first; at < end; at++)
                total += response((at - centre + 0.5) * (1 / width), bicubic);
            for (intptr_t at = first; at < end; at++)
                axis->weights[i * axis->taps + at - start] =
                    (int32_t)lround(response((at - centre + 0.5) * (1 / width), bicubic) / total * one);
        }
        if (pass == 0) {
            if (!(axis->starts = calloc(padded * (1 + axis->taps), sizeof(int32_t)))) return false;
            axis->weights = axis->starts + padded;
        }
    }
    return true;
}

/* The part of its plane that a channel needs, which the plane then includes. */
static bool plan_channel(ep_plan *plan, const ep_picture *picture, int index) {
    bool reversed = picture->bgr && picture->channels == 3 && is_colour(plan->format);
    const sampling *s = &SAMPLINGS[plan->format][reversed ? 2 - index : index];
    ep_channel *c = &plan->channels[index];
    const ep_place *place = &plan->place;
    double across = 1 << s->narrower, down = 1 << s->shorter, *box = plan->box;
    if (!plan_axis(&c->across, reduced(plan->width, s->narrower), box[0] / across, box[2] / across,
                   place->width, picture->bicubic, 1 << TAP_BITS) ||
        !plan_axis(&c->down, reduced(plan->height, s->shorter), box[1] / down, box[3] / down, place->height,
                   picture->bicubic, 1 << (TAP_BITS - plan->is_fine * FINE_BITS)))
        return false;
    c->offset = s->offset;
    c->step = s->step;
    ep_plane *plane = &plan->planes[s->plane];
    intptr_t *first_byte = &plan->first_byte[s->plane], top = plan->first_row[s->plane] = c->down.starts[0];
    if (plane->end_channel == 0) {
        plane->first_channel = index;
        *first_byte = INTPTR_MAX;
    }
    plane->end_channel = index + 1;
    plan->plane_count = s->plane + 1;
    *first_byte = least(*first_byte, c->across.starts[0] * c->step);
    plane->bytes = most(plane->bytes, (c->across.starts[place->width - 1] + c->across.taps) * c->step);
    plane->rows = c->down.starts[place->height - 1] + c->down.taps - top;
    for (intptr_t y = 0; y < place->height; y++) c->down.starts[y] -= (int32_t)top;
    return (c->narrowed = calloc(round_up(plane->rows, picture->band) * place->pitch, 1 + plan->is_fine)) !=
           NULL;
}

static bool plan_size(ep_plan *plan, const ep_picture *picture, int threads) {
    fit(plan, picture);
    bool luma_alone = plan->format == EDGEPACK_GRAY || (picture->channels == 1 && !is_colour(plan->format));
    plan->is_fine = has_chroma(plan->format) || (is_colour(plan->format) && picture->channels == 1);
    plan->place.channels = luma_alone ? 1 : 3;
    plan->place.mixes = plan->is_fine || plan->place.channels != picture->channels;
    for (int index = 0; index < plan->place.channels; index++)
        if (!plan_channel(plan, picture, index)) return false;
    intptr_t scratch_bytes = picture->scratch_bytes;
    for (int index = 0; index < plan->plane_count; index++) {
        ep_plane *plane = &plan->planes[index];
        intptr_t end = most(plane->bytes, SIDE);
        intptr_t first = plan->first_byte[index] = least(plan->first_byte[index], end - SIDE);
        if (row_bytes(plan->format, index, plan->width) < SIDE &&
            !(plan->widened[index] = calloc(plane->rows, SIDE)))
            return false;
        plane->bytes = end - first;
        for (intptr_t c = plane->first_channel; c < plane->end_channel; c++)
            plan->channels[c].offset -= first;
        plan->bands[index] = (int32_t)(round_up(plane->rows, picture->band) / picture->band);
        scratch_bytes = most(scratch_bytes, (SIDE + plane->bytes) * picture->band);
    }
    plan->scratch_stride = round_up(scratch_bytes, 64);
    return (plan->scratch = aligned_alloc(64, threads * plan->scratch_stride)) != NULL;
}

/* From the frame's channels to the model's. */
static void plan_colours(ep_plan *plan, const ep_picture *picture, edgepack_colours colours) {
    bool is_yuv = has_chroma(plan->format), is_limited = is_yuv && colours <= EDGEPACK_BT709;
    bool is_709 = is_yuv && (colours == EDGEPACK_BT709 || colours == EDGEPACK_BT709_FULL);
    double red = is_709 ? 0.2126 : 0.299, blue = is_709 ? 0.0722 : 0.114, green = 1 - red - blue;
    double y = is_limited ? 255. / 219 : 1, chroma = is_limited ? 255. / 224 : 1;
    if (plan->place.channels == 1) chroma = 0;
    double u = 2 * (1 - blue) * chroma, v = 2 * (1 - red) * chroma;
    double rows[][3] = {{y, 0, v}, {y, -u * blue / green, -v * red / green}, {y, u, 0}, {red, green, blue}};
    for (int c = 0; c < picture->channels; c++) {
        const double *row = rows[is_colour(plan->format) ? 3 : picture->bgr ? 2 - c : c];
        double constant = 0.5 - is_limited * 16 * y - is_yuv * 128 * (row[1] + row[2]);
        for (int i = 0; i < 3; i++)
            plan->colours[c][i] = lround(row[i] * (1 << (COLOUR_BITS - plan->is_fine * FINE_BITS)));
        plan->colours[c][3] = lround(constant * (1 << COLOUR_BITS));
    }
}

bool ep_plan_frame(ep_plan *plan, const ep_picture *picture, const edgepack_frame *frame, int threads) {
    if (plan->format != frame->format || plan->width != frame->width || plan->height != frame->height) {
        ep_plan_free(plan);
        *plan = (ep_plan){.format = frame->format, .width = frame->width, .height = frame->height};
        if (!plan_size(plan, picture, threads)) {
            ep_plan_free(plan);
            return false;
        }
    }
    plan_colours(plan, picture, frame->colours);
    const uint8_t *pixels = NULL;
    for (int index = 0; index < plan->plane_count; index++) {
        pixels = frame->planes[index] ? frame->planes[index] : pixels + plane_bytes(frame, index - 1);
        ep_plane *plane = &plan->planes[index];
        plane->stride = frame->strides[index];
        plane->pixels = pixels + plan->first_row[index] * plane->stride + plan->first_byte[index];
        if (!plan->widened[index]) continue;
        for (intptr_t y = 0; y < plane->rows; y++)
            memcpy(plan->widened[index] + y * SIDE, plane->pixels + y * plane->stride,
                   row_bytes(frame->format, index, frame->width));
        plane->pixels = plan->widened[index];
        plane->stride = SIDE;
    }
    return true;
}

void ep_plan_free(ep_plan *plan) {
    for (int i = 0; i < 3; i++) {
        free(plan->channels[i].across.starts);
        free(plan->channels[i].down.starts);
        free(plan->channels[i].narrowed);
        free(plan->widened[i]);
    }
    free(plan->scratch);
    *plan = (ep_plan){0};
}
