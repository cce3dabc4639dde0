/* The board's caches, for qemu_plugin.c. They say where each line comes from; hardware/timing.py prices it.
 *
 * Threads run in turn. Each has its own first level and stream prefetcher, which are simulated as it runs,
 * and logs what it asks of the outer levels. When all have run, the logs are merged by each thread's count of
 * instructions and played through those levels, so that the threads evict each other as if they ran at once.
 * All levels write back. A private second level, if there is one, fills the shared level with its victims. */
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LINE_BITS 6
#define PAGE_LINES 64
#define PAGE_SLOTS (1 << 22)
#define MAX_THREADS 256
#define MAX_STREAMS 16
#define MAX_STRIDE 4      /* lines */
#define STREAMING_AFTER 3 /* whole lines written in a row, after which a store fetches nothing */
#define RECENT 8          /* transfers over which the gap between them is averaged */
#define OCTAVES 14
#define UNUSED (1 << OCTAVES) /* the lead of a line that nothing waits for */

enum { SECOND, THIRD, MEMORY, LEVELS };
enum { LOAD, STORE, WRITE_BACK, KINDS, OUTER_PREFETCH = KINDS };

typedef struct {
    uint32_t line; /* physical; 0 is empty */
    bool dirty, streamed;
    uint64_t request; /* the number of the prefetch that brought it, until its first use */
} entry;

typedef struct {
    unsigned bytes, ways, random; /* otherwise each set is in order of use */
    uint32_t sets, seed;
    entry *entries;
} cache;

typedef struct {
    uint64_t time;
    uint32_t line, lead; /* instructions from the request to the line's first use */
    uint8_t kind, level;
    bool spills; /* a dirty line to memory */
} request;

typedef struct {
    int64_t last, stride, ahead;
    uint64_t used;
} stream;

typedef struct {
    cache first, second;
    uint64_t clock, began; /* instructions: so far, and when this share began */
    size_t next, end;      /* its part of the log */
    stream streams[MAX_STREAMS];
    int64_t misses[4 * MAX_STREAMS];
    uint64_t miss_count, written_line, written_bytes, written_run;
    uint64_t recent[LEVELS][RECENT], transfers[LEVELS];
    uint64_t groups[LEVELS][KINDS][OCTAVES + 2][OCTAVES + 2][3]; /* by gap and lead: lines, and those sums */
    uint64_t mispredicted;
} core;

static cache first_level, second_level, shared;
static unsigned stream_count, stream_distance, streams_cross_pages, streams_fill_first;
static core cores[MAX_THREADS], *self = cores;
static int core_count;
static request *requests;
static size_t logged, capacity;
static uint64_t first_request = 1; /* the number of requests[0] */

static void *zeroed(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) abort();
    return memory;
}

static cache built(cache c) {
    if (c.bytes) c.entries = zeroed((c.sets = (c.bytes >> LINE_BITS) / c.ways), c.ways * sizeof(entry));
    return c;
}

/* Pages are numbered as they are first touched, so that it does not matter where QEMU maps them. */
static inline uint32_t physical(uint64_t line) {
    static struct {
        uint32_t page, number;
    } pages[PAGE_SLOTS];
    static uint32_t count;
    uint32_t page = line / PAGE_LINES, slot = page % PAGE_SLOTS;
    while (pages[slot].number && pages[slot].page != page) slot = (slot + 4099) % PAGE_SLOTS;
    if (!pages[slot].number) pages[slot].page = page, pages[slot].number = ++count;
    return pages[slot].number * PAGE_LINES + line % PAGE_LINES;
}

static inline entry *set_of(const cache *c, uint32_t line) {
    return c->entries + c->ways * (c->sets & (c->sets - 1) ? line % c->sets : line & (c->sets - 1));
}

static inline entry *find(const cache *c, uint32_t line) {
    entry *set = set_of(c, line);
    for (unsigned way = 0; way < c->ways; way++)
        if (set[way].line == line) return set + way;
    return NULL;
}

static inline entry *use(const cache *c, uint32_t line) {
    entry *found = find(c, line), *set = set_of(c, line);
    if (!found || c->random || found == set) return found;
    entry held = *found;
    for (; found > set; found--) found[0] = found[-1];
    *set = held;
    return set;
}

