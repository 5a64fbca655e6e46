// A ggml device that stands in front of a stock one. There is one for each pair of cache types, since a draft's cache
// has the same tensor names as its target's and one process may use several pairs.
#pragma once

#include "gpu/gpu.h"
#include "plugin/host.h"
#include "settings/settings.h"

typedef enum {
    ROUTE_INLINE, // our steps run inside the stock CPU backend's graph
    ROUTE_STAGED, // stock segments, with rows and queries read back between them
    ROUTE_DIRECT, // stock segments, with our kernels on the host's own buffers
} route;

typedef struct {
    char name[TQ_GPU_TEXT]; // empty if no engine can serve the device
    tq_gpu *gpu;            // nullptr for a CPU engine
    route way;
    char problem[2 * TQ_GPU_TEXT]; // with the engines that were tried first
} engine_choice;

typedef struct {
    host_device device;
    host_device *inner;
    bool on_cpu;
    bool beside_gpus; // it takes the layers that GPUs leave to the CPU
    int type;
    host_buffer_type default_type; // hands out the inner device's buffers, except for caches
    host_buffer_type cache_type;
    host_buffer_type weight_type; // for TQ weights that a GPU engine holds
    host_buffer_type *extra_types[2];
    char name[96];
    char weight_type_name[112];
    tq_type types[2];   // by side
    atomic_int threads; // as last set on one of its backends
    atomic_bool has_twins;
    bool has_engine;
    engine_choice engine;
} proxy;

// What the launcher has told us.
typedef struct {
    bool surveying;
    bool rpc_server;
    bool tq_weights;
    bool counting;
} plugin_modes;

extern plugin_modes modes;

void proxy_start(proxy *self, host_registry *registry, type_pair pair, host_device *inner, bool beside_gpus);
void proxy_start_types(proxy *self);

// Chosen at first use, since opening a GPU takes time.
const engine_choice *engine_of(proxy *self);
const char *route_name(route way);

// The name of all our buffer types, and so the mark of a buffer that is ours.
const char *proxy_type_name(host_buffer_type *type);

static inline bool is_our_type(const host_buffer_type *type) {
    return type && type->get_name == proxy_type_name;
}

static inline proxy *owner_of(host_buffer_type *type) {
    return ggml.backend_buft_get_device(type)->context;
}

// Whether a stock accelerator or one of our GPUs would take an operation on weights that the CPU holds.
bool others_take(const proxy *self, const host_tensor *node);
