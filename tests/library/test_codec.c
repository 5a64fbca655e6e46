// Size and accuracy for one sequence.
#include "rig.h"

#include <stdlib.h>

static double bits_per_value(tq_config config) {
    size_t bytes = 0;
    assert_ok(tq_cache_size(&config, &bytes));
    return 8.0 * (double)bytes / config.cells / config.heads / (config.key_size + config.value_size);
}

static double error_after(rig_options options, int tokens, int batch) {
    rig *host = rig_create(options);
    rig_fill(host, 1, tokens, batch);
    const double error = rig_probe_error(host, 0);
    rig_destroy(host);
    return error;
}

static void every_turbo_type_keeps_its_budget(void **) {
    for (tq_type type = TQ_TURBO2; type <= TQ_TURBO4; type++) {
        const double bits = 2 + (type - TQ_TURBO2) / 2.0;
        for (int heads = 1; heads <= 32; heads++) {
            assert_below(bits_per_value((tq_config){type, type, 8192, heads, 64, .value_size = 64}), bits + 0.5 + 1e-9);
            assert_below(bits_per_value((tq_config){type, type, 8192, heads, 80, .value_size = 80}), bits + 0.5 + 1e-9);
            assert_below(bits_per_value((tq_config){type, type, 131072, heads, 128, .value_size = 128}),
                         bits + 0.25 + 1e-9);
        }
    }
}

static void one_sequence_uses_no_more_than_its_size_counts(void **) {
    rig *host = rig_create(
        (rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 8192, .heads = 1}, .sequences = 1, .gqa = 1});
    rig_fill(host, 1, 3000, 500);
    rig_fill(host, 1, 300, 1);
    rig_fill(host, 1, 4892, 77);
    const tq_cache *cache = host->cache;
    assert_true(cache->slot_count <= cache->layout.window + TQ_FIRST_TOKENS);
    assert_true(cache->frames_in_use <= TQ_CEIL_DIV(8192, cache->layout.frame_length));
    assert_true(cache->basis_count <= 3);
    assert_int_equal(cache->lineage_end, 1);
    rig_destroy(host);
}

static void error_falls_with_every_half_bit(void **) {
    double before = 0.5;
    for (tq_type type = TQ_TURBO2; type < TQ_TYPE_COUNT; type++) {
        const double error = error_after((rig_options){.config = {.key_type = type, .value_type = type}}, 1000, 100);
        assert_below(error, 0.85 * before);
        before = error;
    }
}

static void accuracy_does_not_depend_on_the_batch_size(void **) {
    const rig_options options = {.config = {.key_type = TQ_TURBO3, .value_type = TQ_TURBO3}};
    const double one_by_one = error_after(options, 1000, 1);
    static const int batches[] = {2, 9, 512, 1000};
    for (int i = 0; i < COUNT(batches); i++) {
        assert_below(fabs(error_after(options, 1000, batches[i]) / one_by_one - 1), 0.15);
    }
}

static void outlier_channels_and_a_key_bias_cost_little(void **) {
    static const tq_type types[] = {TQ_TURBO2, TQ_TURBO3, TQ_TURBO4, TQ_Q8_0};
    static const int groups[] = {1, 4, 7, 16};
    for (int i = 0; i < COUNT(types) * COUNT(groups); i++) {
        rig_options options = {.config = {types[i / 4], types[i / 4], .heads = 1}, .gqa = groups[i % 4]};
        const double easy = error_after(options, 600, 60);
        options.outlier_gain = 16;
        options.key_bias = 256;
        const double hard = error_after(options, 600, 60);
        // f16 itself rounds a bias of 256 to quarters, here as in stock.
        options.config.key_type = options.config.value_type = TQ_F16;
        assert_below(hard, 1.2 * hypot(easy, error_after(options, 600, 60)));
    }
}

static void keys_and_values_of_any_size_keep_their_accuracy(void **) {
    static const float factors[] = {1e-3F, 1, 1000};
    for (int i = 0; i < COUNT(factors); i++) {
        rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO4, .value_type = TQ_TURBO4}});
        host->key_factor[0] = fminf(factors[i], 1);
        host->value_factor[0] = factors[i];
        rig_fill(host, 1, 900, 100);
        assert_below(rig_probe_error(host, 0), 0.12);
        rig_destroy(host);
    }
}

// Attention is flat, so the output is the mean of the values. Returns its squared error.
static double error_of_mean(int period, bool from_stock) {
    rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO3, .value_type = TQ_TURBO3}});
    host->period[0] = period;
    host->key_factor[0] = 0;
    rig_fill(host, 1, 1000, 50);
    if (from_stock) {
        saved_sequence saved = rig_save(host, 0);
        for (int i = 0; i < saved.count; i++) {
            saved.exact[TQ_KEYS][(size_t)i * row_size(host, TQ_KEYS)] = 1e-3F; // a row of zeros is an empty cell
        }
        saved_as_stock(host, &saved);
        rig_restore(host, 0, &saved, 0);
        saved_free(&saved);
    }
    rig_probe(host, 0, 1);
    const double relative = rig_error(host);
    double error = 0;
    for (size_t i = 0; i < rig_output_size(host); i++) {
        error += pow(host->output[i] * relative, 2);
    }
    rig_destroy(host);
    return error;
}

