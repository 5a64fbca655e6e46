// A cache on a GPU: its tiles, and its copies of the tables that policy keeps.
#pragma once

#include "cache/mirror.h"
#include "gpu/prefill.h"

enum { TQ_USUAL_BATCH = 512, TQ_MOST_RANGES = 8 };

// The entries of a table that have changed.
typedef struct {
    int count;
    struct {
        int first;
        int end;
    } ranges[TQ_MOST_RANGES];
} tq_changes;

struct tq_mirror {
    tq_gpu *gpu;
    bool lacked_memory; // in a call that changed nothing, since the status was last asked for
    tq_gpu_array tiles[2];
    tq_gpu_array tables;
    size_t starts[TQ_TABLES];
    int capacities[TQ_TABLES];
    tq_changes changes[TQ_TABLES];
    atomic_bool has_new_rows;

    // What the direct route has asked the GPU for. It has arrived once the GPU's count of waits passes `asked_at`.
    uint64_t asked_at;
    tq_pinned_array rows;
    int first_slot;
    int end_slot;
    tq_pinned_array queries;
    tq_attention observed; // of those queries; no heads while no step is open
};

extern const struct tq_mirror_calls tq_gpu_mirror_calls;

// What a cache takes on a GPU, whose window also holds a whole batch until the next step.
size_t tq_mirror_bytes(const tq_layout *layout, int batch);

// What all the caches of a GPU share: the scratch, and a bit for each entry of a batch's mask.
static inline size_t tq_gpu_scratch_bytes(int cells, int batch) {
    return TQ_SCRATCH_START + TQ_GPU_SCRATCH_BYTES + TQ_SEEN_SLOT_BYTES + (size_t)cells * (size_t)(batch + 1) / 8;
}

// Enters the GPU, sends what has changed, and fills in the cache's part of a launch. Returns false if the cache has
// failed. The caller leaves the GPU in either case.
bool tq_mirror_begin(const tq_cache *cache, tq_gpu_launch *launch);

// Both record that memory ran out, if it did, and return `fits`. The second is for work that cannot be left undone
// without losing cells, and fails the GPU.
bool tq_mirror_check(const tq_cache *cache, bool fits);
bool tq_mirror_require(const tq_cache *cache, bool fits);

// Waits for the rows that the direct route has written, and copies them into the window.
void tq_mirror_collect_rows(const tq_cache *cache);

static inline tq_gpu_place tq_mirror_place(const tq_mirror *mirror, tq_table table, size_t offset) {
    return (tq_gpu_place){mirror->tables.memory, mirror->starts[table] + offset};
}

// ---- attend.c ----

// False if the GPU's local memory cannot hold the queries of this shape.
bool tq_gpu_can_attend(const tq_gpu *gpu, const tq_gpu_cache *cache);

// Sends the mask and the visible slots, and plans the groups. Returns false if the cache has failed.
bool tq_gpu_plan_attention(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch);

// The planned launch has the queries as input 0, any sinks as input 2, and the output.
void tq_gpu_attend_bound(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch);

// For queries and an output in ordinary memory. `host` may be nullptr.
void tq_gpu_attend_staged(const tq_cache *cache, const tq_attention *attention, const tq_attention_host *host);
void tq_gpu_attend(const tq_cache *cache, const tq_attention *attention);

// ---- tiles.c ----

void tq_gpu_pack(const tq_cache *cache, const int32_t *slots, int count);
void tq_gpu_read(const tq_cache *cache, const tq_transfer *transfer);
void tq_gpu_store(const tq_cache *cache, const tq_transfer *transfer);
void tq_gpu_turn(const tq_cache *cache, const int32_t *moves);
