// What the engine tells its kernels. Every kernel takes the same buffers and the same arguments.
#pragma once

#include "cache/tile.h"

#define TQ_GPU_KERNELS(X)                                                                                              \
    X(write)                                                                                                           \
    X(move)                                                                                                            \
    X(rate)                                                                                                            \
    X(measure)                                                                                                         \
    X(prepare)                                                                                                         \
    X(encode)                                                                                                          \
    X(export)                                                                                                          \
    X(turn)                                                                                                            \
    X(attend4)                                                                                                         \
    X(attend8)                                                                                                         \
    X(unpack)                                                                                                          \
    X(place)                                                                                                           \
    X(finish)                                                                                                          \
    X(prepare_inputs)                                                                                                  \
    X(multiply)                                                                                                        \
    X(look_up)                                                                                                         \
    X(widen)                                                                                                           \
    X(place_products)                                                                                                  \
    X(mask)

#define TQ_GPU_KERNEL_NUMBER(name) TQ_KERNEL_##name,
typedef enum { TQ_GPU_KERNELS(TQ_GPU_KERNEL_NUMBER) TQ_KERNELS } tq_kernel;

// The common buffer has the constants, and then scratch. Input 3 has the launch's lists, which are named by their
// offsets. Rows of keys and of values come through the two after it.
enum { TQ_BUFFER_KEYS, TQ_BUFFER_VALUES, TQ_BUFFER_TABLES, TQ_BUFFER_COMMON, TQ_BUFFER_INPUT };
enum {
    TQ_LIST_INPUT = 3,
    TQ_ROW_INPUT,
    TQ_INPUTS = TQ_ROW_INPUT + 2,
    TQ_BUFFER_OUTPUT = TQ_BUFFER_INPUT + TQ_INPUTS,
    TQ_BUFFERS
};
enum { TQ_SCRATCH_START = 16384, TQ_GPU_SCRATCH_BYTES = 12 << 20 };

enum {
    TQ_USUAL_GROUP = 128,     // threads
    TQ_MOST_GROUP_ROWS = 8,   // queries that share one unpacking of a tile
    TQ_PARTS = 4,             // of a tile: the cells in one row of value planes
    TQ_PART = 32,             // cells
    TQ_MOST_PARTS = 32,       // in a round of attention
    TQ_ROW_PADDING = 4,       // words after a row in local memory, so that the next row starts in other banks
    TQ_FRAME_ENTRIES = 32,    // frames whose means are scored together
    TQ_QUERY_BAND_WORDS = 8,  // a band of a query as bytes, and what goes with them
    TQ_PLACED_ROWS = 4,       // of a product, that one thread moves
    TQ_INPUTS_PER_GROUP = 8,  // vectors that share one reading of TQ weights
    TQ_INPUT_BLOCK_WORDS = 12 // a block of such a vector as bytes, then their step, and padding for wide loads
};

typedef struct {
    tq_codebook books[TQ_MAX_WIDTH + 1];
    float stretches[2][TQ_MAX_WIDTH + 1]; // by side and width
    float spreads[TQ_BYTE_WIDTH + 1];
    float centroids[2][16]; // of TQ weights, by type
    uint32_t weight_levels[2][4];
    float weight_units[2];
} tq_gpu_constants;

typedef struct {
    uint64_t tags; // these are offsets in the buffer of tables
    uint64_t slot_rows;
    uint64_t energies;
    uint64_t frames;
    uint64_t frame_data;
    uint64_t bases;
    uint64_t turns;
    tq_side_layout keys;
    tq_side_layout values;
    int32_t shared;
    int32_t rope_size;
    int32_t rope_offset;
    int32_t rope_halves;
    int32_t heads;
    int32_t tiles;
    int32_t slot_count;
    int32_t tag_bytes;
    uint32_t slot_bytes;
    uint32_t frame_bytes;
    uint32_t basis_bytes;
    // The rest follows from the above. A kernel would take a division for each, and a register to keep it in.
    uint32_t frame_head_bytes;
    uint32_t basis_head_bytes;
    int32_t narrow_width; // of the values' last band
    int32_t wide_bands;   // the first ones, which have one more bit
    float wide_unit;      // tq_value_unit of those
} tq_gpu_cache;

