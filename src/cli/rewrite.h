// Writes a model again with other tensor types, a few rows at a time.
#pragma once

#include "cli/model.h"

typedef struct {
    tensor_type type;
    bool carried;            // TQ weights go into the layout of weights/matrix.h
    const float *importance; // a row for each matrix, or nullptr
} tensor_plan;

typedef struct {
    const model *source;
    const tensor_plan *plans; // by tensor
    int file_type;            // negative to keep the source's
    int threads;
    bool header_only;                                     // the file gets its full size, but no tensor data
    enum { WHOLE_MODEL, KEYS_SHARD, TENSORS_SHARD } part; // the two shards make a split model
} rewrite_job;

typedef struct {
    uint64_t source_bytes; // of tensor data
    uint64_t bytes;
    double energy; // of the tensors whose type changed
    double error;
} rewrite_totals;

// The sizes alone.
rewrite_totals measure_rewrite(const rewrite_job *job);

// The file appears whole or not at all.
rewrite_totals rewrite_model(const rewrite_job *job, const char *path);

// The change in size, the count of each type, and the error if it was measured.
void print_rewrite(const rewrite_job *job, rewrite_totals totals);
