/* Runs the frames on standard input, each twice: with every plane just after memory that may not be touched,
 * and just before it. Writes the model's first output for each. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "edgepack.h"

int main(int argc, char **argv) {
    edgepack_model *model = edgepack_load(atoi(argv[1]));
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    struct {
        int32_t format, width, height, colours, strides[3], bytes[3];
    } given;
    while (fread(&given, sizeof given, 1, stdin) == 1) {
        edgepack_frame frame = {given.format, given.width, given.height, .colours = given.colours};
        char *starts[3];
        size_t rooms[3];
        for (int i = 0; i < 3; i++) {
            rooms[i] = (given.bytes[i] + page - 1) / page * page;
            starts[i] = (char *)mmap(NULL, rooms[i] + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
            mprotect(starts[i], rooms[i], PROT_READ | PROT_WRITE);
            if (fread(starts[i], 1, given.bytes[i], stdin) != (size_t)given.bytes[i]) return 2;
            frame.planes[i] = starts[i];
            frame.strides[i] = given.strides[i];
        }
        for (int turn = 0; turn < 2; turn++) {
            edgepack_port output = edgepack_output_port(model, 0);
            memset(output.data, 0xff, output.bytes);
            if (!edgepack_run_frame(model, &frame, NULL)) return 3;
            fwrite(output.data, 1, output.bytes, stdout);
            for (int i = 0; i < 3; i++)
                frame.planes[i] = memmove(starts[i] + rooms[i] - given.bytes[i], starts[i], given.bytes[i]);
        }
        for (int i = 0; i < 3; i++) munmap(starts[i] - page, rooms[i] + 2 * page);
    }
    edgepack_free(model);
    return 0;
}
