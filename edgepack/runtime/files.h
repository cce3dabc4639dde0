/* The program's output files, which appear whole or not at all, and its way of failing. */
#ifndef EDGEPACK_FILES_H
#define EDGEPACK_FILES_H

#include <stddef.h>

enum { EP_FAILED = 1, EP_BAD_USAGE = 2, EP_PAST_DEADLINE = 124 };

typedef struct ep_output ep_output;

/* Prints the message, removes unfinished outputs and exits. */
_Noreturn void ep_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

_Noreturn void ep_out_of_memory(void);

/* Zeroed memory, or ep_fail. */
void *ep_allocate(size_t count, size_t size);

/* From now on, unfinished outputs are removed on a fatal signal, or after `deadline_s` unless that is 0. */
void ep_guard_outputs(unsigned deadline_s);

/* Fails if the two paths lead to one regular file. */
void ep_refuse_overwrite(const char *output, const char *input);

ep_output *ep_output_open(const char *path);
void ep_output_write(ep_output *output, const void *data, size_t bytes);

/* Closes every output and gives it its real name. */
void ep_outputs_commit(void);

#endif
