// libturboquant: a key-value cache for attention, packed into 2 to 4 bits per value.
//
// One tq_cache serves one attention layer. A step is: claim cells, write their keys and values, attend, observe, seal.
// The library starts no threads and prints nothing. Its only global state is the GPUs that it has opened. Calls on one
// object must not overlap, except where a function says so.
#ifndef TURBOQUANT_H
#define TURBOQUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(TQ_BUILDING_SHARED) && defined(_WIN32)
#define TQ_API __declspec(dllexport)
#elif defined(TQ_BUILDING_SHARED)
#define TQ_API __attribute__((visibility("default")))
#else
#define TQ_API
#endif

#define TQ_MAX_HEAD_SIZE 768   // head sizes are multiples of 16 up to this
#define TQ_MAX_HEADS 1024      // of keys, and of queries
#define TQ_MAX_CELLS (1 << 24) // in one cache
#define TQ_MAX_BATCH 32768     // cells claimed between two seals
#define TQ_USUAL_SEQUENCES 4   // as llama-server has by default

typedef enum {
    TQ_OK,
    TQ_ERROR_ARGUMENT,
    TQ_ERROR_SHAPE,
    TQ_ERROR_LIMIT,
    TQ_ERROR_MEMORY,
    TQ_ERROR_ENGINE,
    TQ_ERROR_DEVICE, // a GPU failed, and its caches are lost; after any other error a cache goes on working
} tq_status;

typedef enum { TQ_TURBO2, TQ_TURBO2_5, TQ_TURBO3, TQ_TURBO3_5, TQ_TURBO4, TQ_Q8_0, TQ_F16, TQ_TYPE_COUNT } tq_type;

typedef enum { TQ_KEYS, TQ_VALUES } tq_side;

typedef uint16_t tq_half; // IEEE binary16

TQ_API const char *tq_version(void);
TQ_API const char *tq_status_text(tq_status status);
TQ_API const char *tq_type_name(tq_type type);
TQ_API bool tq_type_is_turbo(tq_type type);

// Accepts any letter case, and "turbo3_0" for "turbo3".
TQ_API tq_status tq_type_parse(const char *name, tq_type *type);

// The CPU engines that this machine can run, fastest first; NULL past the last.
TQ_API const char *tq_engine_name(int index);

// The engine that `name` selects here, or NULL if there is none. NULL, "" and "cpu" select the fastest CPU engine.
// "cuda", "hip" and "opencl" select a GPU: the first, or after a colon one by its number, PCI address or name. The
// first use of a GPU compiles its kernels and checks them against the CPU's.
TQ_API const char *tq_engine_resolve(const char *name);

// Why `name` selects no engine, or why its GPU has failed since. NULL if all is well.
TQ_API const char *tq_engine_problem(const char *name);

// ---- The cache ----

// Which channels of a key RoPE turns together. Knowing it improves quality.
typedef struct {
    int size;    // channels that turn; 0 for none
    int offset;  // the first of them
    bool halves; // channel i pairs with i + size / 2 (NeoX), not with its neighbour
} tq_rope;

typedef struct {
    tq_type key_type;
    tq_type value_type;
    int cells;
    int heads;
    int key_size;
    int value_size;
    bool values_in_keys; // MLA: a value is the start of its key, and only keys are written
    tq_rope rope;
    bool dense_values;  // never skip values whose attention weight is negligible
    const char *engine; // as for tq_engine_resolve
} tq_config;

typedef struct tq_cache tq_cache;

// A cache has a fixed budget, with a window of precise tokens for each of `sequences`. Any number of sequences may use
// it; more than that share those windows. Memory is committed as cells are written, and a cell that was never written
// holds zeros.
TQ_API tq_status tq_cache_create_for(const tq_config *config, int sequences, tq_cache **cache);

// That budget: the most that the cache holds between steps. A step also holds its batch as it came.
TQ_API tq_status tq_cache_size_for(const tq_config *config, int sequences, size_t *bytes);

// The same for TQ_USUAL_SEQUENCES, and the size for one sequence.
TQ_API tq_status tq_cache_create(const tq_config *config, tq_cache **cache);
TQ_API tq_status tq_cache_size(const tq_config *config, size_t *bytes);

TQ_API void tq_cache_destroy(tq_cache *cache);
TQ_API void tq_cache_clear(tq_cache *cache);

// Drops what `cells` held and makes room for new tokens, given oldest first.
TQ_API tq_status tq_cache_claim(tq_cache *cache, const int32_t *cells, int count);

// Stores one side of a claimed cell. `row` holds every head. Threads may write different cells at the same time.
TQ_API tq_status tq_cache_write(tq_cache *cache, tq_side side, int32_t cell, const float *row);

// How keys change with their position. It is the same in every shift of one cache.
typedef struct {
    tq_rope rope;
    const float *frequencies; // the angle per position of each pair
    const float *gains;       // the factor that each channel of a key got after RoPE, or NULL
} tq_positions;

