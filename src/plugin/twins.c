#include "plugin/twins.h"

// What a tensor is to get, and after the swap what it had.
typedef struct {
    host_tensor *tensor;
    host_buffer *buffer;
    void *data;
    void *extra;
} change;

static host_buffer *allocate_stock(const stretch *part, size_t size) {
    host_buffer *buffer = ggml.backend_buft_alloc_buffer(ggml.backend_dev_buffer_type(part->whole->owner->inner), size);
    if (buffer) {
        ggml.backend_buffer_clear(buffer, part->clear_value);
    }
    return buffer;
}

static bool make_twin(const stretch *part, cache_tensor *entry) {
    proxy *owner = entry->buffer->owner;
    host_tensor *twin = &entry->twin;
    *twin = entry->tensor;
    twin->extra = nullptr;
    twin->buffer =
        allocate_stock(part, ggml.backend_buft_get_alloc_size(ggml.backend_dev_buffer_type(owner->inner), twin));
    if (!twin->buffer) {
        return false;
    }
    twin->data = ggml.backend_buffer_get_base(twin->buffer);
    ggml.backend_buffer_init_tensor(twin->buffer, twin);
    if (entry->touched) {
        ggml.backend_tensor_set(twin, entry->tensor.data, 0, ggml.nbytes(twin));
        tq_pages_discard(entry->tensor.data, ggml.nbytes(twin));
    }
    owner->has_twins = true;
    return true;
}

bool point_at_stock(host_tensor *tensor, stretch *part, cache_tensor *entry) {
    if (entry && !entry->twin.buffer && !make_twin(part, entry)) {
        return false;
    }
    if (!entry && !part->backing) {
        part->backing = allocate_stock(part, part->size);
        if (!part->backing) {
            return false;
        }
    }
    const uint8_t *ours = entry ? entry->tensor.data : part->base;
    uint8_t *theirs = entry ? entry->twin.data : ggml.backend_buffer_get_base(part->backing);
    tensor->data = theirs + ((const uint8_t *)tensor->data - ours);
    tensor->buffer = entry ? entry->twin.buffer : part->backing;
    tensor->extra = entry ? entry->twin.extra : nullptr;
    return true;
}

void twin_take_back(cache_tensor *entry) {
    if (entry->twin.buffer) {
        ggml.backend_tensor_get(&entry->twin, entry->tensor.data, 0, ggml.nbytes(&entry->twin));
        ggml.backend_buffer_free(entry->twin.buffer);
        entry->twin.buffer = nullptr;
        entry->touched = true;
    }
}

static bool needs_stock(const host_tensor *tensor) {
    return stretch_of(tensor) && !layer_of(tensor) && !gpu_weights_of(tensor);
}

static void swap(change *pending) {
    host_tensor *tensor = pending->tensor;
    const change before = {tensor, tensor->buffer, tensor->data, tensor->extra};
    tensor->buffer = pending->buffer;
    tensor->data = pending->data;
    tensor->extra = pending->extra;
    *pending = before;
}

// Counts the changes, and lists them if there is a list. A tensor may come more than once. Views alone make no twin,
// since a later graph may yet pack their cache.
static bool list_changes(const host_graph *graph, change *list, size_t *count) {
    *count = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        host_tensor *node = graph->nodes[i];
        for (int source = 0; source <= HOST_SOURCES; source++) {
            host_tensor *used = source < HOST_SOURCES ? node->src[source] : node;
            const bool changes = needs_stock(used) && (is_computed(node) || !entry_of(used));
            for (host_tensor *tensor = used; changes && tensor; tensor = tensor->view_src, ++*count) {
                host_tensor stock = *tensor;
                if (list && !point_at_stock(&stock, stretch_of(used), entry_of(used))) {
                    return false;
                }
                if (list) {
                    list[*count] = (change){tensor, stock.buffer, stock.data, stock.extra};
                }
            }
        }
    }
    return true;
}

bool rebind(rebinding *changes, const host_graph *graph) {
    size_t count = 0;
    list_changes(graph, nullptr, &count);
    const bool listed = count == 0 || (arena_fit(&changes->list, count * sizeof(change)) &&
                                       list_changes(graph, changes->list.items, &count));
    for (changes->count = 0; listed && changes->count < count; changes->count++) {
        swap((change *)changes->list.items + changes->count);
    }
    return listed;
}

void undo_rebinding(rebinding *changes) {
    while (changes->count > 0) {
        swap((change *)changes->list.items + --changes->count);
    }
}
