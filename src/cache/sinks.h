// A few tokens in the middle of a text draw as much attention as its first ones, in most heads and for good. Their
// errors would outweigh those of all other tokens, so they keep their places in the window.
#pragma once

#include "cache/cache.h"

// Whether a review of the slot's lineage may need its scores.
static inline bool tq_slot_is_rated(const tq_slot *slot) {
    return slot->due || slot->first || slot->rating > 0;
}

// Rates a lineage's due slots and its sinks by its last query. Returns whether any slot became a sink or ceased to be
// one.
bool tq_sinks_review(tq_cache *cache, const tq_attention *attention, tq_sample last);

// For a slot that was a sink when it was exported.
void tq_sink_restore(tq_slot *slot);
