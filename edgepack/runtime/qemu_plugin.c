/* A qemu-user plugin that records a program's work between its marks (marks.h), for boards/counting.py.
 *
 * It prints each instruction's bytes once, and for each thread's share of the work: how often each run of
 * instructions between two taken branches was executed, the mispredicted branches, and the lines that moved
 * between the caches (qemu_memory.h). None of that depends on where QEMU ends its blocks.
 *
 * Arguments: out=FILE; l1, l2 (if private) and shared, each BYTES:WAYS:RANDOM; streams=COUNT:DISTANCE:
 * CROSS_PAGES:FILL_L1; dry=1, which skips multiply-adds, for a quicker run with void results; cold=1, which
 * leaves the caches empty until the first boundary; and turns=1, which counts all threads (qemu_turns.h). */
#include <sys/mman.h>

#include "marks.h"
#include "qemu_memory.h"

/* The part of QEMU's plugin interface that is the same from 7.2 to 10; Debian ships no header for it.
 * Releases before 9 take INTERFACE 1, and later ones 2. */
#define EXPORT __attribute__((visibility("default")))
EXPORT int qemu_plugin_version = INTERFACE;
typedef uint64_t plugin_id;
struct block;
struct instruction;
enum { NO_REGISTERS = 0, LOADS_AND_STORES = 3 };
typedef void syscall_callback(plugin_id, unsigned, int64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                              uint64_t, uint64_t, uint64_t);
void qemu_plugin_reset(plugin_id, void (*)(plugin_id));
void qemu_plugin_register_vcpu_syscall_cb(plugin_id, syscall_callback *);
void qemu_plugin_register_vcpu_syscall_ret_cb(plugin_id, void (*)(plugin_id, unsigned, int64_t, int64_t));
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_mem_cb(struct instruction *, void (*)(unsigned, uint32_t, uint64_t, void *),
                                      int, int, void *);
size_t qemu_plugin_tb_n_insns(const struct block *);
struct instruction *qemu_plugin_tb_get_insn(const struct block *, size_t);
size_t qemu_plugin_insn_size(const struct instruction *);
uint64_t qemu_plugin_insn_vaddr(const struct instruction *);
void *qemu_plugin_insn_haddr(const struct instruction *);
bool qemu_plugin_mem_is_store(uint32_t);
unsigned qemu_plugin_mem_size_shift(uint32_t);

#include "qemu_patches.h"

#define RUN_SLOTS (1 << 16)
#define CODE_SLOTS (1 << 22)
#define GUESS_BITS 14
#define LONGEST_SERIAL 1000000 /* instructions, after which work outside any share is reported */

typedef struct {
    uint64_t start, end, length;
    bool pauses;
} extent;

typedef struct {
    uint64_t after, start, end, thread, count; /* `after` is the end of the run before */
} run;

typedef struct {
    run now;
    uint64_t history; /* of branches */
    bool paused;
} trail;

static FILE *out;
static _Atomic unsigned counted_cpu;
static unsigned dry, cold, turns;
static bool is_64_bit, counting, reporting, sharing;
static uintptr_t guest_base;
static uint64_t block_time;
static trail path;
static run runs[RUN_SLOTS];
static uint32_t used_runs[RUN_SLOTS], run_count;

static void print_runs(void) {
    for (uint32_t i = 0; i < run_count; i++) {
        run *r = &runs[used_runs[i]];
        if (reporting)
            fprintf(out, "run %d %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", (int)r->thread, r->after,
                    r->start, r->end, r->count);
        r->count = 0;
    }
    run_count = 0;
}

static void end_stage(void) {
    print_runs();
    play();
    for (core *c = cores; c < cores + core_count; c++) {
        print_transfers(reporting ? out : NULL, c);
        if (reporting && c->mispredicted)
            fprintf(out, "wrong %d %" PRIu64 "\n", (int)(c - cores), c->mispredicted);
        c->mispredicted = 0;
    }
    if (reporting) fputs("join\n", out);
}

#include "qemu_turns.h"

/* Guesses where a run ends and leads from the last dozen, and changes its mind after two mistakes. */
static inline void predict(uint32_t outcome) {
    static struct {
        uint32_t outcome, sure;
    } guesses[1 << GUESS_BITS], *guess;
    guess = &guesses[(path.history << 16) * 0x9E3779B97F4A7C15 >> (64 - GUESS_BITS)];
    bool right = guess->outcome == outcome;
    if (!right && !guess->sure) guess->outcome = outcome;
    guess->sure = right;
    self->mispredicted += !right;
    path.history = path.history << 4 ^ outcome * 0x9E3779B1 >> 24;
}

