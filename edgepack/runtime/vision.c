#include "vision.h"

#include <stdlib.h>
#include <string.h>

static int32_t answer(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin, int32_t end) {
    ep_find_answer(args[0]);
    return 0;
}

ep_vision *ep_vision_create(const ep_engine *network) {
    static const int32_t one = 1;
    const ep_model *model = network->model;
    const ep_picture *picture = model->picture;
    int32_t kept = model->call_count - picture->first_call;
    ep_vision *v = calloc(1, sizeof *v);
    if (!v) return NULL;
    v->engine = *network;
    v->engine.model = &v->table;
    v->table = *model;
    v->table.call_count = kept + 3;
    ep_call *calls = v->calls = calloc(kept + 3, sizeof *calls);
    ep_stage *stages = v->engine.stages = calloc(kept + 3, sizeof *stages);
    v->table.calls = calls;
    if (!ep_answers_start(&v->answers, model, network->arena, &v->plan) || !calls || !stages) {
        ep_vision_free(v);
        return NULL;
    }
    v->args[0] = &v->plan.place;
    v->args[1] = (void *)(model->weights + picture->table_offset);
    v->args[2] = network->arena + picture->offset;
    for (int i = 0; i < 3; i++) {
        v->args[3 + i] = &v->plan.planes[i];
        v->args[6 + i] = &v->plan.channels[i];
    }
    v->answer_args[0] = &v->answers;
    calls[0] = (ep_call){.rounds = 1, .tasks = v->plan.bands};
    calls[1] = (ep_call){.rounds = 1, .stage_count = 1, .tasks = &picture->height};
    memcpy(calls + 2, model->calls + picture->first_call, kept * sizeof *calls);
    memcpy(stages + 2, network->stages + picture->first_call, kept * sizeof *stages);
    calls[kept + 2] = (ep_call){.rounds = 1, .stage_count = 1, .tasks = &one};
    stages[kept + 2] = (ep_stage){.kernel = answer, .args = v->answer_args};
    return v;
}

void ep_vision_free(ep_vision *v) {
    if (!v) return;
    ep_plan_free(&v->plan);
    ep_answers_free(&v->answers);
    free(v->calls);
    free(v->engine.stages);
    free(v);
}

bool ep_vision_aim(ep_vision *v, const edgepack_frame *frame, edgepack_limits limits, bool raw) {
    if (!ep_plan_frame(&v->plan, v->table.picture, frame, v->engine.threads)) return false;
    v->answers.limits = limits;
    ep_engine_sift(&v->engine, raw ? 0 : limits.min_score);
    v->calls[0].stage_count = v->plan.plane_count;
    ep_kernel passes[] = {v->table.picture->across[v->plan.is_fine], v->table.picture->down[v->plan.is_fine]};
    for (int i = 0; i < 2; i++)
        v->engine.stages[i] = (ep_stage){passes[i], v->args, v->plan.scratch, v->plan.scratch_stride};
    return true;
}
