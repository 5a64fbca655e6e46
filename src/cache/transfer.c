// Export and import as f16 rows.
//
// Coding a decoded row afresh would add error at every round trip. So the lowest mantissa bits of an exported row say
// where it was: 15 bits of its cell's tag, 25 bits that check them, and then, for a sealed cell, each head's scales.
// With its old frame and scales, the search finds the old codes. Any other row is foreign and enters like a new token.
#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/rows.h"
#include "cache/seal.h"
#include "cache/sinks.h"
#include "cache/window.h"

enum { PLACE_BITS = 15, SINK_PLACE = TQ_FIRST_TOKENS + 1, FOREIGN_ROWS_PER_SEAL = 256 };

typedef enum { FOREIGN, ZERO, WINDOW, SEALED } origin;

typedef struct {
    origin from;
    int place; // a sealed key's frame, or a window row's place among the first tokens, or SINK_PLACE
} row_label;

static size_t row_length(const tq_cache *cache, tq_side side) {
    return (size_t)cache->layout.heads * tq_row_part_of(cache, side, side).head_stride;
}

static int scale_count(const tq_cache *cache, tq_side stored) {
    return tq_tiles_hold_rows(cache, stored) ? 0 : stored == TQ_KEYS ? 1 + tq_bands(&cache->layout.keys) : 1;
}

static int scale_bits(tq_side stored) {
    return stored == TQ_KEYS ? 4 : 8;
}

// Where the scales of a head start among a row's lowest bits. For `head` == heads, where that side's scales end.
static size_t scales_position(const tq_cache *cache, tq_side side, tq_side stored, int head) {
    const int keys_before = side == TQ_KEYS ? (stored == TQ_KEYS ? head : cache->layout.heads) : 0;
    const int values_before = stored == TQ_VALUES ? head : 0;
    return PLACE_BITS + TQ_CHECK_BITS + (size_t)(keys_before * scale_count(cache, TQ_KEYS) * scale_bits(TQ_KEYS)) +
           (size_t)(values_before * scale_count(cache, TQ_VALUES) * scale_bits(TQ_VALUES));
}

static bool rows_have_labels(const tq_cache *cache, tq_side side) {
    const tq_side last = side == TQ_VALUES || cache->layout.shared ? TQ_VALUES : TQ_KEYS;
    return scales_position(cache, side, last, cache->layout.heads) <= row_length(cache, side) &&
           (side == TQ_KEYS || cache->layout.values.format == TQ_PLANES);
}

// The check of labels that name no frame. It differs between layouts whose scales mean different things.
static uint32_t layout_check(const tq_cache *cache) {
    const tq_side_layout *values = &cache->layout.values;
    return (uint32_t)(tq_mix((uint64_t)values->planes << 16 | (uint64_t)values->size) >> (64 - TQ_CHECK_BITS));
}

static void put_bits(tq_half *row, uint32_t bits, int count) {
    for (int i = 0; i < count; i++) {
        const bool finite = (row[i] & TQ_HALF_EXPONENT) != TQ_HALF_EXPONENT;
        row[i] = finite ? (tq_half)((row[i] & ~1U) | (bits >> i & 1)) : row[i];
    }
}

// Four at a time: the product gathers the lowest bit of each half into its top bits.
static uint32_t get_bits(const tq_half *row, int count) {
    uint32_t bits = 0;
    int i = 0;
    for (uint64_t four; i + 4 <= count; i += 4) {
        memcpy(&four, row + i, sizeof four);
        bits |= (uint32_t)((four & 0x0001000100010001) * 0x1000200040008000 >> 60) << i;
    }
    for (; i < count; i++) {
        bits |= (row[i] & 1U) << i;
    }
    return bits;
}

static void put_scales(const tq_cache *cache, tq_side side, tq_side stored, int cell, tq_half *row) {
    for (int head = 0; head < cache->layout.heads; head++) {
        const uint8_t *tile = tq_tile(cache, stored, head, cell / TQ_TILE);
        tq_half *bits = row + scales_position(cache, side, stored, head);
        for (int i = 0; i < scale_count(cache, stored); i++, bits += scale_bits(stored)) {
            const int token = cell % TQ_TILE;
            const int scale = stored == TQ_KEYS ? tq_key_nibble((const uint32_t *)tile, i, token) : tile[token];
            put_bits(bits, (uint32_t)scale, scale_bits(stored));
        }
    }
}

