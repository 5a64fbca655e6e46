#include "shapes.h"

#include <stdlib.h>

decoded_rows decode_rows(rig *host) {
    decoded_rows decoded = {};
    for (tq_side side = TQ_KEYS; side <= last_side(host); side++) {
        decoded.rows[side] = rig_decode(host, side, host->options.config.cells);
    }
    return decoded;
}

void assert_same_rows(const rig *host, decoded_rows found, decoded_rows reference) {
    for (tq_side side = TQ_KEYS; side <= last_side(host); side++) {
        for (size_t i = 0; i < (size_t)host->options.config.cells * row_size(host, side); i++) {
            const float expected = tq_half_to_float(reference.rows[side][i]);
            assert_below(fabsf(tq_half_to_float(found.rows[side][i]) - expected), 1e-4 + fabsf(expected) / 250);
        }
    }
}

void decoded_free(decoded_rows decoded) {
    free(decoded.rows[TQ_KEYS]);
    free(decoded.rows[TQ_VALUES]);
}

void every_pair_of_types_agrees_with_the_reference(void **) {
    static const double limits[TQ_TYPE_COUNT] = {0.42, 0.32, 0.22, 0.17, 0.12, 0.02, 0.002};
    for (tq_type keys = 0; keys < TQ_TYPE_COUNT; keys++) {
        for (tq_type values = 0; values < TQ_TYPE_COUNT; values++) {
            check_case((rig_options){.config = {.key_type = keys, .value_type = values}},
                       fmax(limits[keys], limits[values]));
        }
    }
}

void every_head_size_agrees_with_the_reference(void **) {
    static const int sizes[][2] = {{16, 16},   {32, 48},   {80, 80},   {96, 96},   {112, 112},
                                   {128, 128}, {192, 128}, {256, 256}, {512, 512}, {64, 768}};
    for (int i = 0; i < COUNT(sizes); i++) {
        const tq_config config = {.key_type = i % 2 ? TQ_TURBO3 : TQ_TURBO3_5,
                                  .value_type = i % 3 ? TQ_TURBO3 : TQ_TURBO3_5,
                                  .key_size = sizes[i][0],
                                  .value_size = sizes[i][1],
                                  .rope.halves = i % 2};
        check_case((rig_options){.config = config}, i < 2 ? 0.33 : 0.25); // few bands leave little choice of widths
    }
}

void values_inside_keys_agree_with_the_reference(void **) {
    static const tq_type types[] = {TQ_TURBO3, TQ_TURBO3_5, TQ_Q8_0};
    for (int i = 0; i < COUNT(types); i++) {
        const tq_config config = {
            .key_type = types[i], .key_size = i == 1 ? 512 : 576, .value_size = 512, .values_in_keys = true};
        check_case((rig_options){.config = config, .gqa = 3}, 0.25);
    }
}

void every_kind_of_mask_and_score_agrees_with_the_reference(void **) {
    const rig_options cases[] = {
        {.softcap = 2},
        {.alibi_bias = 8, .gqa = 6},
        {.alibi_bias = 8, .cell_lists = true},
        {.sinks = true},
        {.sliding_window = 300},
        {.non_causal = true},
        {.cell_lists = true, .config.heads = 3},
        {.gqa = 1},
        {.gqa = 7, .workers = 5},
        {.gqa = 16},
        {.config.rope.size = 16},
        {.outlier_gain = 16, .key_bias = 256},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        rig_options options = cases[i];
        options.config.key_type = options.config.value_type = TQ_TURBO4;
        check_case(options, 0.12);
    }
}

// One key scores far above the other 127 of its tile. They have another value, so that leaving them out of the total
// as well as the sum would show.
static double error_beside_peaks(const char *engine, float gap, bool dense) {
    enum { SIZE = 64, CELLS = 1024, FIRST = TQ_TILE, SEEN = 4 * TQ_TILE, PEAK = 70 };
    rig *host = rig_create((rig_options){
        .config = {TQ_F16, TQ_TURBO4, CELLS, 1, SIZE, .dense_values = dense, .engine = engine}, .gqa = 1});
    const tq_worker alone = {host->workspace, 0, 1};
    int32_t cells[CELLS];
    for (int cell = 0; cell < CELLS; cell++) {
        cells[cell] = cell;
    }
    assert_ok(tq_cache_claim(host->cache, cells, CELLS));
    for (int cell = 0; cell < CELLS; cell++) {
        const bool is_peak = cell % TQ_TILE == PEAK;
        float value[SIZE];
        for (int i = 0; i < SIZE; i++) {
            value[i] = gaussian((uint64_t)i + (is_peak ? SIZE : 0));
        }
        assert_ok(tq_cache_write(host->cache, TQ_KEYS, cell, (float[SIZE]){is_peak}));
        assert_ok(tq_cache_write(host->cache, TQ_VALUES, cell, value));
    }
    assert_ok(tq_cache_observe(host->cache, nullptr));
    assert_ok(tq_cache_seal(host->cache, alone));
    assert_ok(tq_mask_begin(host->mask, &(tq_mask_source){1, 1, SEEN, .first_cell = FIRST}));
    tq_mask_load(host->mask, alone);
    float output[SIZE];
    assert_ok(tq_attend(host->cache, &(tq_attention){host->mask, (float[SIZE]){1}, 1, .scale = gap, .output = output},
                        alone));

    float expected[SIZE] = {};
    tq_half *values = rig_decode(host, TQ_VALUES, CELLS);
    const float total = (expf(gap) + TQ_TILE - 1) * SEEN / TQ_TILE;
    for (int i = FIRST * SIZE; i < (FIRST + SEEN) * SIZE; i++) {
        expected[i % SIZE] += tq_half_to_float(values[i]) * (i / SIZE % TQ_TILE == PEAK ? expf(gap) : 1) / total;
    }
    free(values);
    rig_destroy(host);
    return relative_distance(output, expected, SIZE);
}

void many_small_weights_beside_a_peak_all_count(void **) {
    const char *gpu = getenv("TEST_ENGINE");
    for (int level = 0; gpu ? level == 0 : tq_engine_name(level) != nullptr; level++) {
        for (int step = 0; step < 12; step++) {
            const char *engine = gpu ? gpu : tq_engine_name(level);
            assert_below(error_beside_peaks(engine, 3 + 0.6F * (float)step, true), 1.0 / 256);
            assert_below(error_beside_peaks(engine, 3 + 0.6F * (float)step, false), 1.0 / 256);
        }
    }
}
