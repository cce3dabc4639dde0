#include "npy.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "frames.h"

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES 6
#define MAX_HEADER_BYTES 10000 /* NumPy's own limit */
#define MAX_FILE_RANK 64       /* the same */
#define MAX_DIMENSION INT32_MAX
#define SHAPE_TEXT_BYTES (MAX_FILE_RANK * 24)
#define REMEDY "save it with numpy.save(path, numpy.ascontiguousarray(x))"

typedef struct {
    char type[16];
    bool fortran_order;
    int rank;
    int64_t shape[MAX_FILE_RANK];
} header;

/* The header is a Python dict. Each parser moves the cursor past what it accepts. */

static bool accept(const char **cursor, const char *word) {
    *cursor += strspn(*cursor, " \t\r\n");
    if (strncmp(*cursor, word, strlen(word)) != 0) return false;
    *cursor += strlen(word);
    return true;
}

static bool parse_string(const char **cursor, char *text, size_t capacity) {
    if (!accept(cursor, "'") && !accept(cursor, "\"")) return false;
    char quote = (*cursor)[-1];
    size_t length = 0;
    for (; **cursor != quote; ++*cursor) {
        if (!isprint((unsigned char)**cursor) || length + 1 == capacity) return false;
        text[length++] = **cursor;
    }
    text[length] = '\0';
    ++*cursor;
    return true;
}

static bool parse_shape(const char **cursor, header *h) {
    if (!accept(cursor, "(")) return false;
    while (!accept(cursor, ")")) {
        if (h->rank == MAX_FILE_RANK || !isdigit((unsigned char)**cursor)) return false;
        int64_t size = 0;
        for (; isdigit((unsigned char)**cursor); ++*cursor) {
            if (size > (INT64_MAX - 9) / 10) return false;
            size = size * 10 + (**cursor - '0');
        }
        h->shape[h->rank++] = size;
        if (!accept(cursor, ",")) return accept(cursor, ")");
    }
    return true;
}

static bool parse_header(const char *text, size_t length, header *h) {
    bool has_type = false, has_order = false, has_shape = false;
    const char *cursor = text;
    if (!accept(&cursor, "{")) return false;
    while (!accept(&cursor, "}")) {
        char key[16];
        if (!parse_string(&cursor, key, sizeof key) || !accept(&cursor, ":")) return false;
        bool valid = false;
        if (!has_type && strcmp(key, "descr") == 0) {
            valid = has_type = parse_string(&cursor, h->type, sizeof h->type);
        } else if (!has_order && strcmp(key, "fortran_order") == 0) {
            h->fortran_order = accept(&cursor, "True");
            valid = has_order = h->fortran_order || accept(&cursor, "False");
        } else if (!has_shape && strcmp(key, "shape") == 0) {
            valid = has_shape = parse_shape(&cursor, h);
        }
        if (!valid || (!accept(&cursor, ",") && *cursor != '}')) return false;
    }
    accept(&cursor, "");
    return has_type && has_order && has_shape && cursor == text + length;
}

static _Noreturn void cannot_read(const ep_npy *input) {
    ep_fail(EP_FAILED, "cannot read %s: %s; name a readable .npy file", input->path, strerror(errno));
}

static _Noreturn void cut_short(const ep_npy *input) {
    ep_fail(EP_FAILED, "%s is cut short; copy or save it again", input->path);
}

static _Noreturn void too_long(const ep_npy *input) {
    ep_fail(EP_FAILED, "%s holds more data than its shape says; " REMEDY, input->path);
}

static void read_exactly(ep_npy *input, void *data, size_t bytes) {
    if (fread(data, 1, bytes, input->file) == bytes) return;
    if (ferror(input->file)) cannot_read(input);
    cut_short(input);
}

