#include "cli/plan.h"

#include "cli/host.h"

#include <stdlib.h>
#include <string.h>

// With no model file to look at, this many layers are taken to mean all of them.
enum { CUSTOMARY_ALL_LAYERS = 99 };

static const char STOCK_TYPES[] = "f32 f16 bf16 f8_e4m3 q8_0 q4_0 q4_1 iq4_nl q5_0 q5_1";

// Beside a turbo type, each stock type becomes one of ours that is at least as accurate.
static const struct {
    const char *stock;
    tq_type ours[2]; // by side
} substitutes[] = {
    {"q4_0 q4_1 iq4_nl", {TQ_TURBO3, TQ_TURBO4}},
    {"q5_0 q5_1", {TQ_TURBO4, TQ_Q8_0}},
    {"f8_e4m3", {TQ_Q8_0, TQ_Q8_0}},
    {"bf16", {TQ_F16, TQ_F16}},
};

static bool names_turbo(const char *name) {
    tq_type type;
    return tq_type_parse(name, &type) == TQ_OK && tq_type_is_turbo(type);
}

static const char *checked_name(const char *given) {
    const char *name = lower_case(trimmed(given, strlen(given)));
    if (!names_turbo(name) && !is_one_of(name, STOCK_TYPES)) {
        refuse("unknown cache type %s; use turbo2, turbo2.5, turbo3, turbo3.5, turbo4, or one of stock's: %s",
               quoted(given), STOCK_TYPES);
    }
    return name;
}

static tq_type type_beside_turbo(const char *name, tq_side side) {
    tq_type type;
    if (tq_type_parse(name, &type) == TQ_OK) {
        return type;
    }
    for (size_t i = 0; i < sizeof substitutes / sizeof *substitutes; i++) {
        if (is_one_of(name, substitutes[i].stock)) {
            note("%s %s cannot stand beside a turbo type; using %s, which is at least as accurate",
                 side == TQ_KEYS ? "K" : "V", name, tq_type_name(substitutes[i].ours[side]));
            return substitutes[i].ours[side];
        }
    }
    refuse("%s cannot stand beside a turbo type; use f16", name);
}

cache_choice choose_cache(const char *keys, const char *values) {
    const char *unnamed = keys || values ? "f16" : "turbo4";
    cache_choice choice = {.stock = {checked_name(keys ? keys : unnamed), checked_name(values ? values : unnamed)}};
    choice.packed = names_turbo(choice.stock[TQ_KEYS]) || names_turbo(choice.stock[TQ_VALUES]);
    if (choice.packed) {
        char name[32];
        choice.pair.keys = type_beside_turbo(choice.stock[TQ_KEYS], TQ_KEYS);
        choice.pair.values = type_beside_turbo(choice.stock[TQ_VALUES], TQ_VALUES);
        pair_name(choice.pair, name, sizeof name);
        choice.device = format("%s", name);
        choice.stock[TQ_KEYS] = choice.stock[TQ_VALUES] = "f16";
    }
    return choice;
}

static void check_layers(const options *asked, option layers, option model) {
    const char *given = asked->values[layers];
    if (!given || is_one_of(lower_case(given), "auto all")) {
        return;
    }
    const int count = parse_number(option_flag(layers), given, INT32_MIN, INT32_MAX);
    const int in_model = count_layers(asked->values[model]);
    // The output counts as a layer, and goes first.
    if (count >= 0 && count < (in_model ? in_model + 1 : CUSTOMARY_ALL_LAYERS)) {
        refuse("%s %d would leave the cache of some layers uncompressed; drop it or use %s 999 (no GPU is needed)",
               option_flag(layers), count, option_flag(layers));
    }
}

static void check_device(const options *asked, option device) {
    const char *given = asked->values[device];
    if (given && strcmp(lower_case(given), "none") == 0) {
        refuse("%s none would leave the cache uncompressed; drop it, and the model still runs on the CPU",
               option_flag(device));
    }
    if (given) {
        refuse("%s %s: a packed cache runs on the CPU only; drop the flag, or use -ctk q8_0 -ctv q8_0",
               option_flag(device), quoted(given));
    }
}

void check_packable(const options *asked) {
    const char *const *values = asked->values;
    if (is_off(values[OPTION_OFFLOAD])) {
        refuse("-nkvo (--no-kv-offload) would leave the cache uncompressed; drop it, and the cache still stays in RAM");
    }
    if (is_off(values[OPTION_FLASH])) {
        refuse("-fa off would leave the cache uncompressed; use -fa on");
    }
    if (values[OPTION_FLASH] && !is_one_of(lower_case(values[OPTION_FLASH]), "on enabled true 1 auto -1")) {
        refuse("-fa takes on, off or auto, not %s; use -fa on", quoted(values[OPTION_FLASH]));
    }
    if (values[OPTION_SPLIT_MODE] && is_one_of(lower_case(values[OPTION_SPLIT_MODE]), "row tensor")) {
        refuse("-sm %s cannot split a packed cache; use -sm layer", lower_case(values[OPTION_SPLIT_MODE]));
    }
    if (values[OPTION_RPC] || (values[OPTION_TENSOR_SPLIT] && strpbrk(values[OPTION_TENSOR_SPLIT], ",/"))) {
        refuse("a packed cache runs on this machine's CPU only; drop %s, or use -ctk q8_0 -ctv q8_0",
               values[OPTION_RPC] ? "--rpc" : "-ts");
    }
    if (values[OPTION_MOE_CACHE] && !is_off(values[OPTION_MOE_CACHE])) {
        refuse("--moe-cache-mib needs the experts on another device than the cache; use --moe-cache-mib 0");
    }
}

