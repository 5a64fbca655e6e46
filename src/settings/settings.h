// What the command and the plug-in must agree on: the environment, device names, and the line that reports a cache.
#pragma once

#include "turboquant.h"

#define DEVICES_VARIABLE "TURBOQUANT_DEVICES"
#define ENGINE_VARIABLE "TURBOQUANT_ENGINE"
#define DISPLACED_BACKEND_VARIABLE "TURBOQUANT_NEXT_BACKEND" // what GGML_BACKEND_PATH named before us
#define SURVEY_VARIABLE "TURBOQUANT_SURVEY"  // makes the plug-in print these lines while the host estimates memory:
#define SURVEY_PLAIN_LINE "turboquant-plain" // cells, bytes per cell
#define SURVEY_LAYER_LINE "turboquant-layer" // cells, layer, heads, key size, value size, 1 under MLA
#define LAYER_POLICY_VARIABLE "TURBO_LAYER_ADAPTIVE"

#define MIB (1024.0 * 1024.0)

typedef struct {
    tq_type keys;
    tq_type values;
} type_pair;

// As both types of a pair, it names the device "weights", which runs TQ weights and leaves the cache to llama.cpp.
#define STOCK_CACHE TQ_TYPE_COUNT
#define WEIGHTS_DEVICE "weights"

enum { MOST_DEVICES = TQ_TYPE_COUNT * TQ_TYPE_COUNT + 1 };

// A pair's device is named as in "q8_0-turbo3".
void pair_name(type_pair pair, char *name, size_t size);

// Reads such names, separated by commas, and drops repeats. Returns their count, or -1.
int parse_pair_list(const char *list, type_pair pairs[MOST_DEVICES]);

// The mode that TURBO_LAYER_ADAPTIVE names: 0 if it is unset, and -1 if it is no number.
int layer_policy(void);

// The types of one layer of a model under that mode.
type_pair layer_types(type_pair asked, int layer, int layers);

// Fills in the types, the engine and the switches that the environment sets.
void apply_settings(tq_config *config, type_pair asked, int layer, int layers);
