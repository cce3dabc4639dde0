/* Instructions that qemu_plugin.c replaces in the emulated program's memory.
 *
 * QEMU tells a plugin nothing of a prefetch, and not every release lets it read registers. So a prefetch
 * becomes a store of its address registers just below the stack pointer, where ARM programs keep nothing.
 * That cannot fault and changes no register, and the plugin reads the address from there. */

typedef enum { A64, A32, THUMB } instruction_set;

typedef struct {
    bool valid, outer, indexed; /* `outer` leaves the first level out */
    unsigned base, index, shift, extend;
    int offset;
} hint;

static uint32_t swap_halves(uint32_t word) { return word << 16 | word >> 16; }

/* Prefetches of data, but for those relative to the stack pointer or the program counter. */
static inline hint hint_of(uint32_t w, instruction_set set) {
    hint h = {.valid = true};
    if (set == A64) {
        h.base = w >> 5 & 31, h.outer = w & 6;
        if ((w & 0xFFC00000) == 0xF9800000)
            h.offset = (w >> 10 & 4095) * 8;
        else if ((w & 0xFFE00C00) == 0xF8800000)
            h.offset = (int32_t)(w << 11) >> 23;
        else if ((w & 0xFFE00C00) == 0xF8A00800)
            h.indexed = true, h.index = w >> 16 & 31, h.shift = 3 * (w >> 12 & 1), h.extend = w >> 13 & 7;
        else
            h.valid = false;
        h.valid &= h.base != 31 && !(w & 8);
        return h;
    }
    if (set == THUMB) w = swap_halves(w);
    h.base = w >> 16 & 15, h.index = w & 15;
    if (set == A32 && (w & 0xFF30F000) == 0xF510F000)
        h.offset = (w & 1 << 23 ? 1 : -1) * (int)(w & 4095);
    else if (set == A32 && (w & 0xFFB0F070) == 0xF790F000)
        h.indexed = true, h.shift = w >> 7 & 31;
    else if (set == THUMB && (w & 0xFFD0F000) == 0xF890F000)
        h.offset = w & 4095;
    else if (set == THUMB && (w & 0xFFD0FF00) == 0xF810FC00)
        h.offset = -(int)(w & 255);
    else if (set == THUMB && (w & 0xFFD0FFC0) == 0xF810F000)
        h.indexed = true, h.shift = w >> 4 & 3;
    else
        h.valid = false;
    h.valid &= (h.base | 2) != 15 && !(h.indexed && (h.index == h.base || (h.index | 2) == 15));
    return h;
}

static inline uint64_t hinted_address(hint h, const void *stored, bool is_64_bit) {
    if (!is_64_bit) {
        const uint32_t *r = stored; /* the lower register first */
        return (uint32_t)(h.indexed ? r[h.base > h.index] + (r[h.base < h.index] << h.shift) : *r + h.offset);
    }
    const uint64_t *x = stored;
    if (!h.indexed) return *x + h.offset;
    return *x + ((h.extend == 2   ? (uint32_t)x[1]
                  : h.extend == 6 ? (uint64_t)(int32_t)x[1]
                                  : x[1])
                 << h.shift);
}

/* What replaces an instruction, or 0. */
static uint32_t stand_in(uint32_t w, instruction_set set, bool prefetches, bool dry) {
    /* Mask and value of vector multiply-adds of floats, dot products, and long multiplies and pairwise
     * accumulations of narrow integers. No address is computed with them. */
    static const uint32_t multiply_adds[][3] = {
        {A64, 0xBF20FC00, 0x0E20CC00}, {A64, 0xBF60FC00, 0x0E400C00}, {A64, 0xBF00B400, 0x0F001000},
        {A64, 0x9FE0FC00, 0x0E809400}, {A64, 0x9FC0F400, 0x0F80E000}, {A64, 0xBFA0BC00, 0x0E208000},
        {A64, 0xBFC0F400, 0x0F402000}, {A64, 0xBFBFFC00, 0x0E206800}, {A32, 0xFF800E10, 0xF2000C10},
        {A32, 0xFEB00B50, 0xF2A00140}, {A32, 0xFFA00B50, 0xF2800800}, {A32, 0xFFB00F50, 0xF2900240},
        {A32, 0xFFBB0F90, 0xF3B00600}};
    /* Thumb's vector instructions are ARM's, but for their first byte. */
    uint32_t t = swap_halves(w);
    bool as_arm = set == THUMB && (t & 0xEF000000) == 0xEF000000;
    uint32_t vector = as_arm ? 0xF2000000 | (t >> 4 & 1 << 24) | (t & 0xFFFFFF) : w;
    for (size_t i = 0; dry && i < sizeof multiply_adds / sizeof *multiply_adds; i++)
        if (multiply_adds[i][0] == (as_arm ? A32 : set) &&
            (vector & multiply_adds[i][1]) == multiply_adds[i][2])
            return set == A64 ? 0xD503201F : set == A32 ? 0xE320F000 : 0x8000F3AF; /* nop */
    hint h = hint_of(w, set);
    uint32_t both = 1u << h.base | 1u << h.index;
    if (!prefetches || !h.valid) return 0;
    if (set == A64)
        return h.indexed ? 0xA93F03E0 | h.index << 10 | h.base : 0xF81F03E0 | h.base; /* stp, stur */
    if (set == A32) return h.indexed ? 0xE90D0000 | both : 0xE50D0008 | h.base << 12; /* stmdb, str */
    return swap_halves(h.indexed ? 0xE90D0000 | both : 0xF84D0C08 | h.base << 12);
}

/* QEMU keeps the pages of translated code read-only. */
static void overwrite(void *code, uint32_t word) {
    char *page = (char *)((uintptr_t)code & -(uintptr_t)getpagesize());
    size_t length = (char *)code + sizeof word - page;
    if (mprotect(page, length, PROT_READ | PROT_WRITE)) abort();
    memcpy(code, &word, sizeof word);
    mprotect(page, length, PROT_READ);
}

/* QEMU does not say. Long Thumb instructions begin with a half of 0xE800 or more. Where all of a block's do,
 * it is still ARM code if it reads as unconditional instructions and then a branch. */
static bool is_thumb(const struct block *block) {
    size_t length = qemu_plugin_tb_n_insns(block);
    const char *code = qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, 0));
    bool reads_as_arm = (uintptr_t)code % 4 == 0;
    for (size_t i = 0; i < length; i++) {
        if (qemu_plugin_insn_size(qemu_plugin_tb_get_insn(block, i)) == 2) return true;
        uint32_t w;
        memcpy(&w, code + 4 * i, sizeof w);
        if ((uint16_t)w < 0xE800) return false;
        bool branches = w >> 28 != 15 && ((w >> 25 & 7) == 5 || (w & 0x0FFFFFD0) == 0x012FFF10);
        bool ends_page = (uintptr_t)(code + 4 * i + 4) % 4096 == 0;
        reads_as_arm &= i + 1 < length || ends_page ? branches || w >> 28 >= 14 : branches;
    }
    return !reads_as_arm;
}
