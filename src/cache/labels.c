#include "cache/labels.h"

#include "cache/frames.h"
#include "cache/mirror.h"
#include "cache/rows.h"

enum { PLACE_BITS = 15 };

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
    return scales_position(cache, side, last, cache->layout.heads) <= tq_row_length(cache, side) &&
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

static int scale_in_tile(const tq_cache *cache, tq_side stored, int head, int cell, int index) {
    const uint8_t *tile = tq_tile(cache, stored, head, cell / TQ_TILE);
    return stored == TQ_KEYS ? tq_key_nibble((const uint32_t *)tile, index, cell % TQ_TILE) : tile[cell % TQ_TILE];
}

static void put_scales(const tq_cache *cache, tq_side side, tq_side stored, int cell, const uint8_t *scales,
                       tq_half *row) {
    for (int head = 0; head < cache->layout.heads; head++) {
        tq_half *bits = row + scales_position(cache, side, stored, head);
        for (int i = 0; i < scale_count(cache, stored); i++, bits += scale_bits(stored)) {
            const int scale = scales ? scales[tq_scales_offset(cache, stored, head) + (size_t)i]
                                     : scale_in_tile(cache, stored, head, cell, i);
            put_bits(bits, (uint32_t)scale, scale_bits(stored));
        }
    }
}

void tq_label_write(tq_cache *cache, tq_side side, int cell, const uint8_t *scales, tq_half *row) {
    const tq_tag tag = cache->tags[cell];
    const bool in_window = tq_tag_is_slot(tag);
    if (tag == TQ_TAG_EMPTY || (in_window && side == TQ_VALUES) || !rows_have_labels(cache, side)) {
        return;
    }
    const bool has_frame = side == TQ_KEYS && !in_window && tq_has_frames(&cache->layout);
    const tq_slot *slot = in_window ? &cache->slots[tag - TQ_TAG_SLOT] : NULL;
    const uint32_t place = slot ? TQ_TAG_SLOT + (slot->rating > 0 ? TQ_SINK_PLACE : slot->first) : has_frame ? tag : 0;
    put_bits(row, place, PLACE_BITS);
    put_bits(row + PLACE_BITS, has_frame ? tq_frame_export(cache, tag) : layout_check(cache), TQ_CHECK_BITS);
    for (tq_side stored = TQ_KEYS; !in_window && stored <= TQ_VALUES; stored++) {
        if (tq_row_part_of(cache, side, stored).size > 0) {
            put_scales(cache, side, stored, cell, scales, row);
        }
    }
}

tq_label tq_label_read(const tq_cache *cache, tq_side side, const tq_half *row) {
    if (rows_have_labels(cache, side)) {
        const uint32_t place = get_bits(row, PLACE_BITS);
        const uint32_t check = get_bits(row + PLACE_BITS, TQ_CHECK_BITS);
        const bool has_frames = side == TQ_KEYS && tq_has_frames(&cache->layout);
        if (check == layout_check(cache) && place >= TQ_TAG_SLOT && place <= TQ_TAG_SLOT + TQ_SINK_PLACE) {
            return (tq_label){TQ_FROM_WINDOW, (int)place - TQ_TAG_SLOT};
        }
        if (has_frames ? tq_frame_is_exported(cache, place, check) : check == layout_check(cache) && place == 0) {
            return (tq_label){TQ_FROM_SEALED, has_frames ? (int)place : TQ_TAG_PLAIN};
        }
    }
    for (size_t i = 0; i < tq_row_length(cache, side); i++) {
        if (row[i] != 0) {
            return (tq_label){TQ_FROM_FOREIGN, 0};
        }
    }
    return (tq_label){TQ_FROM_ZERO, TQ_TAG_EMPTY};
}

void tq_label_scales(const tq_cache *cache, tq_side side, tq_side stored, int head, const tq_half *row,
                     uint8_t *scales) {
    const tq_half *bits = row + scales_position(cache, side, stored, head);
    for (int i = 0; i < scale_count(cache, stored); i++, bits += scale_bits(stored)) {
        scales[i] = (uint8_t)get_bits(bits, scale_bits(stored));
    }
}
