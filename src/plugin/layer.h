// Turns cache tensors from plain to packed and back, and says what became of them.
#pragma once

#include "plugin/buffer.h"

// Packs two plain tensors, with the rows that they hold. `values` is NULL under MLA. A shape that the library lacks
// leaves them plain. `shape` needs no types or cells.
tq_status layer_pack(cache_tensor *keys, cache_tensor *values, tq_config shape, int model_layers);

// Leaves the tensor as f16 for good. If it was packed, its layer is expanded first.
TQ_PRINTF(2, 3) void layer_keep_plain(cache_tensor *entry, const char *reason, ...);

void layer_clear(packed_layer *layer);

// Ignores NULL.
void layer_destroy(packed_layer *layer);

// Prints the report line once the buffer's tensors have been decided, and again if that changes.
void report_buffer(cache_buffer *buffer);
