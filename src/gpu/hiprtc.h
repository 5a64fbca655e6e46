// Machine code for an AMD GPU, from ROCm's run-time compiler. Compiling takes seconds, so the code is kept in the
// folder that TQ_KERNEL_CACHE_VARIABLE names, if that is set.
#pragma once

#include "gpu/gpu.h"

typedef struct {
    char *data; // the caller frees it
    size_t bytes;
} tq_machine_code;

// Compiles for the thread's current device. A failure fails the GPU.
tq_machine_code tq_hiprtc_compile(tq_gpu *gpu);

// `key` names the device. Reading gives nothing if the file is missing or damaged.
tq_machine_code tq_kernel_cache_read(const char *key);
void tq_kernel_cache_write(const char *key, tq_machine_code code);
