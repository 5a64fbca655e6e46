// Our devices' answers to llama.cpp's questions.
#include "plugin/device.h"

#include "plugin/backend.h"
#include "plugin/survey.h"
#include "plugin/weights.h"

#include <stdio.h>

static proxy *proxy_of(host_device *device) {
    return device->context;
}

static const char *device_name(host_device *device) {
    return proxy_of(device)->name;
}

static const char *device_description(host_device *device) {
    return proxy_of(device)->on_cpu ? "TurboQuant cache in front of the CPU" : "TurboQuant cache in front of a GPU";
}

// llama.cpp shares layers out by free memory, and the CPU gets none unless -ts says so.
static void device_memory(host_device *device, size_t *free, size_t *total) {
    ggml.backend_dev_memory(proxy_of(device)->inner, free, total);
    *free = proxy_of(device)->beside_gpus ? 0 : *free;
}

static int device_type(host_device *device) {
    return proxy_of(device)->type;
}

static void device_properties(host_device *device, host_device_properties *properties) {
    *properties = (host_device_properties){.caps.mmap_support = true};
    if (!proxy_of(device)->on_cpu) {
        ggml.backend_dev_get_props(proxy_of(device)->inner, properties);
    }
    properties->name = device_name(device);
    properties->description = device_description(device);
    properties->type = device_type(device);
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static host_buffer_type *device_buffer_type(host_device *device) {
    return modes.rpc_server ? &proxy_of(device)->cache_type : &proxy_of(device)->default_type;
}

static host_buffer_type *pinned_type(host_device *device) {
    return ggml.backend_dev_host_buffer_type(proxy_of(device)->inner);
}

static host_buffer *wrap_memory(host_device *device, void *start, size_t size, size_t largest_tensor) {
    return ggml.backend_dev_buffer_from_host_ptr(proxy_of(device)->inner, start, size, largest_tensor);
}

// The loader asks whether a weight could live in a buffer type by putting it in an empty buffer. In front of the CPU,
// saying no leaves it to the CPU's own types, which map and repack it. In front of a GPU only what may be TQ weights is
// turned away. Weights, unlike caches, have a dot in their names.
static bool turns_weight_away(const proxy *self, const host_tensor *node) {
    for (int i = 0; i < HOST_SOURCES; i++) {
        const host_tensor *source = root_of(node->src[i]);
        const host_buffer_type *type = type_of(source);
        const bool may_be_tq = type && modes.tq_weights && source->type == TQ_CARRIER_TYPE;
        if ((type == &self->weight_type && !may_be_tq) ||
            (type == &self->default_type && (self->on_cpu || may_be_tq) && strchr(source->name, '.'))) {
            return true;
        }
    }
    return false;
}

static bool needs_cpu_kernels(const host_tensor *node) {
    return modes.tq_weights && tq_weights_of(node) && !gpu_weights_of(tq_weights_of(node));
}

static bool supports_op(host_device *device, const host_tensor *node) {
    proxy *self = proxy_of(device);
    if (modes.surveying) {
        survey_node(self, node);
    }
    const bool leaves_it = self->on_cpu ? others_take(self, node) && !tq_weights_of(node) : needs_cpu_kernels(node);
    return !leaves_it && !turns_weight_away(self, node) && ggml.backend_dev_supports_op(self->inner, node);
}

// A draft that reads its target's cache may be on another of our devices.
static bool supports_buffer_type(host_device *device, host_buffer_type *type) {
    const proxy *self = proxy_of(device);
    if (is_our_type(type) && !(self->on_cpu && ggml.backend_buft_is_host(type))) {
        return owner_of(type)->inner == self->inner;
    }
    return ggml.backend_dev_supports_buft(self->inner, type);
}

static bool offloads(host_device *device, const host_tensor *node) {
    return ggml.backend_dev_offload_op(proxy_of(device)->inner, node);
}

static host_event *new_event(host_device *device) {
    return ggml.backend_event_new(proxy_of(device)->inner);
}

void proxy_start(proxy *self, host_registry *registry, type_pair pair, host_device *inner, bool beside_gpus) {
    const bool on_cpu = ggml.backend_dev_type(inner) == HOST_DEVICE_CPU;
    // llama.cpp puts layers on GPUs only. A vision encoder takes the first discrete one, which must not be the CPU.
    const bool only_integrated =
        ggml.backend_dev_by_type(HOST_DEVICE_IGPU) && !ggml.backend_dev_by_type(HOST_DEVICE_GPU);
    *self = (proxy){
        .device = {.get_name = device_name,
                   .get_description = device_description,
                   .get_memory = device_memory,
                   .get_type = device_type,
                   .get_props = device_properties,
                   .init_backend = backend_create,
                   .get_buffer_type = device_buffer_type,
                   .get_host_buffer_type = on_cpu ? nullptr : pinned_type,
                   .buffer_from_host_ptr = on_cpu ? nullptr : wrap_memory,
                   .supports_op = supports_op,
                   .supports_buft = supports_buffer_type,
                   .offload_op = on_cpu ? nullptr : offloads,
                   .event_new = on_cpu ? nullptr : new_event,
                   .reg = registry,
                   .context = self},
        .inner = inner,
        .on_cpu = on_cpu,
        .beside_gpus = beside_gpus,
        .type = !on_cpu           ? ggml.backend_dev_type(inner)
                : only_integrated ? HOST_DEVICE_IGPU
                                  : HOST_DEVICE_GPU,
        .types = {pair.keys, pair.values},
    };
    char name[32];
    pair_name(pair, name, sizeof name);
    snprintf(self->name, sizeof self->name, on_cpu && !beside_gpus ? "%s" : "%s@%s", name,
             ggml.backend_dev_name(inner));
    proxy_start_types(self);
}
