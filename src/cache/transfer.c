#include "cache/transfer.h"

#include "cache/rows.h"

#include <stdlib.h>

static size_t scales_per_cell(const tq_cache *cache) {
    return (size_t)cache->layout.heads * tq_scales_per_head(cache);
}

tq_status tq_transfer_begin(tq_cache *cache, tq_transfer *transfer) {
    if (!cache || !transfer->rows || !tq_is_given_side(cache, transfer->side) || transfer->first_cell < 0 ||
        transfer->count < 0 || transfer->count > cache->layout.cells - transfer->first_cell) {
        return TQ_ERROR_ARGUMENT;
    }
    const size_t cells = (size_t)TQ_CLAMP(transfer->count, 1, TQ_TRANSFER_CELLS);
    transfer->scales = calloc(cells, scales_per_cell(cache));
    transfer->known = calloc(cells, sizeof *transfer->known);
    return transfer->scales && transfer->known ? tq_settle(cache) : TQ_ERROR_MEMORY;
}

void tq_transfer_end(tq_cache *cache, tq_transfer *transfer) {
    free(transfer->scales);
    free(transfer->known);
    // A host that moves scattered cells one by one is not worth a system call for each.
    if (cache && transfer->count >= TQ_CODE_BATCH) {
        tq_scratch_discard(cache);
    }
}

tq_transfer tq_transfer_part(const tq_cache *cache, const tq_transfer *transfer, int first, int end) {
    return (tq_transfer){
        .side = transfer->side,
        .first_cell = transfer->first_cell + first,
        .count = end - first,
        .rows = transfer->rows + (size_t)first * tq_row_length(cache, transfer->side),
        .scales = transfer->scales ? transfer->scales + (size_t)first * scales_per_cell(cache) : nullptr,
        .known = transfer->known ? transfer->known + first : nullptr,
    };
}

tq_transfer tq_transfer_window(const tq_cache *cache, const tq_transfer *transfer, int first, int most) {
    tq_transfer window = *transfer;
    window.first_cell += first;
    window.count = TQ_MIN(transfer->count - first, most);
    window.rows += (size_t)first * tq_row_length(cache, transfer->side);
    return window;
}

static tq_half *head_of(const tq_cache *cache, tq_side side, tq_side stored, int head, const tq_half *row) {
    const tq_row_part part = tq_row_part_of(cache, side, stored);
    return (tq_half *)row + (size_t)head * part.head_stride + part.offset;
}

void tq_give_head(const tq_cache *cache, tq_side side, tq_side stored, int head, float *floats, tq_half *row) {
    tq_row_rotate_back(cache, stored, floats);
    cache->engine->narrow(floats, head_of(cache, side, stored, head, row), tq_side_of(cache, stored)->size);
}

void tq_take_head(const tq_cache *cache, tq_side side, tq_side stored, int head, const tq_half *row, float *floats) {
    cache->engine->widen(head_of(cache, side, stored, head, row), floats, tq_side_of(cache, stored)->size);
    tq_row_rotate(cache, stored, floats);
}

static int scale_count(const tq_cache *cache, tq_side stored) {
    return stored == TQ_KEYS ? 1 + tq_bands(&cache->layout.keys) : 1;
}

static void read_scales(const tq_cache *cache, tq_side stored, int head, int cell, uint8_t *scales) {
    const uint8_t *tile = tq_tile(cache, stored, head, cell / TQ_TILE);
    for (int i = 0; i < scale_count(cache, stored); i++) {
        scales[tq_scales_offset(cache, stored, head) + (size_t)i] =
            stored == TQ_KEYS ? (uint8_t)tq_key_nibble((const uint32_t *)tile, i, cell % TQ_TILE)
                              : tile[cell % TQ_TILE];
    }
}

static void read_run(const tq_cache *cache, const tq_transfer *run, tq_side stored) {
    const size_t size = (size_t)tq_side_of(cache, stored)->size;
    for (int head = 0; head < cache->layout.heads; head++) {
        tq_rows_read_tile(cache, stored, head, run->first_cell, run->count, cache->scratch->rows);
        for (int i = 0; i < run->count; i++) {
            const tq_transfer one = tq_transfer_part(cache, run, i, i + 1);
            tq_give_head(cache, run->side, stored, head, cache->scratch->rows + (size_t)i * size, one.rows);
            if (one.scales && !tq_tiles_hold_rows(cache, stored)) {
                read_scales(cache, stored, head, one.first_cell, one.scales);
            }
        }
    }
}

