#include "plugin/backend.h"

#include "plugin/layer.h"

#include <stdio.h>
#include <stdlib.h>

[[gnu::nonstring]] static const uint8_t GUID[16] = "turboquant-proxy";

static proxy_backend *proxy_backend_of(host_backend *backend) {
    return backend->context;
}

// One call of the stock CPU backend, on a copy of the node list.
static int compute_inline(step_list *list, const host_graph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        host_tensor *node = graph->nodes[i];
        const node_kind kind = kind_of(node);
        if (kind == NODE_WRITE) {
            add_write(list, node);
        } else if (kind == NODE_ATTENTION) {
            bool is_new = false;
            const int mask = find_mask(list, node, &is_new);
            if (is_new) {
                add_mask(list, mask, node, nullptr);
            }
            add_attention(list, node, mask, layer_of(node->src[ATTEND_K])->last_reader == i);
        } else if (kind == NODE_SHIFT) {
            shift_match match;
            i = end_of_shift(graph, i);
            match_shift(graph->nodes[i], &match);
            add_shift(list, match);
        } else if (kind == NODE_WEIGHTS) {
            add_weights(list, node);
        } else {
            list->prepared =
                kind == NODE_STOCK && node->view_src ? nullptr : list->prepared; // it may overwrite those inputs
            add_node(list, node);
        }
    }
    add_seal(list);
    return step_list_run(list);
}

// A scheduler that runs its graph again starts at the same node. Masks and cells hold until then.
static void note_batch(proxy_backend *self, const host_graph *graph) {
    if (self->rebuilt || !self->first_node || self->first_node == graph->nodes[0]) {
        self->first_node = self->rebuilt ? graph->nodes[0] : self->first_node;
        self->rebuilt = false;
        self->list.masks_loaded = self->cell_lists_read = 0;
    }
}

static void count_single_token(proxy_backend *self, const host_graph *graph) {
    long layers = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        layers += kind_of(graph->nodes[i]) == NODE_ATTENTION && graph->nodes[i]->ne[2] * graph->nodes[i]->ne[3] == 1;
    }
    const traffic moved = layers > 0 ? self->transfers.moved : (traffic){};
    self->counted_layers += layers;
    self->counted = (traffic){self->counted.waits + moved.waits, self->counted.reads + moved.reads,
                              self->counted.writes + moved.writes, self->counted.bytes + moved.bytes};
}

// A batch that fails belongs to its request, and llama.cpp takes its tokens out again. It ignores a shift that fails.
static int report_failure(proxy_backend *self, tq_status status, graph_review review) {
    if (status == TQ_ERROR_DEVICE) {
        give_up_on_gpu(self->owner);
    }
    if (review.shifts > 0) {
        give_up("cannot shift the cache: %s", tq_status_text(status));
    }
    say("a batch failed: %s%s", tq_status_text(status), status == TQ_ERROR_MEMORY ? "; use a smaller -c or -ub" : "");
    return status == TQ_ERROR_MEMORY ? HOST_OUT_OF_MEMORY : HOST_FAILED;
}

static int compute(host_backend *backend, host_graph *graph) {
    proxy_backend *self = proxy_backend_of(backend);
    step_context *context = &self->list.context;
    if (graph->n_nodes == 0) {
        return HOST_SUCCESS;
    }
    if (self->owner->has_twins) {
        ggml.backend_synchronize(self->inner); // the review may pack one
    }
    graph_review review = {};
    context->failure = TQ_OK;
    if (modes.rpc_server && !recognise_caches(graph)) {
        return report_failure(self, TQ_ERROR_MEMORY, review);
    }
    if (!review_graph(graph, &review) || !review_weights(graph, &review)) {
        return HOST_FAILED;
    }
    int result = HOST_FAILED;
    if (note_status(context, step_list_begin(&self->list, graph, review) ? TQ_OK : TQ_ERROR_MEMORY)) {
        note_batch(self, graph);
        self->transfers.moved = (traffic){};
        result = self->way == ROUTE_INLINE ? compute_inline(&self->list, graph) : compute_in_segments(self, graph);
    }
    if (modes.counting && self->way != ROUTE_INLINE) {
        count_single_token(self, graph);
    }
    return context->failure == TQ_OK ? result : report_failure(self, (tq_status)context->failure, review);
}

// ---- What the stock backend does for us ----

static void synchronize(host_backend *backend) {
    ggml.backend_synchronize(proxy_backend_of(backend)->inner);
}

static void set_later(host_backend *backend, host_tensor *tensor, const void *data, size_t offset, size_t size) {
    if (stretch_of(tensor)) {
        synchronize(backend);
        ggml.backend_tensor_set(tensor, data, offset, size);
    } else {
        ggml.backend_tensor_set_async(proxy_backend_of(backend)->inner, tensor, data, offset, size);
    }
}

static void get_later(host_backend *backend, const host_tensor *tensor, void *data, size_t offset, size_t size) {
    if (stretch_of(tensor)) {
        synchronize(backend);
        ggml.backend_tensor_get(tensor, data, offset, size);
    } else {
        ggml.backend_tensor_get_async(proxy_backend_of(backend)->inner, tensor, data, offset, size);
    }
}

