// What an engine does for the cache: arithmetic on its layout, and no policy.
#pragma once

#include "cache/cache.h"
#include "weights/matrix.h"

enum {
    TQ_TASK_ROWS = 128, // queries that share one unpacking of a tile
    TQ_CODE_BATCH = 16, // cells that are coded together
    TQ_SCRATCH_BYTES = 3 << 19,
};

// Attention of some queries of one slice and one cache head over some of the cells. A query is a row: the heads that
// share the cache head, token after token.
typedef struct {
    const tq_cache *cache;
    const tq_attention *attention;
    int slice;
    int head;
    int first_row;
    int rows;
    int first_tile;
    int end_tile;
    bool window; // whether the window's slots belong to this task
} tq_task;

// A softmax in progress, per row: a score near the largest, the sum of e^(score - largest), and the values summed with
// those weights. Values stay as they are stored, which is rotated unless they are f16.
typedef struct {
    float *largest;
    float *total;
    float *sums; // [row][value size]
} tq_softmax;

// What coding and decoding work in. With the largest heads it would not fit on the stack of every system's threads.
typedef struct tq_coding {
    alignas(64) float rows[TQ_CODE_BATCH * TQ_MAX_HEAD_SIZE];
    alignas(64) uint8_t engine[152 << 10];
} tq_coding;

static_assert(sizeof(tq_coding) <= TQ_SCRATCH_BYTES, "a worker's scratch serves for coding too");

// Up to TQ_CODE_BATCH cells of one head, with a row of floats for each. Keys share a frame.
typedef struct {
    int head;
    tq_tag frame;
    int count;
    int32_t cells[TQ_CODE_BATCH];
    tq_coding *scratch; // its rows are [count][size], and values are rotated
    // nullptr, or the scales that the rows were decoded from: per cell, a key's nibbles or a value's scale byte.
    const uint8_t (*known_scales)[1 + TQ_MAX_BANDS];
} tq_code_batch;

struct tq_engine {
    const char *name;

    // nullptr for a CPU level. A GPU engine has these, and the fastest level's calls for rows in ordinary memory.
    const struct tq_mirror_calls *mirror;

    // `scratch` is TQ_SCRATCH_BYTES, aligned to 64.
    void (*attend)(const tq_task *task, tq_softmax result, void *scratch);

    // Codes a side whose tiles are not rows. Overwrites the batch's rows.
    void (*encode)(const tq_cache *cache, tq_side side, const tq_code_batch *batch);

    // The reverse, for `count` cells from `first_cell` on that share a tile and, for keys, a frame. Keys come out as
    // they were coded, before any shift. The vector levels work in the cache's scratch, beside its rows.
    void (*decode)(const tq_cache *cache, tq_side side, int head, int first_cell, int count, float *rows);

    void (*widen)(const tq_half *halves, float *row, int size);
    void (*narrow)(const float *row, tq_half *halves, int size);
    void (*load_bytes)(const uint8_t *stored, float *row, int size);
    void (*store_bytes)(const float *row, uint8_t *stored, int size);
    void (*rotate)(float *row, int size, uint64_t seed);
    void (*rotate_back)(float *row, int size, uint64_t seed);
    void (*code_key)(tq_basis basis, const float *key, float *coded, int size);
    void (*uncode_key)(tq_basis basis, float *coded, float *key, int size);
    float (*dot)(const float *a, const float *b, int size);

    // For the plain quantizers: the index of the level nearest to each x * factor, and levels[index] * factor.
    void (*find_levels)(const float *x, float factor, const float *levels, int level_count, uint8_t *indices, int size);
    void (*read_levels)(const uint8_t *indices, const float *levels, float factor, float *x, int size);

    // TQ weights. Finite rows become blocks as a file holds them; `importance` has an entry per column, or is nullptr.
    void (*encode_weights)(tq_weight_type type, const float *values, size_t rows, size_t columns,
                           const float *importance, uint8_t *bytes);
    // Rotates and rounds a vector, into TQ_INPUT_WORDS for each block.
    void (*prepare_input)(const float *values, size_t blocks, uint32_t *words);
    // Products past the group's rows are undefined.
    void (*multiply_weights)(tq_group group, const uint32_t *const *inputs, int count, float products[][TQ_GROUP]);
};

// nullptr if this machine has no such engine.
const tq_engine *tq_engine_find(const char *name);

tq_status tq_cache_create_on(const tq_engine *engine, const tq_config *config, int sequences, tq_cache **cache);

// ---- What engines need to know of a task ----

static inline int tq_task_group(const tq_task *task) {
    return task->attention->heads / task->cache->layout.heads;
}

// The token of a row, within its slice.
static inline int tq_task_token(const tq_task *task, int row) {
    return (task->first_row + row) / tq_task_group(task);
}

static inline int tq_task_query_head(const tq_task *task, int row) {
    return task->head * tq_task_group(task) + (task->first_row + row) % tq_task_group(task);
}

static inline const float *tq_query(const tq_attention *attention, int slice, int token, int head) {
    return attention->queries + (size_t)slice * attention->slice_stride + (size_t)token * attention->token_stride +
           (size_t)head * attention->head_stride;
}

static inline const float *tq_task_query(const tq_task *task, int row) {
    return tq_query(task->attention, task->slice, tq_task_token(task, row), tq_task_query_head(task, row));
}

static inline void tq_softmax_start(const tq_task *task, tq_softmax softmax) {
    for (int row = 0; row < task->rows; row++) {
        softmax.largest[row] = TQ_NO_SCORE;
        softmax.total[row] = 0;
    }
    memset(softmax.sums, 0, (size_t)task->rows * (size_t)task->cache->layout.values.size * sizeof *softmax.sums);
}

// The turn that moving by some positions gives a key.
typedef struct {
    float cosines[TQ_MAX_HEAD_SIZE / 2];
    float sines[TQ_MAX_HEAD_SIZE / 2];
} tq_turn;

void tq_turn_for(const tq_cache *cache, int shift, tq_turn *turn);
void tq_turn_key(const tq_cache *cache, const tq_turn *turn, float *key);

// Changes a query so that it scores unmoved keys as the original scores moved ones.
void tq_turn_query(const tq_cache *cache, const tq_turn *turn, float *query);
