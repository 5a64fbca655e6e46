// The two halves of `turboquant bench`: the library's calls on random data, and a model through llama-bench.
#pragma once

#include "cli/plot.h"
#include "cli/text.h"
#include "settings/settings.h"

typedef enum { BENCH_ATTEND, BENCH_WRITE, BENCH_EXPORT, BENCH_IMPORT, BENCH_SHIFT, BENCH_OPERATIONS } bench_operation;

typedef struct {
    type_pair types;
    const char *engine;
    int key_size;
    int value_size;
    bool values_in_keys;
    int kv_heads;
    int gqa;
    int depth; // cells of each sequence
    int batch; // tokens of each sequence in one call
    int sequences;
    int threads;
} bench_case;

typedef struct {
    double median; // seconds for one call on one layer; the mean for writes, of which few seal
    double slowest;
    double bytes; // that the call reads or writes
} bench_timing;

// Fills some layers, then times the wanted operations on them.
void time_case(const bench_case *shape, const bool wanted[BENCH_OPERATIONS], bench_timing timings[BENCH_OPERATIONS]);

// Bytes per second that these threads can read from memory.
double measure_bandwidth(int threads);

typedef struct {
    const char *model;
    const char *peer; // a llama-bench, or nullptr
    list types;
    list depths;
    list passed_on;
    bool json;
} model_bench;

void time_model(const model_bench *request, plot *figure);
