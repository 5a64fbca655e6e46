// The direct route: a step on rows and queries that are already on the GPU. Nothing here waits for the GPU. What policy
// needs to know is sent back meanwhile, and the cache is sealed at the start of its next step.
#pragma once

#include "gpu/prefill.h"

// How our work is ordered with a host's. With no events, it is not. With events alone, the host records `ready` before
// the call, and follows `done` after it. With a stream too, our kernels run on that stream, which spares the GPU two
// changes of stream, and the events are ours to use.
typedef struct {
    void *ready;
    void *done;
    void *stream;
} tq_handover;

typedef struct {
    tq_gpu_place place; // no memory for a side that is not written now
    size_t row_bytes;
    bool is_half;
} tq_direct_rows;

typedef struct {
    const int32_t *cells; // in ordinary memory
    int count;
    bool claims; // else an earlier call claimed the cells, for the other side
    tq_direct_rows rows[2];

    const tq_attention *attention; // or nullptr; its own pointers count only as nullptr or not
    tq_gpu_place queries;
    tq_gpu_place sinks;
    tq_gpu_place output;
    const tq_attention_host *host; // for a large batch, or nullptr
    bool observes;
} tq_direct_step;

tq_status tq_direct_run(tq_cache *cache, const tq_direct_step *step, tq_handover handover);

void tq_handover_begin(tq_gpu *gpu, tq_handover handover);
void tq_handover_end(tq_gpu *gpu, tq_handover handover);
