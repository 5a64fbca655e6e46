// The precise window: slots that hold a cell's rows until it is sealed. Slots are kept dense, so removing one moves
// another into its place.
#pragma once

#include "cache/cache.h"

// Gives the cell the newest slot, and drops what it held. The caller has checked that there is room.
int tq_window_add(tq_cache *cache, int cell);

// Drops what the cell held and gives it a tag that is not a slot.
void tq_cell_retag(tq_cache *cache, int cell, tq_tag tag);

// Forgets which frame a slot was to be sealed under.
void tq_slot_unassign(tq_cache *cache, int slot);

void tq_window_cancel_seal(tq_cache *cache);

// Returns the memory that a large batch needed.
void tq_window_trim(tq_cache *cache);

static inline int tq_window_capacity(const tq_cache *cache) {
    return TQ_MIN(cache->layout.cells, TQ_MAX_SLOTS);
}

// Whether `count` more cells fit.
static inline bool tq_window_has_room(const tq_cache *cache, int count) {
    return cache->layout.cells <= TQ_MAX_SLOTS || count <= TQ_MAX_SLOTS - cache->slot_count;
}
