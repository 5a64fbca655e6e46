#include "cache/seal.h"

#include "cache/attend.h"
#include "cache/fit.h"
#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/mirror.h"
#include "cache/rows.h"
#include "cache/sinks.h"
#include "cache/transfer.h"
#include "cache/window.h"
#include "cache/workspace.h"

// A sequence that stops growing may be waiting its turn or may be gone; nothing tells us which.
enum {
    IDLE_TOKENS = 8192,  // it loses its window when others have added this many tokens,
    IDLE_WINDOWS = 7,    // or when this many more windows are held than sequences have ever run together,
    IDLE_SEQUENCES = 64, // and its first tokens when this many more sequences are known
    MOST_WINDOW_SLOTS = TQ_MAX_SLOTS - TQ_MAX_BATCH - 1024,
};

// Frames that have lost most of their cells give the rest back to the window, where they are fitted anew, together.
static int gather_scattered_cells(tq_cache *cache) {
    if (!tq_frames_are_short(cache) || !tq_window_has_room(cache, TQ_TILE)) {
        return TQ_NONE;
    }
    const int few = cache->layout.cells / cache->frames_in_use;
    const int lineage = tq_lineage_unattributed(cache);
    int gathered = 0;
    for (int cell = 0; cell < cache->layout.cells && gathered < TQ_TILE; cell++) {
        const tq_tag tag = cache->tags[cell];
        if (tag != TQ_TAG_EMPTY && !tq_tag_is_slot(tag) && cache->frames[tag].users <= few) {
            tq_lineage_join(cache, tq_unseal(cache, cell), lineage);
            gathered++;
        }
    }
    return lineage;
}

static int longest_idle(const tq_cache *cache, bool with_window) {
    int idlest = TQ_NONE;
    for (int i = 0; i < cache->lineage_end; i++) {
        const tq_lineage *lineage = &cache->lineages[i];
        const int left = (with_window ? lineage->recent : lineage->slots) - lineage->to_seal;
        if (left > 0 && lineage->seen < cache->clock &&
            (idlest == TQ_NONE || lineage->seen < cache->lineages[idlest].seen)) {
            idlest = i;
        }
    }
    return idlest;
}

// How many slots each lineage gives up: its oldest recent ones, or with a count of all its slots, its first tokens too.
static void count_slots_to_seal(tq_cache *cache) {
    const int running = TQ_MAX(cache->most_active, 1);
    const int window = TQ_CLAMP(MOST_WINDOW_SLOTS / (running + IDLE_WINDOWS), TQ_SEAL_BATCH, cache->layout.window);
    int kept = 0;
    int sequences = 0;
    for (int i = 0; i < cache->lineage_end; i++) {
        tq_lineage *lineage = &cache->lineages[i];
        // Whole batches fill the lanes of the search and keep frames aligned.
        const int excess = lineage->restored ? 0 : TQ_MAX(0, lineage->recent - window);
        lineage->to_seal = TQ_CEIL_DIV(excess, TQ_SEAL_BATCH) * TQ_SEAL_BATCH;
        if (cache->clock - lineage->seen > IDLE_TOKENS) {
            lineage->to_seal = lineage->recent;
        }
        kept += lineage->recent - lineage->to_seal;
        sequences += lineage->slots > 0;
    }
    for (int idle; kept > (running + IDLE_WINDOWS) * window && (idle = longest_idle(cache, true)) != TQ_NONE;) {
        kept -= cache->lineages[idle].recent - cache->lineages[idle].to_seal;
        cache->lineages[idle].to_seal = cache->lineages[idle].recent;
    }
    for (int idle; sequences > running + IDLE_SEQUENCES && (idle = longest_idle(cache, false)) != TQ_NONE;) {
        cache->lineages[idle].to_seal = cache->lineages[idle].slots;
        sequences--;
    }
}

static void give_frames(tq_cache *cache) {
    for (int slot = cache->oldest; slot != TQ_NONE && cache->due_count > 0; slot = cache->slots[slot].newer) {
        tq_slot *entry = &cache->slots[slot];
        if (!entry->due || entry->frame != TQ_TAG_EMPTY) {
            continue;
        }
        if (!tq_has_frames(&cache->layout)) {
            entry->frame = TQ_TAG_PLAIN;
        } else if (!tq_fit_frame(cache, slot)) {
            entry->due = false; // it waits in the window until scattered frames have been gathered
            cache->due_count--;
        }
    }
}

// Marks each lineage's oldest slots. Sinks go only with its whole window, and first tokens only after that.
static void mark_due_slots(tq_cache *cache) {
    int left[TQ_MAX_LINEAGES];
    int total = 0;
    for (int i = 0; i < cache->lineage_end; i++) {
        left[i] = cache->lineages[i].to_seal;
        total += left[i];
    }
    tq_window_cancel_seal(cache);
    for (int slot = cache->oldest; slot != TQ_NONE && cache->due_count < total; slot = cache->slots[slot].newer) {
        tq_slot *entry = &cache->slots[slot];
        const int beyond_window = cache->lineages[entry->lineage].to_seal - cache->lineages[entry->lineage].recent;
        entry->due =
            left[entry->lineage] > 0 && (entry->first ? beyond_window > 0 : entry->rating == 0 || beyond_window >= 0);
        left[entry->lineage] -= entry->due;
        cache->due_count += entry->due;
    }
    give_frames(cache); // before any becomes a sink, so that none needs a frame of its own later
}

