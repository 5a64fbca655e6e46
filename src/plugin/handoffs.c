// The staged route runs our steps on copies of the nodes, whose sources have been read back. The direct route reads
// back only what policy needs, once for a batch, and queues our kernels between two events.
#include "plugin/backend.h"
#include "plugin/weights.h"

typedef struct {
    host_tensor node;
    host_tensor sources[ATTEND_SOURCES];
} shadow;

// Gives the shadow a source of its own, and returns where that source's address goes.
static void **own_source(shadow *copy, int source) {
    copy->sources[source] = *copy->node.src[source];
    copy->node.src[source] = &copy->sources[source];
    return &copy->sources[source].data;
}

static void read_source(proxy_backend *self, shadow *copy, int source, staging_area *area) {
    const host_tensor *original = copy->node.src[source];
    if (original) {
        read_later(&self->transfers, original, area, own_source(copy, source));
    }
}

static const held_cells *read_cells(proxy_backend *self, const host_tensor *write) {
    for (int i = 0; i < CELL_LISTS && i < self->cell_lists_read; i++) {
        if (self->cell_lists[i].tensor == write->src[1]) {
            return &self->cell_lists[i];
        }
    }
    held_cells *held = &self->cell_lists[self->cell_lists_read++ % CELL_LISTS];
    held->tensor = write->src[1];
    read_later(&self->transfers, held->tensor, &held->area, &held->data);
    return held;
}

static bool has_memory(proxy_backend *self, bool has) {
    return note_status(&self->list.context, has ? TQ_OK : TQ_ERROR_MEMORY);
}

// ---- The direct route ----

static tq_handover begin_direct(proxy_backend *self) {
    ggml.backend_event_record(self->events[0], self->inner);
    return (tq_handover){self->events[0]->context, self->events[1]->context};
}

static void end_direct(proxy_backend *self, tq_status status) {
    note_status(&self->list.context, status);
    ggml.backend_event_wait(self->inner, self->events[1]);
}

static tq_gpu_place place_of(const host_tensor *tensor) {
    return (tq_gpu_place){tensor ? (tq_gpu_memory)tensor->data : 0, 0};
}

typedef struct {
    proxy_backend *owner;
    const layer_work *work;
} stock_host;

static bool stock_accepts(void *context, const tq_unpacked *part) {
    const stock_host *host = context;
    stock_attention_make(&host->owner->pass, host->work->attention, part);
    return ggml.backend_dev_supports_op(host->owner->owner->inner, &host->owner->pass.node);
}

// The events change hands once more, in the middle of our step.
static void stock_attends(void *context, const tq_unpacked *part) {
    const stock_host *host = context;
    proxy_backend *self = host->owner;
    tq_gpu *gpu = engine_of(self->owner)->gpu;
    host_tensor *node = &self->pass.node;
    host_graph graph = *host->work->graph;
    graph.nodes = &node;
    graph.n_nodes = 1;
    graph.uid = 0;
    stock_attention_make(&self->pass, host->work->attention, part);
    tq_handover_end(gpu, (tq_handover){.done = self->events[1]->context});
    end_direct(self, TQ_OK);
    if (ggml.backend_graph_compute_async(self->inner, &graph) != HOST_SUCCESS) {
        note_status(&self->list.context, TQ_ERROR_MEMORY);
    }
    tq_handover_begin(gpu, begin_direct(self));
}

static void run_layer_directly(proxy_backend *self, layer_work work, const shadow writes[2], int mask) {
    packed_layer *layer = nullptr;
    const tq_attention_host host = {stock_accepts, stock_attends, &(stock_host){self, &work}};
    tq_direct_step step = {.host = &host, .observes = work.attention && work.is_last_reader};
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        const host_tensor *rows = work.writes[side] ? work.writes[side]->src[0] : nullptr;
        if (!rows || !has_memory(self, arena_fit(&self->cell_numbers, (size_t)rows->ne[1] * sizeof *step.cells))) {
            continue;
        }
        int32_t *cells = self->cell_numbers.items;
        layer = layer_of(work.writes[side]);
        for (step.count = 0; step.count < rows->ne[1]; step.count++) {
            cells[step.count] = cell_of_row(&writes[side].node, step.count);
        }
        step.cells = cells;
        step.claims |= begin_write(&self->list.context, layer, side);
        step.rows[side] = (tq_direct_rows){place_of(rows), rows->nb[1], rows->type == HOST_F16};
    }
    tq_attention attention;
    if (work.attention) {
        layer = layer_of(work.attention->src[ATTEND_K]);
        layer->written[TQ_KEYS] = layer->written[TQ_VALUES] = layer->written[TQ_KEYS] && !step.observes;
        attention = attention_of(work.attention);
        attention.mask = self->list.masks[mask].mask;
        step.attention = &attention;
        step.queries = place_of(work.attention->src[ATTEND_Q]);
        step.sinks = place_of(work.attention->src[ATTEND_SINKS]);
        step.output = place_of(work.attention);
    }
    if (layer && self->list.context.failure == TQ_OK) {
        end_direct(self, tq_direct_run(layer->cache, &step, begin_direct(self)));
    }
}

