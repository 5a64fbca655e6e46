// Times a GPU engine on the direct route, for `make gpu-check`. It needs no llama.cpp: a stock cache must at least be
// read, so the time that the GPU takes to move as many bytes is a floor under stock's.
// Usage: gpu_times [ENGINE [DEPTH...]]. With no engine, it prints the first that works.
#include "cache/mask.h"
#include "gpu/direct.h"
#include "gpu/mirror.h"
#include "gpu/open.h"
#include "settings/settings.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SIZE = 128,
    GQA = 4,
    BATCH = TQ_USUAL_BATCH,
    MOST_LAYERS = 4,
    MODEL_LAYERS = 32,
    SPARE_CELLS = 8192,
    COPIED_BYTES = 256 << 20
};

static constexpr double SECONDS = 0.5;

typedef struct {
    tq_gpu *gpu;
    int heads; // fewer of these on a processor
    int layers;
    int prefill_tokens;
    tq_cache *caches[MOST_LAYERS];
    tq_mask *mask;
    uint64_t *visible; // bits for a batch that sees every column
    tq_gpu_array rows;
    tq_gpu_array output;
    int filled;
    double cpu_seconds; // that a step takes to queue, for a whole model's layers and one mask
} bench;

static void check(const bench *self, tq_status status) {
    if (status != TQ_OK) {
        fprintf(stderr, "%s: %s\n", tq_status_text(status), self->gpu->problem);
        exit(EXIT_FAILURE);
    }
}

static bool accepts(void *, const tq_unpacked *) {
    return true;
}

static void attends(void *, const tq_unpacked *) {
}

// One batch on every layer. A batch that writes appends its tokens.
static void step(bench *self, int tokens, int columns, bool writes) {
    int32_t cells[BATCH];
    for (int i = 0; writes && i < tokens; i++) {
        cells[i] = self->filled++;
    }
    columns = TQ_MIN(columns, self->filled);
    const size_t row = (size_t)self->heads * GQA * SIZE;
    const tq_attention attention = {self->mask, (const float *)self, self->heads * GQA, SIZE, row, .scale = 0.088F};
    const tq_direct_step work = {
        .cells = cells,
        .count = writes ? tokens : 0,
        .claims = writes,
        .rows = {{{self->rows.memory, 4 * (size_t)(self->filled % 61)}, 4 * row, false},
                 {{self->rows.memory, 1024}, 4 * row, false}},
        .attention = &attention,
        .queries = {self->rows.memory, 2048},
        .output = {self->output.memory, 0},
        .host = &(tq_attention_host){accepts, attends, nullptr},
        .observes = writes,
    };
    const double start = tq_seconds();
    check(self, tq_mask_begin(self->mask, &(tq_mask_source){1, tokens, columns, .first_cell = self->filled - columns}));
    self->mask->column_bits = self->visible;
    tq_mask_load(self->mask, (tq_worker){nullptr, 0, 1});
    const double loaded = tq_seconds();
    for (int layer = 0; layer < self->layers; layer++) {
        check(self, tq_direct_run(self->caches[layer], &work, (tq_handover){}));
    }
    self->cpu_seconds = loaded - start + (tq_seconds() - loaded) / self->layers * MODEL_LAYERS;
}

// Microseconds for one layer.
static double time_steps(bench *self, int tokens, bool writes) {
    step(self, tokens, INT32_MAX, writes);
    tq_gpu_wait(self->gpu);
    const double start = tq_seconds();
    double queueing = 0;
    int steps = 0;
    while (steps < 3 || (tq_seconds() - start < SECONDS && (!writes || (steps + 2) * tokens < SPARE_CELLS / 2))) {
        step(self, tokens, INT32_MAX, writes);
        queueing += self->cpu_seconds;
        tq_gpu_wait(self->gpu);
        steps++;
    }
    self->cpu_seconds = queueing / steps;
    return (tq_seconds() - start) * 1e6 / steps / self->layers;
}

// A copy reads and writes each byte.
static double bytes_per_microsecond(const bench *self) {
    tq_gpu_array memory = {};
    check(self, tq_gpu_fit(self->gpu, &memory, (size_t)2 * COPIED_BYTES) ? TQ_OK : TQ_ERROR_MEMORY);
    double best = 0;
    for (int i = 0; i < 6; i++) {
        const double start = tq_seconds();
        tq_gpu_copy(self->gpu, (tq_gpu_place){memory.memory, 0}, (tq_gpu_place){memory.memory, COPIED_BYTES},
                    COPIED_BYTES);
        tq_gpu_wait(self->gpu);
        best = fmax(best, 2.0 * COPIED_BYTES / (tq_seconds() - start) / 1e6);
    }
    tq_gpu_release(self->gpu, &memory);
    return best;
}