/* Returns the victim. */
static entry insert(cache *c, entry fresh) {
    entry *set = set_of(c, fresh.line), *slot = set;
    while (slot->line && slot < set + c->ways - 1) slot++;
    if (slot->line && c->random) slot = set + ((c->seed = c->seed * 1664525 + 1013904223) >> 16) % c->ways;
    entry victim = *slot;
    for (; !c->random && slot > set; slot--) slot[0] = slot[-1];
    *slot = fresh;
    return victim;
}

static uint64_t log_request(uint64_t time, uint32_t line, int kind, uint32_t lead) {
    if (logged == capacity &&
        !(requests = realloc(requests, (capacity += capacity + 4096) * sizeof *requests)))
        abort();
    requests[logged] = (request){time, line, lead, kind};
    return first_request + logged++;
}

static void fill(uint64_t time, entry fresh) {
    entry victim = insert(&self->first, fresh);
    if (victim.dirty) log_request(time, victim.line, WRITE_BACK, UNUSED);
}

static void first_use(entry *held, uint64_t time) {
    if (held->request >= first_request) {
        request *asked = &requests[held->request - first_request];
        if (time - asked->time < UNUSED) asked->lead = time - asked->time;
    }
    held->request = held->streamed = 0;
}

static void prefetch(uint64_t time, uint64_t virtual_line, bool into_first, bool streamed) {
    uint32_t line = physical(virtual_line);
    if (find(&self->first, line)) return;
    uint64_t number = log_request(time, line, into_first ? LOAD : OUTER_PREFETCH, UNUSED);
    if (into_first) fill(time, (entry){line, false, streamed, number});
}

/* The stream prefetcher. Three misses at one stride start a stream, which then draws ahead of its reader. */
static void follow(uint64_t time, int64_t line) {
    stream *s = NULL, *oldest = self->streams;
    for (stream *at = self->streams; at < self->streams + stream_count; at++) {
        int64_t steps =
            at->stride && (line - at->last) % at->stride == 0 ? (line - at->last) / at->stride : 0;
        if (steps > 0 && steps <= at->ahead + 1) {
            s = at;
            s->ahead = steps > s->ahead ? 0 : s->ahead - steps;
            break;
        }
        if (at->used < oldest->used) oldest = at;
    }
    if (!s) {
        unsigned kept = 4 * stream_count - 2;
        int64_t stride = 0;
        for (unsigned i = 0; i < kept; i++) {
            int64_t step = line - self->misses[i];
            if (step && llabs(step) <= (stride ? llabs(stride) - 1 : MAX_STRIDE))
                for (unsigned j = 0; j < kept; j++)
                    if (self->misses[j] == line - 2 * step) stride = step;
        }
        self->misses[self->miss_count++ % kept] = line;
        if (!stride) return;
        *(s = oldest) = (stream){.stride = stride};
    }
    s->last = line, s->used = time;
    for (int issued = 0; issued < 3 && s->ahead < stream_distance; issued++) {
        int64_t next = line + (s->ahead + 1) * s->stride;
        if (!streams_cross_pages && next / PAGE_LINES != line / PAGE_LINES) break;
        s->ahead++;
        prefetch(time, next, streams_fill_first, true);
    }
}

static void forget(cache *c, uint32_t line) {
    entry *held = find(c, line);
    if (held) *held = (entry){0};
}

static inline void touch(uint64_t time, uint64_t virtual_line, bool store) {
    uint32_t line = physical(virtual_line);
    entry *held = use(&self->first, line);
    if (store && !(held && held->dirty))
        for (core *other = cores; other < cores + core_count; other++)
            if (other != self) forget(&other->first, line);
    bool leads_on = !held || held->streamed;
    if (held) {
        held->dirty |= store;
        if (held->request) first_use(held, time);
    } else {
        if (!store || self->written_run < STREAMING_AFTER) log_request(time, line, store ? STORE : LOAD, 0);
        fill(time, (entry){line, store});
    }
    if (leads_on && !store && stream_count) follow(time, virtual_line);
}

