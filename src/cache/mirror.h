// A GPU engine holds a cache's tiles, and a mirror of the tables that kernels read. Policy works on the tables in
// ordinary memory, and says which entries it changed.
#pragma once

#include "cache/engine.h"

typedef enum {
    TQ_TABLE_TAGS,
    TQ_TABLE_SLOT_ROWS,
    TQ_TABLE_FRAMES,
    TQ_TABLE_FRAME_DATA,
    TQ_TABLE_BASES,
    TQ_TABLE_TURNS,
    TQ_TABLES
} tq_table;

enum { TQ_TRANSFER_CELLS = 1024 }; // the most that an engine takes at once

// Rows as tq_cache_export gives them. The window's rows are passed over: see tq_is_in_tile.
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

// A call that finds no memory and changes nothing leaves TQ_ERROR_MEMORY for the next `status`, which forgets it. Any
// other failure loses the GPU: later calls do nothing, and `status` stays TQ_ERROR_DEVICE.
struct tq_mirror_calls {
    tq_status (*create)(tq_cache *cache);
    void (*destroy)(tq_cache *cache);
    tq_status (*status)(const tq_cache *cache);
    tq_status (*reserve)(const tq_cache *cache, int slots);
    void (*clear)(tq_cache *cache);

    void (*touch)(const tq_cache *cache, tq_table table, int index);
    // Says that slots which no step has observed have new rows. Threads may call it at the same time.
    void (*touch_new_rows)(const tq_cache *cache);
    // Finishes a step that the direct route left open.
    void (*settle)(tq_cache *cache);

    void (*attend)(const tq_cache *cache, const tq_attention *attention);
    void (*pack)(const tq_cache *cache, const int32_t *slots, int count);
    void (*read)(const tq_cache *cache, const tq_transfer *transfer);
    void (*store)(const tq_cache *cache, const tq_transfer *transfer);
    // Turns the sealed keys of a side that is f16.
    void (*turn)(const tq_cache *cache, const int32_t *moves);
};

static inline void tq_touch(const tq_cache *cache, tq_table table, int index) {
    if (cache->mirror) {
        cache->engine->mirror->touch(cache, table, index);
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
