/* The real threads of a program that does not mark their shares, for qemu_plugin.c.
 *
 * They take short turns, so each gets through as many instructions as the others, and they steal work as they
 * would on a board. One that waits, by a YIELD, a sched_yield or a futex, gives up its turn, so spinning is
 * hardly counted. A stage ends when all but the first thread have come to wait. */
#include <pthread.h>
#include <time.h>

#define TURN 8192      /* instructions */
#define LEAST_WORK 512 /* more than a turn of spinning */
#define NOBODY (~0u)

typedef struct {
    unsigned cpu;
    bool awake, waits;
    pthread_cond_t go;
    trail trail; /* as it was when its last turn ended */
} member;

static member members[MAX_THREADS];
static int member_count;
static pthread_mutex_t turn_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t woken = PTHREAD_COND_INITIALIZER;
static uint64_t wakings;
static _Atomic bool taking_turns, resetting;

static bool is_pause(uint32_t word, instruction_set set) {
    if (set == A64) return word == 0xD503203F || word == 0xD5033FDF; /* YIELD, ISB */
    return word == (set == A32 ? 0xE320F001 : 0xBF10);
}

static bool signalled(pthread_cond_t *condition) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec++;
    return pthread_cond_timedwait(condition, &turn_lock, &limit) == 0;
}

static member *member_of(unsigned cpu) {
    member *m = members;
    while (m < members + member_count && m->cpu != cpu) m++;
    if (m == members + MAX_THREADS) abort();
    if (m == members + member_count) member_count++, m->cpu = cpu;
    return m;
}

/* With the lock held. */
static void next_turn(bool waits) {
    static bool worked;
    int at = self - cores;
    members[at].waits = waits, members[at].trail = path;
    worked |= at > 0 && self->clock - self->began > LEAST_WORK;
    for (int tried = 0; tried < member_count && (!tried || !members[at].awake); tried++) {
        if ((at = (at + 1) % member_count)) {
            switch_to(at);
            continue;
        }
        bool ends = worked;
        for (int i = 1; i < member_count; i++) ends &= members[i].waits;
        ends ? end_stage(), worked = false : play();
    }
    path = members[at].trail;
    counted_cpu = members[at].awake ? members[at].cpu : NOBODY;
    pthread_cond_signal(&members[at].go);
}

/* False if the thread has to run a block out of turn: QEMU cannot stop it for a reset while it waits here. */
static bool await_turn(unsigned cpu) {
    pthread_mutex_lock(&turn_lock);
    member *m = member_of(cpu);
    if (!m->awake) m->awake = true, wakings++, pthread_cond_signal(&woken);
    if (counted_cpu == NOBODY) next_turn(true);
    while (counted_cpu != cpu && taking_turns && !resetting && signalled(&m->go)) continue;
    pthread_mutex_unlock(&turn_lock);
    if (counted_cpu == cpu) return true;
    usleep(200);
    return false;
}

static void end_turn(unsigned cpu, bool waits, bool sleeps) {
    pthread_mutex_lock(&turn_lock);
    member *m = member_of(cpu);
    if (sleeps) m->awake = false, m->waits = true;
    if (cpu == counted_cpu) next_turn(waits);
    pthread_mutex_unlock(&turn_lock);
}

/* The waker stands still until they are back, however long this machine takes to run them. */
static void await_wakings(uint64_t count) {
    pthread_mutex_lock(&turn_lock);
    while (wakings < count && signalled(&woken)) continue;
    pthread_mutex_unlock(&turn_lock);
}

static void release_all(void) {
    pthread_mutex_lock(&turn_lock);
    for (int i = 0; i < member_count; i++) pthread_cond_signal(&members[i].go);
    pthread_mutex_unlock(&turn_lock);
}
