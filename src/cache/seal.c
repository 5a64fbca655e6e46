#include "cache/seal.h"

#include "cache/attend.h"
#include "cache/budget.h"
#include "cache/fit.h"
#include "cache/import.h"
#include "cache/lineage.h"
#include "cache/mirror.h"
#include "cache/pack.h"
#include "cache/recode.h"
#include "cache/sinks.h"
#include "cache/statistics.h"
#include "cache/window.h"
#include "cache/workspace.h"

// The order in which a lineage gives up its slots.
enum { ORDINARY, SINK, FIRST_TOKEN, KINDS };

static int kind_of(const tq_slot *slot) {
    if (slot->first) {
        return FIRST_TOKEN;
    }
    return slot->rating > 0 ? SINK : ORDINARY;
}

// Marks as many slots as each lineage gives up, the oldest of each kind first. Returns whether there are any.
static bool mark_due_slots(tq_cache *cache) {
    int left = 0;
    for (int i = 0; i < cache->lineage_end; i++) {
        cache->lineages[i].mark = cache->lineages[i].to_seal;
        left += cache->lineages[i].to_seal;
    }
    if (left == 0) {
        return false;
    }
    for (int slot = 0; slot < cache->slot_count; slot++) {
        cache->slots[slot].due = false;
    }
    for (int kind = 0; kind < KINDS; kind++) {
        for (int slot = cache->oldest; slot != TQ_NONE && left > 0; slot = cache->slots[slot].newer) {
            tq_slot *entry = &cache->slots[slot];
            if (entry->lineage != TQ_NONE && kind_of(entry) == kind && !entry->waits &&
                cache->lineages[entry->lineage].mark > 0) {
                entry->due = true;
                cache->lineages[entry->lineage].mark--;
                left--;
            }
        }
    }
    return true;
}

// Lists those that have their frames.
static void list_due_slots(tq_cache *cache) {
    int count = 0;
    for (int slot = cache->oldest; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        const tq_slot *entry = &cache->slots[slot];
        if (entry->due && entry->frame != TQ_TAG_EMPTY) {
            cache->ranking[count] = (tq_ranked){(int64_t)entry->lineage << 32 | count, slot};
            count++;
        }
    }
    tq_sort_ranking(cache, count);
    for (int i = 0; i < count; i++) {
        cache->due[i] = cache->ranking[i].index;
    }
    cache->due_count = count;
}

static void give_frames(tq_cache *cache) {
    for (int slot = cache->oldest; slot != TQ_NONE;) {
        tq_slot *entry = &cache->slots[slot];
        const int lineage = entry->lineage;
        if (!entry->due || entry->frame != TQ_TAG_EMPTY) {
            slot = entry->newer;
            continue;
        }
        if (!tq_has_frames(&cache->layout)) {
            entry->frame = TQ_TAG_PLAIN;
            cache->lineages[lineage].last_cell = entry->cell;
            continue;
        }
        const tq_fit_result result = tq_fit_frame(cache, lineage);
        if (result == TQ_FITTED) {
            continue;
        }
        // What has a frame is packed first, so that making room cannot undo the work so far.
        list_due_slots(cache);
        tq_seal_alone(cache);
        if (result == TQ_NEEDS_FRAME) {
            tq_free_frames(cache, 1);
        } else {
            tq_free_a_basis(cache, cache->lineages[lineage].born);
        }
        tq_scratch_discard(cache);
        slot = cache->oldest;
    }
    list_due_slots(cache);
}

void tq_observe_mask(tq_cache *cache, const tq_mask *mask) {
    tq_import_end(cache);
    tq_window_cancel_seal(cache);
    tq_lineages_update(cache, mask);
    tq_budget_plan(cache);
    for (int i = 0; mask && i < cache->lineage_end; i++) {
        if (cache->lineages[i].to_seal > 0 && cache->lineages[i].token != TQ_NONE) {
            tq_lineage_sample_last(cache, mask, i);
        }
    }
    cache->seals = mark_due_slots(cache);
}

void tq_observe_rows(tq_cache *cache, const tq_attention *attention) {
    const tq_sample *sample = cache->samples;
    const tq_sample *end = sample + cache->sample_count;
    for (; sample < end && sample->stands_for > 0; sample++) {
        if (!cache->mirror) {
            tq_statistics_add_query(cache, attention, *sample);
        }
    }
    if (!cache->seals) {
        return;
    }
    bool sinks_changed = false;
    for (; sample < end; sample++) {
        sinks_changed |= tq_sinks_review(cache, attention, *sample);
    }
    if (sinks_changed) {
        mark_due_slots(cache);
    }
    give_frames(cache);
}

tq_status tq_cache_observe(tq_cache *cache, const tq_attention *attention) {
    tq_status status = attention ? tq_attention_check(cache, attention) : cache ? TQ_OK : TQ_ERROR_ARGUMENT;
    status = status == TQ_OK ? tq_settle(cache) : status;
    if (status != TQ_OK) {
        return status;
    }
    tq_observe_mask(cache, attention ? attention->mask : nullptr);
    if (cache->mirror) {
        cache->engine->mirror->observe(cache, attention);
    }
    tq_observe_rows(cache, attention);
    return tq_mirror_status(cache);
}

void tq_seal_alone(tq_cache *cache) {
    tq_pack(cache, cache->due, cache->due_count);
    cache->due_count = 0;
}

tq_status tq_cache_seal(tq_cache *cache, tq_worker worker) {
    if (!cache || !tq_worker_is_valid(worker)) {
        return TQ_ERROR_ARGUMENT;
    }
    if (cache->mirror ? worker.index > 0 : cache->due_count == 0) {
        return TQ_OK;
    }
    if (cache->mirror) {
        tq_seal_alone(cache);
        return tq_mirror_status(cache);
    }
    // A single worker leaves the workspace's counters alone, so that a team may be using them for another cache.
    const bool alone = worker.count == 1;
    const int heads = cache->layout.heads;
    for (int item = alone ? 0 : tq_next_item(worker); item < 2 * heads;
         item = alone ? item + 1 : tq_next_item(worker)) {
        tq_pack_part(cache, cache->due, cache->due_count, item < heads ? TQ_KEYS : TQ_VALUES, item % heads,
                     (tq_coding *)tq_worker_scratch(worker));
    }
    if (alone || tq_worker_finish(worker)) {
        tq_pack_finish(cache, cache->due, cache->due_count);
        cache->due_count = 0;
    }
    return TQ_OK;
}

void tq_seal_excess(tq_cache *cache, int lineage) {
    for (int index = 0; index < cache->lineage_end; index++) {
        cache->lineages[index].runs = index == lineage;
    }
    tq_lineages_count(cache);
    tq_budget_plan(cache);
    if (mark_due_slots(cache)) {
        give_frames(cache);
        tq_seal_alone(cache);
    }
}
