// Real threads, for ThreadSanitizer to watch.
#include "rig.h"

#include <pthread.h>

static void *serve(void *data) {
    rig *host = data;
    rig_fill(host, 3, 600, 100);
    rig_shift(host, 0, 100, -7, true);
    saved_sequence saved = rig_save(host, 1);
    rig_restore(host, 1, &saved, 0);
    saved_free(&saved);
    rig_fill(host, 3, 40, 1);
    rig_probe(host, 0, 3);
    return NULL;
}

static void two_caches_on_their_own_threads_match_one_thread(void **state) {
    (void)state;
    rig_options options = {.config = {TQ_TURBO3, TQ_TURBO3, .cells = 9000}, .workers = 3, .cell_lists = true};
    rig *serial = rig_create(options);
    serve(serial);
    options.threads = true;
    rig *hosts[2] = {rig_create(options), rig_create(options)};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        assert_int_equal(pthread_create(&threads[i], NULL, serve, hosts[i]), 0);
    }
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        assert_true(relative_distance(hosts[i]->output, serial->output, rig_output_size(serial)) == 0);
        rig_destroy(hosts[i]);
    }
    rig_destroy(serial);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(two_caches_on_their_own_threads_match_one_thread)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
