// Fits frames, and the bases behind them, to the keys that are about to leave the window.
#pragma once

#include "cache/cache.h"

// Assigns a new frame to `slot` and to the slots of its lineage that follow. Returns false if no frame is free.
bool tq_fit_frame(tq_cache *cache, int slot);
