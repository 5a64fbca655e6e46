// What a step may cost besides its kernels' own work, counted by the driver's double. The host's attention is left out.
#include "cache/mask.h"
#include "double/double.h"
#include "gpu/masks.h"
#include "gpu/mirror.h"
#include "gpu/open.h"
#include "rig.h"

#include <stdlib.h>

enum { LAYERS = 2, MODEL_LAYERS = 32, BATCH = TQ_USUAL_BATCH, CELLS = 2048, DECODED = 160, LONGEST_ROW = 24 * 256 };

typedef struct {
    int heads;
    int kv_heads;
    int size;
} shape;

// A host that runs us on its own stream, as llama.cpp does.
typedef struct {
    shape model;
    tq_gpu *gpu;
    tq_cache *caches[LAYERS];
    tq_mask *mask;
    tq_handover handover;
    uintptr_t rows;
    uintptr_t mask_values;
    uint64_t *mask_bits;
    int filled;
    long mask_bytes;
    long layer_launches;
    long layer_copies; // on the host's stream
} host;

static bool accepts(void *, const tq_unpacked *) {
    return true;
}

static void attends(void *, const tq_unpacked *) {
}

// The one wait of a batch, which brings the mask.
static void read_mask(host *self, int tokens) {
    const tq_mask_source source = {1, tokens, self->filled + tokens, .token_stride = CELLS};
    tq_half *values = double_readable(self->mask_values);
    for (int i = 0; i < tokens * CELLS; i++) {
        values[i] = i % CELLS <= self->filled + i / CELLS ? 0 : TQ_HALF_MINUS_INFINITY;
    }
    const long before = double_count().bus_bytes;
    const uint32_t mark =
        tq_gpu_read_mask(self->gpu, &source, (tq_gpu_place){self->mask_values, 0}, self->mask_bits, self->handover);
    double_synchronize(self->handover.stream);
    assert_true(tq_gpu_await_mask(self->gpu, &source, self->mask_bits, mark));
    self->mask_bytes += double_count().bus_bytes - before;
    assert_ok(tq_mask_begin(self->mask, &source));
    self->mask->column_bits = self->mask_bits;
    tq_mask_load(self->mask, (tq_worker){nullptr, 0, 1});
}

static void run_batch(host *self, int tokens) {
    const size_t row = (size_t)self->model.heads * (size_t)self->model.size;
    const size_t first = (size_t)(self->filled % BATCH) * sizeof(float[LONGEST_ROW]);
    int32_t cells[BATCH];
    for (int i = 0; i < tokens; i++) {
        cells[i] = self->filled + i;
    }
    read_mask(self, tokens);
    const tq_attention attention = {self->mask, (const float *)self, self->model.heads, (size_t)self->model.size,
                                    row,        .scale = 0.05F};
    const tq_direct_step step = {
        .cells = cells,
        .count = tokens,
        .claims = true,
        .rows = {{{self->rows, first}, row * sizeof(float), false},
                 {{self->rows, first + 4096}, row * sizeof(float), false}},
        .attention = &attention,
        .queries = {self->rows, first + 8192},
        .output = {self->rows, sizeof(float[BATCH + 1][LONGEST_ROW])},
        .host = &(tq_attention_host){accepts, attends, nullptr},
        .observes = true,
    };
    const long launches = double_count().launches;
    const long copies = double_copies_on(self->handover.stream);
    for (int layer = 0; layer < LAYERS; layer++) {
        assert_ok(tq_direct_run(self->caches[layer], &step, self->handover));
    }
    self->layer_launches += double_count().launches - launches;
    self->layer_copies += double_copies_on(self->handover.stream) - copies;
    self->filled += tokens;
}

static host start(shape model) {
    host self = {
        .model = model,
        .gpu = tq_gpu_open(getenv("TEST_ENGINE")),
        .handover = {double_event(0), double_event(0), double_stream(0)},
        .rows = double_memory(0, 2 * sizeof(float[BATCH + 1][LONGEST_ROW])),
        .mask_values = double_memory(0, sizeof(tq_half[BATCH][CELLS])),
        .mask_bits = double_pinned(sizeof(uint64_t[BATCH][CELLS / 64 + 1])),
    };
    float *rows = double_readable(self.rows);
    for (int i = 0; i < (BATCH + 1) * LONGEST_ROW; i++) {
        rows[i] = (float)(tq_mix((uint64_t)i) % 2001) / 1000 - 1;
    }
    const tq_config config = {
        TQ_TURBO3, TQ_TURBO3, CELLS, model.kv_heads, model.size, model.size, .engine = self.gpu->name};
    for (int layer = 0; layer < LAYERS; layer++) {
        assert_ok(tq_cache_create(&config, &self.caches[layer]));
    }
    assert_ok(tq_mask_create(&self.mask));
    return self;
}

static void stop(host *self) {
    for (int layer = 0; layer < LAYERS; layer++) {
        tq_cache_destroy(self->caches[layer]);
    }
    tq_mask_destroy(self->mask);
    double_free(self->rows);
    double_free(self->mask_values);
    double_free((uintptr_t)self->mask_bits);
    free(self->handover.ready);
    free(self->handover.done);
}

static void steps_keep_to_their_budgets(void **state) {
    host self = start(*(const shape *)*state);
    run_batch(&self, BATCH);
    run_batch(&self, BATCH);

    double_counts before = double_count();
    self.mask_bytes = 0;
    run_batch(&self, BATCH);
    const long batch_bytes = (double_count().bus_bytes - before.bus_bytes - self.mask_bytes) / LAYERS * MODEL_LAYERS;
    assert_int_equal(double_count().waits - before.waits, 1);
    assert_below((double)batch_bytes, 5e6);

    before = double_count();
    self.layer_launches = self.layer_copies = 0;
    for (int token = 0; token < DECODED; token++) {
        run_batch(&self, 1);
    }
    const double launches = (double)self.layer_launches / DECODED / LAYERS;
    assert_int_equal(double_count().waits - before.waits, DECODED);
    assert_int_equal(double_count().allocations, before.allocations);
    assert_int_equal(self.layer_copies, 0);
    assert_below(launches, 2.5);
    assert_true(self.caches[0]->slot_count <= self.caches[0]->layout.window + TQ_FIRST_TOKENS + 1);
    print_message("%.2f MB for a batch, and %.2f launches for a layer and a token\n", (double)batch_bytes / 1e6,
                  launches);
    stop(&self);
}

// sm_86 has 100 KiB for the groups of a multiprocessor, and takes 1 KiB more than each asks for. The kernels' report
// checks the registers.
static void decode_leaves_local_memory_for_16_warps(void **) {
    const tq_gpu_cache cache = {.keys.size = 128, .values.size = 128};
    const int bytes = 4 * tq_gpu_locals_for(4, TQ_MOST_PARTS, 4, &cache).end;
    assert_true((100 << 10) / (bytes + 1024) * TQ_USUAL_GROUP / 32 >= 16);
}

int main(void) {
    shape llama_8b = {32, 8, 128};
    shape wide_heads = {24, 4, 256};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(steps_keep_to_their_budgets, &llama_8b),
        cmocka_unit_test_prestate(steps_keep_to_their_budgets, &wide_heads),
        cmocka_unit_test(decode_leaves_local_memory_for_16_warps),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
