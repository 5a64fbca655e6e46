// The numbers that GGUF files give the TQ types. They have moved twice, and no file says which it uses.
#pragma once

#include "weights/blocks.h"
#include "weights/gguf.h"

enum {
    TQ_FIRST_PRIVATE_ID = 44, // ggml's own types lie below it
    TQ_WRITTEN_ID = 45,       // of TQ3_1S; that of TQ4_1S is always one more
    TQ_FILE_TYPE = 43,        // likewise, in general.file_type
    TQ_ALL_SCHEMES = 7,
};

// A scheme is the id of TQ3_1S, and a set of them has a bit for each from TQ_FIRST_PRIVATE_ID on. Returns those of
// `schemes` under which each private tensor has the size that the file gives it.
unsigned tq_schemes_that_fit(const gguf_header *header, unsigned schemes);

// A tensor's type as we write it. `schemes` is not empty.
uint32_t tq_written_id(const gguf_tensor *tensor, unsigned schemes);

bool tq_has_private_types(const gguf_header *header);
