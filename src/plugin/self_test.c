#include "plugin/self_test.h"

#include "plugin/buffer.h"

enum { SIZE = 128, KV_HEADS = 2, HEADS = 8, CELLS = 512, PROMPT = 384, CONTEXT_BYTES = 1 << 20 };
enum { KEY_ROW = KV_HEADS * SIZE, QUERY_ROW = HEADS * SIZE };

typedef struct {
    float outputs[2][QUERY_ROW]; // of the prompt's last token, and of the token after it
    tq_half row[KEY_ROW];
    tq_half cleared[KEY_ROW];
    bool packed;
} outcome;

// One layer of a model. Stock operations make its rows and take its output, so a fault of ordering shows.
typedef struct {
    host_tensor *inputs[3]; // keys, values and queries
    host_tensor *cells;
    host_tensor *mask;
    host_tensor *output;
    host_graph *graph;
} batch;

static host_tensor *new_side(void *context, const char *name) {
    host_tensor *side = ggml.new_tensor_4d(context, HOST_F16, KEY_ROW, CELLS, 1, 1);
    strncpy(side->name, name, sizeof side->name - 1);
    return side;
}

static host_tensor *by_heads(void *context, host_tensor *rows) {
    return ggml.view_3d(context, rows, SIZE, rows->ne[1], rows->ne[0] / SIZE, rows->nb[1], SIZE * rows->nb[0], 0);
}

static batch make_batch(void *context, host_tensor *sides[2], int tokens) {
    batch made = {.cells = ggml.new_tensor_4d(context, HOST_I64, tokens, 1, 1, 1),
                  .mask = ggml.new_tensor_4d(context, HOST_F16, CELLS, tokens, 1, 1),
                  .graph = ggml.new_graph(context)};
    host_tensor *rows[3];
    for (int i = 0; i < 3; i++) {
        made.inputs[i] = ggml.new_tensor_4d(context, HOST_F32, i < 2 ? KEY_ROW : QUERY_ROW, tokens, 1, 1);
        rows[i] = ggml.scale(context, made.inputs[i], 0.001F);
        ggml.build_forward_expand(made.graph, rows[i]);
    }
    for (int side = 0; side < 2; side++) {
        ggml.build_forward_expand(made.graph, ggml.set_rows(context, sides[side], rows[side], made.cells));
    }
    host_tensor *attention = ggml.flash_attn_ext(context, by_heads(context, rows[2]), by_heads(context, sides[0]),
                                                 by_heads(context, sides[1]), made.mask, 0.5F, 0, 0);
    made.output = ggml.scale(context, attention, 2);
    ggml.build_forward_expand(made.graph, made.output);
    return made;
}

// Tokens fill the cells from the last one down, and each sees itself and two in three of those before it.
static void fill(const batch *work, int first_token) {
    for (int i = 0; i < work->cells->ne[0]; i++) {
        const int token = first_token + i;
        for (int input = 0; input < 3; input++) {
            float row[QUERY_ROW];
            for (int k = 0; k < QUERY_ROW; k++) {
                row[k] = (float)(tq_mix((uint64_t)(3 * token + input) * QUERY_ROW + (uint64_t)k) % 2001) - 1000;
            }
            ggml.backend_tensor_set(work->inputs[input], row, (size_t)i * work->inputs[input]->nb[1],
                                    work->inputs[input]->nb[1]);
        }
        tq_half mask[CELLS];
        for (int other = 0; other < CELLS; other++) {
            mask[CELLS - 1 - other] = other == token || (other < token && other % 3) ? 0 : TQ_HALF_MINUS_INFINITY;
        }
        const int64_t cell = CELLS - 1 - token;
        ggml.backend_tensor_set(work->cells, &cell, (size_t)i * sizeof cell, sizeof cell);
        ggml.backend_tensor_set(work->mask, mask, (size_t)i * sizeof mask, sizeof mask);
    }
}

