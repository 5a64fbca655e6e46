// Saves and restores: into other cells, other caches and busy ones, and from stock llama.cpp.
#include "cache/labels.h"
#include "cache/low_bits.h"
#include "rig.h"

#include <stdio.h>
#include <stdlib.h>

static const rig_options SHAPES[] = {
    {.config = {.key_type = TQ_TURBO2, .value_type = TQ_TURBO2}},
    {.config = {TQ_TURBO4, TQ_TURBO3_5, .heads = 1}, .outlier_gain = 16},
    {.config = {TQ_TURBO3, TQ_TURBO3, .key_size = 128}, .outlier_gain = 16, .key_bias = 64},
    {.config = {.key_type = TQ_Q8_0, .value_type = TQ_TURBO3}},
    {.config = {.key_type = TQ_F16, .value_type = TQ_TURBO2}},
    {.config = {.key_type = TQ_TURBO3, .value_type = TQ_Q8_0}},
    {.config = {TQ_TURBO2, .heads = 1, .key_size = 192, .value_size = 128, .values_in_keys = true}},
};

static void restart_with(rig *host, int sequence, int first_cell) {
    saved_sequence saved = rig_save(host, sequence);
    rig_restart(host);
    rig_restore(host, sequence, &saved, first_cell);
    saved_free(&saved);
}

// The squared distance of a sequence's rows from the true ones, over their squared size.
static double row_error(rig *host, int sequence, tq_side side) {
    const size_t size = row_size(host, side);
    tq_half *rows = rig_decode(host, side, host->options.config.cells);
    double error = 0;
    double energy = 1e-30;
    for (size_t i = 0; i < (size_t)host->options.config.cells * size; i++) {
        if (host->members[i / size] >> sequence & 1) {
            const double exact = exact_row(host, side, 0)[i];
            error += pow(tq_half_to_float(rows[i]) - exact, 2);
            energy += exact * exact;
        }
    }
    free(rows);
    return error / energy;
}

static void restores_in_new_caches_and_other_cells_do_not_drift(void **) {
    for (int i = 0; i < COUNT(SHAPES); i++) {
        rig *host = rig_create(SHAPES[i]);
        rig_fill(host, 1, 600, 100);
        rig_shift(host, 0, 300, 17, true);
        const double coding_error = rig_probe_error(host, 0);
        const int window = rig_window_cells(host, 0);
        float *before = rig_copy_output(host);
        for (int round = 0; round < 20; round++) {
            saved_sequence saved = rig_save(host, 0);
            rig_remove(host, 0, 0, INT32_MAX);
            if (round % 2 == 0) {
                rig_restart(host);
            }
            rig_fill(host, 2, 300, 300);
            rig_remove(host, 1, 0, INT32_MAX);
            rig_restore(host, 0, &saved, 19 * round);
            saved_free(&saved);
        }
        // The shift may have left a part of a frame that is too small to travel, which stays in the window.
        assert_in_range(rig_window_cells(host, 0), window, window + TQ_SEAL_BATCH);
        // The rounding of weights to bytes depends on which cells share a tile.
        rig_probe_error(host, 0);
        assert_below(relative_distance(host->output, before, rig_output_size(host)), 0.15 * coding_error);
        free(before);
        rig_destroy(host);
    }
}

// Every row comes in a call of its own, both ways.
static void scattered_rows_find_their_codes(void **) {
    for (int i = 0; i < COUNT(SHAPES); i++) {
        rig *host = rig_create(SHAPES[i]);
        rig_fill(host, 3, 450, 25);
        const double before[2] = {row_error(host, 0, TQ_KEYS), row_error(host, 0, last_side(host))};
        saved_sequence saved = rig_save(host, 0);
        rig_restart(host);
        rig_fill(host, 6, 500, 100);
        rig_remove(host, 1, 0, INT32_MAX);
        rig_restore(host, 0, &saved, 0);
        // A second coding would double these. Labels add f16's rounding a few times over.
        assert_below(row_error(host, 0, TQ_KEYS), 1.01 * before[0] + 0x1p-18);
        assert_below(row_error(host, 0, last_side(host)), 1.01 * before[1] + 0x1p-18);
        saved_free(&saved);
        rig_destroy(host);
    }
}

