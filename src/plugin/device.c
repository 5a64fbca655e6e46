// The plug-in's entry point, and its devices' answers to llama.cpp's questions.
#include "plugin/device.h"

#include "plugin/buffer.h"
#include "plugin/survey.h"
#include "plugin/weights.h"
#include "settings/settings.h"

#include <stdlib.h>
#include <string.h>

static proxy proxies[MOST_DEVICES];
static size_t proxy_count;
static host_device *accelerator;
static bool surveying;

// ---- The default buffer type ----

static proxy *owner_of(host_buffer_type *type) {
    return type->device->context;
}

static host_buffer_type *inner_type(host_buffer_type *type) {
    return ggml_backend_dev_buffer_type(owner_of(type)->inner);
}

const char *proxy_type_name(host_buffer_type *type) {
    return owner_of(type)->name;
}

static host_buffer *allocate_stock(host_buffer_type *type, size_t size) {
    return ggml_backend_buft_alloc_buffer(inner_type(type), size);
}

static host_buffer *allocate_tensors(host_buffer_type *type, host_tensor **tensors, int count) {
    bool has_cache = false;
    for (int i = 0; i < count && owner_of(type)->types[TQ_KEYS] != STOCK_CACHE; i++) {
        has_cache |= cache_tensor_layer(tensors[i]->name) >= 0;
    }
    return ggml_backend_buft_alloc_buffer_n(has_cache ? &owner_of(type)->cache_type : inner_type(type), tensors, count);
}

static size_t alignment(host_buffer_type *type) {
    return ggml_backend_buft_get_alignment(inner_type(type));
}

static bool is_host_memory(host_buffer_type *type) {
    (void)type;
    return true;
}

// ---- The device ----

static const char *device_name(host_device *device) {
    return ((proxy *)device->context)->name;
}

static const char *device_description(host_device *device) {
    (void)device;
    return "TurboQuant cache in front of the CPU";
}

static void device_memory(host_device *device, size_t *free, size_t *total) {
    ggml_backend_dev_memory(((proxy *)device->context)->inner, free, total);
}

// llama.cpp puts layers, and so their caches, on GPUs only.
static int device_type(host_device *device) {
    (void)device;
    return HOST_DEVICE_GPU;
}

static void device_properties(host_device *device, host_device_properties *properties) {
    *properties = (host_device_properties){
        .name = device_name(device),
        .description = device_description(device),
        .type = device_type(device),
        .caps = {.mmap_support = true},
    };
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static host_buffer_type *device_buffer_type(host_device *device) {
    return &((proxy *)device->context)->default_type;
}

// The loader asks whether a weight could live in our buffers by putting it in an empty one. Saying no leaves the
// weight to the CPU's own buffer types, which map and repack it. Weights, unlike caches, have a dot in their names.
static bool is_loader_trial(const proxy *self, const host_tensor *node) {
    for (int i = 0; i < HOST_SOURCES; i++) {
        const host_tensor *source = node->src[i] && node->src[i]->view_src ? node->src[i]->view_src : node->src[i];
        if (source && source->buffer && source->buffer->buft == &self->default_type && strchr(source->name, '.')) {
            return true;
        }
    }
    return false;
}

// We outrank BLAS in the scheduler, so we have to step back for it.
static bool accelerator_takes(const host_tensor *node) {
    const host_tensor *weight = node->src[0];
    return accelerator && node->op == host_ops.mul_mat && weight->buffer && strchr(weight->name, '.') &&
           !tq_weights_of(node) && ggml_backend_dev_supports_buft(accelerator, weight->buffer->buft) &&
           ggml_backend_dev_supports_op(accelerator, node);
}

static bool supports_op(host_device *device, const host_tensor *node) {
    const proxy *self = device->context;
    if (surveying) {
        survey_node(device->context, node);
    }
    return !is_loader_trial(self, node) && !accelerator_takes(node) && ggml_backend_dev_supports_op(self->inner, node);
}

// A draft that reads its target's cache may be on another of our devices.
static bool supports_buffer_type(host_device *device, host_buffer_type *type) {
    return is_cache_type(type) || ggml_backend_dev_supports_buft(((proxy *)device->context)->inner, type);
}

// ---- The registry ----

static const char *registry_name(host_registry *registry) {
    (void)registry;
    return "TurboQuant";
}

static size_t device_count(host_registry *registry) {
    (void)registry;
    return proxy_count;
}

static host_device *device_at(host_registry *registry, size_t index) {
    (void)registry;
    return &proxies[index].device;
}

static void *find_function(host_registry *registry, const char *name) {
    (void)registry;
    if (strcmp(name, "ggml_backend_set_n_threads") == 0) {
        return (void *)backend_set_threads;
    }
    return strcmp(name, "ggml_backend_set_abort_callback") == 0 ? (void *)backend_set_abort : NULL;
}

static host_registry registry = {HOST_API_VERSION, registry_name, device_count, device_at, find_function, NULL};

static void add_proxy(type_pair pair) {
    proxy *self = &proxies[proxy_count++];
    self->inner = ggml_backend_dev_by_type(HOST_DEVICE_CPU);
    self->types[TQ_KEYS] = pair.keys;
    self->types[TQ_VALUES] = pair.values;
    pair_name(pair, self->name, sizeof self->name);
    self->device = (host_device){
        .get_name = device_name,
        .get_description = device_description,
        .get_memory = device_memory,
        .get_type = device_type,
        .get_props = device_properties,
        .init_backend = backend_create,
        .get_buffer_type = device_buffer_type,
        .supports_op = supports_op,
        .supports_buft = supports_buffer_type,
        .reg = &registry,
        .context = self,
    };
    self->default_type = (host_buffer_type){
        .get_name = proxy_type_name,
        .alloc_buffer = allocate_stock,
        .alloc_buffer_n = allocate_tensors,
        .get_alignment = alignment,
        .get_alloc_size_n = surveying ? survey_tensors : NULL,
        .is_host = is_host_memory,
        .device = &self->device,
    };
    // Not host memory, or other backends would read packed caches as f16.
    self->cache_type = (host_buffer_type){
        .get_name = proxy_type_name,
        .alloc_buffer = cache_buffer_allocate,
        .get_alignment = alignment,
        .device = &self->device,
    };
}

static bool add_proxies(void) {
    type_pair pairs[MOST_DEVICES];
    const char *list = getenv(DEVICES_VARIABLE);
    const int count = parse_pair_list(list ? list : "turbo4-turbo4", pairs);
    if (count < 0) {
        say(DEVICES_VARIABLE " is not a list such as turbo3-turbo3,q8_0-turbo4");
        return false;
    }
    for (int i = 0; i < count; i++) {
        add_proxy(pairs[i]);
    }
    return true;
}

// llama.cpp may load its backends more than once.
__attribute__((visibility("default"))) host_registry *ggml_backend_init(void) {
    if (proxy_count > 0) {
        return &registry;
    }
    const char *displaced = getenv(DISPLACED_BACKEND_VARIABLE);
    if (displaced && *displaced) {
        ggml_backend_load(displaced);
    }
    surveying = getenv(SURVEY_VARIABLE) != NULL;
    if (!host_bind() || !add_proxies()) {
        return NULL;
    }
    accelerator = ggml_backend_dev_by_type(HOST_DEVICE_ACCEL);
    return &registry;
}