bool any_packs(list devices) {
    return devices.count > 1 || strcmp(devices.items[0], WEIGHTS_DEVICE) != 0;
}

list engine_names(void) {
    list engines = {0};
    while (tq_engine_name(engines.count)) {
        push(&engines, tq_engine_name(engines.count));
    }
    return engines;
}

void check_environment(void) {
    const char *engine = getenv(ENGINE_VARIABLE);
    if (!tq_engine_resolve(engine)) {
        refuse(ENGINE_VARIABLE "=%s cannot run here; use cpu, %s", quoted(engine), join(engine_names(), ", "));
    }
    if (layer_policy() < 0) {
        refuse(LAYER_POLICY_VARIABLE " takes the number of a mode: 0, 1, 2, 5, 6 or 7");
    }
    const list needless = split("TURBO_AUTO_ASYMMETRIC TURBO_INNERQ TURBO_INNERQ_STRENGTH", ' ');
    for (int i = 0; i < needless.count; i++) {
        if (getenv(needless.items[i])) {
            note("%s is not needed and has no effect: keys are always scaled channel by channel", needless.items[i]);
        }
    }
}

void check_stock_devices(list devices) {
    const char *engine = getenv(ENGINE_VARIABLE);
    if (devices.count > 0 && !(engine && *engine)) {
        refuse(
            "this llama.cpp would use %s, but a packed cache and TQ weights run on the CPU only. Set " ENGINE_VARIABLE
            "=cpu to run the whole model on the CPU, or use -ctk q8_0 -ctv q8_0, after `turboquant convert` for TQ "
            "weights",
            join(devices, ", "));
    }
}

static void place(options *plan, cache_choice choice, option keys, option device, option layers, list *devices) {
    plan->values[keys] = choice.stock[TQ_KEYS];
    plan->values[keys + 1] = choice.stock[TQ_VALUES];
    plan->values[OPTION_FLASH] = choice.packed ? "on" : plan->values[OPTION_FLASH];
    if (choice.device) {
        plan->values[device] = choice.device;
        plan->values[layers] = "999";
        plan->values[OPTION_FIT] = "off";
        if (index_of(*devices, choice.device) < 0) {
            push(devices, choice.device);
        }
    }
}

// TQ weights need one of our devices, whatever the cache.
static cache_choice with_weights(cache_choice choice, const options *asked, option model, option device) {
    if (choice.packed || !has_tq_weights(asked->values[model])) {
        return choice;
    }
    if (asked->values[OPTION_RPC] ||
        (asked->values[device] && strcmp(lower_case(asked->values[device]), "none") != 0)) {
        refuse("TQ weights run on this machine's CPU only; drop --rpc and %s, or make a stock file with `turboquant "
               "convert`",
               option_flag(device));
    }
    if (asked->values[OPTION_MOE_CACHE] && !is_off(asked->values[OPTION_MOE_CACHE])) {
        refuse("--moe-cache-mib cannot hold TQ weights; use --moe-cache-mib 0");
    }
    choice.device = WEIGHTS_DEVICE;
    return choice;
}

options plan_options(const options *asked, list *devices) {
    const char *const *values = asked->values;
    const bool has_draft_model = values[OPTION_DRAFT_MODEL] || values[OPTION_DRAFT_REPOSITORY];
    const bool draft_named = values[OPTION_DRAFT_KEYS] || values[OPTION_DRAFT_VALUES];
    const cache_choice cache = choose_cache(values[OPTION_KEYS], values[OPTION_VALUES]);
    const cache_choice draft_cache =
        draft_named ? choose_cache(values[OPTION_DRAFT_KEYS], values[OPTION_DRAFT_VALUES]) : cache;
    const cache_choice target = with_weights(cache, asked, OPTION_MODEL, OPTION_DEVICE);
    const cache_choice draft = with_weights(draft_cache, asked, OPTION_DRAFT_MODEL, OPTION_DRAFT_DEVICE);
    options plan = *asked;
    if (target.packed || draft.packed) {
        check_packable(asked);
    }
    if (target.packed) {
        check_layers(asked, OPTION_LAYERS, OPTION_MODEL);
        check_device(asked, OPTION_DEVICE);
    }
    place(&plan, target, OPTION_KEYS, OPTION_DEVICE, OPTION_LAYERS, devices);
    if (has_draft_model) {
        if (draft.packed) {
            check_layers(asked, OPTION_DRAFT_LAYERS, OPTION_DRAFT_MODEL);
            check_device(asked, OPTION_DRAFT_DEVICE);
        }
        place(&plan, draft, OPTION_DRAFT_KEYS, OPTION_DRAFT_DEVICE, OPTION_DRAFT_LAYERS, devices);
        // Left alone, either would take the other's device, and its types with it.
        if (!target.device != !draft.device) {
            const option stock = target.device ? OPTION_DRAFT_DEVICE : OPTION_DEVICE;
            plan.values[stock] = plan.values[stock] ? plan.values[stock] : "none";
        }
    } else if (draft_named) {
        // A drafter inside the model, such as an MTP head, lives on the model's device.
        if (draft.packed && (!target.packed || strcmp(draft.device, target.device) != 0)) {
            refuse("with no draft model (-md), a draft cache has the types of -ctk and -ctv; drop -ctkd and -ctvd");
        }
        plan.values[OPTION_DRAFT_KEYS] = draft.stock[TQ_KEYS];
        plan.values[OPTION_DRAFT_VALUES] = draft.stock[TQ_VALUES];
    }
    return plan;
}
