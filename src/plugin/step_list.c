#include "plugin/step_list.h"

#include "cpu/engines.h"
#include "plugin/weights.h"

#include <stdlib.h>

enum {
    STEPS_PER_NODE = 4,   // the most that replace one node
    ROWS_FOR_THREADS = 16 // a smaller write is not worth a second barrier
};

bool arena_fit(arena *store, size_t bytes) {
    if (bytes > store->bytes) {
        free(store->items);
        store->items = malloc(bytes);
        store->bytes = store->items ? bytes : 0;
    }
    return bytes <= store->bytes;
}

bool step_list_start(step_list *list, const char *engine) {
    list->context.engine = tq_level_find(tq_level_find(engine) ? engine : "cpu");
    bool ready = cpu_team_start(&list->team);
    for (int i = 0; i < MASKS; i++) {
        ready &= tq_mask_create(&list->masks[i].mask) == TQ_OK;
    }
    if (ready) {
        cpu_team_set_threads(&list->team, 1);
    }
    return ready;
}

void step_list_stop(step_list *list) {
    cpu_team_stop(&list->team);
    tq_workspace_destroy(list->context.workspace);
    for (int i = 0; i < MASKS; i++) {
        tq_mask_destroy(list->masks[i].mask);
    }
    free(list->nodes.items);
    free(list->steps.items);
    free(list->probes.items);
    free(list->weight_scratch.items);
}

static void empty(step_list *list) {
    list->graph.n_nodes = 0;
    list->next_step = list->steps.items;
    list->next_probe = list->probes.items;
    list->prepared = nullptr;
}

bool step_list_begin(step_list *list, const host_graph *graph, graph_review review) {
    step_context *context = &list->context;
    if (context->workspace_threads < list->team.threads) {
        tq_workspace_destroy(context->workspace);
        context->workspace = nullptr;
        const tq_status status = tq_workspace_create(list->team.threads, &context->workspace);
        context->workspace_threads = status == TQ_OK ? list->team.threads : 0;
    }
    const size_t steps = (size_t)(review.cache_nodes + review.weight_nodes) * STEPS_PER_NODE;
    const bool fits = context->workspace && arena_fit(&list->steps, steps * sizeof(step)) &&
                      arena_fit(&list->nodes, ((size_t)graph->n_nodes + steps) * sizeof(host_tensor *)) &&
                      arena_fit(&list->probes, (size_t)review.shifts * sizeof(rope_probe)) &&
                      arena_fit(&list->weight_scratch, review.weight_scratch_bytes);
    context->weight_scratch = list->weight_scratch.items;
    // The copy keeps the use counts that ggml's fusions look up, but is not the same graph to its caches.
    list->graph = *graph;
    list->graph.nodes = list->nodes.items;
    list->graph.uid = 0;
    list->unsealed = nullptr;
    empty(list);
    return fits;
}

int step_list_run(step_list *list) {
    const int result =
        list->graph.n_nodes > 0 ? ggml.backend_graph_compute(list->team.backend, &list->graph) : HOST_SUCCESS;
    empty(list);
    return result;
}

void add_node(step_list *list, host_tensor *node) {
    list->graph.nodes[list->graph.n_nodes++] = node;
}

static step *add_step(step_list *list, host_custom_function *run, packed_layer *layer, const host_tensor *original) {
    step *made = list->next_step++;
    *made = (step){.node = custom_node(run, made), .context = &list->context, .layer = layer, .original = original};
    add_node(list, &made->node);
    return made;
}

void add_seal(step_list *list) {
    if (list->unsealed) {
        add_step(list, run_seal, nullptr, nullptr)->unsealed = list->unsealed;
        list->unsealed = nullptr;
    }
}

void add_write(step_list *list, const host_tensor *node) {
    const cache_tensor *entry = cache_tensor_of(node);
    const bool threaded = node->src[0]->ne[1] >= ROWS_FOR_THREADS;
    if (threaded || list->unsealed == entry->layer) {
        add_seal(list);
    }
    step *claim = add_step(list, threaded ? run_claim : run_claim_and_write, entry->layer, node);
    claim->side = entry->side;
    claim->unsealed = list->unsealed;
    list->unsealed = nullptr;
    if (threaded) {
        add_step(list, run_write, entry->layer, node)->side = entry->side;
    }
}

// Memory is reused within a graph, so masks are the same only if their tensors are.
static bool same_mask(const mask_slot *slot, const host_tensor *node) {
    const tq_mask_source source = mask_source_of(node);
    return slot->values == node->src[ATTEND_MASK] && slot->cells == node->src[ATTEND_ROWS] &&
           slot->source.slices == source.slices && slot->source.tokens == source.tokens &&
           slot->source.columns == source.columns && slot->source.first_cell == source.first_cell &&
           slot->source.slice_cells == source.slice_cells;
}

int find_mask(step_list *list, const host_tensor *node, bool *is_new) {
    *is_new = false;
    for (int i = 0; i < MASKS && i < list->masks_loaded; i++) {
        if (same_mask(&list->masks[i], node)) {
            return i;
        }
    }
    const int place = list->masks_loaded++ % MASKS;
    list->masks[place] =
        (mask_slot){list->masks[place].mask, node->src[ATTEND_MASK], node->src[ATTEND_ROWS], mask_source_of(node)};
    *is_new = true;
    return place;
}

void add_mask(step_list *list, int mask, const host_tensor *node, const uint64_t *column_bits) {
    step *begin = add_step(list, run_mask_begin, nullptr, node);
    begin->mask = list->masks[mask].mask;
    begin->column_bits = column_bits;
    add_step(list, run_mask_load, nullptr, node)->mask = list->masks[mask].mask;
}

// Layers that share a cache all see this batch in the window, since it is sealed after the last of them.
void add_attention(step_list *list, const host_tensor *node, int mask, bool is_last_reader) {
    packed_layer *layer = layer_of(node->src[ATTEND_K]);
    add_seal(list);
    step *attend = add_step(list, run_attend, layer, node);
    attend->mask = list->masks[mask].mask;
    atomic_init(&attend->workers_done, 0);
    list->unsealed = is_last_reader ? layer : nullptr;
}

void add_shift(step_list *list, shift_match match) {
    add_seal(list);
    rope_probe *probe = list->next_probe++;
    rope_probe_prepare(probe, match.rope);
    add_node(list, &probe->node);
    step *shift = add_step(list, run_shift, match.keys->layer, nullptr);
    shift->shift = match;
    shift->probe = probe;
}

void add_weights(step_list *list, const host_tensor *node) {
    release_spare_pages(node);
    if (node->op == host_ops.get_rows) {
        add_step(list, run_look_up, nullptr, node);
        return;
    }
    if (!shares_inputs(node, list->prepared)) {
        add_step(list, run_prepare_inputs, nullptr, node);
        list->prepared = node;
    }
    atomic_init(&add_step(list, run_product, nullptr, node)->next_chunk, 0);
}
