// From bit planes to bytes, 32 at a time. A word of each plane gives eight words of four levels.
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

#ifndef tq_select_bits
static inline uint32_t tq_select_bits(uint32_t mask, uint32_t inside, uint32_t outside) {
    return (inside & mask) | (outside & ~mask);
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

// The same in a table of levels, which are below 128. With `is_short`, all indices are below 8. With `any_order`, the
// eight results come as bit_of_level says, which saves two instructions.
static inline void look_up_levels(four_words table, uint32_t nibbles, bool is_short, bool any_order, uint32_t *low,
                                  uint32_t *high) {
#if defined(tq_permute_by_nibbles)
    // A selector above 7 gives the sign of a level, which is 0, so the table's halves join without a select.
    uint32_t found[2];
    TQ_UNROLL
    for (int i = 0; i < 2; i++) {
        found[i] = tq_permute_by_nibbles(table.a, table.b, nibbles >> 16 * i);
        if (!is_short) {
            found[i] += tq_permute_by_nibbles(table.c, table.d, (nibbles >> 16 * i) ^ 0x8888);
        }
    }
    *low = any_order ? found[0] : tq_permute_by_nibbles(found[0], found[1], 0x6420);
    *high = any_order ? found[1] : tq_permute_by_nibbles(found[0], found[1], 0x7531);
#else
    (void)any_order;
    look_up_nibbles(table, is_short ? nibbles & 0x77777777 : nibbles, low, high);
#endif
}

// The bit of the planes whose level lands in a byte of a word, when any order will do.
static inline int bit_of_level(int word, int byte) {
#if defined(tq_permute_by_nibbles)
    return word / 4 * 16 + word % 4 + 4 * byte;
#else
    return word + 8 * byte;
#endif
}

// Swaps the bits of `a` that lie outside the mask with those of `b` that lie in it.
static inline void exchange_bits(uint32_t *a, uint32_t *b, uint32_t mask, int distance) {
    const uint32_t lower = tq_select_bits(mask, *a, *b << distance);
    *b = tq_select_bits(mask, *a >> distance, *b);
    *a = lower;
}

// Bit j of each byte of four planes is an index, whose entry goes to that byte of word j.
static inline void look_up_planes(four_words table, four_words planes, bool is_short, bool any_order,
                                  uint32_t words[8]) {
    exchange_bits(&planes.a, &planes.b, 0x55555555, 1);
    if (is_short) {
        planes.d = planes.c >> 1 & 0x55555555;
        planes.c &= 0x55555555;
    } else {
        exchange_bits(&planes.c, &planes.d, 0x55555555, 1);
    }
    exchange_bits(&planes.a, &planes.c, 0x33333333, 2);
    exchange_bits(&planes.b, &planes.d, 0x33333333, 2);
    look_up_levels(table, planes.a, is_short, any_order, &words[0], &words[4]);
    look_up_levels(table, planes.b, is_short, any_order, &words[1], &words[5]);
    look_up_levels(table, planes.c, is_short, any_order, &words[2], &words[6]);
    look_up_levels(table, planes.d, is_short, any_order, &words[3], &words[7]);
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

static inline uint32_t signed_levels(uint32_t levels) {
    return (levels + LIFT_LEVELS) ^ SIGN_BITS;
}

static inline float signed_byte(uint32_t word, int byte) {
    return (float)(int8_t)(word >> 8 * byte);
}

// 32 codes. Planes from the width on are 0.
typedef struct {
    uint32_t planes[TQ_MAX_WIDTH];
    uint32_t back[3]; // the lowest plane of the channels 1, 2 and 3 before each code's
} codes;

typedef struct {
    four_words coarse;
    four_words fine;
} level_tables;

static inline level_tables tables_of(const call *c, int width) {
    TQ_GLOBAL const tq_codebook *book = &constants_of(c)->books[width];
    const level_tables tables = {table_at(book->coarse, 0, 0), table_at(book->fine, 0, 0)};
    return tables;
}

// The levels still hold TQ_LEVEL_ZERO.
static inline void unpack_codes(level_tables tables, int width, const codes *given, bool any_order,
                                uint32_t levels[8]) {
    const uint32_t *planes = given->planes;
    const uint32_t *back = given->back;
    four_words low = {TQ_SUBSET_LOW(planes[0], back[0], back[1], back[2]),
                      TQ_SUBSET_HIGH(planes[0], back[0], back[1], back[2]), planes[1], planes[2]};
    if (tq_fine_bits(width) == 0) {
        look_up_planes(tables.coarse, low, width < 3, any_order, levels);
        return;
    }
    four_words high = {low.b, planes[1], planes[2], planes[3]};
    if (width == 4) {
        low.b = low.c = 0;
    } else if (width == 5) {
        const four_words shifted = {planes[1], planes[2], planes[3], planes[4]};
        high = shifted;
        low.c = 0;
    } else {
        const four_words shifted = {planes[2], planes[3], planes[4], planes[5]};
        high = shifted;
    }
    uint32_t fine[8];
    look_up_planes(tables.coarse, high, false, any_order, levels);
    look_up_planes(tables.fine, low, true, any_order, fine);
    TQ_UNROLL
    for (int i = 0; i < 8; i++) {
        levels[i] += fine[i];
    }
}

#define UNPACK_FOUR(known_width)                                                                                       \
    TQ_UNROLL                                                                                                          \
    for (int i = 0; i < 4; i++) {                                                                                      \
        unpack_codes(tables, known_width, &given[i], any_order, levels[i]);                                            \
    }

// Each width that values can have gets code of its own, which has no branch.
static inline void unpack_four(level_tables tables, int width, const codes given[4], bool any_order,
                               uint32_t levels[4][8]) {
    if (width <= 2) {
        UNPACK_FOUR(2)
    } else if (width == 3) {
        UNPACK_FOUR(3)
    } else {
        UNPACK_FOUR(4)
    }
}

// ---- Keys ----

// Sets the path of four channels that are the bytes of a word, from the lowest plane of the four before them.
static inline void follow_bytes(codes *quad, uint32_t before) {
    const uint64_t both = (uint64_t)quad->planes[0] << 32 | before;
    TQ_UNROLL
    for (int i = 0; i < 3; i++) {
        quad->back[i] = (uint32_t)(both >> (24 - 8 * i));
    }
}

// Four channels of the tokens 16 j + lane, for j from `first` on. `plane` points at the lane's word of their lowest.
static inline codes load_key_codes(TQ_GLOBAL const uint32_t *plane, int width, int first, uint32_t before) {
    codes quad;
    TQ_UNROLL
    for (int bit = 0; bit < TQ_MAX_WIDTH; bit++) {
        quad.planes[bit] = bit == 0 || bit < width ? plane[bit * TQ_PLANE_WORDS] >> first : 0;
    }
    follow_bytes(&quad, before);
    return quad;
}

static inline void unpack_key_planes(const call *c, TQ_GLOBAL const uint32_t *plane, int width, int width_before,
                                     int first, uint32_t levels[4][8]) {
    const level_tables tables = tables_of(c, width);
    codes quads[4];
    uint32_t before = width_before > 0 ? *(plane - width_before * TQ_PLANE_WORDS) >> first : 0;
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        quads[i] = load_key_codes(plane + i * width * TQ_PLANE_WORDS, width, first, before);
        before = quads[i].planes[0];
    }
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        unpack_codes(tables, width, &quads[i], false, levels[i]);
    }
}