static inline void end_run(uint64_t next) {
    run now = path.now;
    if (now.start != now.end) {
        now.thread = self - cores;
        uint32_t slot = ((now.after * 31 + now.start * 7 + now.end) / 2 + now.thread * 4099) % RUN_SLOTS;
        while (runs[slot].count && memcmp(&runs[slot], &now, 4 * sizeof(uint64_t)))
            slot = (slot + 1) % RUN_SLOTS;
        if (!runs[slot].count) runs[used_runs[run_count++] = slot] = now;
        runs[slot].count++;
        predict(now.end % 4096 << 12 | next % 4096);
    }
    path.now = (run){now.end, next, next};
    if (run_count > RUN_SLOTS / 2) print_runs();
}

static void on_block(unsigned cpu, void *data) {
    const extent *block = data;
    if (taking_turns && cpu == counted_cpu && (path.paused || self->clock - self->began > TURN))
        end_turn(cpu, path.paused, false);
    if (cpu != counted_cpu && !(taking_turns && await_turn(cpu))) return;
    if (block->start != path.now.end) {
        end_run(block->start);
        if (!sharing && self->clock - self->began > LONGEST_SERIAL) end_stage();
    }
    path.now.end = block->end, path.paused = block->pauses;
    block_time = self->clock;
    self->clock += block->length;
}

/* `index` is the instruction's place in its block. */
static void on_access(unsigned cpu, uint32_t info, uint64_t address, void *index) {
    static struct {
        uint32_t info;
        uint16_t bytes, store;
    } kinds[251], *kind; /* to spare calls into QEMU */
    if (cpu != counted_cpu) return;
    kind = &kinds[info % 251];
    if (kind->info != info)
        *kind = (typeof(*kind)){info, 1 << qemu_plugin_mem_size_shift(info), qemu_plugin_mem_is_store(info)};
    uint64_t time = block_time + (uintptr_t)index, line = address >> LINE_BITS;
    unsigned room = ((line + 1) << LINE_BITS) - address;
    load_or_store(time, line, kind->bytes < room ? kind->bytes : room, kind->store);
    if (kind->bytes > room) load_or_store(time, line + 1, kind->bytes - room, kind->store);
}

/* After the store that stands in for a prefetch. `data` is the index << 33 | thumb << 32 | the prefetch. */
static void on_prefetch(unsigned cpu, uint32_t info, uint64_t address, void *data) {
    static unsigned stored;
    if (cpu != counted_cpu) return;
    hint h = hint_of((uintptr_t)data, is_64_bit ? A64 : (uintptr_t)data >> 32 & 1 ? THUMB : A32);
    unsigned bytes = 1 << qemu_plugin_mem_size_shift(info), whole = (is_64_bit ? 8 : 4) << h.indexed;
    if ((stored += bytes) < whole) return;
    stored = 0;
    uint64_t target = hinted_address(h, (void *)(guest_base + address + bytes - whole), is_64_bit);
    prefetch(block_time + ((uintptr_t)data >> 33), target >> LINE_BITS, !h.outer, false);
}

static void attach(plugin_id id);

/* Drops all translated code before any more runs. */
static void reset(plugin_id id) {
    resetting = true;
    qemu_plugin_reset(id, attach);
    release_all();
}

static void on_translation(plugin_id id, struct block *block) {
    static struct {
        uint64_t address;
        uint32_t word;
    } seen[CODE_SLOTS]; /* each instruction as it first was */
    size_t length = qemu_plugin_tb_n_insns(block);
    instruction_set set = is_64_bit ? A64 : is_thumb(block) ? THUMB : A32;
    extent *whole = zeroed(1, sizeof *whole);
    bool patched = false;
    for (size_t i = 0; i < length; i++) {
        struct instruction *instruction = qemu_plugin_tb_get_insn(block, i);
        uint64_t address = qemu_plugin_insn_vaddr(instruction), size = qemu_plugin_insn_size(instruction);
        if (i == 0)
            whole->start = address, guest_base = (uintptr_t)qemu_plugin_insn_haddr(instruction) - address;
        whole->end = address + size, whole->length++;
        void *code = (void *)(guest_base + address);
        size_t slot = address / 2 % CODE_SLOTS;
        while (seen[slot].address && seen[slot].address != address) slot = (slot + 4099) % CODE_SLOTS;
        uint32_t *word = &seen[slot].word;
        if (!seen[slot].address) {
            seen[slot].address = address;
            memcpy(word, code, size);
            fprintf(out, "code %" PRIu64 " %d %" PRIu64 " %" PRIu32 "\n", address, set, size, *word);
            uint32_t other = size == 4 ? stand_in(*word, set, shared.bytes, dry) : 0;
            if (other) overwrite(code, other), patched = true;
        }
        whole->pauses |= is_pause(*word, set);
        if (!shared.bytes || (cold && !reporting)) continue;
        /* Loads, stores and DC ZVA alone: after a reset, QEMU 7.2 can call a branch's freed callback. */
        if (set == A64 && (*word & 0x0A000000) != 0x08000000 && *word >> 5 != 0xD50B7420 >> 5) continue;
        bool hints = size == 4 && hint_of(*word, set).valid;
        uintptr_t data = hints ? i << 33 | (uintptr_t)(set == THUMB) << 32 | *word : i;
        qemu_plugin_register_vcpu_mem_cb(instruction, hints ? on_prefetch : on_access, NO_REGISTERS,
                                         LOADS_AND_STORES, (void *)data);
    }
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_block, NO_REGISTERS, whole);
    if (patched) reset(id);
}