// ---- Both ----

static void run_layer_staged(proxy_backend *self, layer_work work, const shadow writes[2], shadow *attention,
                             int mask) {
    if (work.attention) {
        attention->node.data = result_place(&self->transfers, work.attention);
        if (!has_memory(self, attention->node.data)) {
            return;
        }
    }
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        if (work.writes[side]) {
            add_write(&self->list, &writes[side].node);
        }
    }
    if (work.attention) {
        add_attention(&self->list, &attention->node, mask, work.is_last_reader);
    }
    step_list_run(&self->list);
    if (work.attention) {
        send_result(&self->transfers, work.attention);
    }
}

void hand_off_layer(proxy_backend *self, layer_work work) {
    const bool is_staged = self->way == ROUTE_STAGED;
    const held_cells *cells[2] = {};
    shadow writes[2];
    shadow attention;
    bool is_new_mask = false;
    int mask = 0;
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        if (work.writes[side]) {
            writes[side].node = *work.writes[side];
            cells[side] = read_cells(self, work.writes[side]);
        }
        if (work.writes[side] && is_staged) {
            read_source(self, &writes[side], 0, nullptr);
        }
    }
    if (work.attention) {
        attention.node = *work.attention;
        mask = find_mask(&self->list, work.attention, &is_new_mask);
    }
    if (is_new_mask) {
        read_source(self, &attention, ATTEND_MASK, &self->mask_areas[mask][0]);
        read_source(self, &attention, ATTEND_ROWS, &self->mask_areas[mask][1]);
    }
    if (work.attention && is_staged) {
        read_source(self, &attention, ATTEND_Q, nullptr);
        read_source(self, &attention, ATTEND_SINKS, nullptr);
    }
    const bool waits = is_staged || is_new_mask || self->transfers.count > 0;
    if (waits && !has_memory(self, finish_reads(&self->transfers))) {
        return;
    }
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        if (cells[side]) {
            *own_source(&writes[side], 1) = cells[side]->data;
        }
    }
    if (is_new_mask) {
        add_mask(&self->list, mask, &attention.node);
        step_list_run(&self->list);
    }
    if (is_staged) {
        run_layer_staged(self, work, writes, &attention, mask);
    } else {
        run_layer_directly(self, work, writes, mask);
    }
}

void hand_off_shift(proxy_backend *self, const host_tensor *last) {
    shift_match match;
    match_shift(last, &match);
    shadow rope = {.node = *match.rope};
    host_tensor gains;
    read_source(self, &rope, 1, nullptr);
    read_source(self, &rope, 2, nullptr);
    match.rope = &rope.node;
    if (match.gains) {
        gains = *match.gains;
        read_later(&self->transfers, match.gains, nullptr, &gains.data);
        match.gains = &gains;
    }
    if (has_memory(self, finish_reads(&self->transfers))) {
        add_shift(&self->list, match);
        step_list_run(&self->list);
    }
}

void hand_off_weights(proxy_backend *self, host_tensor *node) {
    const tq_gpu_weights *weights = gpu_weights_of(node->src[0]);
    if (weights && self->way == ROUTE_DIRECT) {
        tq_weights_job job = gpu_job_of(node);
        job.on_gpu = true;
        end_direct(self, tq_gpu_weights_run(weights, &job, begin_direct(self)));
        return;
    }
    shadow copy = {.node = *node};
    read_source(self, &copy, 1, nullptr);
    read_source(self, &copy, 2, nullptr);
    if (!has_memory(self, finish_reads(&self->transfers))) {
        return;
    }
    copy.node.data = result_place(&self->transfers, node);
    if (!has_memory(self, copy.node.data)) {
        return;
    }
    if (weights) {
        const tq_weights_job job = gpu_job_of(&copy.node);
        note_status(&self->list.context, tq_gpu_weights_run(weights, &job, (tq_handover){}));
    } else {
        add_weights(&self->list, &copy.node);
        step_list_run(&self->list);
    }
    send_result(&self->transfers, node);
}
