// A cache's life, and the way new rows enter it.
#include "cache/import.h"
#include "cache/lineage.h"
#include "cache/mirror.h"
#include "cache/rows.h"
#include "cache/window.h"
#include "system/runtime.h"

#include <limits.h>
#include <stdlib.h>

typedef struct {
    void **start;
    size_t bytes;
    void *(*take)(size_t bytes); // tq_pages_allocate if a full cache uses all of it
} region;

enum { REGIONS = 17, LARGEST_PAGE = 1 << 16 };

static size_t scratch_bytes(const tq_cache *cache) {
    const size_t bytes = sizeof *cache->scratch + tq_row_length(cache, TQ_KEYS) * sizeof(tq_half);
    return TQ_CEIL_DIV(bytes, LARGEST_PAGE) * LARGEST_PAGE;
}

void tq_scratch_discard(const tq_cache *cache) {
    tq_pages_discard(cache->scratch, scratch_bytes(cache));
}

static void list_regions(tq_cache *cache, region regions[REGIONS]) {
    const tq_layout *layout = &cache->layout;
    const size_t tiles = cache->engine->mirror ? 0 : (size_t)layout->heads * (size_t)layout->tiles;
    const size_t slots = (size_t)layout->slot_capacity;
    const size_t lineages = 2 * slots + 1; // those that a claim has emptied stay until their step is observed
    const size_t frames = 1 + (size_t)layout->frames;
    const size_t bases = (size_t)layout->bases;
    const region list[REGIONS] = {
        {(void **)&cache->tiles[TQ_KEYS], tiles * layout->keys.tile_bytes, tq_pages_allocate},
        {(void **)&cache->tiles[TQ_VALUES], tiles * layout->values.tile_bytes, tq_pages_allocate},
        {&cache->tags, (size_t)layout->tiles * TQ_TILE * (size_t)layout->tag_bytes, tq_pages_allocate},
        {(void **)&cache->slots, slots * sizeof(tq_slot), tq_pages_reserve},
        {(void **)&cache->slot_rows, slots * layout->slot_bytes, tq_pages_set_aside},
        {(void **)&cache->due, slots * sizeof *cache->due, tq_pages_reserve},
        {(void **)&cache->lineages, lineages * sizeof(tq_lineage), tq_pages_reserve},
        {(void **)&cache->statistics, (size_t)layout->statistics * tq_statistics_bytes(layout), tq_pages_reserve},
        {(void **)&cache->owners, (size_t)layout->statistics * sizeof *cache->owners, tq_pages_reserve},
        {(void **)&cache->fitted, tq_statistics_bytes(layout), tq_pages_reserve},
        {(void **)&cache->samples, TQ_MAX_SAMPLES * sizeof(tq_sample), tq_pages_reserve},
        {(void **)&cache->ranking, TQ_MAX(lineages, frames + bases) * sizeof(tq_ranked), tq_pages_reserve},
        {(void **)&cache->frames, frames * sizeof(tq_frame), tq_pages_reserve},
        {(void **)&cache->frame_data, frames * layout->frame_bytes, tq_pages_reserve},
        {(void **)&cache->bases, bases * sizeof(tq_basis_use), tq_pages_reserve},
        {(void **)&cache->basis_data, bases * layout->basis_bytes, tq_pages_reserve},
        {(void **)&cache->scratch, scratch_bytes(cache), tq_pages_reserve},
    };
    memcpy(regions, list, sizeof list);
}

tq_status tq_cache_create(const tq_config *config, tq_cache **cache) {
    return tq_cache_create_for(config, TQ_USUAL_SEQUENCES, cache);
}

tq_status tq_cache_create_for(const tq_config *config, int sequences, tq_cache **cache) {
    return config ? tq_cache_create_on(tq_engine_find(config->engine), config, sequences, cache) : TQ_ERROR_ARGUMENT;
}

tq_status tq_cache_create_on(const tq_engine *engine, const tq_config *config, int sequences, tq_cache **cache) {
    tq_layout layout;
    tq_status status = cache ? tq_layout_plan(config, sequences, &layout) : TQ_ERROR_ARGUMENT;
    if (status != TQ_OK) {
        return status;
    }
    tq_cache *made = engine ? malloc(sizeof *made) : nullptr;
    if (!made) {
        return engine ? TQ_ERROR_MEMORY : TQ_ERROR_ENGINE;
    }
    *made = (tq_cache){
        .layout = layout,
        .engine = engine,
        .dense_values = config->dense_values,
        .oldest = TQ_NONE,
        .newest = TQ_NONE,
        .frame_end = 1,
        .frame_search = 1,
        .export_end = INT_MAX,
        .import.lineage = TQ_NONE,
    };
    region regions[REGIONS];
    list_regions(made, regions);
    for (int i = 0; i < REGIONS; i++) {
        *regions[i].start = regions[i].take(regions[i].bytes);
        status = *regions[i].start ? status : TQ_ERROR_MEMORY;
    }
    if (status == TQ_OK && !tq_window_commit(made, layout.slots)) {
        status = TQ_ERROR_MEMORY;
    }
    status = status == TQ_OK && engine->mirror ? engine->mirror->create(made) : status;
    if (status != TQ_OK) {
        tq_cache_destroy(made);
        return status;
    }
    *cache = made;
    return TQ_OK;
}

