#include "plugin/self_test.h"

#include "plugin/buffer.h"

#include <stdio.h>

enum { SIZE = 64, CELLS = 512, HEADS = 2, CONTEXT_BYTES = 1 << 20 };

typedef struct {
    float output[HEADS * SIZE];
    tq_half row[SIZE];
    tq_half cleared[SIZE];
    bool packed;
} outcome;

static host_tensor *named(host_tensor *tensor, const char *name) {
    snprintf(tensor->name, sizeof tensor->name, "%s", name);
    return tensor;
}

static void fill(host_tensor *rows, host_tensor *cells, host_tensor *mask) {
    for (int64_t cell = 0; cell < CELLS; cell++) {
        float row[SIZE];
        for (int i = 0; i < SIZE; i++) {
            row[i] = (float)(tq_mix((uint64_t)(cell * SIZE + i)) % 2001) / 1000 - 1;
        }
        const int64_t place = CELLS - 1 - cell;
        const tq_half hidden = cell % 3 ? 0 : TQ_HALF_MINUS_INFINITY;
        ggml.backend_tensor_set(rows, row, (size_t)cell * sizeof row, sizeof row);
        ggml.backend_tensor_set(cells, &place, (size_t)cell * sizeof place, sizeof place);
        ggml.backend_tensor_set(mask, &hidden, (size_t)cell * sizeof hidden, sizeof hidden);
    }
}

static bool run_on(host_device *device, outcome *found) {
    void *contexts[2] = {ggml.init((host_context_params){CONTEXT_BYTES, nullptr, true}),
                         ggml.init((host_context_params){CONTEXT_BYTES, nullptr, true})};
    void *work = contexts[1];
    host_tensor *sides[2] = {named(ggml.new_tensor_4d(contexts[0], HOST_F16, SIZE, CELLS, 1, 1), "cache_k_l0"),
                             named(ggml.new_tensor_4d(contexts[0], HOST_F16, SIZE, CELLS, 1, 1), "cache_v_l0")};
    host_buffer *cache = ggml.backend_alloc_ctx_tensors_from_buft(contexts[0], ggml.backend_dev_buffer_type(device));
    host_tensor *rows = ggml.new_tensor_4d(work, HOST_F32, SIZE, CELLS, 1, 1);
    host_tensor *cells = ggml.new_tensor_4d(work, HOST_I64, CELLS, 1, 1, 1);
    host_tensor *mask = ggml.new_tensor_4d(work, HOST_F16, CELLS, 1, 1, 1);
    host_graph *graph = ggml.new_graph(work);
    for (int side = 0; side < 2; side++) {
        ggml.build_forward_expand(graph, ggml.set_rows(work, sides[side], rows, cells));
    }
    host_tensor *queries = ggml.view_3d(work, rows, SIZE, 1, HEADS, rows->nb[1], rows->nb[1], 0);
    host_tensor *output = ggml.flash_attn_ext(work, queries, sides[0], sides[1], mask, 0.3F, 0, 0);
    ggml.build_forward_expand(graph, output);
    host_buffer *memory = ggml.backend_alloc_ctx_tensors_from_buft(work, ggml.backend_dev_buffer_type(device));
    host_backend *backend = ggml.backend_dev_init(device, nullptr);
    bool ran = cache && memory && backend;
    if (ran) {
        ggml.backend_buffer_clear(cache, 0);
        fill(rows, cells, mask);
        // The second run reads sealed cells.
        ran = ggml.backend_graph_compute(backend, graph) == HOST_SUCCESS;
        graph->nodes[0]->flags = graph->nodes[1]->flags = 0;
        ran &= ggml.backend_graph_compute(backend, graph) == HOST_SUCCESS;
        found->packed = cache_tensor_of(sides[0]) && cache_tensor_of(sides[0])->layer;
        ggml.backend_tensor_get(output, found->output, 0, sizeof found->output);
        ggml.backend_tensor_get(sides[1], found->row, sizeof found->row, sizeof found->row);
        ggml.backend_buffer_clear(cache, 0);
        ggml.backend_tensor_get(sides[1], found->cleared, sizeof found->row, sizeof found->row);
    }
    ggml.backend_free(backend);
    ggml.backend_buffer_free(memory);
    ggml.backend_buffer_free(cache);
    ggml.free(contexts[0]);
    ggml.free(contexts[1]);
    return ran;
}

bool self_test_passes(host_registry *registry) {
    static proxy ours;
    outcome found = {};
    outcome expected = {};
    host_device *cpu = ggml.backend_dev_by_type(HOST_DEVICE_CPU);
    proxy_start(&ours, registry, (type_pair){TQ_Q8_0, TQ_Q8_0}, cpu, true);
    bool agrees = run_on(cpu, &expected) && run_on(&ours.device, &found) && found.packed;
    float largest = 0;
    for (int i = 0; i < HEADS * SIZE; i++) {
        largest = fmaxf(largest, fabsf(expected.output[i]));
        agrees &= fabsf(found.output[i] - expected.output[i]) < 0.02F &&
                  tq_half_to_float(found.cleared[i % SIZE]) == 0 &&
                  fabsf(tq_half_to_float(found.row[i % SIZE]) - tq_half_to_float(expected.row[i % SIZE])) < 0.02F;
    }
    if (!agrees || largest < 0.1F) {
        say("the self-test failed: a packed cache does not give what the host's own does");
        return false;
    }
    return true;
}
