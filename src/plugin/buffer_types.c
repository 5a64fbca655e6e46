// Our devices' buffer types. The default one hands out the stock device's own buffers, whose code asserts on their
// type, unless the allocation is for a cache.
#include "plugin/buffer.h"
#include "plugin/survey.h"

#include <stdio.h>

// An allocation comes with no names, but the size of each of its tensors is asked for just before.
static thread_local const host_tensor *last_cache_tensor;
static thread_local bool asked_for_cache;

static host_buffer_type *inner_type(host_buffer_type *type) {
    return ggml.backend_dev_buffer_type(owner_of(type)->inner);
}

const char *proxy_type_name(host_buffer_type *type) {
    const proxy *owner = owner_of(type);
    return type == &owner->weight_type ? owner->weight_type_name : owner->name;
}

static size_t alignment(host_buffer_type *type) {
    return ggml.backend_buft_get_alignment(inner_type(type));
}

static size_t largest_buffer(host_buffer_type *type) {
    return ggml.backend_buft_get_max_size(inner_type(type));
}

static size_t stock_size(host_buffer_type *type, const host_tensor *tensor) {
    return ggml.backend_buft_get_alloc_size(inner_type(type), tensor);
}

static size_t note_tensor(host_buffer_type *type, const host_tensor *tensor) {
    const bool is_cache = owner_of(type)->types[TQ_KEYS] != STOCK_CACHE && cache_tensor_layer(tensor->name) >= 0;
    // Rotations may follow the tensors of a cache.
    asked_for_cache = is_cache || (asked_for_cache && strstr(tensor->name, "_rot_l"));
    last_cache_tensor = tensor;
    return is_cache && modes.surveying && abi.api_version < 3 ? survey_tensors(type, (host_tensor **)&tensor, 1)
                                                              : stock_size(type, tensor);
}

static host_buffer *allocate(host_buffer_type *type, size_t size) {
    const bool is_cache = asked_for_cache || cache_allocation_goes_on();
    asked_for_cache = false;
    return is_cache ? cache_buffer_allocate(&owner_of(type)->cache_type, size, last_cache_tensor)
                    : ggml.backend_buft_alloc_buffer(inner_type(type), size);
}

static host_buffer *allocate_ours(host_buffer_type *type, size_t size) {
    return cache_buffer_allocate(type, size, nullptr);
}

static bool is_host_memory(host_buffer_type *type) {
    return ggml.backend_buft_is_host(inner_type(type));
}

void proxy_start_types(proxy *self) {
    const host_type_table stock = {
        .get_name = proxy_type_name,
        .alloc_buffer = allocate,
        .get_alignment = alignment,
        .get_max_size = largest_buffer,
        .get_alloc_size = note_tensor,
        .get_alloc_size_n = modes.surveying ? survey_tensors : nullptr,
        .is_host = is_host_memory,
    };
    // Not host memory, or other backends would read packed caches as f16.
    const host_type_table ours = {
        .get_name = proxy_type_name,
        .alloc_buffer = allocate_ours,
        .get_alignment = alignment,
        .get_max_size = modes.rpc_server ? largest_buffer : nullptr,
        .get_alloc_size = stock_size,
    };
    snprintf(self->weight_type_name, sizeof self->weight_type_name, "%s_TQ", self->name);
    abi_make_buffer_type(&self->default_type, stock, &self->device);
    abi_make_buffer_type(&self->cache_type, ours, &self->device);
    abi_make_buffer_type(&self->weight_type, ours, &self->device);
}
