#include "unpack.h"

#include <string.h>

/* int8 values must be those of Packed.quantised to the last bit, so each product and each sum rounds. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

#define QUICK_BITS 10

typedef float floats __attribute__((vector_size(16), aligned(4)));

/* The fields of compiler/unpacking.py's _Header. From `qvalues` on, they are offsets in the block. */
typedef struct {
    int32_t target, is_int8, filters, kernels, taps, values, pattern_count, patch_count;
    int32_t qvalues, basis, centres, gains, places, patches;
} tensor;

/* A block of graph/huffman.py. Up to 8 bytes after it are read. */
typedef struct {
    const unsigned char *words, *table;
    uint64_t at; /* in bits */
    int longest, width;
    uint32_t quick[1 << QUICK_BITS]; /* by a short word's bits: its symbol, then 4 bits of its length */
} block;

static inline uint32_t entry(const block *b, uint32_t index) {
    uint32_t value = 0;
    for (int i = 0; i < b->width; i++) value |= (uint32_t)b->table[index * b->width + i] << 8 * i;
    return value;
}

/* Returns where the next block starts. */
static const unsigned char *open_block(block *b, const unsigned char *start) {
    uint32_t bytes, symbols = 0, filled = 0;
    memcpy(&bytes, start, sizeof bytes);
    *b = (block){.longest = start[4], .width = start[5], .table = start + 6};
    for (int length = 1; length <= b->longest; length++)
        for (uint32_t n = entry(b, length - 1); n > 0; n--, symbols++) {
            uint32_t symbol = entry(b, b->longest + symbols);
            for (int i = length <= QUICK_BITS ? 1 << (QUICK_BITS - length) : 0; i > 0; i--)
                b->quick[filled++] = symbol >> 28 ? 0 : symbol << 4 | length;
        }
    b->words = b->table + (b->longest + symbols) * b->width;
    return b->words + bytes;
}

static inline uint32_t next(block *b) {
    uint64_t bits;
    memcpy(&bits, b->words + (b->at >> 3), sizeof bits);
    bits = __builtin_bswap64(bits) << (b->at & 7);
    uint32_t found = b->quick[bits >> (64 - QUICK_BITS)];
    if (found) return b->at += found & 15, found >> 4;
    for (uint32_t length = 1, first = 0, index = b->longest;; length++) {
        uint32_t count = entry(b, length - 1), word = (uint32_t)(bits >> (64 - length)) - first;
        if (word < count) return b->at += length, entry(b, index + word);
        index += count, first = (first + count) << 1;
    }
}

static inline int32_t next_signed(block *b) {
    uint32_t folded = next(b);
    return (int32_t)(folded >> 1) ^ -(int32_t)(folded & 1);
}

static void unpack(const unsigned char *base, const tensor *t, unsigned char *target, void *scratch) {
    const int32_t taps = t->taps, values = t->values, row = t->kernels * values, vectors = (values + 3) / 4;
    block counts, gaps, qvalues, indices, kinds, starts;
    floats *sums = scratch;
    int32_t *patterns = (int32_t *)(sums + t->kernels * vectors);

    /* A filter's values go to its start plus one of a few patterns. */
    open_block(&gaps, open_block(&starts, open_block(&kinds, base + t->places)));
    for (int32_t i = 0, place = 0; i < t->pattern_count * row; i++) patterns[i] = place += next_signed(&gaps);

    float step;
    memcpy(&step, base + t->qvalues, sizeof step);
    const unsigned char *after = open_block(&counts, base + t->qvalues + 8);
    uint32_t any = 0;
    for (int32_t filter = 0; filter < t->filters && !any; filter++) any = next(&counts);
    counts.at = 0;
    if (any) after = open_block(&qvalues, open_block(&gaps, after));
    if (t->centres) open_block(&indices, after);

    const floats *basis = (const floats *)(base + t->basis), *centres = (const floats *)(base + t->centres);
    for (int32_t filter = 0, start = 0; filter < t->filters; filter++) {
        size_t bytes = vectors * sizeof *sums;
        if (!t->centres) memset(sums, 0, t->kernels * bytes);
        for (int32_t k = 0; t->centres && k < t->kernels; k++)
            memcpy(sums + k * vectors, centres + next(&indices) * vectors, bytes);
        floats *kernel = sums;
        for (int32_t n = next(&counts), tap = -1; n > 0; n--) {
            for (tap += next(&gaps) + 1; tap >= taps; tap -= taps) kernel += vectors;
            uint32_t folded = next(&qvalues);
            float coefficient = (float)(int32_t)(folded / 2 + 1) * (folded % 2 ? -step : step);
            for (int32_t v = 0; v < vectors; v++) kernel[v] += basis[tap * vectors + v] * coefficient;
        }

        const float gain = ((const float *)(base + t->gains))[filter];
        /* Adding 1.5 * 2^23 leaves the nearest whole number in the lowest bits. */
        const float shift = t->is_int8 ? 12582912.0f : 0;
        for (int32_t v = 0; v < t->kernels * vectors; v++) sums[v] = sums[v] * gain + shift;
        const int32_t *place = patterns + next(&kinds) * row;
        const unsigned char *value = (const unsigned char *)sums;
        start += next_signed(&starts);
        for (int32_t k = t->kernels; k > 0; k--, value += bytes, place += values) {
            if (t->is_int8)
                for (int32_t v = 0; v < values; v++) target[start + place[v]] = value[4 * v];
            else
                for (int32_t v = 0; v < values; v++) memcpy(target + 4 * (start + place[v]), value + 4 * v, 4);
        }
    }
    /* What else a panel holds, such as sums of its weights. */
    const uint32_t *patch = (const uint32_t *)(base + t->patches);
    for (int32_t i = 0; i < t->patch_count; i++, patch += 2) memcpy(target + 4 * patch[0], patch + 1, 4);
}

int32_t ep_unpack(void **args, void *scratch, int32_t round, int32_t stage, int32_t begin, int32_t end) {
    (void)round, (void)stage;
    const tensor *tensors = args[0];
    for (int32_t i = begin; i < end; i++)
        unpack(args[0], tensors + i, (unsigned char *)args[1] + tensors[i].target, scratch);
    return 0;
}
