#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct ep_output {
    ep_output *next;
    const char *path; /* as the user gave it */
    int descriptor;
    char target[PATH_MAX + NAME_MAX + 2];
    char temporary[PATH_MAX + 32]; /* empty for a device or a pipe, which is written in place */
};

static ep_output *_Atomic outputs;

static void remove_unfinished(void) {
    for (ep_output *output = outputs; output; output = output->next)
        if (output->temporary[0]) unlink(output->temporary);
}

void ep_fail(int status, const char *format, ...) {
    remove_unfinished();
    va_list values;
    va_start(values, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    va_end(values);
    _exit(status);
}

void ep_out_of_memory(void) {
    ep_fail(EP_FAILED, "out of memory; ask for fewer runs or smaller frames, or free some");
}

void *ep_allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) ep_out_of_memory();
    return memory;
}

static void on_signal(int number) {
    remove_unfinished();
    if (number == SIGALRM) {
        static const char message[] = "error: the run passed its --deadline\n";
        ssize_t ignored = write(STDERR_FILENO, message, sizeof message - 1);
        (void)ignored;
        _exit(EP_PAST_DEADLINE);
    }
    signal(number, SIG_DFL);
    raise(number);
}

void ep_guard_outputs(unsigned deadline_s) {
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGILL, SIGBUS, SIGSEGV};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
        if (signal(fatal[i], on_signal) == SIG_IGN) signal(fatal[i], SIG_IGN); /* as under nohup */
    signal(SIGXFSZ, SIG_IGN); /* a write past the file size limit then fails like any other */
    signal(SIGALRM, on_signal);
    alarm(deadline_s);
}

static _Noreturn void cannot_write(const ep_output *output) {
    ep_fail(EP_FAILED, "cannot write %s: %s; choose a writable file path with free space", output->path,
            strerror(errno));
}

/* Follows links, so that a link's file is replaced and two names for one file are recognised. */
static void find_target(ep_output *output) {
    if (realpath(output->path, output->target)) return;
    if (errno != ENOENT) cannot_write(output);
    char copy[PATH_MAX], folder[PATH_MAX];
    const char *slash = strrchr(output->path, '/'), *name = slash ? slash + 1 : output->path;
    snprintf(copy, sizeof copy, "%s", output->path);
    if (!*name || !realpath(dirname(copy), folder)) cannot_write(output);
    snprintf(output->target, sizeof output->target, "%s/%s", strcmp(folder, "/") ? folder : "", name);
}

void ep_refuse_overwrite(const char *output, const char *input) {
    struct stat a, b;
    if (stat(output, &a) == 0 && stat(input, &b) == 0 && S_ISREG(a.st_mode) && a.st_dev == b.st_dev &&
        a.st_ino == b.st_ino)
        ep_fail(EP_BAD_USAGE, "writing %s would destroy the input %s; choose another name", output, input);
}

ep_output *ep_output_open(const char *path) {
    ep_output *output = ep_allocate(1, sizeof *output);
    output->path = path;
    output->next = outputs;
    outputs = output;
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        output->descriptor = open(path, O_WRONLY);
        if (output->descriptor < 0) cannot_write(output);
        return output;
    }
    find_target(output);
    for (ep_output *other = output->next; other; other = other->next)
        if (strcmp(other->target, output->target) == 0)
            ep_fail(EP_BAD_USAGE, "%s is named twice; give each output a file of its own", path);
    int folder_length = (int)(strrchr(output->target, '/') - output->target);
    snprintf(output->temporary, sizeof output->temporary, "%.*s/.edgepack-XXXXXX", folder_length,
             output->target);
    output->descriptor = mkstemp(output->temporary);
    if (output->descriptor < 0) {
        output->temporary[0] = '\0';
        cannot_write(output);
    }
    mode_t mask = umask(0);
    umask(mask);
    fchmod(output->descriptor, 0666 & ~mask);
    return output;
}

void ep_output_write(ep_output *output, const void *data, size_t bytes) {
    for (const char *next = data; bytes > 0;) {
        ssize_t written = write(output->descriptor, next, bytes);
        if (written < 0) cannot_write(output);
        next += written;
        bytes -= (size_t)written;
    }
}

void ep_outputs_commit(void) {
    for (ep_output *output = outputs; output; output = output->next)
        if (close(output->descriptor) != 0) cannot_write(output);
    while (outputs) {
        ep_output *output = outputs;
        if (output->temporary[0] && rename(output->temporary, output->target) != 0) cannot_write(output);
        outputs = output->next;
        free(output);
    }
}
