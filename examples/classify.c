/* Classifies raw, normalised float32 inputs from stdin, with a model that has one input and one output.
 *
 *     cc classify.c -I BUNDLE -L BUNDLE -ledgepack_model -Wl,-rpath,BUNDLE -o classify
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "edgepack.h"

int main(void) {
    size_t input_size = edgepack_input(0).size, classes = edgepack_output(0).size;
    float *input = malloc(input_size * sizeof *input), *scores = malloc(classes * sizeof *scores);
    edgepack_model *model = edgepack_load(0);
    if (!input || !scores || !model) {
        const char *cause = errno == ENOEXEC ? edgepack_cpu_error() : strerror(errno);
        fprintf(stderr, "cannot load the model: %s\n", cause);
        return 1;
    }
    const float *inputs[] = {input};
    float *outputs[] = {scores};
    size_t bytes;
    while ((bytes = fread(input, 1, input_size * sizeof *input, stdin)) == input_size * sizeof *input) {
        edgepack_run(model, inputs, outputs);
        size_t best = 0;
        for (size_t i = 1; i < classes; i++)
            if (scores[i] > scores[best]) best = i;
        printf("class %zu, score %.4f\n", best, scores[best]);
    }
    edgepack_free(model);
    free(input);
    free(scores);
    if (bytes)
        fprintf(stderr, "%zu bytes are left over; give %zu floats for each input\n", bytes, input_size);
    return bytes != 0;
}
