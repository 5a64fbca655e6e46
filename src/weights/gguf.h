// Reads the header of a GGUF file, whatever tensor types it holds. ggml's own reader rejects the TQ types.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    GGUF_U16 = 2,
    GGUF_U32 = 4,
    GGUF_I32 = 5,
    GGUF_STRING = 8,
    GGUF_ARRAY = 9,
    GGUF_ALIGNMENT = 32,
    GGUF_MAX_DIMS = 4,
    GGUF_MAX_NAME = 64
};

// Bytes of the file; not terminated.
typedef struct {
    const uint8_t *data;
    size_t size;
} gguf_span;

typedef struct {
    gguf_span key;
    uint32_t type;
    gguf_span value; // as stored
    gguf_span whole; // key, type and value
} gguf_entry;

typedef struct {
    char name[GGUF_MAX_NAME];
    uint32_t dims;
    uint64_t shape[GGUF_MAX_DIMS];
    uint64_t elements;
    uint32_t type;
    uint64_t offset; // from the start of the data
    uint64_t span;   // up to the next tensor, or to the end of the file
} gguf_tensor;

typedef struct {
    gguf_span file;
    size_t entry_count;
    gguf_entry *entries;
    size_t tensor_count;
    gguf_tensor *tensors;
    size_t alignment;
    size_t data_start;
} gguf_header;

// Returns nullptr, or what is wrong with the file. The header points into `file`. Call gguf_free either way.
const char *gguf_parse(gguf_span file, gguf_header *header);
void gguf_free(gguf_header *header);

const gguf_entry *gguf_find(const gguf_header *header, const char *key);

// An integer of any width, or an array's length; `fallback` if the key is missing or of another type.
uint64_t gguf_number(const gguf_header *header, const char *key, uint64_t fallback);

// The same for a key under the model's architecture, such as "block_count".
uint64_t gguf_model_number(const gguf_header *header, const char *name, uint64_t fallback);

// Empty if the key is missing or no string.
gguf_span gguf_string(const gguf_header *header, const char *key);

bool gguf_equals(gguf_span span, const char *text);
