// The plug-in's entry point, and its list of devices.
#include "plugin/backend.h"
#include "plugin/self_test.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_GPUS = 64 };

plugin_modes modes;

static proxy *proxies;
static size_t proxy_count;
static host_device *gpus[MOST_GPUS];
static size_t gpu_count;
static host_device *accelerator;

// We outrank BLAS and the GPUs in the scheduler, so we have to step back for them.
bool others_take(const proxy *self, const host_tensor *node) {
    const host_tensor *weight = nullptr;
    for (int i = HOST_SOURCES - 1; i >= 0 && (accelerator || self->beside_gpus); i--) {
        const host_buffer_type *type = type_of(node->src[i]);
        if (is_our_type(type)) {
            return false;
        }
        weight = type && strchr(root_of(node->src[i])->name, '.') ? node->src[i] : weight;
    }
    bool taken = weight && accelerator && node->op == host_ops.mul_mat &&
                 ggml.backend_dev_supports_buft(accelerator, type_of(weight)) &&
                 ggml.backend_dev_supports_op(accelerator, node);
    for (size_t i = 0; weight && self->beside_gpus && ggml.backend_buft_is_host(type_of(weight)) && i < gpu_count;
         i++) {
        taken |= ggml.backend_dev_offload_op(gpus[i], node) && ggml.backend_dev_supports_op(gpus[i], node);
    }
    return taken;
}

static const char *registry_name(host_registry *) {
    return "TurboQuant";
}

static size_t device_count(host_registry *) {
    return proxy_count;
}

static host_device *device_at(host_registry *, size_t index) {
    return &proxies[index].device;
}

// As llama.cpp picks them: each discrete GPU once, or else the integrated ones of one backend.
static bool is_used_by_default(size_t index) {
    host_device_properties own;
    ggml.backend_dev_get_props(gpus[index], &own);
    bool used = true;
    for (size_t i = 0; i < gpu_count; i++) {
        host_device_properties other;
        ggml.backend_dev_get_props(gpus[i], &other);
        const bool same_gpu = own.device_id && other.device_id && strcmp(own.device_id, other.device_id) == 0;
        const bool other_backend = ggml.backend_dev_backend_reg(gpus[i]) != ggml.backend_dev_backend_reg(gpus[index]);
        used &= own.type == HOST_DEVICE_GPU ? !(i < index && same_gpu)
                                            : other.type != HOST_DEVICE_GPU && !(i < index && other_backend);
    }
    return used;
}

// For programs that load the plug-in themselves: a pair's devices for a whole model, in a list that ends with nullptr.
static void list_devices(const char *pair, bool on_gpus, host_device *list[MOST_GPUS + 1]) {
    size_t first = 0;
    while (first < proxy_count && strcmp(proxies[first].name, pair) != 0) {
        first++;
    }
    list[0] = first < proxy_count ? &proxies[first].device : nullptr;
    list[1] = nullptr;
    for (size_t i = 0; first < proxy_count && on_gpus && i < gpu_count; i++) {
        if (is_used_by_default(i)) {
            *list++ = &proxies[first + 1 + i].device;
            *list = nullptr;
        }
    }
}

static host_buffer_type **extra_types(host_device *device) {
    proxy *self = device->context;
    self->extra_types[0] = modes.tq_weights && engine_of(self)->gpu ? &self->weight_type : nullptr;
    return self->extra_types;
}

static void *find_function(host_registry *, const char *name) {
    return strcmp(name, "ggml_backend_set_n_threads") == 0         ? (void *)backend_set_threads
           : strcmp(name, "ggml_backend_set_abort_callback") == 0  ? (void *)backend_set_abort
           : strcmp(name, "ggml_backend_dev_get_extra_bufts") == 0 ? (void *)extra_types
           : strcmp(name, "turboquant_list_devices") == 0          ? (void *)list_devices
                                                                   : nullptr;
}

static host_registry registry = {0, registry_name, device_count, device_at, find_function, nullptr};