static void put_label(tq_cache *cache, tq_side side, int cell, tq_half *row) {
    const tq_tag tag = cache->tags[cell];
    const bool in_window = tq_tag_is_slot(tag);
    if (tag == TQ_TAG_EMPTY || (in_window && side == TQ_VALUES)) {
        return;
    }
    const bool has_frame = side == TQ_KEYS && !in_window && tq_has_frames(&cache->layout);
    const tq_slot *slot = in_window ? &cache->slots[tag - TQ_TAG_SLOT] : NULL;
    const uint32_t place = slot ? TQ_TAG_SLOT + (slot->rating > 0 ? SINK_PLACE : slot->first) : has_frame ? tag : 0;
    put_bits(row, place, PLACE_BITS);
    put_bits(row + PLACE_BITS, has_frame ? tq_frame_export(cache, tag) : layout_check(cache), TQ_CHECK_BITS);
    for (tq_side stored = TQ_KEYS; !in_window && stored <= TQ_VALUES; stored++) {
        if (tq_row_part_of(cache, side, stored).size > 0) {
            put_scales(cache, side, stored, cell, row);
        }
    }
}

static row_label get_label(const tq_cache *cache, tq_side side, const tq_half *row) {
    if (rows_have_labels(cache, side)) {
        const uint32_t place = get_bits(row, PLACE_BITS);
        const uint32_t check = get_bits(row + PLACE_BITS, TQ_CHECK_BITS);
        const bool has_frames = side == TQ_KEYS && tq_has_frames(&cache->layout);
        if (check == layout_check(cache) && place >= TQ_TAG_SLOT && place <= TQ_TAG_SLOT + SINK_PLACE) {
            return (row_label){WINDOW, (int)place - TQ_TAG_SLOT};
        }
        if (has_frames ? tq_frame_is_exported(cache, place, check) : check == layout_check(cache) && place == 0) {
            return (row_label){SEALED, has_frames ? (int)place : TQ_TAG_PLAIN};
        }
    }
    for (size_t i = 0; i < row_length(cache, side); i++) {
        if (row[i] != 0) {
            return (row_label){FOREIGN, 0};
        }
    }
    return (row_label){ZERO, TQ_TAG_EMPTY};
}

static tq_status check_range(const tq_cache *cache, tq_side side, int first_cell, int count, const tq_half *rows) {
    const bool valid = cache && rows && tq_is_given_side(cache, side) && first_cell >= 0 && count >= 0 &&
                       count <= cache->layout.cells - first_cell;
    return valid ? TQ_OK : TQ_ERROR_ARGUMENT;
}

static void export_run(const tq_cache *cache, tq_side side, tq_side stored, int cell, int count, tq_half *rows) {
    const tq_row_part part = tq_row_part_of(cache, side, stored);
    float decoded[TQ_CODE_BATCH * TQ_MAX_HEAD_SIZE];
    for (int head = 0; part.size > 0 && head < cache->layout.heads; head++) {
        tq_rows_read(cache, stored, head, cell, count, decoded);
        for (int i = 0; i < count; i++) {
            float *row = decoded + (size_t)i * (size_t)part.size;
            tq_row_rotate_back(cache, stored, row);
            tq_half *halves = rows + (size_t)i * row_length(cache, side) + (size_t)head * part.head_stride;
            cache->engine->narrow(row, halves + part.offset, part.size);
        }
    }
}

// Rows of one origin for consecutive cells that are all in the window or all outside it.
typedef struct {
    tq_side side;
    int first_cell;
    int count;
    row_label label;
    const tq_half *rows;
} import_run;

static void get_scales(const tq_cache *cache, const import_run *run, tq_side stored, int head,
                       uint8_t scales[][1 + TQ_MAX_BANDS]) {
    for (int i = 0; i < run->count; i++) {
        const tq_half *bits = run->rows + (size_t)i * row_length(cache, run->side);
        bits += scales_position(cache, run->side, stored, head);
        for (int k = 0; k < scale_count(cache, stored); k++, bits += scale_bits(stored)) {
            scales[i][k] = (uint8_t)get_bits(bits, scale_bits(stored));
        }
    }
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
            const tq_half *halves = run->rows + (size_t)i * row_length(cache, run->side);
            float *row = rows + (size_t)i * (size_t)part.size;
            cache->engine->widen(halves + (size_t)batch.head * part.head_stride + part.offset, row, part.size);
            tq_row_rotate(cache, stored, row);
            if (tq_tag_is_slot(tag)) {
                tq_row_store(cache, stored, row,
                             tq_slot_row(cache, stored, batch.head, cache->tags[cell] - TQ_TAG_SLOT));
            } else if (as_rows) {
                tq_row_store(cache, stored, row, tq_tile_row(cache, stored, batch.head, cell));
            } else if (shift != 0) {
                tq_turn_key(cache, &back, row);
            }
        }
        if (!as_rows) {
            if (run->label.from == SEALED) {
                get_scales(cache, run, stored, batch.head, scales);
                batch.known_scales = (const uint8_t(*)[1 + TQ_MAX_BANDS]) scales;
            }
            cache->engine->encode(cache, stored, &batch);
        }
    }
}

