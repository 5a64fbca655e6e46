// What a server does to a cache: several sequences, copies, roll-backs and shifts.
#include "rig.h"

#include <stdlib.h>

static const rig_options TURBO3 = {.config = {TQ_TURBO3, TQ_TURBO3, .cells = 4096}, .cell_lists = true};

static void assert_has_a_window(const rig *host, int sequence) {
    assert_in_range(rig_window_cells(host, sequence), host->cache->layout.window - TQ_SEAL_BATCH,
                    2 * host->cache->layout.window);
}

static void interleaved_sequences_are_as_accurate_as_alone(void **) {
    rig *shared = rig_create(TURBO3);
    for (int sequence = 0; sequence < 4; sequence++) {
        shared->style[sequence] = sequence;
    }
    for (int step = 0; step < 200; step++) {
        rig_step(shared, 3, 3); // together, and then in turns
        rig_step(shared, 4, 3);
        rig_step(shared, 8, 3);
    }
    for (int sequence = 0; sequence < 4; sequence++) {
        rig *alone = rig_create(TURBO3);
        alone->style[sequence] = sequence;
        rig_fill(alone, 1U << sequence, 600, 3);
        assert_has_a_window(shared, sequence);
        assert_below(rig_probe_error(shared, sequence), 1.02 * rig_probe_error(alone, sequence));
        rig_destroy(alone);
    }
    rig_destroy(shared);
}

static void broken_or_huge_rows_never_reach_another_sequence(void **) {
    static const float factors[][2] = {{1, 1}, {NAN, 1}, {1, NAN}, {INFINITY, INFINITY}, {3000, 3000}, {0, 0}};
    static const tq_type types[][2] = {{TQ_TURBO3, TQ_TURBO3}, {TQ_Q8_0, TQ_F16}, {TQ_F16, TQ_Q8_0}};
    for (int pair = 0; pair < COUNT(types); pair++) {
        float *undisturbed = nullptr;
        for (int i = 0; i < COUNT(factors); i++) {
            rig *host = rig_create((rig_options){.config = {.key_type = types[pair][0], .value_type = types[pair][1]}});
            host->key_factor[1] = factors[i][0];
            host->value_factor[1] = factors[i][1];
            rig_fill(host, 3, 400, 25);
            rig_probe(host, 0, 4);
            undisturbed = undisturbed ? undisturbed : rig_copy_output(host);
            assert_below(relative_distance(host->output, undisturbed, rig_output_size(host)),
                         1e-5); // the order of sums
            rig_destroy(host);
        }
        free(undisturbed);
    }
}

static void a_sealed_nan_still_shows_in_its_own_sequence(void **) {
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        rig *host = rig_create(TURBO3);
        float *factor = side == TQ_KEYS ? host->key_factor : host->value_factor;
        rig_step(host, 1, 50);
        factor[0] = NAN;
        rig_step(host, 1, 1);
        factor[0] = 1;
        rig_step(host, 1, 500);
        rig_probe(host, 0, 1);
        assert_true(isnan(host->output[0]));
        rig_remove(host, 0, 50, 51);
        assert_below(rig_probe_error(host, 0), 0.22);
        rig_destroy(host);
    }
}

static void copies_and_roll_backs_keep_their_windows(void **) {
    rig *host = rig_create(TURBO3);
    rig_fill(host, 1, 400, 100);
    rig_share(host, 0, 1);
    rig_share(host, 0, 2);
    for (int step = 0; step < 200; step++) {
        rig_step(host, 7, 4);
        for (int sequence = 0; sequence < 3; sequence++) {
            rig_remove(host, sequence, host->next_position[sequence] - (step + sequence) % 4, INT32_MAX);
        }
    }
    for (int sequence = 0; sequence < 3; sequence++) {
        assert_has_a_window(host, sequence);
        assert_below(rig_probe_error(host, sequence), 0.22);
    }
    assert_below(host->cache->frames_in_use, 30);
    rig_destroy(host);
}

static void a_token_that_draws_much_attention_stays_precise(void **) {
    rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO2, .value_type = TQ_TURBO2}, .query_bias = 4});
    rig_fill(host, 1, 200, 50);
    host->key_lift[0] = 20;
    rig_step(host, 1, 1);
    host->key_lift[0] = 0;
    rig_fill(host, 1, 400, 10);
    saved_sequence saved = rig_save(host, 0);
    rig_remove(host, 0, 0, INT32_MAX);
    rig_restore(host, 0, &saved, 0);
    rig_fill(host, 1, 400, 100);
    assert_int_not_equal(tq_slot_of(host->cache, 200), TQ_NONE);
    assert_below(rig_probe_error(host, 0), 0.15);
    saved_free(&saved);
    rig_destroy(host);
}