// The control has as many tokens, all different. With no noise, the error at a period p would be 800 / p times its
// error. The noise doubles each value's squared error, and some of the error that is left is still common to all.
static void the_errors_of_repeated_values_do_not_add_up(void **) {
    const double control = error_of_mean(0, false);
    for (int period = 1; period <= 3; period++) {
        assert_below(error_of_mean(period, false), control * 800 / period / 8);
        assert_below(error_of_mean(period, true), control * 800 / period / 8);
    }
}

// The first keys keep their codes, and the last ones are read as well as in a small cache.
static void a_cache_of_millions_of_cells_is_right_at_both_ends(void **) {
    enum { SIZE = 16, CELLS = 3 << 20, BATCH = 4096, ROWS = 4099 };
    rig *host = rig_create((rig_options){.config = {.cells = 1, .heads = 1, .key_size = SIZE}});
    const tq_worker alone = {host->workspace, 0, 1};
    tq_cache *cache = nullptr;
    assert_ok(tq_cache_create_for(&(tq_config){TQ_Q8_0, TQ_F16, CELLS, 1, SIZE, .value_size = SIZE}, 1, &cache));
    static float rows[ROWS][SIZE];
    static int32_t cells[BATCH];
    for (int i = 0; i < ROWS * SIZE; i++) {
        rows[i / SIZE][i % SIZE] = gaussian((uint64_t)i);
    }
    double errors[2] = {};
    for (int first = 0; first < CELLS; first += BATCH) {
        for (int i = 0; i < BATCH; i++) {
            cells[i] = first + i;
        }
        assert_ok(tq_cache_claim(cache, cells, BATCH));
        for (int i = 0; i < 2 * BATCH; i++) {
            assert_ok(tq_cache_write(cache, (tq_side)(i % 2), cells[i / 2], rows[cells[i / 2] % ROWS]));
        }
        const int from = TQ_MAX(first - 1024, 0);
        assert_ok(tq_mask_begin(host->mask, &(tq_mask_source){1, 1, first + BATCH - from, .first_cell = from}));
        tq_mask_load(host->mask, alone);
        assert_ok(tq_cache_observe(cache, &(tq_attention){host->mask, rows[0], 1, .scale = 1}));
        assert_ok(tq_cache_seal(cache, alone));
        if (first == 0 || first + BATCH == CELLS) {
            tq_half keys[TQ_TILE * SIZE];
            float decoded[TQ_TILE * SIZE];
            assert_ok(tq_cache_export(cache, TQ_KEYS, TQ_TILE, TQ_TILE, keys));
            cache->engine->widen(keys, decoded, TQ_TILE * SIZE);
            errors[first > 0] = relative_distance(decoded, rows[TQ_TILE], (size_t)TQ_TILE * SIZE);
        }
    }
    assert_below(errors[1], 1.2 * errors[0]); // a second coding would give 1.4, and a sink that has left less
    assert_true(cache->frames_in_use > TQ_SHORT_TAG_SLOT);

    // A sealed key near the end draws all the attention of a query that is a large multiple of it.
    float output[SIZE];
    int loudest = CELLS - BATCH;
    for (int cell = loudest; cell < CELLS - BATCH / 2; cell++) {
        const float *row = rows[cell % ROWS];
        const float *best = rows[loudest % ROWS];
        loudest = cache->engine->dot(row, row, SIZE) > cache->engine->dot(best, best, SIZE) ? cell : loudest;
    }
    assert_ok(tq_mask_begin(host->mask, &(tq_mask_source){1, 1, BATCH / 2, .first_cell = CELLS - BATCH}));
    tq_mask_load(host->mask, alone);
    assert_ok(
        tq_attend(cache, &(tq_attention){host->mask, rows[loudest % ROWS], 1, .scale = 4, .output = output}, alone));
    assert_below(relative_distance(output, rows[loudest % ROWS], SIZE), 0x1p-10); // f16's rounding
    check_bookkeeping(cache);
    tq_cache_destroy(cache);
    rig_destroy(host);
}

static void an_odd_start_costs_nothing_lasting(void **) {
    const rig_options options = {.config = {TQ_TURBO3, TQ_TURBO3, .cells = 2048}};
    const double fresh = error_after(options, 1500, 50);
    static const int starts[] = {2, 500};
    for (int i = 0; i < COUNT(starts); i++) {
        rig *host = rig_create(options);
        host->style[0] = 7;
        rig_fill(host, 1, starts[i], 50);
        host->style[0] = 0;
        rig_remove(host, 0, 1, INT32_MAX); // the next request shares its first token
        rig_fill(host, 1, 1499, 50);
        assert_below(rig_probe_error(host, 0), 1.15 * fresh);
        rig_destroy(host);
    }
}

