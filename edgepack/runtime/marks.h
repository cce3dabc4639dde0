/* How a program talks to the emulator that counts its work: it closes a descriptor that cannot exist, which
 * does nothing on a real board. boards/counting.py has the same numbers. */
#ifndef EDGEPACK_MARKS_H
#define EDGEPACK_MARKS_H

#include <sys/syscall.h>
#include <unistd.h>

#define EP_MARK_START (-7700001)    /* begin to count, and to simulate the caches */
#define EP_MARK_BOUNDARY (-7700002) /* the work between two of these is reported */
#define EP_MARK_STOP (-7700003)
/* One thread does the work of several, in turn, and the emulator treats their shares as simultaneous. */
#define EP_MARK_JOIN (-7700004)                /* the last share has ended */
#define EP_MARK_SHARE(i) (-7700100 - (int)(i)) /* thread i's share begins; they come in order, from 0 */

/* Straight to the kernel on ARM, since libc's wrapper would add its instructions to every call's count. */
static inline void ep_mark(long which) {
#if defined(__aarch64__)
    register long argument __asm__("x0") = which, number __asm__("x8") = SYS_close;
    __asm__ volatile("svc #0" : "+r"(argument) : "r"(number) : "memory");
#elif defined(__arm__) && !defined(__thumb__)
    register long argument __asm__("r0") = which, number __asm__("r7") = SYS_close;
    __asm__ volatile("svc #0" : "+r"(argument) : "r"(number) : "memory");
#else
    syscall(SYS_close, which);
#endif
}

#endif
