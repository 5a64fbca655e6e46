// Moves slots that have their frames into their tiles.
#pragma once

#include "cache/engine.h"

// One side of one head of the slots. Threads may pack different parts at the same time, each with its own scratch.
void tq_pack_part(const tq_cache *cache, const int32_t *slots, int count, tq_side side, int head, tq_coding *scratch);

// Takes slots that are packed out of the window, which renumbers others.
void tq_pack_finish(tq_cache *cache, const int32_t *slots, int count);

// Both steps, on the calling thread.
void tq_pack(tq_cache *cache, const int32_t *slots, int count);
