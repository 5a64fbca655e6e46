// Chooses frames, and the bases behind them, for the keys that are about to leave the window.
#pragma once

#include "cache/runs.h"

typedef enum { TQ_FITTED, TQ_NEEDS_FRAME, TQ_NEEDS_BASIS } tq_fit_result;

// The lineage's oldest slots that have no frame, from `slot` on. Returns the slot at which its next run may start.
int tq_gather_run(const tq_cache *cache, int lineage, int slot, tq_run *run);

// Assigns a frame to the lineage's oldest slots that have none. If a pool is short, it changes nothing.
tq_fit_result tq_fit_frame(tq_cache *cache, int lineage);

// The basis in use, other than `old`, that best suits the run that was measured last. Its keys were coded under `old`.
int tq_basis_to_replace(tq_cache *cache, int old);
