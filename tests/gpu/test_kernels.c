// Checks the kernels of the GPU engine in $TEST_ENGINE against the CPU's, on the same codes. $TEST_GROUP sets the size
// of a group, and an argument picks tests by a pattern.
#include "cache/mask.h"
#include "cache/statistics.h"
#include "gpu/masks.h"
#include "gpu/mirror.h"
#include "gpu/open.h"
#include "gpu/weights.h"
#include "shapes.h"

#include <stdlib.h>

enum { TOKENS = 420, STEPS = 6 };

static tq_gpu *gpu;

static size_t energy_bytes(const tq_cache *cache) {
    return tq_statistics_bytes(&cache->layout) / 2;
}

// Moves a cache's tiles, rows and energies to the CPU, whose engine then works on the same tables.
static tq_mirror *move_to_cpu(tq_cache *cache, uint8_t *kept[2]) {
    tq_mirror *mirror = cache->mirror;
    assert_ok(tq_settle(cache));
    assert_true(tq_mirror_begin(cache, &(tq_gpu_launch){}));
    tq_gpu_download(gpu, cache->slot_rows, tq_mirror_place(cache, TQ_REGION_ROWS, 0),
                    (size_t)cache->slot_count * cache->layout.slot_bytes);
    for (int entry = 0; entry < cache->layout.statistics; entry++) {
        tq_gpu_download(gpu, tq_query_energy(cache, entry, 0), tq_mirror_place(cache, TQ_REGION_ENERGIES, entry),
                        energy_bytes(cache));
    }
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        kept[side] = cache->tiles[side];
        cache->tiles[side] = fresh(nullptr, mirror->tiles[side].bytes, 1);
        tq_gpu_download(gpu, cache->tiles[side], (tq_gpu_place){mirror->tiles[side].memory, 0},
                        mirror->tiles[side].bytes);
    }
    tq_gpu_wait(gpu);
    tq_gpu_leave(gpu);
    cache->mirror = nullptr;
    cache->engine = tq_engine_find("scalar");
    return mirror;
}

static void move_to_gpu(tq_cache *cache, tq_mirror *mirror, uint8_t *kept[2]) {
    cache->mirror = mirror;
    cache->engine = &gpu->engine;
    tq_gpu_enter(gpu);
    tq_gpu_upload(gpu, tq_mirror_place(cache, TQ_REGION_ROWS, 0), cache->slot_rows,
                  (size_t)cache->slot_count * cache->layout.slot_bytes);
    for (int entry = 0; entry < cache->layout.statistics; entry++) {
        tq_gpu_upload(gpu, tq_mirror_place(cache, TQ_REGION_ENERGIES, entry), tq_query_energy(cache, entry, 0),
                      energy_bytes(cache));
    }
    tq_gpu_forget_questions(cache);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        tq_gpu_upload(gpu, (tq_gpu_place){mirror->tiles[side].memory, 0}, cache->tiles[side],
                      mirror->tiles[side].bytes);
        free(cache->tiles[side]);
        cache->tiles[side] = kept[side];
    }
    tq_gpu_leave(gpu);
    for (tq_table table = 0; table < TQ_TABLES; table++) {
        mirror->changes[table] = (tq_changes){1, {{0, INT32_MAX}}};
    }
}

// The CPU stands in for the host's attention, which has no form for some shapes and scores.
static void compare_unpacked(rig *host) {
    const tq_attention *attention = &host->attention;
    const tq_layout *layout = &host->cache->layout;
    if (attention->sinks || attention->softcap != 0 || attention->alibi_bias > 0 || tq_unpacked_bytes(layout) == 0 ||
        TQ_MAX(layout->keys.size, layout->values.size) > 512) {
        return;
    }
    float *expected = rig_copy_output(host);
    const double expected_error = rig_error(host);
    tq_gpu_attend_unpacked(host->cache, attention);
    if (host->options.key_bias == 0) {
        assert_below(relative_distance(host->output, expected, rig_output_size(host)), KERNEL_ERROR);
    }
    // Beside a large bias, f16 itself is coarse, so only the distance from the truth can be compared.
    assert_below(rig_error(host), expected_error + KERNEL_ERROR);
    free(expected);
}

