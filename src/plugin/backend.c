// Runs a graph: one call of the stock CPU backend, on a copy of the node list in which our steps replace the nodes
// that touch a packed cache or TQ weights.
#include "cache/engine.h"
#include "plugin/review.h"
#include "plugin/weights.h"
#include "settings/settings.h"

#include <stdlib.h>
#include <string.h>

enum {
    MASKS = 4,            // that one graph keeps at a time; models use one or two
    STEPS_PER_NODE = 4,   // the most that replace one node
    ROWS_FOR_THREADS = 16 // a smaller write is not worth a second barrier
};

// A growing array that is reused from graph to graph.
typedef struct {
    void *items;
    size_t bytes;
} arena;

typedef struct {
    host_backend backend;
    cpu_team team;
    step_context context;
    tq_mask *masks[MASKS];
    arena nodes;
    arena steps;
    arena probes;
    arena weight_scratch;
} proxy_backend;

// The graph being put together.
typedef struct {
    proxy_backend *owner;
    host_graph graph;
    step *next_step;
    rope_probe *next_probe;
    const host_tensor *mask_users[MASKS]; // the attention that each mask was loaded for
    int masks_loaded;
    packed_layer *unsealed;      // the layer attended to last, whose seal can share a later step
    const host_tensor *prepared; // the product whose inputs are in the scratch
} builder;

static bool arena_fit(arena *store, size_t bytes) {
    if (bytes > store->bytes) {
        free(store->items);
        store->items = malloc(bytes);
        store->bytes = store->items ? bytes : 0;
    }
    return bytes <= store->bytes;
}

static void add_node(builder *build, host_tensor *node) {
    build->graph.nodes[build->graph.n_nodes++] = node;
}

static step *add_step(builder *build, host_custom_function *run, packed_layer *layer, const host_tensor *original) {
    step *made = build->next_step++;
    *made =
        (step){.node = custom_node(run, made), .context = &build->owner->context, .layer = layer, .original = original};
    add_node(build, &made->node);
    return made;
}

static void add_seal(builder *build) {
    if (build->unsealed) {
        add_step(build, run_seal, NULL, NULL)->unsealed = build->unsealed;
        build->unsealed = NULL;
    }
}

static void add_write(builder *build, const cache_tensor *entry, const host_tensor *node) {
    const bool threaded = node->src[0]->ne[1] >= ROWS_FOR_THREADS;
    if (threaded || build->unsealed == entry->layer) {
        add_seal(build);
    }
    step *claim = add_step(build, threaded ? run_claim : run_claim_and_write, entry->layer, node);
    claim->side = entry->side;
    claim->unsealed = build->unsealed;
    build->unsealed = NULL;
    if (threaded) {
        add_step(build, run_write, entry->layer, node)->side = entry->side;
    }
}

// Memory is reused within a graph, so masks are the same only if their tensors are.
static bool same_mask(const host_tensor *a, const host_tensor *b) {
    const tq_mask_source first = mask_source_of(a);
    const tq_mask_source second = mask_source_of(b);
    return a->src[ATTEND_MASK] == b->src[ATTEND_MASK] && a->src[ATTEND_ROWS] == b->src[ATTEND_ROWS] &&
           first.slices == second.slices && first.tokens == second.tokens && first.columns == second.columns &&
           first.first_cell == second.first_cell && first.slice_cells == second.slice_cells;
}

static tq_mask *mask_for(builder *build, const host_tensor *node) {
    for (int i = 0; i < MASKS && i < build->masks_loaded; i++) {
        if (same_mask(build->mask_users[i], node)) {
            return build->owner->masks[i];
        }
    }
    const int place = build->masks_loaded++ % MASKS;
    tq_mask *mask = build->owner->masks[place];
    build->mask_users[place] = node;
    add_step(build, run_mask_begin, NULL, node)->mask = mask;
    add_step(build, run_mask_load, NULL, node)->mask = mask;
    return mask;
}

// Layers that share a cache all see this batch in the window, since it is sealed after the last of them.
static void add_attention(builder *build, packed_layer *layer, const host_tensor *node, bool is_last_reader) {
    add_seal(build);
    tq_mask *mask = mask_for(build, node);
    step *attend = add_step(build, run_attend, layer, node);
    attend->mask = mask;
    atomic_init(&attend->workers_done, 0);
    build->unsealed = is_last_reader ? layer : NULL;
}

static void add_shift(builder *build, const host_tensor *last) {
    add_seal(build);
    shift_match match;
    match_shift(last, &match);
    rope_probe *probe = build->next_probe++;
    rope_probe_prepare(probe, match.rope);
    add_node(build, &probe->node);
    step *shift = add_step(build, run_shift, match.keys->layer, last);
    shift->shift = match;
    shift->probe = probe;
}

static void add_weights(builder *build, const host_tensor *node) {
    release_spare_pages(node);
    if (node->op == host_ops.get_rows) {
        add_step(build, run_look_up, NULL, node);
        return;
    }
    if (!shares_inputs(node, build->prepared)) {
        add_step(build, run_prepare_inputs, NULL, node);
        build->prepared = node;
    }
    atomic_init(&add_step(build, run_product, NULL, node)->next_chunk, 0);
}

static packed_layer *layer_of(const host_tensor *tensor) {
    const cache_tensor *entry = cache_tensor_of(tensor);
    return entry ? entry->layer : NULL;
}

