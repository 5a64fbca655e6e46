// Moves tensors between a stock backend and ordinary memory, in the order of that backend's work.
#pragma once

#include "plugin/host.h"

enum { MOST_READS = 8 };

// Pinned, where the device has such memory. It grows when it must.
typedef struct {
    host_buffer *buffer;
    uint8_t *data;
    size_t bytes;
} staging_area;

typedef struct {
    long waits;
    long reads;
    long writes;
    size_t bytes;
} traffic;

typedef struct {
    host_backend *backend;
    staging_area passing; // holds reads until the next ones are finished
    staging_area result;
    int count;
    struct {
        const host_tensor *tensor;
        staging_area *area;
        void **data;
    } reads[MOST_READS];
    traffic moved;
} staging;

// Asks for a tensor, whose place in ordinary memory *data gets when the reads are finished. `area` may be nullptr.
void read_later(staging *self, const host_tensor *tensor, staging_area *area, void **data);

// Copies what was asked for, and waits once for the backend. Returns false if there is no memory.
bool finish_reads(staging *self);

// Where to put a node's result, between finishing the reads and sending it. nullptr if there is no memory.
void *result_place(staging *self, const host_tensor *node);
void send_result(staging *self, host_tensor *node);

// Drops what it held. Returns false if there is no memory.
bool staging_area_fit(const staging *self, staging_area *area, size_t bytes);
void staging_area_free(staging_area *area);
