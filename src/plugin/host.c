#include "plugin/host.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LATER_OPERATION "GLU"
enum { MOST_OPERATIONS = 256 };

host_operations host_ops;

static void say_line(const char *format, va_list arguments) {
    char line[1024];
    vsnprintf(line, sizeof line, format, arguments);
    fprintf(stderr, "turboquant: %s\n", line);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_line(format, arguments);
    va_end(arguments);
}

void give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_line(format, arguments);
    va_end(arguments);
    // Other threads are still at work, so the program's destructors must not run.
    fflush(nullptr);
    _Exit(EXIT_FAILURE);
}

// Returns the name of one that is missing, or nullptr.
static const char *find_operations(void) {
    const struct {
        const char *name;
        int *number;
    } wanted[] = {
        {"NONE", &host_ops.none},
        {"VIEW", &host_ops.view},
        {"RESHAPE", &host_ops.reshape},
        {"PERMUTE", &host_ops.permute},
        {"TRANSPOSE", &host_ops.transpose},
        {"CONT", &host_ops.cont},
        {"CPY", &host_ops.cpy},
        {"CONCAT", &host_ops.concat},
        {"MUL", &host_ops.mul},
        {"DIV", &host_ops.div},
        {"RMS_NORM", &host_ops.rms_norm},
        {"SCALE", &host_ops.scale},
        {"MUL_MAT", &host_ops.mul_mat},
        {"ROPE", &host_ops.rope},
        {"SET_ROWS", &host_ops.set_rows},
        {"FLASH_ATTN_EXT", &host_ops.flash_attention},
        {"CUSTOM", &host_ops.custom},
        {"MUL_MAT_ID", &host_ops.mul_mat_id},
        {"GET_ROWS", &host_ops.get_rows},
    };
    enum { WANTED = sizeof wanted / sizeof *wanted };
    bool found[WANTED] = {false};
    // ggml_op_name checks no bounds, and nothing tells the count. CUSTOM follows all others that we need, so the
    // search ends there, or at a later name that every supported release has.
    const char *name = "";
    for (int op = 0; op < MOST_OPERATIONS && strcmp(name, "CUSTOM") != 0 && strcmp(name, LATER_OPERATION) != 0; op++) {
        name = ggml.op_name(op);
        for (size_t i = 0; i < WANTED; i++) {
            if (strcmp(name, wanted[i].name) == 0) {
                *wanted[i].number = op;
                found[i] = true;
            }
        }
    }
    for (size_t i = 0; i < WANTED; i++) {
        if (!found[i]) {
            return wanted[i].name;
        }
    }
    return nullptr;
}

abi_verdict host_bind(void) {
    char why[256];
    const abi_verdict verdict = abi_bind(why, sizeof why);
    if (verdict == ABI_REFUSED) {
        say("%s", why);
        return verdict;
    }
    const char *missing = find_operations();
    if (missing) {
        say("its ggml has no operation %s", missing);
        return ABI_REFUSED;
    }
    return verdict;
}

static void *cpu_function(const char *name) {
    return ggml.backend_reg_get_proc_address(ggml.backend_dev_backend_reg(ggml.backend_dev_by_type(HOST_DEVICE_CPU)),
                                             name);
}

bool cpu_team_start(cpu_team *team) {
    *team = (cpu_team){.backend = ggml.backend_dev_init(ggml.backend_dev_by_type(HOST_DEVICE_CPU), nullptr)};
    return team->backend != nullptr;
}

static void replace_pool(cpu_team *team, void *pool) {
    ((void (*)(host_backend *, void *))cpu_function("ggml_backend_cpu_set_threadpool"))(team->backend, pool);
    if (team->pool) {
        ((void (*)(void *))cpu_function("ggml_threadpool_free"))(team->pool);
    }
    team->pool = pool;
}

void cpu_team_stop(cpu_team *team) {
    if (team->backend) {
        replace_pool(team, nullptr);
        ggml.backend_free(team->backend);
    }
}

void cpu_team_set_threads(cpu_team *team, int threads) {
    if (threads == team->threads || threads < 1) {
        return;
    }
    if (threads > team->pool_threads) {
        host_pool_params params;
        ggml.threadpool_params_init(&params, threads);
        replace_pool(team, ((void *(*)(host_pool_params *))cpu_function("ggml_threadpool_new"))(&params));
        team->pool_threads = threads;
    }
    ((void (*)(host_backend *, int))cpu_function("ggml_backend_set_n_threads"))(team->backend, threads);
    team->threads = threads;
}

void cpu_team_set_abort(cpu_team *team, host_abort_function *callback, void *data) {
    typedef void setter(host_backend *, host_abort_function *, void *);
    ((setter *)cpu_function("ggml_backend_set_abort_callback"))(team->backend, callback, data);
}

host_tensor custom_node(host_custom_function *function, void *data) {
    host_tensor node = {.op = host_ops.custom, .ne = {1, 1, 1, 1}, .flags = HOST_FLAG_COMPUTE};
    const host_custom_params params = {function, HOST_ALL_THREADS, data};
    memcpy(node.op_params, &params, sizeof params);
    return node;
}

void run_on_threads(int threads, host_custom_function *function, void *data) {
    cpu_team team;
    if (threads < 2 || !cpu_team_start(&team)) {
        function(nullptr, 0, 1, data);
        return;
    }
    host_tensor node = custom_node(function, data);
    host_tensor *nodes[] = {&node};
    host_graph graph = {.size = 1, .n_nodes = 1, .nodes = nodes};
    cpu_team_set_threads(&team, threads);
    ggml.backend_graph_compute(team.backend, &graph);
    cpu_team_stop(&team);
}
