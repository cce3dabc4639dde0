/* The time, and the rate at which the cores run. */
#ifndef EDGEPACK_CLOCK_H
#define EDGEPACK_CLOCK_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

static inline double ep_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

#ifdef __x86_64__
#define EP_ADD "add %0, %0\n"
#else
#define EP_ADD "add %0, %0, %0\n"
#endif
#define EP_TEN(text) text text text text text text text text text text

/* Times a chain of additions, each of which takes one cycle. A Pi's kernel knows only what it asked for. */
static inline double ep_clock_mhz(void) {
    enum { CHAIN = 100, PASSES = 1500, TRIES = 3 };
    double least_ms = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        double start = ep_now_ms();
        for (uintptr_t pass = 0, sum = 1; pass < PASSES; pass++)
            __asm__ volatile(EP_TEN(EP_TEN(EP_ADD)) : "+r"(sum) : : "cc");
        double taken_ms = ep_now_ms() - start;
        if (attempt == 0 || taken_ms < least_ms) least_ms = taken_ms;
    }
    return least_ms > 0 ? CHAIN * PASSES / least_ms / 1e3 : 0;
}

/* Whether a governor sets the clock of the first of these CPUs by their recent load. */
static inline bool ep_clock_follows_load(const cpu_set_t *cpus) {
    int cpu = 0;
    while (cpu < CPU_SETSIZE && !CPU_ISSET(cpu, cpus)) cpu++;
    char path[80], name[32];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/cpufreq/scaling_governor", cpu);
    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool has_name = fscanf(file, "%31s", name) == 1;
    fclose(file);
    return has_name && strcmp(name, "performance") != 0 && strcmp(name, "powersave") != 0;
}

#endif
