// Compiles only if the plug-in's own declarations match a llama.cpp's headers. The build checks the pinned one, and
// tests/host/test_hosts.py older ones, for which it sets the layout: 0, 1 or 2, from the oldest.
#include "plugin/ggml_abi.h"

#include "ggml-backend-impl.h"
#include "ggml-cpu-impl.h"
#include "ggml-impl.h"

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours " differs from " #theirs)
#define SAME_SIZE(ours, theirs) SAME(sizeof(ours), sizeof(struct theirs))
#define FIELD(ours, theirs, name) SAME(offsetof(ours, name), offsetof(struct theirs, name))
#define SLOT(ours, theirs, name) SAME(offsetof(ours, name), offsetof(struct theirs, iface.name))

#ifndef LAYOUT
#define LAYOUT 2
#endif

SAME(LAYOUT == 0 ? 2 : 3, GGML_BACKEND_API_VERSION);
SAME(HOST_FLAG_COMPUTE, GGML_TENSOR_FLAG_COMPUTE);
SAME(HOST_ALL_THREADS, GGML_N_TASKS_MAX);
SAME(HOST_F32, GGML_TYPE_F32);
SAME(HOST_F16, GGML_TYPE_F16);
SAME(HOST_I8, GGML_TYPE_I8);
SAME(HOST_I32, GGML_TYPE_I32);
SAME(HOST_I64, GGML_TYPE_I64);
SAME(HOST_OUT_OF_MEMORY, GGML_STATUS_ALLOC_FAILED);
SAME(HOST_FAILED, GGML_STATUS_FAILED);
SAME(HOST_DEVICE_GPU, GGML_BACKEND_DEVICE_TYPE_GPU);
SAME(HOST_DEVICE_IGPU, GGML_BACKEND_DEVICE_TYPE_IGPU);
SAME(HOST_DEVICE_ACCEL, GGML_BACKEND_DEVICE_TYPE_ACCEL);
SAME(ROPE_MODE_HALVES, GGML_ROPE_TYPE_NEOX);
static_assert(sizeof(host_pool_params) >= sizeof(struct ggml_threadpool_params), "the pool's parameters need room");

SAME_SIZE(host_tensor, ggml_tensor);
FIELD(host_tensor, ggml_tensor, ne);
FIELD(host_tensor, ggml_tensor, op);
FIELD(host_tensor, ggml_tensor, flags);
FIELD(host_tensor, ggml_tensor, src);
FIELD(host_tensor, ggml_tensor, view_src);
FIELD(host_tensor, ggml_tensor, data);
FIELD(host_tensor, ggml_tensor, extra);

SAME_SIZE(host_graph, ggml_cgraph);
FIELD(host_graph, ggml_cgraph, n_nodes);
FIELD(host_graph, ggml_cgraph, nodes);
FIELD(host_graph, ggml_cgraph, uid);

SAME_SIZE(host_custom_params, ggml_custom_op_params);
FIELD(host_custom_params, ggml_custom_op_params, userdata);

SAME_SIZE(host_context_params, ggml_init_params);
FIELD(host_context_params, ggml_init_params, no_alloc);

#if LAYOUT == 0
typedef host_older_type_table type_table;
#else
typedef host_type_table type_table;
FIELD(type_table, ggml_backend_buffer_type_i, get_alloc_size_n);
#endif
SAME(sizeof(type_table), offsetof(struct ggml_backend_buffer_type, device));
static_assert(sizeof(host_buffer_type) >= sizeof(struct ggml_backend_buffer_type), "a buffer type needs room");
FIELD(type_table, ggml_backend_buffer_type_i, alloc_buffer);
FIELD(type_table, ggml_backend_buffer_type_i, get_alignment);
FIELD(type_table, ggml_backend_buffer_type_i, get_max_size);
FIELD(type_table, ggml_backend_buffer_type_i, get_alloc_size);
FIELD(type_table, ggml_backend_buffer_type_i, is_host);

#if LAYOUT == 2
SAME_SIZE(host_buffer_table, ggml_backend_buffer_i);
FIELD(host_buffer_table, ggml_backend_buffer_i, set_tensor_n);
FIELD(host_buffer_table, ggml_backend_buffer_i, get_tensor_n);
#else
SAME_SIZE(host_older_buffer_table, ggml_backend_buffer_i);
#endif
FIELD(host_buffer_table, ggml_backend_buffer_i, init_tensor);
FIELD(host_buffer_table, ggml_backend_buffer_i, memset_tensor);
FIELD(host_buffer_table, ggml_backend_buffer_i, set_tensor);
FIELD(host_buffer_table, ggml_backend_buffer_i, get_tensor);
FIELD(host_buffer_table, ggml_backend_buffer_i, cpy_tensor);
FIELD(host_buffer_table, ggml_backend_buffer_i, clear);
SAME(sizeof(struct ggml_backend_buffer_i) + offsetof(host_buffer_fields, context),
     offsetof(struct ggml_backend_buffer, context));

SAME_SIZE(host_event, ggml_backend_event);
FIELD(host_event, ggml_backend_event, context);

SAME_SIZE(host_backend, ggml_backend);
SLOT(host_backend, ggml_backend, free);
SLOT(host_backend, ggml_backend, set_tensor_async);
SLOT(host_backend, ggml_backend, get_tensor_async);
SLOT(host_backend, ggml_backend, cpy_tensor_async);
SLOT(host_backend, ggml_backend, synchronize);
SLOT(host_backend, ggml_backend, graph_compute);
SLOT(host_backend, ggml_backend, event_record);
SLOT(host_backend, ggml_backend, event_wait);
SLOT(host_backend, ggml_backend, graph_optimize);

SAME_SIZE(host_device_properties, ggml_backend_dev_props);
FIELD(host_device_properties, ggml_backend_dev_props, type);
FIELD(host_device_properties, ggml_backend_dev_props, device_id);
FIELD(host_device_properties, ggml_backend_dev_props, caps.events);
#if LAYOUT > 0
FIELD(host_device_properties, ggml_backend_dev_props, caps.mmap_support);
#endif

SAME_SIZE(host_device, ggml_backend_device);
SLOT(host_device, ggml_backend_device, get_props);
SLOT(host_device, ggml_backend_device, init_backend);
SLOT(host_device, ggml_backend_device, get_buffer_type);
SLOT(host_device, ggml_backend_device, get_host_buffer_type);
SLOT(host_device, ggml_backend_device, buffer_from_host_ptr);
SLOT(host_device, ggml_backend_device, supports_op);
SLOT(host_device, ggml_backend_device, supports_buft);
SLOT(host_device, ggml_backend_device, offload_op);
SLOT(host_device, ggml_backend_device, event_new);

SAME_SIZE(host_registry, ggml_backend_reg);
SLOT(host_registry, ggml_backend_reg, get_device);
SLOT(host_registry, ggml_backend_reg, get_proc_address);
