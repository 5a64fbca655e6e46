#include "cli/options.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    const char *flags;
    const char *variable;
} table[OPTION_COUNT] = {
    [OPTION_KEYS] = {"-ctk --cache-type-k", "LLAMA_ARG_CACHE_TYPE_K"},
    [OPTION_VALUES] = {"-ctv --cache-type-v", "LLAMA_ARG_CACHE_TYPE_V"},
    [OPTION_DRAFT_KEYS] = {"-ctkd --cache-type-k-draft --spec-draft-type-k", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K"},
    [OPTION_DRAFT_VALUES] = {"-ctvd --cache-type-v-draft --spec-draft-type-v", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V"},
    [OPTION_DEVICE] = {"--device -dev", "LLAMA_ARG_DEVICE"},
    [OPTION_DRAFT_DEVICE] = {"-devd --device-draft --spec-draft-device", nullptr},
    [OPTION_LAYERS] = {"-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS"},
    [OPTION_DRAFT_LAYERS] = {"-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
                             "LLAMA_ARG_N_GPU_LAYERS_DRAFT"},
    [OPTION_FLASH] = {"-fa --flash-attn", "LLAMA_ARG_FLASH_ATTN"},
    [OPTION_FIT] = {"--fit -fit", "LLAMA_ARG_FIT"},
    [OPTION_PRESETS] = {"--models-preset", "LLAMA_ARG_MODELS_PRESET"},
    [OPTION_OFFLOAD] = {"-nkvo --no-kv-offload -kvo --kv-offload", "LLAMA_ARG_KV_OFFLOAD"},
    [OPTION_SPLIT_MODE] = {"-sm --split-mode", "LLAMA_ARG_SPLIT_MODE"},
    [OPTION_TENSOR_SPLIT] = {"-ts --tensor-split", "LLAMA_ARG_TENSOR_SPLIT"},
    [OPTION_MAIN_GPU] = {"-mg --main-gpu", "LLAMA_ARG_MAIN_GPU"},
    [OPTION_RPC] = {"--rpc -rpc", "LLAMA_ARG_RPC"},
    [OPTION_MOE_CACHE] = {"--moe-cache-mib", "LLAMA_ARG_MOE_CACHE_MIB"},
    [OPTION_CONTEXT] = {"-c --ctx-size", "LLAMA_ARG_CTX_SIZE"},
    [OPTION_CACHE_RAM] = {"--cache-ram -cram", "LLAMA_ARG_CACHE_RAM"},
    [OPTION_SLOTS] = {"-np --parallel", "LLAMA_ARG_N_PARALLEL"},
    [OPTION_MODEL] = {"-m --model", "LLAMA_ARG_MODEL"},
    [OPTION_DRAFT_MODEL] = {"-md --model-draft --spec-draft-model", "LLAMA_ARG_SPEC_DRAFT_MODEL"},
    [OPTION_DRAFT_REPOSITORY] = {"-hfd -hfrd --hf-repo-draft --spec-draft-hf", "LLAMA_ARG_SPEC_DRAFT_HF_REPO"},
};

// What follows these is the user's text, even if it looks like a flag.
static const char TEXT_FLAGS[] =
    "-p --prompt -sys --system-prompt -r --reverse-prompt --in-prefix --in-suffix -a --alias "
    "--api-key -f --file --grammar --chat-template --dry-sequence-breaker";

// llama.cpp's way to turn offloading off by variable, whatever its value.
static const char NO_OFFLOAD_VARIABLE[] = "LLAMA_ARG_NO_KV_OFFLOAD";

const char *option_flag(option which) {
    return split(table[which].flags, ' ').items[0];
}

const char *option_variable(option which) {
    return table[which].variable;
}

// llama.cpp takes underscores for dashes in long flags.
static const char *with_dashes(const char *flag) {
    return strncmp(flag, "--", 2) == 0 ? join(split(flag, '_'), "-") : flag;
}

option option_for_flag(const char *flag) {
    option which = 0;
    flag = with_dashes(flag);
    while (which < OPTION_COUNT && !is_one_of(flag, table[which].flags)) {
        which++;
    }
    return which;
}

bool is_off(const char *value) {
    return value && is_one_of(lower_case(value), "off disabled false 0");
}

static bool is_negative_flag(const char *flag) {
    return is_one_of(with_dashes(flag), "-nkvo --no-kv-offload");
}

option set_from_preset(options *to, const char *key, const char *value) {
    const char *flag = option_for_flag(format("-%s", key)) != NO_OPTION ? format("-%s", key) : format("--%s", key);
    option which = option_for_flag(flag);
    for (option other = 0; other < OPTION_COUNT; other++) {
        which = table[other].variable && strcmp(key, table[other].variable) == 0 ? other : which;
    }
    if (which != NO_OPTION) {
        to->values[which] = !is_negative_flag(flag) ? value : is_off(value) ? "on" : "off";
    }
    return which;
}

options options_from_environment(void) {
    options found = {};
    for (option which = 0; which < OPTION_COUNT; which++) {
        const char *value = table[which].variable ? getenv(table[which].variable) : nullptr;
        found.values[which] = value && *value ? format("%s", value) : nullptr;
    }
    found.values[OPTION_OFFLOAD] = getenv(NO_OFFLOAD_VARIABLE) ? "off" : found.values[OPTION_OFFLOAD];
    return found;
}

options options_from_arguments(list arguments, list *rest) {
    options found = {};
    for (int i = 0; i < arguments.count; i++) {
        const int first = i;
        const char *flag = arguments.items[i];
        const option which = option_for_flag(flag);
        if (which == OPTION_OFFLOAD) {
            found.values[which] = is_negative_flag(flag) ? "off" : "on";
        } else if (which != NO_OPTION) {
            found.values[which] = flag_value(arguments, &i);
        } else if (is_one_of(with_dashes(flag), TEXT_FLAGS) && i + 1 < arguments.count) {
            i++;
        }
        for (int kept = first; which >= MANAGED_OPTIONS && kept <= i; kept++) {
            push(rest, arguments.items[kept]);
        }
    }
    return found;
}

options overlay(options base, options over) {
    for (option which = 0; which < OPTION_COUNT; which++) {
        base.values[which] = over.values[which] ? over.values[which] : base.values[which];
    }
    return base;
}
