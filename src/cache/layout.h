// The sizes of a cache's parts, and how its budget is shared out.
#pragma once

#include "cache/tile.h"
#include "codec/basis.h"

enum {
    TQ_FIRST_TOKENS = 4, // of a sequence: they draw much attention for ever, so they stay in the window
    TQ_LARGEST_WINDOW = 512,
    TQ_WINDOW_PER_SINK = 8, // at most one in this many of a window's slots holds a sink
    TQ_SEAL_BATCH = 16,
    TQ_LONGEST_RUN = 2 * TQ_TILE, // keys that one frame is fitted on
    TQ_ROWS_TO_STAND_ALONE = 56,  // exported rows of one frame that are enough to carry it and its basis
};

static_assert(TQ_MAX_BANDS * TQ_BAND == TQ_MAX_HEAD_SIZE, "the largest head has that many bands");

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

    // The budget, which holds between steps.
    int sequences;
    int spare; // room in the pools beyond the least, in sixteenths
    int slots;
    int lineages;
    int statistics; // lineages that have some
    int frames;
    int bases;

    int slot_capacity; // with room for a batch
    int tag_bytes;
    size_t frame_bytes;
    size_t basis_bytes;
    size_t slot_bytes;
} tq_layout;

tq_status tq_layout_plan(const tq_config *config, int sequences, tq_layout *layout);
size_t tq_layout_bytes(const tq_layout *layout);

static inline bool tq_has_frames(const tq_layout *layout) {
    return layout->keys.format != TQ_HALVES;
}

// One scale serves a whole value, so each band's levels are brought to the spread of the last band's.
static inline float tq_value_unit(const tq_side_layout *values, int band) {
    return tq_codebooks[values->planes / tq_bands(values)].spread / tq_codebooks[tq_value_width(values, band)].spread;
}
