// A GPU engine holds a cache's tiles, the window's rows and the energies of its queries, and tells policy what it needs
// to know of them. It also mirrors the tables that policy keeps in ordinary memory, which says what it changes there.
#pragma once

#include "cache/engine.h"
#include "cache/runs.h"

typedef enum {
    TQ_TABLE_TAGS,
    TQ_TABLE_FRAMES,
    TQ_TABLE_FRAME_DATA,
    TQ_TABLE_BASES,
    TQ_TABLE_TURNS,
    TQ_TABLES
} tq_table;

enum { TQ_TRANSFER_CELLS = 1024 }; // the most that an engine takes at once

// Rows as tq_cache_export gives them.
typedef struct {
    tq_side side;
    int first_cell;
    int count;
    tq_half *rows;
    uint8_t *scales; // [cell][head][tq_scales_per_head]
    bool *known;     // by cell: whether it was decoded from those scales
} tq_transfer;

// A key's nibbles, then a value's scale byte.
static inline size_t tq_scales_per_head(const tq_cache *cache) {
    return 2 + (size_t)tq_bands(&cache->layout.keys);
}

static inline size_t tq_scales_offset(const tq_cache *cache, tq_side stored, int head) {
    return stored == TQ_KEYS ? (size_t)head * tq_scales_per_head(cache)
                             : (size_t)(head + 1) * tq_scales_per_head(cache) - 1;
}

// What a GPU has found out about one head of a run's keys. The arrays are by channel, and last until its next call.
typedef struct {
    int usual_keys; // that the mean and the variance are of
    const float *mean;
    const float *variance;
    const float *query_energy; // of the run's lineage, if that has statistics
    const tq_half *bounds;     // pairs: the least and the largest finite number among all the keys
} tq_measured_keys;

// A call that finds no memory and changes nothing leaves TQ_ERROR_MEMORY for the next `status`, which forgets it. Any
// other failure loses the GPU: later calls do nothing, and `status` stays TQ_ERROR_DEVICE.
struct tq_mirror_calls {
    tq_status (*create)(tq_cache *cache);
    void (*destroy)(tq_cache *cache);
    tq_status (*status)(const tq_cache *cache);
    tq_status (*reserve)(const tq_cache *cache, int slots);
    void (*clear)(tq_cache *cache);

    void (*touch)(const tq_cache *cache, tq_table table, int index);
    // Takes one side of a slot from `slot_rows`, before its next use. Threads may call it for different slots or sides.
    void (*touch_row)(const tq_cache *cache, int slot, tq_side side);
    // Drops the rows of `slot`, and gives it those of the last slot, which may be the same.
    void (*remove_row)(const tq_cache *cache, int slot, int last);
    // Gives an entry of the statistics the query energies of another, or with TQ_NONE zeros.
    void (*start_energies)(const tq_cache *cache, int entry, int parent);
    // Finishes a step that the direct route left open.
    void (*settle)(tq_cache *cache);

    void (*attend)(const tq_cache *cache, const tq_attention *attention);
    // Takes the queries of the cache's samples, after tq_observe_mask. It then has the answers of the next two calls.
    void (*observe)(tq_cache *cache, const tq_attention *attention);
    // For each of TQ_RATING_HEADS, a rated slot's score, or with TQ_NONE the model's learned sink. nullptr if the GPU
    // had no memory for them.
    const float *(*rating_scores)(const tq_cache *cache, int slot);
    tq_measured_keys (*measure)(const tq_cache *cache, const tq_run *run, int head);
    void (*pack)(const tq_cache *cache, const int32_t *slots, int count);
    // Reads cells wherever they are. Storing passes over the sides that are not in their tiles.
    void (*read)(const tq_cache *cache, const tq_transfer *transfer);
    void (*store)(const tq_cache *cache, const tq_transfer *transfer);
    // Turns the keys that are held as f16, in the window or in tiles.
    void (*turn)(const tq_cache *cache, const int32_t *moves);
};

static inline void tq_touch(const tq_cache *cache, tq_table table, int index) {
    if (cache->mirror) {
        cache->engine->mirror->touch(cache, table, index);
    }
}

static inline void tq_touch_row(const tq_cache *cache, int slot, tq_side side) {
    if (cache->mirror) {
        cache->engine->mirror->touch_row(cache, slot, side);
    }
}

static inline tq_status tq_mirror_status(const tq_cache *cache) {
    return cache->mirror ? cache->engine->mirror->status(cache) : TQ_OK;
}

static inline tq_status tq_settle(tq_cache *cache) {
    if (cache->mirror) {
        cache->engine->mirror->settle(cache);
    }
    return tq_mirror_status(cache);
}
