/* The public interface, edgepack.h. It leaves the calling thread as it found it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpus.h"
#include "edgepack.h"
#include "vision.h"

_Static_assert(sizeof((edgepack_tensor){0}.shape) == sizeof((ep_tensor){0}.shape), "one greatest rank");

struct edgepack_model {
    ep_engine *engine;
    pid_t process;
    ep_vision *vision; /* from the first frame on */
    const char *frame_error;
    bool has_lent_outputs; /* the caller may read them at any time */
};

/* A child of fork() has none of its parent's workers, and another thread may have been planning a frame. */
static ep_engine *engine_of(edgepack_model *model) {
    pid_t process = getpid();
    if (model->process != process) {
        model->process = process;
        model->vision = NULL;
        ep_engine_start_threads(model->engine, false);
    }
    return model->engine;
}

const char *edgepack_cpu_error(void) { return ep_cpu_error(&ep_the_model); }

edgepack_model *edgepack_load(int threads) {
    if (ep_cpu_error(&ep_the_model)) {
        errno = ENOEXEC;
        return NULL;
    }
    edgepack_model *model = malloc(sizeof *model);
    if (!model) return NULL;
    *model = (edgepack_model){.engine = ep_engine_create(&ep_the_model, threads, false), .process = getpid()};
    if (model->engine) return model;
    int error = errno;
    free(model);
    errno = error;
    return NULL;
}

void edgepack_free(edgepack_model *model) {
    if (!model) return;
    ep_engine *engine = engine_of(model);
    ep_vision_free(model->vision);
    ep_engine_free(engine);
    free(model);
}

/* The caller does a share of the work, so a caller that is free to run on a little core moves to the cluster.
 */
static bool enter_cluster(const ep_engine *engine, cpu_set_t *before) {
    if (!engine->has_cluster || sched_getaffinity(0, sizeof *before, before) != 0) return false;
    cpu_set_t during;
    CPU_AND(&during, before, &engine->cpus);
    return CPU_COUNT(&during) > 0 && !CPU_EQUAL(&during, before) &&
           sched_setaffinity(0, sizeof during, &during) == 0;
}

static void run_here(ep_engine *engine, void (*run)(ep_engine *)) {
    cpu_set_t callers_cpus;
    bool moved = enter_cluster(engine, &callers_cpus);
    unsigned callers_mode = ep_flush_denormals();
    run(engine);
    ep_restore_denormals(callers_mode);
    if (moved) sched_setaffinity(0, sizeof callers_cpus, &callers_cpus);
}

static void run_whole(ep_engine *engine) {
    ep_engine_sift(engine, 0);
    ep_engine_run(engine);
}

static int fail(int error) {
    errno = error;
    return -1;
}

static bool are_floats(const ep_tensor *tensors, int count) {
    while (count > 0 && strcmp(tensors[count - 1].dtype.name, "float32") == 0) count--;
    return count == 0;
}

int edgepack_run(edgepack_model *model, const float *const *inputs, float *const *outputs) {
    const ep_model *table = &ep_the_model;
    bool valid = model && inputs && outputs;
    for (int i = 0; valid && i < table->input_count; i++) valid = inputs[i] != NULL;
    for (int i = 0; valid && i < table->output_count; i++) valid = outputs[i] != NULL;
    if (!valid) return fail(EINVAL);
    if (!are_floats(table->inputs, table->input_count) || !are_floats(table->outputs, table->output_count))
        return fail(ENOTSUP);
    ep_engine *engine = engine_of(model);
    for (int i = 0; i < table->input_count; i++)
        memcpy(engine->arena + table->inputs[i].offset, inputs[i], ep_tensor_bytes(&table->inputs[i]));
    run_here(engine, run_whole);
    for (int i = 0; i < table->output_count; i++)
        memcpy(outputs[i], engine->arena + table->outputs[i].offset, ep_tensor_bytes(&table->outputs[i]));
    return 0;
}

