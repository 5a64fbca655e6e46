// The scalar engine's decoding and attention: one cell and one query at a time, in floats. The vector levels are
// checked against it.
#include "cache/mask.h"
#include "cache/rows.h"
#include "cpu/level.h"
#include "cpu/row_kernels.h"

static void decode_key(const tq_cache *cache, int head, int cell, float *key) {
    const tq_side_layout *keys = &cache->layout.keys;
    const tq_tag tag = tq_tag_of(cache, cell);
    const tq_basis basis = tq_basis_of(cache, cache->frames[tag].basis, head);
    const tq_frame_head *frame = tq_frame_head_of(cache, tag, head);
    const uint32_t *tile = (const uint32_t *)tq_tile(cache, TQ_KEYS, head, cell / TQ_TILE);
    const int token = cell % TQ_TILE;
    const int exponent = tq_key_nibble(tile, 0, token);

    float coded[TQ_MAX_HEAD_SIZE];
    tq_load_bytes((const uint8_t *)frame->means, coded, keys->size);
    const uint32_t *planes = tile + tq_key_codes_offset(keys); // those of the 4 channels at hand
    unsigned path = 0;
    for (int i = 0; i < keys->size; i++) {
        const int band = i / TQ_BAND;
        const int width = basis.widths[band];
        int level = 0;
        if (width == TQ_BYTE_WIDTH) {
            level = ((int)(planes[token] >> 8 * (i % 4) & 0xFF) ^ 0x80) - 0x80;
        } else {
            int code = 0;
            for (int bit = 0; bit < width; bit++) {
                code |= (int)(planes[bit * TQ_PLANE_WORDS + token % 16] >> (8 * (i % 4) + token / 16) & 1) << bit;
            }
            level = tq_decode_next(&tq_codebooks[width], width, code, &path);
        }
        const int rung = basis.rungs[band] + exponent * TQ_RUNGS_PER_OCTAVE + tq_key_nibble(tile, 1 + band, token);
        coded[i] += exponent == TQ_EXPONENT_NAN ? NAN : (float)level * tq_rung_value(rung) * frame->gain;
        planes += i % 4 == 3 ? width * TQ_PLANE_WORDS : 0;
    }
    tq_uncode_key(basis, coded, key, keys->size);
}

static void decode_value(const tq_cache *cache, int head, int cell, float *value) {
    const tq_side_layout *values = &cache->layout.values;
    const uint8_t *tile = tq_tile(cache, TQ_VALUES, head, cell / TQ_TILE);
    const uint32_t *planes = (const uint32_t *)(tile + TQ_TILE);
    const int token = cell % TQ_TILE;
    const int quad = tq_quad_of(token);
    const int place = 8 * tq_byte_in_quad(token) + quad % 8;
    unsigned path = 0;
    for (int band = 0; band < tq_bands(values); band++) {
        const int width = tq_value_width(values, band);
        const float scale = tq_scale_value(tile[token]) * tq_value_unit(values, band);
        for (int i = band * TQ_BAND; i < (band + 1) * TQ_BAND; i++) {
            int code = 0;
            for (int bit = 0; bit < width; bit++) {
                code |= (int)(planes[tq_value_plane_offset(values, bit, quad / 8) + (size_t)i] >> place & 1) << bit;
            }
            value[i] = (float)tq_decode_next(&tq_codebooks[width], width, code, &path) * scale;
        }
    }
}

void TQ_LEVEL(tq_decode)(const tq_cache *cache, tq_side side, int head, int first_cell, int count, float *rows) {
    for (int i = 0; i < count; i++) {
        float *row = rows + (size_t)i * (size_t)tq_side_of(cache, side)->size;
        (side == TQ_KEYS ? decode_key : decode_value)(cache, head, first_cell + i, row);
    }
}

// Adds one cell to the softmax of every row that sees it.
static void attend_to_cell(const tq_task *task, int cell, tq_softmax softmax) {
    const tq_cache *cache = task->cache;
    const tq_attention *attention = task->attention;
    const int key_size = cache->layout.shared + cache->layout.keys.size;
    const int value_size = cache->layout.values.size;
    float key[TQ_MAX_HEAD_SIZE];
    float value[TQ_MAX_HEAD_SIZE];
    bool decoded = false;

    for (int row = 0; row < task->rows; row++) {
        const int token = tq_task_token(task, row);
        if (!tq_mask_sees(attention->mask, task->slice, token, cell)) {
            continue;
        }
        if (!decoded) {
            tq_rows_read(cache, TQ_VALUES, task->head, cell, value);
            if (cache->layout.shared) {
                memcpy(key, value, (size_t)value_size * sizeof *key);
                tq_row_rotate_back(cache, TQ_VALUES, key);
            }
            tq_rows_read(cache, TQ_KEYS, task->head, cell, key + cache->layout.shared);
            decoded = true;
        }

        float score = tq_dot(tq_task_query(task, row), key, key_size) * attention->scale;
        if (attention->softcap != 0) {
            score = attention->softcap * tanhf(score / attention->softcap);
        }
        if (attention->mask->biased) {
            int column = 0;
            score += tq_alibi_slope(attention->alibi_bias, attention->heads, tq_task_query_head(task, row)) *
                     tq_mask_bias(attention->mask, task->slice, token, cell, &column);
        }

        float *sums = softmax.sums + (size_t)row * (size_t)value_size;
        const float fade = score > softmax.largest[row] ? expf(softmax.largest[row] - score) : 1;
        softmax.largest[row] = score > softmax.largest[row] ? score : softmax.largest[row];
        const float weight = expf(score - softmax.largest[row]);
        softmax.total[row] = softmax.total[row] * fade + weight;
        for (int i = 0; i < value_size; i++) {
            sums[i] = sums[i] * fade + weight * value[i];
        }
    }
}

void TQ_LEVEL(tq_attend)(const tq_task *task, tq_softmax result, void *) {
    const tq_cache *cache = task->cache;
    tq_softmax_start(task, result);
    for (int slot = task->window ? cache->oldest : TQ_NONE; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        attend_to_cell(task, cache->slots[slot].cell, result);
    }
    for (int cell = task->first_tile * TQ_TILE; cell < task->end_tile * TQ_TILE; cell++) {
        if (!tq_tag_is_slot(tq_tag_of(cache, cell))) {
            attend_to_cell(task, cell, result);
        }
    }
}
