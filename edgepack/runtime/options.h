/* The program's command line. */
#ifndef EDGEPACK_OPTIONS_H
#define EDGEPACK_OPTIONS_H

#include <stdbool.h>

#include "model.h"

typedef struct {
    const char **inputs, **outputs; /* one for each of the model's; the caller frees the arrays */
    const char *trace;
    int runs, warmup, profile, threads, deadline_s, fps;
    int output_count; /* 0 if none are to be saved, which only pixels allow */
    bool marks, in_turn;
    edgepack_frame frame; /* of --frames, complete and with its planes' padding; else its width is 0 */
    int32_t height;       /* of the picture in it */
    edgepack_limits limits;
    bool streams, drop, raw;
} ep_options;

/* Exits after --help, or with a message about bad usage. */
ep_options ep_parse_options(int argc, char **argv, const ep_model *model);

/* Fails unless the option was given once for each. */
void ep_check_count(const char *kind, int given, int wanted);

#endif
