// Real threads, for ThreadSanitizer to watch.
#include "rig.h"

#include <pthread.h>

// Sanitizers make every frame larger.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { SMALL_STACK = 2 << 20 };
#else
enum { SMALL_STACK = 128 << 10 };
#endif

static void *serve(void *data) {
    rig *host = data;
    rig_fill(host, 3, 600, 100);
    rig_shift(host, 0, 100, -7, true);
    saved_sequence saved = rig_save(host, 1);
    rig_restore(host, 1, &saved, 0);
    saved_free(&saved);
    rig_fill(host, 3, 40, 1);
    rig_probe(host, 0, 3);
    return nullptr;
}

static void *serve_largest_heads(void *data) {
    rig *host = data;
    rig_fill(host, 1, 300, 100);
    saved_sequence saved = rig_save(host, 0);
    rig_restore(host, 0, &saved, 0);
    saved_free(&saved);
    rig_probe(host, 0, 1);
    return nullptr;
}

static void the_largest_heads_fit_the_stack_that_musl_gives_a_thread(void **) {
    rig *host = rig_create((rig_options){.config = {TQ_TURBO3, TQ_TURBO3, .heads = 1, .key_size = TQ_MAX_HEAD_SIZE}});
    pthread_attr_t attributes;
    pthread_t thread;
    assert_int_equal(pthread_attr_init(&attributes), 0);
    assert_int_equal(pthread_attr_setstacksize(&attributes, SMALL_STACK), 0);
    assert_int_equal(pthread_create(&thread, &attributes, serve_largest_heads, host), 0);
    pthread_join(thread, nullptr);
    pthread_attr_destroy(&attributes);
    assert_below(rig_error(host), 0.25);
    rig_destroy(host);
}

static void two_caches_on_their_own_threads_match_one_thread(void **) {
    rig_options options = {.config = {TQ_TURBO3, TQ_TURBO3, .cells = 9000}, .workers = 3, .cell_lists = true};
    rig *serial = rig_create(options);
    serve(serial);
    options.threads = true;
    rig *hosts[2] = {rig_create(options), rig_create(options)};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        assert_int_equal(pthread_create(&threads[i], nullptr, serve, hosts[i]), 0);
    }
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], nullptr);
        assert_true(relative_distance(hosts[i]->output, serial->output, rig_output_size(serial)) == 0);
        rig_destroy(hosts[i]);
    }
    rig_destroy(serial);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_caches_on_their_own_threads_match_one_thread),
        cmocka_unit_test(the_largest_heads_fit_the_stack_that_musl_gives_a_thread),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
