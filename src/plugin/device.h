// A ggml device that stands in front of the stock CPU device. There is one for each pair of cache types, since a
// draft's cache has the same tensor names as its target's and one process may use several pairs.
#pragma once

#include "plugin/host.h"
#include "turboquant.h"

#include <stdatomic.h>

typedef struct {
    host_device device;
    host_device *inner;
    host_buffer_type default_type; // hands out the inner device's buffers, except for caches
    host_buffer_type cache_type;
    char name[32];
    tq_type types[2];   // by side
    atomic_int threads; // as last set on one of its backends
} proxy;

// The name of both buffer types, and so the mark of a buffer that is ours.
const char *proxy_type_name(host_buffer_type *type);

host_backend *backend_create(host_device *device, const char *parameters);
void backend_set_threads(host_backend *backend, int threads);
void backend_set_abort(host_backend *backend, host_abort_function *callback, void *data);
