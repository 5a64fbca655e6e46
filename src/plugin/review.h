// Decides, from a graph's uses of cache tensors, which of them are packed.
#pragma once

#include "plugin/buffer.h"

typedef struct {
    int cache_nodes; // that work on a packed layer
    int shifts;      // among those
    int weight_nodes;
    size_t weight_scratch_bytes;
} graph_review;

// Afterwards every node that touches a packed tensor is a write, attention or part of a shift.
tq_status review_graph(const host_graph *graph, graph_review *review);

static inline bool is_computed(const host_tensor *node) {
    return !is_view_op(node) && (node->flags & HOST_FLAG_COMPUTE) &&
           node->ne[0] * node->ne[1] * node->ne[2] * node->ne[3] > 0;
}

// The index of the node that ends the shift which starts at `first`, or -1 if none starts there.
int end_of_shift(const host_graph *graph, int first);
