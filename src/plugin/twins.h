// Beside a GPU our buffers are only addresses. A tensor in one that stock operations use, such as a cache that cannot
// be packed, gets a twin in the GPU's own memory, and graphs point at that while they are handed over.
#pragma once

#include "plugin/step_list.h"

// Points a tensor of our buffers at the stock memory behind it, which is made if need be. With no entry, that is the
// stretch's backing. Returns false if the GPU has no room.
bool point_at_stock(host_tensor *tensor, stretch *part, cache_tensor *entry);

// Moves a twin's rows, if there is one, back to ordinary memory.
void twin_take_back(cache_tensor *entry);

typedef struct {
    arena list;
    size_t count;
} rebinding;

// The same for every such tensor of a graph. Undo it even if it fails.
bool rebind(rebinding *changes, const host_graph *graph);
void undo_rebinding(rebinding *changes);
