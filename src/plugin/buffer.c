#include "plugin/buffer.h"

#include "plugin/layer.h"
#include "plugin/transfers.h"
#include "plugin/twins.h"

#include <stdlib.h>

// A tensor that was sized before the last stretch was made and did not go into it: the allocation goes on.
static thread_local const host_tensor *left_over;
static thread_local cache_buffer *unfinished;

int cache_tensor_layer(const char *name) {
    const char *suffix = strrchr(name, '_');
    if (strncmp(name, "cache_", 6) != 0 || suffix < name + 7 || suffix[-2] != '_' || !strchr("kv", suffix[-1]) ||
        suffix[1] != 'l' || !suffix[2] || suffix[2 + strspn(suffix + 2, "0123456789")]) {
        return -1;
    }
    return (int)strtol(suffix + 2, nullptr, 10);
}

static stretch *stretch_in(const host_buffer *buffer) {
    return fields_of(buffer)->context;
}

static bool holds(const stretch *part, const void *address) {
    return (uintptr_t)address - (uintptr_t)part->base < part->size;
}

static void free_entries(cache_tensor *entry) {
    for (cache_tensor *next = nullptr; entry; entry = next) {
        next = entry->next;
        ggml.backend_buffer_free(entry->twin.buffer);
        tq_gpu_weights_release(&entry->weights);
        free(entry);
    }
}

static void free_buffer(host_buffer *buffer) {
    stretch *part = stretch_in(buffer);
    cache_buffer *whole = part->whole;
    if (--whole->stretches == 0) {
        report_buffer(whole); // if it was waiting for another graph
        for (cache_tensor *entry = whole->tensors; entry; entry = entry->next) {
            layer_destroy(entry->layer);
        }
        free_entries(whole->tensors);
        free_entries(whole->others);
        left_over = whole == unfinished ? nullptr : left_over;
        free(whole);
    }
    ggml.backend_buffer_free(part->backing);
    tq_pages_free(part->base, part->size);
    free(part);
}

static void *base_of(host_buffer *buffer) {
    return stretch_in(buffer)->base;
}

cache_tensor *cache_tensor_at(const stretch *part, const void *address) {
    cache_tensor *entry = part->whole->tensors;
    while (entry &&
           (uintptr_t)address - (uintptr_t)entry->tensor.data >= entry->tensor.nb[3] * (size_t)entry->tensor.ne[3]) {
        entry = entry->next;
    }
    return entry;
}

bool cache_buffer_add(cache_buffer *buffer, host_tensor *tensor) {
    cache_tensor *entry = malloc(sizeof *entry);
    if (!entry) {
        return false;
    }
    *entry = (cache_tensor){.tensor = *tensor, .buffer = buffer, .layer_number = cache_tensor_layer(tensor->name)};
    cache_tensor **end = entry->layer_number >= 0 ? &buffer->tensors : &buffer->others;
    while (*end) {
        end = &(*end)->next;
    }
    *end = entry;
    tensor->extra = entry;
    if (entry->layer_number >= 0 && tensor->type != HOST_F16) {
        layer_keep_plain(entry, "the program asked for type %s", ggml.type_name(tensor->type));
    }
    return true;
}

bool recognise_caches(const host_graph *graph) {
    for (int i = 0; i < graph->n_nodes * (1 + HOST_SOURCES); i++) {
        const host_tensor *node = graph->nodes[i / (1 + HOST_SOURCES)];
        const int source = i % (1 + HOST_SOURCES);
        host_tensor *root = root_of(source < HOST_SOURCES ? node->src[source] : node);
        const stretch *part = root && !root->extra && cache_tensor_layer(root->name) >= 0 ? stretch_of(root) : nullptr;
        if (!part) {
            continue;
        }
        root->extra = cache_tensor_at(part, root->data);
        if (!root->extra) {
            if (!cache_buffer_add(part->whole, root)) {
                return false;
            }
            entry_of(root)->touched = part->touched;
        }
    }
    return true;
}

static int add_tensor(host_buffer *buffer, host_tensor *tensor) {
    stretch *part = stretch_in(buffer);
    left_over = tensor == left_over ? nullptr : left_over;
    if (!modes.rpc_server) {
        return tensor->view_src || cache_buffer_add(part->whole, tensor) ? HOST_SUCCESS : HOST_OUT_OF_MEMORY;
    }
    // A GPU may pad quantized weights.
    host_tensor stock = *tensor;
    if (part->whole->owner->on_cpu || cache_tensor_layer(tensor->name) >= 0) {
        return HOST_SUCCESS;
    }
    return point_at_stock(&stock, part, nullptr) ? ggml.backend_buffer_init_tensor(stock.buffer, &stock)
                                                 : HOST_OUT_OF_MEMORY;
}

static void clear_entries(const stretch *part, cache_tensor *entry, uint8_t value) {
    for (; entry; entry = entry->next) {
        if (!holds(part, entry->tensor.data)) {
            continue;
        }
        if (value != 0 && entry->layer_number >= 0) {
            layer_keep_plain(entry, "the program fills it with a byte other than 0");
        } else if (entry->layer && entry->side == TQ_KEYS) {
            layer_clear(entry->layer);
        }
        if (entry->twin.buffer) {
            ggml.backend_buffer_clear(entry->twin.buffer, value);
        }
        entry->touched = value != 0;
    }
}

static void clear(host_buffer *buffer, uint8_t value) {
    stretch *part = stretch_in(buffer);
    clear_entries(part, part->whole->tensors, value);
    clear_entries(part, part->whole->others, value);
    part->touched = value != 0;
    part->clear_value = value;
    if (part->backing) {
        ggml.backend_buffer_clear(part->backing, value);
    }
    if (value == 0) {
        tq_pages_discard(part->base, part->size);
    } else {
        memset(part->base, value, part->size);
    }
}

bool cache_allocation_goes_on(void) {
    return left_over != nullptr;
}

host_buffer *cache_buffer_allocate(host_buffer_type *type, size_t size, const host_tensor *last_sized) {
    cache_buffer *whole = last_sized && left_over ? unfinished : calloc(1, sizeof *whole);
    stretch *part = whole ? malloc(sizeof *part) : nullptr;
    uint8_t *base = part ? tq_pages_reserve(size) : nullptr;
    if (!base) {
        say("no address space for a cache of this size; use a smaller -c");
        free(part);
        free(whole && whole->stretches == 0 ? whole : nullptr);
        return nullptr;
    }
    *part = (stretch){.whole = whole, .base = base, .size = size};
    whole->owner = owner_of(type);
    whole->stretches++;
    unfinished = whole;
    left_over = last_sized;
    host_buffer_table table = {
        .free_buffer = free_buffer, .get_base = base_of, .init_tensor = add_tensor, .clear = clear};
    add_transfers(&table);
    return abi_make_buffer(type, table, part, size);
}