static void compare(rig *host, int tokens) {
    const decoded_rows decoded = decode_rows(host);
    rig_probe(host, 0, tokens);
    float *found = rig_copy_output(host);
    uint8_t *kept[2];
    tq_mirror *mirror = move_to_cpu(host->cache, kept);
    rig_attend(host);
    const decoded_rows reference = decode_rows(host);
    move_to_gpu(host->cache, mirror, kept);
    assert_below(relative_distance(found, host->output, rig_output_size(host)), KERNEL_ERROR);
    compare_unpacked(host);
    assert_same_rows(host, decoded, reference);
    decoded_free(decoded);
    decoded_free(reference);
    free(found);
}

// The CPU and both routes take turns at writing, so each engine reads what the other coded.
void check_case(rig_options options, double error_limit) {
    options.config.cells = 2 * TOKENS;
    options.config.heads = options.config.heads ? options.config.heads : 1;
    rig *host = rig_create(options);
    host->style[1] = 1;
    host->cache->layout.window = TQ_TILE;
    for (int step = 0; step < STEPS; step++) {
        uint8_t *kept[2];
        tq_mirror *mirror = step == 3 ? move_to_cpu(host->cache, kept) : nullptr;
        host->options.direct = step % 2 == 0;
        rig_step(host, step == 4 ? 3 : 1, TOKENS / STEPS);
        if (mirror) {
            move_to_gpu(host->cache, mirror, kept);
        }
    }
    assert_true(rig_window_cells(host, 0) < TOKENS / 2);
    compare(host, 1);
    compare(host, 3);
    if (host->cache->layout.keys.size > 0) {
        rig_shift(host, 0, TOKENS / 4, 5000, true);
    }
    compare(host, 19);
    assert_below(rig_error(host), 1.3 * error_limit);
    saved_sequence saved = rig_save(host, 0);
    rig_restore(host, 0, &saved, 300);
    saved_free(&saved);
    compare(host, 19);
    // Rows of 32 values have no room for a label, and are coded once more.
    assert_below(rig_error(host), (host->options.config.key_size > 32 ? 1.3 : 2.5) * error_limit);
    rig_destroy(host);
}

// Small enough for Oclgrind, and it reaches every branch that shares memory among threads.
static void a_small_case_of_each_format_agrees_with_the_reference(void **) {
    const tq_config cases[] = {
        {TQ_TURBO3, TQ_TURBO3_5, .key_size = 32, .value_size = 48},
        {TQ_F16, TQ_Q8_0, .key_size = 16},
        {TQ_Q8_0, TQ_F16, .key_size = 16},
        {TQ_TURBO4, .key_size = 32, .value_size = 16, .values_in_keys = true},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        rig_options options = {.config = cases[i], .gqa = 1, .direct = true, .sinks = true, .alibi_bias = (float)i};
        options.config.cells = 256;
        options.config.heads = 1;
        rig *host = rig_create(options);
        host->cache->layout.window = host->cache->layout.frame_length = TQ_SEAL_BATCH;
        host->period[0] = 1; // so that values get noise
        rig_fill(host, 1, 48, 24);
        rig_step(host, 1, 1);
        rig_shift(host, 0, 20, 9, true);
        compare(host, 2);
        rig_destroy(host);
    }
}

static double row_error(rig *host, tq_side side, int cells) {
    const size_t count = (size_t)cells * row_size(host, side);
    tq_half *halves = rig_decode(host, side, cells);
    float *rows = fresh(nullptr, count, sizeof *rows);
    gpu->engine.widen(halves, rows, (int)count);
    const double error = relative_distance(rows, exact_row(host, side, 0), count);
    free(halves);
    free(rows);
    return error;
}

// The engines' frames differ in their gains, so the errors of keys are two samples of tens of thousands of numbers.
static void the_search_finds_codes_as_good_as_the_cpus(void **) {
    enum { CELLS = 768 };
    for (tq_type type = TQ_TURBO2; type <= TQ_Q8_0; type++) {
        double errors[2][2] = {};
        for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
            rig *host = rig_create((rig_options){.config = {type, type, .engine = on_gpu ? gpu->name : "scalar"}});
            rig_fill(host, 1, CELLS, 256);
            errors[on_gpu][TQ_KEYS] = row_error(host, TQ_KEYS, CELLS);
            errors[on_gpu][TQ_VALUES] = row_error(host, TQ_VALUES, CELLS);
            rig_destroy(host);
        }
        for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
            assert_below(fabs(errors[1][side] / errors[0][side] - 1), 0.02);
        }
    }
}

