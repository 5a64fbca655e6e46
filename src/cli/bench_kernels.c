// Times the library's calls. It takes turns among several layers, as a model does, so that no CPU cache holds them.
#include "cli/bench.h"
#include "cli/processes.h"
#include "codec/numbers.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    MOST_LAYERS = 8,
    FILL_BATCH = 512,
    RANDOM_ROWS = 1021,
    TRANSFER_CELLS = 4096,
    LEAST_CALLS = 5,
    MOST_CALLS = 4096,
    WRITTEN_TOKENS = 1024, // enough for several frames
    BANDWIDTH_BYTES = 512 << 20,
};

static constexpr double WORKING_SET_BYTES = 256.0 * (1 << 20);
static constexpr double SECONDS_PER_TIMING = 0.5;

typedef struct {
    const bench_case *shape;
    const bool *wanted;
    bench_timing *timings;
    tq_config config;
    size_t cache_bytes;
    int layer_count;
    tq_cache *layers[MOST_LAYERS];
    tq_workspace *workspace;
    tq_mask *mask;
    float *rows; // RANDOM_ROWS of them, each long enough for the queries of a token
    size_t row_size;
    float *queries;
    float *output;
    tq_half *halves;
    int32_t *numbers; // one for each cell

    atomic_int arrived;
    atomic_int generation;
    bool go_on;
    int calls;
    double times[MOST_CALLS];
} rig;

static void check(tq_status status) {
    if (status != TQ_OK) {
        fail("cannot time this case: %s", tq_status_text(status));
    }
}

static void barrier(rig *bench, tq_worker worker) {
    const int generation = bench->generation;
    if (++bench->arrived == worker.count) {
        bench->arrived = 0;
        bench->generation++;
    }
    for (int spins = 0; bench->generation == generation; spins++) {
        if (spins > 1 << 16) {
            sched_yield();
        }
    }
}

