// The types of a model's tensors: ggml's own, which the host's library describes and converts, and the two TQ types.
#pragma once

#include "weights/type_ids.h"

typedef uint32_t tensor_type; // a GGUF id, with TQ types as we write them

enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14
};

// Loads the ggml of a llama.cpp program. Call it before the rest.
void load_tensor_types(const char *program);

static inline bool is_tq_type(tensor_type type) {
    return type >= TQ_WRITTEN_ID;
}

static inline tq_weight_type weight_type_of(tensor_type type) {
    return (tq_weight_type)(type - TQ_WRITTEN_ID);
}

const char *tensor_type_name(tensor_type type);
bool is_quantized(tensor_type type);
bool needs_importance(tensor_type type);
bool can_decode(tensor_type type);

// 0 if the row is no whole number of blocks.
size_t row_bytes_of(tensor_type type, uint64_t columns);

// In any letter case. Refuses a type that cannot be written; `what` names the argument.
tensor_type parse_tensor_type(const char *what, const char *name);

// For general.file_type.
uint32_t file_type_of(tensor_type type);

// `type`, or the stock type with shorter blocks that llama-quantize falls back to. Stops if the rows suit neither.
tensor_type type_for_rows(tensor_type type, const gguf_tensor *tensor);

void decode_rows(tensor_type type, const uint8_t *bytes, size_t rows, size_t columns, float *values);
void encode_rows(tensor_type type, const float *values, size_t rows, size_t columns, const float *importance,
                 uint8_t *bytes);
