// What the command and the plug-in must agree on: the environment, device names, and the line that reports a cache.
#pragma once

#include "turboquant.h"

#define DEVICES_VARIABLE "TURBOQUANT_DEVICES"
#define ENGINE_VARIABLE "TURBOQUANT_ENGINE"
#define DISPLACED_BACKEND_VARIABLE "TURBOQUANT_NEXT_BACKEND" // what GGML_BACKEND_PATH named before us
#define SURVEY_VARIABLE "TURBOQUANT_SURVEY"  // makes the plug-in print these lines while the host estimates memory:
#define SURVEY_PLAIN_LINE "turboquant-plain" // cells, bytes per cell
#define SURVEY_LAYER_LINE                                                                                              \
    "turboquant-layer" // cells, layer, heads, key size, value size, 1 under MLA, 1 on a GPU, sequences
#define SEQUENCES_VARIABLE "TURBOQUANT_SEQUENCES" // that share a unified cache, which does not show how many do
#define LAYER_POLICY_VARIABLE "TURBO_LAYER_ADAPTIVE"

#define WEIGHTS_VARIABLE "TURBOQUANT_WEIGHTS"       // set if a model has TQ weights
#define RPC_SERVER_VARIABLE "TURBOQUANT_RPC_SERVER" // set in an RPC server, whose allocations come with no names
#define TRUSTED_VARIABLE "TURBOQUANT_TRUSTED_GGML"  // the version of a newer ggml that has passed the self-test
#define SELF_TEST_VARIABLE "TURBOQUANT_SELF_TEST"   // makes the plug-in run that test on the named device, and print:
#define SELF_TEST_LINE "turboquant-passed"
#define PROBE_VARIABLE "TURBOQUANT_PROBE" // makes it print these lines as it loads, with tabs between fields:
#define PROBE_HOST_LINE "turboquant-host" // ggml's version, its layout, 1 if it is newer than we know
#define PROBE_DEVICE_LINE                                                                                              \
    "turboquant-device"                   // name, 1 if used by default, free bytes, engine, route, description, problem
#define COUNT_VARIABLE "TURBOQUANT_COUNT" // makes a backend print what its route took for single tokens:
#define COUNT_LINE "turboquant-route"     // name, layers, waits, reads, writes, bytes

#define MIB (1024.0 * 1024.0)

typedef struct {
    tq_type keys;
    tq_type values;
} type_pair;

// As both types of a pair, it names the device "weights", which runs TQ weights and leaves the cache to llama.cpp.
#define STOCK_CACHE TQ_TYPE_COUNT
#define WEIGHTS_DEVICE "weights"

enum { MOST_DEVICES = TQ_TYPE_COUNT * TQ_TYPE_COUNT + 1 };

// A pair's device is named as in "q8_0-turbo3". Where the host has GPUs, there is also "q8_0-turbo3@CUDA0" for each,
// and "q8_0-turbo3@CPU" for the layers that they leave.
void pair_name(type_pair pair, char *name, size_t size);

// Reads such names, separated by commas, and drops repeats. Returns their count, or -1.
int parse_pair_list(const char *list, type_pair pairs[MOST_DEVICES]);

// The mode that TURBO_LAYER_ADAPTIVE names: 0 if it is unset, and -1 if it is no number.
int layer_policy(void);

// The count in a text such as the value of -np, or 0 if it has none, as for "auto".
int parse_sequences(const char *text);

// The sequences that the environment says will share a unified cache.
int unified_sequences(void);

// The types of one layer of a model under the mode of TURBO_LAYER_ADAPTIVE.
type_pair layer_types(type_pair asked, int layer, int layers);

// Fills in the types, the engine and the switches that the environment sets.
void apply_settings(tq_config *config, type_pair asked, int layer, int layers);
