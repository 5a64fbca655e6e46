#include "gpu/direct.h"

#include "cache/attend.h"
#include "cache/mask.h"
#include "cache/rows.h"
#include "cache/seal.h"
#include "cache/window.h"
#include "gpu/masks.h"
#include "gpu/mirror.h"

void tq_handover_begin(tq_gpu *gpu, tq_handover handover) {
    if (!handover.ready || gpu->failed) {
        return;
    }
    if (handover.stream) {
        gpu->driver->record_event(gpu, handover.ready);
        gpu->driver->use_stream(gpu, handover.stream);
    }
    gpu->driver->follow_event(gpu, handover.ready);
}

void tq_handover_end(tq_gpu *gpu, tq_handover handover) {
    if (handover.done && !gpu->failed) {
        gpu->driver->record_event(gpu, handover.done);
    }
    if (gpu->failed) {
        tq_gpu_wait(gpu); // no event keeps the host from freeing what our queued work uses
    }
    if (handover.stream) {
        gpu->driver->use_stream(gpu, nullptr);
    }
    if (handover.stream && !gpu->failed) {
        gpu->driver->follow_event(gpu, handover.done);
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

static bool cells_are_in_window(const tq_cache *cache, const tq_direct_step *step) {
    for (int i = 0; i < step->count; i++) {
        const int32_t cell = step->cells[i];
        if (cell < 0 || cell >= cache->layout.cells || tq_slot_of(cache, cell) == TQ_NONE) {
            return false;
        }
    }
    return true;
}

static void list_slots(const tq_cache *cache, const tq_direct_step *step, tq_gpu_launch *launch) {
    int32_t *slots = tq_gpu_add_list(cache->mirror->gpu, (size_t)step->count * sizeof *slots, &launch->arguments.list);
    for (int i = 0; slots && i < step->count; i++) {
        slots[i] = tq_slot_of(cache, step->cells[i]);
    }
}

// Attention can write a token's rows if only one group reads them.
static bool attention_writes(const tq_cache *cache, const tq_direct_step *step, const tq_gpu_attention *plan) {
    tq_gpu *gpu = cache->mirror->gpu;
    if (plan->tokens != 1 || plan->chunks != 1 || step->count != step->attention->mask->source.slices) {
        return false;
    }
    const int32_t (*edges)[2] = tq_gpu_list_at(gpu, plan->window_edges);
    const tq_gpu_seen_slot *seen = tq_gpu_list_at(gpu, plan->seen_slots);
    for (int slice = 0; slice < step->count; slice++) {
        if (edges[slice][0] == edges[slice][1] || seen[edges[slice][1] - 1].cell != step->cells[slice] ||
            !tq_gpu_has_one_viewer(gpu, step->attention->mask, step->cells[slice])) {
            return false;
        }
    }
    return true;
}

// The host waits between the two events, so every copy goes before the first or after the second.
static void launch_step(const tq_cache *cache, const tq_direct_step *step, tq_handover handover, tq_questions questions,
                        tq_gpu_launch *launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_attention *attention = step->attention;
    const bool on_host = attention && step->host && tq_gpu_leaves_to_host(cache, attention, step->host);
    const tq_gpu_launch without_host = *launch; // the host may free its memory once we are done with it
    tq_gpu_bind(launch, TQ_ROW_INPUT + TQ_KEYS, step->rows[TQ_KEYS].place);
    tq_gpu_bind(launch, TQ_ROW_INPUT + TQ_VALUES, step->rows[TQ_VALUES].place);
    launch->arguments.key_rows = describe_rows(cache, step, TQ_KEYS);
    launch->arguments.value_rows = describe_rows(cache, step, TQ_VALUES);
    launch->arguments.attention.writes =
        attention && !on_host && attention_writes(cache, step, &launch->arguments.attention);
    if (attention && !on_host) {
        tq_gpu_send_mask_rows(gpu, attention->mask);
    }
    tq_handover_begin(gpu, handover);
    if (!launch->arguments.attention.writes) {
        tq_gpu_run(gpu, launch, TQ_KERNEL_write, (size_t)step->count * (size_t)cache->layout.heads,
                   (size_t)cache->layout.keys.size + (size_t)cache->layout.values.size);
    }
    if (attention) {
        tq_gpu_bind(launch, 0, step->queries);
        tq_gpu_bind(launch, 2, step->sinks);
        tq_gpu_bind(launch, TQ_INPUTS, step->output);
        if (on_host) {
            tq_gpu_attend_on_host(cache, attention, launch, step->host);
        } else {
            tq_gpu_attend_bound(cache, attention, launch, &questions);
        }
        tq_gpu_ask_about_queries(cache, &questions, *launch);
    }
    tq_handover_end(gpu, handover);
    tq_gpu_ask_about_rows(cache, &questions, without_host);
}

// Returns false if there is no memory.
static bool queue_step(tq_cache *cache, const tq_direct_step *step, tq_handover handover, tq_gpu_launch *launch) {
    tq_questions questions = {};
    if (step->attention && !tq_gpu_plan_attention(cache, step->attention, launch)) {
        return false;
    }
    if (step->attention && step->observes) {
        tq_observe_mask(cache, step->attention->mask);
        questions = tq_gpu_list_questions(cache, step->attention);
        cache->mirror->open_heads = step->attention->heads;
    }
    list_slots(cache, step, launch);
    if (!tq_gpu_send_lists(cache->mirror->gpu, launch)) {
        return false;
    }
    launch_step(cache, step, handover, questions, launch);
    return true;
}

tq_status tq_direct_run(tq_cache *cache, const tq_direct_step *step, tq_handover handover) {
    tq_status status = step->attention ? tq_attention_check(cache, step->attention) : TQ_OK;
    if (status == TQ_OK) {
        status = step->claims ? tq_window_claim(cache, step->cells, step->count) : tq_settle(cache);
    }
    if (status != TQ_OK) {
        return status;
    }
    if (!cells_are_in_window(cache, step)) {
        return TQ_ERROR_ARGUMENT;
    }
    tq_gpu_launch launch;
    tq_gpu_forget_questions(cache);
    if (tq_mirror_begin(cache, &launch) && !tq_mirror_check(cache, queue_step(cache, step, handover, &launch))) {
        tq_gpu_forget_questions(cache);
        for (int i = 0; step->claims && i < step->count; i++) {
            tq_slot_zero_rows(cache, tq_slot_of(cache, step->cells[i]));
        }
    }
    tq_gpu_leave(cache->mirror->gpu);
    return tq_mirror_status(cache);
}
