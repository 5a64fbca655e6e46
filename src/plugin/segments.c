// Cuts a graph at our nodes. A layer's writes wait for its attention, so that each layer needs one cut.
#include "plugin/backend.h"

typedef struct {
    proxy_backend *owner;
    const host_graph *parent;
    host_graph segment;
    bool has_work;
    int result;
    layer_work waiting;
} cutter;

// Backends keep what they have prepared for a graph under its uid. A segment's lasts while its nodes and their memory
// do.
static uint64_t uid_of(const cutter *cuts) {
    uint64_t uid = cuts->parent->uid;
    for (int i = 0; uid != 0 && i < cuts->segment.n_nodes; i++) {
        const host_tensor *node = cuts->segment.nodes[i];
        uid = tq_mix(uid ^ (uintptr_t)node) + (uintptr_t)node->data;
    }
    return uid;
}

static void run_segment(cutter *cuts) {
    if (cuts->has_work && cuts->result == HOST_SUCCESS) {
        cuts->segment.uid = uid_of(cuts);
        cuts->result = ggml.backend_graph_compute_async(cuts->owner->inner, &cuts->segment);
    }
    cuts->segment.nodes += cuts->segment.n_nodes;
    cuts->segment.n_nodes = 0;
    cuts->has_work = false;
    // The layer before is sealed while the GPU works.
    add_seal(&cuts->owner->list);
    step_list_run(&cuts->owner->list);
}

static const packed_layer *waiting_layer(const cutter *cuts) {
    return layer_of(cuts->waiting.writes[cuts->waiting.writes[TQ_KEYS] ? TQ_KEYS : TQ_VALUES]);
}

static bool goes_on(const cutter *cuts) {
    return cuts->result == HOST_SUCCESS && cuts->owner->list.context.failure == TQ_OK;
}

static void run_waiting(cutter *cuts) {
    if (waiting_layer(cuts) || cuts->waiting.attention) {
        run_segment(cuts);
        if (goes_on(cuts)) {
            hand_off_layer(cuts->owner, cuts->waiting);
        }
        cuts->waiting = (layer_work){};
    }
}

// The allocator takes a write's sources for dead, and may have given their memory to a later node.
static bool overwrites_waiting_rows(const cutter *cuts, const host_tensor *node) {
    for (int i = 0; i < 4; i++) {
        const host_tensor *source = cuts->waiting.writes[i / 2] ? cuts->waiting.writes[i / 2]->src[i % 2] : nullptr;
        if (source && root_of(source)->buffer == root_of(node)->buffer) {
            const size_t bytes =
                node->view_src ? ggml.nbytes(node) : ggml.backend_buft_get_alloc_size(type_of(node), node);
            const uintptr_t start = (uintptr_t)node->data;
            if (start < (uintptr_t)source->data + ggml.nbytes(source) && (uintptr_t)source->data < start + bytes) {
                return true;
            }
        }
    }
    return false;
}

// Returns the index of the last node that it has dealt with.
static int take_node(cutter *cuts, int index) {
    host_tensor *node = cuts->parent->nodes[index];
    const node_kind kind = kind_of(node);
    if (kind == NODE_VIEW || kind == NODE_STOCK) {
        if (kind == NODE_STOCK && overwrites_waiting_rows(cuts, node)) {
            run_waiting(cuts);
        }
        cuts->segment.nodes[cuts->segment.n_nodes] = node;
        cuts->segment.n_nodes += kind == NODE_STOCK || !is_our_type(type_of(node));
        cuts->has_work |= kind == NODE_STOCK;
        return index;
    }
    if (kind == NODE_WRITE) {
        const tq_side side = cache_tensor_of(node)->side;
        if (waiting_layer(cuts) != layer_of(node) || cuts->waiting.writes[side]) {
            run_waiting(cuts);
        }
        cuts->waiting.writes[side] = node;
        return index;
    }
    const packed_layer *read = kind == NODE_ATTENTION ? layer_of(node->src[ATTEND_K]) : nullptr;
    if (!read || read != waiting_layer(cuts)) {
        run_waiting(cuts);
    }
    if (read) {
        cuts->waiting.attention = node;
        cuts->waiting.graph = cuts->parent;
        cuts->waiting.is_last_reader = read->last_reader == index;
        run_waiting(cuts);
        return index;
    }
    run_segment(cuts);
    index = kind == NODE_SHIFT ? end_of_shift(cuts->parent, index) : index;
    if (goes_on(cuts)) {
        kind == NODE_SHIFT ? hand_off_shift(cuts->owner, cuts->parent->nodes[index])
                           : hand_off_weights(cuts->owner, cuts->parent, node);
    }
    return index;
}

int compute_in_segments(proxy_backend *self, const host_graph *graph) {
    const bool has_room = arena_fit(&self->segment_nodes, (size_t)(graph->n_nodes + 1) * sizeof(host_tensor *)) &&
                          (self->owner->on_cpu || rebind(&self->twins, graph));
    note_status(&self->list.context, has_room ? TQ_OK : TQ_ERROR_MEMORY);
    // Segments keep the parent's use counts, which fusions look up.
    cutter cuts = {.owner = self, .parent = graph, .segment = *graph};
    cuts.segment.nodes = self->segment_nodes.items;
    cuts.segment.n_nodes = 0;
    for (int i = 0; i < graph->n_nodes && goes_on(&cuts); i++) {
        i = take_node(&cuts, i);
    }
    if (goes_on(&cuts)) {
        run_waiting(&cuts);
        run_segment(&cuts);
    }
    undo_rebinding(&self->twins);
    return cuts.result;
}
