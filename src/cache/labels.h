// Coding a decoded row afresh would add error at every round trip. So the lowest mantissa bits of an exported row hold
// a label: where the row was, and the scales that it was coded with. With its old frame and scales, an import finds
// the old codes. A row with no label is foreign, and enters like a new token.
//
// A key that has a frame gets a long label, which names that frame and carries a piece of it, of its basis, or of the
// RoPE factors if it has been shifted. Any TQ_ROWS_TO_STAND_ALONE consecutive rows of an unshifted frame have all that
// it needs, so that they mean the same in any process. Its bytes are:
//
//   4  a hash of the rest, of the row's higher bits and of the layout
//   6  the frame's name
//   4  the name of the whole that the piece is from
//   1  the kind of that whole, in the top two bits, and the piece's number
//   1  the row's place, and two flags
//      a nibble for each scale of each head's key, and under MLA a byte for each head's value
//      the piece
//
// Other rows get a short label, in the lowest bit of their first numbers: 15 bits for the place, 25 bits that check
// them, and for a sealed value a scale byte for each head. Slot files of format 1 have these too. Their sealed keys
// name frames that they do not carry, and so are foreign.
#pragma once

#include "cache/cache.h"

enum { TQ_SINK_PLACE = TQ_FIRST_TOKENS + 1 };

typedef enum { TQ_WHOLE_FRAME, TQ_WHOLE_BASIS, TQ_WHOLE_TURNS, TQ_WHOLES } tq_whole;

// A frame as it travels. Its data follows. The others are named by their hashes.
typedef struct {
    uint64_t basis;
    uint64_t turns; // 0 if it has not been shifted
    int64_t shift;
} tq_frame_header;

// The sizes of a cache's long labels. All are 0 if it has no frames, or its rows are too short for such a label.
typedef struct {
    size_t bytes;
    size_t piece_bytes;
    size_t whole_bytes[TQ_WHOLES];
    int pieces[TQ_WHOLES]; // fewer than 64 each
} tq_label_sizes;

tq_label_sizes tq_label_sizes_of(const tq_cache *cache);

typedef struct {
    enum { TQ_FROM_FOREIGN, TQ_FROM_ZERO, TQ_FROM_WINDOW, TQ_FROM_SEALED } from;
    int place;            // in the window: its place among the first tokens, or TQ_SINK_PLACE, or 0
    bool has_value_scale; // its value was decoded from its tile
    uint64_t frame;       // the name of the frame that its key has, or 0

    tq_whole kind;
    uint32_t whole;
    int piece_number;
    const uint8_t *piece;
} tq_label;

static inline uint64_t tq_frame_name(uint64_t hash) {
    return hash >> 16;
}

// `scales` are those of the row's cell, as in a tq_transfer. `buffer` has room for a long label.
void tq_label_write(const tq_cache *cache, const tq_label_sizes *sizes, tq_side side, const tq_label *label,
                    const uint8_t *scales, uint8_t *buffer, tq_half *row);

// The label's piece lies in `buffer`.
tq_label tq_label_read(const tq_cache *cache, const tq_label_sizes *sizes, tq_side side, const tq_half *row,
                       uint8_t *buffer, uint8_t *scales);
