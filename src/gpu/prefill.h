// Attention for large batches, by the host's own kernels, which have the GPU's matrix units. We unpack some heads to
// f16, the host attends to them, and we move its output into place.
#pragma once

#include "gpu/gpu.h"

// One call of the host. Keys and values are [head][cell][channel], and the output is [token][query head][channel].
typedef struct {
    tq_gpu_pass pass;
    tq_gpu_place keys;
    tq_gpu_place values;
    tq_gpu_place output;
} tq_unpacked;

typedef struct {
    bool (*accepts)(void *context, const tq_unpacked *work);
    // Its work must follow all that is queued on our GPU, and precede all that is queued later.
    void (*attend)(void *context, const tq_unpacked *work);
    void *context;
} tq_attention_host;

enum { TQ_USUAL_UNPACKED_BYTES = 32 << 20 }; // for several heads at once; one head of a long context takes more

// The memory for unpacked heads, which all the caches of a GPU share. 0 if the layout is never unpacked.
size_t tq_unpacked_bytes(const tq_layout *layout);

// Whether the host is to serve this attention. Any batch reserves the memory, so that it is taken at the start.
bool tq_gpu_leaves_to_host(const tq_cache *cache, const tq_attention *attention, const tq_attention_host *host);

// The launch is as for tq_gpu_attend_bound.
void tq_gpu_attend_on_host(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch,
                           const tq_attention_host *host);

// For checks: attention of any size by this route, with the CPU as the host. It knows no sinks, cap or biases.
void tq_gpu_attend_unpacked(const tq_cache *cache, const tq_attention *attention);
