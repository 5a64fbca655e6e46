// The options of llama.cpp that bear on the cache, however they are given: by variable, by flag or in a preset.
#pragma once

#include "cli/text.h"

typedef enum {
    // We set these, so they are taken off the command line and passed by variable.
    OPTION_KEYS,
    OPTION_VALUES,
    OPTION_DRAFT_KEYS,
    OPTION_DRAFT_VALUES,
    OPTION_DEVICE,
    OPTION_DRAFT_DEVICE, // which has no variable
    OPTION_LAYERS,
    OPTION_DRAFT_LAYERS,
    OPTION_FLASH,
    OPTION_FIT,
    OPTION_SPLIT_MODE,
    OPTION_TENSOR_SPLIT,
    OPTION_RPC, // llama.cpp must know its devices before it reads ours
    OPTION_PRESETS,
    MANAGED_OPTIONS,
    // We only read these.
    OPTION_OFFLOAD = MANAGED_OPTIONS,
    OPTION_MAIN_GPU,
    OPTION_MOE_CACHE,
    OPTION_CONTEXT,
    OPTION_CACHE_RAM,
    OPTION_SLOTS,
    OPTION_MODEL,
    OPTION_DRAFT_MODEL,
    OPTION_DRAFT_REPOSITORY,
    OPTION_COUNT,
    NO_OPTION = OPTION_COUNT,
} option;

// nullptr where an option is not given.
typedef struct {
    const char *values[OPTION_COUNT];
} options;

const char *option_flag(option which);
const char *option_variable(option which); // may be nullptr

option option_for_flag(const char *flag);

// Sets the option that a preset's key names, if any, and returns it.
option set_from_preset(options *to, const char *key, const char *value);

options options_from_environment(void);

// Reads the arguments' options, and appends to `rest` all arguments but those of managed options.
options options_from_arguments(list arguments, list *rest);

options overlay(options base, options over);

// As llama.cpp reads switches.
bool is_off(const char *value);
