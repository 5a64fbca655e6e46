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

// Some rows of a matrix as f16, for the host to multiply with some of a batch's vectors. The output is [vector][row].
typedef struct {
    tq_gpu_place weights;
    tq_gpu_place output;
    int rows;
    int first_vector;
    int vectors;
} tq_widened;

// The host's matrix product has the GPU's matrix units. Its work is ordered as that of tq_attention_host.
typedef struct {
    void (*multiply)(void *context, const tq_widened *work);
    void *context;
} tq_product_host;

// A product if it has inputs, and else a look-up of rows. The weights fill in their own type and shape.
typedef struct {
    tq_gpu_product shape;
    const void *inputs;
    const void *choices;
    void *outputs;
    bool on_gpu;                 // the pointers are addresses there; else the call stages them and waits
    const tq_product_host *host; // for a large batch, or nullptr
} tq_weights_job;

tq_status tq_gpu_weights_run(const tq_gpu_weights *weights, const tq_weights_job *job, tq_handover handover);

// For checks: a product in ordinary memory, with the CPU as its host.
tq_status tq_gpu_multiply_widened(const tq_gpu_weights *weights, tq_weights_job job);