static void a_batch_larger_than_the_scratch_is_taken_in_parts(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, 256, 1, 16, .value_size = 256}, .gqa = 64});
    rig_step(host, 1, 200);
    assert_true((size_t)rig_output_size(host) * sizeof(float) > TQ_GPU_SCRATCH_BYTES);
    assert_below(rig_error(host), 0.02);
    rig_destroy(host);
}

static void a_host_is_given_a_large_batch_by_heads_and_by_tokens(void **) {
    enum { GQA = 32, VALUE_SIZE = 256, PROBED = TQ_GPU_SCRATCH_BYTES / sizeof(float) / GQA / VALUE_SIZE + 3 };
    rig *host =
        rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, 128, 2, 16, .value_size = VALUE_SIZE}, .gqa = GQA});
    rig_step(host, 1, 8);
    rig_probe(host, 0, PROBED);
    compare_unpacked(host);
    rig_destroy(host);
}

// Two sequences with bases of their own share every tile, and a round has more frames than one pass can take.
static void a_round_with_many_frames_and_bases_agrees_with_the_reference(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .heads = 1}});
    const int compute_units = gpu->compute_units;
    host->style[1] = 1;
    host->cache->layout.window = host->cache->layout.frame_length = TQ_SEAL_BATCH;
    rig_fill(host, 3, 480, 48);
    assert_true(host->cache->frames_in_use > TQ_FRAME_ENTRIES);
    for (int cell = 0; cell < host->options.config.cells; cell++) {
        host->members[cell] |= host->members[cell] >> 1;
    }
    gpu->compute_units = 1; // so that rounds are long
    compare(host, 1);
    gpu->compute_units = compute_units;
    rig_destroy(host);
}

static void another_sequences_window_changes_no_bit(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, .value_type = TQ_TURBO3}});
    rig_fill(host, 1, 400, 100);
    rig_probe(host, 0, 1);
    float *alone = rig_copy_output(host);
    const int slots = host->cache->slot_count;
    for (int32_t cell = 600; cell < 800; cell++) {
        assert_ok(tq_cache_claim(host->cache, &cell, 1));
    }
    assert_true(host->cache->slot_count >= slots + 200);
    rig_attend(host);
    assert_memory_equal(host->output, alone, rig_output_size(host) * sizeof *alone);
    free(alone);
    rig_destroy(host);
}

static void devices_with_little_local_memory_serve_large_heads_or_refuse_them(void **) {
    const size_t local_bytes = gpu->local_bytes;
    tq_cache *cache = nullptr;
    gpu->local_bytes = 32 << 10;
    check_case((rig_options){.config = {TQ_TURBO3, .key_size = 576, .value_size = 512, .values_in_keys = true}}, 0.25);
    gpu->local_bytes = 24 << 10;
    const tq_status status =
        tq_cache_create(&(tq_config){TQ_TURBO3, TQ_TURBO3, 256, 1, 768, 768, .engine = gpu->name}, &cache);
    gpu->local_bytes = local_bytes;
    assert_int_equal(status, TQ_ERROR_ENGINE);
}

// ---- What policy is told ----

// Two sequences, of which the first has a key far from the others and one that is NaN.
static rig *rig_with_odd_keys(const char *engine, bool direct, bool foresees) {
    rig *host =
        rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .engine = engine}, .direct = direct, .sinks = true});
    host->style[1] = 1;
    rig_fill(host, 3, 70, 70);
    host->key_factor[0] = 300;
    rig_step(host, 1, 1);
    host->key_factor[0] = NAN;
    rig_step(host, 1, 1);
    host->key_factor[0] = 1;
    for (int step = 0; step < 3; step++) {
        rig_step(host, step == 2 ? 1 : 3, 50);
        if (!foresees) {
            host->cache->mirror->answers.run_count = 0;
        }
    }
    assert_ok(tq_settle(host->cache));
    return host;
}

