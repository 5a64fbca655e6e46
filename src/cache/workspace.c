#include "cache/workspace.h"

#include "system/runtime.h"

#include <stdlib.h>

enum { MAX_WORKERS = 4096 };

static size_t partial_bytes(int workers) {
    return tq_max_partials(workers) * TQ_SOFTMAX_FLOATS(TQ_TASK_ROWS, TQ_MAX_HEAD_SIZE) * sizeof(float);
}

tq_status tq_workspace_create(int max_workers, tq_workspace **workspace) {
    if (!workspace || max_workers < 1 || max_workers > MAX_WORKERS) {
        return TQ_ERROR_ARGUMENT;
    }
    tq_workspace *made = calloc(1, sizeof *made);
    if (made) {
        made->max_workers = max_workers;
        made->scratch = tq_pages_reserve((size_t)max_workers * TQ_WORKER_BYTES);
        made->partials = tq_pages_reserve(partial_bytes(max_workers));
        made->finished = calloc(tq_max_partials(max_workers), sizeof *made->finished);
    }
    if (!made || !made->scratch || !made->partials || !made->finished) {
        tq_workspace_destroy(made);
        return TQ_ERROR_MEMORY;
    }
    *workspace = made;
    return TQ_OK;
}

void tq_workspace_destroy(tq_workspace *workspace) {
    if (workspace) {
        tq_pages_free(workspace->scratch, (size_t)workspace->max_workers * TQ_WORKER_BYTES);
        tq_pages_free(workspace->partials, partial_bytes(workspace->max_workers));
        free(workspace->finished);
        free(workspace);
    }
}
