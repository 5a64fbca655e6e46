#include "cli/tensor_types.h"

#include "cli/processes.h"
#include "cpu/engines.h"
#include "settings/settings.h"

#include <stdlib.h>
#include <strings.h>

// The start of ggml_type_traits.
typedef struct {
    const char *name;
    int64_t block;
    int64_t interleave;
    size_t block_bytes;
    bool is_quantized;
    void (*to_float)(const void *bytes, float *values, int64_t count);
} ggml_traits;

static struct {
    const ggml_traits *(*traits)(int type);
    bool (*requires_imatrix)(int type);
    size_t (*quantize)(int type, const float *values, void *bytes, int64_t start, int64_t rows, int64_t columns,
                       const float *importance);
    const tq_engine *engine;
    tensor_type type_count;
} ggml;

// The types that can be written, with their values of general.file_type.
static const struct {
    const char *name;
    uint32_t file_type;
} writable[] = {
    {"tq3_1s", TQ_FILE_TYPE},
    {"tq4_1s", TQ_FILE_TYPE + 1},
    {"f32", 0},
    {"f16", 1},
    {"bf16", 32},
    {"q8_0", 7},
    {"q6_k", 18},
    {"q5_k", 16},
    {"q5_1", 9},
    {"q5_0", 8},
    {"q4_k", 14},
    {"q4_1", 3},
    {"q4_0", 2},
    {"iq4_nl", 25},
    {"iq4_xs", 30},
    {"q3_k", 11},
    {"iq3_s", 26},
    {"iq3_xxs", 23},
    {"q2_k", 10},
    {"iq2_s", 28},
    {"iq2_xs", 20},
    {"iq2_xxs", 19},
    {"mxfp4", 38},
};

enum { WRITABLE = sizeof writable / sizeof *writable, LAST_TYPE = TQ_WRITTEN_ID + TQ4_1S, TYPES_SINCE_B8738 = 42 };

void load_tensor_types(const char *program) {
    void *library = load_library_of(program, "ggml-base");
    *(void **)&ggml.traits = find_symbol(library, "ggml_get_type_traits");
    *(void **)&ggml.requires_imatrix = find_symbol(library, "ggml_quantize_requires_imatrix");
    *(void **)&ggml.quantize = find_symbol(library, "ggml_quantize_chunk");
    // Asking for a type that an older ggml lacks would abort.
    const char *version = ((const char *(*)(void))find_symbol(library, "ggml_version"))();
    ggml.type_count = version[0] == '0' ? TYPES_SINCE_B8738 : TQ_FIRST_PRIVATE_ID;
    const tq_engine *forced = tq_level_find(getenv(ENGINE_VARIABLE));
    ggml.engine = forced ? forced : tq_level_find("cpu");
}

static ggml_traits traits_of(tensor_type type) {
    if (is_tq_type(type)) {
        const tq_weight_type ours = weight_type_of(type);
        return (ggml_traits){tq_weight_formats[ours].name, TQ_BLOCK, 0, tq_block_bytes(ours), true, nullptr};
    }
    return type < ggml.type_count ? *ggml.traits((int)type) : (ggml_traits){};
}

const char *tensor_type_name(tensor_type type) {
    return traits_of(type).name ? traits_of(type).name : "unknown";
}

bool is_quantized(tensor_type type) {
    return traits_of(type).is_quantized;
}

bool needs_importance(tensor_type type) {
    return !is_tq_type(type) && ggml.requires_imatrix((int)type);
}

bool can_decode(tensor_type type) {
    return type == TYPE_F32 || is_tq_type(type) || traits_of(type).to_float;
}

size_t row_bytes_of(tensor_type type, uint64_t columns) {
    const ggml_traits traits = traits_of(type);
    return traits.block > 0 && columns % (uint64_t)traits.block == 0
               ? columns / (uint64_t)traits.block * traits.block_bytes
               : 0;
}

tensor_type parse_tensor_type(const char *what, const char *name) {
    list names = {};
    for (int i = 0; i < WRITABLE; i++) {
        push(&names, writable[i].name);
    }
    for (tensor_type type = 0; index_of(names, lower_case(name)) >= 0 && type <= LAST_TYPE; type++) {
        if (strcasecmp(name, tensor_type_name(type)) == 0) {
            return type;
        }
    }
    refuse("%s cannot be %s; use one of %s", what, quoted(name), join(names, ", "));
}

uint32_t file_type_of(tensor_type type) {
    int i = 0;
    while (i + 1 < WRITABLE && strcasecmp(writable[i].name, tensor_type_name(type)) != 0) {
        i++;
    }
    return writable[i].file_type;
}

tensor_type type_for_rows(tensor_type type, const gguf_tensor *tensor) {
    const tensor_type fallback = type == TYPE_Q6_K   ? TYPE_Q8_0
                                 : type == TYPE_Q5_K ? TYPE_Q5_1
                                 : type == TYPE_Q4_K ? TYPE_Q5_0
                                                     : type;
    const tensor_type chosen = row_bytes_of(type, tensor->shape[0]) ? type : fallback;
    if (!row_bytes_of(chosen, tensor->shape[0])) {
        fail("%s has rows of %llu, and %s needs a multiple of %d; give it another type, such as f16",
             quoted(tensor->name), (unsigned long long)tensor->shape[0], tensor_type_name(chosen),
             (int)traits_of(chosen).block);
    }
    return chosen;
}

void decode_rows(tensor_type type, const uint8_t *bytes, size_t rows, size_t columns, float *values) {
    if (is_tq_type(type)) {
        tq_blocks_decode(weight_type_of(type), bytes, rows * columns / TQ_BLOCK, values);
    } else if (type == TYPE_F32) {
        memcpy(values, bytes, rows * columns * sizeof *values);
    } else if (type == TYPE_F16 && columns % TQ_BAND == 0) {
        ggml.engine->widen((const tq_half *)bytes, values, (int)(rows * columns)); // ggml's base library has no F16C
    } else {
        ggml.traits((int)type)->to_float(bytes, values, (int64_t)(rows * columns));
    }
}

void encode_rows(tensor_type type, const float *values, size_t rows, size_t columns, const float *importance,
                 uint8_t *bytes) {
    if (is_tq_type(type)) {
        ggml.engine->encode_weights(weight_type_of(type), values, rows, columns, importance, bytes);
    } else {
        ggml.quantize((int)type, values, bytes, 0, (int64_t)rows, (int64_t)columns, importance);
    }
}
