// Which type each tensor gets from `turboquant quantize`: llama-quantize's rules, and the published mixtures.
#pragma once

#include "cli/model.h"

#define NO_TYPE UINT32_MAX

typedef struct {
    const void *pattern;
    tensor_type type;
} type_override;

typedef struct {
    tensor_type base;
    const struct mixture *mixture; // or nullptr
    bool pure;
    bool leave_output;
    tensor_type output_type; // or NO_TYPE
    tensor_type embedding_type;
    type_override *overrides;
    size_t override_count;
} recipe;

// Sets the base type and the mixture from a name such as TQ4_1S, Q8_0 or "Config I".
void choose_recipe(recipe *to, const char *name);

// Takes PATTERN=TYPE.
void add_override(recipe *to, const char *text);

// Fills in one type for each tensor.
void apply_recipe(const recipe *rules, const model *source, tensor_type *types);
