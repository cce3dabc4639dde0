/* A thread reads ahead of the one that infers. Of three buffers, one is being filled, one waits and one is
 * being worked on; they change roles under the lock. */
#include "stream.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clock.h"
#include "files.h"
#include "json.h"

#define PIPE_BYTES (1 << 20) /* the most that Linux grants anyone by default */
#define LONGEST_NAP_NS 4000000

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned char *filling, *waiting, *working;
    size_t bytes, left_over;
    int64_t count; /* of the whole frames read, of which the last is the one that waits */
    bool drops, has_waiting, ended;
    int error;
} queue;

/* Fewer than asked for only at the end of the input, or with `error` set. */
static size_t read_frame(unsigned char *data, size_t bytes, int *error) {
    size_t done = 0;
    while (done < bytes && !*error) {
        ssize_t got = read(STDIN_FILENO, data + done, bytes - done);
        if (got == 0) break;
        if (got > 0)
            done += (size_t)got;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, -1);
        else if (errno != EINTR)
            *error = errno;
    }
    return done;
}

static void swap(unsigned char **a, unsigned char **b) {
    unsigned char *first = *a;
    *a = *b;
    *b = first;
}

static void *read_ahead(void *argument) {
    queue *q = argument;
    for (bool ended = false; !ended;) {
        int error = 0;
        size_t got = read_frame(q->filling, q->bytes, &error);
        pthread_mutex_lock(&q->lock);
        if ((q->ended = ended = got < q->bytes)) {
            q->left_over = got;
            q->error = error;
        } else {
            while (q->has_waiting && !q->drops) pthread_cond_wait(&q->changed, &q->lock);
            swap(&q->filling, &q->waiting);
            q->has_waiting = true;
            q->count++;
        }
        pthread_cond_signal(&q->changed);
        pthread_mutex_unlock(&q->lock);
    }
    return NULL;
}

/* Of the answers, in a pipe or a local socket that somebody still reads. Nothing else can tell. */
static int unread_bytes(void) {
    struct stat output;
    int bytes = 0, domain = 0;
    if (fstat(STDOUT_FILENO, &output) != 0 || poll(&(struct pollfd){.fd = STDOUT_FILENO}, 1, 0) != 0)
        return 0;
    if (S_ISFIFO(output.st_mode)) ioctl(STDOUT_FILENO, FIONREAD, &bytes);
    getsockopt(STDOUT_FILENO, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    if (domain == AF_UNIX) ioctl(STDOUT_FILENO, TIOCOUTQ, &bytes);
    return bytes;
}

/* The number of the frame that is now to be worked on, or -1 after the last. */
static int64_t next_frame(queue *q) {
    pthread_mutex_lock(&q->lock);
    while (!q->has_waiting && !q->ended) pthread_cond_wait(&q->changed, &q->lock);
    /* Answers that queue up go as stale as frames do, so the next waits until the last has been taken. */
    for (long nap_ns = 50000; q->drops && !q->ended && unread_bytes() > 0;) {
        pthread_mutex_unlock(&q->lock);
        nanosleep(&(struct timespec){.tv_nsec = nap_ns}, NULL);
        nap_ns = nap_ns * 2 < LONGEST_NAP_NS ? nap_ns * 2 : LONGEST_NAP_NS;
        pthread_mutex_lock(&q->lock);
    }
    int64_t number = q->has_waiting ? q->count - 1 : -1;
    swap(&q->waiting, &q->working);
    q->has_waiting = false;
    pthread_cond_signal(&q->changed);
    pthread_mutex_unlock(&q->lock);
    return number;
}

void ep_stream(ep_vision *vision, const ep_options *options) {
    if (isatty(STDIN_FILENO))
        ep_fail(EP_BAD_USAGE, "--frames reads standard input, which is a terminal; pipe the frames in");
    static queue q = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    q.bytes = ep_frame_bytes(&options->frame);
    q.drops = options->drop;
    q.filling = ep_allocate(q.bytes, 1);
    q.waiting = ep_allocate(q.bytes, 1);
    q.working = ep_allocate(q.bytes, 1);
    signal(SIGPIPE, SIG_IGN);
    fcntl(STDIN_FILENO, F_SETPIPE_SZ, PIPE_BYTES);
    pthread_t reader;
    int error = pthread_create(&reader, NULL, read_ahead, &q);
    if (error) ep_fail(EP_FAILED, "cannot start a thread: %s; use fewer --threads", strerror(error));
    pthread_detach(reader);

    for (int64_t number, last = -1; (number = next_frame(&q)) >= 0; last = number) {
        double start = ep_now_ms();
        edgepack_frame frame = ep_frame_in(&options->frame, q.working, options->height);
        if (!ep_vision_aim(vision, &frame, options->limits, options->raw)) ep_out_of_memory();
        ep_engine_run(&vision->engine);
        printf("{\"frame\": %" PRId64 ", \"dropped\": %" PRId64 ", \"ms\": %.3f, ", number, number - last - 1,
               ep_now_ms() - start);
        ep_print_answer(stdout, vision, options->raw);
        puts("}");
        if (fflush(stdout) == 0 && !ferror(stdout)) continue;
        if (errno == EPIPE) _exit(0);
        ep_fail(EP_FAILED, "cannot print an answer: %s", strerror(errno));
    }
    if (q.error) ep_fail(EP_FAILED, "cannot read frames from standard input: %s", strerror(q.error));
    if (q.left_over)
        ep_fail(EP_FAILED,
                "the input ended %zu bytes into frame %" PRId64
                ", which takes %zu; unless it was cut off, check "
                "the format, the size, --stride and --plane-height",
                q.left_over, q.count, q.bytes);
    _exit(0);
}
