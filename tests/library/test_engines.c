// Checks every CPU level that can run here against the scalar reference, on the same codes, and prints what each took.
#include "cache/attend.h"
#include "cache/mask.h"
#include "rig.h"

#include <stdlib.h>
#include <time.h>

enum { MOST_ENGINES = 8, TOKENS = 420 };

// Queries and weights are rounded to bytes. turbo4's own error is about 0.1, and errors add as squares.
static const double KERNEL_ERROR = 0.025;

static double seconds[MOST_ENGINES];

static void compare_attention(rig *host) {
    host->cache->engine = tq_engine_find("scalar");
    rig_attend(host);
    float *reference = rig_copy_output(host);
    for (int i = 0; engine_at(i); i++) {
        host->cache->engine = engine_at(i);
        const clock_t start = clock();
        rig_attend(host);
        seconds[i] += (double)(clock() - start) / CLOCKS_PER_SEC;
        assert_below(relative_distance(host->output, reference, rig_output_size(host)), KERNEL_ERROR);
    }
    free(reference);
}

static void compare_export(rig *host) {
    host->cache->engine = tq_engine_find("scalar");
    saved_sequence reference = rig_save(host, 0);
    const size_t size = (size_t)reference.count * (size_t)host->options.config.heads;
    for (int i = 0; engine_at(i); i++) {
        host->cache->engine = engine_at(i);
        saved_sequence saved = rig_save(host, 0);
        for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
            const tq_config *config = &host->options.config;
            for (size_t k = 0; k < size * (size_t)(side == TQ_KEYS ? config->key_size : config->value_size); k++) {
                const float expected = tq_half_to_float(reference.rows[side][k]);
                assert_below(fabsf(tq_half_to_float(saved.rows[side][k]) - expected), 1e-4 + fabsf(expected) / 250);
            }
        }
        saved_free(&saved);
    }
    saved_free(&reference);
}

// The engines take turns at writing, so each reads what all the others coded.
static void check_case(rig_options options, double error_limit) {
    options.config.cells = 2 * TOKENS;
    options.config.heads = options.config.heads ? options.config.heads : 1;
    rig *host = rig_create(options);
    host->style[1] = 1;
    host->cache->layout.window = TQ_TILE; // some shapes could afford to keep most of these tokens precise
    for (int step = 0, engine = 0; step < 6; step++) {
        engine = engine_at(engine + 1) ? engine + 1 : 0;
        host->cache->engine = engine_at(engine);
        rig_step(host, step == 4 ? 3 : 1, TOKENS / 6);
    }
    assert_true(rig_window_cells(host, 0) < TOKENS / 2);
    rig_probe(host, 0, 1);
    compare_attention(host);
    rig_probe(host, 0, 19);
    compare_attention(host);
    assert_below(rig_error(host), error_limit);
    compare_export(host);
    rig_destroy(host);
}

static void every_pair_of_types_agrees_with_the_reference(void **state) {
    (void)state;
    static const double limits[TQ_TYPE_COUNT] = {0.42, 0.32, 0.22, 0.17, 0.12, 0.02, 0.002};
    for (tq_type keys = 0; keys < TQ_TYPE_COUNT; keys++) {
        for (tq_type values = 0; values < TQ_TYPE_COUNT; values++) {
            check_case((rig_options){.config = {.key_type = keys, .value_type = values}},
                       fmax(limits[keys], limits[values]));
        }
    }
}

static void every_head_size_agrees_with_the_reference(void **state) {
    (void)state;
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

static void values_inside_keys_agree_with_the_reference(void **state) {
    (void)state;
    static const tq_type types[] = {TQ_TURBO3, TQ_TURBO3_5, TQ_Q8_0};
    for (int i = 0; i < COUNT(types); i++) {
        const tq_config config = {
            .key_type = types[i], .key_size = i == 1 ? 512 : 576, .value_size = 512, .values_in_keys = true};
        check_case((rig_options){.config = config, .gqa = 3}, 0.25);
    }
}

static void every_kind_of_mask_and_score_agrees_with_the_reference(void **state) {
    (void)state;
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

static void any_number_of_workers_gives_the_same_result_in_even_shares(void **state) {
    (void)state;
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 1 << 17, .dense_values = true}});
    rig_fill(host, 1, 64, 8);
    rig_probe(host, 0, 1);
    float *alone = rig_copy_output(host);
    for (int workers = 2; workers <= RIG_WORKERS; workers++) {
        host->options.workers = workers;
        rig_attend(host);
        assert_below(relative_distance(host->output, alone, rig_output_size(host)), 1e-5);
        const tq_attend_plan plan = tq_attend_plan_for(host->cache, &host->attention, workers);
        const int tasks = plan.groups * plan.splits;
        int longest = 0;
        for (int i = 0; i < tasks; i++) {
            const tq_task task = tq_attend_task(host->cache, &host->attention, plan, i);
            longest = TQ_MAX(longest, task.end_tile - task.first_tile);
        }
        const double fair_share = (double)host->cache->layout.tiles * host->cache->layout.heads / workers;
        const int rounds = TQ_CEIL_DIV(tasks, workers);
        assert_below(longest * rounds, 1.07 * fair_share);
    }
    free(alone);
    rig_destroy(host);
}

static void skipped_values_stay_within_the_stated_share(void **state) {
    (void)state;
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 2048}, .alibi_bias = 8});
    rig_fill(host, 1, 2000, 250);
    rig_probe(host, 0, 8);
    float *sparse = rig_copy_output(host);
    host->cache->dense_values = true;
    rig_attend(host);
    const double distance = relative_distance(sparse, host->output, rig_output_size(host));
    assert_below(distance, 1.0 / 256);
    assert_true(distance > 0 || !tq_engine_name(1));
    free(sparse);
    rig_destroy(host);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pair_of_types_agrees_with_the_reference),
        cmocka_unit_test(every_head_size_agrees_with_the_reference),
        cmocka_unit_test(values_inside_keys_agree_with_the_reference),
        cmocka_unit_test(every_kind_of_mask_and_score_agrees_with_the_reference),
        cmocka_unit_test(any_number_of_workers_gives_the_same_result_in_even_shares),
        cmocka_unit_test(skipped_values_stay_within_the_stated_share),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    for (int i = 0; tq_engine_name(i); i++) {
        print_message("engine %-8s %7.1f ms of attention\n", tq_engine_name(i), seconds[i] * 1e3);
    }
    return failures;
}
