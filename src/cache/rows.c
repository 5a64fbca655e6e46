#include "cache/rows.h"

void tq_row_rotate(const tq_cache *cache, tq_side side, float *row) {
    if (!tq_rows_are_halves(cache, side)) {
        cache->engine->rotate(row, cache->layout.values.size, TQ_VALUE_SEED);
    }
}

void tq_row_rotate_back(const tq_cache *cache, tq_side side, float *row) {
    if (!tq_rows_are_halves(cache, side)) {
        cache->engine->rotate_back(row, cache->layout.values.size, TQ_VALUE_SEED);
    }
}

void tq_rows_read(const tq_cache *cache, tq_side side, int head, int cell, float *row) {
    const int slot = tq_slot_of(cache, cell);
    if (slot != TQ_NONE) {
        tq_row_load(cache, side, tq_slot_row(cache, side, head, slot), row);
    } else {
        tq_rows_read_tile(cache, side, head, cell, 1, row);
    }
}

void tq_rows_read_tile(const tq_cache *cache, tq_side side, int head, int first_cell, int count, float *rows) {
    const size_t size = (size_t)tq_side_of(cache, side)->size;
    const tq_tag tag = tq_tag_of(cache, first_cell);
    if (tq_tiles_hold_rows(cache, side)) {
        for (int i = 0; i < count; i++) {
            tq_row_load(cache, side, tq_tile_row(cache, side, head, first_cell + i), rows + (size_t)i * size);
        }
    } else if (side == TQ_KEYS && tag == TQ_TAG_EMPTY) {
        memset(rows, 0, (size_t)count * size * sizeof *rows);
    } else {
        cache->engine->decode(cache, side, head, first_cell, count, rows);
        if (side == TQ_KEYS && cache->frames[tag].shift != 0) {
            tq_turn turn;
            tq_turn_for(cache, cache->frames[tag].shift, &turn);
            for (int i = 0; i < count; i++) {
                tq_turn_key(cache, &turn, rows + (size_t)i * size);
            }
        }
    }
}
