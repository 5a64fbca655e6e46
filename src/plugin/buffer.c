#include "plugin/buffer.h"

#include "plugin/layer.h"
#include "system/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COPY_BYTES = 1 << 20 };

int cache_tensor_layer(const char *name) {
    const char *suffix = strrchr(name, '_');
    if (strncmp(name, "cache_", 6) != 0 || suffix < name + 7 || suffix[-2] != '_' || !strchr("kv", suffix[-1]) ||
        suffix[1] != 'l' || !suffix[2] || suffix[2 + strspn(suffix + 2, "0123456789")]) {
        return -1;
    }
    return (int)strtol(suffix + 2, NULL, 10);
}

static void free_buffer(host_buffer *buffer) {
    cache_buffer *self = buffer->context;
    report_buffer(self); // if it was waiting for another graph
    for (cache_tensor *entry = self->tensors; entry; entry = entry->next) {
        layer_destroy(entry->layer);
    }
    for (cache_tensor *entry = self->tensors, *next = NULL; entry; entry = next) {
        next = entry->next;
        free(entry);
    }
    tq_pages_free(self->base, self->size);
    free(self);
}

static void *base_of(host_buffer *buffer) {
    return ((cache_buffer *)buffer->context)->base;
}

bool cache_buffer_add(cache_buffer *buffer, host_tensor *tensor) {
    if (tensor->view_src || cache_tensor_layer(tensor->name) < 0) {
        return true;
    }
    cache_tensor *entry = malloc(sizeof *entry);
    if (!entry) {
        return false;
    }
    *entry = (cache_tensor){.tensor = tensor, .buffer = buffer, .layer_number = cache_tensor_layer(tensor->name)};
    cache_tensor **end = &buffer->tensors;
    while (*end) {
        end = &(*end)->next;
    }
    *end = entry;
    tensor->extra = entry;
    if (tensor->type != HOST_F16) {
        layer_keep_plain(entry, "the program asked for type %s", ggml_type_name(tensor->type));
    }
    return true;
}

static int add_tensor(host_buffer *buffer, host_tensor *tensor) {
    return cache_buffer_add(buffer->context, tensor) ? HOST_SUCCESS : HOST_OUT_OF_MEMORY;
}

// The host addresses a packed tensor as if it were f16, and may split a row.
static void transfer(const host_tensor *tensor, uint8_t *data, size_t offset, size_t size, bool writing) {
    cache_tensor *entry = cache_tensor_of(tensor);
    if (!entry || !entry->layer) {
        uint8_t *stored = (uint8_t *)tensor->data + offset;
        memcpy(writing ? stored : data, writing ? data : stored, size);
        if (entry && writing) {
            entry->touched = true;
        }
        return;
    }
    tq_cache *cache = entry->layer->cache;
    const size_t row = row_bytes(entry);
    tq_status status = TQ_OK;
    offset += tensor->view_src ? tensor->view_offs : 0;
    for (size_t piece = 0; size > 0 && status == TQ_OK; data += piece, offset += piece, size -= piece) {
        const int32_t cell = (int32_t)(offset / row);
        if (offset % row == 0 && size >= row && (uintptr_t)data % sizeof(tq_half) == 0) {
            piece = size / row * row;
            status = writing ? tq_cache_import(cache, entry->side, cell, (int)(size / row), (tq_half *)data)
                             : tq_cache_export(cache, entry->side, cell, (int)(size / row), (tq_half *)data);
            continue;
        }
        piece = row - offset % row < size ? row - offset % row : size;
        uint8_t *whole = malloc(row);
        status = whole ? tq_cache_export(cache, entry->side, cell, 1, (tq_half *)whole) : TQ_ERROR_MEMORY;
        if (status == TQ_OK) {
            memcpy(writing ? whole + offset % row : data, writing ? data : whole + offset % row, piece);
            status = writing ? tq_cache_import(cache, entry->side, cell, 1, (tq_half *)whole) : TQ_OK;
        }
        free(whole);
    }
    entry->layer->failure = status != TQ_OK ? status : entry->layer->failure;
}