// Channels differ in size as a model's do, so that bands get different widths.
static void make_random_rows(rig *bench) {
    const bench_case *shape = bench->shape;
    bench->row_size = (size_t)shape->kv_heads * (size_t)shape->gqa * (size_t)TQ_MAX(shape->key_size, shape->value_size);
    bench->rows = allocate(RANDOM_ROWS * bench->row_size, sizeof(float));
    for (size_t i = 0; i < RANDOM_ROWS * bench->row_size; i++) {
        const uint64_t bits = tq_mix(i);
        const float sum = (float)((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
        const float size = exp2f((float)(tq_mix(i % (size_t)shape->key_size) % 256) / 128 - 1);
        bench->rows[i] = (sum / 65535 - 2) * 1.732F * size;
    }
}

static tq_attention set_up_attention(rig *bench, tq_worker worker, tq_mask_source source) {
    const bench_case *shape = bench->shape;
    if (worker.index == 0) {
        check(tq_mask_begin(bench->mask, &source));
    }
    barrier(bench, worker);
    tq_mask_load(bench->mask, worker);
    barrier(bench, worker);
    return (tq_attention){
        .mask = bench->mask,
        .queries = bench->queries,
        .heads = shape->kv_heads * shape->gqa,
        .head_stride = (size_t)shape->key_size,
        .token_stride = bench->row_size,
        .slice_stride = (size_t)source.tokens * bench->row_size,
        .scale = 1 / sqrtf((float)shape->key_size),
        .output = bench->output,
    };
}

// A step without its attention. `attention` only tells the cache whose the cells are.
static void write_cells(rig *bench, tq_worker worker, tq_cache *cache, int first, int count,
                        const tq_attention *attention) {
    if (worker.index == 0) {
        check(tq_cache_claim(cache, bench->numbers + first, count));
    }
    barrier(bench, worker);
    for (int cell = first + worker.index; cell < first + count; cell += worker.count) {
        for (tq_side side = TQ_KEYS; side <= (bench->config.values_in_keys ? TQ_KEYS : TQ_VALUES); side++) {
            check(tq_cache_write(cache, side, cell,
                                 bench->rows + tq_mix(2U * cell + side) % RANDOM_ROWS * bench->row_size));
        }
    }
    barrier(bench, worker);
    if (worker.index == 0) {
        check(tq_cache_observe(cache, attention));
    }
    barrier(bench, worker);
    check(tq_cache_seal(cache, worker));
    barrier(bench, worker);
}

static void fill(rig *bench, tq_worker worker) {
    const int depth = bench->shape->depth;
    for (int sequence = 0; sequence < bench->shape->sequences; sequence++) {
        const tq_mask_source source = {.slices = 1, .tokens = 64, .columns = depth, .first_cell = sequence * depth};
        const tq_attention attention = set_up_attention(bench, worker, source);
        for (int layer = 0; layer < bench->layer_count; layer++) {
            for (int first = 0; first < depth; first += FILL_BATCH) {
                write_cells(bench, worker, bench->layers[layer], sequence * depth + first,
                            TQ_MIN(FILL_BATCH, depth - first), &attention);
            }
        }
    }
}

static int transfer_cells(const rig *bench) {
    return TQ_MIN(TRANSFER_CELLS, bench->shape->depth);
}

static void transfer(rig *bench, tq_cache *cache, bench_operation operation) {
    tq_half *rows = bench->halves;
    for (tq_side side = TQ_KEYS; side <= (bench->config.values_in_keys ? TQ_KEYS : TQ_VALUES); side++) {
        check(operation == BENCH_EXPORT ? tq_cache_export(cache, side, 0, transfer_cells(bench), rows)
                                        : tq_cache_import(cache, side, 0, transfer_cells(bench), rows));
        rows += (size_t)transfer_cells(bench) * (size_t)bench->config.heads * (size_t)bench->config.key_size;
    }
}

// As a context shift does: every cell moves back by the same distance.
static void shift(rig *bench, tq_cache *cache) {
    const tq_rope rope = bench->config.rope;
    float frequencies[TQ_MAX_HEAD_SIZE / 2];
    for (int pair = 0; pair < rope.size / 2; pair++) {
        frequencies[pair] = powf(1e4F, -2.0F * (float)pair / (float)rope.size);
    }
    for (int cell = 0; cell < bench->config.cells; cell++) {
        bench->numbers[cell] = -16;
    }
    check(tq_cache_shift(cache, bench->numbers, &(tq_positions){rope, frequencies, nullptr}));
}

static void call(rig *bench, tq_worker worker, bench_operation operation, int number, const tq_attention *attention) {
    const int batch = TQ_MIN(bench->shape->batch, bench->shape->depth);
    if (operation == BENCH_ATTEND) {
        check(tq_attend(bench->layers[number % bench->layer_count], attention, worker));
    } else if (operation == BENCH_WRITE) {
        write_cells(bench, worker, bench->layers[0], number % (bench->shape->depth / batch) * batch, batch, attention);
    } else if (worker.index == 0) {
        operation == BENCH_SHIFT ? shift(bench, bench->layers[0]) : transfer(bench, bench->layers[0], operation);
    }
    barrier(bench, worker);
}

static int shorter_first(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bench_timing summarise(rig *bench, bench_operation operation) {
    const tq_config *config = &bench->config;
    const int channels = config->key_size + (config->values_in_keys ? 0 : config->value_size);
    const int cells = operation == BENCH_WRITE ? bench->shape->batch : transfer_cells(bench);
    double total = 0;
    for (int i = 0; i < bench->calls; i++) {
        total += bench->times[i];
    }
    qsort(bench->times, (size_t)bench->calls, sizeof *bench->times, shorter_first);
    const bool whole_cache = operation == BENCH_ATTEND || operation == BENCH_SHIFT;
    return (bench_timing){
        .median = operation == BENCH_WRITE ? total / bench->calls : bench->times[bench->calls / 2],
        .slowest = bench->times[bench->calls - 1],
        .bytes = whole_cache ? (double)bench->cache_bytes : 2.0 * cells * config->heads * channels,
    };
}

static void time_operation(rig *bench, tq_worker worker, bench_operation operation) {
    const bench_case *shape = bench->shape;
    const tq_mask_source source = {.slices = operation == BENCH_ATTEND ? shape->sequences : 1,
                                   .tokens = shape->batch,
                                   .columns = shape->depth,
                                   .slice_cells = shape->depth};
    const tq_attention attention = set_up_attention(bench, worker, source);
    if (operation == BENCH_IMPORT) {
        call(bench, worker, BENCH_EXPORT, 0, &attention);
    }
    const int least_calls = operation == BENCH_WRITE ? TQ_CEIL_DIV(WRITTEN_TOKENS, shape->batch) : LEAST_CALLS;
    const double begin = tq_seconds();
    for (int number = 0;; number++) {
        const double start = tq_seconds();
        call(bench, worker, operation, number, &attention);
        if (worker.index == 0) {
            bench->times[number] = tq_seconds() - start;
            bench->calls = number + 1;
            bench->go_on =
                bench->calls < MOST_CALLS && (bench->calls < least_calls || tq_seconds() - begin < SECONDS_PER_TIMING);
        }
        barrier(bench, worker);
        const bool go_on = bench->go_on;
        barrier(bench, worker);
        if (!go_on) {
            break;
        }
    }
    if (worker.index == 0) {
        bench->timings[operation] = summarise(bench, operation);
    }
}

static void run_rig(void *data, int index, int count) {
    rig *bench = data;
    const tq_worker worker = {bench->workspace, index, count};
    fill(bench, worker);
    for (bench_operation operation = 0; operation < BENCH_OPERATIONS; operation++) {
        if (bench->wanted[operation]) {
            time_operation(bench, worker, operation);
        }
    }
}

void time_case(const bench_case *shape, const bool wanted[BENCH_OPERATIONS], bench_timing timings[BENCH_OPERATIONS]) {
    rig *bench = allocate(1, sizeof *bench);
    const int shared = shape->values_in_keys ? shape->value_size : 0;
    *bench = (rig){.shape = shape, .wanted = wanted, .timings = timings};
    bench->config = (tq_config){
        .cells = (int)TQ_MIN((int64_t)shape->depth * shape->sequences, INT32_MAX),
        .heads = shape->kv_heads,
        .key_size = shape->key_size,
        .value_size = shape->value_size,
        .values_in_keys = shape->values_in_keys,
        .rope = {shape->key_size - shared, shared, true},
    };
    apply_settings(&bench->config, shape->types, 0, 1);
    bench->config.engine = shape->engine;
    check(tq_cache_size_for(&bench->config, shape->sequences, &bench->cache_bytes));
    check(shape->batch * shape->sequences > TQ_MAX_BATCH || shape->kv_heads * shape->gqa > TQ_MAX_HEADS ? TQ_ERROR_LIMIT
                                                                                                        : TQ_OK);
    bench->layer_count =
        wanted[BENCH_ATTEND] ? (int)TQ_CLAMP(WORKING_SET_BYTES / (double)bench->cache_bytes, 1, MOST_LAYERS) : 1;
    for (int layer = 0; layer < bench->layer_count; layer++) {
        check(tq_cache_create_for(&bench->config, shape->sequences, &bench->layers[layer]));
    }
    check(tq_workspace_create(shape->threads, &bench->workspace));
    check(tq_mask_create(&bench->mask));
    make_random_rows(bench);
    const size_t tokens = (size_t)TQ_MAX(shape->batch * shape->sequences, 64);
    bench->queries = allocate(tokens * bench->row_size, sizeof(float));
    bench->output = allocate(tokens * bench->row_size, sizeof(float));
    bench->halves = allocate(2 * (size_t)transfer_cells(bench) * bench->row_size, sizeof(tq_half));
    bench->numbers = allocate((size_t)bench->config.cells, sizeof(int32_t));
    for (size_t token = 0; token < tokens; token++) {
        // Random signs, since a query equal to a key would give that key all its attention.
        const float *row = bench->rows + token % RANDOM_ROWS * bench->row_size;
        for (size_t i = 0, first = token * bench->row_size; i < bench->row_size; i++) {
            bench->queries[first + i] = tq_mix(first + i) & 1 ? row[i] : -row[i];
        }
    }
    for (int cell = 0; cell < bench->config.cells; cell++) {
        bench->numbers[cell] = cell;
    }

    run_threads(shape->threads, run_rig, bench);

    for (int layer = 0; layer < bench->layer_count; layer++) {
        tq_cache_destroy(bench->layers[layer]);
    }
    tq_workspace_destroy(bench->workspace);
    tq_mask_destroy(bench->mask);
    void *const arrays[] = {bench->rows, bench->queries, bench->output, bench->halves, bench->numbers, bench};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) {
        free(arrays[i]);
    }
}

// The C library's search is the widest read loop that every machine has.
static void read_share(void *data, int index, int count) {
    const size_t share = BANDWIDTH_BYTES / (size_t)count;
    if (memchr((const char *)data + (size_t)index * share, 0, share)) {
        fail("memory changed while it was read");
    }
}

double measure_bandwidth(int threads) {
    void *memory = memset(allocate(BANDWIDTH_BYTES, 1), 1, BANDWIDTH_BYTES);
    double best = 0;
    for (int i = 0; i < LEAST_CALLS; i++) {
        const double start = tq_seconds();
        run_threads(threads, read_share, memory);
        best = fmax(best, BANDWIDTH_BYTES / (tq_seconds() - start));
    }
    free(memory);
    return best;
}
