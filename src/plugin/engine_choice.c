// Which engine serves a device, and by which route.
#include "cpu/engines.h"
#include "gpu/open.h"
#include "plugin/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static pthread_mutex_t choosing = PTHREAD_MUTEX_INITIALIZER;

const char *route_name(route way) {
    return way == ROUTE_INLINE ? "inline" : way == ROUTE_STAGED ? "staged" : "direct";
}

static bool try_gpu(engine_choice *choice, const char *driver, const char *place, bool takes_processor) {
    char name[TQ_GPU_TEXT];
    snprintf(name, sizeof name, "%s%s%s", driver, place ? ":" : "", place ? place : "");
    tq_gpu *gpu = tq_gpu_open(name);
    const char *problem = !gpu                                    ? "there is no such engine"
                          : gpu->is_processor && !takes_processor ? "its device is a CPU"
                                                                  : tq_gpu_problem(gpu);
    if (problem) {
        const size_t used = strlen(choice->problem);
        snprintf(choice->problem + used, sizeof choice->problem - used, "%s%s: %.*s", used ? "; " : "", driver,
                 (int)strcspn(problem, "\n"), problem);
        return false;
    }
    memcpy(choice->name, name, sizeof name);
    choice->gpu = gpu;
    return true;
}

// Not every OpenCL driver tells its device's address.
static bool try_same_gpu(engine_choice *choice, const char *driver, const host_device_properties *stock, bool forced) {
    const size_t told = strlen(choice->problem);
    if (stock->device_id && try_gpu(choice, driver, stock->device_id, forced)) {
        return true;
    }
    if (stock->device_id && strcasecmp(driver, "opencl") != 0) {
        return false;
    }
    choice->problem[told] = '\0';
    return try_gpu(choice, driver, stock->description, forced);
}

static void choose_beside_gpu(const proxy *self, const char *forced, engine_choice *choice) {
    host_device_properties stock;
    ggml.backend_dev_get_props(self->inner, &stock);
    const char *backend = ggml.backend_reg_name(ggml.backend_dev_backend_reg(self->inner));
    const char *own = strcmp(backend, "CUDA") == 0 ? "cuda" : strcmp(backend, "ROCm") == 0 ? "hip" : nullptr;
    const bool shares_memory = stock.type == HOST_DEVICE_IGPU || strncmp(stock.description, "Apple", 5) == 0;
    if (own && (!forced || strcasecmp(forced, own) == 0) && try_same_gpu(choice, own, &stock, false)) {
        choice->way = stock.caps.events ? ROUTE_DIRECT : ROUTE_STAGED;
    } else if (forced && !(own && strcasecmp(forced, own) == 0)) {
        if (strchr(forced, ':') || !try_same_gpu(choice, forced, &stock, true)) {
            choice->problem[0] = '\0';
            try_gpu(choice, forced, nullptr, true);
        }
    } else if (!forced && shares_memory) {
        snprintf(choice->name, sizeof choice->name, "cpu");
    } else if (!forced) {
        try_same_gpu(choice, "opencl", &stock, false);
    }
}

static void choose(const proxy *self, engine_choice *choice) {
    const char *forced = getenv(ENGINE_VARIABLE);
    forced = forced && *forced ? forced : nullptr;
    const bool forces_cpu = forced && tq_level_find(forced);
    choice->way = ROUTE_STAGED;
    if (forces_cpu || (self->on_cpu && (!forced || self->beside_gpus))) {
        snprintf(choice->name, sizeof choice->name, "%s", forces_cpu ? forced : "cpu");
        choice->way = self->on_cpu ? ROUTE_INLINE : ROUTE_STAGED;
    } else if (self->on_cpu) {
        try_gpu(choice, forced, nullptr, true);
    } else {
        choose_beside_gpu(self, forced, choice);
    }
}

const engine_choice *engine_of(proxy *self) {
    pthread_mutex_lock(&choosing);
    if (!self->has_engine) {
        choose(self, &self->engine);
        self->has_engine = true;
    }
    pthread_mutex_unlock(&choosing);
    return &self->engine;
}