// Sums of up to 256 floats in another order differ by about 1e-6.
static void the_gpu_measures_keys_and_queries_as_the_cpu_does(void **) {
    for (int direct = 0; direct < 2; direct++) {
        rig *hosts[2] = {rig_with_odd_keys("scalar", false, true), rig_with_odd_keys(gpu->name, direct, true)};
        const tq_cache *expected = hosts[0]->cache;
        const tq_cache *found = hosts[1]->cache;
        const size_t floats = energy_bytes(found) / sizeof(float);
        assert_true(expected->frames_in_use > 0);
        assert_below(relative_distance(tq_fitted_mean(found, 0), tq_fitted_mean(expected, 0), floats), 1e-5);
        assert_below(relative_distance(tq_fitted_variance(found, 0), tq_fitted_variance(expected, 0), floats), 1e-5);
        uint8_t *kept[2];
        tq_mirror *mirror = move_to_cpu(hosts[1]->cache, kept);
        for (int entry = 0; entry < 2; entry++) {
            assert_below(
                relative_distance(tq_query_energy(found, entry, 0), tq_query_energy(expected, entry, 0), floats), 1e-5);
        }
        move_to_gpu(hosts[1]->cache, mirror, kept);
        for (int cell = 0; cell < found->layout.cells; cell++) {
            assert_int_equal(tq_slot_of(found, cell), tq_slot_of(expected, cell));
        }
        rig_destroy(hosts[0]);
        rig_destroy(hosts[1]);
    }
}

static void a_run_that_was_not_foreseen_gets_the_same_frame(void **) {
    rig *foreseen = rig_with_odd_keys(gpu->name, true, true);
    rig *asked_late = rig_with_odd_keys(gpu->name, true, false);
    assert_int_equal(asked_late->cache->frame_end, foreseen->cache->frame_end);
    assert_memory_equal(asked_late->cache->frame_data, foreseen->cache->frame_data,
                        (size_t)foreseen->cache->frame_end * foreseen->cache->layout.frame_bytes);
    rig_destroy(foreseen);
    rig_destroy(asked_late);
}

// The columns start with a tile, start inside a word, are a list of cells, or have a bias.
static void a_mask_comes_back_as_the_same_bits_unless_it_has_a_bias(void **) {
    enum { SLICES = 2, ROWS = 3, COLUMNS = 150, STRIDE = 157 };
    static tq_half values[SLICES][ROWS][STRIDE];
    int32_t cells[SLICES][COLUMNS];
    for (int i = 0; i < SLICES * ROWS * STRIDE; i++) {
        values[i / STRIDE / ROWS][i / STRIDE % ROWS][i % STRIDE] = tq_mix((uint64_t)i) % 3 ? 0 : TQ_HALF_MINUS_INFINITY;
        cells[i % SLICES][i % STRIDE % COLUMNS] =
            i % STRIDE % COLUMNS < 140 ? i % STRIDE % COLUMNS * 3 + i % SLICES : -1;
    }
    tq_mask *masks[2];
    assert_ok(tq_mask_create(&masks[0]));
    assert_ok(tq_mask_create(&masks[1]));
    for (int kind = 0; kind < 4; kind++) {
        const tq_mask_source source = {SLICES,
                                       ROWS,
                                       COLUMNS,
                                       values[0][0],
                                       STRIDE,
                                       (size_t)ROWS * STRIDE,
                                       kind == 2 ? cells[0] : nullptr,
                                       kind == 1 ? 37 : 0,
                                       256};
        uint64_t bits[SLICES * ROWS * (COLUMNS / 64 + 2)];
        values[1][2][COLUMNS - 1] = kind == 3 ? tq_float_to_half(-1) : 0;
        tq_gpu_enter(gpu);
        assert_true(tq_gpu_stage(gpu, &(tq_gpu_launch){}, 0, values, sizeof values));
        const uint32_t mark =
            tq_gpu_read_mask(gpu, &source, (tq_gpu_place){gpu->staged[0].memory, 0}, bits, (tq_handover){});
        tq_gpu_leave(gpu);
        assert_int_equal(tq_gpu_await_mask(gpu, &source, bits, mark), kind != 3);
        for (int i = 0; i < 2; i++) {
            assert_ok(tq_mask_begin(masks[i], &source));
            masks[i]->column_bits = i ? bits : nullptr;
            tq_mask_load(masks[i], (tq_worker){nullptr, 0, 1});
        }
        assert_memory_equal(masks[1]->bits, masks[0]->bits, masks[0]->token_words * SLICES * ROWS * sizeof *bits);
    }
    tq_mask_destroy(masks[0]);
    tq_mask_destroy(masks[1]);
}

// ---- Weights ----

enum { ROWS = 75, BLOCKS = 7, COLUMNS = BLOCKS * TQ_BLOCK, MATRICES = 3, VECTORS = 11 };

