// A libFuzzer target for the GGUF reader: whatever it accepts must lie inside the file.
#include "weights/type_ids.h"

#include <stdlib.h>

static void require(bool condition) {
    if (!condition) {
        abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    gguf_header header;
    const char *error = gguf_parse((gguf_span){data, size}, &header);
    // The launcher also reads headers that were refused part of the way through.
    tq_has_private_types(&header);
    gguf_model_number(&header, "block_count", 0);
    const gguf_span name = gguf_string(&header, "general.name");
    require(name.size == 0 || (name.data >= data && name.data + name.size <= data + size));
    const unsigned schemes = error ? 0 : tq_schemes_that_fit(&header, TQ_ALL_SCHEMES);
    for (size_t i = 0; !error && i < header.tensor_count; i++) {
        const gguf_tensor *tensor = &header.tensors[i];
        require(tensor->offset <= size && tensor->span <= size &&
                header.data_start + tensor->offset + tensor->span <= size);
        require(!schemes || tq_written_id(tensor, schemes) <= TQ_WRITTEN_ID + TQ4_1S);
    }
    gguf_free(&header);
    return 0;
}
