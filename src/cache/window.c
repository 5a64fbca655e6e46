#include "cache/window.h"

#include "cache/frames.h"
#include "cache/mirror.h"
#include "system/runtime.h"

// Spare slots that stay committed, so that decoding makes no system calls.
enum { SPARE_SLOTS = TQ_SEAL_BATCH };

static void set_tag(tq_cache *cache, int cell, tq_tag tag) {
    if (cache->layout.tag_bytes == sizeof(tq_tag)) {
        ((tq_tag *)cache->tags)[cell] = tag;
    } else {
        ((uint16_t *)cache->tags)[cell] = (uint16_t)(tq_tag_is_slot(tag) ? tag - TQ_TAG_SLOT + TQ_SHORT_TAG_SLOT : tag);
    }
    tq_touch(cache, TQ_TABLE_TAGS, cell);
}

// Points the neighbours of a slot at other slots.
static void relink(tq_cache *cache, const tq_slot *slot, int from_older, int from_newer) {
    *(slot->older == TQ_NONE ? &cache->oldest : &cache->slots[slot->older].newer) = from_older;
    *(slot->newer == TQ_NONE ? &cache->newest : &cache->slots[slot->newer].older) = from_newer;
}

void tq_slot_assign(tq_cache *cache, int slot, tq_tag frame) {
    tq_frame_hold(cache, frame);
    tq_frame_release(cache, cache->slots[slot].frame);
    cache->slots[slot].frame = frame;
}

static void unlink_slot(tq_cache *cache, int index) {
    const tq_slot *slot = &cache->slots[index];
    tq_slot_assign(cache, index, TQ_TAG_EMPTY);
    relink(cache, slot, slot->newer, slot->older);
}

void tq_slot_copy_rows(const tq_cache *cache, int to, int from) {
    memcpy(tq_slot_row(cache, TQ_KEYS, 0, to), tq_slot_row(cache, TQ_KEYS, 0, from), cache->layout.slot_bytes);
}

void tq_slot_zero_rows(const tq_cache *cache, int slot) {
    memset(tq_slot_row(cache, TQ_KEYS, 0, slot), 0, cache->layout.slot_bytes);
    tq_touch_row(cache, slot, TQ_KEYS);
    tq_touch_row(cache, slot, TQ_VALUES);
}

static void remove_slot(tq_cache *cache, int index) {
    unlink_slot(cache, index);
    const int last = --cache->slot_count;
    if (index != last) {
        cache->slots[index] = cache->slots[last];
        relink(cache, &cache->slots[index], index, index);
        set_tag(cache, cache->slots[index].cell, TQ_TAG_SLOT + (tq_tag)index);
    }
    if (cache->mirror) {
        cache->engine->mirror->remove_row(cache, index, last);
    } else if (index != last) {
        tq_slot_copy_rows(cache, index, last);
    }
}

int tq_window_add(tq_cache *cache, int cell) {
    const tq_tag old = tq_tag_of(cache, cell);
    const int index = tq_tag_is_slot(old) ? tq_slot_of(cache, cell) : cache->slot_count++;
    if (tq_tag_is_slot(old)) {
        unlink_slot(cache, index);
    } else {
        tq_frame_release(cache, old);
    }
    cache->slot_peak = TQ_MAX(cache->slot_peak, cache->slot_count);
    cache->slots[index] = (tq_slot){.cell = cell, .older = cache->newest, .newer = TQ_NONE, .lineage = TQ_NONE};
    relink(cache, &cache->slots[index], index, index);
    set_tag(cache, cell, TQ_TAG_SLOT + (tq_tag)index);
    return index;
}

void tq_cell_retag(tq_cache *cache, int cell, tq_tag tag) {
    const tq_tag old = tq_tag_of(cache, cell);
    tq_frame_hold(cache, tag);
    if (tq_tag_is_slot(old)) {
        remove_slot(cache, tq_slot_of(cache, cell));
    } else {
        tq_frame_release(cache, old);
    }
    set_tag(cache, cell, tag);
}

void tq_window_cancel_seal(tq_cache *cache) {
    for (int i = 0; i < cache->due_count; i++) {
        cache->slots[cache->due[i]].due = false;
    }
    cache->due_count = 0;
}

bool tq_window_commit(const tq_cache *cache, int slots) {
    const int most = TQ_MIN(slots + 2 * TQ_LONGEST_RUN, cache->layout.slot_capacity);
    return tq_pages_commit(cache->slot_rows, (size_t)most * cache->layout.slot_bytes);
}

tq_status tq_window_reserve(tq_cache *cache, int count) {
    const tq_layout *layout = &cache->layout;
    const int slots = TQ_MIN(cache->slot_count + count, layout->cells);
    if (slots > layout->slots + TQ_MAX_BATCH) {
        return TQ_ERROR_LIMIT;
    }
    if (slots > layout->slots && !tq_window_commit(cache, slots)) {
        return TQ_ERROR_MEMORY;
    }
    return cache->mirror ? cache->engine->mirror->reserve(cache, slots) : TQ_OK;
}

void tq_window_trim(tq_cache *cache) {
    const int kept = TQ_MAX(cache->slot_count, cache->layout.window + TQ_FIRST_TOKENS);
    if (cache->slot_peak > kept + SPARE_SLOTS * TQ_MAX(1, cache->running)) {
        const size_t spare = (size_t)(cache->slot_peak - kept);
        tq_pages_discard(tq_slot_row(cache, TQ_KEYS, 0, kept), spare * cache->layout.slot_bytes);
        tq_pages_discard(cache->slots + kept, spare * sizeof *cache->slots);
        cache->slot_peak = kept;
    }
}