static header read_header(ep_npy *input) {
    unsigned char start[MAGIC_BYTES + 2] = {0};
    if (fread(start, 1, MAGIC_BYTES, input->file) != MAGIC_BYTES && ferror(input->file)) cannot_read(input);
    if (memcmp(start, MAGIC, MAGIC_BYTES) != 0)
        ep_fail(EP_FAILED, "%s is not a .npy file; " REMEDY, input->path);
    read_exactly(input, start + MAGIC_BYTES, 2);
    int major = start[MAGIC_BYTES], minor = start[MAGIC_BYTES + 1];
    if (major < 1 || major > 3 || minor != 0)
        ep_fail(EP_FAILED, "%s has .npy version %d.%d, not 1.0 to 3.0; " REMEDY, input->path, major, minor);
    uint32_t length = 0; /* little-endian, like every board */
    read_exactly(input, &length, major == 1 ? 2 : 4);
    if (length > MAX_HEADER_BYTES)
        ep_fail(EP_FAILED, "%s has a header of %" PRIu32 " bytes, over the limit of %d; " REMEDY, input->path,
                length, MAX_HEADER_BYTES);
    char text[MAX_HEADER_BYTES + 1];
    read_exactly(input, text, length);
    text[length] = '\0';
    header h = {0};
    if (!parse_header(text, length, &h))
        ep_fail(EP_FAILED, "%s has a damaged header, or is no plain array; " REMEDY, input->path);
    return h;
}

static const char *shape_text(char text[SHAPE_TEXT_BYTES], const int64_t *shape, int rank) {
    char *end = text + sprintf(text, "(");
    for (int axis = 0; axis < rank; axis++) end += sprintf(end, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    sprintf(end, rank == 1 ? ",)" : ")");
    return text;
}

/* 0 if the shapes do not agree. */
static int64_t count_batches(const header *h, const ep_tensor *tensor) {
    if (tensor->rank == 0) return h->rank == 0;
    size_t rest_bytes = (tensor->rank - 1) * sizeof *tensor->shape;
    if (h->rank == tensor->rank - 1)
        return tensor->shape[0] == 1 && memcmp(h->shape, tensor->shape + 1, rest_bytes) == 0;
    if (h->rank != tensor->rank || memcmp(h->shape + 1, tensor->shape + 1, rest_bytes) != 0) return 0;
    return h->shape[0] <= MAX_DIMENSION && h->shape[0] % tensor->shape[0] == 0
               ? h->shape[0] / tensor->shape[0]
               : 0;
}

/* Finds a short or long file before any work is done. A pipe shows its length only as it is read. */
static void check_length(ep_npy *input, int64_t batch_bytes) {
    struct stat status;
    if (fstat(fileno(input->file), &status) != 0 || !S_ISREG(status.st_mode)) return;
    int64_t data_bytes = status.st_size - ftello(input->file);
    if (data_bytes / input->batches < batch_bytes) cut_short(input);
    if (data_bytes != batch_bytes * input->batches) too_long(input);
}

static void take_pixels(ep_npy *input, const header *h) {
    char found[SHAPE_TEXT_BYTES];
    shape_text(found, h->shape, h->rank);
    const int64_t *sides = h->shape + (h->rank == 4);
    int64_t channels = h->rank == 2 ? 1 : h->rank == 3 || h->rank == 4 ? sides[2] : 0;
    input->batches = h->rank == 4 ? h->shape[0] : 1;
    if ((channels != 1 && channels != 3 && channels != 4) || input->batches < 1 ||
        input->batches > MAX_DIMENSION)
        ep_fail(EP_FAILED,
                "%s has bytes of shape %s; pixels are (H, W, 3) or (H, W, 4) for RGB, or (H, W) for grey",
                input->path, found);
    static const edgepack_format formats[] = {[1] = EDGEPACK_GRAY, [3] = EDGEPACK_RGB, [4] = EDGEPACK_RGBX};
    input->frame = (edgepack_frame){.format = formats[channels],
                                    .height = sides[0] > MAX_DIMENSION ? 0 : (int32_t)sides[0],
                                    .width = sides[1] > MAX_DIMENSION ? 0 : (int32_t)sides[1]};
    const char *fault = ep_frame_complete(&input->frame);
    if (fault) ep_fail(EP_FAILED, "%s has shape %s, but %s; resize it", input->path, found, fault);
    check_length(input, ep_frame_bytes(&input->frame));
}

static void take_frames(ep_npy *input, const header *h, const edgepack_frame *frame) {
    int64_t bytes = 1, each = (int64_t)ep_frame_bytes(frame);
    for (int axis = 0; axis < h->rank; axis++)
        if (__builtin_mul_overflow(bytes, h->shape[axis], &bytes)) bytes = 0;
    input->frame = *frame;
    input->batches = bytes / each;
    if (strcmp(h->type, "|u1") != 0 || bytes % each || input->batches < 1 || input->batches > MAX_DIMENSION)
        ep_fail(EP_FAILED, "%s is not uint8 in whole frames of %" PRId64 " bytes; correct it, or --frames",
                input->path, each);
    check_length(input, each);
}

ep_npy ep_npy_open(const char *path, const ep_model *model, const ep_tensor *tensor,
                   const edgepack_frame *frame) {
    ep_npy input = {.path = path, .file = fopen(path, "rb")};
    if (!input.file) cannot_read(&input);
    header h = read_header(&input);
    if (h.fortran_order) ep_fail(EP_FAILED, "%s is in Fortran order; " REMEDY, path);
    if (frame->width) {
        take_frames(&input, &h, frame);
        return input;
    }
    const ep_dtype *dtype = &tensor->dtype;
    bool takes_floats = strcmp(dtype->npy, "<f4") == 0;
    bool has_bytes = takes_floats && strcmp(h.type, "|u1") == 0;
    input.batches = count_batches(&h, tensor);
    if (takes_floats && strcmp(h.type, "<f8") == 0) input.stored = EP_DOUBLES;
    if (has_bytes && model->takes_pixels && (input.batches || !model->picture)) input.stored = EP_LEVELS;
    bool has_pixels = has_bytes && model->picture && input.stored == EP_SAME;
    if (has_bytes && !has_pixels && input.stored == EP_SAME)
        ep_fail(
            EP_FAILED,
            "%s holds '|u1' values, not float32 or float64; scale and normalise them as in training. This "
            "program takes no pixels: %s",
            path, model->no_picture);
    if (!has_pixels && input.stored == EP_SAME && strcmp(h.type, dtype->npy) != 0)
        ep_fail(EP_FAILED,
                "%s holds '%s' values, not %s%s; %ssave it with numpy.save(path, x.astype(numpy.%s))", path,
                h.type, dtype->name, takes_floats ? " or float64" : "",
                takes_floats ? "scale and normalise them as in training, then " : "", dtype->name);
    if (has_pixels) {
        take_pixels(&input, &h);
        return input;
    }
    if (input.batches == 0) {
        char found[SHAPE_TEXT_BYTES], wanted[SHAPE_TEXT_BYTES];
        ep_fail(EP_FAILED, "%s has shape %s; the model takes %s, or a multiple of its first dimension", path,
                shape_text(found, h.shape, h.rank), shape_text(wanted, tensor->shape, tensor->rank));
    }
    int64_t batch_bytes = input.stored == EP_DOUBLES ? sizeof(double) : has_bytes ? 1 : dtype->bytes;
    for (int axis = 0; axis < tensor->rank; axis++) batch_bytes *= tensor->shape[axis];
    check_length(&input, batch_bytes);
    return input;
}

void ep_npy_read(ep_npy *input, void *data, size_t bytes) {
    if (input->stored == EP_SAME) {
        read_exactly(input, data, bytes);
        return;
    }
    float *values = data;
    size_t count = bytes / sizeof *values;
    enum { CHUNK = 512 };
    double chunk[CHUNK];
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t taken = count - done < CHUNK ? count - done : CHUNK;
        read_exactly(input, chunk, taken * (input->stored == EP_DOUBLES ? sizeof *chunk : 1));
        for (size_t i = 0; i < taken; i++)
            values[done + i] = input->stored == EP_DOUBLES ? (float)chunk[i] : ((uint8_t *)chunk)[i];
    }
}