static void make_rows(bench *self) {
    const size_t count = (size_t)(BATCH + 1) * (size_t)self->heads * GQA * SIZE + 1024;
    float *rows = malloc(count * sizeof *rows);
    const bool fits =
        rows && tq_gpu_fit(self->gpu, &self->rows, 4 * count) && tq_gpu_fit(self->gpu, &self->output, 4 * count);
    check(self, fits ? tq_mask_create(&self->mask) : TQ_ERROR_MEMORY);
    for (size_t i = 0; rows && i < count; i++) {
        rows[i] = (float)(tq_mix(i) % 1000 + tq_mix(~i) % 1000) / 400 - 2.5F;
    }
    tq_gpu_upload(self->gpu, (tq_gpu_place){self->rows.memory, 0}, rows, 4 * count);
    free(rows);
}

static void time_depth(bench *self, int depth, double bandwidth) {
    const tq_config config = {TQ_TURBO3, TQ_TURBO3, depth + SPARE_CELLS,      self->heads,
                              SIZE,      SIZE,      .engine = self->gpu->name};
    const size_t mask_bytes = BATCH * tq_column_words(&(tq_mask_source){.columns = config.cells}) * sizeof(uint64_t);
    self->visible = malloc(mask_bytes);
    if (!self->visible) {
        check(self, TQ_ERROR_MEMORY);
        return;
    }
    memset(self->visible, 0xFF, mask_bytes);
    self->gpu->most_bytes_held = self->gpu->bytes_held;
    for (int layer = 0; layer < self->layers; layer++) {
        check(self, tq_cache_create(&config, &self->caches[layer]));
    }
    for (self->filled = 0; self->filled < depth;) {
        step(self, BATCH, BATCH + TQ_TILE, true);
    }
    const double decode = time_steps(self, 1, true);
    const double decode_on_cpu = self->cpu_seconds * 1e6 / MODEL_LAYERS;
    const double prefill = time_steps(self, self->prefill_tokens, true);

    const double f16_floor = 2.0 * depth * self->heads * 2 * SIZE / bandwidth;
    const size_t sized = (size_t)self->layers * tq_mirror_bytes(&self->caches[0]->layout, BATCH) +
                         tq_gpu_scratch_bytes(config.cells, BATCH) + tq_unpacked_bytes(&self->caches[0]->layout);
    printf("%7d %9.1f %9.1f %9.1f %9.1f %8.1f %8.2f %9.1f %9.1f\n", depth, decode, decode_on_cpu, prefill,
           self->cpu_seconds * 1e3, f16_floor, f16_floor / decode,
           (double)(self->gpu->most_bytes_held - self->rows.bytes - self->output.bytes) / MIB, (double)sized / MIB);
    for (int layer = 0; layer < self->layers; layer++) {
        tq_cache_destroy(self->caches[layer]);
    }
    free(self->visible);
}

static int print_first_engine(void) {
    const char *const engines[] = {"cuda", "hip", "opencl"};
    for (int i = 0; i < 3; i++) {
        if (!tq_engine_problem(engines[i])) {
            return puts(engines[i]) < 0;
        }
        fprintf(stderr, "%s: %s\n", engines[i], tq_engine_problem(engines[i]));
    }
    return EXIT_FAILURE;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        return print_first_engine();
    }
    tq_gpu *gpu = tq_gpu_of(tq_engine_find(argv[1]));
    if (!gpu) {
        fprintf(stderr, "%s is no GPU engine that works\n", argv[1]);
        return EXIT_FAILURE;
    }
    bench self = gpu->is_processor ? (bench){gpu, 1, 1, .prefill_tokens = 16}
                                   : (bench){gpu, 8, MOST_LAYERS, .prefill_tokens = BATCH};
    tq_gpu_enter(gpu);
    make_rows(&self);
    const double bandwidth = bytes_per_microsecond(&self);
    printf("%s%s: %d units, copies %.0f GB/s\n", gpu->description,
           gpu->is_processor ? ", which is a CPU, so these times say nothing of a GPU" : "", gpu->compute_units,
           bandwidth / 1e3);
    printf("turbo3, %d layers of %d KV heads of %d, GQA %d. Microseconds for a layer's whole step, with policy and "
           "sealing.\n"
           "Prefill is %d tokens, without llama.cpp's attention; `CPU ms` is the CPU's share of it for %d layers.\n"
           "`f16` is a floor under stock's decode; ours is at least `ratio` times as fast.\n\n",
           self.layers, self.heads, SIZE, GQA, self.prefill_tokens, MODEL_LAYERS);
    printf("%7s %9s %9s %9s %9s %8s %8s %9s %9s\n", "depth", "decode", "on CPU", "prefill", "CPU ms", "f16", "ratio",
           "peak MiB", "size MiB");
    for (int i = 2; i < argc; i++) {
        time_depth(&self, (int)strtol(argv[i], nullptr, 10), bandwidth);
    }
    for (int depth = 0; argc == 2 && depth <= 131072; depth = depth ? 4 * depth : 32768) {
        time_depth(&self, depth, bandwidth);
    }
    tq_gpu_leave(gpu);
    return 0;
}
