// A stand-in for CUDA's driver or for HIP, for tests. It runs our kernels as C, and as late as the runtime's rules
// allow: nothing in a stream runs until somebody waits for it. A missing wait therefore gives a wrong result. The
// addresses that it hands out cannot be read by the CPU, and it aborts on a call that breaks a documented rule.
//
//   DOUBLE_FAIL=CALL:N    the Nth call of that name in cuda_api.h fails, and so do all later ones
//   DOUBLE_MEMORY=MIB     the devices' memory
//   DOUBLE_WRONG=KERNEL   that kernel does nothing
//   DOUBLE_CRASH=1        loading the kernels ends the process
//   DOUBLE_UNORDERED=1    a stream does not follow events
#pragma once

#include "gpu/arguments.h"
#include "gpu/cuda_api.h"
#include "system/runtime.h"

enum { DOUBLE_DEVICES = 2 };

#define DOUBLE_DECLARE(ours, cuda, hip, ...) TQ_EXPORT int double_##ours(__VA_ARGS__);
RUNTIME_CALLS(DOUBLE_DECLARE)

typedef struct {
    long waits; // of the CPU for a stream or an event
    long launches;
    long bus_bytes; // copied between a device and ordinary memory
    long allocations;
    long live_allocations;
    long compilations;
    int last_error;
} double_counts;

TQ_EXPORT double_counts double_count(void);
TQ_EXPORT long double_copies_on(void *stream);

// For a host that shares the runtime, which needs no current device.
TQ_EXPORT void *double_stream(int device);
TQ_EXPORT uintptr_t double_memory(int device, size_t bytes);
TQ_EXPORT void *double_pinned(size_t bytes);
TQ_EXPORT void double_free(uintptr_t memory);
TQ_EXPORT void *double_event(int device);
TQ_EXPORT void double_wait_for_event(void *event);

// `data` is freed after the call.
TQ_EXPORT void double_enqueue(void *stream, void (*run)(void *data), void *data);

static inline void *double_readable(uintptr_t address) {
    return (void *)(address & ~((uintptr_t)1 << 62)); // NOLINT(performance-no-int-to-ptr)
}

// kernels.c
void double_run_kernel(tq_kernel kernel, unsigned groups, unsigned threads, size_t local_bytes,
                       uint8_t *const buffers[TQ_BUFFERS], const tq_gpu_arguments *arguments);