static bool run_on(host_device *device, outcome *found) {
    void *contexts[2] = {ggml.init((host_context_params){CONTEXT_BYTES, nullptr, true}),
                         ggml.init((host_context_params){CONTEXT_BYTES, nullptr, true})};
    host_tensor *sides[2] = {new_side(contexts[0], "cache_k_l0"), new_side(contexts[0], "cache_v_l0")};
    host_buffer *cache = ggml.backend_alloc_ctx_tensors_from_buft(contexts[0], ggml.backend_dev_buffer_type(device));
    const batch batches[2] = {make_batch(contexts[1], sides, PROMPT), make_batch(contexts[1], sides, 1)};
    host_buffer *memory = ggml.backend_alloc_ctx_tensors_from_buft(contexts[1], ggml.backend_dev_buffer_type(device));
    host_backend *backend = ggml.backend_dev_init(device, nullptr);
    bool ran = cache && memory && backend;
    if (ran) {
        ggml.backend_buffer_clear(cache, 0);
        // The second batch reads sealed cells.
        for (int i = 0; i < 2; i++) {
            fill(&batches[i], i * PROMPT);
            ran &= ggml.backend_graph_compute(backend, batches[i].graph) == HOST_SUCCESS;
            ggml.backend_tensor_get(batches[i].output, found->outputs[i],
                                    ggml.nbytes(batches[i].output) - sizeof found->outputs[i],
                                    sizeof found->outputs[i]);
        }
        found->packed = cache_tensor_of(sides[0]) && cache_tensor_of(sides[0])->layer;
        ggml.backend_tensor_get(sides[1], found->row, PROMPT * sizeof found->row, sizeof found->row);
        ggml.backend_buffer_clear(cache, 0);
        ggml.backend_tensor_get(sides[1], found->cleared, PROMPT * sizeof found->row, sizeof found->row);
    } else {
        say("the self-test failed: %s has no memory for it", ggml.backend_dev_name(device));
    }
    ggml.backend_free(backend);
    ggml.backend_buffer_free(memory);
    ggml.backend_buffer_free(cache);
    ggml.free(contexts[0]);
    ggml.free(contexts[1]);
    return ran;
}

// Bytes round a row by about 0.5% of its size, and so a score of 2 by 0.01. Stock sums values in f16, which adds 1%.
static bool agree(const outcome *found, const outcome *expected) {
    bool agrees = found->packed;
    for (int step = 0; step < 2; step++) {
        double error = 0;
        double energy = 0;
        for (int i = 0; i < QUERY_ROW; i++) {
            error += pow(found->outputs[step][i] - expected->outputs[step][i], 2);
            energy += pow(expected->outputs[step][i], 2);
        }
        agrees &= error < 0.05 * 0.05 * energy;
    }
    for (int i = 0; i < KEY_ROW; i++) {
        agrees &= tq_half_to_float(found->cleared[i]) == 0 &&
                  fabsf(tq_half_to_float(found->row[i]) - tq_half_to_float(expected->row[i])) < 0.02F;
    }
    return agrees;
}

bool self_test_passes(host_registry *registry, const char *device_name) {
    static proxy ours;
    static outcome found;
    static outcome expected;
    host_device *cpu = ggml.backend_dev_by_type(HOST_DEVICE_CPU);
    host_device *stock = cpu;
    for (size_t i = 0; i < ggml.backend_dev_count(); i++) {
        if (strcmp(ggml.backend_dev_name(ggml.backend_dev_get(i)), device_name) == 0) {
            stock = ggml.backend_dev_get(i);
        }
    }
    proxy_start(&ours, registry, (type_pair){TQ_Q8_0, TQ_Q8_0}, stock, stock == cpu);
    if (!run_on(cpu, &expected) || !run_on(&ours.device, &found)) {
        return false;
    }
    if (!agree(&found, &expected)) {
        say("the self-test failed: a packed cache does not give what the host's own does");
        return false;
    }
    return true;
}
