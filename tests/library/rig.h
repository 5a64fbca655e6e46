// A stand-in for a host: it hands out cells, builds masks, and keeps every row exactly, so that a test can compare the
// cache's attention with the true one. Keys and queries are seeded, with RoPE, means and uneven channels as in a model.
#pragma once

#include "cache/mirror.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define assert_ok(call) assert_int_equal(call, TQ_OK)
#define assert_below(value, limit)                                                                                     \
    do {                                                                                                               \
        const double measured = (value);                                                                               \
        const double allowed = (limit);                                                                                \
        if (!(measured < allowed)) {                                                                                   \
            fail_msg("%s is %g, not below %g", #value, measured, allowed);                                             \
        }                                                                                                              \
    } while (0)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { RIG_SEQUENCES = 128, RIG_WORKERS = 64 };

// A bit for each sequence.
typedef unsigned __int128 rig_set;

static inline rig_set only(int sequence) {
    return (rig_set)1 << sequence;
}

typedef struct {
    tq_config config; // cells, heads and sizes default to 1024, 2 and 64, and the engine to $TEST_ENGINE
    int sequences;    // that the cache is made for; defaults to TQ_USUAL_SEQUENCES
    int gqa;          // defaults to 2
    int workers;      // called one after another; defaults to 1
    bool threads;     // the workers run at the same time
    bool direct;      // on a GPU, steps take the direct route; $TEST_DIRECT sets it too
    bool cell_lists;  // masks list their cells, as llama.cpp's kv_rows do
    int streams;      // above 1, each sequence has its own cells, and a step takes neighbouring sequences
    int sliding_window;
    bool non_causal;
    float softcap;
    float alibi_bias;
    bool sinks;
    bool still_keys;    // RoPE turns nothing
    float outlier_gain; // of some key channels, undone in the queries
    float key_bias;     // in the slowest pair, which then stands still
    float query_bias;   // in the same pair
} rig_options;

typedef struct {
    rig_options options;
    tq_cache *cache;
    tq_workspace *workspace;
    tq_mask *mask;
    float frequencies[TQ_MAX_HEAD_SIZE / 2];
    float sinks[TQ_MAX_HEADS];

    rig_set *members; // by cell: the sequences that hold it
    int *positions;
    float *keys;
    float *values;
    int next_position[RIG_SEQUENCES];
    int style[RIG_SEQUENCES];        // selects the statistics of what a sequence writes
    uint64_t text[RIG_SEQUENCES];    // selects the rows that it writes at each position
    int period[RIG_SEQUENCES];       // above 0, its values repeat after this many tokens
    float key_spread[RIG_SEQUENCES]; // about their mean; with 0 and `still_keys`, all are equal
    float key_factor[RIG_SEQUENCES]; // for tests of huge and broken rows
    float value_factor[RIG_SEQUENCES];
    float key_lift[RIG_SEQUENCES]; // added to the key bias

    // The last batch.
    int tokens;
    int *token_sequences;
    int *token_positions;
    float *queries;
    float *output;
    tq_half *mask_values;
    int32_t *mask_cells;
    tq_attention attention;
} rig;

rig *rig_create(rig_options options);
void rig_destroy(rig *host);

// Gives the host a new and empty cache, as another process would have. No sequence is left.
void rig_restart(rig *host);

// One whole step, in which each of these sequences gets `tokens` more tokens, interleaved.
void rig_step(rig *host, rig_set sequences, int tokens);
void rig_fill(rig *host, rig_set sequences, int tokens, int batch);

// Attends from the sequence's present end with fresh queries and writes nothing.
void rig_probe(rig *host, int sequence, int tokens);
void rig_attend(rig *host);

// The RMS error of the last output, over the RMS of the true one.
double rig_error(const rig *host);
double rig_probe_error(rig *host, int sequence);
size_t rig_output_size(const rig *host);
float *rig_copy_output(const rig *host);
double relative_distance(const float *a, const float *reference, size_t size);

void rig_remove(rig *host, int sequence, int first_position, int end_position);
// Between streams this copies every cell, in pieces, as llama.cpp does.
void rig_share(rig *host, int from, int to);

// Moves the positions from `first_position` on. Without `tell_cache`, only the true keys turn.
void rig_shift(rig *host, int sequence, int first_position, int move, bool tell_cache);

typedef struct {
    int count;
    int next_position;
    int *positions;
    float *exact[2];
    tq_half *rows[2];
} saved_sequence;

saved_sequence rig_save(rig *host, int sequence);
// Into free cells from `first_cell` on.
void rig_restore(rig *host, int sequence, const saved_sequence *saved, int first_cell);
void saved_free(saved_sequence *saved);

// Replaces the saved rows with those that stock llama.cpp would have.
void saved_as_stock(const rig *host, saved_sequence *saved);

// The rows of the first cells as the cache holds them, with no labels. The caller frees them.
tq_half *rig_decode(rig *host, tq_side side, int cells);

int rig_window_cells(const rig *host, int sequence);

// Turns the heads of a row as RoPE does.
void rig_turn(const rig *host, int distance, float *row, int heads);

// The sequence's first free cell from `from` on.
int rig_free_cell(const rig *host, int sequence, int from);

// The step that the rig has prepared, by the direct route.
void step_directly(rig *host, const int32_t *cells);

static inline int stream_cells(const rig *host) {
    return host->options.config.cells / host->options.streams;
}

static inline int first_cell_of(const rig *host, int sequence) {
    return host->options.streams > 1 ? sequence * stream_cells(host) : 0;
}

static inline size_t row_size(const rig *host, tq_side side) {
    const tq_config *config = &host->options.config;
    return (size_t)config->heads * (size_t)(side == TQ_KEYS ? config->key_size : config->value_size);
}

static inline float *exact_row(const rig *host, tq_side side, int cell) {
    return (side == TQ_KEYS ? host->keys : host->values) + (size_t)cell * row_size(host, side);
}

static inline tq_side last_side(const rig *host) {
    return host->options.config.values_in_keys ? TQ_KEYS : TQ_VALUES;
}

// Frees `old`, and returns zeroed memory.
void *fresh(void *old, size_t count, size_t size);

// Fails the test if any count or link inside the cache is wrong, or a pool is past its budget.
void check_bookkeeping(const tq_cache *cache);

// The engines that can run here, fastest first; nullptr past the last.
const tq_engine *engine_at(int index);

float gaussian(uint64_t seed);
