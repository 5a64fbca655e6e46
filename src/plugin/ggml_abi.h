// What the plug-in knows of ggml's binary interface, from llama.cpp b8738 to v1.0.0. ggml does not install the header
// with these tables, so they are declared here; tests/abi_layout.c compares them with several releases' own. Only
// ggml_abi.c knows which of them a host has.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    HOST_DIMS = 4,
    HOST_SOURCES = 10,
    HOST_PARAMS = 16,
    HOST_FLAG_COMPUTE = 16,
    HOST_ALL_THREADS = -1,
};

enum { HOST_F32 = 0, HOST_F16 = 1, HOST_I8 = 24, HOST_I32 = 26, HOST_I64 = 27 };
enum { HOST_OUT_OF_MEMORY = -2, HOST_FAILED = -1, HOST_SUCCESS = 0 };
enum { HOST_DEVICE_CPU, HOST_DEVICE_GPU, HOST_DEVICE_IGPU, HOST_DEVICE_ACCEL };

// Places in the sources and parameters of operations.
enum { ATTEND_Q, ATTEND_K, ATTEND_V, ATTEND_MASK, ATTEND_SINKS, ATTEND_ROWS, ATTEND_SOURCES };
enum { ATTEND_SCALE, ATTEND_ALIBI, ATTEND_SOFTCAP, ATTEND_PRECISION, ATTEND_SPARSITY_HINT, ATTEND_PARAMS };
enum { ROPE_SIZE = 1, ROPE_MODE = 2, ROPE_OFFSET = 15 };
enum { ROPE_MODE_ADJACENT = 0, ROPE_MODE_HALVES = 2 };

typedef struct host_tensor host_tensor;
typedef struct host_buffer host_buffer;
typedef struct host_buffer_type host_buffer_type;
typedef struct host_backend host_backend;
typedef struct host_device host_device;
typedef struct host_registry host_registry;

struct host_tensor {
    int type;
    host_buffer *buffer;
    int64_t ne[HOST_DIMS];
    size_t nb[HOST_DIMS];
    int op;
    int32_t op_params[HOST_PARAMS];
    int32_t flags;
    host_tensor *src[HOST_SOURCES];
    host_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
};

typedef struct {
    int size;
    int n_nodes;
    int n_leafs;
    host_tensor **nodes;
    void *unused[7];
    int order;
    uint64_t uid;
} host_graph;

typedef void host_custom_function(host_tensor *node, int index, int count, void *data);

typedef struct {
    host_custom_function *fun;
    int n_tasks;
    void *userdata;
} host_custom_params;

typedef struct {
    const char *(*get_name)(host_buffer_type *type);
    host_buffer *(*alloc_buffer)(host_buffer_type *type, size_t size);
    void *alloc_buffer_n;
    size_t (*get_alignment)(host_buffer_type *type);
    size_t (*get_max_size)(host_buffer_type *type);
    size_t (*get_alloc_size)(host_buffer_type *type, const host_tensor *tensor);
    size_t (*get_alloc_size_n)(host_buffer_type *type, host_tensor **tensors, int count);
    bool (*is_host)(host_buffer_type *type);
} host_type_table;

// Before ggml 0.26 or 0.27.
typedef struct {
    void *get_name, *alloc_buffer, *get_alignment, *get_max_size, *get_alloc_size, *is_host;
} host_older_type_table;

// Room for either table, the device and a context.
struct host_buffer_type {
    const char *(*get_name)(host_buffer_type *type);
    void *rest[sizeof(host_type_table) / sizeof(void *) + 1];
};

typedef struct {
    void (*free_buffer)(host_buffer *buffer);
    void *(*get_base)(host_buffer *buffer);
    int (*init_tensor)(host_buffer *buffer, host_tensor *tensor);
    void (*memset_tensor)(host_buffer *buffer, host_tensor *tensor, uint8_t value, size_t offset, size_t size);
    void (*set_tensor)(host_buffer *buffer, host_tensor *tensor, const void *data, size_t offset, size_t size);
    void (*get_tensor)(host_buffer *buffer, const host_tensor *tensor, void *data, size_t offset, size_t size);
    void *set_tensor_2d;
    void *get_tensor_2d;
    bool (*cpy_tensor)(host_buffer *buffer, const host_tensor *from, host_tensor *to);
    void (*clear)(host_buffer *buffer, uint8_t value);
    void *reset;
    void (*set_tensor_n)(host_buffer *buffer, host_tensor *const *tensors, const void *const *data,
                         const size_t *offsets, const size_t *sizes, size_t count);
    void (*get_tensor_n)(host_buffer *buffer, const host_tensor *const *tensors, void *const *data,
                         const size_t *offsets, const size_t *sizes, size_t count);
    void *cpy_tensor_n;
} host_buffer_table;

