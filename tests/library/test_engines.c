// Checks every CPU level that can run here against the scalar reference, on the same codes, and prints what each took.
#include "cache/attend.h"
#include "cache/mask.h"
#include "shapes.h"

#include <stdlib.h>
#include <time.h>

enum { MOST_ENGINES = 8, TOKENS = 420, SPREAD = 64 };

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
    const decoded_rows reference = decode_rows(host);
    for (int i = 0; engine_at(i); i++) {
        host->cache->engine = engine_at(i);
        const decoded_rows found = decode_rows(host);
        assert_same_rows(host, found, reference);
        decoded_free(found);
    }
    decoded_free(reference);
}

// The engines take turns at writing, so each reads what all the others coded.
void check_case(rig_options options, double error_limit) {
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

static void any_number_of_workers_gives_the_same_result_in_even_shares(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .cells = 1 << 17, .dense_values = true}});
    // The mask's span is the whole cache, so the tokens are spread through it for every share to get some.
    for (int cell = 0; cell < host->options.config.cells; cell++) {
        host->members[cell] = cell % SPREAD == 0 ? 0 : only(1);
    }
    rig_fill(host, 1, host->options.config.cells / SPREAD, 32);
    assert_true(rig_window_cells(host, 0) < host->options.config.cells / SPREAD / 3);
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

static void skipped_values_stay_within_the_stated_share(void **) {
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
        SHAPE_TESTS,
        cmocka_unit_test(any_number_of_workers_gives_the_same_result_in_even_shares),
        cmocka_unit_test(skipped_values_stay_within_the_stated_share),
    };
    const int failures = cmocka_run_group_tests(tests, nullptr, nullptr);
    for (int i = 0; tq_engine_name(i); i++) {
        print_message("engine %-8s %7.1f ms of attention\n", tq_engine_name(i), seconds[i] * 1e3);
    }
    return failures;
}
