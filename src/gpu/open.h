// The GPUs that this process has opened. Each stays open, or stays failed, until the process ends.
#pragma once

#include "gpu/gpu.h"

// Takes a driver's name, and after a colon a place. nullptr if there is no such driver.
tq_gpu *tq_gpu_open(const char *name);

static inline const char *tq_gpu_problem(const tq_gpu *gpu) {
    return gpu->failed ? gpu->problem : nullptr;
}

// Whether a place names a device: by its number, by its PCI address, or by a text that starts with its name.
bool tq_gpu_place_names(const char *place, int number, const char *address, const char *name);

// Runs every kernel beside the CPU's, and fails the GPU if they disagree.
void tq_gpu_check(tq_gpu *gpu);

// For drivers; both fail the GPU if they find nothing. The names are separated by spaces. A library that llama.cpp has
// loaded comes first, since another version would not know its memory and streams.
void *tq_gpu_open_library(tq_gpu *gpu, const char *names);
void tq_gpu_find_call(tq_gpu *gpu, void *library, const char *name, void *pointer);
