// The direct route queues our kernels between the stock backend's. It reads back only a batch's cells and mask.
#include "cache/mask.h"
#include "gpu/masks.h"
#include "plugin/backend.h"
#include "plugin/weights.h"

// llama.cpp's CUDA and ROCm backends have no call that gives their stream. They make it when it is first needed, and
// keep it in a table near the start of their state, so it is the one word there that the first wait changes from 0.
// Without it our kernels run on a stream of our own.
void *find_stream(host_backend *fresh) {
    enum { TABLE_WORDS = 16 * 8 }; // GGML_CUDA_MAX_DEVICES times GGML_CUDA_MAX_STREAMS
    void *before[TABLE_WORDS];
    void *after[TABLE_WORDS];
    memcpy((void *)before, fresh->context, sizeof before);
    ggml.backend_synchronize(fresh);
    memcpy((void *)after, fresh->context, sizeof after);
    void *stream = nullptr;
    for (int i = 0; i < TABLE_WORDS; i++) {
        if (after[i] != before[i] && (stream || before[i])) {
            return nullptr;
        }
        if (after[i] != before[i]) {
            stream = after[i];
        }
    }
    return stream;
}

static tq_handover begin_direct(proxy_backend *self) {
    if (!self->stream) {
        ggml.backend_event_record(self->events[0], self->inner);
    }
    return (tq_handover){self->events[0]->context, self->events[1]->context, self->stream};
}

static void end_direct(proxy_backend *self, tq_status status) {
    note_status(&self->list.context, status);
    if (!self->stream) {
        ggml.backend_event_wait(self->inner, self->events[1]);
    }
}

static tq_gpu_place place_of(const host_tensor *tensor) {
    return (tq_gpu_place){tensor ? (tq_gpu_memory)tensor->data : 0, 0};
}

typedef struct {
    proxy_backend *owner;
    const host_graph *graph;
    const host_tensor *node; // that our own nodes stand for
} stock_host;

static bool stock_accepts(void *context, const tq_unpacked *part) {
    const stock_host *host = context;
    stock_attention_make(&host->owner->pass, host->node, part);
    return ggml.backend_dev_supports_op(host->owner->owner->inner, &host->owner->pass.node);
}

// Runs a node of our making on the stock backend, in the middle of our step. Unless we are on its stream, the events
// change hands once more.
static void run_on_stock(proxy_backend *self, const host_graph *parent, host_tensor *node) {
    tq_gpu *gpu = engine_of(self->owner)->gpu;
    host_graph graph = *parent;
    graph.nodes = &node;
    graph.n_nodes = 1;
    graph.uid = 0;
    if (!self->stream) {
        tq_handover_end(gpu, (tq_handover){.done = self->events[1]->context});
        end_direct(self, TQ_OK);
    }
    if (ggml.backend_graph_compute_async(self->inner, &graph) != HOST_SUCCESS) {
        note_status(&self->list.context, TQ_ERROR_MEMORY);
    }
    if (!self->stream) {
        tq_handover_begin(gpu, begin_direct(self));
    }
}

static void stock_attends(void *context, const tq_unpacked *part) {
    const stock_host *host = context;
    stock_attention_make(&host->owner->pass, host->node, part);
    run_on_stock(host->owner, host->graph, &host->owner->pass.node);
}

static void stock_multiplies(void *context, const tq_widened *part) {
    const stock_host *host = context;
    stock_product_make(&host->owner->pass, host->node, part);
    run_on_stock(host->owner, host->graph, &host->owner->pass.node);
}

void run_layer_directly(proxy_backend *self, layer_work work, const host_tensor *const writes[2], int mask) {
    packed_layer *layer = nullptr;
    const tq_attention_host host = {stock_accepts, stock_attends, &(stock_host){self, work.graph, work.attention}};
    tq_direct_step step = {.host = &host, .observes = work.attention && work.is_last_reader};
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        const host_tensor *rows = work.writes[side] ? work.writes[side]->src[0] : nullptr;
        if (!rows || !has_memory(self, arena_fit(&self->cell_numbers, (size_t)rows->ne[1] * sizeof *step.cells))) {
            continue;
        }
        int32_t *cells = self->cell_numbers.items;
        layer = layer_of(work.writes[side]);
        for (step.count = 0; step.count < rows->ne[1]; step.count++) {
            cells[step.count] = cell_of_row(writes[side], step.count);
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

const uint64_t *read_mask_as_bits(proxy_backend *self, const host_tensor *attention, staging_area *area) {
    const tq_mask_source source = mask_source_of(attention);
    const size_t bytes = (size_t)source.slices * (size_t)source.tokens * tq_column_words(&source) * sizeof(uint64_t);
    if (self->way != ROUTE_DIRECT || !source.values || attention_of(attention).alibi_bias > 0 ||
        source.columns > TQ_MAX_CELLS || !staging_area_fit(&self->transfers, area, bytes)) {
        return nullptr;
    }
    tq_gpu *gpu = engine_of(self->owner)->gpu;
    uint64_t *bits = (uint64_t *)area->data;
    const uint32_t mark =
        tq_gpu_read_mask(gpu, &source, place_of(attention->src[ATTEND_MASK]), bits, begin_direct(self));
    end_direct(self, gpu->failed ? TQ_ERROR_DEVICE : TQ_OK);
    has_memory(self, finish_reads(&self->transfers));
    return tq_gpu_await_mask(gpu, &source, bits, mark) ? bits : nullptr;
}

void run_weights_directly(proxy_backend *self, const host_graph *graph, host_tensor *node) {
    tq_weights_job job = gpu_job_of(node);
    job.on_gpu = true;
    job.host = &(tq_product_host){stock_multiplies, &(stock_host){self, graph, node}};
    end_direct(self, tq_gpu_weights_run(gpu_weights_of(node->src[0]), &job, begin_direct(self)));
}
