/* The program `run`: reads inputs, times the model, writes outputs, and prints one line of JSON. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"
#include "cpus.h"
#include "json.h"
#include "marks.h"
#include "npy.h"
#include "stream.h"

/* Raspberry Pi OS judges the load over 100 ms, and the first such period may have begun before the work. */
#define WARM_UP_MS 300
#define PACED_WARM_UP_MS 1000 /* the load depends on the clock, so the two take some periods to settle */
#define CLOCK_EVERY_MS 50

typedef struct {
    int64_t inferences;
    double cold_ms, *samples_ms, *kernel_ms;
    double warmup_ms, due_ms; /* when the next inference may begin, under --fps */
    double *clocks_mhz, clocked_ms;
    size_t clock_count;
} timings;

static void count_inference(timings *times, double elapsed_ms) {
    if (times->inferences++ == 0) times->cold_ms = elapsed_ms;
}

static double infer(ep_engine *engine, timings *times) {
    double start = ep_now_ms();
    ep_engine_run(engine);
    double elapsed_ms = ep_now_ms() - start;
    count_inference(times, elapsed_ms);
    return elapsed_ms;
}

static void infer_traced(ep_engine *engine, timings *times, ep_output *trace) {
    double start = ep_now_ms();
    for (int32_t i = 0; i < engine->model->call_count; i++) {
        const ep_call *call = &engine->model->calls[i];
        ep_engine_call(engine, i);
        ep_output_write(trace, engine->arena + call->trace_offset, call->trace_bytes);
    }
    count_inference(times, ep_now_ms() - start);
}

static __attribute__((noinline)) void run_marked(ep_engine *engine, int warmup, int runs) {
    ep_mark(EP_MARK_START);
    for (int run = 0; run < warmup; run++) ep_engine_run(engine);
    for (int run = 0; run < runs; run++) {
        ep_mark(EP_MARK_BOUNDARY);
        for (int32_t i = 0; i < engine->model->call_count; i++) {
            ep_engine_call(engine, i);
            ep_mark(EP_MARK_BOUNDARY);
        }
    }
    ep_mark(EP_MARK_STOP);
}

/* What is counted reads no clock, and starts at the same place in a page of the stack, since both vary with
 * the emulator and the environment. */
static void infer_marked(ep_engine *engine, const ep_options *options, timings *times) {
    double start = ep_now_ms();
    volatile char padding[(uintptr_t)&start % 4096 + 1];
    padding[0] = 0;
    (void)padding;
    run_marked(engine, options->warmup, options->profile);
    if (options->warmup + options->profile > 0) count_inference(times, ep_now_ms() - start);
}