static host_backend *stock_behind(host_backend *backend) {
    const proxy_backend *ours = backend->guid == &GUID ? proxy_backend_of(backend) : nullptr;
    return !ours ? backend : ours->inner ? ours->inner : ours->list.team.backend;
}

static bool copy_later(host_backend *source, host_backend *target, const host_tensor *from, host_tensor *to) {
    host_backend *inner = stock_behind(target);
    return !stretch_of(from) && !stretch_of(to) && inner->cpy_tensor_async &&
           inner->cpy_tensor_async(stock_behind(source), inner, from, to);
}

static void record_event(host_backend *backend, host_event *event) {
    ggml.backend_event_record(event, proxy_backend_of(backend)->inner);
}

static void wait_for_event(host_backend *backend, host_event *event) {
    ggml.backend_event_wait(proxy_backend_of(backend)->inner, event);
}

static void optimize(host_backend *backend, host_graph *graph, void *parameters) {
    proxy_backend *self = proxy_backend_of(backend);
    self->rebuilt = true;
    if (self->inner && self->inner->graph_optimize) {
        self->inner->graph_optimize(self->inner, graph, parameters);
    }
}

// ---- Its life ----

static const char *backend_name(host_backend *backend) {
    return proxy_backend_of(backend)->owner->name;
}

static void free_segment_parts(proxy_backend *self) {
    for (int i = 0; i < CELL_LISTS; i++) {
        staging_area_free(&self->mask_areas[i / 2][i % 2]);
        staging_area_free(&self->cell_lists[i].area);
    }
    staging_area_free(&self->transfers.passing);
    staging_area_free(&self->transfers.result);
    ggml.backend_event_free(self->events[0]);
    ggml.backend_event_free(self->events[1]);
    free(self->segment_nodes.items);
    free(self->cell_numbers.items);
    free(self->twins.list.items);
}

static void destroy(host_backend *backend) {
    proxy_backend *self = proxy_backend_of(backend);
    if (self->counted_layers > 0) {
        fprintf(stderr, COUNT_LINE " %s %ld %ld %ld %ld %zu\n", route_name(self->way), self->counted_layers,
                self->counted.waits, self->counted.reads, self->counted.writes, self->counted.bytes);
    }
    if (self->inner) {
        synchronize(backend);
    }
    free_segment_parts(self);
    if (!self->owner->on_cpu) {
        ggml.backend_free(self->inner);
    }
    step_list_stop(&self->list);
    free(self);
}

static bool start_inner(proxy_backend *self, const char *parameters) {
    host_device *stock = self->owner->inner;
    if (self->owner->on_cpu) {
        self->inner = self->way == ROUTE_INLINE ? nullptr : self->list.team.backend;
    } else {
        self->inner = ggml.backend_dev_init(stock, parameters);
        if (!self->inner) {
            return false;
        }
        self->backend.set_tensor_async = set_later;
        self->backend.get_tensor_async = get_later;
        self->backend.cpy_tensor_async = copy_later;
        self->backend.synchronize = synchronize;
        self->backend.event_record = record_event;
        self->backend.event_wait = wait_for_event;
    }
    self->transfers.backend = self->inner;
    for (int i = 0; i < 2 && self->way == ROUTE_DIRECT; i++) {
        self->way = (self->events[i] = ggml.backend_event_new(stock)) ? ROUTE_DIRECT : ROUTE_STAGED;
    }
    if (self->way == ROUTE_DIRECT) {
        self->stream = find_stream(self->inner);
    }
    return self->inner || self->way == ROUTE_INLINE;
}

host_backend *backend_create(host_device *device, const char *parameters) {
    proxy *owner = device->context;
    const engine_choice *engine = engine_of(owner);
    if (!*engine->name) {
        say("no engine works beside %s (%s); set " ENGINE_VARIABLE "=cpu to keep the cache in RAM",
            ggml.backend_dev_name(owner->inner), engine->problem);
        return nullptr;
    }
    proxy_backend *self = calloc(1, sizeof *self);
    if (!self) {
        return nullptr;
    }
    self->backend = (host_backend){.guid = &GUID,
                                   .get_name = backend_name,
                                   .free = destroy,
                                   .graph_compute = compute,
                                   .graph_optimize = optimize,
                                   .device = device,
                                   .context = self};
    self->owner = owner;
    self->way = engine->way;
    if (!step_list_start(&self->list, engine->name) || !start_inner(self, parameters)) {
        destroy(&self->backend);
        return nullptr;
    }
    return &self->backend;
}

void backend_set_threads(host_backend *backend, int threads) {
    cpu_team_set_threads(&proxy_backend_of(backend)->list.team, threads);
    proxy_backend_of(backend)->owner->threads = threads;
}

void backend_set_abort(host_backend *backend, host_abort_function *callback, void *data) {
    proxy_backend *self = proxy_backend_of(backend);
    // Between segments, a list of steps that stopped halfway would go unnoticed.
    if (self->way == ROUTE_INLINE) {
        cpu_team_set_abort(&self->list.team, callback, data);
    }
}