static tq_gpu_weights random_weights(tq_weight_type type, float *decoded) {
    const tq_matrix_shape shape = {type, ROWS, BLOCKS};
    const size_t row_bytes = BLOCKS * tq_block_bytes(type);
    uint8_t *blocks = fresh(nullptr, (size_t)MATRICES * ROWS, row_bytes);
    uint8_t *tensor = fresh(nullptr, tq_mark_offset(shape, MATRICES), 1);
    for (int i = 0; i < MATRICES * ROWS * COLUMNS; i++) {
        decoded[i] = gaussian((uint64_t)i);
    }
    gpu->engine.encode_weights(type, decoded, (size_t)MATRICES * ROWS, COLUMNS, nullptr, blocks);
    tq_blocks_decode(type, blocks, (size_t)MATRICES * ROWS * BLOCKS, decoded);
    for (size_t matrix = 0; matrix < MATRICES; matrix++) {
        for (size_t row = 0; row < ROWS; row += TQ_GROUP) {
            tq_group_pack(
                (tq_group){type, blocks + (matrix * ROWS + row) * row_bytes, tq_group_rows(shape, row), BLOCKS},
                tensor + tq_group_offset(shape, matrix, row));
        }
    }
    tq_gpu_weights weights;
    assert_ok(tq_gpu_weights_load(gpu, shape, MATRICES, tensor, &weights));
    assert_int_equal(weights.array.bytes, (size_t)MATRICES * ROWS * row_bytes);
    free(blocks);
    free(tensor);
    return weights;
}

static tq_gpu_vectors dense(uint32_t first, uint32_t second, size_t bytes) {
    return (tq_gpu_vectors){{bytes, bytes * first, bytes * first * second}, {first, second, 1}, 0};
}

// A view that leaves out the first block and the first five rows of each matrix.
static void weights_agree_with_their_decoded_rows(void **) {
    enum { SKIPPED = 5, VIEW_ROWS = ROWS - SKIPPED, VIEW_COLUMNS = COLUMNS - TQ_BLOCK, OUTPUTS = VECTORS * MATRICES };
    static float decoded[MATRICES][ROWS][COLUMNS];
    static float inputs[OUTPUTS][VIEW_COLUMNS];
    static float found[OUTPUTS * VIEW_COLUMNS];
    static float expected[OUTPUTS * VIEW_COLUMNS];
    int32_t choices[OUTPUTS];
    for (int i = 0; i < OUTPUTS * VIEW_COLUMNS; i++) {
        inputs[i / VIEW_COLUMNS][i % VIEW_COLUMNS] = gaussian(~(uint64_t)i);
    }
    for (int trial = 0; trial < 3 * TQ_WEIGHT_TYPES; trial++) {
        const enum { PLAIN, EXPERTS, LOOK_UP } kind = trial % 3;
        const int size = kind == LOOK_UP ? VIEW_COLUMNS : VIEW_ROWS;
        tq_gpu_weights weights = random_weights((tq_weight_type)(trial / 3), decoded[0][0]);
        tq_weights_job job = {.shape = {.outputs = dense(VECTORS, MATRICES, (size_t)size * sizeof(float)),
                                        .first_block = 1,
                                        .blocks = BLOCKS - 1,
                                        .first_row = SKIPPED,
                                        .rows = VIEW_ROWS,
                                        .slices = {MATRICES, 1},
                                        .slice_rows = {ROWS, 0}},
                              .inputs = kind == LOOK_UP ? nullptr : inputs,
                              .choices = choices,
                              .outputs = found};
        job.shape.inputs = kind == LOOK_UP ? job.shape.inputs : dense(VECTORS, MATRICES, sizeof inputs[0]);
        job.shape.choices = kind == PLAIN ? job.shape.choices : dense(VECTORS, MATRICES, sizeof *choices);
        for (int output = 0; output < OUTPUTS; output++) {
            choices[output] = kind == EXPERTS ? output % (MATRICES + 1) - 1 : output * 13 % VIEW_ROWS;
            const int matrix = kind == EXPERTS ? choices[output] : output / VECTORS;
            for (int i = 0; i < size; i++) {
                expected[output * size + i] = kind == LOOK_UP ? decoded[matrix][SKIPPED + choices[output]][TQ_BLOCK + i]
                                              : matrix < 0    ? 0
                                                              : gpu->engine.dot(decoded[matrix][SKIPPED + i] + TQ_BLOCK,
                                                                                inputs[output], VIEW_COLUMNS);
            }
        }
        assert_ok(tq_gpu_weights_run(&weights, &job, (tq_handover){}));
        assert_below(relative_distance(found, expected, (size_t)OUTPUTS * (size_t)size),
                     kind == LOOK_UP ? 1e-6 : 0.015);
        tq_gpu_weights_release(&weights);
    }
}