// Remote devices keep their caches in their own servers.
static void find_stock_devices(void) {
    gpu_count = 0;
    for (size_t i = 0; i < ggml.backend_dev_count() && gpu_count < MOST_GPUS; i++) {
        host_device *device = ggml.backend_dev_get(i);
        const int type = ggml.backend_dev_type(device);
        if ((type == HOST_DEVICE_GPU || type == HOST_DEVICE_IGPU) &&
            strcmp(ggml.backend_reg_name(ggml.backend_dev_backend_reg(device)), "RPC") != 0) {
            gpus[gpu_count++] = device;
        }
    }
    accelerator = ggml.backend_dev_by_type(HOST_DEVICE_ACCEL);
}

static bool add_proxies(void) {
    type_pair pairs[MOST_DEVICES];
    const char *list = getenv(DEVICES_VARIABLE);
    const int count = parse_pair_list(list ? list : "turbo4-turbo4", pairs);
    proxies = count > 0 ? calloc((size_t)count * (2 + gpu_count), sizeof *proxies) : nullptr;
    if (!proxies) {
        say(DEVICES_VARIABLE " is not a list such as turbo3-turbo3,q8_0-turbo4");
        return false;
    }
    host_device *cpu = ggml.backend_dev_by_type(HOST_DEVICE_CPU);
    for (int i = 0; i < count; i++) {
        proxy_start(&proxies[proxy_count++], &registry, pairs[i], cpu, false);
        for (size_t gpu = 0; gpu_count > 0 && gpu <= gpu_count; gpu++) {
            proxy_start(&proxies[proxy_count++], &registry, pairs[i], gpu < gpu_count ? gpus[gpu] : cpu,
                        gpu == gpu_count);
        }
    }
    return true;
}

// The first pair's devices are the CPU and then each GPU.
static void print_devices(void) {
    for (size_t i = 0; i <= gpu_count; i++) {
        host_device_properties stock;
        ggml.backend_dev_get_props(proxies[i].inner, &stock);
        const engine_choice *engine = engine_of(&proxies[i]);
        fprintf(stderr, PROBE_DEVICE_LINE "\t%s\t%d\t%zu\t%s\t%s\t%s\t%d\t%s\n", stock.name,
                i > 0 && is_used_by_default(i - 1), stock.memory_free,
                *engine->name ? tq_engine_resolve(engine->name) : "", route_name(engine->way), stock.description,
                engine->gpu ? engine->gpu->driver_version : 0, engine->problem);
    }
}

static bool is_set(const char *variable) {
    const char *value = getenv(variable);
    return value && *value;
}

static bool may_serve(abi_verdict verdict) {
    const char *trusted = getenv(TRUSTED_VARIABLE);
    if (is_set(PROBE_VARIABLE)) {
        fprintf(stderr, PROBE_HOST_LINE "\t%s\t%s\t%d\n", ggml.version(), abi.name, verdict == ABI_NEWER);
    }
    if (is_set(SELF_TEST_VARIABLE)) {
        const bool passed = self_test_passes(&registry, getenv(SELF_TEST_VARIABLE));
        fputs(passed ? SELF_TEST_LINE "\n" : "", stderr);
        return false;
    }
    if (verdict == ABI_NEWER && !(trusted && strcmp(trusted, ggml.version()) == 0)) {
        say("ggml %s is newer than we know, and needs a self-test; start llama.cpp through turboquant, or run "
            "`turboquant env` again",
            ggml.version());
        return false;
    }
    return true;
}

// llama.cpp may load its backends more than once.
// NOLINTNEXTLINE(misc-use-internal-linkage): llama.cpp finds it by name
TQ_EXPORT host_registry *ggml_backend_init(void) {
    if (proxy_count > 0) {
        return &registry;
    }
    host_registry *(*load)(const char *path) = nullptr;
    *(void **)&load = tq_ggml_symbol("ggml_backend_load");
    if (load && is_set(DISPLACED_BACKEND_VARIABLE)) {
        load(getenv(DISPLACED_BACKEND_VARIABLE));
    }
    modes = (plugin_modes){is_set(SURVEY_VARIABLE), is_set(RPC_SERVER_VARIABLE), is_set(WEIGHTS_VARIABLE),
                           is_set(COUNT_VARIABLE)};
    const abi_verdict verdict = host_bind();
    registry.api_version = abi.api_version;
    if (verdict == ABI_REFUSED || !may_serve(verdict)) {
        return nullptr;
    }
    find_stock_devices();
    if (!add_proxies()) {
        return nullptr;
    }
    if (is_set(PROBE_VARIABLE)) {
        print_devices();
    }
    return &registry;
}
