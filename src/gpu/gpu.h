// One GPU, with a queue that runs our work in order. A driver gives the primitives, and all else is written once.
#pragma once

#include "cache/engine.h"
#include "gpu/arguments.h"
#include "system/runtime.h"

#include <pthread.h>
#include <stdatomic.h>

#define TQ_KERNEL_CACHE_VARIABLE "TURBOQUANT_KERNEL_CACHE" // a folder in which compiled kernels may be kept

typedef uintptr_t tq_gpu_memory; // an address under CUDA and HIP, and a buffer under OpenCL; 0 for none

typedef struct {
    tq_gpu_memory memory;
    size_t offset;
} tq_gpu_place;

// Memory that grows when it must.
typedef struct {
    tq_gpu_memory memory;
    size_t bytes;
} tq_gpu_array;

// The same in ordinary memory, pinned so that copies need not block.
typedef struct {
    uint8_t *data;
    size_t bytes;
} tq_pinned_array;

// The same in plain memory.
typedef struct {
    void *data;
    size_t bytes;
} tq_gpu_list;

typedef struct {
    tq_kernel kernel;
    size_t groups;
    size_t local_words;
    tq_gpu_memory buffers[TQ_BUFFERS];
    tq_gpu_arguments arguments;
} tq_gpu_launch;

typedef struct tq_gpu tq_gpu;

// A call that fails says so through tq_gpu_fail, except that running out of memory only returns nothing. All but `open`
// are called between `enter` and `leave`. Copies and launches are queued.
typedef struct {
    const char *name;
    // Picks the device that `place` names, fills in the GPU's limits, and compiles the kernels.
    void (*open)(tq_gpu *gpu, const char *place);
    void (*enter)(tq_gpu *gpu);
    void (*leave)(tq_gpu *gpu);
    tq_gpu_memory (*allocate)(tq_gpu *gpu, size_t bytes);
    void (*release)(tq_gpu *gpu, tq_gpu_memory memory);
    void *(*allocate_pinned)(tq_gpu *gpu, size_t bytes);
    void (*release_pinned)(tq_gpu *gpu, void *data);
    void (*upload)(tq_gpu *gpu, tq_gpu_place to, const void *from, size_t bytes);
    void (*download)(tq_gpu *gpu, void *to, tq_gpu_place from, size_t bytes);
    void (*copy)(tq_gpu *gpu, tq_gpu_place to, tq_gpu_place from, size_t bytes);
    void (*zero)(tq_gpu *gpu, tq_gpu_place to, size_t bytes);
    void (*launch)(tq_gpu *gpu, const tq_gpu_launch *launch);
    void (*wait)(tq_gpu *gpu);
    // The groups of a kernel that a compute unit holds at once; nullptr for a driver that does not tell.
    int (*resident_groups)(tq_gpu *gpu, tq_kernel kernel, size_t local_words);
    // On events of the same runtime; nullptr for a driver that shares none with a host.
    void (*follow_event)(tq_gpu *gpu, void *event);
    void (*record_event)(tq_gpu *gpu, void *event);
    // Queues later work on a stream of the same runtime, or with nullptr on our own again. It orders nothing.
    void (*use_stream)(tq_gpu *gpu, void *stream);
} tq_driver;

extern const tq_driver tq_driver_cuda, tq_driver_hip, tq_driver_opencl;
extern const char tq_kernel_source[];
extern const char tq_kernel_ptx[];
extern const char *const tq_kernel_names[TQ_KERNELS];

enum { TQ_LIST_BYTES = 1 << 18, TQ_ANSWER_BYTES = 1 << 20 }; // reserved at the start, and enough for usual steps
enum { TQ_GPU_MASKS = 4, TQ_GPU_TEXT = 512 };

typedef struct {
    const tq_mask *source; // only compared: its next contents take the same array
    uint64_t serial;
    tq_gpu_array array;
    tq_gpu_list head;    // the array's start: the spans, and for each slice the cells that any of its tokens sees
    tq_gpu_list viewers; // with several slices: for each cell, the one that sees it; see masks.c
    size_t joined;       // offsets in the array
    size_t bits;
    size_t biases;
    bool has_rows; // those two have been sent
} tq_gpu_mask;

