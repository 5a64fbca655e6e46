// What the plug-in knows of ggml's binary interface, as of ggml 1.0 (backend API 3). ggml does not install the header
// with these tables, so they are declared here; tests/abi_layout.c compares them with the pinned host's.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    HOST_API_VERSION = 3,
    HOST_DIMS = 4,
    HOST_SOURCES = 10,
    HOST_PARAMS = 16,
    HOST_FLAG_COMPUTE = 16,
    HOST_ALL_THREADS = -1,
};

enum { HOST_F32 = 0, HOST_F16 = 1, HOST_I32 = 26, HOST_I64 = 27 };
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

struct host_buffer_type {
    const char *(*get_name)(host_buffer_type *type);
    host_buffer *(*alloc_buffer)(host_buffer_type *type, size_t size);
    host_buffer *(*alloc_buffer_n)(host_buffer_type *type, host_tensor **tensors, int count);
    size_t (*get_alignment)(host_buffer_type *type);
    void *get_max_size;
    void *get_alloc_size;
    size_t (*get_alloc_size_n)(host_buffer_type *type, host_tensor **tensors, int count);
    bool (*is_host)(host_buffer_type *type);
    host_device *device;
    void *context;
};

typedef struct {
    void (*free_buffer)(host_buffer *buffer);
    void *(*get_base)(host_buffer *buffer);
    int (*init_tensor)(host_buffer *buffer, host_tensor *tensor);
    void *memset_tensor;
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

struct host_buffer {
    host_buffer_table iface;
    host_buffer_type *buft;
    void *context;
    size_t size;
    int usage;
};

struct host_backend {
    const uint8_t (*guid)[16];
    const char *(*get_name)(host_backend *backend);
    void (*free)(host_backend *backend);
    void *asynchronous[6];
    void *plans[4];
    int (*graph_compute)(host_backend *backend, host_graph *graph);
    void *events[2];
    void *graph_optimize;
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
        bool mmap_support;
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
    void *get_host_buffer_type;
    void *buffer_from_host_ptr;
    bool (*supports_op)(host_device *device, const host_tensor *node);
    bool (*supports_buft)(host_device *device, host_buffer_type *type);
    void *offload_op;
    void *events[3];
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

#ifndef TQ_ABI_TYPES_ONLY
const char *ggml_version(void);
const char *ggml_op_name(int op);
const char *ggml_type_name(int type);
size_t ggml_nbytes(const host_tensor *tensor);
void ggml_threadpool_params_init(host_pool_params *params, int threads);

size_t ggml_backend_dev_count(void);
host_device *ggml_backend_dev_get(size_t index);
host_device *ggml_backend_dev_by_type(int type);
int ggml_backend_dev_type(host_device *device);
const char *ggml_backend_dev_name(host_device *device);
void ggml_backend_dev_memory(host_device *device, size_t *free, size_t *total);
host_registry *ggml_backend_dev_backend_reg(host_device *device);
host_backend *ggml_backend_dev_init(host_device *device, const char *parameters);
host_buffer_type *ggml_backend_dev_buffer_type(host_device *device);
bool ggml_backend_dev_supports_op(host_device *device, const host_tensor *node);
bool ggml_backend_dev_supports_buft(host_device *device, host_buffer_type *type);
void *ggml_backend_reg_get_proc_address(host_registry *registry, const char *name);
host_registry *ggml_backend_load(const char *path);

host_buffer *ggml_backend_buft_alloc_buffer(host_buffer_type *type, size_t size);
host_buffer *ggml_backend_buft_alloc_buffer_n(host_buffer_type *type, host_tensor **tensors, int count);
size_t ggml_backend_buft_get_alignment(host_buffer_type *type);
host_buffer *ggml_backend_buffer_init(host_buffer_type *type, host_buffer_table table, void *context, size_t size);
void ggml_backend_tensor_get(const host_tensor *tensor, void *data, size_t offset, size_t size);

int ggml_backend_graph_compute(host_backend *backend, host_graph *graph);
void ggml_backend_free(host_backend *backend);
#endif
