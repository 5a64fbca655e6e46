// The state of one layer's cache. Each cell is empty, in a slot of the precise window, or sealed under a frame.
#pragma once

#include "cache/layout.h"

typedef struct {
    int32_t cell;
    int32_t older; // the slots form a list by age
    int32_t newer;
    float rating;    // above 0 for a sink: its share of attention
    int32_t lineage; // TQ_NONE until a step has been observed
    tq_tag frame;    // the frame that it will be sealed under, once that has been fitted
    uint8_t number;  // counts the tokens of its sequence, and wraps
    uint8_t first;   // 1 to TQ_FIRST_TOKENS for the first tokens of a sequence, else 0
    bool due;        // the next seal packs it
    bool seen : 1;   // by the last token of its lineage, in a step that seals
    bool waits : 1;  // an import has yet to bring the rest of the frame that it was exported from
    // The cell's value is already in its tile, or an import is about to put it there. Sealing leaves that alone.
    bool value_is_packed : 1;
} tq_slot;

static inline bool tq_slot_needs_packing(const tq_slot *slot, tq_side side) {
    return side == TQ_KEYS || !slot->value_is_packed;
}

// A sequence, as far as masks reveal it. It lives while it has slots.
typedef struct {
    int64_t seen;         // the cache's clock when it last grew
    uint32_t born;        // the serial number of the next basis, when it began
    int32_t until_review; // keys to fit before its basis is next reviewed, or TQ_NONE if that goes by its age
    int32_t slots;        // 0 marks a free entry
    int32_t recent;       // slots that are not first tokens
    int32_t token;        // its last token in the step being observed, or TQ_NONE
    int32_t parent;       // that it branched from in that step, or TQ_NONE
    int32_t basis;        // or TQ_NONE
    int32_t statistics;   // its entry in the cache's, or TQ_NONE
    int32_t last_cell;    // the last that got a frame, or TQ_NONE
    int32_t to_seal;      // slots that it gives up in this step
    int32_t mark;         // scratch for one walk over the slots
    int16_t keys;         // that have entered its statistics, up to their horizon
    int16_t queries;      // likewise
    bool runs;            // it grew in this step or import
    bool adopts;          // it may see slots that are not yet its own
    bool unattributed;    // no query has seen it yet, so it may mix sequences
    bool restored;        // it holds only what was exported from windows, and so may hold several
    bool has_prefix;      // it goes on from tokens that were in the cache before it
} tq_lineage;

typedef struct {
    float gain;     // multiplies the scale of every token
    int8_t means[]; // the mean of the coded keys, then a scale byte for each band of it
} tq_frame_head;

typedef struct {
    uint64_t hash;    // of its data, or 0 until an export or an import needs it
    uint32_t serial;  // counts the bases that the cache has made or imported
    int32_t users;    // frames and lineages; 0 marks a free entry
    int32_t exported; // pieces of it in the present export
} tq_basis_use;

// A token whose queries a step reads after its mask.
typedef struct {
    int32_t slice;
    int32_t token;
    int32_t lineage;
    int32_t stands_for; // tokens in the lineage's statistics; 0 if it rates the lineage's sinks instead
} tq_sample;

enum { TQ_MAX_SAMPLES = 2 * TQ_MAX_BATCH };

// An entry of a table, with the number that it is sorted by.
typedef struct {
    int64_t rank;
    int32_t index;
} tq_ranked;

// The import that is under way. It ends with the next step.
typedef struct {
    int lineage;  // gathers the rows of one sequence, or TQ_NONE
    int rows;     // that it has brought
    int end_cell; // of the last keys
    bool has_first_token;
    uint32_t first_basis;         // the serial number of the next basis, when the sequence began
    struct tq_assembly *assembly; // the frames that are arriving in pieces, or nullptr
    struct tq_early_row *early;   // the keys that came before their frames
} tq_import;

typedef struct tq_engine tq_engine;
typedef struct tq_mirror tq_mirror;

struct tq_cache {
    tq_layout layout;
    const tq_engine *engine;
    bool dense_values;
    bool seals; // some slots are due in the step that is being observed

    tq_mirror *mirror; // on a GPU, or nullptr
    uint8_t *tiles[2]; // by side: [head][tile]; unused beside a mirror
    void *tags;

