// The check at start-up: the same short life of a cache on the GPU and on the CPU, and a product with TQ weights.
#include "cpu/engines.h"
#include "gpu/open.h"
#include "gpu/prefill.h"
#include "gpu/weights.h"

#include <stdlib.h>

enum {
    SIZE = 32,
    GROUP = 4,
    CELLS = 256,
    PROBES = 3,
    MOST_TOKENS = 3,
    QUERY = GROUP * SIZE,
    BLOCKS = SIZE * 2 / TQ_BLOCK
};

// Rounding may send the search down another path for a few rows. A wrong kernel is off by far more.
static constexpr double TOLERANCE = 0.08;

typedef struct {
    float rows[2][CELLS][SIZE];
    float queries[MOST_TOKENS][QUERY];
    int32_t cells[CELLS];
    int32_t moves[CELLS];
    float frequencies[SIZE / 2];
    tq_half exported[2][CELLS][SIZE];
    float outputs[2][PROBES][MOST_TOKENS][QUERY]; // by engine
    float decoded[2][2 * CELLS * SIZE];
    tq_mask *mask;
    tq_workspace *workspace;
} trial;

static float noise(uint64_t seed) {
    return (float)(tq_mix(seed) % 2001) / 1000 - 1;
}

static bool agree(const float *found, const float *expected, size_t count) {
    double error = 0;
    double energy = 0;
    for (size_t i = 0; i < count; i++) {
        error += ((double)found[i] - expected[i]) * ((double)found[i] - expected[i]);
        energy += (double)expected[i] * expected[i];
    }
    return error < TOLERANCE * TOLERANCE * energy;
}

static tq_attention attention_for(trial *work, int tokens, float *output) {
    tq_mask_begin(work->mask, &(tq_mask_source){.slices = 1, .tokens = tokens, .columns = CELLS});
    tq_mask_load(work->mask, (tq_worker){work->workspace, 0, 1});
    return (tq_attention){.mask = work->mask,
                          .queries = work->queries[0],
                          .heads = GROUP,
                          .head_stride = SIZE,
                          .token_stride = QUERY,
                          .scale = 0.5F,
                          .output = output};
}

static tq_status write_on_cpu(trial *work, tq_cache *cache, const tq_attention *attention) {
    const tq_status status = tq_cache_claim(cache, work->cells, CELLS);
    for (int i = 0; i < 2 * CELLS; i++) {
        tq_cache_write(cache, (tq_side)(i % 2), i / 2, work->rows[i % 2][i / 2]);
    }
    tq_cache_observe(cache, attention);
    return status == TQ_OK ? tq_cache_seal(cache, (tq_worker){work->workspace, 0, 1}) : status;
}

static tq_status write_on_gpu(trial *work, tq_cache *cache, const tq_attention *attention) {
    tq_gpu *gpu = tq_gpu_of(cache->engine);
    tq_gpu_array copy = {};
    tq_status status = TQ_ERROR_MEMORY;
    tq_gpu_enter(gpu);
    if (tq_gpu_fit(gpu, &copy, sizeof *work)) {
        tq_gpu_upload(gpu, (tq_gpu_place){copy.memory, 0}, work, sizeof *work);
        const tq_direct_step step = {
            .cells = work->cells,
            .count = CELLS,
            .claims = true,
            .rows = {{{copy.memory, offsetof(trial, rows[0])}, sizeof work->rows[0][0], false},
                     {{copy.memory, offsetof(trial, rows[1])}, sizeof work->rows[0][0], false}},
            .attention = attention,
            .queries = {copy.memory, offsetof(trial, queries)},
            .output = {copy.memory, offsetof(trial, outputs)},
            .observes = true,
        };
        status = tq_direct_run(cache, &step, (tq_handover){});
    }
    tq_gpu_release(gpu, &copy);
    tq_gpu_leave(gpu);
    return status;
}

// Writes, shifts, exports, imports, and attends with each size of group and through unpacked rows.
static tq_status live(trial *work, const tq_engine *engine, const tq_config *config) {
    const int which = engine->mirror != nullptr;
    tq_cache *cache = nullptr;
    tq_status status = tq_cache_create_on(engine, config, TQ_USUAL_SEQUENCES, &cache);
    if (status == TQ_OK) {
        const tq_attention attention = attention_for(work, 2, nullptr);
        cache->layout.window = TQ_TILE;
        status = (which ? write_on_gpu : write_on_cpu)(work, cache, &attention);
    }
    status = status == TQ_OK
                 ? tq_cache_shift(cache, work->moves, &(tq_positions){config->rope, work->frequencies, nullptr})
                 : status;
    for (int i = 0; status == TQ_OK && i < 4; i++) {
        const tq_side side = (tq_side)(i % 2);
        status = i < 2 ? tq_cache_export(cache, side, 0, CELLS, work->exported[side][0])
                       : tq_cache_import(cache, side, 0, CELLS, work->exported[side][0]);
    }
    engine->widen(work->exported[0][0], work->decoded[which], 2 * CELLS * SIZE);
    for (int probe = 0; status == TQ_OK && probe < PROBES; probe++) {
        const tq_attention attention = attention_for(work, probe + 1, work->outputs[which][probe][0]);
        if (which && probe == PROBES - 1) {
            tq_gpu_attend_unpacked(cache, &attention);
        } else {
            status = tq_attend(cache, &attention, (tq_worker){work->workspace, 0, 1});
        }
    }
    tq_cache_destroy(cache);
    return status;
}

