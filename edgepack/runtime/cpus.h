/* Which CPUs the threads may use, and whether they can run the model. */
#ifndef EDGEPACK_CPUS_H
#define EDGEPACK_CPUS_H

#include <sched.h>
#include <stdbool.h>

#include "model.h"

/* The CPUs with this part id among those that the calling thread may use. Where there is none, or the
 * part is 0, all that it may use, and the result is false. */
bool ep_find_cluster(int part, cpu_set_t *cluster);

/* Why this CPU cannot run the model, and what to do; NULL if it can. */
const char *ep_cpu_error(const ep_model *model);

#endif
