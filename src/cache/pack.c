#include "cache/pack.h"

#include "cache/mirror.h"
#include "cache/repeats.h"
#include "cache/rows.h"
#include "cache/window.h"

// Keys are coded frame by frame.
static void encode_slots(const tq_cache *cache, const int32_t *slots, int count, tq_side side, int head,
                         tq_coding *scratch) {
    const size_t size = (size_t)tq_side_of(cache, side)->size;
    tq_code_batch batch = {.head = head, .scratch = scratch};
    for (int i = 0; i < count; i++) {
        const tq_slot *entry = &cache->slots[slots[i]];
        if (!tq_slot_needs_packing(entry, side)) {
            continue;
        }
        if (batch.count == TQ_CODE_BATCH || (batch.count > 0 && side == TQ_KEYS && entry->frame != batch.frame)) {
            cache->engine->encode(cache, side, &batch);
            batch.count = 0;
        }
        batch.frame = entry->frame;
        tq_row_load(cache, side, tq_slot_row(cache, side, head, slots[i]), scratch->rows + (size_t)batch.count * size);
        batch.cells[batch.count++] = entry->cell;
    }
    if (batch.count > 0) {
        cache->engine->encode(cache, side, &batch);
    }
}

void tq_pack_part(const tq_cache *cache, const int32_t *slots, int count, tq_side side, int head, tq_coding *scratch) {
    if (!tq_tiles_hold_rows(cache, side)) {
        if (side == TQ_VALUES) {
            tq_dither_slots(cache, slots, count, head);
        }
        encode_slots(cache, slots, count, side, head, scratch);
        return;
    }
    for (int i = 0; i < count; i++) {
        if (tq_slot_needs_packing(&cache->slots[slots[i]], side)) {
            memcpy(tq_tile_row(cache, side, head, cache->slots[slots[i]].cell),
                   tq_slot_row(cache, side, head, slots[i]), tq_side_of(cache, side)->row_bytes);
        }
    }
}

void tq_pack_finish(tq_cache *cache, const int32_t *slots, int count) {
    // From the last slot down, so that none moves into a hole only to leave as well.
    for (int i = 0; i < count; i++) {
        cache->ranking[i] = (tq_ranked){-slots[i], slots[i]};
    }
    tq_sort_ranking(cache, count);
    for (int i = 0; i < count; i++) {
        const tq_slot *entry = &cache->slots[cache->ranking[i].index];
        tq_cell_retag(cache, entry->cell, entry->frame);
    }
    tq_window_trim(cache);
}

void tq_pack(tq_cache *cache, const int32_t *slots, int count) {
    if (count == 0) {
        return;
    }
    if (cache->mirror) {
        cache->engine->mirror->pack(cache, slots, count);
    } else {
        for (int head = 0; head < cache->layout.heads; head++) {
            tq_pack_part(cache, slots, count, TQ_KEYS, head, cache->scratch);
            tq_pack_part(cache, slots, count, TQ_VALUES, head, cache->scratch);
        }
    }
    tq_pack_finish(cache, slots, count);
}
