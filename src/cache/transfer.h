// Export and import as f16 rows.
#pragma once

#include "cache/cache.h"

// Brings a sealed cell back into the window, as it decodes. The caller has checked that there is room.
int tq_unseal(tq_cache *cache, int cell);
