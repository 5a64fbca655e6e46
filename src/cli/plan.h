// From what the user asked for to what llama.cpp is told. Whatever would leave a cache uncompressed is refused here.
#pragma once

#include "cli/options.h"
#include "settings/settings.h"

typedef struct {
    bool packed;
    type_pair pair;       // if packed
    const char *device;   // the pair's name, if packed or with TQ weights
    const char *stock[2]; // if not, by side
} cache_choice;

// Either name may be nullptr.
cache_choice choose_cache(const char *keys, const char *values);

// Refuses the settings that our devices cannot work with. `packs` is false for TQ weights with a stock cache.
void check_supported(const options *asked, bool packs);

// Whether any pair in a list that is not empty packs its cache.
bool any_packs(list pairs);

list engine_names(void);

// Refuses a bad engine or layer policy, and says which of the forks' variables have no effect.
void check_environment(void);

// The managed options' values for llama.cpp. The pairs whose devices they name are added to `pairs`.
options plan_options(const options *asked, list *pairs);

// For a plan that will run with the plug-in loaded, since a stock cache must not land on our devices.
void keep_off_our_devices(const options *asked, options *plan);