static int by_value(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* Just after a timed inference, when the clock is still the one that it had. */
static void note_clock(timings *times) {
    if (times->clock_count && ep_now_ms() - times->clocked_ms < CLOCK_EVERY_MS) return;
    times->clocks_mhz[times->clock_count++] = ep_clock_mhz();
    times->clocked_ms = ep_now_ms();
}

static void await_turn(timings *times, int fps) {
    if (!fps) return;
    double now_ms = ep_now_ms();
    if (times->due_ms > now_ms) usleep((useconds_t)((times->due_ms - now_ms) * 1e3));
    times->due_ms = (times->due_ms > now_ms ? times->due_ms : now_ms) + 1e3 / fps;
}

static void warm_up(ep_engine *engine, const ep_options *options, timings *times) {
    double least_ms = !ep_clock_follows_load(&engine->cpus) ? 0
                      : options->fps                        ? PACED_WARM_UP_MS
                                                            : WARM_UP_MS;
    double start = ep_now_ms();
    for (int run = 0; run < options->warmup || times->warmup_ms < least_ms; run++) {
        await_turn(times, options->fps);
        infer(engine, times);
        times->warmup_ms = ep_now_ms() - start;
    }
}

/* Apart from the samples, since reading the clock after every call slows an inference down. */
static void time_calls(ep_engine *engine, timings *times, size_t runs) {
    size_t calls = engine->model->call_count;
    double *taken = ep_allocate(calls, runs * sizeof *taken);
    for (size_t run = 0; run < runs; run++) {
        double start = ep_now_ms(), before = start;
        for (size_t i = 0; i < calls; i++) {
            ep_engine_call(engine, (int32_t)i);
            double after = ep_now_ms();
            taken[i * runs + run] = after - before;
            before = after;
        }
        count_inference(times, before - start);
        note_clock(times);
    }
    times->kernel_ms = ep_allocate(calls, sizeof *times->kernel_ms);
    for (size_t i = 0; i < calls; i++) times->kernel_ms[i] = median(taken + i * runs, runs);
    free(taken);
}

static void benchmark(ep_engine *engine, const ep_options *options, timings *times) {
    times->samples_ms = ep_allocate(options->runs, sizeof *times->samples_ms);
    times->clocks_mhz = ep_allocate(options->runs + options->profile, sizeof *times->clocks_mhz);
    if (options->warmup && !options->marks) warm_up(engine, options, times);
    for (int run = 0; run < options->runs; run++) {
        await_turn(times, options->fps);
        times->samples_ms[run] = infer(engine, times);
        note_clock(times);
    }
    if (options->marks)
        infer_marked(engine, options, times);
    else if (options->profile > 0)
        time_calls(engine, times, options->profile);
}

/* Not getrusage, whose figure includes what the process held before it became this program. */
static void print_peak_memory(void) {
    long long kibibytes = -1;
    FILE *status = fopen("/proc/self/status", "r");
    if (status) {
        char line[256];
        while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %lld", &kibibytes);
        fclose(status);
    }
    if (kibibytes < 0)
        printf("null");
    else
        printf("%lld", kibibytes * 1024);
}

static void print_times(const char *key, const double *values, int count) {
    printf(", \"%s\": [", key);
    for (int i = 0; i < count; i++) printf("%s%.6f", i ? ", " : "", values[i]);
    printf("]");
}

static void print_report(const ep_engine *engine, timings *times, int runs, const char *answer) {
    printf("{\"version\": 1, \"threads\": %d, \"cpus\": [", engine->threads);
    for (int cpu = 0, listed = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &engine->cpus)) printf("%s%d", listed++ ? ", " : "", cpu);
    printf("], \"cold_ms\": %.6f, \"warmup_ms\": %.3f", times->cold_ms, times->warmup_ms);
    if (times->clock_count) printf(", \"clock_mhz\": %.0f", median(times->clocks_mhz, times->clock_count));
    print_times("samples_ms", times->samples_ms, runs);
    print_times("kernel_ms", times->kernel_ms, times->kernel_ms ? engine->model->call_count : 0);
    printf(", \"peak_memory_bytes\": ");
    print_peak_memory();
    if (answer) printf(", \"answer\": {%s}", answer);
    puts("}");
    if (fflush(stdout) != 0) ep_fail(EP_FAILED, "cannot print the timings: %s", strerror(errno));
}

static ep_npy *open_inputs(const ep_model *model, const ep_options *options) {
    const char **paths = options->inputs;
    ep_npy *inputs = ep_allocate(model->input_count, sizeof *inputs);
    for (int i = 0; i < model->input_count; i++) {
        inputs[i] = ep_npy_open(paths[i], model, &model->inputs[i], &options->frame);
        if (inputs[i].batches != inputs[0].batches)
            ep_fail(EP_FAILED,
                    "%s holds %" PRId64 " batches but %s holds %" PRId64 "; give every input as many",
                    paths[i], inputs[i].batches, paths[0], inputs[0].batches);
    }
    return inputs;
}

static ep_engine *start_engine(const ep_model *model, const ep_options *options) {
    ep_pool_in_turn = options->in_turn;
    ep_engine *engine = ep_engine_create(model, options->threads, true);
    if (!engine)
        ep_fail(EP_FAILED,
                "cannot get the model's memory (%.1f MB for activations) and threads: %s; free some "
                "memory or use fewer --threads",
                model->arena_bytes / 1e6, strerror(errno));
    ep_flush_denormals();
    return engine;
}

