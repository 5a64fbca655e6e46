#include "cache/transfer.h"

#include "cache/labels.h"
#include "cache/lineage.h"
#include "cache/mirror.h"
#include "cache/rows.h"
#include "cache/seal.h"
#include "cache/sinks.h"
#include "cache/window.h"

#include <stdlib.h>

enum { FOREIGN_ROWS_PER_SEAL = 256 };

// Checks a call's arguments. A mirror's transfer gets room for scales, which the caller frees.
static tq_status begin_transfer(tq_cache *cache, tq_transfer *transfer) {
    if (!cache || !transfer->rows || !tq_is_given_side(cache, transfer->side) || transfer->first_cell < 0 ||
        transfer->count < 0 || transfer->count > cache->layout.cells - transfer->first_cell) {
        return TQ_ERROR_ARGUMENT;
    }
    if (!cache->mirror) {
        return TQ_OK;
    }
    const size_t cells = (size_t)TQ_CLAMP(transfer->count, 1, TQ_MIRROR_CELLS);
    const size_t scale_bytes = cells * (size_t)cache->layout.heads * tq_scales_per_head(cache);
    transfer->scales = calloc(scale_bytes + cells * sizeof(bool), 1);
    transfer->known = transfer->scales ? (bool *)(transfer->scales + scale_bytes) : NULL;
    return transfer->scales ? tq_settle(cache, true) : TQ_ERROR_MEMORY;
}

static uint8_t *scales_of(const tq_cache *cache, const tq_transfer *transfer, int cell) {
    const size_t per_cell = (size_t)cache->layout.heads * tq_scales_per_head(cache);
    return transfer->scales ? transfer->scales + (size_t)(cell - transfer->first_cell) * per_cell : NULL;
}

static void move_past(const tq_cache *cache, tq_transfer *transfer) {
    transfer->first_cell += transfer->count;
    transfer->rows += (size_t)transfer->count * tq_row_length(cache, transfer->side);
    transfer->count = 0;
}

static void export_run(const tq_cache *cache, tq_side side, tq_side stored, int cell, int count, tq_half *rows) {
    const tq_row_part part = tq_row_part_of(cache, side, stored);
    float decoded[TQ_CODE_BATCH * TQ_MAX_HEAD_SIZE];
    for (int head = 0; part.size > 0 && head < cache->layout.heads; head++) {
        tq_rows_read(cache, stored, head, cell, count, decoded);
        for (int i = 0; i < count; i++) {
            float *row = decoded + (size_t)i * (size_t)part.size;
            tq_row_rotate_back(cache, stored, row);
            tq_half *halves = rows + (size_t)i * tq_row_length(cache, side) + (size_t)head * part.head_stride;
            cache->engine->narrow(row, halves + part.offset, part.size);
        }
    }
}

// Rows of one origin for consecutive cells that are all in the window or all outside it.
typedef struct {
    tq_side side;
    int first_cell;
    int count;
    tq_label label;
    const tq_half *rows;
} import_run;

static const tq_half *row_of(const tq_cache *cache, const import_run *run, int index) {
    return run->rows + (size_t)index * tq_row_length(cache, run->side);
}

static void store_run(const tq_cache *cache, const import_run *run, tq_side stored) {
    const tq_row_part part = tq_row_part_of(cache, run->side, stored);
    const tq_tag tag = cache->tags[run->first_cell];
    const bool as_rows = tq_tag_is_slot(tag) || tq_tiles_hold_rows(cache, stored);
    if (part.size == 0 || (!as_rows && stored == TQ_KEYS && tag == TQ_TAG_EMPTY)) {
        return;
    }
    const int shift = !as_rows && stored == TQ_KEYS ? cache->frames[tag].shift : 0;
    tq_turn back;
    if (shift != 0) {
        tq_turn_for(cache, -shift, &back);
    }
    float rows[TQ_CODE_BATCH * TQ_MAX_HEAD_SIZE];
    uint8_t scales[TQ_CODE_BATCH][1 + TQ_MAX_BANDS];
    tq_code_batch batch = {.frame = tag, .count = run->count, .rows = rows};
    for (batch.head = 0; batch.head < cache->layout.heads; batch.head++) {
        for (int i = 0; i < run->count; i++) {
            const int cell = batch.cells[i] = run->first_cell + i;
            const tq_half *halves = row_of(cache, run, i);
            float *row = rows + (size_t)i * (size_t)part.size;
            cache->engine->widen(halves + (size_t)batch.head * part.head_stride + part.offset, row, part.size);
            tq_row_rotate(cache, stored, row);
            if (tq_tag_is_slot(tag)) {
                tq_row_store(cache, stored, row,
                             tq_slot_row(cache, stored, batch.head, cache->tags[cell] - TQ_TAG_SLOT));
                tq_touch(cache, TQ_TABLE_SLOT_ROWS, cache->tags[cell] - TQ_TAG_SLOT);
            } else if (as_rows) {
                tq_row_store(cache, stored, row, tq_tile_row(cache, stored, batch.head, cell));
            } else if (shift != 0) {
                tq_turn_key(cache, &back, row);
            }
        }
        if (!as_rows) {
            for (int i = 0; run->label.from == TQ_FROM_SEALED && i < run->count; i++) {
                tq_label_scales(cache, run->side, stored, batch.head, row_of(cache, run, i), scales[i]);
                batch.known_scales = (const uint8_t(*)[1 + TQ_MAX_BANDS]) scales;
            }
            cache->engine->encode(cache, stored, &batch);
        }
    }
}

