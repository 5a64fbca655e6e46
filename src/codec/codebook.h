// The levels that codes stand for.
//
// A code of `width` bits picks one of 2^(width + 1) levels, through Ungerboeck's 8-state trellis. Its lowest bit is a
// step of the trellis path. That bit and those of the three channels before it give the level's two lowest index bits,
// called its subset; the code's other bits are the rest of the index.
#pragma once

#include "codec/numbers.h"

enum {
    TQ_BAND = 16, // channels that share a width
    TQ_MAX_BANDS = 48,
    TQ_MAX_WIDTH = 6,
    TQ_BYTE_WIDTH = 8,  // a band of plain signed bytes, with no trellis
    TQ_LEVEL_ZERO = 64, // levels are stored as 0..127
    TQ_LEVEL_RANGE = 128,
    TQ_STATES = 8,
    TQ_KEY_CANDIDATES = 4,   // scales that the search tries, from the second below the ideal one
    TQ_VALUE_CANDIDATES = 3, // from the first below it
};

typedef struct {
    // Level i is coarse[i >> fine bits] + fine[the fine bits of i], so that two byte shuffles decode any width.
    uint8_t coarse[16];
    uint8_t fine[16];
    float spread;     // the RMS, in levels, of the input that the codebook suits best
    float distortion; // squared error over squared input, for Gaussian input
    // For each point of 0..127, one byte per subset: its nearest level, and that level's index divided by 4.
    uint32_t nearest[TQ_LEVEL_RANGE];
    uint32_t rank[TQ_LEVEL_RANGE];
} tq_codebook;

#ifndef TQ_ON_DEVICE
// By width. tools/make_codebooks.c writes them.
extern const tq_codebook tq_codebooks[TQ_MAX_WIDTH + 1];

// Lloyd-Max levels for a unit Gaussian, ascending, for 1 to 4 bits.
extern const float tq_gaussian_levels[5][16];

// The codes nearest to a vector are shorter than it, which would flatten softmax and shrink its output. Stretching it
// first restores the length on average; keys do best with about half of that.
static inline float tq_stretch(bool is_key, int width) {
    return powf(1 - tq_codebooks[width].distortion, is_key ? -0.3F : -0.5F);
}
#endif

static inline int tq_fine_bits(int width) {
    return width > 3 ? width - 3 : 0;
}

static inline int tq_level(TQ_GLOBAL const tq_codebook *book, int width, int index) {
    const int fine_bits = tq_fine_bits(width);
    return book->coarse[index >> fine_bits] + book->fine[index & ((1 << fine_bits) - 1)] - TQ_LEVEL_ZERO;
}

// The two bits of a subset, from the path bits of this channel and of those 1, 2 and 3 before it. Operands may be
// single bits or whole bit planes.
#define TQ_SUBSET_LOW(now, back1, back2, back3) (back2)
#define TQ_SUBSET_HIGH(now, back1, back2, back3) ((now) ^ (back1) ^ (back3))

// `path` holds the path bits, this channel's lowest.
#define TQ_SUBSET(path)                                                                                                \
    ((TQ_SUBSET_HIGH(path, (path) >> 1, (path) >> 2, (path) >> 3) & 1) << 1 |                                          \
     (TQ_SUBSET_LOW(path, (path) >> 1, (path) >> 2, (path) >> 3) & 1))

// The level of the next code of a vector. `path` starts at 0.
static inline int tq_decode_next(TQ_GLOBAL const tq_codebook *book, int width, int code, unsigned *path) {
    *path = *path << 1 | (code & 1);
    return tq_level(book, width, (code >> 1) << 2 | (int)TQ_SUBSET(*path));
}
