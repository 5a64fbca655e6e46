#include "plugin/transfers.h"

#include "plugin/layer.h"
#include "plugin/twins.h"

#include <stdio.h>
#include <stdlib.h>

enum { COPY_BYTES = 1 << 20 };

// An RPC server's requests name no view's source, so the address tells.
static cache_tensor *entry_for(const host_tensor *tensor) {
    return entry_of(tensor) || !stretch_of(tensor) ? entry_of(tensor)
                                                   : cache_tensor_at(stretch_of(tensor), tensor->data);
}

static bool is_named_after_cache(const host_tensor *tensor) {
    char name[sizeof tensor->name];
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a tensor with no entry is still a tensor
    snprintf(name, sizeof name, "%.*s", (int)strcspn(tensor->name, " "), tensor->name);
    return cache_tensor_layer(name) >= 0;
}

// ggml gives these calls no way to fail, and a model with weights missing must not run.
[[noreturn]] static void give_up_on_weights(const host_tensor *tensor, tq_status status) {
    give_up("cannot keep %s on the GPU: %s; use a smaller -ngl", tensor->name, tq_status_text(status));
}

// Returns false if the bytes are not a whole tensor of TQ weights.
static bool load_weights(cache_tensor *entry, const uint8_t *data, size_t size) {
    const host_tensor *tensor = &entry->tensor;
    tq_matrix_shape shape = {.rows = (size_t)tensor->ne[1], .blocks = (size_t)tensor->ne[0] / TQ_BLOCK};
    if (type_of(tensor) != &entry->buffer->owner->weight_type || size < TQ_MARK_BYTES ||
        !tq_mark_read(data, &shape.type)) {
        return false;
    }
    tq_gpu_weights_release(&entry->weights);
    const tq_status status = size != ggml.nbytes(tensor)
                                 ? TQ_ERROR_ARGUMENT
                                 : tq_gpu_weights_load(engine_of(entry->buffer->owner)->gpu, shape,
                                                       (size_t)(tensor->ne[2] * tensor->ne[3]), data, &entry->weights);
    if (status != TQ_OK) {
        give_up_on_weights(tensor, status);
    }
    return true;
}

static void transfer_plain(const host_tensor *tensor, cache_tensor *entry, uint8_t *data, size_t offset, size_t size,
                           bool writing) {
    stretch *part = stretch_of(tensor);
    if (entry && writing && offset == 0 && load_weights(entry, data, size)) {
        return;
    }
    if (entry && entry->weights.gpu) {
        give_up_on_weights(tensor, TQ_ERROR_ARGUMENT);
    }
    // Rows of a cache wait in ordinary memory until a graph shows where they belong.
    const bool waits = entry ? !entry->twin.buffer : is_named_after_cache(tensor);
    if (!waits && !part->whole->owner->on_cpu) {
        host_tensor stock = *tensor;
        if (!point_at_stock(&stock, part, entry)) {
            give_up_on_weights(tensor, TQ_ERROR_MEMORY);
        }
        stock.view_src = nullptr;
        stock.view_offs = 0;
        writing ? ggml.backend_tensor_set(&stock, data, offset, size)
                : ggml.backend_tensor_get(&stock, data, offset, size);
        return;
    }
    uint8_t *stored = (uint8_t *)tensor->data + offset;
    memcpy(writing ? stored : data, writing ? data : stored, size);
    if (writing) {
        *(entry ? &entry->touched : &part->touched) = true;
    }
}

// The host addresses a packed tensor as if it were f16, and may split a row.
static void transfer(const host_tensor *tensor, uint8_t *data, size_t offset, size_t size, bool writing) {
    cache_tensor *entry = entry_for(tensor);
    if (!entry || !entry->layer) {
        transfer_plain(tensor, entry, data, offset, size, writing);
        return;
    }
    tq_cache *cache = entry->layer->cache;
    const size_t row = row_bytes(entry);
    tq_status status = TQ_OK;
    offset += (size_t)((const uint8_t *)tensor->data - (const uint8_t *)entry->tensor.data);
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
    // llama.cpp cannot be told, and would go on with a sequence or a saved state that is wrong.
    if (status != TQ_OK) {
        give_up_on_layer(entry, writing ? "restore" : "save", status);
    }
}

static void set_tensor(host_buffer *, host_tensor *tensor, const void *data, size_t offset, size_t size) {
    transfer(tensor, (uint8_t *)data, offset, size, true);
}

static void get_tensor(host_buffer *, const host_tensor *tensor, void *data, size_t offset, size_t size) {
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
static void transfer_share(host_tensor *, int index, int count, void *data) {
    const transfer_list *list = data;
    for (size_t i = 0; i < list->count; i++) {
        const cache_tensor *entry = entry_for(list->tensors[i]);
        if ((entry && entry->layer ? entry->layer->number : 0) % count == index) {
            transfer(list->tensors[i], list->data[i], list->offsets[i], list->sizes[i], list->writing);
        }
    }
}

static int threads_for(const host_buffer *buffer) {
    return ((const stretch *)fields_of(buffer)->context)->whole->owner->threads;
}

static void set_tensors(host_buffer *buffer, host_tensor *const *tensors, const void *const *data,
                        const size_t *offsets, const size_t *sizes, size_t count) {
    transfer_list list = {(const host_tensor *const *)tensors, (void *const *)data, offsets, sizes, count, true};
    run_on_threads(threads_for(buffer), transfer_share, &list);
}

static void get_tensors(host_buffer *buffer, const host_tensor *const *tensors, void *const *data,
                        const size_t *offsets, const size_t *sizes, size_t count) {
    transfer_list list = {tensors, data, offsets, sizes, count, false};
    run_on_threads(threads_for(buffer), transfer_share, &list);
}

// Whole rows, since a packed tensor takes a part of one as a new token.
static size_t piece_for(const cache_tensor *entry) {
    return entry ? (COPY_BYTES / row_bytes(entry) + 1) * row_bytes(entry) : COPY_BYTES;
}

// In pieces, since ggml's own fallback would hold the whole tensor as f16.
static bool copy_tensor(host_buffer *buffer, const host_tensor *from, host_tensor *to) {
    const size_t piece = piece_for(entry_for(to) ? entry_for(to) : entry_for(from));
    const size_t size = ggml.nbytes(from);
    void *data = malloc(piece);
    for (size_t offset = 0; data && offset < size; offset += piece) {
        const size_t bytes = size - offset < piece ? size - offset : piece;
        ggml.backend_tensor_get(from, data, offset, bytes);
        set_tensor(buffer, to, data, offset, bytes);
    }
    const bool copied = data != nullptr;
    free(data);
    return copied;
}

static void fill_tensor(host_buffer *buffer, host_tensor *tensor, uint8_t value, size_t offset, size_t size) {
    const size_t piece = TQ_MIN(piece_for(entry_for(tensor)), size);
    void *data = malloc(piece + 1);
    if (!data) {
        give_up("cannot clear %s: %s", tensor->name, tq_status_text(TQ_ERROR_MEMORY));
    }
    memset(data, value, piece);
    for (size_t done = 0; done < size; done += piece) {
        set_tensor(buffer, tensor, data, offset + done, TQ_MIN(size - done, piece));
    }
    free(data);
}

void add_transfers(host_buffer_table *table) {
    table->memset_tensor = fill_tensor;
    table->set_tensor = set_tensor;
    table->get_tensor = get_tensor;
    table->cpy_tensor = copy_tensor;
    table->set_tensor_n = set_tensors;
    table->get_tensor_n = get_tensors;
}
