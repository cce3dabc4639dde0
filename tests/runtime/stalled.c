/* A kernel of three stages, of two tasks each, that keeps the main thread from running after the first. */
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

static atomic_int begun, stalled, ended;

/* Workers block signals, so this is the main thread. */
static void stall(int number) {
    for (stalled = 1; ended < 2;) usleep(100);
}

static int main_thread_sleeps(void) {
    char state = 0;
    FILE *file = fopen("/proc/self/stat", "r");
    fscanf(file, "%*d %*s %c", &state);
    fclose(file);
    return state == 'S';
}

int32_t without_the_caller(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin,
                           int32_t end) {
    if (stage == 2) ended += end - begin;
    if (stage > 0) return 0;
    for (begun++; begun < 2;) continue; /* so each thread has one task */
    if (gettid() == getpid()) return 0;
    while (!main_thread_sleeps()) usleep(100);
    signal(SIGUSR1, stall);
    kill(getpid(), SIGUSR1);
    while (!stalled) usleep(100);
    return 0;
}