void tq_cache_destroy(tq_cache *cache) {
    if (!cache) {
        return;
    }
    if (cache->mirror) {
        cache->engine->mirror->destroy(cache);
    }
    tq_import_end(cache);
    region regions[REGIONS];
    list_regions(cache, regions);
    for (int i = 0; i < REGIONS; i++) {
        tq_pages_free(*regions[i].start, regions[i].bytes);
    }
    free(cache->frequencies);
    free(cache);
}

void tq_cache_clear(tq_cache *cache) {
    if (!cache) {
        return;
    }
    if (cache->mirror) {
        cache->engine->mirror->clear(cache);
    }
    tq_import_end(cache);
    tq_window_cancel_seal(cache);
    for (int cell = cache->layout.cells - 1; cell >= 0; cell--) {
        if (tq_tag_of(cache, cell) != TQ_TAG_EMPTY) {
            tq_cell_retag(cache, cell, TQ_TAG_EMPTY);
        }
    }
    cache->running = 0;
    tq_window_trim(cache);
    tq_lineages_count(cache);
    region regions[REGIONS];
    list_regions(cache, regions);
    for (int i = 0; i < REGIONS; i++) {
        if (regions[i].take == tq_pages_allocate) {
            tq_pages_discard(*regions[i].start, regions[i].bytes);
        }
    }
}

tq_status tq_window_claim(tq_cache *cache, const int32_t *cells, int count) {
    if (!cache || !cells || count < 0) {
        return TQ_ERROR_ARGUMENT;
    }
    if (count > TQ_MAX_BATCH) {
        return TQ_ERROR_LIMIT;
    }
    tq_status status = tq_settle(cache);
    if (status != TQ_OK) {
        return status;
    }
    int new_slots = 0;
    for (int i = 0; i < count; i++) {
        if (cells[i] < 0 || cells[i] >= cache->layout.cells) {
            return TQ_ERROR_ARGUMENT;
        }
        new_slots += tq_slot_of(cache, cells[i]) == TQ_NONE;
    }
    tq_import_end(cache);
    tq_window_cancel_seal(cache);
    status = tq_window_reserve(cache, new_slots);
    if (status != TQ_OK) {
        return status;
    }
    for (int i = 0; i < count; i++) {
        tq_window_add(cache, cells[i]);
    }
    cache->clock += count;
    cache->export_end = INT_MAX;
    return TQ_OK;
}

tq_status tq_cache_claim(tq_cache *cache, const int32_t *cells, int count) {
    const tq_status status = tq_window_claim(cache, cells, count);
    for (int i = 0; status == TQ_OK && i < count; i++) {
        tq_slot_zero_rows(cache, tq_slot_of(cache, cells[i]));
    }
    return status;
}

tq_status tq_cache_write(tq_cache *cache, tq_side side, int32_t cell, const float *row) {
    if (!cache || !row || cell < 0 || cell >= cache->layout.cells || !tq_is_given_side(cache, side)) {
        return TQ_ERROR_ARGUMENT;
    }
    const int slot = tq_slot_of(cache, cell);
    if (slot == TQ_NONE || cache->slots[slot].lineage != TQ_NONE) {
        return TQ_ERROR_ARGUMENT;
    }
    for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
        const tq_row_part part = tq_row_part_of(cache, side, stored);
        for (int head = 0; part.size > 0 && head < cache->layout.heads; head++) {
            float channels[TQ_MAX_HEAD_SIZE];
            memcpy(channels, row + (size_t)head * part.head_stride + part.offset, (size_t)part.size * sizeof *row);
            tq_row_rotate(cache, stored, channels);
            tq_row_store_in_slot(cache, stored, head, slot, channels);
        }
    }
    return TQ_OK;
}

static int by_rank(const void *left, const void *right) {
    const tq_ranked *a = left;
    const tq_ranked *b = right;
    if (a->rank != b->rank) {
        return a->rank < b->rank ? -1 : 1;
    }
    return a->index - b->index;
}

void tq_sort_ranking(const tq_cache *cache, int count) {
    qsort(cache->ranking, (size_t)count, sizeof *cache->ranking, by_rank);
}
