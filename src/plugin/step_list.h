// A list of nodes for the stock CPU backend, in which our steps stand for the operations on packed caches and TQ
// weights.
#pragma once

#include "plugin/review.h"
#include "plugin/steps.h"

enum { MASKS = 4 }; // that one batch keeps at a time; models use one or two

// A growing array that is reused from graph to graph.
typedef struct {
    void *items;
    size_t bytes;
} arena;

// Drops what it held.
bool arena_fit(arena *store, size_t bytes);

typedef struct {
    tq_mask *mask;
    const host_tensor *values; // that it was loaded from; only compared
    const host_tensor *cells;
    tq_mask_source source;
} mask_slot;

typedef struct {
    cpu_team team;
    step_context context;
    mask_slot masks[MASKS];
    int masks_loaded; // in this batch
    arena nodes;
    arena steps;
    arena probes;
    arena weight_scratch;

    host_graph graph;
    step *next_step;
    rope_probe *next_probe;
    packed_layer *unsealed;      // the layer attended to last, whose seal can share a later step
    const host_tensor *prepared; // the product whose inputs are in the scratch
} step_list;

// The list starts zeroed, and is stopped even if this fails.
bool step_list_start(step_list *list, const char *engine);
void step_list_stop(step_list *list);

// Makes room for all of a graph. Returns false if there is no memory.
bool step_list_begin(step_list *list, const host_graph *graph, graph_review review);

// Runs the list and empties it. A failure of our steps is left in the context.
int step_list_run(step_list *list);

// The number of an attention node's mask. One that is new to this batch needs add_mask.
int find_mask(step_list *list, const host_tensor *node, bool *is_new);

// The nodes, and the memory of their sources, must last until the list has run.
void add_node(step_list *list, host_tensor *node);
void add_write(step_list *list, const host_tensor *node);
void add_mask(step_list *list, int mask, const host_tensor *node, const uint64_t *column_bits);
void add_attention(step_list *list, const host_tensor *node, int mask, bool is_last_reader);
void add_seal(step_list *list);
void add_shift(step_list *list, shift_match match);
void add_weights(step_list *list, const host_tensor *node);
