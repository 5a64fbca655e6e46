// Shares attention out among workers and joins their results. The engines do the arithmetic.
#include "cache/attend.h"

#include "cache/mask.h"
#include "cache/mirror.h"
#include "cache/workspace.h"

enum { LEAST_TILES_PER_SPLIT = 4 };

tq_status tq_attention_check(const tq_cache *cache, const tq_attention *attention) {
    if (!cache || !attention || !attention->mask || !attention->mask->ready || !attention->queries ||
        attention->heads < 1 || attention->heads % cache->layout.heads != 0 ||
        attention->mask->end_cell > cache->layout.cells) {
        return TQ_ERROR_ARGUMENT;
    }
    return attention->heads > TQ_MAX_HEADS ? TQ_ERROR_LIMIT : TQ_OK;
}

// The window counts as the first tiles of a context, at this many times the cost per cell. The count of slots has no
// say, since it depends on earlier requests and the cuts decide how sums are rounded.
static int window_cost_in_tiles(const tq_cache *cache, tq_mask_span span) {
    return 3 * TQ_CEIL_DIV(TQ_MIN(span.columns, cache->layout.window), TQ_TILE);
}

static int common_divisor(int a, int b) {
    while (b) {
        const int rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

tq_attend_plan tq_attend_plan_for(const tq_cache *cache, const tq_attention *attention, int workers) {
    const tq_mask *mask = attention->mask;
    const int rows = mask->source.tokens * (attention->heads / cache->layout.heads);
    const int contexts = mask->source.slices * cache->layout.heads;
    const int most_splits = TQ_MAX(1, (int)(mask->token_words / TQ_TILE_WORDS) / LEAST_TILES_PER_SPLIT);
    // A short context cannot be split, so its queries are.
    const int chunks = TQ_MAX(TQ_CEIL_DIV(rows, TQ_TASK_ROWS), TQ_CEIL_DIV(workers, (int64_t)contexts * most_splits));
    tq_attend_plan plan = {.chunk_rows = TQ_CEIL_DIV(rows, chunks), .splits = 1};
    plan.chunks = TQ_CEIL_DIV(rows, plan.chunk_rows);
    plan.groups = contexts * plan.chunks;
    const int most_tasks = (int)tq_max_partials(workers);
    if (plan.groups < most_tasks) {
        // Every worker gets the same number of tasks where the partial results allow it, and else several.
        const int even = workers / common_divisor(workers, plan.groups);
        plan.splits = TQ_MIN(TQ_MIN(even, most_tasks / plan.groups), most_splits);
    }
    return plan;
}

tq_task tq_attend_task(const tq_cache *cache, const tq_attention *attention, tq_attend_plan plan, int index) {
    const int split = index % plan.splits;
    const int group = index / plan.splits;
    // Later tokens see more, so they go first and the short tasks fill the gaps at the end.
    const int chunk = plan.chunks - 1 - group % plan.chunks;
    tq_task task = {
        .cache = cache,
        .attention = attention,
        .slice = group / plan.chunks / cache->layout.heads,
        .head = group / plan.chunks % cache->layout.heads,
        .first_row = chunk * plan.chunk_rows,
        .window = split == 0,
    };
    task.rows = TQ_MIN(plan.chunk_rows, attention->mask->source.tokens * tq_task_group(&task) - task.first_row);
    const tq_mask_span span = attention->mask->spans[task.slice];
    const int window = window_cost_in_tiles(cache, span);
    const int64_t cost = span.end_tile - span.first_tile + window;
    task.first_tile = span.first_tile + (int)TQ_MAX(0, cost * split / plan.splits - window);
    task.end_tile = span.first_tile + (int)TQ_MAX(0, cost * (split + 1) / plan.splits - window);
    return task;
}

static tq_softmax softmax_at(float *storage, int rows, int value_size) {
    float *largest = storage + (size_t)rows * (size_t)value_size;
    return (tq_softmax){.sums = storage, .largest = largest, .total = largest + rows};
}

// Most rows have one part, whose factor needs no call.
static float fade(float from, float to) {
    return from == to ? 1 : expf(from - to);
}

// Joins the softmaxes of one row, which lie `stride` floats apart, and writes its output.
static void finish_row(const tq_task *task, tq_softmax first, int parts, size_t stride, int row) {
    const tq_attention *attention = task->attention;
    const tq_side_layout *values = &task->cache->layout.values;
    const int head = tq_task_query_head(task, row);
    const size_t token =
        (size_t)task->slice * (size_t)attention->mask->source.tokens + (size_t)tq_task_token(task, row);
    float *output = attention->output + (token * (size_t)attention->heads + (size_t)head) * (size_t)values->size;

    float largest = attention->sinks ? attention->sinks[head] : TQ_NO_SCORE;
    for (int part = 0; part < parts; part++) {
        largest = TQ_MAX(first.largest[part * stride + row], largest);
    }
    float total = attention->sinks ? expf(attention->sinks[head] - largest) : 0;
    for (int part = 0; part < parts; part++) {
        total += first.total[part * stride + row] * fade(first.largest[part * stride + row], largest);
    }
    memset(output, 0, (size_t)values->size * sizeof *output);
    for (int part = 0; total != 0 && part < parts; part++) {
        const float share = fade(first.largest[part * stride + row], largest) / total;
        const float *sums = first.sums + part * stride + (size_t)row * (size_t)values->size;
        for (int i = 0; i < values->size; i++) {
            output[i] += share * sums[i];
        }
    }
    if (values->format != TQ_HALVES) {
        task->cache->engine->rotate_back(output, values->size, TQ_VALUE_SEED);
    }
}

tq_status tq_attend(const tq_cache *cache, const tq_attention *attention, tq_worker worker) {
    const tq_status status = tq_attention_check(cache, attention);
    if (status != TQ_OK || !attention->output || !tq_worker_is_valid(worker)) {
        return status != TQ_OK ? status : TQ_ERROR_ARGUMENT;
    }
    if (cache->mirror) {
        if (worker.index == 0) {
            cache->engine->mirror->attend(cache, attention);
        }
        return worker.index == 0 ? tq_mirror_status(cache) : TQ_OK;
    }
    tq_workspace *workspace = worker.workspace;
    const tq_attend_plan plan = tq_attend_plan_for(cache, attention, worker.count);
    const int value_size = cache->layout.values.size;
    const size_t stride = TQ_SOFTMAX_FLOATS(plan.chunk_rows, value_size);
    uint8_t *scratch = tq_worker_scratch(worker);

    for (int index = tq_next_item(worker); index < plan.groups * plan.splits; index = tq_next_item(worker)) {
        const tq_task task = tq_attend_task(cache, attention, plan, index);
        const int split = index % plan.splits;
        float *parts = plan.splits > 1 ? workspace->partials + (size_t)(index - split) * stride
                                       : (float *)(scratch + TQ_SCRATCH_BYTES);
        cache->engine->attend(&task, softmax_at(parts + split * stride, task.rows, value_size), scratch);
        if (plan.splits > 1) {
            atomic_int *finished = &workspace->finished[index / plan.splits];
            if (atomic_fetch_add(finished, 1) + 1 < plan.splits) {
                continue;
            }
            atomic_store(finished, 0);
        }
        for (int row = 0; row < task.rows; row++) {
            finish_row(&task, softmax_at(parts, task.rows, value_size), plan.splits, stride, row);
        }
    }
    tq_worker_finish(worker);
    return TQ_OK;
}
