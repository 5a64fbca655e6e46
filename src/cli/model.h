// A model file, or all the shards of a split one, with its tensors checked against the files' sizes.
#pragma once

#include "cli/tensor_types.h"
#include "cli/text.h"

typedef struct {
    const gguf_tensor *header;
    tensor_type type;
    const uint8_t *data;
} model_tensor;

typedef struct {
    list paths;
    gguf_header header; // of the first shard
    model_tensor *tensors;
    size_t tensor_count;
} model;

// The header of one file; stops if it is unreadable or damaged.
gguf_header read_header(const char *path);

// A model's layers, or 0 if that cannot be told.
int count_layers(const char *path);

// Whether any shard has types that stock llama.cpp lacks. False for nullptr, and for what is no model.
bool has_tq_weights(const char *path);

// Stops if anything is wrong. Needs load_tensor_types.
model open_model(const char *path);

static inline uint64_t rows_of(const gguf_tensor *tensor) {
    return tensor->shape[1] * tensor->shape[2] * tensor->shape[3];
}