static void a_chat_that_is_restored_at_every_turn_is_as_accurate_as_one_that_is_not(void **) {
    double errors[2];
    for (int restores = 0; restores < 2; restores++) {
        rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 4096}, .sequences = 1});
        for (int turn = 0; turn < 100; turn++) {
            rig_step(host, 1, 1 + turn * 37 % 70);
            if (restores) {
                restart_with(host, 0, 0);
            }
        }
        errors[restores] = row_error(host, 0, TQ_KEYS);
        rig_destroy(host);
    }
    assert_below(errors[1], 1.05 * errors[0]);
}

// Too few rows of the last frame are left to carry it.
static void a_frame_that_cannot_travel_costs_one_more_coding_at_most(void **) {
    for (int kept = 5; kept < 200; kept += 13) {
        rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO3, .value_type = TQ_TURBO3}});
        rig_fill(host, 1, 500, 100);
        rig_remove(host, 0, kept, INT32_MAX);
        const double coded_once = row_error(host, 0, TQ_KEYS);
        restart_with(host, 0, 0);
        assert_below(row_error(host, 0, TQ_KEYS), 1.01 * coded_once + 0x1p-18);
        rig_fill(host, 1, 400, 100);
        const double settled = row_error(host, 0, TQ_KEYS);
        for (int round = 0; round < 3; round++) {
            restart_with(host, 0, 0);
            rig_step(host, 1, 1);
            rig_remove(host, 0, kept + 400, INT32_MAX);
        }
        assert_below(row_error(host, 0, TQ_KEYS), 1.1 * settled);
        rig_destroy(host);
    }
}

// The bystanders' cells held other values before, and the cache has more sequences than windows.
static void an_import_gives_no_other_sequence_wrong_rows(void **) {
    rig *host =
        rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 4096}, .sequences = 4, .cell_lists = true});
    rig_fill(host, only(8), 600, 200);
    saved_sequence saved = rig_save(host, 8);
    saved_as_stock(host, &saved);
    rig_fill(host, only(8), 1400, 200);
    const double sealed_error = row_error(host, 8, TQ_VALUES) * 2000 / (2000 - rig_window_cells(host, 8));
    rig_remove(host, 8, 0, INT32_MAX);
    for (int sequence = 0; sequence < 8; sequence++) {
        rig_step(host, only(sequence), 230);
    }
    rig_restore(host, 8, &saved, 0);
    for (int sequence = 0; sequence <= 8; sequence++) {
        assert_below(row_error(host, sequence, TQ_VALUES), 1.1 * sealed_error);
    }
    saved_free(&saved);
    rig_destroy(host);
}

static void a_save_changes_nothing_and_neither_does_a_restore_that_has_room(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 2048}, .cell_lists = true});
    rig_fill(host, 3, 500, 50);
    assert_ok(tq_settle(host->cache));
    rig_probe(host, 0, 4);
    float *before = rig_copy_output(host);
    saved_sequence saved = rig_save(host, 0);
    rig_restore(host, 2, &saved, 0);
    saved_as_stock(host, &saved);
    rig_restore(host, 1, &saved, 0);
    rig_probe(host, 0, 4);
    assert_memory_equal(host->output, before, rig_output_size(host) * sizeof *before);
    free(before);
    saved_free(&saved);
    rig_destroy(host);
}

// llama.cpp's own tests ask for this.
static void a_sequence_that_is_all_in_the_window_comes_back_bit_for_bit(void **) {
    for (int i = 0; i < COUNT(SHAPES); i++) {
        rig *host = rig_create(SHAPES[i]);
        rig_fill(host, 1, 60, 20);
        rig_shift(host, 0, 30, 5, true);
        rig_probe(host, 0, 2);
        float *before = rig_copy_output(host);
        restart_with(host, 0, 0);
        rig_probe(host, 0, 2);
        assert_memory_equal(host->output, before, rig_output_size(host) * sizeof *before);
        free(before);
        rig_destroy(host);
    }
}

