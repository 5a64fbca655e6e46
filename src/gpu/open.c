#include "gpu/open.h"

#include "cpu/engines.h"
#include "gpu/mirror.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { OUTBOX_BYTES = 32 << 20 };

static_assert(sizeof(tq_gpu_constants) <= TQ_SCRATCH_START, "the constants end before the scratch");

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static tq_gpu *opened;

bool tq_gpu_place_names(const char *place, int number, const char *address, const char *name) {
    char *end = nullptr;
    const long given = strtol(place, &end, 10);
    if (*end == '\0') {
        return given == number;
    }
    const size_t length = strlen(name);
    return (*address && strncasecmp(place, address, strlen(address)) == 0) ||
           (length > 0 && strncasecmp(place, name, length) == 0 &&
            (place[length] == '\0' || strncmp(place + length, " (", 2) == 0));
}

void *tq_gpu_open_library(tq_gpu *gpu, const char *names) {
    void *library = nullptr;
    for (int loaded_only = 1; loaded_only >= 0; loaded_only--) {
        for (const char *next = names; !library && *next; next += strspn(next, " ")) {
            char name[TQ_GPU_TEXT];
            next += snprintf(name, sizeof name, "%.*s", (int)strcspn(next, " "), next);
            library = loaded_only ? tq_library_loaded(name) : tq_library_open(name);
        }
    }
    if (!library) {
        tq_gpu_fail(gpu, "%.*s is not installed, or not on the library path", (int)strcspn(names, " "), names);
    }
    return library;
}

void tq_gpu_find_call(tq_gpu *gpu, void *library, const char *name, void *pointer) {
    void *symbol = library ? tq_library_symbol(library, name) : nullptr;
    memcpy(pointer, &symbol, sizeof symbol);
    if (!symbol) {
        tq_gpu_fail(gpu, "the GPU's runtime is too old: it lacks %s", name);
    }
}

static void send_constants(tq_gpu *gpu) {
    tq_gpu_constants constants = {.spreads[TQ_BYTE_WIDTH] = tq_band_spread(TQ_BYTE_WIDTH)};
    memcpy(constants.books, tq_codebooks, sizeof constants.books);
    for (int width = 1; width <= TQ_MAX_WIDTH; width++) {
        constants.stretches[TQ_KEYS][width] = tq_stretch(true, width);
        constants.stretches[TQ_VALUES][width] = tq_stretch(false, width);
        constants.spreads[width] = tq_band_spread(width);
    }
    for (int type = 0; type < TQ_WEIGHT_TYPES; type++) {
        memcpy(constants.centroids[type], tq_weight_formats[type].centroids, sizeof constants.centroids[type]);
        memcpy(constants.weight_levels[type], tq_weight_formats[type].levels, sizeof constants.weight_levels[type]);
        constants.weight_units[type] = tq_weight_formats[type].unit;
    }
    tq_gpu_upload(gpu, (tq_gpu_place){gpu->common, 0}, &constants, sizeof constants);
}

static void reserve_scratch(tq_gpu *gpu) {
    tq_gpu_array common = {};
    tq_gpu_enter(gpu);
    if (!tq_gpu_fit(gpu, &common, TQ_SCRATCH_START + TQ_GPU_SCRATCH_BYTES) ||
        !tq_gpu_fit(gpu, &gpu->staged[TQ_LIST_INPUT], TQ_LIST_BYTES) ||
        !tq_gpu_fit(gpu, &gpu->answers, TQ_ANSWER_BYTES) || !tq_gpu_fit_pinned(gpu, &gpu->outbox, OUTBOX_BYTES)) {
        tq_gpu_fail(gpu, "%s has no memory left", gpu->description);
    }
    gpu->common = common.memory;
    send_constants(gpu);
    tq_gpu_leave(gpu);
}

static tq_gpu *start(const tq_driver *driver, const char *name, const char *place) {
    tq_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        return nullptr;
    }
    gpu->engine = *tq_level_find("cpu");
    gpu->engine.name = driver->name;
    gpu->engine.mirror = &tq_gpu_mirror_calls;
    gpu->driver = driver;
    gpu->group_size = TQ_USUAL_GROUP;
    snprintf(gpu->name, sizeof gpu->name, "%s", name);
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&gpu->lock, &kind);
    pthread_mutexattr_destroy(&kind);
    driver->open(gpu, place);
    if (!gpu->failed) {
        reserve_scratch(gpu);
    }
    if (!gpu->failed) {
        tq_gpu_check(gpu);
    }
    return gpu;
}

tq_gpu *tq_gpu_open(const char *name) {
    const tq_driver *const drivers[] = {&tq_driver_cuda, &tq_driver_hip, &tq_driver_opencl};
    const size_t length = strcspn(name, ":");
    const tq_driver *driver = nullptr;
    for (size_t i = 0; i < sizeof drivers / sizeof(tq_driver *); i++) {
        const bool named = length == strlen(drivers[i]->name) && strncasecmp(name, drivers[i]->name, length) == 0;
        driver = named ? drivers[i] : driver;
    }
    if (!driver || strlen(name) >= TQ_GPU_TEXT) {
        return nullptr;
    }
    pthread_mutex_lock(&opening);
    tq_gpu *gpu = opened;
    while (gpu && strcasecmp(gpu->name, name) != 0) {
        gpu = gpu->next;
    }
    if (!gpu) {
        gpu = start(driver, name, name + length + (name[length] == ':'));
        if (gpu) {
            gpu->next = opened;
            opened = gpu;
        }
    }
    pthread_mutex_unlock(&opening);
    return gpu;
}
