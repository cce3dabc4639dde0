#include "options.h"

#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "files.h"
#include "pool.h"

#define MAX_RUNS 1000000
#define MAX_DEADLINE_S 100000000

static void print_tensors(const char *kind, const ep_tensor *tensors, int count) {
    for (int i = 0; i < count; i++) {
        printf("%s %d: %s [", kind, i, tensors[i].dtype.name);
        for (int axis = 0; axis < tensors[i].rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "", tensors[i].shape[axis]);
        puts("]");
    }
}

static _Noreturn void help(const char *name, const ep_model *model) {
    printf("usage: %s --input X.npy --output Y.npy [options]\n\n"
           "Runs one model, built by edgepack, and prints its timings as JSON.\n\n"
           "  --input FILE    once for each input; k times the first dimension runs the model k times\n"
           "  --output FILE   once for each output\n"
           "  --runs N        timed inferences (default 1)\n"
           "  --warmup N      untimed inferences before them (default 1 with --runs, else 0)\n"
           "  --threads N     default %d, or fewer if there are fewer CPUs\n"
           "  --profile N     further inferences, which time each kernel call (default 0)\n"
           "  --deadline S    give up after S seconds, with status %d\n"
           "  --trace FILE    save what a binary network's layers compute, for checking\n"
           "  --marks         under --profile, mark each call for an emulator instead of timing it\n"
           "  --in-turn       for an emulator: do the threads' shares one after another, and mark each\n\n",
           name, (int)model->threads, EP_PAST_DEADLINE);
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

static void check_count(const char *kind, int given, int wanted) {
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
        {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0}};
    ep_options options = {.inputs = ep_allocate(argc, sizeof(char *)),
                          .outputs = ep_allocate(argc, sizeof(char *)),
                          .runs = -1,
                          .warmup = -1};
    int inputs = 0, outputs = 0;
    for (int code, at = optind; (code = getopt_long(argc, argv, "+:h", known, NULL)) != -1; at = optind) {
        switch (code) {
        case 'i': options.inputs[inputs++] = optarg; break;
        case 'o': options.outputs[outputs++] = optarg; break;
        case 'T': options.trace = optarg; break;
        case 'r': options.runs = number("--runs", 0, MAX_RUNS); break;
        case 'w': options.warmup = number("--warmup", 0, MAX_RUNS); break;
        case 'p': options.profile = number("--profile", 0, MAX_RUNS); break;
        case 't': options.threads = number("--threads", 1, EP_MAX_THREADS); break;
        case 'd': options.deadline_s = number("--deadline", 1, MAX_DEADLINE_S); break;
        case 'm': options.marks = true; break;
        case 'I': options.in_turn = true; break;
        case 'h': help(argv[0], model);
        case ':': ep_fail(EP_BAD_USAGE, "%s needs a value; see --help", argv[at]);
        default: ep_fail(EP_BAD_USAGE, "unknown option '%s'; see --help", argv[at]);
        }
    }
    if (optind < argc) ep_fail(EP_BAD_USAGE, "unexpected argument '%s'; see --help", argv[optind]);
    check_count("input", inputs, model->input_count);
    check_count("output", outputs, model->output_count);
    if (options.warmup < 0) options.warmup = options.runs > 0;
    if (options.runs < 0) options.runs = 1;
    return options;
}
