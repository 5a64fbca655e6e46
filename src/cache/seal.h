// Picks the cells that leave the window, and sees them into their tiles.
#pragma once

#include "cache/cache.h"

// The two halves of tq_cache_observe. The first reads the mask and lists the cache's samples. The second reads their
// queries and the window's rows, which a GPU may send later. It needs no mask.
void tq_observe_mask(tq_cache *cache, const tq_mask *mask);
void tq_observe_rows(tq_cache *cache, const tq_attention *attention);

// Packs the due cells on the calling thread.
void tq_seal_alone(tq_cache *cache);

// Brings the window back within its budget, outside a step. Only `lineage` counts as running.
void tq_seal_excess(tq_cache *cache, int lineage);
