#include "options.h"

#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "answers.h"
#include "files.h"
#include "pool.h"

#define MAX_RUNS 1000000
#define MAX_DEADLINE_S 100000000
#define MAX_TOP 100000
#define MAX_FPS 1000
#define FORMAT_NAMES "rgb, bgr, rgbx, bgrx, gray, yuv420, nv12, nv21 or yuyv"

static const char *const FORMATS[] = {"rgb",  "bgr",  "gray", "yuv420", "nv12",
                                      "nv21", "yuyv", "rgbx", "bgrx",   NULL};
static const char *const COLOURS[] = {"bt601", "bt709", "bt601-full", "bt709-full", NULL};

static void print_tensors(const char *kind, const ep_tensor *tensors, int count) {
    for (int i = 0; i < count; i++) {
        printf("%s %d: %s [", kind, i, tensors[i].dtype.name);
        for (int axis = 0; axis < tensors[i].rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "", tensors[i].shape[axis]);
        puts("]");
    }
}

static _Noreturn void help(const char *name, const ep_model *model) {
    printf("usage: %s --input X.npy --output Y.npy [options]\n"
           "       %s --frames FORMAT:WxH [options] < FRAMES\n\n"
           "Runs one model, built by edgepack, and prints its timings, or each frame's answer, as JSON.\n\n"
           "  --input FILE    once for each input; k times the first dimension runs the model k times\n"
           "  --output FILE   once for each output\n"
           "  --runs N        timed inferences (default 1)\n"
           "  --warmup N      untimed inferences before them (default 1 with --runs, else 0); any\n"
           "                  go on until a governor that follows the load has raised the clock\n"
           "  --fps N         begin N inferences a second, and rest between them, as with a camera\n"
           "  --threads N     default %d, or fewer if there are fewer CPUs\n"
           "  --profile N     further inferences, which time each kernel call (default 0)\n"
           "  --deadline S    give up after S seconds, with status %d\n"
           "  --trace FILE    save what a binary network's layers compute, for checking\n"
           "  --marks         under --profile, mark each call for an emulator instead of timing it\n"
           "  --in-turn       for an emulator: do the threads' shares one after another, and mark each\n\n",
           name, name, (int)model->threads, EP_PAST_DEADLINE);
    edgepack_limits limits = ep_default_limits(model);
    if (model->picture)
        printf("An input may also be pixels: uint8 RGB of shape (H, W, 3 or 4), or grey of (H, W).\n\n"
               "  --frames F:WxH  raw " FORMAT_NAMES ", up to %d a side:\n"
               "                  from standard input, or else the bytes of the array that --input names\n"
               "  --stride N      bytes from row to row of the first plane, if rows are padded\n"
               "  --plane-height N  rows of the first plane, if planes are padded\n"
               "  --colours NAME  of YUV: bt601 (default), bt709, bt601-full (rpicam-vid's) or bt709-full\n"
               "  --drop          skip to the newest frame when frames come faster than answers are read\n"
               "  --top N         the most classes or boxes (default %d)\n"
               "  --min-score X   the least score of one (default %g)\n"
               "  --overlap X     the intersection over union past which a box hides another (default %g)\n"
               "  --raw           print the outputs' values too\n\n",
               EDGEPACK_MAX_SIDE, (int)limits.top, limits.min_score, limits.overlap);
    else
        printf("It takes no frames or pixels: %s.\n\n", model->no_picture);
    print_tensors("input", model->inputs, model->input_count);
    print_tensors("output", model->outputs, model->output_count);
    exit(0);
}

static int number(const char *option, int least, int most) {
    char *end;
    long value = strtol(optarg, &end, 10);
    if (!isdigit((unsigned char)*optarg) || *end || value < least || value > most)
        ep_fail(EP_BAD_USAGE, "%s takes a whole number from %d to %d, not '%s'", option, least, most, optarg);
    return (int)value;
}

static float share(const char *option) {
    char *end;
    float value = strtof(optarg, &end);
    if (end == optarg || *end || !(value >= 0 && value <= 1))
        ep_fail(EP_BAD_USAGE, "%s takes a number from 0 to 1, not '%s'", option, optarg);
    return value;
}

/* The place of the argument's first `length` characters among the names, or -1. */
static int among(const char *const *names, size_t length) {
    for (int i = 0; names[i]; i++)
        if (strlen(names[i]) == length && strncmp(optarg, names[i], length) == 0) return i;
    return -1;
}

static edgepack_colours colours(void) {
    int index = among(COLOURS, strlen(optarg));
    if (index < 0)
        ep_fail(EP_BAD_USAGE, "--colours takes bt601, bt709, bt601-full or bt709-full, not '%s'", optarg);
    return index;
}

/* -1 unless `before` and digits come next. A number stops growing once it is too large. */
static int32_t side(char **cursor, char before) {
    if (**cursor != before || !isdigit((unsigned char)(*cursor)[1])) return -1;
    int32_t value = 0;
    while (isdigit((unsigned char)*++*cursor))
        if (value <= EDGEPACK_MAX_SIDE) value = 10 * value + (**cursor - '0');
    return value;
}

static void describe_frames(edgepack_frame *frame) {
    char *cursor = optarg + strcspn(optarg, ":");
    int format = among(FORMATS, cursor - optarg);
    frame->format = format;
    frame->width = side(&cursor, ':');
    frame->height = side(&cursor, 'x');
    if (format < 0 || frame->width < 0 || frame->height < 0 || *cursor)
        ep_fail(EP_BAD_USAGE,
                "--frames takes a format and a size, such as yuv420:640x480, not '%s'; the format "
                "is " FORMAT_NAMES,
                optarg);
}