// Without labels.
static void read_rows(const tq_cache *cache, const tq_transfer *transfer) {
    if (cache->mirror) {
        cache->engine->mirror->read(cache, transfer);
    }
    for (int done = 0, run = 0; done < transfer->count; done += run) {
        const int cell = transfer->first_cell + done;
        run = tq_rows_run(cache, cell, TQ_MIN(transfer->count - done, TQ_CODE_BATCH));
        for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES && (!cache->mirror || tq_tag_is_slot(cache->tags[cell]));
             stored++) {
            export_run(cache, transfer->side, stored, cell, run,
                       transfer->rows + (size_t)done * tq_row_length(cache, transfer->side));
        }
    }
}

int tq_unseal(tq_cache *cache, int cell) {
    tq_half *rows[2] = {cache->passing_rows, cache->passing_rows + tq_row_length(cache, TQ_KEYS)};
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES && tq_is_given_side(cache, side); side++) {
        read_rows(cache, &(tq_transfer){.side = side, .first_cell = cell, .count = 1, .rows = rows[side]});
    }
    const int slot = tq_window_add(cache, cell);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES && tq_is_given_side(cache, side); side++) {
        const import_run run = {side, cell, 1, {TQ_FROM_WINDOW, 0}, rows[side]};
        store_run(cache, &run, TQ_KEYS);
        store_run(cache, &run, TQ_VALUES);
    }
    return slot;
}

tq_status tq_cache_export(tq_cache *cache, tq_side side, int32_t first_cell, int count, tq_half *rows) {
    tq_transfer part = {.side = side, .first_cell = first_cell, .count = count, .rows = rows};
    tq_status status = begin_transfer(cache, &part);
    if (status == TQ_OK) {
        cache->exports += side == TQ_KEYS;
    }
    for (; status == TQ_OK && part.first_cell < first_cell + count; move_past(cache, &part)) {
        part.count = TQ_MIN(first_cell + count - part.first_cell, cache->mirror ? TQ_MIRROR_CELLS : TQ_CODE_BATCH);
        read_rows(cache, &part);
        status = tq_mirror_status(cache);
        for (int cell = part.first_cell; status == TQ_OK && cell < part.first_cell + part.count; cell++) {
            tq_half *row = rows + (size_t)(cell - first_cell) * tq_row_length(cache, side);
            tq_label_write(cache, side, cell, scales_of(cache, &part, cell), row);
            if (side == TQ_KEYS && tq_tag_is_slot(cache->tags[cell])) {
                // The window takes the label's bits too, so that this cache and a restored one compute exactly alike.
                store_run(cache, &(import_run){side, cell, 1, {TQ_FROM_WINDOW, 0}, row}, TQ_KEYS);
            }
        }
    }
    free(part.scales);
    return status;
}

