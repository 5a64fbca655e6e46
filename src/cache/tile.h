// Where every bit of a cache lies. GPU kernels include this too.
//
// Cells come in tiles of 128, and a cell's codes never move. A tile of one head holds, for each side, one of:
//
//   key planes    a nibble row for the tokens' exponents and one for each band's offsets; then for each 4 channels,
//                 a plane per bit of their width. Rows and planes are 16 words. Token 16j + l is in word l: nibble j
//                 of a row, and bit j of each byte of a plane, whose 4 bytes are the 4 channels.
//   key bytes     the same nibble rows; then for each 4 channels, a word of signed bytes per token.
//   value planes  a scale byte per token; then for each bit of width, 4 rows of one word per channel that has the bit.
//                 Token 64h + 16c + l is in quad 16h + l: row quad / 8, byte c, bit quad % 8.
//   rows          one row per token: f16, or for values, rotated signed bytes and then a scale byte per band.
//
// Shifting a plane by j and masking it thus gives the bytes that an integer dot product wants, with no shuffles.
#pragma once

#include "codec/codebook.h"

enum {
    TQ_TILE = 128,
    TQ_PLANE_WORDS = 16,
    TQ_PLANE_BYTES = 64,
    TQ_QUADS = TQ_TILE / 4,
    TQ_VALUE_SEED = 1,
};

// 0 for an empty cell, a frame's number below TQ_TAG_SLOT, else TQ_TAG_SLOT plus a slot's number.
typedef uint32_t tq_tag;

enum {
    TQ_TAG_EMPTY = 0,
    TQ_TAG_PLAIN = 1, // stands in for a frame where keys are f16
    TQ_TAG_SLOT = 1 << 30,
    TQ_NONE = -1,
};

// A cache with few enough frames and slots stores its tags in 16 bits, where the slots start at TQ_SHORT_TAG_SLOT.
enum { TQ_SHORT_TAG_SLOT = 0x5000, TQ_SHORT_TAG_SLOTS = 0x10000 - TQ_SHORT_TAG_SLOT };

static inline bool tq_tag_is_slot(tq_tag tag) {
    return tag >= TQ_TAG_SLOT;
}

static inline tq_tag tq_stored_tag(TQ_GLOBAL const void *tags, int tag_bytes, int cell) {
    if (tag_bytes == sizeof(tq_tag)) {
        return ((TQ_GLOBAL const tq_tag *)tags)[cell];
    }
    const tq_tag tag = ((TQ_GLOBAL const uint16_t *)tags)[cell];
    return tag < TQ_SHORT_TAG_SLOT ? tag : tag - TQ_SHORT_TAG_SLOT + TQ_TAG_SLOT;
}

// What a run of tokens shares. Its data holds, for each head, a tq_frame_head.
typedef struct {
    int32_t users;      // cells and slots
    int32_t basis;      // TQ_NONE marks a free entry
    int32_t shift;      // positions that its cells have moved since they were coded
    int32_t most_users; // that it has had
    int32_t exported;   // rows of the present export
} tq_frame;

// An exported row has a label in the lowest bit of its first numbers. In a key of the window those bits are always 0,
// so that it comes back from an export exactly as it was.
enum { TQ_LABEL_BITS = 40 };

// How many of a head's first channels have such a bit. Under MLA they all lie in the value, which has precision to
// spare.
static inline int tq_labelled_channels(int shared, int key_size, int head) {
    return shared > 0 ? 0 : TQ_CLAMP(TQ_LABEL_BITS - head * key_size, 0, key_size);
}

typedef enum { TQ_PLANES, TQ_BYTES, TQ_HALVES } tq_format;

typedef struct {
    tq_format format;
    int size;            // channels stored for one head
    int planes;          // the sum of its bands' widths, for TQ_PLANES
    uint32_t row_bytes;  // of one head in the window, and in a tile of rows
    uint32_t tile_bytes; // of one head
} tq_side_layout;

static inline int tq_bands(const tq_side_layout *side) {
    return side->size / TQ_BAND;
}

// Values have no statistics, so their planes are spread evenly, the first bands taking any that are left over.
static inline int tq_value_width(const tq_side_layout *values, int band) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a side with a band to ask about has bands
    return values->planes / tq_bands(values) + (band < values->planes % tq_bands(values));
}

// The channels that have a given bit of width. They are the first ones.
static inline int tq_value_plane_size(const tq_side_layout *values, int bit) {
    return TQ_MIN(values->planes * TQ_BAND - bit * values->size, values->size);
}

// In words, from the end of the scale bytes.
static inline size_t tq_value_plane_offset(const tq_side_layout *values, int bit, int row) {
    const int words = 4 * bit * values->size + row * tq_value_plane_size(values, bit);
    return (size_t)words;
}

static inline int tq_quad_of(int token) {
    return token / 64 * 16 + token % 16;
}

static inline int tq_byte_in_quad(int token) {
    return token / 16 % 4;
}

static inline int tq_token_of(int quad, int byte) {
    return (quad >> 4) * 64 + byte * 16 + (quad & 15);
}

// In words, from the start of a key tile.
static inline size_t tq_key_codes_offset(const tq_side_layout *keys) {
    return (size_t)(1 + tq_bands(keys)) * TQ_PLANE_WORDS;
}

// Row 0 is the exponent, and row 1 + b the offset in band b.
static inline int tq_key_nibble(TQ_GLOBAL const uint32_t *tile, int row, int token) {
    return (int)(tile[row * TQ_PLANE_WORDS + token % 16] >> token / 16 * 4 & 0xF);
}

#define TQ_NO_SCORE (-1e30F) // the largest score of a query that has seen nothing

// The factor on the mask's values for a query head.
static inline float tq_alibi_slope(float alibi_bias, int heads, int head) {
    if (alibi_bias <= 0) {
        return 1;
    }
    const int whole = tq_power_of_two_in(heads);
    const float steps = head < whole ? (float)(head + 1) : (float)(head - whole) + 0.5F;
    return exp2f(-alibi_bias * steps / (float)whole);
}
