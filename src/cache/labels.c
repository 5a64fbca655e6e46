#include "cache/labels.h"

#include "cache/low_bits.h"
#include "cache/mirror.h"
#include "cache/rows.h"
#include "cache/turns.h"

// The scale bytes that go with a row of a side.
static int value_scales_in(const tq_cache *cache, tq_side side) {
    const bool has_values = tq_row_part_of(cache, side, TQ_VALUES).size > 0;
    return has_values && !tq_tiles_hold_rows(cache, TQ_VALUES) ? cache->layout.heads : 0;
}

// ---- Short labels ----

enum { PLACE_BITS = 15, CHECK_BITS = 25, SCALES_START = PLACE_BITS + CHECK_BITS, FIRST_WINDOW_PLACE = 0x5000 };

static_assert(SCALES_START - TQ_LABEL_BITS == 0, "the window leaves room for the label of its rows");

static bool has_short_labels(const tq_cache *cache, tq_side side) {
    return SCALES_START + 8 * (size_t)value_scales_in(cache, side) <= tq_row_length(cache, side) &&
           (side == TQ_KEYS || cache->layout.values.format == TQ_PLANES);
}

// It differs between layouts whose scales mean different things.
static uint32_t short_check(const tq_cache *cache) {
    const tq_side_layout *values = &cache->layout.values;
    return (uint32_t)(tq_mix((uint64_t)values->planes << 16 | (uint64_t)values->size) >> (64 - CHECK_BITS));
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

static void write_short(const tq_cache *cache, tq_side side, const tq_label *label, const uint8_t *scales,
                        tq_half *row) {
    const bool is_sealed = label->from == TQ_FROM_SEALED;
    put_bits(row, is_sealed ? 0 : FIRST_WINDOW_PLACE + (uint32_t)label->place, PLACE_BITS);
    put_bits(row + PLACE_BITS, short_check(cache), CHECK_BITS);
    for (int head = 0; is_sealed && head < value_scales_in(cache, side); head++) {
        put_bits(row + SCALES_START + 8 * (size_t)head, scales[tq_scales_offset(cache, TQ_VALUES, head)], 8);
    }
}

static bool read_short(const tq_cache *cache, tq_side side, const tq_half *row, uint8_t *scales, tq_label *label) {
    if (!has_short_labels(cache, side) || get_bits(row + PLACE_BITS, CHECK_BITS) != short_check(cache)) {
        return false;
    }
    const uint32_t place = get_bits(row, PLACE_BITS);
    if (place >= FIRST_WINDOW_PLACE && place <= FIRST_WINDOW_PLACE + TQ_SINK_PLACE) {
        *label = (tq_label){.from = TQ_FROM_WINDOW, .place = (int)place - FIRST_WINDOW_PLACE};
        return true;
    }
    if (place != 0 || (side == TQ_KEYS && tq_has_frames(&cache->layout))) {
        return false;
    }
    *label = (tq_label){.from = TQ_FROM_SEALED, .has_value_scale = value_scales_in(cache, side) > 0};
    for (int head = 0; head < value_scales_in(cache, side); head++) {
        scales[tq_scales_offset(cache, TQ_VALUES, head)] = (uint8_t)get_bits(row + SCALES_START + 8 * (size_t)head, 8);
    }
    return true;
}

// ---- Long labels ----

enum { AT_FRAME = 4, AT_WHOLE = 10, AT_PIECE_NUMBER = 14, AT_PLACE = 15, AT_SCALES = 16 };
enum { KIND_SHIFT = 6, IS_SEALED = 0x80, HAS_VALUE_SCALE = 0x40, LOW_SIX = 0x3F };

static size_t key_nibbles(const tq_cache *cache) {
    return (size_t)cache->layout.heads * (size_t)(1 + tq_bands(&cache->layout.keys));
}

static size_t value_scales_start(const tq_cache *cache) {
    return AT_SCALES + TQ_CEIL_DIV(key_nibbles(cache), 2);
}

tq_label_sizes tq_label_sizes_of(const tq_cache *cache) {
    const tq_layout *layout = &cache->layout;
    tq_label_sizes sizes = {
        .whole_bytes = {sizeof(tq_frame_header) + layout->frame_bytes, layout->basis_bytes, tq_turns_bytes(layout)},
    };
    // Each of the two ends in a piece that may be mostly empty.
    sizes.piece_bytes = TQ_CEIL_DIV(sizes.whole_bytes[TQ_WHOLE_FRAME] + sizes.whole_bytes[TQ_WHOLE_BASIS],
                                    (size_t)TQ_ROWS_TO_STAND_ALONE - 1);
    sizes.bytes = value_scales_start(cache) + (size_t)value_scales_in(cache, TQ_KEYS) + sizes.piece_bytes;
    for (tq_whole kind = 0; kind < TQ_WHOLES; kind++) {
        sizes.pieces[kind] = (int)TQ_CEIL_DIV(sizes.whole_bytes[kind], sizes.piece_bytes);
    }
    const bool fits = tq_has_frames(layout) && 8 * sizes.bytes <= TQ_MEAN_LOW_BITS * tq_row_length(cache, TQ_KEYS);
    return fits ? sizes : (tq_label_sizes){};
}

static void put_number(uint8_t *bytes, uint64_t number, int count) {
    for (int i = 0; i < count; i++) {
        bytes[i] = (uint8_t)(number >> 8 * i);
    }
}

static uint64_t get_number(const uint8_t *bytes, int count) {
    uint64_t number = 0;
    for (int i = 0; i < count; i++) {
        number |= (uint64_t)bytes[i] << 8 * i;
    }
    return number;
}

static uint32_t long_check(const tq_cache *cache, const tq_label_sizes *sizes, const uint8_t *bytes,
                           const tq_half *row) {
    const tq_layout *layout = &cache->layout;
    const int32_t shape[] = {layout->heads, layout->keys.size, layout->keys.planes, layout->shared,
                             layout->shared ? layout->values.planes : 0};
    uint64_t hash = tq_hash_words(0, shape, sizeof shape, UINT64_MAX);
    hash = tq_hash_words(hash, bytes + AT_FRAME, sizes->bytes - AT_FRAME, UINT64_MAX);
    return (uint32_t)tq_high_bits_hash(hash, row, tq_row_length(cache, TQ_KEYS));
}

static void write_long(const tq_cache *cache, const tq_label_sizes *sizes, const tq_label *label, const uint8_t *scales,
                       uint8_t *bytes, tq_half *row) {
    const bool is_sealed = label->from == TQ_FROM_SEALED;
    memset(bytes, 0, sizes->bytes);
    put_number(bytes + AT_FRAME, label->frame, AT_WHOLE - AT_FRAME);
    put_number(bytes + AT_WHOLE, label->whole, AT_PIECE_NUMBER - AT_WHOLE);
    bytes[AT_PIECE_NUMBER] = (uint8_t)((int)label->kind << KIND_SHIFT | label->piece_number);
    bytes[AT_PLACE] =
        (uint8_t)((is_sealed ? IS_SEALED : 0) | (label->has_value_scale ? HAS_VALUE_SCALE : 0) | label->place);
    for (int head = 0, nibble = 0; is_sealed && head < cache->layout.heads; head++) {
        const uint8_t *nibbles = scales + tq_scales_offset(cache, TQ_KEYS, head);
        for (int i = 0; i <= tq_bands(&cache->layout.keys); i++, nibble++) {
            bytes[AT_SCALES + nibble / 2] |= (uint8_t)(nibbles[i] << nibble % 2 * 4);
        }
    }
    for (int head = 0; label->has_value_scale && head < value_scales_in(cache, TQ_KEYS); head++) {
        bytes[value_scales_start(cache) + (size_t)head] = scales[tq_scales_offset(cache, TQ_VALUES, head)];
    }
    if (label->piece) {
        const size_t left = sizes->whole_bytes[label->kind] - (size_t)label->piece_number * sizes->piece_bytes;
        memcpy(bytes + sizes->bytes - sizes->piece_bytes, label->piece, TQ_MIN(left, sizes->piece_bytes));
    }
    put_number(bytes, long_check(cache, sizes, bytes, row), AT_FRAME);
    tq_low_bits_write(row, tq_row_length(cache, TQ_KEYS), bytes, sizes->bytes); // a row of NaN needs no label
}

static bool read_long(const tq_cache *cache, const tq_label_sizes *sizes, const tq_half *row, uint8_t *bytes,
                      uint8_t *scales, tq_label *label) {
    if (sizes->bytes == 0 || !tq_low_bits_read(row, tq_row_length(cache, TQ_KEYS), bytes, sizes->bytes) ||
        get_number(bytes, AT_FRAME) != long_check(cache, sizes, bytes, row)) {
        return false;
    }
    const tq_label found = {
        .from = bytes[AT_PLACE] & IS_SEALED ? TQ_FROM_SEALED : TQ_FROM_WINDOW,
        .place = bytes[AT_PLACE] & LOW_SIX,
        .has_value_scale = bytes[AT_PLACE] & HAS_VALUE_SCALE && value_scales_in(cache, TQ_KEYS) > 0,
        .frame = get_number(bytes + AT_FRAME, AT_WHOLE - AT_FRAME),
        .kind = (tq_whole)(bytes[AT_PIECE_NUMBER] >> KIND_SHIFT),
        .whole = (uint32_t)get_number(bytes + AT_WHOLE, AT_PIECE_NUMBER - AT_WHOLE),
        .piece_number = bytes[AT_PIECE_NUMBER] & LOW_SIX,
        .piece = bytes + sizes->bytes - sizes->piece_bytes,
    };
    if (found.place > TQ_SINK_PLACE || found.kind >= TQ_WHOLES || found.piece_number >= sizes->pieces[found.kind] ||
        (found.from == TQ_FROM_SEALED && found.frame == 0)) {
        return false;
    }
    for (int head = 0, nibble = 0; head < cache->layout.heads; head++) {
        uint8_t *nibbles = scales + tq_scales_offset(cache, TQ_KEYS, head);
        for (int i = 0; i <= tq_bands(&cache->layout.keys); i++, nibble++) {
            nibbles[i] = bytes[AT_SCALES + nibble / 2] >> nibble % 2 * 4 & 0xF;
        }
    }
    for (int head = 0; head < value_scales_in(cache, TQ_KEYS); head++) {
        scales[tq_scales_offset(cache, TQ_VALUES, head)] = bytes[value_scales_start(cache) + (size_t)head];
    }
    *label = found;
    return true;
}

// ---- Both ----

void tq_label_write(const tq_cache *cache, const tq_label_sizes *sizes, tq_side side, const tq_label *label,
                    const uint8_t *scales, uint8_t *buffer, tq_half *row) {
    const bool is_framed_key = side == TQ_KEYS && tq_has_frames(&cache->layout);
    if (is_framed_key && sizes->bytes > 0 && (label->frame != 0 || label->has_value_scale)) {
        write_long(cache, sizes, label, scales, buffer, row);
    } else if (has_short_labels(cache, side) && !(is_framed_key && label->from == TQ_FROM_SEALED)) {
        write_short(cache, side, label, scales, row);
    }
}

tq_label tq_label_read(const tq_cache *cache, const tq_label_sizes *sizes, tq_side side, const tq_half *row,
                       uint8_t *buffer, uint8_t *scales) {
    tq_label label = {.from = TQ_FROM_ZERO};
    // A long label goes first, since it may have left the bits of an earlier short one as they were.
    if ((side == TQ_KEYS && read_long(cache, sizes, row, buffer, scales, &label)) ||
        read_short(cache, side, row, scales, &label)) {
        return label;
    }
    for (size_t i = 0; i < tq_row_length(cache, side); i++) {
        if (row[i] != 0) {
            return (tq_label){.from = TQ_FROM_FOREIGN};
        }
    }
    return label;
}
