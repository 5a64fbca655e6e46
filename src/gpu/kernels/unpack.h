// From bit planes to signed bytes, 32 at a time. A word of each plane gives eight words of four levels.
#pragma once

#include "gpu/kernels/call.h"

#ifndef tq_dot_bytes
static inline int tq_dot_bytes(uint32_t a, uint32_t b, int sum) {
    TQ_UNROLL
    for (int i = 0; i < 32; i += 8) {
        sum += (int)(int8_t)(a >> i) * (int)(int8_t)(b >> i);
    }
    return sum;
}
#endif

static inline int dot_band(uint32_t a, uint32_t b, uint32_t c, uint32_t d, four_words other, int sum) {
    return tq_dot_bytes(d, other.d, tq_dot_bytes(c, other.c, tq_dot_bytes(b, other.b, tq_dot_bytes(a, other.a, sum))));
}

// Looks up the low nibble of each byte, and the high one, in a table of 16 bytes.
static inline void look_up_nibbles(four_words table, uint32_t nibbles, uint32_t *low, uint32_t *high) {
    uint32_t found[2];
#if defined(tq_permute_by_nibbles)
    const uint32_t choices = 0x32103210 | (nibbles >> 1 & 0x44444444);
    TQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t places = (nibbles & 0x77777777) >> 16 * i;
        found[i] = tq_permute_by_nibbles(tq_permute_by_nibbles(table.a, table.b, places),
                                         tq_permute_by_nibbles(table.c, table.d, places), choices >> 16 * i);
    }
    *low = tq_permute_by_nibbles(found[0], found[1], 0x6420);
    *high = tq_permute_by_nibbles(found[0], found[1], 0x7531);
#else
    TQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t indices = nibbles >> 4 * i;
#if defined(tq_permute_by_bytes)
        found[i] = tq_permute_by_bytes(tq_permute_by_bytes(table.d, table.c, indices & 0x07070707),
                                       tq_permute_by_bytes(table.b, table.a, indices & 0x07070707),
                                       0x03020100 | (indices >> 1 & 0x04040404));
#else
        found[i] = 0;
        TQ_UNROLL
        for (int place = 0; place < 32; place += 8) {
            const uint32_t index = indices >> place;
            const uint32_t word = index & 8 ? (index & 4 ? table.d : table.c) : (index & 4 ? table.b : table.a);
            found[i] |= (word >> 8 * (index & 3) & 0xFF) << place;
        }
#endif
    }
    *low = found[0];
    *high = found[1];
#endif
}

// Swaps the bits of `a` that lie outside the mask with those of `b` that lie in it.
static inline void exchange_bits(uint32_t *a, uint32_t *b, uint32_t mask, int distance) {
    const uint32_t lower = (*a & mask) | (*b << distance & ~mask);
    *b = (*a >> distance & mask) | (*b & ~mask);
    *a = lower;
}

// Bit j of each byte of four planes is an index, whose entry goes to that byte of word j.
static inline void look_up_planes(four_words table, four_words planes, uint32_t words[8]) {
    exchange_bits(&planes.a, &planes.b, 0x55555555, 1);
    exchange_bits(&planes.c, &planes.d, 0x55555555, 1);
    exchange_bits(&planes.a, &planes.c, 0x33333333, 2);
    exchange_bits(&planes.b, &planes.d, 0x33333333, 2);
    look_up_nibbles(table, planes.a, &words[0], &words[4]);
    look_up_nibbles(table, planes.b, &words[1], &words[5]);
    look_up_nibbles(table, planes.c, &words[2], &words[6]);
    look_up_nibbles(table, planes.d, &words[3], &words[7]);
}

// Adding `lift` to each byte must not carry.
static inline four_words table_at(TQ_GLOBAL const void *bytes, uint32_t lift, uint32_t flip) {
    TQ_GLOBAL const uint32_t *words = (TQ_GLOBAL const uint32_t *)bytes;
    const four_words table = {(words[0] + lift) ^ flip, (words[1] + lift) ^ flip, (words[2] + lift) ^ flip,
                              (words[3] + lift) ^ flip};
    return table;
}

#define LIFT_LEVELS 0x40404040U // with SIGN_BITS flipped afterwards, this takes TQ_LEVEL_ZERO off each byte
#define SIGN_BITS 0x80808080U