struct tq_gpu {
    tq_engine engine; // first, so that an engine leads to its GPU
    const tq_driver *driver;
    void *state; // the driver's
    tq_gpu *next;
    char name[TQ_GPU_TEXT]; // that it was asked for by
    char description[TQ_GPU_TEXT];
    char problem[TQ_GPU_TEXT];
    atomic_bool failed;
    bool is_processor;  // a CPU that stands in, as under PoCL
    int driver_version; // 0 under OpenCL
    int compute_units;
    int group_size;
    size_t local_bytes;
    struct {
        size_t local_words;
        int groups;
    } residents[TQ_KERNELS]; // what the driver last said

    pthread_mutex_t lock;
    int depth; // of nested entries
    tq_gpu_memory common;
    tq_pinned_array outbox;
    size_t outbox_end;
    tq_gpu_array staged[TQ_INPUTS + 1]; // for inputs and an output that callers have in ordinary memory
    tq_gpu_array answers;               // on their way to policy
    tq_gpu_array unpacked;              // heads or TQ weights as f16, for the host's kernels
    tq_gpu_mask masks[TQ_GPU_MASKS];
    int masks_sent;
    uint64_t masks_read;
    tq_gpu_list lists; // for the next launches
    size_t lists_end;
    bool lists_lack_memory;

    _Atomic uint64_t waits;
    size_t bytes_held;
    size_t most_bytes_held;
};

static inline tq_gpu *tq_gpu_of(const tq_engine *engine) {
    return engine && engine->mirror ? (tq_gpu *)engine : nullptr;
}

// The first failure is kept, and nothing runs after it.
TQ_PRINTF(2, 3) void tq_gpu_fail(tq_gpu *gpu, const char *format, ...);

// Takes the GPU for this thread. The calls below need that. Entries may nest.
void tq_gpu_enter(tq_gpu *gpu);
void tq_gpu_leave(tq_gpu *gpu);

void tq_gpu_wait(tq_gpu *gpu);

// These drop the old contents, and return false if there is no memory. Releasing waits for the queue.
bool tq_gpu_fit(tq_gpu *gpu, tq_gpu_array *array, size_t bytes);
bool tq_gpu_fit_exactly(tq_gpu *gpu, tq_gpu_array *array, size_t bytes); // takes no room to grow
bool tq_gpu_fit_pinned(tq_gpu *gpu, tq_pinned_array *array, size_t bytes);
void tq_gpu_release(tq_gpu *gpu, tq_gpu_array *array);
void tq_gpu_release_pinned(tq_gpu *gpu, tq_pinned_array *array);

// `from` may change as soon as this returns.
void tq_gpu_upload(tq_gpu *gpu, tq_gpu_place to, const void *from, size_t bytes);

// Complete after the next wait.
void tq_gpu_download(tq_gpu *gpu, void *to, tq_gpu_place from, size_t bytes);
void tq_gpu_copy(tq_gpu *gpu, tq_gpu_place to, tq_gpu_place from, size_t bytes);
void tq_gpu_zero(tq_gpu *gpu, tq_gpu_place to, size_t bytes);

// The contents are kept. Returns false if there is no memory.
bool tq_gpu_fit_list(tq_gpu_list *list, size_t bytes);

// Lists for some launches are gathered, and then sent in one copy. Adding one sets its offset, and returns room for it
// that lasts until the next is added. If there is no memory, it returns nullptr and sending returns false. Lists can
// still be read after they are sent.
void *tq_gpu_add_list(tq_gpu *gpu, size_t bytes, uint32_t *offset);
bool tq_gpu_send_lists(tq_gpu *gpu, tq_gpu_launch *launch);

static inline void *tq_gpu_list_at(const tq_gpu *gpu, uint32_t offset) {
    return (uint8_t *)gpu->lists.data + offset;
}

// Points an input, or with TQ_INPUTS the output, at a place.
void tq_gpu_bind(tq_gpu_launch *launch, int which, tq_gpu_place place);

// The same with one of the staged arrays, which gets `data` unless that is nullptr. Returns false if there is no
// memory.
bool tq_gpu_stage(tq_gpu *gpu, tq_gpu_launch *launch, int which, const void *data, size_t bytes);

// Copies the staged output back, and waits for it.
void tq_gpu_unstage(tq_gpu *gpu, void *data, size_t bytes);

void tq_gpu_run(tq_gpu *gpu, tq_gpu_launch *launch, tq_kernel kernel, size_t groups, size_t local_words);

// For a kernel whose threads each take one item. It gets their count.
void tq_gpu_run_by_threads(tq_gpu *gpu, tq_gpu_launch *launch, tq_kernel kernel, size_t threads);

// How many groups of a kernel one compute unit holds at once.
int tq_gpu_resident_groups(tq_gpu *gpu, tq_kernel kernel, size_t local_words);
