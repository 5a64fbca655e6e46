// The buffers that hold a context's cache tensors, TQ weights for a GPU engine, and all tensors of an RPC server.
//
// When it is allocated, neither head sizes nor the tensors' uses are known. So it takes address space for f16, and
// each tensor stays there, plain, until a graph shows that it can be packed. A packed tensor never touches that space.
#pragma once

#include "gpu/weights.h"
#include "plugin/device.h"

typedef struct cache_buffer cache_buffer;
typedef struct cache_tensor cache_tensor;

// The keys and values of one attention layer, once packed.
typedef struct {
    tq_cache *cache;
    tq_config config;
    int sequences;          // that its budget is for
    cache_tensor *sides[2]; // no values under MLA
    size_t bytes;
    int number;      // among the packed layers of its buffer
    bool written[2]; // since the last step was observed
    int last_reader; // the last node of the present graph that attends to it
} packed_layer;

struct cache_tensor {
    host_tensor tensor; // a copy, since an RPC server makes its tensors anew for each request
    cache_buffer *buffer;
    cache_tensor *next;
    int layer_number;      // -1 if it is no cache
    packed_layer *layer;   // nullptr while it is plain
    tq_side side;          // once packed
    char plain_reason[96]; // why it can never be packed, or empty
    tq_rope rope;          // as seen on the way in
    bool surveyed;         // the host asks for sizes more than once
    bool touched;          // its plain rows may hold something
    host_tensor twin;      // in a GPU's own buffer, once a stock operation there has used it
    tq_gpu_weights weights;
};

// One allocation. ggml cuts a large one into stretches.
struct cache_buffer {
    proxy *owner;
    int stretches;
    cache_tensor *tensors;
    cache_tensor *others;
    int packed_layers;
    bool imagined; // the host is only estimating sizes, so nothing is allocated or reported
    bool changed;  // since it was last reported
    bool crowded;  // it has been said that more sequences run than it was made for
    bool settled;  // no tensor was packed or made plain in the present graph
};

// The context of one of our ggml buffers.
typedef struct {
    cache_buffer *whole;
    uint8_t *base;
    size_t size;
    bool touched;         // by rows of a cache that no graph has shown yet
    uint8_t clear_value;  // the last
    host_buffer *backing; // in an RPC server with a GPU, for the tensors that are no caches
} stretch;

// The layer in a name such as "cache_k_l12" or "cache_idx_k_l3", or -1 for any other tensor.
int cache_tensor_layer(const char *name);

// `last_sized` is the tensor whose size ggml asked for last, or nullptr.
host_buffer *cache_buffer_allocate(host_buffer_type *type, size_t size, const host_tensor *last_sized);
bool cache_allocation_goes_on(void);

// Starts to track a tensor. Returns false if there is no memory for that.
bool cache_buffer_add(cache_buffer *buffer, host_tensor *tensor);

// In an RPC server: ties the graph's cache tensors to their entries, by address.
bool recognise_caches(const host_graph *graph);

// nullptr unless the tensor has memory in one of our buffers.
static inline stretch *stretch_of(const host_tensor *tensor) {
    return is_our_type(type_of(tensor)) ? fields_of(root_of(tensor)->buffer)->context : nullptr;
}

// The entry of what `tensor` is or views, or nullptr.
static inline cache_tensor *entry_of(const host_tensor *tensor) {
    return is_our_type(type_of(tensor)) ? root_of(tensor)->extra : nullptr;
}

static inline cache_tensor *cache_tensor_of(const host_tensor *tensor) {
    cache_tensor *entry = entry_of(tensor);
    return entry && entry->layer_number >= 0 ? entry : nullptr;
}

static inline packed_layer *layer_of(const host_tensor *tensor) {
    return entry_of(tensor) ? entry_of(tensor)->layer : nullptr;
}

static inline const tq_gpu_weights *gpu_weights_of(const host_tensor *tensor) {
    return entry_of(tensor) && entry_of(tensor)->weights.gpu ? &entry_of(tensor)->weights : nullptr;
}

// The cache tensor whose memory holds an address, or nullptr.
cache_tensor *cache_tensor_at(const stretch *part, const void *address);

static inline int cell_count(const cache_tensor *entry) {
    return (int)(entry->tensor.ne[1] * entry->tensor.ne[2]);
}

static inline size_t row_bytes(const cache_tensor *entry) {
    return entry->tensor.nb[1];
}