static void hundreds_of_restores_with_no_step_between_them_fit_the_budget(void **) {
    enum { CELLS = 512 };
    rig *host = rig_create(
        (rig_options){.config = {TQ_TURBO3, TQ_TURBO3, RIG_SEQUENCES * CELLS, .heads = 1}, .streams = RIG_SEQUENCES});
    rig_fill(host, 1, CELLS - 1, 128);
    assert_ok(tq_settle(host->cache));
    const double alone = rig_probe_error(host, 0);
    saved_sequence saved = rig_save(host, 0);
    for (int round = 0; round < 2 * RIG_SEQUENCES; round++) {
        rig_restore(host, round % RIG_SEQUENCES, &saved, 0);
        assert_in_range(host->cache->slot_count, 0, host->cache->layout.slots);
    }
    rig_step(host, 1, 1);
    assert_below(rig_probe_error(host, 0), 2 * alone); // all of it is sealed, where alone two thirds were
    saved_free(&saved);
    rig_destroy(host);
}

typedef struct {
    const char *name;
    int tokens;
    float key_factor;
    float key_spread;
    float value_factor;
    bool has_queries;
} oddity;

static void check_odd_rows(rig *host, const oddity *odd, const char *after) {
    // Under 2^-14, f16 itself has steps of 2^-24, and a label may take six bits of them.
    const double key_limit = odd->key_factor < 1e-3F ? 0.1 : 0.03;
    const double keys = odd->key_factor > 0 ? row_error(host, 0, TQ_KEYS) : 0;
    const double values = odd->value_factor > 0 ? row_error(host, 0, TQ_VALUES) : 0;
    rig_probe(host, 0, 1);
    if (!(keys < key_limit && values < 0.03 && isfinite(host->output[0]))) {
        fail_msg("%s, after %s: errors %g and %g, output %g", odd->name, after, keys, values, host->output[0]);
    }
}

// Another sequence takes the only window, so that all of these keys are sealed. turbo4's squared error is 0.007, and
// the limit allows for three codings.
static void odd_statistics_survive_a_save_a_restore_and_a_shift(void **) {
    static const oddity oddities[] = {
        {"one key", 1, 1, 1, 1, true},        {"five keys", 5, 1, 1, 1, true},
        {"equal keys", 300, 1, 0, 1, true},   {"zeros", 300, 0, 1, 0, true},
        {"no query", 300, 1, 1, 1, false},    {"huge", 300, 2500, 1, 2500, true},
        {"tiny", 300, 1e-4F, 1, 1e-3F, true}, {"one huge key", 1, 2500, 1, 1, false},
    };
    for (int i = 0; i < 2 * COUNT(oddities); i++) {
        const oddity *odd = &oddities[i / 2];
        rig *host = rig_create((rig_options){.config = {i % 2 ? TQ_Q8_0 : TQ_TURBO4, TQ_TURBO4, .cells = 2048},
                                             .sequences = 1,
                                             .still_keys = odd->key_spread == 0});
        host->key_factor[0] = odd->key_factor;
        host->key_spread[0] = odd->key_spread;
        host->value_factor[0] = odd->value_factor;
        rig_step(host, 1, odd->tokens);
        if (!odd->has_queries) {
            saved_sequence saved = rig_save(host, 0);
            saved_as_stock(host, &saved);
            rig_restart(host);
            rig_restore(host, 0, &saved, 0);
            saved_free(&saved);
        }
        for (int round = 0; round < 2; round++) {
            rig_step(host, 2, host->cache->layout.window + TQ_FIRST_TOKENS);
            assert_int_equal(rig_window_cells(host, 0), 0);
            check_odd_rows(host, odd, "sealing");
            rig_shift(host, 0, odd->tokens / 2, 40, true);
            check_odd_rows(host, odd, "a shift");
            restart_with(host, 0, 3);
            check_odd_rows(host, odd, "a restore");
        }
        // Ordinary tokens that follow are coded as well as ever.
        host->key_factor[0] = host->key_spread[0] = host->value_factor[0] = 1;
        const int odd_end = host->next_position[0];
        rig_fill(host, 1, 1000, 100);
        rig_remove(host, 0, 0, odd_end + TQ_TILE);
        check_odd_rows(host, &(oddity){odd->name, 0, 1, 1, 1, true}, "more tokens");
        rig_destroy(host);
    }
}

