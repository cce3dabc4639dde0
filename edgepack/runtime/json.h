/* An answer as members of a JSON object. */
#ifndef EDGEPACK_JSON_H
#define EDGEPACK_JSON_H

#include <stdio.h>

#include "vision.h"

/* With `raw`, or for a model without a task, the outputs are among them. */
void ep_print_answer(FILE *out, const ep_vision *vision, bool raw);

#endif