int edgepack_invoke(edgepack_model *model) {
    if (!model) return fail(EINVAL);
    run_here(engine_of(model), run_whole);
    return 0;
}

edgepack_limits edgepack_default_limits(void) { return ep_default_limits(&ep_the_model); }

int edgepack_keypoint_count(void) { return ep_the_model.head.keypoint_shape[0]; }
const char *edgepack_label(int index) { return ep_label(&ep_the_model.head, index); }

static const edgepack_answer *refuse(edgepack_model *model, int error, const char *cause) {
    if (model) model->frame_error = cause;
    errno = error;
    return NULL;
}

const edgepack_answer *edgepack_run_frame(edgepack_model *model, const edgepack_frame *given,
                                          const edgepack_limits *chosen) {
    if (!model || !given || !given->planes[0]) return refuse(model, EINVAL, "it has no pixels");
    if (!ep_the_model.picture) return refuse(model, ENOTSUP, ep_the_model.no_picture);
    edgepack_frame frame = *given;
    const char *fault = ep_frame_complete(&frame);
    if (fault) return refuse(model, EINVAL, fault);
    edgepack_limits limits = chosen ? *chosen : ep_default_limits(&ep_the_model);
    if (!(limits.top >= 1 && limits.min_score >= 0 && limits.min_score <= 1 && limits.overlap >= 0 &&
          limits.overlap <= 1))
        return refuse(model, EINVAL, "top is at least 1, and min_score and overlap are from 0 to 1");
    ep_engine *network = engine_of(model);
    if (!model->vision) model->vision = ep_vision_create(network);
    if (!model->vision || !ep_vision_aim(model->vision, &frame, limits, model->has_lent_outputs))
        return refuse(model, ENOMEM, "there is too little memory");
    model->frame_error = NULL;
    run_here(&model->vision->engine, ep_engine_run);
    return &model->vision->answers.answer;
}

const char *edgepack_frame_error(const edgepack_model *model) { return model ? model->frame_error : NULL; }

static edgepack_tensor describe(const ep_tensor *tensors, int count, int index) {
    edgepack_tensor tensor = {0};
    if (index >= 0 && index < count) {
        tensor.rank = tensors[index].rank;
        memcpy(tensor.shape, tensors[index].shape, sizeof tensor.shape);
        tensor.size = ep_tensor_bytes(&tensors[index]) / tensors[index].dtype.bytes;
    }
    return tensor;
}

int edgepack_input_count(void) { return ep_the_model.input_count; }
int edgepack_output_count(void) { return ep_the_model.output_count; }

edgepack_tensor edgepack_input(int index) {
    return describe(ep_the_model.inputs, ep_the_model.input_count, index);
}

edgepack_tensor edgepack_output(int index) {
    return describe(ep_the_model.outputs, ep_the_model.output_count, index);
}

static edgepack_port port(edgepack_model *model, const ep_tensor *tensors, int count, int index) {
    if (!model || index < 0 || index >= count) return (edgepack_port){0};
    const ep_tensor *tensor = &tensors[index];
    return (edgepack_port){tensor->name, tensor->dtype.name, model->engine->arena + tensor->offset,
                           ep_tensor_bytes(tensor)};
}

edgepack_port edgepack_input_port(edgepack_model *model, int index) {
    return port(model, ep_the_model.inputs, ep_the_model.input_count, index);
}

edgepack_port edgepack_output_port(edgepack_model *model, int index) {
    edgepack_port found = port(model, ep_the_model.outputs, ep_the_model.output_count, index);
    if (!found.data) return found;
    model->has_lent_outputs = true;
    if (ep_sieve_in(&ep_the_model, model->engine->arena)) run_here(engine_of(model), ep_engine_complete);
    return found;
}

void edgepack_release_outputs(edgepack_model *model) {
    if (model) model->has_lent_outputs = false;
}