// More rows and vectors than one call of the host takes. f16 rounds a weight by at most 2^-11.
static void a_host_multiplies_a_large_batch_by_rows_and_by_vectors(void **) {
    enum { TALL = 1600, BATCH = 2100 };
    const tq_matrix_shape shape = {TQ4_1S, TALL, 1};
    static float rows[TALL][TQ_BLOCK];
    static float inputs[BATCH][TQ_BLOCK];
    static uint8_t blocks[TALL * TQ_CARRIER_BLOCK_BYTES];
    static uint8_t tensor[sizeof blocks];
    for (int i = 0; i < BATCH * TQ_BLOCK; i++) {
        rows[i / TQ_BLOCK % TALL][i % TQ_BLOCK] = gaussian((uint64_t)i);
        inputs[i / TQ_BLOCK][i % TQ_BLOCK] = gaussian(~(uint64_t)i);
    }
    gpu->engine.encode_weights(TQ4_1S, rows[0], TALL, TQ_BLOCK, nullptr, blocks);
    tq_blocks_decode(TQ4_1S, blocks, TALL, rows[0]);
    for (size_t row = 0; row < TALL; row += TQ_GROUP) {
        tq_group_pack((tq_group){TQ4_1S, blocks + row * tq_block_bytes(TQ4_1S), TQ_GROUP, 1},
                      tensor + tq_group_offset(shape, 0, row));
    }
    float *found = fresh(nullptr, BATCH, sizeof(float[TALL]));
    const tq_weights_job job = {.shape = {.inputs = dense(BATCH, 1, sizeof inputs[0]),
                                          .outputs = dense(BATCH, 1, sizeof(float[TALL])),
                                          .blocks = 1,
                                          .rows = TALL,
                                          .slices = {1, 1}},
                                .inputs = inputs,
                                .outputs = found};
    tq_gpu_weights weights;
    assert_ok(tq_gpu_weights_load(gpu, shape, 1, tensor, &weights));
    assert_ok(tq_gpu_multiply_widened(&weights, job));
    for (size_t vector = 0; vector < BATCH; vector++) {
        float expected[TALL];
        for (int row = 0; row < TALL; row++) {
            expected[row] = gpu->engine.dot(rows[row], inputs[vector], TQ_BLOCK);
        }
        assert_below(relative_distance(found + vector * TALL, expected, TALL), 0x1p-11);
    }
    tq_gpu_weights_release(&weights);
    free(found);
}

int main(int argc, char **argv) {
    const char *engine = getenv("TEST_ENGINE");
    const char *group = getenv("TEST_GROUP");
    gpu = engine ? tq_gpu_open(engine) : nullptr;
    if (!gpu || gpu->failed) {
        print_error("TEST_ENGINE names no GPU engine that works: %s\n", gpu ? gpu->problem : "");
        return EXIT_FAILURE;
    }
    gpu->group_size = group ? (int)strtol(group, nullptr, 10) : gpu->group_size;
    gpu->compute_units = TQ_MAX(gpu->compute_units, 8); // so that contexts are split
    print_message("%s, groups of %d\n", gpu->description, gpu->group_size);
    const struct CMUnitTest tests[] = {
        SHAPE_TESTS,
        cmocka_unit_test(a_small_case_of_each_format_agrees_with_the_reference),
        cmocka_unit_test(the_search_finds_codes_as_good_as_the_cpus),
        cmocka_unit_test(a_batch_larger_than_the_scratch_is_taken_in_parts),
        cmocka_unit_test(a_host_is_given_a_large_batch_by_heads_and_by_tokens),
        cmocka_unit_test(a_round_with_many_frames_and_bases_agrees_with_the_reference),
        cmocka_unit_test(another_sequences_window_changes_no_bit),
        cmocka_unit_test(devices_with_little_local_memory_serve_large_heads_or_refuse_them),
        cmocka_unit_test(the_gpu_measures_keys_and_queries_as_the_cpu_does),
        cmocka_unit_test(a_run_that_was_not_foreseen_gets_the_same_frame),
        cmocka_unit_test(a_mask_comes_back_as_the_same_bits_unless_it_has_a_bias),
        cmocka_unit_test(weights_agree_with_their_decoded_rows),
        cmocka_unit_test(a_host_multiplies_a_large_batch_by_rows_and_by_vectors),
    };
    cmocka_set_test_filter(argc > 1 ? argv[1] : nullptr);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