// A band of those tokens, by quad of channels and by token. `width_before` is 0 for the first band. The levels hold
// TQ_LEVEL_ZERO unless they are plain bytes.
static inline void unpack_key_band(const call *c, TQ_GLOBAL const uint32_t *plane, int width, int width_before,
                                   int first, uint32_t levels[4][8]) {
    if (width == TQ_BYTE_WIDTH) {
        TQ_UNROLL
        for (int i = 0; i < 32; i++) {
            levels[i / 8][i % 8] = plane[(i / 8 * 8 + (i + first) % 8) * TQ_PLANE_WORDS];
        }
        return;
    }
    // Each width gets code of its own, with its loads at constant offsets.
    if (width == 1) {
        unpack_key_planes(c, plane, 1, width_before, first, levels);
    } else if (width == 2) {
        unpack_key_planes(c, plane, 2, width_before, first, levels);
    } else if (width == 3) {
        unpack_key_planes(c, plane, 3, width_before, first, levels);
    } else if (width == 4) {
        unpack_key_planes(c, plane, 4, width_before, first, levels);
    } else if (width == 5) {
        unpack_key_planes(c, plane, 5, width_before, first, levels);
    } else {
        unpack_key_planes(c, plane, TQ_MAX_WIDTH, width_before, first, levels);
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

// A key's scale in a band, apart from its frame's gain.
static inline float key_scale(tq_basis basis, TQ_GLOBAL const uint32_t *tile, int exponent, int band, int token) {
    return tq_rung_value(basis.rungs[band] + exponent * TQ_RUNGS_PER_OCTAVE + tq_key_nibble(tile, 1 + band, token));
}

// One band of a sealed key, in its frame's basis.
static inline void decode_key_band(const call *c, int head, int cell, int frame, int band, float coded[TQ_BAND]) {
    const tq_basis basis = basis_of(c, frame, head);
    TQ_GLOBAL const uint32_t *tile = (TQ_GLOBAL const uint32_t *)tile_of(c, KEYS, head, cell / TQ_TILE);
    TQ_GLOBAL const uint8_t *mean = mean_of(c, frame, head);
    const int token = cell % TQ_TILE;
    const int width = basis.widths[band];
    const int exponent = tq_key_nibble(tile, 0, token);
    const float gain = exponent == TQ_EXPONENT_NAN ? NAN : *frame_head_of(c, frame, head);
    const float scale = key_scale(basis, tile, exponent, band, token) * gain;
    const float mean_scale = tq_scale_value(mean[c->given.cache.keys.size + band]);
    uint32_t levels[4][8];
    unpack_key_band(c, tile + key_band_offset(c, basis, band) + token % 16, width,
                    band > 0 ? basis.widths[band - 1] : 0, token / 16, levels);
    TQ_UNROLL
    for (int i = 0; i < TQ_BAND; i++) {
        const uint32_t word = width == TQ_BYTE_WIDTH ? levels[i / 4][0] : signed_levels(levels[i / 4][0]);
        const uint32_t means = ((TQ_GLOBAL const uint32_t *)mean)[4 * band + i / 4];
        coded[i] = signed_byte(word, i % 4) * scale + signed_byte(means, i % 4) * mean_scale;
    }
}

// ---- Values ----

enum { MOST_VALUE_WIDTH = 4 };

// The token of a tile whose codes are a given bit of a part's planes.
static inline int token_at(int part, int place) {
    return tq_token_of(8 * part + place % 8, place / 8);
}

static inline TQ_GLOBAL const uint32_t *value_plane_of(const call *c, TQ_GLOBAL const uint8_t *tile, int bit,
                                                       int part) {
    return (TQ_GLOBAL const uint32_t *)(tile + TQ_TILE) + tq_value_plane_offset(&c->given.cache.values, bit, part);
}

// The channels from 4 * quad on, of the tokens of a part.
static inline void load_value_codes(const call *c, TQ_GLOBAL const uint8_t *tile, int part, int quad, int width,
                                    codes channels[4]) {
    four_words before = {0, 0, 0, 0};
    if (quad > 0) {
        before = ((TQ_GLOBAL const four_words *)value_plane_of(c, tile, 0, part))[quad - 1];
    }
    TQ_UNROLL
    for (int bit = 0; bit < TQ_MAX_WIDTH; bit++) {
        four_words plane = {0, 0, 0, 0};
        if (bit == 0 || (bit < MOST_VALUE_WIDTH && bit < width)) {
            plane = ((TQ_GLOBAL const four_words *)value_plane_of(c, tile, bit, part))[quad];
        }
        TQ_UNROLL
        for (int i = 0; i < 4; i++) {
            channels[i].planes[bit] = word_of(plane, i);
        }
    }
    TQ_UNROLL
    for (int i = 0; i < 12; i++) {
        const int earlier = i / 3 - 1 - i % 3;
        channels[i / 3].back[i % 3] = earlier >= 0 ? channels[earlier & 3].planes[0] : word_of(before, earlier & 3);
    }
}

// Those channels of the eight tokens in one byte of the planes, laid out as a key's.
static inline codes load_value_byte(const call *c, TQ_GLOBAL const uint8_t *tile, int part, int byte, int quad,
                                    int width) {
    codes channels[4];
    codes turned;
    uint32_t before = 0;
    load_value_codes(c, tile, part, quad, width, channels);
    TQ_UNROLL
    for (int bit = 0; bit < TQ_MAX_WIDTH; bit++) {
        turned.planes[bit] = 0;
        TQ_UNROLL
        for (int i = 0; i < 4; i++) {
            turned.planes[bit] |= (channels[i].planes[bit] >> 8 * byte & 0xFF) << 8 * i;
        }
    }
    TQ_UNROLL
    for (int i = 0; i < 3; i++) {
        before |= (channels[0].back[i] >> 8 * byte & 0xFF) << (24 - 8 * i);
    }
    follow_bytes(&turned, before);
    return turned;
}

static inline int value_width(const call *c, int band) {
    return TQ_MIN(c->given.cache.narrow_width + (band < c->given.cache.wide_bands), (int)MOST_VALUE_WIDTH);
}

static inline float decoded_value(const call *c, int head, int cell, int channel) {
    TQ_GLOBAL const uint8_t *tile = tile_of(c, VALUES, head, cell / TQ_TILE);
    const int token = cell % TQ_TILE;
    const int width = value_width(c, channel / TQ_BAND);
    const codes quad = load_value_byte(c, tile, tq_quad_of(token) / 8, tq_byte_in_quad(token), channel / 4, width);
    uint32_t levels[8];
    uint32_t word = 0;
    unpack_codes(tables_of(c, width), width, &quad, false, levels);
    TQ_UNROLL
    for (int i = 0; i < 8; i++) {
        word = i == token % 8 ? levels[i] : word;
    }
    return signed_byte(signed_levels(word), channel % 4) *
           (tq_scale_value(tile[token]) * value_unit(c, channel / TQ_BAND));
}
