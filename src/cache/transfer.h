// Rows of f16 on their way out of a cache or into it, wherever its tiles are.
#pragma once

#include "cache/mirror.h"

// Checks the arguments of an export or an import, and finishes an open step. The transfer gets room for the scales of
// up to TQ_TRANSFER_CELLS cells. It is ended even if this fails.
tq_status tq_transfer_begin(tq_cache *cache, tq_transfer *transfer);
void tq_transfer_end(tq_cache *cache, tq_transfer *transfer);

// The cells from `first` to before `end`, counted within the transfer.
tq_transfer tq_transfer_part(const tq_cache *cache, const tq_transfer *transfer, int first, int end);

// Up to `most` cells from `first` on, whose scales lie at the start of the transfer's room for them.
tq_transfer tq_transfer_window(const tq_cache *cache, const tq_transfer *transfer, int first, int most);

// Both take up to TQ_TRANSFER_CELLS cells. A read needs no `scales`. Storing takes only the sides for which
// tq_is_in_tile holds.
void tq_read_cells(const tq_cache *cache, const tq_transfer *transfer);
void tq_store_tiles(const tq_cache *cache, const tq_transfer *transfer);

// One head of a stored side, from floats into a row of `side` and back. Giving it overwrites the floats.
void tq_give_head(const tq_cache *cache, tq_side side, tq_side stored, int head, float *floats, tq_half *row);
void tq_take_head(const tq_cache *cache, tq_side side, tq_side stored, int head, const tq_half *row, float *floats);

void tq_store_slot(const tq_cache *cache, tq_side side, int slot, const tq_half *row);
