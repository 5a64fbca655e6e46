// The check at start-up: a short life of a cache that needs every kernel, and a product with TQ weights.
#include "cache/mask.h"
#include "cache/rows.h"
#include "gpu/masks.h"
#include "gpu/open.h"
#include "gpu/prefill.h"
#include "gpu/weights.h"

#include <stdlib.h>

enum {
    LARGEST_HEAD = 128,
    MOST_HEADS = 2,
    GROUP = 4,
    CELLS = 256,
    WINDOW = 96,
    SINK = 40, // the cell that the first queries point at
    MOVE = -77,
    MOST_TOKENS = 3,
    LONGEST_ROW = MOST_HEADS * LARGEST_HEAD,
    BLOCKS = 2
};

// Rounding queries and inputs to bytes gives errors under 1%. A kernel that loses one part of 32 cells gives 30%.
static constexpr double KERNEL_ERROR = 0.03;

// Rows, queries and outputs are dense for the shape in use.
typedef struct {
    float rows[2][CELLS * LONGEST_ROW];
    float queries[MOST_TOKENS * GROUP * LONGEST_ROW];
    float output[MOST_TOKENS * GROUP * LONGEST_ROW];
    float expected[MOST_TOKENS * GROUP * LONGEST_ROW];
    float decoded[2][CELLS * LONGEST_ROW];
    tq_half exported[2][CELLS * LONGEST_ROW];
    int32_t cells[CELLS];
    int32_t moves[CELLS];
    float frequencies[LARGEST_HEAD / 2];
    int heads;
    int size;
    tq_mask *mask;
    tq_workspace *workspace;
} trial;

static float noise(uint64_t seed) {
    return (float)(tq_mix(seed) % 2001) / 1000 - 1;
}

static bool agree(const float *found, const float *expected, size_t count, double tolerance) {
    double error = 0;
    double energy = 0;
    for (size_t i = 0; i < count; i++) {
        error += ((double)found[i] - expected[i]) * ((double)found[i] - expected[i]);
        energy += (double)expected[i] * expected[i];
    }
    return error < tolerance * tolerance * energy;
}

static int row_length(const trial *work) {
    return work->heads * work->size;
}

static void make_rows(trial *work) {
    const int length = row_length(work);
    for (int i = 0; i < CELLS * length; i++) {
        work->rows[TQ_KEYS][i] = noise((uint64_t)i) * (i % work->size < work->size / 4 ? 2.0F : 1.0F);
        work->rows[TQ_VALUES][i] = noise(~(uint64_t)i);
    }
    for (int i = 0; i < MOST_TOKENS * GROUP * length; i++) {
        const int head = i / work->size / GROUP % work->heads;
        work->queries[i] =
            work->rows[TQ_KEYS][SINK * length + head * work->size + i % work->size] * 2 + noise((uint64_t)i << 32);
    }
    for (int cell = 0; cell < CELLS; cell++) {
        work->cells[cell] = cell;
        work->moves[cell] = cell < CELLS / 4 ? 0 : MOVE;
    }
    for (int pair = 0; pair < work->size / 2; pair++) {
        work->frequencies[pair] = 1 / (float)(1 + pair);
    }
}

static tq_attention attention_for(trial *work, int tokens) {
    tq_mask_begin(work->mask, &(tq_mask_source){.slices = 1, .tokens = tokens, .columns = CELLS});
    tq_mask_load(work->mask, (tq_worker){work->workspace, 0, 1});
    return (tq_attention){.mask = work->mask,
                          .queries = work->queries,
                          .heads = GROUP * work->heads,
                          .head_stride = (size_t)work->size,
                          .token_stride = GROUP * (size_t)row_length(work),
                          .scale = 1 / sqrtf((float)work->size),
                          .output = work->output};
}

static tq_status write_directly(trial *work, tq_cache *cache) {
    tq_gpu *gpu = tq_gpu_of(cache->engine);
    const tq_attention attention = attention_for(work, 2);
    const size_t row_bytes = (size_t)row_length(work) * sizeof(float);
    tq_gpu_array copy = {};
    tq_status status = TQ_ERROR_MEMORY;
    tq_gpu_enter(gpu);
    if (tq_gpu_fit(gpu, &copy, offsetof(trial, expected))) {
        tq_gpu_upload(gpu, (tq_gpu_place){copy.memory, 0}, work, copy.bytes);
        const tq_direct_step step = {
            .cells = work->cells,
            .count = CELLS,
            .claims = true,
            .rows = {{{copy.memory, offsetof(trial, rows[0])}, row_bytes, false},
                     {{copy.memory, offsetof(trial, rows[1])}, row_bytes, false}},
            .attention = &attention,
            .queries = {copy.memory, offsetof(trial, queries)},
            .output = {copy.memory, offsetof(trial, output)},
            .observes = true,
        };
        status = tq_direct_run(cache, &step, (tq_handover){});
    }
    tq_gpu_release(gpu, &copy);
    tq_gpu_leave(gpu);
    return status;
}