tq_status tq_cache_export(tq_cache *cache, tq_side side, int32_t first_cell, int count, tq_half *rows) {
    const tq_status status = check_range(cache, side, first_cell, count, rows);
    if (status != TQ_OK) {
        return status;
    }
    cache->exports += side == TQ_KEYS;
    for (int done = 0; done < count;) {
        const int run = tq_rows_run(cache, first_cell + done, TQ_MIN(count - done, TQ_CODE_BATCH));
        tq_half *run_rows = rows + (size_t)done * row_length(cache, side);
        export_run(cache, side, TQ_KEYS, first_cell + done, run, run_rows);
        export_run(cache, side, TQ_VALUES, first_cell + done, run, run_rows);
        for (int i = 0; i < run && rows_have_labels(cache, side); i++) {
            put_label(cache, side, first_cell + done + i, run_rows + (size_t)i * row_length(cache, side));
        }
        if (side == TQ_KEYS && tq_tag_is_slot(cache->tags[first_cell + done])) {
            // The window takes the label's bits too, so that this cache and a restored one compute exactly alike.
            store_run(cache, &(import_run){side, first_cell + done, run, {WINDOW, 0}, run_rows}, TQ_KEYS);
        }
        done += run;
    }
    return TQ_OK;
}

// A key decides where its cell lives; the value that follows goes there too.
static void place_keys(tq_cache *cache, const import_run *run) {
    const bool to_window = run->label.from == WINDOW || run->label.from == FOREIGN;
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
        const int place = run->label.from == WINDOW ? run->label.place : cache->import_place;
        memset(tq_slot_row(cache, TQ_KEYS, 0, slot), 0, cache->layout.slot_bytes);
        cache->slots[slot].first = (uint8_t)(place <= TQ_FIRST_TOKENS ? place : 0);
        if (run->label.from == WINDOW && place == SINK_PLACE) {
            tq_sink_restore(&cache->slots[slot]);
        }
        cache->lineages[cache->import_lineage].restored &= run->label.from == WINDOW;
        tq_lineage_join(cache, slot, cache->import_lineage);
    }
}

static import_run next_run(const tq_cache *cache, tq_side side, int first_cell, int most, const tq_half *rows) {
    import_run run = {side, first_cell, 1, get_label(cache, side, rows), rows};
    for (; run.count < TQ_MIN(most, TQ_CODE_BATCH); run.count++) {
        const row_label label = get_label(cache, side, rows + (size_t)run.count * row_length(cache, side));
        const bool same_home = side == TQ_KEYS || tq_tag_is_slot(cache->tags[first_cell + run.count]) ==
                                                      tq_tag_is_slot(cache->tags[first_cell]);
        if (label.from != run.label.from || label.place != run.label.place || !same_home) {
            break;
        }
    }
    return run;
}

tq_status tq_cache_import(tq_cache *cache, tq_side side, int32_t first_cell, int count, const tq_half *rows) {
    const tq_status status = check_range(cache, side, first_cell, count, rows);
    if (status != TQ_OK) {
        return status;
    }
    tq_window_cancel_seal(cache);
    int foreign = 0;
    for (int done = 0; done < count;) {
        const import_run run =
            next_run(cache, side, first_cell + done, count - done, rows + (size_t)done * row_length(cache, side));
        if (side == TQ_KEYS) {
            if (!tq_window_has_room(cache, run.count)) {
                return TQ_ERROR_LIMIT;
            }
            place_keys(cache, &run);
            foreign += run.label.from == FOREIGN ? run.count : 0;
        }
        store_run(cache, &run, TQ_KEYS);
        store_run(cache, &run, TQ_VALUES);
        done += run.count;
        if (foreign >= FOREIGN_ROWS_PER_SEAL || (foreign > 0 && done == count)) {
            tq_seal_now(cache, cache->layout.shared > 0);
            foreign = 0;
        }
    }
    if (side == TQ_VALUES) {
        tq_import_end(cache);
    }
    return TQ_OK;
}