void tq_observe_mask(tq_cache *cache, const tq_mask *mask) {
    tq_window_cancel_seal(cache);
    const int scattered = gather_scattered_cells(cache);
    tq_lineages_update(cache, mask);
    count_slots_to_seal(cache);
    if (scattered != TQ_NONE && scattered < cache->lineage_end) {
        cache->lineages[scattered].to_seal = cache->lineages[scattered].recent;
    }
    for (int i = 0; mask && i < cache->lineage_end; i++) {
        if (cache->lineages[i].to_seal > 0 && cache->lineages[i].token != TQ_NONE) {
            tq_lineage_sample_last(cache, mask, i);
        }
    }
}

void tq_observe_rows(tq_cache *cache, const tq_attention *attention) {
    const tq_sample *sample = cache->samples;
    const tq_sample *end = sample + cache->sample_count;
    for (; sample < end && sample->stands_for > 0; sample++) {
        tq_lineage_add_query(cache, attention, *sample);
    }
    mark_due_slots(cache);
    bool sinks_changed = false;
    for (; sample < end; sample++) {
        sinks_changed |= tq_sinks_review(cache, attention, *sample);
    }
    if (sinks_changed) {
        mark_due_slots(cache);
    }
}

tq_status tq_cache_observe(tq_cache *cache, const tq_attention *attention) {
    tq_status status = attention ? tq_attention_check(cache, attention) : cache ? TQ_OK : TQ_ERROR_ARGUMENT;
    status = status == TQ_OK ? tq_settle(cache, false) : status;
    if (status != TQ_OK) {
        return status;
    }
    tq_import_end(cache);
    tq_observe_mask(cache, attention ? attention->mask : NULL);
    tq_observe_rows(cache, attention);
    return tq_mirror_status(cache);
}

// Codes one side of one head of every due slot. Keys go frame by frame, however their sequences interleave.
static void encode_due_slots(const tq_cache *cache, tq_side side, int head) {
    const size_t size = (size_t)tq_side_of(cache, side)->size;
    float rows[TQ_CODE_BATCH * TQ_MAX_HEAD_SIZE];
    uint64_t done[TQ_CEIL_DIV(TQ_MAX_SLOTS, 64)];
    memset(done, 0, TQ_CEIL_DIV((size_t)cache->slot_count, 64) * sizeof *done);
    int left = cache->due_count;
    for (int start = cache->oldest; left > 0; start = cache->slots[start].newer) {
        if (!cache->slots[start].due || done[start / 64] >> start % 64 & 1) {
            continue;
        }
        tq_code_batch batch = {.head = head, .frame = cache->slots[start].frame, .rows = rows};
        for (int slot = start; slot != TQ_NONE && batch.count < TQ_MIN(left, TQ_CODE_BATCH);
             slot = cache->slots[slot].newer) {
            const tq_slot *entry = &cache->slots[slot];
            if (entry->due && !(done[slot / 64] >> slot % 64 & 1) &&
                (side == TQ_VALUES || entry->frame == batch.frame)) {
                done[slot / 64] |= (uint64_t)1 << slot % 64;
                tq_row_load(cache, side, tq_slot_row(cache, side, head, slot), rows + (size_t)batch.count * size);
                batch.cells[batch.count++] = entry->cell;
            }
        }
        left -= batch.count;
        cache->engine->encode(cache, side, &batch);
    }
}

static void pack_due_slots(const tq_cache *cache, tq_side side, int head) {
    if (!tq_tiles_hold_rows(cache, side)) {
        encode_due_slots(cache, side, head);
        return;
    }
    for (int slot = 0; slot < cache->slot_count; slot++) {
        if (cache->slots[slot].due) {
            memcpy(tq_tile_row(cache, side, head, cache->slots[slot].cell), tq_slot_row(cache, side, head, slot),
                   tq_side_of(cache, side)->row_bytes);
        }
    }
}

static void retag_due_slots(tq_cache *cache) {
    for (int slot = cache->slot_count - 1; cache->due_count > 0; slot--) {
        if (cache->slots[slot].due) {
            tq_cell_retag(cache, cache->slots[slot].cell, cache->slots[slot].frame);
        }
    }
    tq_window_trim(cache);
}

void tq_seal_alone(tq_cache *cache, bool with_values) {
    if (cache->mirror && cache->due_count > 0) {
        cache->engine->mirror->pack_due_slots(cache, with_values);
    }
    for (int head = 0; !cache->mirror && cache->due_count > 0 && head < cache->layout.heads; head++) {
        pack_due_slots(cache, TQ_KEYS, head);
        if (with_values) {
            pack_due_slots(cache, TQ_VALUES, head);
        }
    }
    retag_due_slots(cache);
}

tq_status tq_cache_seal(tq_cache *cache, tq_worker worker) {
    if (!cache || !tq_worker_is_valid(worker)) {
        return TQ_ERROR_ARGUMENT;
    }
    if (cache->mirror ? worker.index > 0 : cache->due_count == 0) {
        return TQ_OK;
    }
    if (cache->mirror || worker.count == 1) {
        tq_seal_alone(cache, true);
        return tq_mirror_status(cache);
    }
    const int heads = cache->layout.heads;
    for (int item = tq_next_item(worker); item < 2 * heads; item = tq_next_item(worker)) {
        pack_due_slots(cache, item < heads ? TQ_KEYS : TQ_VALUES, item % heads);
    }
    if (tq_worker_finish(worker)) {
        retag_due_slots(cache);
    }
    return TQ_OK;
}

void tq_seal_now(tq_cache *cache, bool with_values) {
    tq_observe_mask(cache, NULL);
    tq_observe_rows(cache, NULL);
    tq_seal_alone(cache, with_values);
}