// Before ggml 0.28 or 0.29, it ended after `reset`.
typedef struct {
    void *slots[offsetof(host_buffer_table, set_tensor_n) / sizeof(void *)];
} host_older_buffer_table;

// What follows the table in a buffer.
typedef struct {
    host_buffer_type *buft;
    void *context;
    size_t size;
} host_buffer_fields;

typedef struct {
    host_device *device;
    void *context; // under CUDA and HIP, that runtime's event
} host_event;

struct host_backend {
    const uint8_t (*guid)[16];
    const char *(*get_name)(host_backend *backend);
    void (*free)(host_backend *backend);
    void (*set_tensor_async)(host_backend *backend, host_tensor *tensor, const void *data, size_t offset, size_t size);
    void (*get_tensor_async)(host_backend *backend, const host_tensor *tensor, void *data, size_t offset, size_t size);
    void *strided_copies[2];
    bool (*cpy_tensor_async)(host_backend *source, host_backend *target, const host_tensor *from, host_tensor *to);
    void (*synchronize)(host_backend *backend);
    void *plans[4];
    int (*graph_compute)(host_backend *backend, host_graph *graph);
    void (*event_record)(host_backend *backend, host_event *event);
    void (*event_wait)(host_backend *backend, host_event *event);
    // Older hosts neither pass nor take the last argument, which does no harm when it is only handed on.
    void (*graph_optimize)(host_backend *backend, host_graph *graph, void *parameters);
    host_device *device;
    void *context;
};

typedef struct {
    const char *name;
    const char *description;
    size_t memory_free;
    size_t memory_total;
    int type;
    const char *device_id;
    struct {
        bool async;
        bool host_buffer;
        bool buffer_from_host_ptr;
        bool events;
        bool mmap_support; // in what was padding before ggml 0.20
    } caps;
} host_device_properties;

struct host_device {
    const char *(*get_name)(host_device *device);
    const char *(*get_description)(host_device *device);
    void (*get_memory)(host_device *device, size_t *free, size_t *total);
    int (*get_type)(host_device *device);
    void (*get_props)(host_device *device, host_device_properties *properties);
    host_backend *(*init_backend)(host_device *device, const char *parameters);
    host_buffer_type *(*get_buffer_type)(host_device *device);
    host_buffer_type *(*get_host_buffer_type)(host_device *device);
    host_buffer *(*buffer_from_host_ptr)(host_device *device, void *start, size_t size, size_t largest_tensor);
    bool (*supports_op)(host_device *device, const host_tensor *node);
    bool (*supports_buft)(host_device *device, host_buffer_type *type);
    bool (*offload_op)(host_device *device, const host_tensor *node);
    host_event *(*event_new)(host_device *device);
    void *event_calls[2]; // an event goes to the device that made it
    host_registry *reg;
    void *context;
};

struct host_registry {
    int api_version;
    const char *(*get_name)(host_registry *registry);
    size_t (*get_device_count)(host_registry *registry);
    host_device *(*get_device)(host_registry *registry, size_t index);
    void *(*get_proc_address)(host_registry *registry, const char *name);
    void *context;
};

// Only ggml reads it. This is more room than it needs.
typedef struct {
    uint64_t opaque[128];
} host_pool_params;

typedef struct {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
} host_context_params;

