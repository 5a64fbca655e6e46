#include "gpu/direct.h"

#include "cache/attend.h"
#include "cache/mask.h"
#include "cache/rows.h"
#include "cache/seal.h"
#include "gpu/mirror.h"

#include <stdlib.h>

void tq_handover_begin(tq_gpu *gpu, tq_handover handover) {
    if (handover.ready && !gpu->failed) {
        gpu->driver->follow_event(gpu, handover.ready);
    }
}

void tq_handover_end(tq_gpu *gpu, tq_handover handover) {
    if (handover.done && !gpu->failed) {
        gpu->driver->record_event(gpu, handover.done);
    }
    if (gpu->failed) {
        tq_gpu_wait(gpu); // no event keeps the host from freeing what our queued work uses
    }
}

static tq_gpu_rows describe_rows(const tq_cache *cache, const tq_direct_step *step, tq_side stored) {
    const tq_side given = tq_is_given_side(cache, stored) ? stored : TQ_KEYS;
    const tq_row_part part = tq_row_part_of(cache, given, stored);
    const int absent = step->claims ? TQ_FROM_ZEROS : TQ_FROM_NOWHERE;
    return (tq_gpu_rows){
        .row_bytes = step->rows[given].row_bytes,
        .input = step->rows[given].place.memory ? (int32_t)given : absent,
        .is_half = step->rows[given].is_half,
        .offset = (uint32_t)part.offset,
        .head_stride = (uint32_t)part.head_stride,
    };
}

// Returns false if a cell is not in the window.
static bool find_slots(const tq_cache *cache, const tq_direct_step *step, int32_t *slots, int *first, int *end) {
    for (int i = 0; i < step->count; i++) {
        const int32_t cell = step->cells[i];
        if (cell < 0 || cell >= cache->layout.cells || tq_slot_of(cache, cell) == TQ_NONE) {
            return false;
        }
        slots[i] = tq_slot_of(cache, cell);
        *first = i == 0 ? slots[i] : TQ_MIN(*first, slots[i]);
        *end = TQ_MAX(*end, slots[i] + 1);
    }
    return true;
}

static void write_rows(const tq_cache *cache, const tq_direct_step *step, tq_gpu_launch launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_layout *layout = &cache->layout;
    tq_gpu_bind(&launch, TQ_KEYS, step->rows[TQ_KEYS].place);
    tq_gpu_bind(&launch, TQ_VALUES, step->rows[TQ_VALUES].place);
    launch.arguments.key_rows = describe_rows(cache, step, TQ_KEYS);
    launch.arguments.value_rows = describe_rows(cache, step, TQ_VALUES);
    tq_gpu_run(gpu, &launch, TQ_KERNEL_write, 2 * (size_t)step->count * (size_t)layout->heads,
               (size_t)TQ_MAX(layout->keys.size, layout->values.size));
}

static void ask_for_rows(const tq_cache *cache, int first_slot, int end_slot) {
    tq_mirror *mirror = cache->mirror;
    const size_t slot_bytes = cache->layout.slot_bytes;
    const size_t bytes = (size_t)(end_slot - first_slot) * slot_bytes;
    if (mirror->first_slot != first_slot || mirror->end_slot != end_slot) {
        tq_mirror_collect_rows(cache);
    }
    if (tq_mirror_check(cache, tq_gpu_fit_pinned(mirror->gpu, &mirror->rows, bytes))) {
        tq_gpu_download(mirror->gpu, mirror->rows.data,
                        tq_mirror_place(mirror, TQ_TABLE_SLOT_ROWS, (size_t)first_slot * slot_bytes), bytes);
        mirror->first_slot = first_slot;
        mirror->end_slot = end_slot;
        mirror->asked_at = mirror->gpu->waits;
    }
}

static size_t token_bytes(const tq_cache *cache, const tq_attention *attention) {
    return (size_t)attention->heads * (size_t)(cache->layout.shared + cache->layout.keys.size) * sizeof(float);
}

static size_t sink_bytes_of(const tq_attention *attention) {
    return attention->sinks ? (size_t)attention->heads * sizeof(float) : 0;
}

// The queries of so many tokens come back through the GPU's array of samples, and the sinks follow them.
static bool fit_queries(const tq_cache *cache, const tq_attention *attention, size_t tokens) {
    tq_mirror *mirror = cache->mirror;
    const size_t bytes = tokens * token_bytes(cache, attention) + sink_bytes_of(attention);
    return tq_mirror_check(cache, tq_gpu_fit(mirror->gpu, &mirror->gpu->samples, bytes) &&
                                      tq_gpu_fit_pinned(mirror->gpu, &mirror->queries, bytes));
}

static int count_tokens(const tq_attention *attention) {
    return attention->mask->source.slices * attention->mask->source.tokens;
}