// Shifts the cache, and the true keys with it.
static tq_status shift(trial *work, tq_cache *cache) {
    const tq_status status =
        tq_cache_shift(cache, work->moves, &(tq_positions){cache->layout.rope, work->frequencies, nullptr});
    if (status == TQ_OK) {
        tq_turn turn;
        tq_turn_for(cache, MOVE, &turn);
        for (int key = 0; key < CELLS * work->heads; key++) {
            if (work->moves[key / work->heads] != 0) {
                tq_turn_key(cache, &turn, work->rows[TQ_KEYS] + (size_t)key * (size_t)work->size);
            }
        }
    }
    return status;
}

static tq_status export_rows(trial *work, tq_cache *cache) {
    tq_status status = TQ_OK;
    for (tq_side side = TQ_KEYS; status == TQ_OK && side <= TQ_VALUES; side++) {
        status = tq_cache_export(cache, side, 0, CELLS, work->exported[side]);
        cache->engine->widen(work->exported[side], work->decoded[side], CELLS * row_length(work));
    }
    return status;
}

static tq_status save_and_restore(trial *work, tq_cache *cache) {
    tq_status status = export_rows(work, cache);
    for (tq_side side = TQ_KEYS; status == TQ_OK && side <= TQ_VALUES; side++) {
        status = tq_cache_import(cache, side, 0, CELLS, work->exported[side]);
    }
    return status == TQ_OK ? export_rows(work, cache) : status;
}

// Attention in floats, over the rows as they were exported.
static void expect_output(trial *work, const tq_engine *engine, float scale) {
    const size_t size = (size_t)work->size;
    for (size_t query = 0; query < MOST_TOKENS * GROUP * (size_t)work->heads; query++) {
        float *output = memset(work->expected + query * size, 0, size * sizeof(float));
        float total = 0;
        for (size_t cell = 0; cell < CELLS; cell++) {
            const size_t row = (cell * (size_t)work->heads + query / GROUP % (size_t)work->heads) * size;
            const float weight =
                expf(scale * engine->dot(work->queries + query * size, work->decoded[TQ_KEYS] + row, work->size));
            total += weight;
            for (size_t i = 0; i < size; i++) {
                output[i] += weight * work->decoded[TQ_VALUES][row + i];
            }
        }
        for (size_t i = 0; i < size; i++) {
            output[i] /= total;
        }
    }
}

// With each size of group, and then through unpacked rows. The queries are new, so that attention is spread widely.
static bool attends_rightly(trial *work, tq_cache *cache) {
    for (int i = 0; i < MOST_TOKENS * GROUP * row_length(work); i++) {
        work->queries[i] = 2 * noise(~((uint64_t)i << 32));
    }
    expect_output(work, cache->engine, attention_for(work, 1).scale);
    for (int tokens = 1; tokens <= MOST_TOKENS; tokens++) {
        const tq_attention attention = attention_for(work, tokens);
        memset(work->output, 0, sizeof work->output);
        if (tokens < MOST_TOKENS) {
            tq_attend(cache, &attention, (tq_worker){work->workspace, 0, 1});
        } else {
            tq_gpu_attend_unpacked(cache, &attention);
        }
        if (!agree(work->output, work->expected, (size_t)tokens * attention.token_stride, KERNEL_ERROR)) {
            return false;
        }
    }
    return true;
}

// Returns what went wrong, or nullptr.
static const char *live(trial *work, tq_cache *cache) {
    cache->layout.window = WINDOW;
    tq_status status = write_directly(work, cache);
    if (status == TQ_OK) {
        status = shift(work, cache);
    }
    const bool kept_sink = tq_slot_of(cache, SINK) != TQ_NONE;
    if (status == TQ_OK) {
        status = save_and_restore(work, cache);
    }
    if (status != TQ_OK) {
        return tq_status_text(status);
    }
    if (!kept_sink) {
        return "it packed the token that draws all attention";
    }
    // No band of the types below has fewer bits, and three rows in eight are precise.
    const double codec_error = sqrtf(tq_codebooks[3].distortion);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        if (!agree(work->decoded[side], work->rows[side], CELLS * (size_t)row_length(work), codec_error)) {
            return "the rows that it gives back are not those that it was given";
        }
    }
    return attends_rightly(work, cache) ? nullptr : "its attention is wrong";
}

static void check_cache(tq_gpu *gpu, trial *work, tq_type keys, tq_type values) {
    const tq_config config = {keys, values, CELLS, work->heads, work->size, work->size, .rope = {work->size, 0, true}};
    tq_cache *cache = nullptr;
    make_rows(work);
    const tq_status status = tq_cache_create_on(&gpu->engine, &config, TQ_USUAL_SEQUENCES, &cache);
    const char *fault = status == TQ_OK ? live(work, cache) : tq_status_text(status);
    tq_cache_destroy(cache);
    if (fault) {
        tq_gpu_fail(gpu, "%s failed its check with %s keys: %s", gpu->description, tq_type_name(keys), fault);
    }
}

