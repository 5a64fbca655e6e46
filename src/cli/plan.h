// From what the user asked for to what llama.cpp is told. Whatever would leave a cache uncompressed is refused here.
#pragma once

#include "cli/options.h"
#include "settings/settings.h"

typedef struct {
    bool packed;
    type_pair pair;       // if packed
    const char *device;   // if packed, or with TQ weights
    const char *stock[2]; // if not, by side
} cache_choice;

// Either name may be NULL.
cache_choice choose_cache(const char *keys, const char *values);

// Refuses the settings that a packed cache cannot work with.
void check_packable(const options *asked);

// Whether any of our devices in a list that is not empty packs its cache.
bool any_packs(list devices);

list engine_names(void);

// Refuses a bad engine or layer policy, and says which of the forks' variables have no effect.
void check_environment(void);

// Refuses to run on the CPU, unasked, a model that the host would have put on one of these devices.
void check_stock_devices(list devices);

// The managed options' values for llama.cpp. Our devices that they name are added to `devices`.
options plan_options(const options *asked, list *devices);