static void replace_nodes(builder *build, const host_graph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        host_tensor *node = graph->nodes[i];
        const bool computed = is_computed(node);
        if (computed && node->op == host_ops.set_rows && layer_of(node)) {
            add_write(build, cache_tensor_of(node), node);
        } else if (computed && node->op == host_ops.flash_attention && layer_of(node->src[ATTEND_K])) {
            packed_layer *layer = layer_of(node->src[ATTEND_K]);
            add_attention(build, layer, node, layer->last_reader == i);
        } else if (computed && layer_of(node->src[0])) {
            i = end_of_shift(graph, i);
            add_shift(build, graph->nodes[i]);
        } else if (computed && tq_weights_of(node)) {
            add_weights(build, node);
        } else {
            build->prepared = computed && node->view_src ? NULL : build->prepared; // it may overwrite those inputs
            add_node(build, node);
        }
    }
}

// Returns false, after saying why, if the graph does something with TQ weights that we cannot.
static bool review_weights(const host_graph *graph, graph_review *review) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const host_tensor *node = graph->nodes[i];
        const host_tensor *weights = is_computed(node) ? tq_weights_of(node) : NULL;
        if (weights && !match_weights(node)) {
            say("this model uses %s in a form of %s that TQ weights lack; `turboquant convert` makes a file that runs",
                weights->name, ggml_op_name(node->op));
            return false;
        }
        if (weights) {
            review->weight_nodes++;
            review->weight_scratch_bytes = TQ_MAX(review->weight_scratch_bytes, weight_scratch_bytes(node));
        }
    }
    return true;
}

static tq_status make_room(proxy_backend *self, const host_graph *graph, graph_review review) {
    step_context *context = &self->context;
    if (context->workspace_threads < self->team.threads) {
        tq_workspace_destroy(context->workspace);
        context->workspace = NULL;
        const tq_status status = tq_workspace_create(self->team.threads, &context->workspace);
        context->workspace_threads = status == TQ_OK ? self->team.threads : 0;
    }
    const size_t steps = (size_t)(review.cache_nodes + review.weight_nodes) * STEPS_PER_NODE;
    const bool fits = context->workspace && arena_fit(&self->steps, steps * sizeof(step)) &&
                      arena_fit(&self->nodes, ((size_t)graph->n_nodes + steps) * sizeof(host_tensor *)) &&
                      arena_fit(&self->probes, (size_t)review.shifts * sizeof(rope_probe)) &&
                      arena_fit(&self->weight_scratch, review.weight_scratch_bytes);
    context->weight_scratch = self->weight_scratch.items;
    return !fits ? TQ_ERROR_MEMORY : context->engine ? TQ_OK : TQ_ERROR_ENGINE;
}

static int compute(host_backend *backend, host_graph *graph) {
    proxy_backend *self = backend->context;
    graph_review review;
    tq_status status = review_graph(graph, &review);
    if (status == TQ_OK && !review_weights(graph, &review)) {
        return HOST_FAILED;
    }
    status = status == TQ_OK ? make_room(self, graph, review) : status;
    int result = HOST_FAILED;
    if (status == TQ_OK) {
        // The copy keeps the use counts that ggml's fusions look up, but is not the same graph to its caches.
        builder build = {
            .owner = self, .graph = *graph, .next_step = self->steps.items, .next_probe = self->probes.items};
        build.graph.nodes = self->nodes.items;
        build.graph.n_nodes = 0;
        build.graph.uid = 0;
        replace_nodes(&build, graph);
        add_seal(&build);
        self->context.failure = TQ_OK;
        result = ggml_backend_graph_compute(self->team.backend, &build.graph);
        status = (tq_status)self->context.failure;
    }
    if (status == TQ_OK) {
        return result;
    }
    say("the cache cannot go on: %s; %s", tq_status_text(status),
        status == TQ_ERROR_ENGINE ? "set TURBOQUANT_ENGINE=cpu" : "use a smaller -c or -ub, or -ctk f16 -ctv f16");
    return status == TQ_ERROR_MEMORY ? HOST_OUT_OF_MEMORY : HOST_FAILED;
}

static const char *backend_name(host_backend *backend) {
    return ((proxy *)backend->device->context)->name;
}

static void destroy(host_backend *backend) {
    proxy_backend *self = backend->context;
    cpu_team_stop(&self->team);
    tq_workspace_destroy(self->context.workspace);
    for (int i = 0; i < MASKS; i++) {
        tq_mask_destroy(self->masks[i]);
    }
    free(self->nodes.items);
    free(self->steps.items);
    free(self->probes.items);
    free(self->weight_scratch.items);
    free(self);
}

host_backend *backend_create(host_device *device, const char *parameters) {
    (void)parameters;
    static const uint8_t guid[16] = "turboquant-proxy";
    proxy_backend *self = calloc(1, sizeof *self);
    if (!self) {
        return NULL;
    }
    self->backend = (host_backend){.guid = &guid,
                                   .get_name = backend_name,
                                   .free = destroy,
                                   .graph_compute = compute,
                                   .device = device,
                                   .context = self};
    self->context.engine = tq_engine_find(getenv(ENGINE_VARIABLE));
    bool ready = cpu_team_start(&self->team);
    for (int i = 0; i < MASKS; i++) {
        ready &= tq_mask_create(&self->masks[i]) == TQ_OK;
    }
    if (!ready) {
        destroy(&self->backend);
        return NULL;
    }
    cpu_team_set_threads(&self->team, 1);
    return &self->backend;
}

void backend_set_threads(host_backend *backend, int threads) {
    cpu_team_set_threads(&((proxy_backend *)backend->context)->team, threads);
    ((proxy *)backend->device->context)->threads = threads;
}

void backend_set_abort(host_backend *backend, host_abort_function *callback, void *data) {
    cpu_team_set_abort(&((proxy_backend *)backend->context)->team, callback, data);
}