    tq_slot *slots;
    uint8_t
        *slot_rows; // [slot]: the keys of each head, then the values; beside a mirror, only those on their way there
    int slot_count;
    int slot_peak; // slots whose memory is committed
    int oldest;
    int newest;
    int32_t *due; // the slots that the next seal packs, by lineage and then by age
    int due_count;

    tq_lineage *lineages;
    int lineage_end;
    int running;       // lineages in the last step
    int64_t clock;     // tokens claimed
    float *statistics; // [entry][query energy, key variance][head][channel]
    int32_t *owners;   // of those entries: a lineage plus 1, or 0
    float *fitted;     // [key mean, key variance][head][channel], of the frame being fitted
    tq_sample *samples;
    int sample_count;
    tq_ranked *ranking; // scratch for sorting slots, lineages or frames

    tq_frame *frames; // entry 0 is unused
    uint8_t *frame_data;
    int frame_end;
    int frame_search; // no free frame lies below it
    int frames_in_use;

    tq_basis_use *bases;
    uint8_t *basis_data;
    int basis_end;
    int basis_count;
    uint32_t next_basis_serial;

    float *frequencies; // of the RoPE pairs, then the channels' gains; known from the first shift on
    int export_end;     // the cell after the last exported key, or INT_MAX if the next export is a new one
    int32_t turns_exported;
    tq_import import;
    struct tq_coding *scratch; // for calls that have no workspace, and then room for a row of keys
};

static inline tq_tag tq_tag_of(const tq_cache *cache, int cell) {
    return tq_stored_tag(cache->tags, cache->layout.tag_bytes, cell);
}

// TQ_NONE unless the cell is in the window.
static inline int tq_slot_of(const tq_cache *cache, int cell) {
    const tq_tag tag = tq_tag_of(cache, cell);
    return tq_tag_is_slot(tag) ? (int)(tag - TQ_TAG_SLOT) : TQ_NONE;
}

// The frame that a cell is sealed under or is to be sealed under, or TQ_TAG_EMPTY.
static inline tq_tag tq_frame_for(const tq_cache *cache, int cell) {
    const int slot = tq_slot_of(cache, cell);
    return slot != TQ_NONE ? cache->slots[slot].frame : tq_tag_of(cache, cell);
}

// TQ_TAG_EMPTY unless the cell's key is sealed under a frame.
static inline tq_tag tq_frame_of(const tq_cache *cache, int cell) {
    const tq_tag tag = tq_tag_of(cache, cell);
    return tq_has_frames(&cache->layout) && !tq_tag_is_slot(tag) ? tag : TQ_TAG_EMPTY;
}

// Whether a cell has a key, and holds it as f16.
static inline bool tq_key_is_halves(const tq_cache *cache, int cell) {
    const tq_tag tag = tq_tag_of(cache, cell);
    return tq_tag_is_slot(tag) || (tag == TQ_TAG_PLAIN && !tq_has_frames(&cache->layout));
}

static inline size_t tq_frame_head_bytes(int size) {
    return sizeof(tq_frame_head) + TQ_CEIL_DIV((size_t)(size + size / TQ_BAND), sizeof(float)) * sizeof(float);
}

static inline size_t tq_statistics_bytes(const tq_layout *layout) {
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

static inline tq_frame_head *tq_frame_head_of(const tq_cache *cache, tq_tag frame, int head) {
    const size_t offset = (size_t)head * tq_frame_head_bytes(cache->layout.keys.size);
    return (tq_frame_head *)(cache->frame_data + (size_t)frame * cache->layout.frame_bytes + offset);
}

static inline uint8_t *tq_basis_data(const tq_cache *cache, int basis) {
    return cache->basis_data + (size_t)basis * cache->layout.basis_bytes;
}

static inline tq_basis tq_basis_of(const tq_cache *cache, int basis, int head) {
    const int size = cache->layout.keys.size;
    return tq_basis_view(tq_basis_data(cache, basis) + (size_t)head * tq_basis_bytes(size), size);
}

// Sorts the first entries of the cache's ranking, lowest rank first, and equal ranks by index.
void tq_sort_ranking(const tq_cache *cache, int count);

// Gives the scratch's memory back, since a model has a cache for each layer and uses one at a time.
void tq_scratch_discard(const tq_cache *cache);
