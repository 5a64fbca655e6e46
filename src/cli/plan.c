#include "cli/plan.h"

#include "cli/host.h"
#include "cli/placement.h"
#include "cpu/engines.h"

#include <stdlib.h>
#include <string.h>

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

void check_supported(const options *asked, bool packs) {
    const char *const *values = asked->values;
    if (packs && is_off(values[OPTION_OFFLOAD])) {
        refuse(
            "-nkvo (--no-kv-offload) would leave the cache uncompressed; drop it, and beside a GPU set " ENGINE_VARIABLE
            "=cpu to keep the cache in RAM");
    }
    if (packs && is_off(values[OPTION_FLASH])) {
        refuse("-fa off would leave the cache uncompressed; use -fa on");
    }
    if (packs && values[OPTION_FLASH] && !is_one_of(lower_case(values[OPTION_FLASH]), "on enabled true 1 auto -1")) {
        refuse("-fa takes on, off or auto, not %s; use -fa on", quoted(values[OPTION_FLASH]));
    }
    if (values[OPTION_SPLIT_MODE] && is_one_of(lower_case(values[OPTION_SPLIT_MODE]), "row tensor")) {
        refuse("-sm %s cannot split a packed cache or TQ weights; use -sm layer",
               lower_case(values[OPTION_SPLIT_MODE]));
    }
    if (values[OPTION_MOE_CACHE] && !is_off(values[OPTION_MOE_CACHE])) {
        refuse("--moe-cache-mib does not work with our devices; use --moe-cache-mib 0");
    }
    const char *concurrent = getenv("GGML_CUDA_GRAPH_OPT");
    if (concurrent && strtol(concurrent, nullptr, 10) == 1) {
        refuse("GGML_CUDA_GRAPH_OPT=1 runs parts of a layer at once, across our cuts; unset it");
    }
}

bool any_packs(list pairs) {
    return pairs.count > 1 || strcmp(pairs.items[0], WEIGHTS_DEVICE) != 0;
}

list engine_names(void) {
    list engines = {};
    while (tq_engine_name(engines.count)) {
        push(&engines, tq_engine_name(engines.count));
    }
    return engines;
}

void check_environment(void) {
    static bool checked;
    const char *engine = getenv(ENGINE_VARIABLE);
    if (checked) {
        return;
    }
    checked = true;
    if (!tq_level_find(engine) && !is_one_of(lower_case(split(engine, ':').items[0]), "cuda hip opencl")) {
        refuse(ENGINE_VARIABLE "=%s cannot run here; use cpu, %s, cuda, hip or opencl", quoted(engine),
               join(engine_names(), ", "));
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

// TQ weights need one of our devices, whatever the cache.
static cache_choice with_weights(cache_choice choice, const char *model) {
    choice.device = !choice.packed && has_tq_weights(model) ? WEIGHTS_DEVICE : choice.device;
    return choice;
}

static void place(const options *asked, role which, cache_choice choice, options *plan, list *pairs) {
    plan->values[which.keys] = choice.stock[TQ_KEYS];
    plan->values[which.keys + 1] = choice.stock[TQ_VALUES];
    plan->values[OPTION_FLASH] = choice.packed ? "on" : plan->values[OPTION_FLASH];
    if (choice.device) {
        check_supported(asked, choice.packed);
        check_environment();
        place_on_pair(asked, which, choice.device, plan);
        plan->values[OPTION_FIT] = "off";
        PUSH(pairs, index_of(*pairs, choice.device) < 0 ? choice.device : nullptr);
    }
}

options plan_options(const options *asked, list *pairs) {
    const char *const *values = asked->values;
    const bool has_draft_model = values[OPTION_DRAFT_MODEL] || values[OPTION_DRAFT_REPOSITORY];
    const bool draft_named = values[OPTION_DRAFT_KEYS] || values[OPTION_DRAFT_VALUES];
    const cache_choice cache = choose_cache(values[OPTION_KEYS], values[OPTION_VALUES]);
    const cache_choice draft_cache =
        draft_named ? choose_cache(values[OPTION_DRAFT_KEYS], values[OPTION_DRAFT_VALUES]) : cache;
    const cache_choice target = with_weights(cache, values[OPTION_MODEL]);
    const cache_choice draft = with_weights(draft_cache, values[OPTION_DRAFT_MODEL]);
    options plan = *asked;
    place(asked, TARGET, target, &plan, pairs);
    if (has_draft_model) {
        place(asked, DRAFT, draft, &plan, pairs);
        // Left alone, either would take the other's device, and its types with it.
        if (!target.device != !draft.device) {
            place_on_stock(asked, target.device ? DRAFT : TARGET, &plan);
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

void keep_off_our_devices(const options *asked, options *plan) {
    if (!plan->values[OPTION_DEVICE] || plan->values[OPTION_DEVICE] == asked->values[OPTION_DEVICE]) {
        place_on_stock(asked, TARGET, plan);
    }
}
