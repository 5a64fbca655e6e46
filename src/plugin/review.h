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
// Returns false, and says why, if its batch is too large.
bool review_graph(const host_graph *graph, graph_review *review);

// Returns false, after saying why, if the graph does something with TQ weights that we cannot.
bool review_weights(const host_graph *graph, graph_review *review);

typedef enum { NODE_VIEW, NODE_STOCK, NODE_WRITE, NODE_ATTENTION, NODE_SHIFT, NODE_WEIGHTS } node_kind;

// In a graph that has been reviewed. A shift is named by its first node.
node_kind kind_of(const host_tensor *node);

// The index of the node that ends the shift which starts at `first`, or -1 if none starts there.
int end_of_shift(const host_graph *graph, int first);