// A file may hold anything. These rows have valid labels around a basis that would send kernels out of bounds.
static void a_saved_basis_that_is_not_one_is_never_used(void **) {
    for (int damage = 0; damage < 3; damage++) {
        rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO3, .value_type = TQ_TURBO3}});
        rig_fill(host, 1, 400, 100);
        const double before = row_error(host, 0, TQ_KEYS);
        const tq_label_sizes sizes = tq_label_sizes_of(host->cache);
        saved_sequence saved = rig_save(host, 0);
        const int used = host->cache->frames[tq_frame_of(host->cache, 100)].basis;
        const tq_basis basis = tq_basis_of(host->cache, used, 1);
        uint16_t *const places[] = {basis.order + 3, basis.widths + 1, basis.rungs};
        uint8_t *bytes = fresh(nullptr, sizes.bytes + sizes.whole_bytes[TQ_WHOLE_FRAME] + sizes.piece_bytes, 1);
        uint8_t *frame = bytes + sizes.bytes;
        *places[damage] = 60000;
        const tq_frame_header header = {
            tq_hash_words(0, tq_basis_data(host->cache, used), sizes.whole_bytes[TQ_WHOLE_BASIS], UINT64_MAX), 0, 0};
        memcpy(frame, &header, sizeof header);
        for (int row = 0; row < TQ_ROWS_TO_STAND_ALONE; row++) {
            uint8_t scales[2 * (2 + TQ_MAX_BANDS)] = {};
            const bool of_frame = row < sizes.pieces[TQ_WHOLE_FRAME];
            tq_label label = {TQ_FROM_SEALED, .kind = of_frame ? TQ_WHOLE_FRAME : TQ_WHOLE_BASIS,
                              .whole = (uint32_t)header.basis};
            label.frame = tq_frame_name(tq_hash_words(0, frame, sizes.whole_bytes[TQ_WHOLE_FRAME], UINT64_MAX));
            label.piece_number = of_frame ? row : row % sizes.pieces[TQ_WHOLE_BASIS];
            label.piece =
                (of_frame ? frame : tq_basis_data(host->cache, used)) + (size_t)label.piece_number * sizes.piece_bytes;
            tq_label_write(host->cache, &sizes, TQ_KEYS, &label, scales, bytes,
                           saved.rows[TQ_KEYS] + (size_t)(10 + row) * row_size(host, TQ_KEYS));
        }
        rig_restart(host);
        rig_restore(host, 0, &saved, 0);
        assert_below(row_error(host, 0, TQ_KEYS), 1.01 * before);
        free(bytes);
        saved_free(&saved);
        rig_destroy(host);
    }
}

static void labels_leave_a_large_bias_alone_and_move_other_numbers_by_little(void **) {
    enum { LENGTH = 256, BYTES = 64 };
    tq_half row[LENGTH];
    float before[LENGTH];
    uint8_t bytes[2][BYTES];
    for (int i = 0; i < LENGTH; i++) {
        row[i] = tq_float_to_half(gaussian((uint64_t)i) + (i % 32 == 0 ? 256.0F : 0));
        before[i] = tq_half_to_float(row[i]);
        bytes[0][i % BYTES] = (uint8_t)tq_mix((uint64_t)i);
    }
    assert_true(tq_low_bits_write(row, LENGTH, bytes[0], BYTES) && tq_low_bits_read(row, LENGTH, bytes[1], BYTES));
    assert_memory_equal(bytes[0], bytes[1], BYTES);
    for (int i = 0; i < LENGTH; i++) {
        assert_below(fabsf(tq_half_to_float(row[i]) - before[i]), 0x1p-8); // two bits of a number from 1 to 2
    }
}

