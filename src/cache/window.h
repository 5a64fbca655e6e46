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

// A new slot may have been another sequence's, and a side that is never written must read as zeros.
void tq_slot_zero_rows(const tq_cache *cache, int slot);
void tq_slot_copy_rows(const tq_cache *cache, int to, int from);

// tq_cache_claim, for a caller that fills all the rows itself.
tq_status tq_window_claim(tq_cache *cache, const int32_t *cells, int count);

void tq_window_cancel_seal(tq_cache *cache);

// Lets the rows of so many slots be touched, and of those that coding cells again may bring back beside them.
bool tq_window_commit(const tq_cache *cache, int slots);

// Makes room for `count` more slots. It fails, and changes nothing, if more than a batch would wait to be sealed, or
// if there is no memory for a batch this large.
tq_status tq_window_reserve(tq_cache *cache, int count);

// Returns the memory that a large batch needed.
void tq_window_trim(tq_cache *cache);