// Gathers the sampled queries, unless attention has kept them all. Returns their bytes.
static size_t gather_samples(tq_cache *cache, const tq_direct_step *step, int32_t *tokens, tq_gpu_launch launch) {
    tq_mirror *mirror = cache->mirror;
    const tq_attention *attention = step->attention;
    const bool are_kept = launch.arguments.attention.keeps_queries;
    const size_t heads = (size_t)attention->heads;
    const size_t size = (size_t)cache->layout.shared + (size_t)cache->layout.keys.size;
    const size_t count = (size_t)(are_kept ? count_tokens(attention) : cache->sample_count);
    const size_t query_bytes = count * token_bytes(cache, attention);
    const size_t sink_bytes = sink_bytes_of(attention);
    if (!fit_queries(cache, attention, count)) {
        return 0;
    }
    for (int i = 0; i < cache->sample_count; i++) {
        tq_sample *sample = &cache->samples[i];
        tokens[i] = sample->slice * attention->mask->source.tokens + sample->token;
        sample->slice = 0;
        sample->token = are_kept ? tokens[i] : i;
    }
    const tq_gpu_place gathered = {mirror->gpu->samples.memory, 0};
    if (!are_kept) {
        tq_gpu_bind(&launch, TQ_INPUTS, gathered);
        launch.arguments.list = tq_gpu_send_list(mirror->gpu, tokens, count * sizeof *tokens);
        tq_gpu_run(mirror->gpu, &launch, TQ_KERNEL_gather, count * heads, 0);
    }
    tq_gpu_copy(mirror->gpu, (tq_gpu_place){gathered.memory, query_bytes}, step->sinks, sink_bytes);
    mirror->observed = (tq_attention){
        .queries = (const float *)mirror->queries.data,
        .heads = attention->heads,
        .head_stride = size,
        .token_stride = heads * size,
        .scale = attention->scale,
        .sinks = attention->sinks ? (const float *)(mirror->queries.data + query_bytes) : nullptr,
    };
    return query_bytes + sink_bytes;
}

// The host waits between the two events, so every copy that can goes before the first.
static void write_and_attend(const tq_cache *cache, const tq_direct_step *step, tq_handover handover,
                             const int32_t *slots, tq_gpu_launch *launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_attention *attention = step->attention;
    const bool on_host = attention && step->host && tq_gpu_leaves_to_host(cache, attention, step->host);
    // In decode, policy samples every token. Attention then keeps the queries, which saves a copy and a launch.
    if (attention && !on_host && step->observes && attention->mask->source.tokens == 1) {
        launch->arguments.attention.keeps_queries = fit_queries(cache, attention, (size_t)count_tokens(attention));
    }
    launch->arguments.list = tq_gpu_send_list(gpu, slots, (size_t)step->count * sizeof *slots);
    tq_handover_begin(gpu, handover);
    write_rows(cache, step, *launch);
    if (!attention) {
        return;
    }
    tq_gpu_bind(launch, 0, step->queries);
    tq_gpu_bind(launch, 2, step->sinks);
    tq_gpu_bind(launch, TQ_INPUTS, step->output);
    if (on_host) {
        tq_gpu_attend_on_host(cache, attention, launch, step->host);
    } else {
        tq_gpu_attend_bound(cache, attention, launch);
    }
}

// `numbers` has room for the step's slots and for its samples.
static tq_status queue_step(tq_cache *cache, const tq_direct_step *step, tq_handover handover, int32_t *numbers) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu *gpu = mirror->gpu;
    int first_slot = 0;
    int end_slot = 0;
    if (!find_slots(cache, step, numbers, &first_slot, &end_slot)) {
        return TQ_ERROR_ARGUMENT;
    }
    mirror->has_new_rows = mirror->has_new_rows && !step->claims; // the kernel fills what the claim zeroed
    tq_gpu_launch launch;
    if (tq_mirror_begin(cache, &launch) &&
        (!step->attention || tq_gpu_plan_attention(cache, step->attention, &launch))) {
        write_and_attend(cache, step, handover, numbers, &launch);
        size_t sample_bytes = 0;
        if (step->attention && step->observes) {
            tq_observe_mask(cache, step->attention->mask);
            sample_bytes = gather_samples(cache, step, numbers, launch);
        }
        // The host goes on while these come back.
        tq_handover_end(gpu, handover);
        if (step->count > 0) {
            ask_for_rows(cache, first_slot, end_slot);
        }
        tq_gpu_download(gpu, mirror->queries.data, (tq_gpu_place){gpu->samples.memory, 0}, sample_bytes);
        mirror->asked_at = gpu->waits;
    }
    tq_gpu_leave(gpu);
    return tq_mirror_status(cache);
}

tq_status tq_direct_run(tq_cache *cache, const tq_direct_step *step, tq_handover handover) {
    tq_status status = step->attention ? tq_attention_check(cache, step->attention) : TQ_OK;
    if (status == TQ_OK && step->claims) {
        status = tq_cache_claim(cache, step->cells, step->count);
    } else if (status == TQ_OK && cache->mirror->observed.heads > 0) {
        status = tq_settle(cache);
    }
    const int samples = status == TQ_OK && step->attention ? 2 * count_tokens(step->attention) : 0;
    int32_t *numbers = status == TQ_OK ? malloc((size_t)(1 + TQ_MAX(step->count, samples)) * sizeof *numbers) : nullptr;
    if (status == TQ_OK) {
        status = numbers ? queue_step(cache, step, handover, numbers) : TQ_ERROR_MEMORY;
    }
    free(numbers);
    return status;
}