// `path` is the lowest plane, for this channel and for the three before it. Higher planes lie `stride` words apart,
// except the highest, which is at `top`.
static inline void unpack_levels(const call *c, int width, four_words path, TQ_GLOBAL const uint32_t *plane, int stride,
                                 int top, uint32_t levels[8]) {
    TQ_GLOBAL const tq_codebook *book = &constants_of(c)->books[width];
    four_words low = {TQ_SUBSET_LOW(path.a, path.b, path.c, path.d), TQ_SUBSET_HIGH(path.a, path.b, path.c, path.d),
                      width > 1 ? plane[width == 2 ? top : stride] : 0,
                      width > 2 ? plane[width == 3 ? top : 2 * stride] : 0};
    if (tq_fine_bits(width) == 0) {
        look_up_planes(table_at(book->coarse, LIFT_LEVELS, SIGN_BITS), low, levels);
        return;
    }
    const four_words high = {width == 4   ? low.b
                             : width == 5 ? low.c
                                          : low.d,
                             plane[(width - 3) * stride], plane[(width - 2) * stride], plane[top]};
    uint32_t fine[8];
    low.b = width > 4 ? low.b : 0;
    low.c = width > 5 ? low.c : 0;
    low.d = 0;
    look_up_planes(table_at(book->coarse, LIFT_LEVELS, 0), high, levels);
    look_up_planes(table_at(book->fine, 0, 0), low, fine);
    TQ_UNROLL
    for (int i = 0; i < 8; i++) {
        levels[i] = (levels[i] + fine[i]) ^ SIGN_BITS;
    }
}

// In words, from the start of a key tile.
static inline int key_band_offset(const call *c, tq_basis basis, int band) {
    int planes = 0;
    for (int before = 0; before < band; before++) {
        planes += basis.widths[before];
    }
    return (int)tq_key_codes_offset(&c->given.cache.keys) + planes * 4 * TQ_PLANE_WORDS;
}

// Four channels of the tokens 16 j + lane. `band` points at their band's planes.
static inline void unpack_keys(const call *c, tq_basis basis, TQ_GLOBAL const uint32_t *band, int quad, int lane,
                               uint32_t levels[8]) {
    const int width = basis.widths[quad / 4];
    TQ_GLOBAL const uint32_t *plane = band + quad % 4 * width * TQ_PLANE_WORDS + lane;
    if (width == TQ_BYTE_WIDTH) {
        TQ_UNROLL
        for (int j = 0; j < 8; j++) {
            levels[j] = plane[j * TQ_PLANE_WORDS];
        }
        return;
    }
    const uint32_t now = plane[0];
    const uint32_t before = quad > 0 ? *(plane - basis.widths[(quad - 1) / 4] * TQ_PLANE_WORDS) : 0;
    const uint64_t both = (uint64_t)now << 32 | before;
    const four_words path = {now, (uint32_t)(both >> 24), (uint32_t)(both >> 16), (uint32_t)(both >> 8)};
    unpack_levels(c, width, path, plane, TQ_PLANE_WORDS, (width - 1) * TQ_PLANE_WORDS, levels);
}

// A key's scale in a band, apart from its frame's gain.
static inline float key_scale(tq_basis basis, TQ_GLOBAL const uint32_t *tile, int exponent, int band, int token) {
    return tq_rung_value(basis.rungs[band] + exponent * TQ_RUNGS_PER_OCTAVE + tq_key_nibble(tile, 1 + band, token));
}

// One channel of the eight quads of a part.
static inline void unpack_values(const call *c, TQ_GLOBAL const uint8_t *tile, int channel, int width, int part,
                                 uint32_t levels[8]) {
    const tq_side_layout *values = &c->given.cache.values;
    TQ_GLOBAL const uint32_t *plane = (TQ_GLOBAL const uint32_t *)(tile + TQ_TILE) + part * values->size + channel;
    const four_words path = {plane[0], channel > 0 ? plane[-1] : 0, channel > 1 ? plane[-2] : 0,
                             channel > 2 ? plane[-3] : 0};
    // Only the highest plane of a wide band has shorter rows.
    const int stride = TQ_PARTS * values->size;
    const int top = (width - 1) * stride - part * (values->size - tq_value_plane_size(values, width - 1));
    unpack_levels(c, width, path, plane, stride, top, levels);
}

static inline uint32_t word_at(const uint32_t words[8], int index) {
    uint32_t word = 0;
    TQ_UNROLL
    for (int i = 0; i < 8; i++) {
        word = i == index ? words[i] : word;
    }
    return word;
}