static ep_vision *start_vision(const ep_engine *network) {
    ep_vision *vision = ep_vision_create(network);
    if (!vision) ep_out_of_memory();
    return vision;
}

static char *answer_text(const ep_vision *vision, bool raw) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (out) ep_print_answer(out, vision, raw);
    if (!out || fclose(out) != 0) ep_out_of_memory();
    return text;
}

static ep_output **open_outputs(const ep_model *model, const ep_options *options, int64_t batches) {
    for (int i = 0; i < model->input_count; i++) {
        for (int o = 0; o < options->output_count; o++)
            ep_refuse_overwrite(options->outputs[o], options->inputs[i]);
        if (options->trace) ep_refuse_overwrite(options->trace, options->inputs[i]);
    }
    ep_output **outputs = ep_allocate(options->output_count, sizeof *outputs);
    for (int i = 0; i < options->output_count; i++) {
        outputs[i] = ep_output_open(options->outputs[i]);
        ep_npy_write_header(outputs[i], &model->outputs[i], batches);
    }
    return outputs;
}

int main(int argc, char **argv) {
    const ep_model *model = &ep_the_model;
    ep_options options = ep_parse_options(argc, argv, model);
    const char *error = ep_cpu_error(model);
    if (error) ep_fail(EP_FAILED, "%s", error);
    ep_guard_outputs(options.deadline_s);
    if (options.streams) ep_stream(start_vision(start_engine(model, &options)), &options);

    ep_npy *inputs = open_inputs(model, &options);
    int64_t batches = model->input_count > 0 ? inputs[0].batches : 1;
    edgepack_frame frame = inputs[0].frame;
    if (!frame.width) ep_check_count("output", options.output_count, model->output_count);
    ep_output **outputs = open_outputs(model, &options, batches);
    ep_output *trace = options.trace ? ep_output_open(options.trace) : NULL;

    ep_engine *network = start_engine(model, &options);
    ep_vision *vision = frame.width ? start_vision(network) : NULL;
    ep_engine *engine = vision ? &vision->engine : network;
    void *pixels = vision ? ep_allocate(ep_frame_bytes(&frame), 1) : NULL;
    char *answer = NULL;
    timings times = {0};
    for (int64_t batch = 0; batch < batches; batch++) {
        if (vision) {
            ep_npy_read(&inputs[0], pixels, ep_frame_bytes(&frame));
            edgepack_frame shown = ep_frame_in(&frame, pixels, options.height);
            if (!ep_vision_aim(vision, &shown, options.limits, options.raw || batch > 0)) ep_out_of_memory();
        }
        for (int i = 0; i < model->input_count && !vision; i++) {
            const ep_tensor *tensor = &model->inputs[i];
            ep_npy_read(&inputs[i], engine->arena + tensor->offset, ep_tensor_bytes(tensor));
        }
        if (batch == 0) benchmark(engine, &options, &times);
        if (trace)
            infer_traced(engine, &times, trace);
        else if (batch > 0 || times.inferences == 0)
            infer(engine, &times);
        if (vision && batch == 0) answer = answer_text(vision, options.raw);
        if (options.output_count) ep_engine_complete(network);
        for (int i = 0; i < options.output_count; i++) {
            const ep_tensor *tensor = &model->outputs[i];
            ep_output_write(outputs[i], engine->arena + tensor->offset, ep_tensor_bytes(tensor));
        }
    }
    for (int i = 0; i < model->input_count; i++) ep_npy_close(&inputs[i]);
    ep_outputs_commit();
    print_report(engine, &times, options.runs, answer);

    ep_vision_free(vision);
    ep_engine_free(network);
    free(answer);
    free(pixels);
    free(times.samples_ms);
    free(times.kernel_ms);
    free(times.clocks_mhz);
    free(inputs);
    free(outputs);
    free(options.inputs);
    free(options.outputs);
    return 0;
}
