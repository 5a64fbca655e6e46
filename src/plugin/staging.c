#include "plugin/staging.h"

#include "codec/numbers.h"

// Tensors this close are read together, since a transfer costs more than the bytes between them.
enum { FREE_GAP_BYTES = 64 << 10, ALIGNMENT = 256 };

typedef struct {
    host_tensor span; // the first tensor, or bytes that cover several
    staging_area *area;
    size_t offset;
} transfer;

void staging_area_free(staging_area *area) {
    ggml.backend_buffer_free(area->buffer);
    *area = (staging_area){};
}

bool staging_area_fit(const staging *self, staging_area *area, size_t bytes) {
    if (bytes > area->bytes) {
        host_buffer_type *pinned = ggml.backend_dev_host_buffer_type(ggml.backend_get_device(self->backend));
        staging_area_free(area);
        area->buffer =
            ggml.backend_buft_alloc_buffer(pinned ? pinned : ggml.backend_cpu_buffer_type(), bytes + bytes / 4);
        area->data = area->buffer ? ggml.backend_buffer_get_base(area->buffer) : nullptr;
        area->bytes = area->buffer ? bytes + bytes / 4 : 0;
    }
    return bytes <= area->bytes;
}

static bool is_readable(const host_tensor *tensor) {
    return ggml.backend_buft_is_host(type_of(tensor));
}

void read_later(staging *self, const host_tensor *tensor, staging_area *area, void **data) {
    *data = tensor->data;
    if (!is_readable(tensor)) {
        self->reads[self->count].tensor = tensor;
        self->reads[self->count].area = area ? area : &self->passing;
        self->reads[self->count++].data = data;
    }
}

// A backend that keeps more with a tensor than its address can copy only tensors that it knows.
static bool join(transfer *to, const host_tensor *tensor, const staging_area *area) {
    const uintptr_t start = TQ_MIN((uintptr_t)to->span.data, (uintptr_t)tensor->data);
    const size_t bytes[2] = {ggml.nbytes(&to->span), ggml.nbytes(tensor)};
    const size_t joined = TQ_MAX((uintptr_t)to->span.data + bytes[0], (uintptr_t)tensor->data + bytes[1]) - start;
    host_buffer *buffer = root_of(tensor)->buffer;
    if (to->area != area || root_of(&to->span)->buffer != buffer || root_of(&to->span)->extra ||
        root_of(tensor)->extra || joined > (bytes[0] + bytes[1]) * 3 / 2 + FREE_GAP_BYTES) {
        return false;
    }
    void *first = (uintptr_t)to->span.data == start ? to->span.data : tensor->data;
    to->span = (host_tensor){.type = HOST_I8,
                             .buffer = buffer,
                             .ne = {(int64_t)joined, 1, 1, 1},
                             .nb = {1, joined, joined, joined},
                             .data = first};
    return true;
}

bool finish_reads(staging *self) {
    transfer transfers[MOST_READS];
    int carrier[MOST_READS];
    int count = 0;
    const int reads = self->count;
    self->count = 0;
    for (int i = 0; i < reads; i++) {
        for (carrier[i] = 0;
             carrier[i] < count && !join(&transfers[carrier[i]], self->reads[i].tensor, self->reads[i].area);) {
            carrier[i]++;
        }
        if (carrier[i] == count) {
            transfers[count++] = (transfer){*self->reads[i].tensor, self->reads[i].area, 0};
        }
    }
    size_t passing_bytes = 0;
    for (transfer *next = transfers; next < transfers + count; next++) {
        const size_t bytes = TQ_CEIL_DIV(ggml.nbytes(&next->span), ALIGNMENT) * ALIGNMENT;
        next->offset = next->area == &self->passing ? passing_bytes : 0;
        passing_bytes += next->area == &self->passing ? bytes : 0;
        if (!staging_area_fit(self, next->area, next->offset + bytes)) {
            return false;
        }
    }
    for (const transfer *next = transfers; next < transfers + count; next++) {
        ggml.backend_tensor_get_async(self->backend, &next->span, next->area->data + next->offset, 0,
                                      ggml.nbytes(&next->span));
        self->moved.reads++;
        self->moved.bytes += ggml.nbytes(&next->span);
    }
    for (int i = 0; i < reads; i++) {
        const transfer *from = &transfers[carrier[i]];
        *self->reads[i].data =
            from->area->data + from->offset + ((uintptr_t)self->reads[i].tensor->data - (uintptr_t)from->span.data);
    }
    ggml.backend_synchronize(self->backend);
    self->moved.waits++;
    return true;
}

void *result_place(staging *self, const host_tensor *node) {
    if (is_readable(node)) {
        return node->data;
    }
    return staging_area_fit(self, &self->result, ggml.nbytes(node)) ? self->result.data : nullptr;
}

void send_result(staging *self, host_tensor *node) {
    if (!is_readable(node)) {
        ggml.backend_tensor_set_async(self->backend, node, self->result.data, 0, ggml.nbytes(node));
        self->moved.writes++;
        self->moved.bytes += ggml.nbytes(node);
    }
}
