/* Kernels whose cycles and misses can be worked out by hand, for the simulator's tests. */
#include <stdint.h>

#define KERNEL(name) \
    int32_t name(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin, int32_t end)

/* Each task reads one line and then idles. Lines are further apart than any hardware prefetcher looks. */
#define STEP (9 * 64)
#define IDLE ".rept 100\n add %[idle], %[idle], #1\n .endr\n"
#define SCATTERED(name, prefetch, back, index)                                                      \
    KERNEL(name) {                                                                                  \
        intptr_t idle = 0;                                                                          \
        for (char *at = args[0]; begin < end; begin++, at += STEP) {                                \
            __asm__ volatile(prefetch : : "r"(at + (back)), "r"((intptr_t)(index)));                \
            (void)*(volatile int32_t *)at;                                                          \
            __asm__ volatile(IDLE : [idle] "+r"(idle));                                             \
        }                                                                                           \
        return 0;                                                                                   \
    }

#ifdef __aarch64__
#define FETCH(address) "prfm pldl1keep, " address
#else
#define FETCH(address) "pld " address
#endif

SCATTERED(unfetched, "nop", 0, 0)
SCATTERED(fetched_late, FETCH("[%0]"), 0, 0)
SCATTERED(fetched_ahead, FETCH("[%0, #2304]"), 0, 0)
SCATTERED(fetched_back, FETCH("[%0, #-128]"), 4 * STEP + 128, 0)
SCATTERED(fetched_by_index, FETCH("[%0, %1, lsl #3]"), 0, 4 * STEP / 8)
SCATTERED(fetched_amiss, FETCH("[%0, #2368]"), 0, 0)
SCATTERED(fetched_unmapped, FETCH("[%1]"), 0, 64)
#ifdef __aarch64__
SCATTERED(fetched_to_l2, "prfm pldl2keep, [%0, #2304]", 0, 0)
#endif

/* Every task reads 384 KB of the thread's own scratch. */
KERNEL(sweep_scratch) {
    for (; begin < end; begin++)
        for (int i = 0; i < 6144; i++) (void)((volatile int32_t *)scratch)[i * 16];
    return 0;
}

/* Writes whole lines. */
KERNEL(fill_lines) {
    for (int32_t i = begin * 16; i < end * 16; i++) ((volatile int32_t *)args[0])[i] = i;
    return 0;
}
