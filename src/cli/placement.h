// Which device gets which layers. Each local device that stock llama.cpp would use is replaced by ours in front of it.
// llama.cpp leaves layers to the CPU by a path that we cannot stand in, so the CPU becomes a first device, with a
// share.
#pragma once

#include "cli/options.h"

// The options that place a model or its draft.
typedef struct {
    option model;
    option keys; // the values' follows it
    option device;
    option layers;
} role;

#define TARGET ((role){OPTION_MODEL, OPTION_KEYS, OPTION_DEVICE, OPTION_LAYERS})
#define DRAFT ((role){OPTION_DRAFT_MODEL, OPTION_DRAFT_KEYS, OPTION_DRAFT_DEVICE, OPTION_DRAFT_LAYERS})

// Puts a model on the devices of one of our pairs.
void place_on_pair(const options *asked, role which, const char *pair, options *plan);

// Names the devices that stock would pick. Once the plug-in is loaded, llama.cpp would pick ours too.
void place_on_stock(const options *asked, role which, options *plan);
