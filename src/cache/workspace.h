// What a team of workers shares: scratch memory, and counters that hand out work with no locks and no waiting.
#pragma once

#include "cache/engine.h"

#include <stdatomic.h>

enum { TQ_TASKS_PER_WORKER = 4 };

struct tq_workspace {
    int max_workers;
    uint8_t *scratch;     // [worker]: an engine's scratch, then one softmax
    float *partials;      // softmaxes of tasks that split a context among them
    atomic_int *finished; // per group of such tasks
    atomic_int next_item;
    atomic_int workers_done;
};

#define TQ_SOFTMAX_FLOATS(rows, value_size) (TQ_CEIL_DIV((size_t)(rows) * (size_t)((value_size) + 2), 16) * 16)
#define TQ_WORKER_BYTES (TQ_SCRATCH_BYTES + TQ_SOFTMAX_FLOATS(TQ_TASK_ROWS, TQ_MAX_HEAD_SIZE) * sizeof(float))

// The most tasks that split contexts in one call.
static inline size_t tq_max_partials(int workers) {
    return (size_t)workers * TQ_TASKS_PER_WORKER * 2;
}

static inline bool tq_worker_is_valid(tq_worker worker) {
    return worker.workspace && worker.index >= 0 && worker.index < worker.count &&
           worker.count <= worker.workspace->max_workers;
}

static inline uint8_t *tq_worker_scratch(tq_worker worker) {
    return worker.workspace->scratch + (size_t)worker.index * TQ_WORKER_BYTES;
}

static inline int tq_next_item(tq_worker worker) {
    return atomic_fetch_add_explicit(&worker.workspace->next_item, 1, memory_order_relaxed);
}

// Each worker calls this when it finds no more items. It returns true to the last, which sees all the others' results.
static inline bool tq_worker_finish(tq_worker worker) {
    if (atomic_fetch_add(&worker.workspace->workers_done, 1) + 1 < worker.count) {
        return false;
    }
    atomic_store(&worker.workspace->next_item, 0);
    atomic_store(&worker.workspace->workers_done, 0);
    return true;
}
