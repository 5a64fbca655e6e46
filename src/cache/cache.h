// The state of one layer's cache. Each cell is empty, in a slot of the precise window, or sealed under a frame.
#pragma once

#include "cache/layout.h"

typedef struct {
    int32_t cell;
    int32_t older; // the slots form a list by age
    int32_t newer;
    float rating;    // above 0 for a sink: its share of attention
    int16_t lineage; // TQ_NONE until a step has been observed
    tq_tag frame;    // the frame that it will be sealed under, once that has been fitted
    uint8_t first;   // 1 to TQ_FIRST_TOKENS for the first tokens of a sequence, else 0
    bool due;        // the next seal packs it
    bool seen;       // by the last token of its lineage, in a step that seals
} tq_slot;

// A sequence, as far as masks reveal it. It lives while it has slots.
typedef struct {
    int64_t seen;      // the cache's clock when it last grew
    int64_t next_fit;  // the count of fitted keys at which its basis is next reviewed
    int64_t keys;      // keys that have entered its statistics
    int32_t queries;   // likewise, up to the statistics' horizon
    int32_t slots;     // 0 marks a free entry
    int32_t recent;    // slots that are not first tokens
    int32_t token;     // its last token in the step being observed, or TQ_NONE
    int32_t basis;     // or TQ_NONE
    int32_t to_seal;   // slots that it gives up in that step
    bool unattributed; // no query has seen it yet, so it may mix sequences
    bool restored;     // it holds only what was exported from windows, and so may hold several
} tq_lineage;

typedef struct {
    float gain;     // multiplies the scale of every token
    int8_t means[]; // the mean of the coded keys, then a scale byte for each band of it
} tq_frame_head;

typedef struct {
    int32_t users; // frames and lineages; 0 marks a free entry
} tq_basis_use;

// A token whose queries a step reads after its mask.
typedef struct {
    int32_t slice;
    int32_t token;
    int16_t lineage;
    int16_t stands_for; // tokens in the lineage's statistics; 0 if it rates the lineage's sinks instead
} tq_sample;

enum { TQ_MAX_SAMPLES = TQ_MAX_BATCH + TQ_MAX_LINEAGES };

typedef struct tq_engine tq_engine;
typedef struct tq_mirror tq_mirror;

struct tq_cache {
    tq_layout layout;
    const tq_engine *engine;
    bool dense_values;

    tq_mirror *mirror; // on a GPU, or NULL
    uint8_t *tiles[2]; // by side: [head][tile]; unused beside a mirror
    tq_tag *tags;

    tq_slot *slots;
    uint8_t *slot_rows;    // [slot]: the keys of each head, then the values
    tq_half *passing_rows; // a key and a value on their way back into the window
    int slot_count;
    int slot_peak; // slots whose memory is committed
    int oldest;
    int newest;
    int due_count;

    tq_lineage *lineages;
    float *statistics; // [lineage][query energy, key variance][head][channel]
    float *means;      // [head][channel], of the frame being fitted
    int lineage_end;
    int most_active; // lineages in one step
    int64_t clock;   // tokens claimed
    tq_sample *samples;
    int sample_count;

    tq_frame *frames;
    uint8_t *frame_data;
    int frame_capacity;
    int frame_end;
    int frame_search; // no free frame lies below it
    int frames_in_use;
    uint32_t exports;

    tq_basis_use *bases;
    uint8_t *basis_data;
    int basis_end;
    int basis_count;

    float *frequencies; // of the RoPE pairs, then the channels' gains; known from the first shift on
    int import_lineage; // gathers the rows of one import, or TQ_NONE
    int import_place;   // rows that it has brought, counted as far as first tokens go
};

static inline size_t tq_frame_head_bytes(int size) {
    return sizeof(tq_frame_head) + TQ_CEIL_DIV((size_t)(size + size / TQ_BAND), sizeof(float)) * sizeof(float);
}

static inline size_t tq_lineage_bytes(const tq_layout *layout) {
    return tq_has_frames(layout) ? 2 * sizeof(float) * (size_t)layout->heads * (size_t)layout->keys.size : 0;
}

static inline const tq_side_layout *tq_side_of(const tq_cache *cache, tq_side side) {
    return side == TQ_KEYS ? &cache->layout.keys : &cache->layout.values;
}

static inline uint8_t *tq_tile(const tq_cache *cache, tq_side side, int head, int tile) {
    const size_t index = (size_t)head * (size_t)cache->layout.tiles + (size_t)tile;
    return cache->tiles[side] + index * tq_side_of(cache, side)->tile_bytes;
}

// A sealed cell's row, on a side that stores rows.
static inline uint8_t *tq_tile_row(const tq_cache *cache, tq_side side, int head, int cell) {
    return tq_tile(cache, side, head, cell / TQ_TILE) + (size_t)(cell % TQ_TILE) * tq_side_of(cache, side)->row_bytes;
}

static inline uint8_t *tq_slot_row(const tq_cache *cache, tq_side side, int head, int slot) {
    const tq_layout *layout = &cache->layout;
    uint8_t *rows = cache->slot_rows + (size_t)slot * layout->slot_bytes;
    if (side == TQ_VALUES) {
        rows += (size_t)layout->heads * layout->keys.row_bytes;
    }
    return rows + (size_t)head * tq_side_of(cache, side)->row_bytes;
}

static inline tq_frame_head *tq_frame_head_of(const tq_cache *cache, int frame, int head) {
    const size_t offset = (size_t)head * tq_frame_head_bytes(cache->layout.keys.size);
    return (tq_frame_head *)(cache->frame_data + (size_t)frame * cache->layout.frame_bytes + offset);
}

static inline tq_basis tq_basis_of(const tq_cache *cache, int basis, int head) {
    const int size = cache->layout.keys.size;
    return tq_basis_view(
        cache->basis_data + (size_t)basis * cache->layout.basis_bytes + (size_t)head * tq_basis_bytes(size), size);
}
