// Turns codes back into rows, for export.
#include "cpu/level.h"
#include "cpu/row_kernels.h"
#include "cpu/unpack.h"

typedef struct {
    uint32_t levels[TQ_TILE_LEVEL_WORDS];
    float scales[TQ_MAX_BANDS * TQ_TILE];
} unpacked_tile;

static_assert(sizeof(unpacked_tile) <= sizeof((tq_coding *)0)->engine, "the scratch must hold a tile");

static void decode_keys(const tq_cache *cache, int head, int first_cell, int count, float *rows) {
    const tq_side_layout *keys = &cache->layout.keys;
    const tq_tag tag = tq_tag_of(cache, first_cell);
    const tq_basis basis = tq_basis_of(cache, cache->frames[tag].basis, head);
    const tq_frame_head *frame = tq_frame_head_of(cache, tag, head);
    const uint32_t *tile = (const uint32_t *)tq_tile(cache, TQ_KEYS, head, first_cell / TQ_TILE);
    const int zero = keys->format == TQ_BYTES ? 0 : TQ_LEVEL_ZERO;
    unpacked_tile *unpacked = (unpacked_tile *)cache->scratch->engine;
    float *scales = unpacked->scales;
    float mean[TQ_MAX_HEAD_SIZE];
    const uint32_t *levels = tq_unpack_keys(keys, basis, tile, unpacked->levels, scales);
    tq_load_bytes((const uint8_t *)frame->means, mean, keys->size);

    for (int token = first_cell % TQ_TILE; count > 0; count--, token++, rows += keys->size) {
        uint32_t words[TQ_MAX_HEAD_SIZE / 4];
        float coded[TQ_MAX_HEAD_SIZE];
        for (int quad = 0; quad < keys->size / 4; quad++) {
            words[quad] = levels[quad * TQ_TILE + token];
        }
        for (int i = 0; i < keys->size; i += TQ_LANES) {
            const vf level = v_float(v_load_bytes((const int8_t *)words + i) - zero);
            v_store(coded + i, level * (scales[i / TQ_BAND * TQ_TILE + token] * frame->gain) + v_load(mean + i));
        }
        tq_uncode_key(basis, coded, rows, keys->size);
    }
}

static void decode_values(const tq_cache *cache, int head, int first_cell, int count, float *rows) {
    const tq_side_layout *values = &cache->layout.values;
    const uint8_t *tile = tq_tile(cache, TQ_VALUES, head, first_cell / TQ_TILE);
    uint32_t *levels = ((unpacked_tile *)cache->scratch->engine)->levels;
    float units[TQ_MAX_BANDS] = {};
    tq_unpack_values(values, tile, levels);
    for (int band = 0; band < tq_bands(values); band++) {
        units[band] = tq_value_unit(values, band);
    }
    for (int token = first_cell % TQ_TILE; count > 0; count--, token++, rows += values->size) {
        const uint32_t *quad = levels + tq_quad_of(token) * values->size;
        const float scale = tq_scale_value(tile[token]);
        for (int i = 0; i < values->size; i += TQ_LANES) {
            const vi level = (vi)(v_load_words(quad + i) << (24 - 8 * tq_byte_in_quad(token))) >> 24;
            v_store(rows + i, v_float(level - TQ_VALUE_BIAS) * (scale * units[i / TQ_BAND]));
        }
    }
}

void TQ_LEVEL(tq_decode)(const tq_cache *cache, tq_side side, int head, int first_cell, int count, float *rows) {
    (side == TQ_KEYS ? decode_keys : decode_values)(cache, head, first_cell, count, rows);
}
