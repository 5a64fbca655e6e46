// The buffer that holds a context's cache tensors.
//
// When it is allocated, neither head sizes nor the tensors' uses are known. So it takes address space for f16, and
// each tensor stays there, plain, until a graph shows that it can be packed. A packed tensor never touches that space.
#pragma once

#include "plugin/device.h"

typedef struct cache_buffer cache_buffer;
typedef struct cache_tensor cache_tensor;

// The keys and values of one attention layer, once packed.
typedef struct {
    tq_cache *cache;
    tq_config config;
    cache_tensor *sides[2]; // no values under MLA
    size_t bytes;
    int number;        // among the packed layers of its buffer
    tq_status failure; // of a call that has no way to report one; the next graph does
    bool written[2];   // since the last step was observed
    int last_reader;   // the last node of the present graph that attends to it
} packed_layer;

struct cache_tensor {
    host_tensor *tensor;
    cache_buffer *buffer;
    cache_tensor *next;
    int layer_number;
    packed_layer *layer;   // NULL while it is plain
    tq_side side;          // once packed
    char plain_reason[96]; // why it can never be packed, or empty
    tq_rope rope;          // as seen on the way in
    bool surveyed;         // the host asks for sizes more than once
    bool touched;          // its plain rows may hold something
};

struct cache_buffer {
    proxy *owner;
    void *base;
    size_t size;
    cache_tensor *tensors;
    int packed_layers;
    bool imagined; // the host is only estimating sizes, so nothing is allocated or reported
    bool changed;  // since it was last reported
    bool settled;  // no tensor was packed or made plain in the present graph
};

// The layer in a name such as "cache_k_l12" or "cache_idx_k_l3", or -1 for any other tensor.
int cache_tensor_layer(const char *name);

host_buffer *cache_buffer_allocate(host_buffer_type *type, size_t size);

// Starts to track a tensor if it is a cache tensor. Returns false if there is no memory for that.
bool cache_buffer_add(cache_buffer *buffer, host_tensor *tensor);

static inline bool is_cache_type(const host_buffer_type *type) {
    return type->alloc_buffer == cache_buffer_allocate;
}

// The cache tensor that `tensor` is or views, or NULL.
static inline cache_tensor *cache_tensor_of(const host_tensor *tensor) {
    const host_tensor *root = tensor && tensor->view_src ? tensor->view_src : tensor;
    return root && root->buffer && root->buffer->buft->get_name == proxy_type_name ? root->extra : NULL;
}

static inline int cell_count(const cache_tensor *entry) {
    return (int)(entry->tensor->ne[1] * entry->tensor->ne[2]);
}

static inline size_t row_bytes(const cache_tensor *entry) {
    return entry->tensor->nb[1];
}