// Moves cells to other positions without coding them again. `moves` has an entry for every cell.
TQ_API tq_status tq_cache_shift(tq_cache *cache, const int32_t *moves, const tq_positions *positions);

// Rows as plain f16, each holding every head. Their lowest mantissa bits let tq_cache_import find the same codes again,
// in any cells of any cache of the same shape and types. The rows of a sequence may come in any number of calls, in
// the order of their cells and with no step in between. Import the keys of a range before its values.
TQ_API tq_status tq_cache_export(tq_cache *cache, tq_side side, int32_t first_cell, int count, tq_half *rows);
TQ_API tq_status tq_cache_import(tq_cache *cache, tq_side side, int32_t first_cell, int count, const tq_half *rows);

// ---- Work shared among threads ----

// Scratch memory for one team of threads. It does not grow with the context, and serves any number of caches in turn.
typedef struct tq_workspace tq_workspace;

TQ_API tq_status tq_workspace_create(int max_workers, tq_workspace **workspace);
TQ_API void tq_workspace_destroy(tq_workspace *workspace);

// A function that takes a worker is called once for each index below `count`, at the same time or one after another.
// Its result is complete when all those calls have returned.
typedef struct {
    tq_workspace *workspace;
    int index;
    int count;
} tq_worker;

// ---- Masks ----

// Which cells each token sees. Tokens come in slices of equal length, and each slice has its own columns.
typedef struct {
    int slices;
    int tokens; // in each slice
    int columns;
    const tq_half *values; // added to the scores: 0 or a bias to see a column, -infinity to hide it; NULL sees all
    size_t token_stride;   // in elements of `values`
    size_t slice_stride;
    const int32_t *cells; // [slices][columns], ascending, then -1 as padding; NULL for consecutive cells:
    int32_t first_cell;   //   column 0 of slice s is cell first_cell + s * slice_cells
    int32_t slice_cells;
} tq_mask_source;

// A mask in the form that kernels read. One serves every layer of a step.
typedef struct tq_mask tq_mask;

TQ_API tq_status tq_mask_create(tq_mask **mask);
TQ_API void tq_mask_destroy(tq_mask *mask);

// Call tq_mask_begin once, then tq_mask_load on each worker. The source's arrays must outlive the mask's use.
TQ_API tq_status tq_mask_begin(tq_mask *mask, const tq_mask_source *source);
TQ_API void tq_mask_load(tq_mask *mask, tq_worker worker);

// ---- Attention ----

typedef struct {
    const tq_mask *mask;
    const float *queries;
    int heads;          // a multiple of the cache's
    size_t head_stride; // in floats
    size_t token_stride;
    size_t slice_stride;
    float scale;
    float softcap;      // 0 for none
    float alibi_bias;   // the largest ALiBi bias; 0 for none
    const float *sinks; // one score per head, or NULL
    float *output;      // [slices][tokens][heads][value_size]
} tq_attention;

// Every worker gets the same status, except that worker 0 alone drives a GPU and learns of its failure.
TQ_API tq_status tq_attend(const tq_cache *cache, const tq_attention *attention, tq_worker worker);

// Learns from the mask which sequence each new cell belongs to, and from the queries which channels matter. Then picks
// the cells that leave the precise window. `attention` is NULL for a step that only wrote.
TQ_API tq_status tq_cache_observe(tq_cache *cache, const tq_attention *attention);

// Packs the cells that tq_cache_observe picked.
TQ_API tq_status tq_cache_seal(tq_cache *cache, tq_worker worker);

// ---- The quantizers of the TurboQuant paper (arXiv 2504.19874), on plain vectors ----

#define TQ_MAX_DIMENSION (1 << 20)

typedef enum {
    TQ_QUANTIZER_MSE,           // least squared error
    TQ_QUANTIZER_INNER_PRODUCT, // unbiased inner products: one of the bits codes the residual's signs (QJL)
} tq_quantizer_kind;

// It never changes once made, so threads may share it.
typedef struct tq_quantizer tq_quantizer;

// `bits` is 1 to 4. Codes can be read by any quantizer that was made with the same arguments.
TQ_API tq_status tq_quantizer_create(tq_quantizer_kind kind, int dimension, int bits, uint64_t seed,
                                     tq_quantizer **quantizer);
TQ_API void tq_quantizer_destroy(tq_quantizer *quantizer);

// The size of one vector's code.
TQ_API size_t tq_quantizer_code_bytes(const tq_quantizer *quantizer);

// Vectors and codes lie back to back. A vector that is not finite is an error.
TQ_API tq_status tq_quantize(const tq_quantizer *quantizer, const float *vectors, size_t count, void *codes);
TQ_API tq_status tq_dequantize(const tq_quantizer *quantizer, const void *codes, size_t count, float *vectors);

// The product of one query with each coded vector, without rotating those back.
TQ_API tq_status tq_quantized_products(const tq_quantizer *quantizer, const float *query, const void *codes,
                                       size_t count, float *products);

#ifdef __cplusplus
}
#endif

#endif
