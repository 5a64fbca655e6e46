// The host as the plug-in finds it at run time: its operation numbers, and its CPU backend.
#pragma once

#include "plugin/ggml_abi.h"
#include "system/runtime.h"

// Operation numbers move between releases, so they are looked up by name.
typedef struct {
    int none, view, reshape, permute, transpose;
    int cont, cpy, concat, mul, div, rms_norm, scale, mul_mat, mul_mat_id, get_rows;
    int rope, set_rows, flash_attention, custom;
} host_operations;

extern host_operations host_ops;

// Says why, if the plug-in cannot serve this host.
abi_verdict host_bind(void);

// One line on standard error, whatever the host's log level.
TQ_PRINTF(1, 2) void say(const char *format, ...);

// The same, and then ends the process. It is for a cache that is lost, or cannot be made: llama.cpp would go on
// without it, and answer wrongly or fail every request while it reports good health.
[[noreturn]] TQ_PRINTF(1, 2) void give_up(const char *format, ...);

static inline bool is_view_op(const host_tensor *node) {
    return node->op == host_ops.none || node->op == host_ops.view || node->op == host_ops.reshape ||
           node->op == host_ops.permute || node->op == host_ops.transpose;
}

static inline bool is_computed(const host_tensor *node) {
    return !is_view_op(node) && (node->flags & HOST_FLAG_COMPUTE) &&
           node->ne[0] * node->ne[1] * node->ne[2] * node->ne[3] > 0;
}

static inline host_tensor *root_of(const host_tensor *tensor) {
    return tensor && tensor->view_src ? tensor->view_src : (host_tensor *)tensor;
}

// nullptr for no tensor, and for one that has no buffer yet.
static inline host_buffer_type *type_of(const host_tensor *tensor) {
    return tensor && root_of(tensor)->buffer ? fields_of(root_of(tensor)->buffer)->buft : nullptr;
}

// A stock CPU backend with a pool of threads. llama.cpp gives its own pool to no other backend.
typedef struct {
    host_backend *backend;
    void *pool;
    int pool_threads;
    int threads;
} cpu_team;

typedef bool host_abort_function(void *data);

bool cpu_team_start(cpu_team *team);
void cpu_team_stop(cpu_team *team);
void cpu_team_set_threads(cpu_team *team, int threads);
void cpu_team_set_abort(cpu_team *team, host_abort_function *callback, void *data);

// A node that makes the CPU backend call `function` on each of its threads.
host_tensor custom_node(host_custom_function *function, void *data);

// Calls `function` on up to `threads` threads, outside any graph.
void run_on_threads(int threads, host_custom_function *function, void *data);