static void check_frames(ep_options *options, const ep_model *model, int plane_height) {
    if (!model->picture) ep_fail(EP_BAD_USAGE, "this program takes no frames: %s", model->no_picture);
    const char *fault = ep_frame_complete(&options->frame);
    if (fault) ep_fail(EP_BAD_USAGE, "cannot take these frames: %s; correct --frames or --stride", fault);
    options->height = options->frame.height;
    if (plane_height && plane_height < options->height)
        ep_fail(EP_BAD_USAGE, "--plane-height is %d, and the frames have %d rows; give at least as many",
                plane_height, (int)options->height);
    if (plane_height) options->frame.height = plane_height;
}

void ep_check_count(const char *kind, int given, int wanted) {
    if (given != wanted)
        ep_fail(EP_BAD_USAGE, "the model has %d %s%s, but --%s was given %d time%s; see --help", wanted, kind,
                wanted == 1 ? "" : "s", kind, given, given == 1 ? "" : "s");
}

ep_options ep_parse_options(int argc, char **argv, const ep_model *model) {
    static const struct option known[] = {
        {"input", required_argument, NULL, 'i'},   {"output", required_argument, NULL, 'o'},
        {"runs", required_argument, NULL, 'r'},    {"warmup", required_argument, NULL, 'w'},
        {"threads", required_argument, NULL, 't'}, {"profile", required_argument, NULL, 'p'},
        {"trace", required_argument, NULL, 'T'},   {"deadline", required_argument, NULL, 'd'},
        {"marks", no_argument, NULL, 'm'},         {"in-turn", no_argument, NULL, 'I'},
        {"frames", required_argument, NULL, 'F'},  {"stride", required_argument, NULL, 'S'},
        {"colours", required_argument, NULL, 'C'}, {"drop", no_argument, NULL, 'D'},
        {"top", required_argument, NULL, 'K'},     {"min-score", required_argument, NULL, 'M'},
        {"overlap", required_argument, NULL, 'O'}, {"raw", no_argument, NULL, 'R'},
        {"fps", required_argument, NULL, 'f'},     {"plane-height", required_argument, NULL, 'H'},
        {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0}};
    ep_options options = {.inputs = ep_allocate(argc, sizeof(char *)),
                          .outputs = ep_allocate(argc, sizeof(char *)),
                          .runs = -1,
                          .warmup = -1,
                          .limits = ep_default_limits(model)};
    int inputs = 0, plane_height = 0;
    bool has_frames = false;
    const char *for_files = NULL, *for_frames = NULL;
    for (int code, at = optind; (code = getopt_long(argc, argv, "+:h", known, NULL)) != -1; at = optind) {
        if (strchr("oTrwpmIf", code)) for_files = argv[at];
        if (strchr("SHCD", code)) for_frames = argv[at];
        switch (code) {
        case 'i': options.inputs[inputs++] = optarg; break;
        case 'o': options.outputs[options.output_count++] = optarg; break;
        case 'T': options.trace = optarg; break;
        case 'r': options.runs = number("--runs", 0, MAX_RUNS); break;
        case 'w': options.warmup = number("--warmup", 0, MAX_RUNS); break;
        case 'p': options.profile = number("--profile", 0, MAX_RUNS); break;
        case 't': options.threads = number("--threads", 1, EP_MAX_THREADS); break;
        case 'd': options.deadline_s = number("--deadline", 1, MAX_DEADLINE_S); break;
        case 'f': options.fps = number("--fps", 1, MAX_FPS); break;
        case 'm': options.marks = true; break;
        case 'I': options.in_turn = true; break;
        case 'F': has_frames = true, describe_frames(&options.frame); break;
        case 'S': options.frame.strides[0] = number("--stride", 1, EDGEPACK_MAX_STRIDE); break;
        case 'H': plane_height = number("--plane-height", 1, EDGEPACK_MAX_SIDE); break;
        case 'C': options.frame.colours = colours(); break;
        case 'D': options.drop = true; break;
        case 'K': options.limits.top = number("--top", 1, MAX_TOP); break;
        case 'M': options.limits.min_score = share("--min-score"); break;
        case 'O': options.limits.overlap = share("--overlap"); break;
        case 'R': options.raw = true; break;
        case 'h': help(argv[0], model);
        case ':': ep_fail(EP_BAD_USAGE, "%s needs a value; see --help", argv[at]);
        default: ep_fail(EP_BAD_USAGE, "unknown option '%s'; see --help", argv[at]);
        }
    }
    if (optind < argc) ep_fail(EP_BAD_USAGE, "unexpected argument '%s'; see --help", argv[optind]);
    if (has_frames)
        check_frames(&options, model, plane_height);
    else if (for_frames)
        ep_fail(EP_BAD_USAGE, "%s needs --frames; see --help", for_frames);
    if ((options.streams = has_frames && inputs == 0)) {
        if (for_files) ep_fail(EP_BAD_USAGE, "%s needs --input; see --help", for_files);
        return options;
    }
    ep_check_count("input", inputs, model->input_count);
    if (options.output_count || !model->picture)
        ep_check_count("output", options.output_count, model->output_count);
    if (options.warmup < 0) options.warmup = options.runs > 0;
    if (options.runs < 0) options.runs = 1;
    return options;
}
