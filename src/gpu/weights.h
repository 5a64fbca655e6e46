// TQ weights on a GPU, where they take their size in the file.
#pragma once

#include "gpu/direct.h"

typedef struct {
    tq_gpu *gpu;
    tq_gpu_array array;
    tq_matrix_shape shape;
} tq_gpu_weights;

// From a tensor as llama.cpp carries it.
tq_status tq_gpu_weights_load(tq_gpu *gpu, tq_matrix_shape shape, size_t matrices, const uint8_t *tensor,
                              tq_gpu_weights *weights);
void tq_gpu_weights_release(tq_gpu_weights *weights);

// A product if it has inputs, and else a look-up of rows. The weights fill in their own type and shape.
typedef struct {
    tq_gpu_product shape;
    const void *inputs;
    const void *choices;
    void *outputs;
    bool on_gpu; // the pointers are addresses there; else the call stages them and waits
} tq_weights_job;

tq_status tq_gpu_weights_run(const tq_gpu_weights *weights, const tq_weights_job *job, tq_handover handover);