void ep_npy_close(ep_npy *input) {
    if (fgetc(input->file) != EOF) too_long(input);
    fclose(input->file);
}

void ep_npy_write_header(ep_output *output, const ep_tensor *tensor, int64_t batches) {
    ep_tensor joined = *tensor;
    if (joined.rank == 0 && batches > 1) joined = (ep_tensor){.rank = 1, .shape = {1}};
    joined.shape[0] *= batches;
    enum { PREFIX_BYTES = MAGIC_BYTES + 4, DATA_ALIGNMENT = 64 };
    char shape[SHAPE_TEXT_BYTES], text[SHAPE_TEXT_BYTES + 4 * DATA_ALIGNMENT] = MAGIC "\x01";
    int end =
        PREFIX_BYTES + sprintf(text + PREFIX_BYTES, "{'descr': '%s', 'fortran_order': False, 'shape': %s, }",
                               tensor->dtype.npy, shape_text(shape, joined.shape, joined.rank));
    while ((end + 1) % DATA_ALIGNMENT != 0) text[end++] = ' ';
    text[end++] = '\n';
    uint16_t length = (uint16_t)(end - PREFIX_BYTES);
    memcpy(text + MAGIC_BYTES + 2, &length, sizeof length);
    ep_output_write(output, text, end);
}
