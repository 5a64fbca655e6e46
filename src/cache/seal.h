// Picks the cells that leave the window, and sees them into their tiles.
#pragma once

#include "cache/cache.h"

// The two halves of tq_cache_observe. The first reads the mask, lists the cache's samples and marks the due slots. The
// second judges by the samples' queries and the window's rows, or by what a GPU has reported of them. It needs no mask.
void tq_observe_mask(tq_cache *cache, const tq_mask *mask);
void tq_observe_rows(tq_cache *cache, const tq_attention *attention);

// Packs the due cells on the calling thread.
void tq_seal_alone(tq_cache *cache);

// Brings the window back within its budget, outside a step. Only `lineage` counts as running.
void tq_seal_excess(tq_cache *cache, int lineage);
