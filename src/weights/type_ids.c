#include "weights/type_ids.h"

// One numbering beside the usual TQ ids moved stock's Q2_0, which has 18 bytes for 64 values.
enum { Q2_0 = 42, MOVED_Q2_0 = 47, USUAL_SCHEME = 1 << (TQ_WRITTEN_ID - TQ_FIRST_PRIVATE_ID) };

static bool takes(const gguf_header *header, const gguf_tensor *tensor, uint64_t block, uint64_t block_bytes) {
    const uint64_t bytes = tensor->elements / block * block_bytes;
    const uint64_t padded = (bytes + header->alignment - 1) / header->alignment * header->alignment;
    const bool is_last = tensor == &header->tensors[header->tensor_count - 1];
    return tensor->shape[0] % block == 0 &&
           (tensor->span == padded || (is_last && tensor->span >= bytes && tensor->span < padded));
}

unsigned tq_schemes_that_fit(const gguf_header *header, unsigned schemes) {
    for (size_t i = 0; i < header->tensor_count; i++) {
        const gguf_tensor *tensor = &header->tensors[i];
        unsigned fitting = tensor->type == MOVED_Q2_0 && takes(header, tensor, 64, 18) ? USUAL_SCHEME : 0;
        for (tq_weight_type type = 0; type < TQ_WEIGHT_TYPES; type++) {
            const uint32_t scheme = tensor->type - type - TQ_FIRST_PRIVATE_ID;
            fitting |= scheme < 3 && takes(header, tensor, TQ_BLOCK, tq_block_bytes(type)) ? 1U << scheme : 0;
        }
        schemes &= tensor->type < TQ_FIRST_PRIVATE_ID ? schemes : fitting;
    }
    return schemes;
}

uint32_t tq_written_id(const gguf_tensor *tensor, unsigned schemes) {
    if (tensor->type < TQ_FIRST_PRIVATE_ID) {
        return tensor->type;
    }
    if (schemes & USUAL_SCHEME) {
        return tensor->type == MOVED_Q2_0 ? Q2_0 : tensor->type;
    }
    return tensor->type + TQ_WRITTEN_ID - TQ_FIRST_PRIVATE_ID - (uint32_t)__builtin_ctz(schemes);
}

bool tq_has_private_types(const gguf_header *header) {
    bool found = false;
    for (size_t i = 0; i < header->tensor_count; i++) {
        found |= header->tensors[i].type >= TQ_FIRST_PRIVATE_ID;
    }
    return found;
}
