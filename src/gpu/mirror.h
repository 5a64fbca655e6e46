// A cache on a GPU: its tiles and its window, and its copies of the tables that policy keeps.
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

// One array of the GPU has the mirrored tables, and then these.
enum { TQ_REGION_ENERGIES = TQ_TABLES, TQ_REGION_ROWS, TQ_REGIONS };

// What the engine keeps for a slot of the window.
typedef struct {
    int32_t source;    // 1 plus the slot whose rows it is yet to get on the GPU, or 0
    uint32_t ratings;  // where its scores lie among the answers, in floats
    bool is_unsent[2]; // by side
} tq_gpu_slot;

// What the GPU has been asked for policy. It has arrived once the GPU's count of waits passes `asked_at`.
typedef struct {
    uint64_t asked_at;
    tq_pinned_array floats; // the ratings, and then the runs
    size_t rating_floats;   // 0 if there are none
    tq_gpu_list runs;       // of tq_run
    int run_count;
} tq_answers;

struct tq_mirror {
    tq_gpu *gpu;
    bool lacked_memory; // in a call that changed nothing, since the status was last asked for
    tq_gpu_array tiles[2];
    tq_gpu_array tables;
    size_t starts[TQ_REGIONS];
    int capacities[TQ_REGIONS];
    tq_changes changes[TQ_TABLES];

    tq_gpu_slot *slots;
    bool has_moved_rows;
    atomic_bool has_unsent_rows;

    tq_answers answers;
    int open_heads; // the query heads of a direct step that policy has yet to finish, or 0
};

extern const struct tq_mirror_calls tq_gpu_mirror_calls;

// What a cache takes on a GPU, whose window also holds a whole batch until the next step.
size_t tq_mirror_bytes(const tq_layout *layout, int batch);

// A bit for each entry of a batch's mask, and for each cell that any of its tokens sees.
static inline size_t tq_gpu_mask_bytes(int cells, int tokens) {
    return TQ_CEIL_DIV((size_t)cells, TQ_TILE) * (TQ_TILE / 8) * (size_t)(tokens + 1);
}

// What all the caches of a GPU share.
static inline size_t tq_gpu_scratch_bytes(int cells, int batch) {
    return TQ_SCRATCH_START + TQ_GPU_SCRATCH_BYTES + TQ_LIST_BYTES + TQ_ANSWER_BYTES + tq_gpu_mask_bytes(cells, batch);
}

// Enters the GPU, sends what has changed, and fills in the cache's part of a launch. Returns false if the cache has
// failed. The caller leaves the GPU in either case.
bool tq_mirror_begin(const tq_cache *cache, tq_gpu_launch *launch);

// Both record that memory ran out, if it did, and return `fits`. The second is for work that cannot be left undone
// without losing cells, and fails the GPU.
bool tq_mirror_check(const tq_cache *cache, bool fits);
bool tq_mirror_require(const tq_cache *cache, bool fits);

// The start of an entry.
tq_gpu_place tq_mirror_place(const tq_cache *cache, int region, int index);

// ---- window.c ----

void tq_gpu_touch_row(const tq_cache *cache, int slot, tq_side side);
void tq_gpu_remove_row(const tq_cache *cache, int slot, int last);

// Brings the GPU's rows up to date with those calls.
void tq_gpu_update_rows(const tq_cache *cache, tq_gpu_launch launch);

// ---- observe.c ----

// Room for the answers of a usual batch. Returns false if there is no memory.
bool tq_gpu_reserve_answers(const tq_cache *cache);

// A step's questions, as lists.
typedef struct {
    struct {
        uint32_t list;
        int count;
    } energies, ratings, runs;
} tq_questions;

// After tq_observe_mask. The caller sends the lists. `attention` may be nullptr.
tq_questions tq_gpu_list_questions(tq_cache *cache, const tq_attention *attention);

// For questions that could not be sent.
void tq_gpu_forget_questions(const tq_cache *cache);

// The launch has the queries as input 0 and any sinks as input 2. Attention may have added the energies already.
void tq_gpu_ask_about_queries(const tq_cache *cache, const tq_questions *questions, tq_gpu_launch launch);

// Asks the rest, and has all the answers sent back.
void tq_gpu_ask_about_rows(const tq_cache *cache, const tq_questions *questions, tq_gpu_launch launch);

void tq_gpu_start_energies(const tq_cache *cache, int entry, int parent);
void tq_gpu_observe(tq_cache *cache, const tq_attention *attention);
const float *tq_gpu_rating_scores(const tq_cache *cache, int slot);
tq_measured_keys tq_gpu_measure(const tq_cache *cache, const tq_run *run, int head);

// ---- attend.c ----

// False if the GPU's local memory cannot hold the queries of this shape.
bool tq_gpu_can_attend(const tq_gpu *gpu, const tq_gpu_cache *cache);

// Binds the queries and sinks of an attention in ordinary memory. Returns false if there is no memory.
bool tq_gpu_stage_queries(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch);

// The part of a plan that says where the queries lie and how they score.
tq_gpu_attention tq_gpu_describe_queries(const tq_attention *attention);

// Sends the mask, lists the visible slots, and plans the groups. The caller sends the lists. Returns false if there is
// no memory.
bool tq_gpu_plan_attention(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch);

// The planned launch has the queries as input 0, any sinks as input 2, and the output. It also answers the questions
// about energies, and takes them from the list.
void tq_gpu_attend_bound(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch,
                         tq_questions *questions);

// For queries and an output in ordinary memory. `host` may be nullptr.
void tq_gpu_attend_staged(const tq_cache *cache, const tq_attention *attention, const tq_attention_host *host);
void tq_gpu_attend(const tq_cache *cache, const tq_attention *attention);

// ---- tiles.c ----

void tq_gpu_pack(const tq_cache *cache, const int32_t *slots, int count);
void tq_gpu_read(const tq_cache *cache, const tq_transfer *transfer);
void tq_gpu_store(const tq_cache *cache, const tq_transfer *transfer);
void tq_gpu_turn(const tq_cache *cache, const int32_t *moves);