static void abandoned_sequences_give_up_their_windows(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 8192, .heads = 1}, .gqa = 1});
    for (int sequence = 0; sequence < 32; sequence++) {
        rig_step(host, only(sequence), 250);
    }
    assert_ok(tq_settle(host->cache));
    assert_in_range(host->cache->slot_count, 0, TQ_USUAL_SEQUENCES * (host->cache->layout.window + TQ_FIRST_TOKENS));
    assert_int_equal(rig_window_cells(host, 0), TQ_FIRST_TOKENS);
    assert_below(rig_probe_error(host, 0), 0.25);
    rig_destroy(host);
}

static void shifts_add_no_error_and_cannot_be_skipped(void **) {
    const tq_config configs[] = {
        {TQ_TURBO2, .value_type = TQ_TURBO2},
        {TQ_TURBO4, TQ_TURBO4, .key_size = 80, .rope = {.size = 32, .halves = true}},
        {TQ_Q8_0, .value_type = TQ_TURBO4},
        {TQ_F16, .value_type = TQ_TURBO4},
        {TQ_TURBO4, .key_size = 192, .value_size = 128, .values_in_keys = true},
    };
    for (int i = 0; i < COUNT(configs); i++) {
        rig *host = rig_create((rig_options){.config = configs[i]});
        rig_fill(host, 1, 1000, 100);
        const double unmoved = rig_probe_error(host, 0);
        for (int shift = 0; shift < 50; shift++) {
            rig_remove(host, 0, 10 + 5 * shift, 13 + 5 * shift);
            rig_shift(host, 0, 13 + 5 * shift, -3, true);
        }
        assert_below(rig_probe_error(host, 0), 1.15 * unmoved);
        rig_fill(host, 1, 150, 10);
        assert_below(rig_probe_error(host, 0), 1.15 * unmoved);
        rig_shift(host, 0, 0, 300, false);
        assert_below(1.5 * unmoved, rig_probe_error(host, 0));
        rig_destroy(host);
    }
}

static void running_out_of_frames_loses_no_cell(void **) {
    rig *host = rig_create((rig_options){.config = {.key_type = TQ_TURBO4, .value_type = TQ_TURBO4}});
    rig_fill(host, 1, 600, 100);
    for (int first = 4; first < 450; first += 2) {
        rig_shift(host, 0, first, 1, true); // each splits a frame
    }
    assert_int_equal(host->cache->frames_in_use, host->cache->layout.frames);
    rig_fill(host, 1, 400, 10);
    assert_has_a_window(host, 0);
    assert_below(rig_probe_error(host, 0), 0.18);
    rig_destroy(host);
}

static void any_number_of_sequences_stays_within_the_budget_and_windows_come_back(void **) {
    rig *host = rig_create(
        (rig_options){.config = {TQ_TURBO3, TQ_TURBO3, 8192, .heads = 1}, .sequences = 2, .cell_lists = true});
    rig_fill(host, 1, 300, 100);
    assert_ok(tq_settle(host->cache));
    const double alone = rig_probe_error(host, 0);
    for (int sequence = 1; sequence < 64; sequence++) {
        rig_share(host, 0, sequence);
    }
    for (int step = 0; step < 30; step++) {
        rig_step(host, ~(rig_set)0, 1);
        assert_ok(tq_settle(host->cache));
        assert_in_range(host->cache->slot_count, 0, host->cache->layout.slots);
    }
    assert_below(rig_probe_error(host, 63), 2 * alone); // all of it is sealed, where alone a third was
    rig_fill(host, 3, 300, 20);
    assert_has_a_window(host, 0);
    assert_has_a_window(host, 1);
    rig_destroy(host);
}

static void idle_sequences_keep_their_first_tokens_however_many_slots_there_are(void **) {
    rig *host = rig_create(
        (rig_options){.config = {TQ_TURBO3, TQ_TURBO3, 4096, .heads = 1}, .sequences = 8, .cell_lists = true});
    for (int sequence = 0; sequence < 90; sequence++) {
        rig_step(host, only(sequence), sequence % 30 == 0 ? 300 : 20);
    }
    for (int cell = 0; cell < 4096; cell++) {
        if (host->members[cell] && host->positions[cell] < TQ_FIRST_TOKENS) {
            assert_int_not_equal(tq_slot_of(host->cache, cell), TQ_NONE);
        }
    }
    rig_destroy(host);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(interleaved_sequences_are_as_accurate_as_alone),
        cmocka_unit_test(broken_or_huge_rows_never_reach_another_sequence),
        cmocka_unit_test(a_sealed_nan_still_shows_in_its_own_sequence),
        cmocka_unit_test(copies_and_roll_backs_keep_their_windows),
        cmocka_unit_test(a_token_that_draws_much_attention_stays_precise),
        cmocka_unit_test(abandoned_sequences_give_up_their_windows),
        cmocka_unit_test(shifts_add_no_error_and_cannot_be_skipped),
        cmocka_unit_test(any_number_of_sequences_stays_within_the_budget_and_windows_come_back),
        cmocka_unit_test(idle_sequences_keep_their_first_tokens_however_many_slots_there_are),
        cmocka_unit_test(running_out_of_frames_loses_no_cell),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
