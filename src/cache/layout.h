// Where every bit of a cache lies, and how its budget is shared out.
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

#include "codec/basis.h"
#include "codec/numbers.h"

enum {
    TQ_TILE = 128,
    TQ_PLANE_WORDS = 16,
    TQ_PLANE_BYTES = 64,
    TQ_QUADS = TQ_TILE / 4,
    TQ_MAX_BANDS = TQ_MAX_HEAD_SIZE / TQ_BAND,
    TQ_FIRST_TOKENS = 4, // of a sequence: they draw much attention for ever, so they stay in the window
    TQ_LARGEST_WINDOW = 512,
    TQ_WINDOW_PER_SINK = 8, // at most one in this many of a window's slots holds a sink
    TQ_SEAL_BATCH = 16,
    TQ_VALUE_SEED = 1,
};

typedef enum { TQ_PLANES, TQ_BYTES, TQ_HALVES } tq_format;

typedef struct {
    tq_format format;
    int size;          // channels stored for one head
    int planes;        // the sum of its bands' widths, for TQ_PLANES
    size_t row_bytes;  // of one head in the window, and in a tile of rows
    size_t tile_bytes; // of one head
} tq_side_layout;

typedef struct {
    tq_side_layout keys;
    tq_side_layout values;
    int shared;   // leading channels of a key that are stored as its value
    tq_rope rope; // within the stored channels
    int cells;
    int tiles;
    int heads;
    int window;       // recent tokens of a sequence that stay precise
    int frame_length; // tokens that share a mean
    int frames;       // in use when one sequence fills the cache
    int bases;        // likewise
    size_t frame_bytes;
    size_t basis_bytes;
    size_t slot_bytes;
} tq_layout;

tq_status tq_layout_plan(const tq_config *config, tq_layout *layout);
size_t tq_layout_bytes(const tq_layout *layout);

static inline bool tq_has_frames(const tq_layout *layout) {
    return layout->keys.format != TQ_HALVES;
}

static inline int tq_bands(const tq_side_layout *side) {
    return side->size / TQ_BAND;
}

// Values have no statistics, so their planes are spread evenly, the first bands taking any that are left over.
static inline int tq_value_width(const tq_side_layout *values, int band) {
    return values->planes / tq_bands(values) + (band < values->planes % tq_bands(values));
}

// One scale serves a whole value, so each band's levels are brought to the spread of the last band's.
static inline float tq_value_unit(const tq_side_layout *values, int band) {
    return tq_codebooks[values->planes / tq_bands(values)].spread / tq_codebooks[tq_value_width(values, band)].spread;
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

// In words, from the start of a key tile.
static inline size_t tq_key_codes_offset(const tq_side_layout *keys) {
    return (size_t)(1 + tq_bands(keys)) * TQ_PLANE_WORDS;
}

// Row 0 is the exponent, and row 1 + b the offset in band b.
static inline int tq_key_nibble(const uint32_t *tile, int row, int token) {
    return (int)(tile[row * TQ_PLANE_WORDS + token % 16] >> token / 16 * 4 & 0xF);
}
