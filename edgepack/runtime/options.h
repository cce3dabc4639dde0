/* The program's command line. */
#ifndef EDGEPACK_OPTIONS_H
#define EDGEPACK_OPTIONS_H

#include <stdbool.h>

#include "model.h"

typedef struct {
    const char **inputs, **outputs; /* one for each of the model's; the caller frees the arrays */
    const char *trace;
    int runs, warmup, profile, threads, deadline_s;
    bool marks, in_turn;
} ep_options;

/* Exits after --help, or with a message about bad usage. */
ep_options ep_parse_options(int argc, char **argv, const ep_model *model);

#endif