static void cells_that_were_never_written_hold_zeros(void **) {
    rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO4, .value_type = TQ_TURBO4}});
    rig_fill(host, 1, 600, 200);
    tq_cache_clear(host->cache);
    memset(host->keys, 0, 600 * 128 * sizeof(float));
    memset(host->values, 0, 600 * 128 * sizeof(float));
    rig_step(host, 1, 20);
    assert_below(rig_error(host), 0.02);
    rig_destroy(host);
}

static void halves_convert_exactly(void **) {
    for (int half = 0; half < 0x7C00; half++) {
        const float value = tq_half_to_float((tq_half)half);
        const float halfway = (value + (half == 0x7BFF ? 65536 : tq_half_to_float((tq_half)(half + 1)))) / 2;
        assert_int_equal(tq_float_to_half(-value), half | 0x8000);
        assert_int_equal(tq_float_to_half(halfway), half + half % 2);
    }
    assert_true(tq_half_to_float(0x3C00) == 1 && isinf(tq_half_to_float(0x7C00)) && isnan(tq_half_to_float(0x7E00)));
}

static void type_names_are_read_as_people_and_logs_spell_them(void **) {
    tq_type type = TQ_F16;
    assert_true(tq_type_parse("Turbo3_0", &type) == TQ_OK && type == TQ_TURBO3);
    assert_true(tq_type_parse("TURBO3.5", &type) == TQ_OK && type == TQ_TURBO3_5);
    assert_true(tq_type_parse("Q8_0", &type) == TQ_OK && type == TQ_Q8_0);
    static const char *const wrong[] = {"turbo", "turbo5", "turbo30", "f16_0", "", nullptr};
    for (int i = 0; i < COUNT(wrong); i++) {
        assert_int_equal(tq_type_parse(wrong[i], &type), TQ_ERROR_ARGUMENT);
    }
}

static void bad_arguments_are_errors_that_change_nothing(void **) {
    tq_cache *cache = nullptr;
    assert_int_equal(tq_cache_create(&(tq_config){.cells = 8, .heads = 1, .key_size = 72, .value_size = 64}, &cache),
                     TQ_ERROR_SHAPE);
    assert_int_equal(
        tq_cache_create(&(tq_config){.cells = INT32_MAX, .heads = 1, .key_size = 64, .value_size = 64}, &cache),
        TQ_ERROR_LIMIT);
    assert_int_equal(
        tq_cache_create(&(tq_config){.cells = 8, .heads = 1, .key_size = 64, .value_size = 64, .engine = "abacus"},
                        &cache),
        TQ_ERROR_ENGINE);
    assert_null(cache);

    rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO3, .value_type = TQ_TURBO3}});
    rig_fill(host, 1, 400, 100);
    const double before = rig_probe_error(host, 0);
    tq_half row[128] = {};
    tq_attention attention = host->attention;
    attention.heads = 3;
    assert_int_equal(tq_attend(host->cache, &attention, (tq_worker){host->workspace, 0, 1}), TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_attend(host->cache, &host->attention, (tq_worker){host->workspace, 1, 1}), TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_cache_claim(host->cache, (int32_t[]){5, 1024}, 2), TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_cache_write(host->cache, TQ_KEYS, 399, host->keys), TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_cache_import(host->cache, TQ_KEYS, 1024, 1, row), TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_mask_begin(host->mask, &(tq_mask_source){1, 1, 2, .cells = (int32_t[]){4, 3}}),
                     TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_attend(host->cache, &host->attention, (tq_worker){host->workspace, 0, 1}), TQ_ERROR_ARGUMENT);
    assert_true(rig_probe_error(host, 0) == before);
    rig_destroy(host);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_turbo_type_keeps_its_budget),
        cmocka_unit_test(one_sequence_uses_no_more_than_its_size_counts),
        cmocka_unit_test(error_falls_with_every_half_bit),
        cmocka_unit_test(accuracy_does_not_depend_on_the_batch_size),
        cmocka_unit_test(outlier_channels_and_a_key_bias_cost_little),
        cmocka_unit_test(keys_and_values_of_any_size_keep_their_accuracy),
        cmocka_unit_test(the_errors_of_repeated_values_do_not_add_up),
        cmocka_unit_test(a_cache_of_millions_of_cells_is_right_at_both_ends),
        cmocka_unit_test(an_odd_start_costs_nothing_lasting),
        cmocka_unit_test(cells_that_were_never_written_hold_zeros),
        cmocka_unit_test(halves_convert_exactly),
        cmocka_unit_test(type_names_are_read_as_people_and_logs_spell_them),
        cmocka_unit_test(bad_arguments_are_errors_that_change_nothing),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
