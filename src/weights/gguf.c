#include "weights/gguf.h"

#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_ENTRY_BYTES = 13, LEAST_TENSOR_BYTES = 24, MOST_ITEMS = 1 << 20, VALUE_TYPES = 13, F32 = 6, F64 = 12 };

static const uint8_t value_sizes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
static const char CUT[] = "it is cut short, or a length in its header is wrong";

typedef struct {
    gguf_span rest;
    const char *error;
} reader;

static gguf_span take(reader *in, uint64_t size) {
    if (in->error || size > in->rest.size) {
        in->error = in->error ? in->error : CUT;
        return (gguf_span){in->rest.data, 0};
    }
    const gguf_span taken = {in->rest.data, size};
    in->rest = (gguf_span){in->rest.data + size, in->rest.size - size};
    return taken;
}

static uint64_t take_number(reader *in, size_t size) {
    const gguf_span bytes = take(in, size);
    uint64_t number = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        number |= (uint64_t)bytes.data[i] << 8 * i;
    }
    return number;
}

static gguf_span take_string(reader *in) {
    return take(in, take_number(in, 8));
}

static void require(reader *in, bool condition, const char *error) {
    in->error = in->error || condition ? in->error : error;
}

static void read_entry(reader *in, gguf_entry *entry) {
    entry->whole.data = in->rest.data;
    entry->key = take_string(in);
    entry->type = (uint32_t)take_number(in, 4);
    entry->value.data = in->rest.data;
    const uint64_t type = entry->type == GGUF_ARRAY ? take_number(in, 4) : entry->type;
    const uint64_t count = entry->type == GGUF_ARRAY ? take_number(in, 8) : 1;
    require(in, type < VALUE_TYPES && type != GGUF_ARRAY, "its header has a value of unknown type");
    require(in, count <= in->rest.size, CUT);
    for (uint64_t i = 0; type == GGUF_STRING && i < count && !in->error; i++) {
        take_string(in);
    }
    take(in, in->error ? 0 : count * value_sizes[type]);
    entry->value.size = (size_t)(in->rest.data - entry->value.data);
    entry->whole.size = (size_t)(in->rest.data - entry->whole.data);
}

static void read_tensor(reader *in, gguf_tensor *tensor) {
    const gguf_span name = take_string(in);
    require(in, name.size < GGUF_MAX_NAME, "a tensor's name is too long");
    memcpy(tensor->name, name.data, in->error ? 0 : name.size);
    tensor->dims = (uint32_t)take_number(in, 4);
    require(in, tensor->dims <= GGUF_MAX_DIMS, "a tensor has more than 4 dimensions");
    tensor->elements = 1;
    for (uint32_t i = 0; i < GGUF_MAX_DIMS; i++) {
        tensor->shape[i] = i < tensor->dims ? take_number(in, 8) : 1;
        const bool overflows = ckd_mul(&tensor->elements, tensor->elements, tensor->shape[i]);
        require(in, !overflows && tensor->elements >> 56 == 0 && tensor->shape[i] >> 56 == 0,
                "a tensor is impossibly large");
    }
    tensor->type = (uint32_t)take_number(in, 4);
    tensor->offset = take_number(in, 8);
}

// ggml stores tensors in the header's order, so each reaches to the next.
static void measure_spans(reader *in, gguf_header *header) {
    const uint64_t alignment = gguf_number(header, "general.alignment", GGUF_ALIGNMENT);
    require(in, alignment > 0 && alignment <= 1 << 20 && (alignment & (alignment - 1)) == 0,
            "its alignment is invalid");
    if (in->error) {
        return;
    }
    header->alignment = alignment;
    header->data_start = (header->file.size - in->rest.size + alignment - 1) / alignment * alignment;
    require(in, header->tensor_count == 0 || header->data_start <= header->file.size, CUT);
    uint64_t end = header->file.size - header->data_start;
    for (size_t i = header->tensor_count; i-- > 0 && !in->error;) {
        gguf_tensor *tensor = &header->tensors[i];
        require(in, tensor->offset <= end, i + 1 == header->tensor_count ? CUT : "its tensors are out of order");
        require(in, tensor->offset % alignment == 0, "a tensor is not aligned");
        tensor->span = end - tensor->offset;
        end = tensor->offset;
    }
}

const char *gguf_parse(gguf_span file, gguf_header *header) {
    *header = (gguf_header){.file = file};
    reader in = {.rest = file};
    if (!gguf_equals(take(&in, 4), "GGUF")) {
        return "it is not a GGUF file";
    }
    const uint64_t version = take_number(&in, 4);
    require(&in, version == 2 || version == 3, "its GGUF version or byte order is not supported");
    const uint64_t tensors = take_number(&in, 8);
    const uint64_t entries = take_number(&in, 8);
    require(&in, tensors <= in.rest.size / LEAST_TENSOR_BYTES && entries <= in.rest.size / LEAST_ENTRY_BYTES, CUT);
    require(&in, tensors <= MOST_ITEMS && entries <= MOST_ITEMS, "it has more than 1048576 tensors or keys");
    if (in.error) {
        return in.error;
    }
    header->entries = calloc(entries + 1, sizeof *header->entries);
    header->tensors = calloc(tensors + 1, sizeof *header->tensors);
    require(&in, header->entries && header->tensors, "there is no memory for its header");
    while (!in.error && header->entry_count < entries) {
        read_entry(&in, &header->entries[header->entry_count++]);
    }
    while (!in.error && header->tensor_count < tensors) {
        read_tensor(&in, &header->tensors[header->tensor_count++]);
    }
    measure_spans(&in, header);
    return in.error;
}

void gguf_free(gguf_header *header) {
    free(header->entries);
    free(header->tensors);
    *header = (gguf_header){};
}

bool gguf_equals(gguf_span span, const char *text) {
    return span.size == strlen(text) && (span.size == 0 || memcmp(span.data, text, span.size) == 0);
}

const gguf_entry *gguf_find(const gguf_header *header, const char *key) {
    for (size_t i = 0; i < header->entry_count; i++) {
        if (gguf_equals(header->entries[i].key, key)) {
            return &header->entries[i];
        }
    }
    return nullptr;
}

uint64_t gguf_number(const gguf_header *header, const char *key, uint64_t fallback) {
    const gguf_entry *entry = gguf_find(header, key);
    if (!entry || entry->type == GGUF_STRING || entry->type == F32 || entry->type == F64 ||
        entry->type >= VALUE_TYPES) {
        return fallback;
    }
    reader in = {.rest = entry->value};
    take(&in, entry->type == GGUF_ARRAY ? 4 : 0);
    return take_number(&in, entry->type == GGUF_ARRAY ? 8 : value_sizes[entry->type]);
}

gguf_span gguf_string(const gguf_header *header, const char *key) {
    const gguf_entry *entry = gguf_find(header, key);
    reader in = {.rest = entry && entry->type == GGUF_STRING ? entry->value : (gguf_span){(const uint8_t *)"", 0}};
    return take_string(&in);
}

uint64_t gguf_model_number(const gguf_header *header, const char *name, uint64_t fallback) {
    const gguf_span architecture = gguf_string(header, "general.architecture");
    char key[256];
    snprintf(key, sizeof key, "%.*s.%s", (int)(architecture.size < 128 ? architecture.size : 128),
             (const char *)architecture.data, name);
    return gguf_number(header, key, fallback);
}