// Where one stored side lies in rows that a caller gives or takes.
enum { TQ_FROM_SLOTS = -1, TQ_FROM_ZEROS = -2, TQ_FROM_NOWHERE = -3 };
typedef struct {
    uint64_t row_bytes;
    int32_t input; // 0 or 1 among the inputs for rows, or one of the above
    int32_t is_half;
    uint32_t offset; // in elements
    uint32_t head_stride;
} tq_gpu_rows;

typedef struct {
    int32_t cell;
    int32_t row; // a slot, or the number of a given row
    int32_t frame;
    uint8_t flags;
    uint8_t number;      // of the token in its sequence
    uint8_t jobs_before; // in the group of jobs whose values are compared for repeats
    uint8_t group_jobs;  // 0 if the value gets no noise
} tq_gpu_job;

enum { TQ_JOB_KEY = 1, TQ_JOB_VALUE = 2, TQ_JOB_KNOWN = 4 }; // the last: the row was decoded from given scales

typedef struct {
    int32_t to;
    int32_t from;
} tq_gpu_move;

enum { TQ_MOVED_HALVES = 128 }; // by one group

// Something that policy wants to know, about the items of a list. See kernels/observe.h.
typedef struct {
    int32_t subject;
    int32_t count;
    uint32_t items;
    uint32_t answer; // its place in the output, in floats
    float kept;      // the share of the old energies that stays
} tq_gpu_question;

typedef struct {
    uint16_t slice;
    uint16_t token;
    float weight;
} tq_gpu_sample;

// The answer about one head of a run has so many arrays by channel, and then the count of usual keys.
enum { TQ_MEASURED_MEAN, TQ_MEASURED_VARIANCE, TQ_MEASURED_ENERGY, TQ_MEASURED_BOUNDS, TQ_MEASURED_ARRAYS };

static inline int tq_gpu_measured_floats(int size) {
    return TQ_MEASURED_ARRAYS * size + 1;
}

// A slot of the window that some token of a slice sees.
typedef struct {
    int32_t slot;
    int32_t cell;
} tq_gpu_seen_slot;

// A part's scores for one row are followed by some terms. Its weights later take only the first half of their room.
enum { TQ_PART_STRIDE = TQ_PART + TQ_ROW_PADDING, TQ_FREED_QUADS = TQ_PART / 2 / 4 };

// Offsets of the attention kernel's arrays in local memory, in words.
typedef struct {
    int row_tokens, row_heads, largest, fades, frames, biases, seen, tops, pending;
    int scores, more_sums, bands, queries, query_bands, end;
} tq_gpu_locals;

static inline int tq_take_words(int *end, int words) {
    *end += words;
    return *end - words;
}

// Arrays of a fixed size come first, so that their offsets are constants in each kernel. `rows` is a multiple of 4.
static inline tq_gpu_locals tq_gpu_locals_for(int rows, int parts, int shares, const tq_gpu_cache *cache) {
    const int size = cache->shared + cache->keys.size;
    tq_gpu_locals at;
    at.end = 4; // after the flags
    at.row_tokens = tq_take_words(&at.end, rows);
    at.row_heads = tq_take_words(&at.end, rows);
    at.largest = tq_take_words(&at.end, 2 * rows);
    at.fades = tq_take_words(&at.end, rows);
    at.frames = tq_take_words(&at.end, 2 * TQ_FRAME_ENTRIES);
    at.biases = tq_take_words(&at.end, TQ_FRAME_ENTRIES * rows);
    at.seen = tq_take_words(&at.end, TQ_MOST_PARTS * rows);
    at.tops = tq_take_words(&at.end, TQ_MOST_PARTS * rows);
    at.pending = tq_take_words(&at.end, 4 * TQ_MOST_PARTS);
    // A new token's key and value pass through this array before there are any scores.
    at.scores = tq_take_words(&at.end, TQ_MAX(parts * rows * TQ_PART_STRIDE, cache->keys.size + cache->values.size));
    // The shares' sums of values go into the room that weights leave free, and those that do not fit go here.
    const int sum_quads = shares > 1 ? shares * cache->values.size / 4 : 0;
    at.more_sums = tq_take_words(&at.end, 4 * rows * TQ_MAX(sum_quads - parts * TQ_FREED_QUADS, 0));
    at.queries = tq_take_words(&at.end, rows * (size + TQ_ROW_PADDING));
    at.query_bands = tq_take_words(&at.end, rows * size / TQ_BAND * TQ_QUERY_BAND_WORDS);
    at.bands = tq_take_words(&at.end, 4 * tq_bands(&cache->keys));
    return at;
}

