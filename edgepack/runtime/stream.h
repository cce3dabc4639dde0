/* `run --frames`: raw frames from standard input, and a line of JSON for each. */
#ifndef EDGEPACK_STREAM_H
#define EDGEPACK_STREAM_H

#include "options.h"
#include "vision.h"

/* Ends the program, when the input ends or nobody reads the output any more. */
_Noreturn void ep_stream(ep_vision *vision, const ep_options *options);

#endif
