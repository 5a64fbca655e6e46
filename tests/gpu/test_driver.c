// The CUDA or HIP driver and the direct route, against the double. A GPU stays open and stays failed, so each test
// opens one under a name of its own.
#include "double/double.h"
#include "gpu/direct.h"
#include "gpu/mirror.h"
#include "gpu/open.h"
#include "rig.h"

#include <stdio.h>
#include <stdlib.h>

enum { LAYERS = 4, STEPS = 300, SIZE = 64, PROMPT = 200 };

static const char *new_name(void) {
    static char name[64];
    static int count;
    snprintf(name, sizeof name, "%s:%0*d", getenv("TEST_ENGINE"), ++count, 1);
    return name;
}

static bool is_hip(void) {
    const char *engine = getenv("TEST_ENGINE");
    return engine && strcmp(engine, "hip") == 0;
}

static int reset(void **) {
    return unsetenv("DOUBLE_FAIL") | unsetenv("DOUBLE_MEMORY") | unsetenv("DOUBLE_WRONG") |
           unsetenv(TQ_KERNEL_CACHE_VARIABLE);
}

// A host with a stream of its own, which uses one piece of memory for every layer, as llama.cpp does.
typedef struct {
    float rows[2][SIZE];
    float queries[2 * SIZE];
    float output[2 * SIZE];
} layer_data;

static void steps_are_ordered_by_events_and_wait_only_to_seal(void **) {
    const tq_config config = {TQ_TURBO4, TQ_TURBO4, 1024, 1, SIZE, SIZE, .engine = new_name()};
    tq_cache *caches[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++) {
        assert_ok(tq_cache_create(&config, &caches[layer]));
    }
    rig *truth = rig_create((rig_options){.config = {TQ_TURBO4, TQ_TURBO4, 1024, 1, SIZE, SIZE, .engine = "scalar"}});
    void *stream = double_stream(1);
    const tq_handover handover = {double_event(1), double_event(1), nullptr};
    const uintptr_t memory = double_memory(1, sizeof(layer_data));
    layer_data *staged = double_pinned((1 + LAYERS) * sizeof *staged);
    double_counts start = {};
    for (int32_t cell = 0; cell < STEPS; cell++) {
        start = cell == STEPS - PROMPT ? double_count() : start;
        rig_step(truth, 1, 1);
        memcpy(staged->rows[TQ_KEYS], exact_row(truth, TQ_KEYS, cell), sizeof staged->rows[0]);
        memcpy(staged->rows[TQ_VALUES], exact_row(truth, TQ_VALUES, cell), sizeof staged->rows[0]);
        memcpy(staged->queries, truth->queries, sizeof staged->queries);
        const tq_direct_step step = {
            .cells = &cell,
            .count = 1,
            .claims = true,
            .rows = {{{memory, 0}, 0, false}, {{memory, offsetof(layer_data, rows[1])}, 0, false}},
            .attention = &truth->attention,
            .queries = {memory, offsetof(layer_data, queries)},
            .output = {memory, offsetof(layer_data, output)},
            .observes = true,
        };
        for (int layer = 0; layer < LAYERS; layer++) {
            double_upload(memory, staged, sizeof *staged, stream);
            double_record_event(handover.ready, stream);
            assert_ok(tq_direct_run(caches[layer], &step, handover));
            double_wait_event(stream, handover.done, 0);
            double_download(&staged[1 + layer], memory, sizeof *staged, stream);
            double_fill(memory, 0xFF, sizeof *staged, stream);
        }
        double_synchronize(stream);
        for (int layer = 0; layer < LAYERS; layer++) {
            assert_below(relative_distance(staged[1 + layer].output, truth->output, 2 * SIZE), 0.15);
        }
    }
    assert_true(caches[0]->slot_count < STEPS - TQ_SEAL_BATCH);
    assert_in_range(double_count().waits - start.waits, PROMPT,
                    PROMPT + PROMPT / TQ_SEAL_BATCH + 1); // the host's own, and ours
    assert_int_equal(double_count().allocations, start.allocations);
    for (int layer = 0; layer < LAYERS; layer++) {
        tq_cache_destroy(caches[layer]);
    }
    rig_destroy(truth);
    double_free(memory);
    double_free((uintptr_t)staged);
    free(handover.ready);
    free(handover.done);
}

