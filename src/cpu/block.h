// What attention keeps while it goes through a task's cells, 128 at a time. Scores are logarithms to base 2.
#pragma once

#include "cache/mask.h"
#include "cache/rows.h"
#include "cpu/products.h"
#include "cpu/unpack.h"

enum { PARTS = TQ_TILE / TQ_ROW_BLOCK, QUERY_WORDS = TQ_MAX_BANDS * TQ_QUERY_BAND_WORDS };

// One bit for each column of a block.
typedef struct {
    uint32_t parts[PARTS];
} columns;

typedef struct {
    int tile; // TQ_NONE for a block of slots
    int32_t slots[TQ_TILE];
    columns seen[TQ_TASK_ROWS];
    columns any; // seen by some row
} block;

// The cells of a tile that share a frame.
typedef struct {
    tq_tag frame;
    columns members;
} segment;

typedef struct {
    float steps[TQ_TASK_ROWS];
    uint32_t words[TQ_TASK_ROWS * QUERY_WORDS];
} byte_queries;

#define ALIGNED alignas(64)

typedef struct {
    const tq_task *task;
    const tq_cache *cache;
    int rows;
    int tokens[TQ_TASK_ROWS];
    block block;

    // Softmax, by row. Totals and sums are relative to 2^origin.
    float *sums;
    float skip_below;
    ALIGNED float origins[TQ_TASK_ROWS];
    ALIGNED float totals[TQ_TASK_ROWS];
    ALIGNED float peaks[TQ_TASK_ROWS]; // the origin of this block's weights
    ALIGNED float masses[TQ_TASK_ROWS];
    ALIGNED float fades[TQ_TASK_ROWS]; // of the sums so far, on the way to the new origin
    ALIGNED float gains[TQ_TASK_ROWS]; // likewise, of this block's weights
    int active[TQ_TASK_ROWS];          // rows whose weights in this block count
    int active_count;
    int tiles_skipped; // in a row, whose values no row needed
    tq_byte_weights weights[TQ_TASK_ROWS];

    // The queries for one basis and shift.
    int basis;
    int shift;
    tq_tag last_frame; // whose products with them are in frame_scores[last_segment]
    int last_segment;
    float offset_scores[TQ_TASK_ROWS];
    byte_queries key_bytes;
    byte_queries shared_bytes; // for the channels that keys share with values

    ALIGNED float scores[TQ_TASK_ROWS][TQ_TILE]; // then the weights, where values are rows
    ALIGNED float value_scales[TQ_TILE];
    ALIGNED float scales[TQ_MAX_BANDS * TQ_TILE];
    ALIGNED float frame_scores[TQ_TILE][TQ_TASK_ROWS];
    ALIGNED float queries[TQ_TASK_ROWS * TQ_MAX_HEAD_SIZE]; // scaled, and rotated where they meet values
    ALIGNED float coded_queries[TQ_TASK_ROWS * TQ_MAX_HEAD_SIZE];
    ALIGNED union {
        uint32_t levels[TQ_TILE_LEVEL_WORDS];
        float floats[TQ_ROW_BLOCK * TQ_MAX_HEAD_SIZE];
    };
    ALIGNED uint32_t shared_levels[TQ_TILE_LEVEL_WORDS];
} state;

static_assert(sizeof(state) <= TQ_SCRATCH_BYTES, "the scratch must hold a task");

static inline bool is_empty(columns set) {
    return (set.parts[0] | set.parts[1] | set.parts[2] | set.parts[3]) == 0;
}

static inline bool is_full(columns set) {
    return (set.parts[0] & set.parts[1] & set.parts[2] & set.parts[3]) == UINT32_MAX;
}

static inline columns both(columns a, columns b) {
    for (int part = 0; part < PARTS; part++) {
        a.parts[part] &= b.parts[part];
    }
    return a;
}

static inline columns without(columns a, columns b) {
    for (int part = 0; part < PARTS; part++) {
        a.parts[part] &= ~b.parts[part];
    }
    return a;
}

static inline bool has(const columns *set, int column) {
    return set->parts[column / TQ_ROW_BLOCK] >> column % TQ_ROW_BLOCK & 1;
}

// For the vector that starts at `column`. A select, unlike a sum with -infinity, keeps a NaN in a hidden cell hidden.
TQ_INLINE vf select_columns(const columns *set, int column, vf inside, vf outside) {
    return v_select_bits(set->parts[column / TQ_ROW_BLOCK], column % TQ_ROW_BLOCK, inside, outside);
}

static inline float *query_of(state *s, int row) {
    return s->queries + (size_t)row * (size_t)(s->cache->layout.shared + s->cache->layout.keys.size);
}

static inline uint32_t *words_of(byte_queries *queries, int row, int size) {
    return queries->words + (size_t)row * (size_t)(size / TQ_BAND) * TQ_QUERY_BAND_WORDS;
}

static inline float *sums_of(const state *s, int row) {
    return s->sums + (size_t)row * (size_t)s->cache->layout.values.size;
}

static inline int cell_of(const state *s, int column) {
    return s->block.tile == TQ_NONE ? s->cache->slots[s->block.slots[column]].cell : s->block.tile * TQ_TILE + column;
}

static inline const uint8_t *stored_row(const state *s, tq_side side, int column) {
    const tq_cache *cache = s->cache;
    return s->block.tile == TQ_NONE ? tq_slot_row(cache, side, s->task->head, s->block.slots[column])
                                    : tq_tile_row(cache, side, s->task->head, s->block.tile * TQ_TILE + column);
}

static inline void prefetch(const void *start, size_t bytes) {
    for (size_t line = 0; line < bytes; line += 64) {
        __builtin_prefetch((const uint8_t *)start + line, 0, 2);
    }
}

// Converts the seen rows of one part of the block to floats.
static inline void load_rows(state *s, tq_side side, int part) {
    enum { ROWS_AHEAD = 16 };
    const int size = tq_side_of(s->cache, side)->size;
    const size_t row_bytes = tq_side_of(s->cache, side)->row_bytes;
    const bool halves = tq_rows_are_halves(s->cache, side);
    const uint32_t seen = s->block.any.parts[part];
    for (int i = 0; i < TQ_ROW_BLOCK; i++) {
        const int column = part * TQ_ROW_BLOCK + i;
        float *row = s->floats + (size_t)i * (size_t)size;
        if (s->block.tile != TQ_NONE) {
            prefetch(stored_row(s, side, column) + ROWS_AHEAD * row_bytes, row_bytes);
        }
        if (seen >> i & 1) {
            const uint8_t *stored = stored_row(s, side, column);
            halves ? tq_widen((const tq_half *)stored, row, size) : tq_load_bytes(stored, row, size);
        } else if (side == TQ_KEYS || s->cache->layout.shared) {
            memset(row, 0, (size_t)size * sizeof *row); // it is scored with the rest, and denormals are slow
        }
    }
}
