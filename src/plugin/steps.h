// The nodes that replace llama.cpp's operations on a packed cache. The stock CPU backend runs them on its threads,
// with a barrier after each.
#pragma once

#include "plugin/patterns.h"

// What the steps of one backend share.
typedef struct {
    tq_workspace *workspace;
    int workspace_threads;
    const struct tq_engine *engine; // for TQ weights in ordinary memory
    uint8_t *weight_scratch;
    atomic_int failure; // the first tq_status that was not TQ_OK
} step_context;

// A stock RoPE of unit vectors by one position, which shows the angle of each pair whatever scaling the model uses.
typedef struct {
    host_tensor node;
    host_tensor input;
    host_tensor position;
    int32_t one;
    float pairs[TQ_MAX_HEAD_SIZE];
} rope_probe;

typedef struct {
    host_tensor node;
    step_context *context;
    packed_layer *layer;
    const host_tensor *original;
    packed_layer *unsealed; // for the step to seal, or nullptr
    union {
        tq_side side;
        atomic_int next_chunk;
        struct {
            tq_mask *mask;
            const uint64_t *column_bits; // that a GPU has made of its values, or nullptr
            atomic_int workers_done;
        };
        struct {
            shift_match shift;
            rope_probe *probe;
        };
    };
} step;

// Records a failure for the graph to report. Returns whether all was well.
bool note_status(step_context *context, tq_status status);

// Notes that a side of a batch is being written. Returns whether it is the first, which claims the cells.
bool begin_write(step_context *context, packed_layer *layer, tq_side side);

// -1 for a number that is no cell.
int32_t cell_of_row(const host_tensor *write, int64_t row);

host_custom_function run_claim, run_write, run_claim_and_write;
host_custom_function run_mask_begin, run_mask_load, run_attend, run_seal;
host_custom_function run_shift;

void rope_probe_prepare(rope_probe *probe, const host_tensor *rope);