// Version 0.1.0 wrote this file, from the same rig: 200 keys and then their values, of which 120 were in the window.
static void rows_in_slot_format_1_still_load(void **) {
    enum { ROWS = 200, SIZE = 64 };
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .heads = 1}});
    rig_fill(host, 1, ROWS, 50);
    saved_sequence saved = rig_save(host, 0);
    FILE *file = fopen(TEST_FOLDER "/rows_of_format_1.f16", "rb");
    assert_non_null(file);
    double in_file[2];
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        static float rows[ROWS * SIZE];
        // NOLINTNEXTLINE(clang-analyzer-unix.Stream): a failed assertion does not return
        assert_int_equal(fread(saved.rows[side], SIZE * sizeof(tq_half), ROWS, file), ROWS);
        host->cache->engine->widen(saved.rows[side], rows, ROWS * SIZE);
        in_file[side] = pow(relative_distance(rows, saved.exact[side], (size_t)ROWS * SIZE), 2);
    }
    fclose(file);
    const double own_values = row_error(host, 0, TQ_VALUES);
    rig_restart(host);
    rig_restore(host, 0, &saved, 5);
    assert_int_equal(host->cache->slots[tq_slot_of(host->cache, 5)].first, 1);
    // The sealed keys are coded once more, and the sealed values are not. Today's window may be smaller.
    const double sealed_share = (ROWS - rig_window_cells(host, 0)) / (ROWS - 120.0);
    assert_below(row_error(host, 0, TQ_KEYS), 1.1 * (1 + sealed_share) * in_file[TQ_KEYS]);
    assert_below(row_error(host, 0, TQ_VALUES), 1.1 * fmax(own_values, sealed_share * in_file[TQ_VALUES]));
    saved_free(&saved);
    rig_destroy(host);
}

static void foreign_rows_cost_one_generation_at_most(void **) {
    static const tq_type sources[] = {TQ_F16, TQ_TURBO4, TQ_TURBO3};
    for (int i = 0; i < COUNT(sources); i++) {
        rig_options options = {
            .config = {.key_type = sources[i], .value_type = sources[i]}, .outlier_gain = 16, .key_bias = 64};
        rig *source = rig_create(options);
        options.config.key_type = options.config.value_type = TQ_TURBO3;
        rig *target = rig_create(options);
        rig_fill(source, 1, 800, 100);
        saved_sequence saved = rig_save(source, 0);
        rig_restore(target, 0, &saved, 7);
        assert_in_range(rig_window_cells(target, 0), target->cache->layout.window - TQ_SEAL_BATCH,
                        target->cache->layout.window + TQ_FIRST_TOKENS);
        assert_below(rig_probe_error(target, 0), hypot(0.24, rig_probe_error(source, 0)));
        rig_fill(target, 1, 200, 10);
        assert_in_range(rig_window_cells(target, 0), target->cache->layout.window - TQ_SEAL_BATCH,
                        target->cache->layout.window + TQ_FIRST_TOKENS);
        saved_free(&saved);
        rig_destroy(source);
        rig_destroy(target);
    }
}

static void zero_rows_come_back_as_zeros(void **) {
    rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO3, .value_type = TQ_TURBO3}});
    rig_fill(host, 1, 400, 100);
    static tq_half rows[400 * 128];
    static const tq_half zeros[400 * 128];
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        assert_ok(tq_cache_import(host->cache, side, 0, 400, zeros));
        assert_ok(tq_cache_export(host->cache, side, 0, 400, rows));
        for (int i = 0; i < COUNT(rows); i++) {
            assert_true(tq_half_to_float(rows[i]) == 0);
        }
    }
    assert_int_equal(host->cache->slot_count, 0);
    rig_destroy(host);
}

// An argument picks tests by a pattern.
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 1 ? arguments[1] : nullptr);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(restores_in_new_caches_and_other_cells_do_not_drift),
        cmocka_unit_test(scattered_rows_find_their_codes),
        cmocka_unit_test(a_chat_that_is_restored_at_every_turn_is_as_accurate_as_one_that_is_not),
        cmocka_unit_test(a_frame_that_cannot_travel_costs_one_more_coding_at_most),
        cmocka_unit_test(an_import_gives_no_other_sequence_wrong_rows),
        cmocka_unit_test(a_save_changes_nothing_and_neither_does_a_restore_that_has_room),
        cmocka_unit_test(a_sequence_that_is_all_in_the_window_comes_back_bit_for_bit),
        cmocka_unit_test(hundreds_of_restores_with_no_step_between_them_fit_the_budget),
        cmocka_unit_test(odd_statistics_survive_a_save_a_restore_and_a_shift),
        cmocka_unit_test(a_saved_basis_that_is_not_one_is_never_used),
        cmocka_unit_test(labels_leave_a_large_bias_alone_and_move_other_numbers_by_little),
        cmocka_unit_test(rows_in_slot_format_1_still_load),
        cmocka_unit_test(foreign_rows_cost_one_generation_at_most),
        cmocka_unit_test(zero_rows_come_back_as_zeros),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
