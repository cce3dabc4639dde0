/* Preloaded over libgomp, it does each OpenMP thread's share of a parallel loop in turn, and marks it, as
 * edgepack's pool does when it is counted. ncnn's loops are all scheduled statically, so nothing more is
 * needed. */
#include "marks.h"

static int thread, threads = 1, depth;

int omp_get_thread_num(void) { return depth > 1 ? 0 : thread; }
int omp_get_num_threads(void) { return depth > 1 ? 1 : threads; }

void GOMP_parallel(void (*share)(void *), void *data, unsigned wanted, unsigned flags) {
    if (wanted <= 1 && depth == 0) return share(data);
    if (depth++ > 0) {
        share(data);
    } else {
        for (threads = wanted; thread < threads; thread++) {
            ep_mark(EP_MARK_SHARE(thread));
            share(data);
        }
        ep_mark(EP_MARK_JOIN);
        thread = 0, threads = 1;
    }
    depth--;
}
