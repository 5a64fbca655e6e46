// Takes rows of f16 into a cache. The cache is whole after every call, since nothing says which call is the last.
//
// A sealed key whose frame has arrived goes to its tile. Until then it waits in the window, as it came. If the frame
// never arrives, because too few of its rows were saved, the key stays there and is later sealed with its neighbours,
// under a frame that has rows enough.
#pragma once

#include "cache/cache.h"

// Says that no more rows will come for the frames that are under way.
void tq_import_end(tq_cache *cache);
