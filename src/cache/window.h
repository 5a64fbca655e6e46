// The precise window: slots that hold a cell's rows until it is sealed. Slots are kept dense, so removing one moves
// another into its place.
#pragma once

#include "cache/cache.h"

// Gives the cell the newest slot, and drops what it held. The caller has reserved room and cancelled the seal.
int tq_window_add(tq_cache *cache, int cell);

// Drops what the cell held and gives it a tag that is not a slot.
void tq_cell_retag(tq_cache *cache, int cell, tq_tag tag);

// Sets the frame that a slot is to be sealed under, or with TQ_TAG_EMPTY forgets it.
void tq_slot_assign(tq_cache *cache, int slot, tq_tag frame);

void tq_window_cancel_seal(tq_cache *cache);

// Makes room for `count` more slots. It fails, and changes nothing, if more than a batch would wait to be sealed, or
// if a GPU lacks the memory for a batch this large.
tq_status tq_window_reserve(tq_cache *cache, int count);

// Returns the memory that a large batch needed.
void tq_window_trim(tq_cache *cache);
