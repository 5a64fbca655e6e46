// The last resort when a pool is full: some keys are decoded and coded again under other frames, which adds error to
// them. Values are left alone. The keys chosen are few, and are first of all those whose neighbours have been
// overwritten, since such cells usually belong to no sequence any more.
//
// Slots that are due must not have frames yet, since these calls may take frames away from slots.
#pragma once

#include "cache/cache.h"

// Merges frames until `count` are free. One always can be, and more as far as small ones are left.
void tq_free_frames(tq_cache *cache, int count);

// Does nothing unless bases are short. Those from the serial number `spared` on go last.
void tq_free_a_basis(tq_cache *cache, uint32_t spared);

// Moves up to TQ_LONGEST_RUN sealed cells of one basis by distances of their own, with one frame for them all.
void tq_recode_moved(tq_cache *cache, const int32_t *cells, int count, const int32_t *moves);
