// Moves cells between the window and their tiles.
#pragma once

#include "cache/cache.h"

// Picks and packs cells on the calling thread. Values are left out while an import has yet to bring them.
void tq_seal_now(tq_cache *cache, bool with_values);

// The two halves of tq_cache_observe. The first reads the mask and lists the cache's samples. The second reads their
// queries and the window's rows, which a GPU may send later. It needs no mask.
void tq_observe_mask(tq_cache *cache, const tq_mask *mask);
void tq_observe_rows(tq_cache *cache, const tq_attention *attention);

// Packs the due cells and leaves the workspace alone, so that a team may be using it for another cache.
void tq_seal_alone(tq_cache *cache, bool with_values);
