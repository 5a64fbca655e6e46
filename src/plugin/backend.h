// A ggml backend on one of our devices. It runs graphs by its device's route, and hands all else to a stock backend.
#pragma once

#include "plugin/staging.h"
#include "plugin/stock_nodes.h"
#include "plugin/twins.h"

// The cells that a batch writes, read back once.
typedef struct {
    const host_tensor *tensor;
    staging_area area;
    void *data;
} held_cells;

enum { CELL_LISTS = 2 * MASKS };

typedef struct {
    host_backend backend;
    proxy *owner;
    route way;
    step_list list;

    // A batch may reach us as several graphs.
    bool rebuilt;                  // the scheduler has split a new graph since the last one ran
    const host_tensor *first_node; // of a batch; nullptr without a scheduler

    // The rest serves the routes that cut a graph into segments.
    host_backend *inner;
    staging transfers;
    staging_area mask_areas[MASKS][2];
    held_cells cell_lists[CELL_LISTS];
    int cell_lists_read;
    arena segment_nodes;
    arena cell_numbers;
    rebinding twins;
    stock_node pass;
    host_event *events[2]; // on the direct route: the stock work is done, and ours is
    void *stream;          // the stock backend's, or nullptr if it was not found

    long counted_layers;
    traffic counted;
} proxy_backend;

host_backend *backend_create(host_device *device, const char *parameters);
void backend_set_threads(host_backend *backend, int threads);
void backend_set_abort(host_backend *backend, host_abort_function *callback, void *data);

// Records a lack of memory for the graph to report, and returns `has`.
static inline bool has_memory(proxy_backend *self, bool has) {
    return note_status(&self->list.context, has ? TQ_OK : TQ_ERROR_MEMORY);
}

// ---- segments.c ----

// Returns the stock backend's status. Our own failures are left in the list's context.
int compute_in_segments(proxy_backend *self, const host_graph *graph);

// ---- handoffs.c: our nodes between two segments ----

// The writes of one layer's batch, by side, and the attention that follows them. Each may be nullptr.
typedef struct {
    const host_tensor *writes[2];
    host_tensor *attention;
    bool is_last_reader;
    const host_graph *graph; // that has the attention
} layer_work;

void hand_off_layer(proxy_backend *self, layer_work work);
void hand_off_shift(proxy_backend *self, const host_tensor *last);
void hand_off_weights(proxy_backend *self, const host_graph *graph, host_tensor *node);

// ---- direct.c ----

// The stream of a CUDA or ROCm backend that has done nothing yet, or nullptr.
void *find_stream(host_backend *fresh);

// Has the GPU make bits of the mask's values, with the reads that are asked for. Returns them once all have arrived, or
// nullptr if the values themselves must be read.
const uint64_t *read_mask_as_bits(proxy_backend *self, const host_tensor *attention, staging_area *area);

// `writes` are copies of the work's, whose cells are in ordinary memory.
void run_layer_directly(proxy_backend *self, layer_work work, const host_tensor *const writes[2], int mask);
void run_weights_directly(proxy_backend *self, const host_graph *graph, host_tensor *node);