// A key decides where its cell lives; the value that follows goes there too.
static void place_keys(tq_cache *cache, const import_run *run) {
    const bool to_window = run->label.from == TQ_FROM_WINDOW || run->label.from == TQ_FROM_FOREIGN;
    if (to_window && cache->import_lineage == TQ_NONE) {
        cache->import_lineage = tq_lineage_unattributed(cache);
        cache->lineages[cache->import_lineage].restored = true;
    }
    for (int cell = run->first_cell; cell < run->first_cell + run->count; cell++) {
        cache->import_place = TQ_MIN(cache->import_place + 1, TQ_FIRST_TOKENS + 1);
        if (!to_window) {
            tq_cell_retag(cache, cell, (tq_tag)run->label.place);
            continue;
        }
        const int slot = tq_window_add(cache, cell);
        const int place = run->label.from == TQ_FROM_WINDOW ? run->label.place : cache->import_place;
        memset(tq_slot_row(cache, TQ_KEYS, 0, slot), 0, cache->layout.slot_bytes);
        cache->slots[slot].first = (uint8_t)(place <= TQ_FIRST_TOKENS ? place : 0);
        if (run->label.from == TQ_FROM_WINDOW && place == TQ_SINK_PLACE) {
            tq_sink_restore(&cache->slots[slot]);
        }
        cache->lineages[cache->import_lineage].restored &= run->label.from == TQ_FROM_WINDOW;
        tq_lineage_join(cache, slot, cache->import_lineage);
    }
}

static import_run next_run(const tq_cache *cache, tq_side side, int first_cell, int most, const tq_half *rows) {
    import_run run = {side, first_cell, 1, tq_label_read(cache, side, rows), rows};
    for (; run.count < TQ_MIN(most, TQ_CODE_BATCH); run.count++) {
        const tq_label label = tq_label_read(cache, side, rows + (size_t)run.count * tq_row_length(cache, side));
        const bool same_home = side == TQ_KEYS || tq_tag_is_slot(cache->tags[first_cell + run.count]) ==
                                                      tq_tag_is_slot(cache->tags[first_cell]);
        if (label.from != run.label.from || label.place != run.label.place || !same_home) {
            break;
        }
    }
    return run;
}

// A mirror takes its sealed cells later, many at a time.
static void add_run(const tq_cache *cache, const import_run *run, tq_transfer *part) {
    const bool for_mirror = cache->mirror && !tq_tag_is_slot(cache->tags[run->first_cell]);
    for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
        if (!for_mirror) {
            store_run(cache, run, stored);
        }
        for (int i = 0; for_mirror && tq_row_part_of(cache, run->side, stored).size > 0 && i < run->count; i++) {
            // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): begin_transfer allocates it for a mirror
            const bool known = part->known[part->count + i] = run->label.from == TQ_FROM_SEALED;
            for (int head = 0; known && head < cache->layout.heads; head++) {
                tq_label_scales(cache, run->side, stored, head, row_of(cache, run, i),
                                scales_of(cache, part, run->first_cell + i) + tq_scales_offset(cache, stored, head));
            }
        }
    }
    part->count += run->count;
}

tq_status tq_cache_import(tq_cache *cache, tq_side side, int32_t first_cell, int count, const tq_half *rows) {
    tq_transfer part = {.side = side, .first_cell = first_cell, .count = count, .rows = (tq_half *)rows};
    tq_status status = begin_transfer(cache, &part);
    if (status == TQ_OK) {
        tq_window_cancel_seal(cache);
    }
    part.count = 0;
    for (int done = 0, foreign = 0; status == TQ_OK && done < count;) {
        const import_run run =
            next_run(cache, side, first_cell + done, count - done, rows + (size_t)done * tq_row_length(cache, side));
        const bool fits = side == TQ_VALUES || tq_window_has_room(cache, run.count);
        if (fits && side == TQ_KEYS) {
            place_keys(cache, &run);
            foreign += run.label.from == TQ_FROM_FOREIGN ? run.count : 0;
        }
        if (fits) {
            add_run(cache, &run, &part);
            done += run.count;
        }
        const bool seals = foreign >= FOREIGN_ROWS_PER_SEAL || (foreign > 0 && done == count);
        if (cache->mirror && (seals || !fits || done == count || part.count > TQ_MIRROR_CELLS - TQ_CODE_BATCH)) {
            cache->engine->mirror->store(cache, &part);
            move_past(cache, &part);
        }
        if (seals) {
            tq_seal_now(cache, cache->layout.shared > 0);
            foreign = 0;
        }
        status = fits ? tq_mirror_status(cache) : TQ_ERROR_LIMIT;
    }
    if (status == TQ_OK && side == TQ_VALUES) {
        tq_import_end(cache);
    }
    free(part.scales);
    return status;
}
