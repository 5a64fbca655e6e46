// Moves cells between the window and their tiles.
#pragma once

#include "cache/cache.h"

// Picks and packs cells on the calling thread. Values are left out while an import has yet to bring them.
void tq_seal_now(tq_cache *cache, bool with_values);

// Brings a sealed cell back into the window, as it decodes. The caller has checked that there is room.
int tq_unseal(tq_cache *cache, int cell);
