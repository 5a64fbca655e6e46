// The steps that replace llama.cpp's operations on TQ weights.
#pragma once

#include "plugin/steps.h"

// The TQ tensor that a node reads, directly or through a view, or nullptr.
const host_tensor *tq_weights_of(const host_tensor *node);

// Whether the node is a product or a look-up of rows, on whole blocks of rows as they are stored.
bool match_weights(const host_tensor *node);

// The scratch memory that its steps need.
size_t weight_scratch_bytes(const host_tensor *node);

// Whether a product can use what was prepared for an earlier one.
bool shares_inputs(const host_tensor *node, const host_tensor *earlier);

// Gives back the pages of a tensor's carrier that its weights do not fill.
void release_spare_pages(const host_tensor *node);

// For weights that are on a GPU.
tq_weights_job gpu_job_of(const host_tensor *node);

host_custom_function run_prepare_inputs, run_product, run_look_up;
