/* Prints the answer to each raw NV12 frame of 640x480 on stdin.
 *
 *     cc frames.c -I BUNDLE -L BUNDLE -ledgepack_model -Wl,-rpath,BUNDLE -o frames
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "edgepack.h"

int main(void) {
    static unsigned char pixels[640 * 480 * 3 / 2];
    edgepack_frame frame = {.format = EDGEPACK_NV12, .width = 640, .height = 480, .planes = {pixels}};
    edgepack_model *model = edgepack_load(0);
    if (!model) {
        const char *cause = errno == ENOEXEC ? edgepack_cpu_error() : strerror(errno);
        fprintf(stderr, "cannot load the model: %s\n", cause);
        return 1;
    }
    while (fread(pixels, sizeof pixels, 1, stdin) == 1) {
        const edgepack_answer *answer = edgepack_run_frame(model, &frame, NULL);
        if (!answer) {
            fprintf(stderr, "cannot take the frame: %s\n", edgepack_frame_error(model));
            return 1;
        }
        for (const edgepack_item *item = answer->items; item < answer->items + answer->count; item++)
            printf("%s (class %d) %.3f; ", item->label ? item->label : "", (int)item->index, item->score);
        puts("");
    }
    edgepack_free(model);
    return 0;
}