static uint64_t wakings_before;

static bool is_futex(int64_t number) { return is_64_bit ? number == 98 : number == 240 || number == 422; }

static void on_return(plugin_id id, unsigned cpu, int64_t number, int64_t woke) {
    if (taking_turns && cpu == counted_cpu && is_futex(number) && (int32_t)woke > 0)
        await_wakings(wakings_before + (int32_t)woke);
}

static void on_syscall(plugin_id id, unsigned cpu, int64_t number, uint64_t a1, uint64_t a2, uint64_t a3,
                       uint64_t a4, uint64_t a5, uint64_t a6, uint64_t a7, uint64_t a8) {
    if (taking_turns) {
        if (cpu == counted_cpu) wakings_before = wakings, path.paused |= number == (is_64_bit ? 124 : 158);
        bool sleeps = is_futex(number) && (a2 % 128 == 0 || a2 % 128 == 9); /* WAIT, WAIT_BITSET */
        if (sleeps || number == (is_64_bit ? 93 : 1)) end_turn(cpu, true, true);
    }
    int32_t mark = (int32_t)a1;
    if (number != (is_64_bit ? 57 : 6) || mark > EP_MARK_START || mark <= EP_MARK_SHARE(MAX_THREADS)) return;
    while (taking_turns && cpu != counted_cpu) await_turn(cpu);
    if (mark == EP_MARK_START || mark == EP_MARK_STOP) {
        /* What is not counted runs at full speed. */
        counting = mark == EP_MARK_START, counted_cpu = cpu;
        member_of(cpu)->awake = true, taking_turns = counting && turns;
        fflush(out);
        reset(id);
    } else if (counting) {
        end_run(path.now.end);
        sharing = mark <= EP_MARK_SHARE(0);
        if (mark < EP_MARK_SHARE(0))
            switch_to(EP_MARK_SHARE(0) - mark);
        else
            end_stage();
        if (mark == EP_MARK_BOUNDARY && cold && !reporting) reset(id);
        if (mark == EP_MARK_BOUNDARY) fputs("boundary\n", out), reporting = true;
    }
}

static void attach(plugin_id id) {
    resetting = false;
    qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, on_return);
    if (counting) qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
}

static bool take_cache(const char *text, const char *format, cache *c) {
    return sscanf(text, format, &c->bytes, &c->ways, &c->random) == 3 && c->ways &&
           c->bytes >> LINE_BITS >= c->ways;
}

static bool take_argument(const char *text) {
    if (strncmp(text, "out=", 4) == 0) return (out = fopen(text + 4, "w")) != NULL;
    return take_cache(text, "l1=%u:%u:%u", &first_level) || take_cache(text, "l2=%u:%u:%u", &second_level) ||
           take_cache(text, "shared=%u:%u:%u", &shared) || sscanf(text, "dry=%u", &dry) == 1 ||
           sscanf(text, "cold=%u", &cold) == 1 || sscanf(text, "turns=%u", &turns) == 1 ||
           (sscanf(text, "streams=%u:%u:%u:%u", &stream_count, &stream_distance, &streams_cross_pages,
                   &streams_fill_first) == 4 &&
            stream_count <= MAX_STREAMS);
}

/* QEMU's description of itself begins with the name of its target. */
EXPORT int qemu_plugin_install(plugin_id id, const char *const *target, int argc, char **argv) {
    for (int i = 0; i < argc; i++)
        if (!take_argument(argv[i])) return 1;
    if (!out || !first_level.bytes != !shared.bytes) return 1;
    is_64_bit = strcmp(*target, "aarch64") == 0;
    shared = built(shared);
    switch_to(0);
    attach(id);
    return 0;
}