static void a_cache_takes_its_stated_size_and_gives_it_all_back(void **) {
    const rig_options options = {.config = {TQ_TURBO3, TQ_TURBO3, .cells = 4096, .engine = new_name()}, .direct = true};
    long live = 0;
    for (int round = 0; round < 2; round++) {
        live = double_count().live_allocations;
        rig *host = rig_create(options);
        rig_fill(host, 1, 2048, TQ_USUAL_BATCH);
        const tq_mirror *mirror = host->cache->mirror;
        assert_int_equal(mirror->tiles[0].bytes + mirror->tiles[1].bytes + mirror->tables.bytes,
                         tq_mirror_bytes(&host->cache->layout, TQ_USUAL_BATCH));
        rig_destroy(host); // with a step still open
    }
    assert_in_range(double_count().live_allocations, live, live + 1); // a mask may have taken another array
}

static void a_device_that_fails_at_start_up_says_why(void **state) {
    static const char *const cases[][3] = {
        {"DOUBLE_FAIL", "compile:1", "do not compile for Double 1: oops"},
        {"DOUBLE_FAIL", "init:1", "error 719 in our call init"},
        {"DOUBLE_FAIL", "load_module:1", "load_module"},
        {"DOUBLE_FAIL", "launch:1", "launch"},
        {"DOUBLE_FAIL", "synchronize:1", "synchronize"},
        {"DOUBLE_MEMORY", "1", "no memory left"},
    };
    for (int i = is_hip() ? 0 : 1; i < COUNT(cases); i++) {
        const char *name = new_name();
        setenv(cases[i][0], cases[i][1], 1);
        assert_null(tq_engine_resolve(name));
        assert_non_null(strstr(tq_engine_problem(name), cases[i][2]));
        assert_false(is_hip() && double_count().last_error != 0); // llama.cpp would abort on it
        reset(state);
    }
}

static void the_check_at_start_up_catches_each_kernel_that_is_wrong(void **) {
    for (int kernel = 0; kernel < TQ_KERNELS; kernel++) {
        const char *name = new_name();
        setenv("DOUBLE_WRONG", tq_kernel_names[kernel] + strlen("tq_kernel_"), 1);
        if (!tq_engine_problem(name) || !strstr(tq_engine_problem(name), "failed its check")) {
            fail_msg("%s went unnoticed", tq_kernel_names[kernel]);
        }
    }
}

static void a_failure_later_on_is_returned_by_every_call(void **) {
    const char *name = new_name();
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .engine = name}});
    const tq_worker alone = {host->workspace, 0, 1};
    tq_half row[2 * SIZE];
    rig_fill(host, 1, 300, 100);
    setenv("DOUBLE_FAIL", "launch:1", 1);
    assert_int_equal(tq_attend(host->cache, &host->attention, alone), TQ_ERROR_DEVICE);
    reset(nullptr);
    assert_int_equal(tq_attend(host->cache, &host->attention, alone), TQ_ERROR_DEVICE);
    assert_int_equal(tq_cache_claim(host->cache, &(int32_t){0}, 1), TQ_ERROR_DEVICE);
    assert_int_equal(tq_cache_export(host->cache, TQ_KEYS, 9, 1, row), TQ_ERROR_DEVICE);
    assert_non_null(strstr(tq_engine_problem(name), "launch"));
    rig_destroy(host);
}

