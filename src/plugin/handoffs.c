// Reads back what one of our nodes needs, and runs it by its backend's route. The staged route runs our steps on copies
// of the nodes, whose sources are in ordinary memory.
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
    const uint64_t *column_bits = nullptr;
    if (is_new_mask) {
        read_source(self, &attention, ATTEND_ROWS, &self->mask_areas[mask][1]);
        column_bits = read_mask_as_bits(self, work.attention, &self->mask_areas[mask][0]);
    }
    if (is_new_mask && !column_bits) {
        read_source(self, &attention, ATTEND_MASK, &self->mask_areas[mask][0]);
    }
    if (work.attention && is_staged) {
        read_source(self, &attention, ATTEND_Q, nullptr);
        read_source(self, &attention, ATTEND_SINKS, nullptr);
    }
    const bool waits = is_staged || (is_new_mask && !column_bits) || self->transfers.count > 0;
    if (self->list.context.failure != TQ_OK || (waits && !has_memory(self, finish_reads(&self->transfers)))) {
        self->transfers.count = 0;
        return;
    }
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        if (cells[side]) {
            *own_source(&writes[side], 1) = cells[side]->data;
        }
    }
    if (is_new_mask) {
        add_mask(&self->list, mask, &attention.node, column_bits);
        step_list_run(&self->list);
    }
    if (is_staged) {
        run_layer_staged(self, work, writes, &attention, mask);
    } else {
        run_layer_directly(self, work, (const host_tensor *[]){&writes[0].node, &writes[1].node}, mask);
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

void hand_off_weights(proxy_backend *self, const host_graph *graph, host_tensor *node) {
    const tq_gpu_weights *weights = gpu_weights_of(node->src[0]);
    if (weights && self->way == ROUTE_DIRECT) {
        run_weights_directly(self, graph, node);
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
