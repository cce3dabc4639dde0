/* The way from a frame to an answer as one table of calls: the two passes, the network, and the answer. */
#ifndef EDGEPACK_VISION_H
#define EDGEPACK_VISION_H

#include "answers.h"
#include "engine.h"

typedef struct {
    ep_engine
        engine; /* runs, times and counts as the network's own does, whose arena and threads it borrows */
    ep_model table;
    ep_call *calls;
    void *args[9], *answer_args[1];
    ep_plan plan;
    ep_answers answers;
} ep_vision;

/* For a model that has a picture. NULL if memory runs out. */
ep_vision *ep_vision_create(const ep_engine *network);
void ep_vision_free(ep_vision *vision);

/* The next run of the engine reads this complete frame. Unless it is to be `raw`, its outputs need
 * ep_engine_complete on the network's engine. False if memory runs out. */
bool ep_vision_aim(ep_vision *vision, const edgepack_frame *frame, edgepack_limits limits, bool raw);

#endif