static void store_run(const tq_cache *cache, const tq_transfer *run, tq_side stored) {
    const size_t size = (size_t)tq_side_of(cache, stored)->size;
    const bool as_rows = tq_tiles_hold_rows(cache, stored);
    const bool in_frame = stored == TQ_KEYS && !as_rows;
    uint8_t scales[TQ_CODE_BATCH][1 + TQ_MAX_BANDS];
    tq_code_batch batch = {
        .frame = tq_frame_of(cache, run->first_cell), .count = run->count, .scratch = cache->scratch};
    if (in_frame && batch.frame == TQ_TAG_EMPTY) {
        return;
    }
    const int shift = in_frame ? cache->frames[batch.frame].shift : 0;
    tq_turn back;
    if (shift != 0) {
        tq_turn_for(cache, (int)(0 - (uint32_t)shift), &back);
    }
    batch.known_scales = run->known && run->known[0] ? (const uint8_t (*)[1 + TQ_MAX_BANDS]) scales : nullptr;
    for (batch.head = 0; batch.head < cache->layout.heads; batch.head++) {
        for (int i = 0; i < run->count; i++) {
            const tq_transfer one = tq_transfer_part(cache, run, i, i + 1);
            float *row = cache->scratch->rows + (size_t)i * size;
            batch.cells[i] = one.first_cell;
            tq_take_head(cache, run->side, stored, batch.head, one.rows, row);
            if (one.scales) {
                memcpy(scales[i], one.scales + tq_scales_offset(cache, stored, batch.head),
                       (size_t)scale_count(cache, stored));
            }
            if (as_rows) {
                tq_row_store(cache, stored, row, tq_tile_row(cache, stored, batch.head, one.first_cell));
            } else if (shift != 0) {
                tq_turn_key(cache, &back, row);
            }
        }
        if (!as_rows) {
            cache->engine->encode(cache, stored, &batch);
        }
    }
}

// Cells that an engine can take at once: they share a tile and, for keys, a frame.
static bool goes_on(const tq_cache *cache, const tq_transfer *transfer, tq_side stored, int first, int next) {
    const int cell = transfer->first_cell + next;
    return next < TQ_MIN(transfer->count, first + TQ_CODE_BATCH) && cell % TQ_TILE != 0 &&
           tq_is_in_tile(cache, stored, cell) &&
           (!transfer->known || transfer->known[next] == transfer->known[first]) &&
           (stored == TQ_VALUES || tq_tag_of(cache, cell) == tq_tag_of(cache, cell - 1));
}

static void for_each_run(const tq_cache *cache, const tq_transfer *transfer,
                         void (*call)(const tq_cache *cache, const tq_transfer *run, tq_side stored)) {
    for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
        if (tq_row_part_of(cache, transfer->side, stored).size == 0) {
            continue;
        }
        for (int first = 0, end = 1; first < transfer->count; first = end++) {
            if (!tq_is_in_tile(cache, stored, transfer->first_cell + first)) {
                continue;
            }
            while (goes_on(cache, transfer, stored, first, end)) {
                end++;
            }
            const tq_transfer run = tq_transfer_part(cache, transfer, first, end);
            call(cache, &run, stored);
        }
    }
}

// The sides of a cell that are not in its tile.
static void read_slot(const tq_cache *cache, tq_side side, int cell, tq_half *row) {
    for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
        if (tq_row_part_of(cache, side, stored).size == 0 || tq_is_in_tile(cache, stored, cell)) {
            continue;
        }
        for (int head = 0; head < cache->layout.heads; head++) {
            float floats[TQ_MAX_HEAD_SIZE];
            tq_rows_read(cache, stored, head, cell, floats);
            tq_give_head(cache, side, stored, head, floats, row);
        }
    }
}

void tq_read_cells(const tq_cache *cache, const tq_transfer *transfer) {
    if (cache->mirror) {
        cache->engine->mirror->read(cache, transfer);
        return;
    }
    for_each_run(cache, transfer, read_run);
    for (int i = 0; i < transfer->count; i++) {
        read_slot(cache, transfer->side, transfer->first_cell + i, tq_transfer_part(cache, transfer, i, i + 1).rows);
    }
}

void tq_store_tiles(const tq_cache *cache, const tq_transfer *transfer) {
    if (cache->mirror) {
        cache->engine->mirror->store(cache, transfer);
    } else {
        for_each_run(cache, transfer, store_run);
    }
}

void tq_store_slot(const tq_cache *cache, tq_side side, int slot, const tq_half *row) {
    for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
        for (int head = 0; tq_row_part_of(cache, side, stored).size > 0 && head < cache->layout.heads; head++) {
            float floats[TQ_MAX_HEAD_SIZE];
            tq_take_head(cache, side, stored, head, row, floats);
            tq_row_store_in_slot(cache, stored, head, slot, floats);
        }
    }
}