/* Within one line. */
static inline void load_or_store(uint64_t time, uint64_t line, unsigned bytes, bool store) {
    static uint64_t last_time, last_line;
    if (store && line != self->written_line) {
        bool goes_on = line == self->written_line + 1 && self->written_bytes >> LINE_BITS;
        self->written_run = goes_on ? self->written_run + 1 : 0;
        self->written_line = line, self->written_bytes = 0;
    }
    if (store) self->written_bytes += bytes;
    /* QEMU's releases cut an instruction's access into different pieces. */
    if (time == last_time && line == last_line) return;
    last_time = time, last_line = line;
    touch(time, line, store);
}

static void serve(core *c, request *r) {
    bool has_second = c->second.entries, writes = r->kind == WRITE_BACK, nearby = false;
    cache *near = has_second ? &c->second : &shared;
    entry *held = use(near, r->line);
    for (core *other = cores; has_second && (writes || !held) && other < cores + core_count; other++) {
        if (other == c) continue;
        nearby |= find(&other->second, r->line) != NULL;
        if (writes) forget(&other->second, r->line);
    }
    if (held) {
        held->dirty |= writes;
        if (r->kind == OUTER_PREFETCH)
            r->level = LEVELS;
        else if (held->request)
            first_use(held, r->time + r->lead);
        return;
    }
    if (!writes) r->level = has_second && (use(&shared, r->line) || nearby) ? THIRD : MEMORY;
    uint64_t number = r->kind == OUTER_PREFETCH ? first_request + (r - requests) : 0;
    entry victim = insert(near, (entry){r->line, writes, false, number});
    if (has_second && victim.line) {
        if ((held = use(&shared, victim.line))) held->dirty |= victim.dirty;
        victim = held ? (entry){0} : insert(&shared, victim);
    }
    r->spills = victim.dirty;
}

static int octave(uint64_t value) {
    return value >= UNUSED ? OCTAVES + 1 : 63 - __builtin_clzll(2 * value + 1);
}

static void group_transfers(core *c, const request *r, const request *end) {
    for (; r < end; r++) {
        for (int spill = r->level == LEVELS; spill <= r->spills; spill++) {
            int level = spill ? MEMORY : r->level, kind = spill ? WRITE_BACK : r->kind % KINDS;
            uint64_t *oldest = &c->recent[level][c->transfers[level]++ % RECENT];
            uint64_t span = r->time - *oldest, lead = spill ? UNUSED : r->lead;
            uint64_t *group = c->groups[level][kind][octave(span / RECENT)][octave(lead)];
            group[0]++, group[1] += span, group[2] += lead;
            *oldest = r->time;
        }
    }
}

/* A line for each group: core, level, kind, lines, and the sums of their gaps and leads. */
static void print_transfers(FILE *out, core *c) {
    uint64_t (*group)[3] = c->groups[0][0][0];
    for (size_t i = 0, each = (OCTAVES + 2) * (OCTAVES + 2); i < LEVELS * KINDS * each; i++, group++) {
        if (!**group) continue;
        if (out)
            fprintf(out, "lines %d %zu %zu %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", (int)(c - cores),
                    i / each / KINDS, i / each % KINDS, (*group)[0], (*group)[1] / RECENT, (*group)[2]);
        memset(group, 0, sizeof *group);
    }
}

static void switch_to(int thread) {
    self->end = logged;
    for (; core_count <= thread; core_count++)
        cores[core_count].first = built(first_level), cores[core_count].second = built(second_level);
    self = cores + thread;
    self->began = self->clock, self->next = self->end = logged;
}

/* Plays the logs of the threads that have run, which are the first ones, and goes on with thread 0. */
static void play(void) {
    self->end = logged;
    for (;;) {
        core *earliest = NULL;
        for (core *c = cores; c <= self; c++)
            if (c->next < c->end && (!earliest || requests[c->next].time - c->began <
                                                      requests[earliest->next].time - earliest->began))
                earliest = c;
        if (!earliest) break;
        serve(earliest, &requests[earliest->next++]);
    }
    for (core *c = cores; logged && c <= self; c++)
        group_transfers(c, requests + (c == cores ? 0 : c[-1].end), requests + c->end);
    first_request += logged, logged = 0;
    switch_to(0);
}