static void set_tensor(host_buffer *buffer, host_tensor *tensor, const void *data, size_t offset, size_t size) {
    (void)buffer;
    transfer(tensor, (uint8_t *)data, offset, size, true);
}

static void get_tensor(host_buffer *buffer, const host_tensor *tensor, void *data, size_t offset, size_t size) {
    (void)buffer;
    transfer(tensor, data, offset, size, false);
}

typedef struct {
    const host_tensor *const *tensors;
    void *const *data;
    const size_t *offsets;
    const size_t *sizes;
    size_t count;
    bool writing;
} transfer_list;

// One thread takes all transfers of a layer, in their order.
static void transfer_share(host_tensor *node, int index, int count, void *data) {
    (void)node;
    const transfer_list *list = data;
    for (size_t i = 0; i < list->count; i++) {
        const cache_tensor *entry = cache_tensor_of(list->tensors[i]);
        if ((entry && entry->layer ? entry->layer->number : 0) % count == index) {
            transfer(list->tensors[i], list->data[i], list->offsets[i], list->sizes[i], list->writing);
        }
    }
}

static void set_tensors(host_buffer *buffer, host_tensor *const *tensors, const void *const *data,
                        const size_t *offsets, const size_t *sizes, size_t count) {
    transfer_list list = {(const host_tensor *const *)tensors, (void *const *)data, offsets, sizes, count, true};
    run_on_threads(((cache_buffer *)buffer->context)->owner->threads, transfer_share, &list);
}

static void get_tensors(host_buffer *buffer, const host_tensor *const *tensors, void *const *data,
                        const size_t *offsets, const size_t *sizes, size_t count) {
    transfer_list list = {tensors, data, offsets, sizes, count, false};
    run_on_threads(((cache_buffer *)buffer->context)->owner->threads, transfer_share, &list);
}

// In pieces, since ggml's own fallback would hold the whole tensor as f16.
static bool copy_tensor(host_buffer *buffer, const host_tensor *from, host_tensor *to) {
    const cache_tensor *entry = cache_tensor_of(to) ? cache_tensor_of(to) : cache_tensor_of(from);
    const size_t piece = entry ? (COPY_BYTES / row_bytes(entry) + 1) * row_bytes(entry) : COPY_BYTES;
    const size_t size = ggml_nbytes(from);
    void *data = malloc(piece);
    for (size_t offset = 0; data && offset < size; offset += piece) {
        const size_t bytes = size - offset < piece ? size - offset : piece;
        ggml_backend_tensor_get(from, data, offset, bytes);
        set_tensor(buffer, to, data, offset, bytes);
    }
    const bool copied = data != NULL;
    free(data);
    return copied;
}

static void clear(host_buffer *buffer, uint8_t value) {
    cache_buffer *self = buffer->context;
    for (cache_tensor *entry = self->tensors; entry; entry = entry->next) {
        entry->touched = false;
        if (value != 0) {
            layer_keep_plain(entry, "the program fills it with a byte other than 0");
        } else if (entry->layer && entry->side == TQ_KEYS) {
            layer_clear(entry->layer);
        }
    }
    if (value == 0) {
        tq_pages_discard(self->base, self->size);
    } else {
        memset(self->base, value, self->size);
    }
}

host_buffer *cache_buffer_allocate(host_buffer_type *type, size_t size) {
    cache_buffer *self = malloc(sizeof *self);
    void *base = self ? tq_pages_reserve(size) : NULL;
    if (!base) {
        say("no address space for a cache of this size; use a smaller -c");
        free(self);
        return NULL;
    }
    *self = (cache_buffer){.owner = type->device->context, .base = base, .size = size};
    const host_buffer_table table = {
        .free_buffer = free_buffer,
        .get_base = base_of,
        .init_tensor = add_tensor,
        .set_tensor = set_tensor,
        .get_tensor = get_tensor,
        .cpy_tensor = copy_tensor,
        .clear = clear,
        .set_tensor_n = set_tensors,
        .get_tensor_n = get_tensors,
    };
    return ggml_backend_buffer_init(type, table, self, size);
}