// The floats that one query leaves in the scratch for one split: its sums, its largest score and its total.
static inline int tq_gpu_partial_floats(const tq_gpu_cache *cache) {
    return cache->values.size + 4;
}

typedef struct {
    uint64_t head_stride; // in floats
    uint64_t token_stride;
    uint64_t slice_stride;
    uint64_t mask_joined; // offsets in the mask's buffer, which starts with each slice's first and end tile
    uint64_t mask_bits;
    uint64_t mask_biases; // 0 for none
    int32_t mask_tiles;   // for each token
    int32_t heads;
    int32_t tokens;    // in a slice
    int32_t group;     // query heads for each of the cache
    int32_t more_sums; // these four are from tq_gpu_locals
    int32_t queries;
    int32_t query_bands;
    int32_t bands;
    int32_t chunk_rows;
    int32_t chunks;
    int32_t splits; // of a chunk's cells: the window's, and then the tiles'
    int32_t window_splits;
    int32_t split_slots; // in each of the window's splits
    int32_t split_tiles; // in each of the others
    int32_t round_parts; // the most in a round, a multiple of TQ_PARTS
    int32_t shares;      // threads that sum the same channels
    int32_t first_chunk; // of this launch, counted through all heads and slices
    int32_t has_sinks;
    int32_t writes;        // each slice has one token, whose slot is its newest and is yet to get its rows
    uint32_t seen_slots;   // a list of the slots that each slice sees, oldest first
    uint32_t window_edges; // a list of each slice's first and end index in that
    float scale;
    float softcap;
    float alibi_bias;
} tq_gpu_attention;

// The part of an attention that the host is given in one call.
typedef struct {
    int32_t slice;
    int32_t first_head; // of the cache
    int32_t heads;
    int32_t first_cell;
    int32_t cells;
    int32_t first_token; // of the slice
    int32_t tokens;
    int32_t unused;
} tq_gpu_pass;

// A row of f16 in local memory. An odd length puts the same channel of neighbouring rows in different banks.
static inline int tq_gpu_staged_words(int size) {
    return size / 2 + 1;
}

// Vectors are numbered through three dimensions.
typedef struct {
    uint64_t strides[3]; // in bytes
    uint32_t counts[3];
    uint32_t unused;
} tq_gpu_vectors;

typedef struct {
    tq_gpu_vectors inputs;
    tq_gpu_vectors outputs;
    tq_gpu_vectors choices; // an expert or a row for each output; no counts for a plain product
    uint32_t type;
    uint32_t matrix_rows;
    uint32_t matrix_blocks;
    uint32_t first_block; // of the view
    uint32_t blocks;
    uint32_t first_row;
    uint32_t rows;
    uint32_t group_rows; // that one group multiplies
    uint32_t unused;
    uint32_t slices[2];     // of the view
    uint32_t slice_rows[2]; // from one slice to the next
} tq_gpu_product;

// Rows of a mask, on their way to the CPU as bits.
typedef struct {
    uint64_t token_stride; // in f16
    uint64_t slice_stride;
    int32_t tokens;
    int32_t columns;
    int32_t words; // of 32 bits in a row of the output. The last is set to `mark` if the row has a bias.
    uint32_t mark;
} tq_gpu_mask_rows;

typedef struct {
    uint64_t offsets[TQ_INPUTS + 1]; // in the inputs and the output
    tq_gpu_cache cache;
    tq_gpu_rows key_rows;
    tq_gpu_rows value_rows;
    tq_gpu_attention attention;
    tq_gpu_pass pass;
    tq_gpu_product product;
    tq_gpu_mask_rows mask;
    uint32_t list;
    int32_t count;  // in the list
    int32_t number; // a first job, row or group
    int32_t unused;
} tq_gpu_arguments;