static void check_weights(tq_gpu *gpu, trial *work, tq_weight_type type) {
    enum { COLUMNS = BLOCKS * TQ_BLOCK, VECTORS = 32, PRODUCTS = VECTORS * TQ_GROUP };
    const tq_matrix_shape shape = {type, TQ_GROUP, BLOCKS};
    const float *inputs = work->rows[TQ_VALUES];
    float *row = work->decoded[TQ_KEYS];
    uint8_t blocks[TQ_GROUP * BLOCKS * TQ_CARRIER_BLOCK_BYTES];
    uint8_t tensor[sizeof blocks];
    gpu->engine.encode_weights(type, work->rows[TQ_KEYS], TQ_GROUP, COLUMNS, nullptr, blocks);
    tq_group_pack((tq_group){type, blocks, TQ_GROUP, BLOCKS}, tensor + tq_group_offset(shape, 0, 0));
    for (size_t i = 0; i < TQ_GROUP; i++) {
        tq_blocks_decode(type, blocks + i * BLOCKS * tq_block_bytes(type), BLOCKS, row);
        for (size_t vector = 0; vector < VECTORS; vector++) {
            work->expected[vector * TQ_GROUP + i] = gpu->engine.dot(row, inputs + vector * COLUMNS, COLUMNS);
        }
    }
    const int32_t last_row = TQ_GROUP - 1;
    const tq_gpu_vectors one = {.counts = {1, 1, 1}};
    tq_weights_job product = {{.outputs = one, .blocks = BLOCKS, .rows = TQ_GROUP, .slices = {1, 1}},
                              .outputs = work->output};
    tq_weights_job look_up = product;
    product.shape.inputs = look_up.shape.choices = one;
    product.inputs = inputs;
    look_up.choices = &last_row;
    tq_weights_job batch = product;
    batch.shape.inputs = (tq_gpu_vectors){{COLUMNS * sizeof(float)}, .counts = {VECTORS, 1, 1}};
    batch.shape.outputs = (tq_gpu_vectors){{TQ_GROUP * sizeof(float)}, .counts = {VECTORS, 1, 1}};
    tq_gpu_weights weights;
    if (tq_gpu_weights_load(gpu, shape, 1, tensor, &weights) != TQ_OK ||
        tq_gpu_weights_run(&weights, &product, (tq_handover){}) != TQ_OK ||
        !agree(work->output, work->expected, TQ_GROUP, KERNEL_ERROR) ||
        tq_gpu_weights_run(&weights, &look_up, (tq_handover){}) != TQ_OK ||
        !agree(work->output, row, COLUMNS, KERNEL_ERROR) || tq_gpu_multiply_widened(&weights, batch) != TQ_OK ||
        !agree(work->output, work->expected, PRODUCTS, KERNEL_ERROR)) {
        tq_gpu_fail(gpu, "%s failed its check with %s weights", gpu->description, tq_weight_formats[type].name);
    }
    tq_gpu_weights_release(&weights);
}

static void check_mask(tq_gpu *gpu) {
    const tq_half values[] = {0, TQ_HALF_MINUS_INFINITY, 0};
    const tq_mask_source source = {.slices = 1, .tokens = 1, .columns = 3};
    uint64_t bits[2] = {};
    tq_gpu_launch launch = {};
    tq_gpu_enter(gpu);
    if (tq_gpu_stage(gpu, &launch, 0, values, sizeof values)) {
        tq_gpu_read_mask(gpu, &source, (tq_gpu_place){gpu->staged[0].memory, 0}, bits, (tq_handover){});
        tq_gpu_wait(gpu);
    }
    tq_gpu_leave(gpu);
    if (bits[0] != 0b101) {
        tq_gpu_fail(gpu, "%s failed its check with a mask", gpu->description);
    }
}

void tq_gpu_check(tq_gpu *gpu) {
    trial *work = calloc(1, sizeof *work);
    if (!work || tq_mask_create(&work->mask) != TQ_OK || tq_workspace_create(1, &work->workspace) != TQ_OK) {
        tq_gpu_fail(gpu, "%s", tq_status_text(TQ_ERROR_MEMORY));
    }
    if (work && !gpu->failed) {
        // A simulator takes minutes for the usual shape.
        work->heads = gpu->is_processor ? 1 : MOST_HEADS;
        work->size = gpu->is_processor ? LARGEST_HEAD / 4 : LARGEST_HEAD;
        check_cache(gpu, work, TQ_TURBO4, TQ_TURBO3_5);
        check_cache(gpu, work, TQ_F16, TQ_Q8_0);
        check_mask(gpu);
        check_weights(gpu, work, TQ3_1S);
        check_weights(gpu, work, TQ4_1S);
    }
    if (work) {
        tq_mask_destroy(work->mask);
        tq_workspace_destroy(work->workspace);
    }
    free(work);
}
