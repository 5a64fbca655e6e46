#include "cache/window.h"

#include "cache/frames.h"
#include "cache/mirror.h"
#include "system/runtime.h"

// Spare slots that stay committed, so that decoding makes no system calls.
enum { SPARE_SLOTS = TQ_SEAL_BATCH };

static void set_tag(tq_cache *cache, int cell, int tag) {
    cache->tags[cell] = (tq_tag)tag;
    tq_touch(cache, TQ_TABLE_TAGS, cell);
    if (tq_tag_is_slot((tq_tag)tag)) {
        tq_touch(cache, TQ_TABLE_SLOTS, tag - TQ_TAG_SLOT);
    }
}

// Points the neighbours of a slot at other slots.
static void relink(tq_cache *cache, const tq_slot *slot, int from_older, int from_newer) {
    *(slot->older == TQ_NONE ? &cache->oldest : &cache->slots[slot->older].newer) = from_older;
    *(slot->newer == TQ_NONE ? &cache->newest : &cache->slots[slot->newer].older) = from_newer;
}

void tq_slot_unassign(tq_cache *cache, int slot) {
    tq_frame_release(cache, cache->slots[slot].frame);
    cache->slots[slot].frame = TQ_TAG_EMPTY;
}

static void unlink_slot(tq_cache *cache, int index) {
    const tq_slot *slot = &cache->slots[index];
    tq_slot_unassign(cache, index);
    cache->due_count -= slot->due;
    relink(cache, slot, slot->newer, slot->older);
}

static void remove_slot(tq_cache *cache, int index) {
    unlink_slot(cache, index);
    const int last = --cache->slot_count;
    if (index != last) {
        cache->slots[index] = cache->slots[last];
        relink(cache, &cache->slots[index], index, index);
        set_tag(cache, cache->slots[index].cell, TQ_TAG_SLOT + index);
        tq_touch(cache, TQ_TABLE_SLOT_ROWS, index);
        memcpy(tq_slot_row(cache, TQ_KEYS, 0, index), tq_slot_row(cache, TQ_KEYS, 0, last), cache->layout.slot_bytes);
    }
}

int tq_window_add(tq_cache *cache, int cell) {
    const tq_tag old = cache->tags[cell];
    const int index = tq_tag_is_slot(old) ? old - TQ_TAG_SLOT : cache->slot_count++;
    if (tq_tag_is_slot(old)) {
        unlink_slot(cache, index);
    } else {
        tq_frame_release(cache, old);
    }
    cache->slot_peak = TQ_MAX(cache->slot_peak, cache->slot_count);
    cache->slots[index] = (tq_slot){.cell = cell, .older = cache->newest, .newer = TQ_NONE, .lineage = TQ_NONE};
    relink(cache, &cache->slots[index], index, index);
    set_tag(cache, cell, TQ_TAG_SLOT + index);
    return index;
}

void tq_cell_retag(tq_cache *cache, int cell, tq_tag tag) {
    const tq_tag old = cache->tags[cell];
    tq_frame_hold(cache, tag);
    if (tq_tag_is_slot(old)) {
        remove_slot(cache, old - TQ_TAG_SLOT);
    } else {
        tq_frame_release(cache, old);
    }
    set_tag(cache, cell, tag);
}

void tq_window_cancel_seal(tq_cache *cache) {
    for (int slot = 0; cache->due_count > 0 && slot < cache->slot_count; slot++) {
        cache->due_count -= cache->slots[slot].due;
        cache->slots[slot].due = false;
    }
}

void tq_window_trim(tq_cache *cache) {
    const int kept = TQ_MAX(cache->slot_count, cache->layout.window + TQ_FIRST_TOKENS);
    if (cache->slot_peak > kept + SPARE_SLOTS * TQ_MAX(1, cache->most_active)) {
        const size_t spare = (size_t)(cache->slot_peak - kept);
        tq_pages_discard(tq_slot_row(cache, TQ_KEYS, 0, kept), spare * cache->layout.slot_bytes);
        tq_pages_discard(cache->slots + kept, spare * sizeof *cache->slots);
        cache->slot_peak = kept;
    }
}