static void check_cache(tq_gpu *gpu, trial *work, tq_type keys, tq_type values) {
    const tq_config config = {keys, values, CELLS, 1, SIZE, SIZE, .rope = {SIZE, 0, true}};
    tq_status status = live(work, tq_level_find("cpu"), &config);
    status = status == TQ_OK ? live(work, &gpu->engine, &config) : status;
    const char *fault = status != TQ_OK ? tq_status_text(status)
                        : !agree(work->decoded[1], work->decoded[0], 2 * CELLS * SIZE)
                            ? "its rows differ from the CPU's"
                        : !agree(work->outputs[1][0][0], work->outputs[0][0][0], PROBES * MOST_TOKENS * QUERY)
                            ? "its attention differs from the CPU's"
                            : nullptr;
    if (fault) {
        tq_gpu_fail(gpu, "%s failed its check with %s keys: %s", gpu->description, tq_type_name(keys), fault);
    }
}

static void check_weights(tq_gpu *gpu, trial *work, tq_weight_type type) {
    const tq_matrix_shape shape = {type, TQ_GROUP, BLOCKS};
    const float *input = work->queries[0];
    uint8_t blocks[TQ_GROUP * BLOCKS * TQ_CARRIER_BLOCK_BYTES];
    uint8_t tensor[sizeof blocks];
    float expected[TQ_GROUP + BLOCKS * TQ_BLOCK];
    float found[TQ_GROUP + BLOCKS * TQ_BLOCK] = {};
    gpu->engine.encode_weights(type, work->rows[0][0], TQ_GROUP, (size_t)BLOCKS * TQ_BLOCK, nullptr, blocks);
    tq_group_pack((tq_group){type, blocks, TQ_GROUP, BLOCKS}, tensor + tq_group_offset(shape, 0, 0));
    for (size_t row = 0; row < TQ_GROUP; row++) {
        tq_blocks_decode(type, blocks + row * BLOCKS * tq_block_bytes(type), BLOCKS, expected + TQ_GROUP);
        expected[row] = gpu->engine.dot(expected + TQ_GROUP, input, BLOCKS * TQ_BLOCK);
    }
    const int32_t last_row = TQ_GROUP - 1;
    const tq_gpu_vectors one = {.counts = {1, 1, 1}};
    tq_weights_job product = {{.outputs = one, .blocks = BLOCKS, .rows = TQ_GROUP, .slices = {1, 1}}, .outputs = found};
    tq_weights_job look_up = product;
    product.shape.inputs = look_up.shape.choices = one;
    product.inputs = input;
    look_up.choices = &last_row;
    look_up.outputs = found + TQ_GROUP;
    tq_gpu_weights weights;
    if (tq_gpu_weights_load(gpu, shape, 1, tensor, &weights) != TQ_OK ||
        tq_gpu_weights_run(&weights, &product, (tq_handover){}) != TQ_OK ||
        tq_gpu_weights_run(&weights, &look_up, (tq_handover){}) != TQ_OK ||
        !agree(found, expected, sizeof found / sizeof *found)) {
        tq_gpu_fail(gpu, "%s failed its check with %s weights", gpu->description, tq_weight_formats[type].name);
    }
    tq_gpu_weights_release(&weights);
}

void tq_gpu_check(tq_gpu *gpu) {
    trial *work = calloc(1, sizeof *work);
    if (!work || tq_mask_create(&work->mask) != TQ_OK || tq_workspace_create(1, &work->workspace) != TQ_OK) {
        tq_gpu_fail(gpu, "%s", tq_status_text(TQ_ERROR_MEMORY));
    }
    for (int i = 0; work && i < CELLS * SIZE; i++) {
        work->rows[TQ_KEYS][i / SIZE][i % SIZE] = noise((uint64_t)i) * (i % SIZE < 8 ? 3.0F : 1.0F);
        work->rows[TQ_VALUES][i / SIZE][i % SIZE] = noise(~(uint64_t)i);
        work->queries[i / QUERY % MOST_TOKENS][i % QUERY] = noise((uint64_t)i << 32);
        work->cells[i / SIZE] = i / SIZE;
        work->moves[i / SIZE] = i / SIZE < CELLS / 4 ? 0 : -77;
        work->frequencies[i % (SIZE / 2)] = 1 / (float)(1 + i % (SIZE / 2));
    }
    if (work && !gpu->failed) {
        check_cache(gpu, work, TQ_TURBO4, TQ_TURBO3_5);
        check_cache(gpu, work, TQ_F16, TQ_Q8_0);
        check_weights(gpu, work, TQ3_1S);
        check_weights(gpu, work, TQ4_1S);
    }
    if (work) {
        tq_mask_destroy(work->mask);
        tq_workspace_destroy(work->workspace);
    }
    free(work);
}
