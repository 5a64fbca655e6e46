// Turns cache tensors from plain to packed and back, and says what became of them.
#pragma once

#include "plugin/buffer.h"

// Packs two plain tensors, with the rows that they hold. `values` is nullptr under MLA. A shape that the library lacks
// leaves them plain. `shape` needs no types or cells. A cache that cannot be made ends the process.
void layer_pack(cache_tensor *keys, cache_tensor *values, tq_config shape, int model_layers);

// Leaves the tensor as f16 for good. If it was packed, its layer is expanded first.
TQ_PRINTF(2, 3) void layer_keep_plain(cache_tensor *entry, const char *reason, ...);

// Ends the process with the cause of the GPU's failure.
[[noreturn]] void give_up_on_gpu(proxy *owner);

// Ends the process, since some `work` on the tensor failed and its rows are lost.
[[noreturn]] void give_up_on_layer(const cache_tensor *entry, const char *work, tq_status status);

void layer_clear(packed_layer *layer);

// Ignores nullptr.
void layer_destroy(packed_layer *layer);

// Prints the report line once the buffer's tensors have been decided, and again if that changes.
void report_buffer(cache_buffer *buffer);

// Says once that more sequences run together than the cache has windows for.
void report_crowding(const packed_layer *layer);