static void a_batch_that_finds_no_memory_fails_alone(void **state) {
    enum { BATCH = 8 * TQ_USUAL_BATCH };
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, 2 * BATCH, .engine = new_name()}});
    static int32_t cells[BATCH];
    for (int i = 0; i < BATCH; i++) {
        cells[i] = BATCH + i;
    }
    rig_fill(host, 1, 300, 100);
    const double before = rig_probe_error(host, 0);
    setenv("DOUBLE_MEMORY", "1", 1);
    assert_int_equal(tq_cache_claim(host->cache, cells, BATCH), TQ_ERROR_MEMORY);
    assert_ok(tq_mask_begin(host->mask, &(tq_mask_source){.slices = 1, .tokens = BATCH, .columns = 2 * BATCH}));
    host->attention.token_stride = 0;
    host->attention.output = host->output =
        fresh(host->output, BATCH * rig_output_size(host) / (size_t)host->tokens, sizeof(float));
    assert_int_equal(tq_attend(host->cache, &host->attention, (tq_worker){host->workspace, 0, 1}), TQ_ERROR_MEMORY);
    reset(state);
    assert_true(rig_probe_error(host, 0) == before);
    rig_fill(host, 1, 300, 100);
    rig_destroy(host);
}

static void a_cache_too_large_for_the_device_is_refused_and_harms_nothing(void **) {
    tq_config config = {TQ_TURBO3, TQ_TURBO3, 1 << 24, 8, 128, 128, .engine = new_name()};
    tq_cache *cache = nullptr;
    assert_non_null(tq_engine_resolve(config.engine));
    const long live = double_count().live_allocations;
    setenv("DOUBLE_MEMORY", "2000", 1);
    assert_int_equal(tq_cache_create(&config, &cache), TQ_ERROR_MEMORY);
    assert_int_equal(double_count().live_allocations, live);
    config.cells = 1024;
    assert_ok(tq_cache_create(&config, &cache));
    tq_cache_destroy(cache);
}

static void a_device_is_found_by_number_address_or_name(void **) {
    static const char *const places[][2] = {{"", "Double 0"},
                                            {":0000:0b:00.0-v1", "Double 1"},
                                            {":double 1 (driver)", "Double 1"},
                                            {":2", nullptr},
                                            {":Double 10", nullptr}};
    for (int i = 0; i < COUNT(places); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s%s", getenv("TEST_ENGINE"), places[i][0]);
        const tq_gpu *gpu = tq_gpu_open(name);
        assert_non_null(
            strstr(places[i][1] ? gpu->description : gpu->problem, places[i][1] ? places[i][1] : "has no device"));
        assert_int_equal(gpu->failed, !places[i][1]);
    }
}

static void only_the_first_start_on_hip_compiles(void **) {
    setenv(TQ_KERNEL_CACHE_VARIABLE, ".", 1);
    assert_non_null(tq_engine_resolve(new_name()));
    const long compilations = double_count().compilations;
    assert_non_null(tq_engine_resolve(new_name()));
    assert_int_equal(double_count().compilations, is_hip() ? compilations : 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(steps_are_ordered_by_events_and_wait_only_to_seal, reset),
        cmocka_unit_test_teardown(a_cache_takes_its_stated_size_and_gives_it_all_back, reset),
        cmocka_unit_test_teardown(a_device_that_fails_at_start_up_says_why, reset),
        cmocka_unit_test_teardown(the_check_at_start_up_catches_each_kernel_that_is_wrong, reset),
        cmocka_unit_test_teardown(a_failure_later_on_is_returned_by_every_call, reset),
        cmocka_unit_test_teardown(a_batch_that_finds_no_memory_fails_alone, reset),
        cmocka_unit_test_teardown(a_cache_too_large_for_the_device_is_refused_and_harms_nothing, reset),
        cmocka_unit_test_teardown(a_device_is_found_by_number_address_or_name, reset),
        cmocka_unit_test_teardown(only_the_first_start_on_hip_compiles, reset),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
