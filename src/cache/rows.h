// One head of one cell as floats. Values are in their stored form: rotated, unless the side is f16.
#pragma once

#include "cache/mirror.h"

static inline bool tq_tiles_hold_rows(const tq_cache *cache, tq_side side) {
    const tq_format format = tq_side_of(cache, side)->format;
    return format == TQ_HALVES || (side == TQ_VALUES && format == TQ_BYTES);
}

static inline bool tq_rows_are_halves(const tq_cache *cache, tq_side side) {
    return side == TQ_KEYS || cache->layout.values.format == TQ_HALVES;
}

static inline void tq_row_load(const tq_cache *cache, tq_side side, const uint8_t *stored, float *row) {
    if (tq_rows_are_halves(cache, side)) {
        cache->engine->widen((const tq_half *)stored, row, tq_side_of(cache, side)->size);
    } else {
        cache->engine->load_bytes(stored, row, tq_side_of(cache, side)->size);
    }
}

static inline void tq_row_store(const tq_cache *cache, tq_side side, const float *row, uint8_t *stored) {
    if (tq_rows_are_halves(cache, side)) {
        cache->engine->narrow(row, (tq_half *)stored, tq_side_of(cache, side)->size);
    } else {
        cache->engine->store_bytes(row, stored, tq_side_of(cache, side)->size);
    }
}

static inline void tq_row_store_in_slot(const tq_cache *cache, tq_side side, int head, int slot, const float *row) {
    uint8_t *stored = tq_slot_row(cache, side, head, slot);
    tq_row_store(cache, side, row, stored);
    const int labelled =
        side == TQ_KEYS ? tq_labelled_channels(cache->layout.shared, cache->layout.keys.size, head) : 0;
    for (int i = 0; i < labelled; i++) {
        ((tq_half *)stored)[i] &= (tq_half)~1U;
    }
    tq_touch_row(cache, slot, side);
}

// Whether callers read and write this side. They never give values that are part of the keys.
static inline bool tq_is_given_side(const tq_cache *cache, tq_side side) {
    return side == TQ_KEYS || (side == TQ_VALUES && cache->layout.shared == 0);
}

// Where a stored side lies in the rows that callers give for a side. Its size is 0 if it is not in them.
typedef struct {
    int size;
    size_t offset;
    size_t head_stride;
} tq_row_part;

static inline tq_row_part tq_row_part_of(const tq_cache *cache, tq_side given, tq_side stored) {
    const tq_layout *layout = &cache->layout;
    const int head_size = given == TQ_KEYS ? layout->shared + layout->keys.size : layout->values.size;
    const bool present = given == stored || (given == TQ_KEYS && layout->shared > 0);
    return (tq_row_part){
        .size = present ? tq_side_of(cache, stored)->size : 0,
        .offset = stored == TQ_KEYS ? (size_t)layout->shared : 0,
        .head_stride = (size_t)head_size,
    };
}

// Of the rows that callers give for a side.
static inline size_t tq_row_length(const tq_cache *cache, tq_side side) {
    return (size_t)cache->layout.heads * tq_row_part_of(cache, side, side).head_stride;
}

// Whether a side of a cell is read from its tile in an export, and goes there in an import.
static inline bool tq_is_in_tile(const tq_cache *cache, tq_side stored, int cell) {
    const int slot = tq_slot_of(cache, cell);
    return slot == TQ_NONE || !tq_slot_needs_packing(&cache->slots[slot], stored);
}

// A value's way into its stored form, and back. Neither changes a key.
void tq_row_rotate(const tq_cache *cache, tq_side side, float *row);
void tq_row_rotate_back(const tq_cache *cache, tq_side side, float *row);

// On a CPU, reads a cell as attention sees it. Keys come out at their present positions.
void tq_rows_read(const tq_cache *cache, tq_side side, int head, int cell, float *row);

// The same from the tile, even for a cell in the window, for cells that share a tile and, for keys, a tag.
void tq_rows_read_tile(const tq_cache *cache, tq_side side, int head, int first_cell, int count, float *rows);

// Room for a row of keys as callers give it.
static inline tq_half *tq_passing_row(const tq_cache *cache) {
    return (tq_half *)(cache->scratch + 1);
}
