// Recognises the three things that llama.cpp does to a cache that we can do on a packed one.
#pragma once

#include "plugin/buffer.h"

// SET_ROWS of whole rows. Returns the tensor written, or nullptr.
cache_tensor *match_write(const host_tensor *node);

// The RoPE that produced the rows of such a node; its size is 0 if there was none.
tq_rope rope_of_write(const host_tensor *node);

typedef struct {
    cache_tensor *keys;
    cache_tensor *values; // nullptr under MLA
    tq_config shape;
} attention_match;

// Flash attention on whole heads of cache tensors, with no source or parameter that we do not know.
bool match_attention(const host_tensor *node, attention_match *match);

// Call these once the node's sources have memory.
tq_mask_source mask_source_of(const host_tensor *node);
tq_attention attention_of(const host_tensor *node);

typedef struct {
    cache_tensor *keys;
    const host_tensor *rope;  // the node that turns them
    const host_tensor *gains; // the weights of a norm after RoPE, or nullptr
    const host_tensor *first; // the node that reads the keys; the nodes from it to the matched one are the shift
    tq_rope geometry;
} shift_match;

// The last node of a shift of all keys.
bool match_shift(const host_tensor *node, shift_match *match);

// The number of layers that the graph's node names show.
int count_model_layers(const host_graph *graph);