// The public functions that we call, without their "ggml_". They are looked up when the plug-in loads.
#define HOST_FUNCTIONS(X)                                                                                              \
    X(const char *, version, void)                                                                                     \
    X(const char *, op_name, int)                                                                                      \
    X(const char *, type_name, int)                                                                                    \
    X(size_t, nbytes, const host_tensor *)                                                                             \
    X(void, threadpool_params_init, host_pool_params *, int)                                                           \
    X(size_t, backend_dev_count, void)                                                                                 \
    X(host_device *, backend_dev_get, size_t)                                                                          \
    X(host_device *, backend_dev_by_type, int)                                                                         \
    X(const char *, backend_dev_name, host_device *)                                                                   \
    X(int, backend_dev_type, host_device *)                                                                            \
    X(void, backend_dev_get_props, host_device *, host_device_properties *)                                            \
    X(void, backend_dev_memory, host_device *, size_t *, size_t *)                                                     \
    X(host_registry *, backend_dev_backend_reg, host_device *)                                                         \
    X(host_backend *, backend_dev_init, host_device *, const char *)                                                   \
    X(host_buffer_type *, backend_dev_buffer_type, host_device *)                                                      \
    X(host_buffer_type *, backend_dev_host_buffer_type, host_device *)                                                 \
    X(host_buffer *, backend_dev_buffer_from_host_ptr, host_device *, void *, size_t, size_t)                          \
    X(bool, backend_dev_supports_op, host_device *, const host_tensor *)                                               \
    X(bool, backend_dev_supports_buft, host_device *, host_buffer_type *)                                              \
    X(bool, backend_dev_offload_op, host_device *, const host_tensor *)                                                \
    X(const char *, backend_reg_name, host_registry *)                                                                 \
    X(void *, backend_reg_get_proc_address, host_registry *, const char *)                                             \
    X(host_buffer_type *, backend_cpu_buffer_type, void)                                                               \
    X(host_device *, backend_buft_get_device, host_buffer_type *)                                                      \
    X(host_buffer *, backend_buft_alloc_buffer, host_buffer_type *, size_t)                                            \
    X(size_t, backend_buft_get_alignment, host_buffer_type *)                                                          \
    X(size_t, backend_buft_get_max_size, host_buffer_type *)                                                           \
    X(size_t, backend_buft_get_alloc_size, host_buffer_type *, const host_tensor *)                                    \
    X(bool, backend_buft_is_host, host_buffer_type *)                                                                  \
    X(host_buffer_type *, backend_buffer_get_type, host_buffer *)                                                      \
    X(void *, backend_buffer_get_base, host_buffer *)                                                                  \
    X(int, backend_buffer_init_tensor, host_buffer *, host_tensor *)                                                   \
    X(void, backend_buffer_clear, host_buffer *, uint8_t)                                                              \
    X(void, backend_buffer_free, host_buffer *)                                                                        \
    X(void, backend_tensor_get, const host_tensor *, void *, size_t, size_t)                                           \
    X(void, backend_tensor_set, host_tensor *, const void *, size_t, size_t)                                           \
    X(void, backend_tensor_get_async, host_backend *, const host_tensor *, void *, size_t, size_t)                     \
    X(void, backend_tensor_set_async, host_backend *, host_tensor *, const void *, size_t, size_t)                     \
    X(host_device *, backend_get_device, host_backend *)                                                               \
    X(int, backend_graph_compute, host_backend *, host_graph *)                                                        \
    X(int, backend_graph_compute_async, host_backend *, host_graph *)                                                  \
    X(void, backend_synchronize, host_backend *)                                                                       \
    X(void, backend_free, host_backend *)                                                                              \
    X(host_event *, backend_event_new, host_device *)                                                                  \
    X(void, backend_event_free, host_event *)                                                                          \
    X(void, backend_event_record, host_event *, host_backend *)                                                        \
    X(void, backend_event_wait, host_backend *, host_event *)                                                          \
    X(void *, init, host_context_params)                                                                               \
    X(void, free, void *)                                                                                              \
    X(host_tensor *, new_tensor_4d, void *, int, int64_t, int64_t, int64_t, int64_t)                                   \
    X(host_tensor *, scale, void *, host_tensor *, float)                                                              \
    X(host_tensor *, view_3d, void *, host_tensor *, int64_t, int64_t, int64_t, size_t, size_t, size_t)                \
    X(host_tensor *, set_rows, void *, host_tensor *, host_tensor *, host_tensor *)                                    \
    X(host_tensor *, flash_attn_ext, void *, host_tensor *, host_tensor *, host_tensor *, host_tensor *, float, float, \
      float)                                                                                                           \
    X(host_graph *, new_graph, void *)                                                                                 \
    X(void, build_forward_expand, host_graph *, host_tensor *)                                                         \
    X(host_buffer *, backend_alloc_ctx_tensors_from_buft, void *, host_buffer_type *)

#define HOST_DECLARE(result, name, ...) result (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
typedef struct {
    HOST_FUNCTIONS(HOST_DECLARE)
} host_functions;

extern host_functions ggml;

typedef struct {
    const char *name; // the first llama.cpp that had it
    int api_version;
    size_t type_table_bytes;
    size_t buffer_table_bytes;
} host_layout;

extern host_layout abi;

typedef enum { ABI_REFUSED, ABI_KNOWN, ABI_NEWER } abi_verdict;

// Finds the functions and the layout. A newer host has the newest layout as far as a probe can tell. `why` gets the
// cause of a refusal.
abi_verdict abi_bind(char *why, size_t size);

void abi_make_buffer_type(host_buffer_type *type, host_type_table table, host_device *device);
host_buffer *abi_make_buffer(host_buffer_type *type, host_buffer_table table, void *context, size_t size);

static inline const host_buffer_fields *fields_of(const host_buffer *buffer) {
    return (const host_buffer_fields *)((const char *)buffer + abi.buffer_table_bytes);
}
