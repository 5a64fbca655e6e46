// The scores of a block's cells, for all of a task's queries. Those of cells that a query does not see are undefined.
#pragma once

#include "cpu/block.h"

static inline void clear_scores(state *s) {
    memset(s->scores, 0, (size_t)s->rows * sizeof *s->scores);
}

// Adds to the scores.
static inline void score_rows(state *s, tq_side side) {
    const int offset = side == TQ_KEYS ? s->cache->layout.shared : 0;
    const size_t size = (size_t)tq_side_of(s->cache, side)->size;
    const size_t stride = (size_t)(query_of(s, 1) - query_of(s, 0));
    for (int part = 0; part < PARTS; part++) {
        if (!s->block.any.parts[part]) {
            continue;
        }
        load_rows(s, side, part);
        for (size_t first = 0; first < TQ_ROW_BLOCK; first += TQ_LANES) {
            tq_transpose_rows(s->floats + first * size, (int)size);
        }
        for (int row = 0, count = 0; row < s->rows; row += count) {
            count = s->rows - row >= TQ_FLOAT_QUERIES ? TQ_FLOAT_QUERIES : 1;
            uint32_t seen = 0;
            for (int i = row; i < row + count; i++) {
                seen |= s->block.seen[i].parts[part];
            }
#define CALL(count)                                                                                                    \
    tq_score_rows(count, s->floats, size, query_of(s, row) + offset, stride, s->scores + row, part * TQ_ROW_BLOCK)
            if (seen) {
                count > 1 ? CALL(TQ_FLOAT_QUERIES) : CALL(1);
            }
#undef CALL
        }
    }
}

static inline void code_queries(state *s, const tq_frame *frame) {
    const tq_layout *layout = &s->cache->layout;
    const size_t size = (size_t)layout->keys.size;
    const tq_basis basis = tq_basis_of(s->cache, frame->basis, s->task->head);
    s->basis = frame->basis;
    s->shift = frame->shift;
    s->last_frame = TQ_TAG_EMPTY;
    tq_turn turn;
    if (frame->shift != 0) {
        tq_turn_for(s->cache, frame->shift, &turn);
    }
    for (int row = 0; row < s->rows; row++) {
        float query[TQ_MAX_HEAD_SIZE];
        float *coded = s->coded_queries + (size_t)row * size;
        memcpy(query, query_of(s, row) + layout->shared, size * sizeof *query);
        if (frame->shift != 0) {
            tq_turn_query(s->cache, &turn, query);
        }
        s->offset_scores[row] = tq_code_query(basis, query, coded, (int)size);
        s->key_bytes.steps[row] = tq_quantize_query(coded, (int)size, layout->keys.format == TQ_BYTES,
                                                    words_of(&s->key_bytes, row, (int)size));
    }
    for (size_t row = 0; row < (size_t)s->rows / TQ_ROW_BLOCK * TQ_ROW_BLOCK; row += TQ_LANES) {
        tq_transpose_rows(s->coded_queries + row * size,
                          (int)size); // whole blocks of them meet means as rows meet a query
    }
}

// Softmax ignores a shift common to all keys, but frames have different means, so each one's share goes back in.
static inline void score_means(state *s, const segment *segments, int count) {
    const int size = s->cache->layout.keys.size;
    for (int i = 0; i < count; i++) {
        const uint8_t *stored = (const uint8_t *)tq_frame_head_of(s->cache, segments[i].frame, s->task->head)->means;
        prefetch(stored + 2 * s->cache->layout.frame_bytes, (size_t)size + 64); // frames tend to be in order
        // A frame usually reaches from one tile into the next.
        if (i == 0 && segments[0].frame == s->last_frame) {
            memmove(s->frame_scores[0], s->frame_scores[s->last_segment], (size_t)s->rows * sizeof(float));
            continue;
        }
        float mean[TQ_MAX_HEAD_SIZE];
        tq_load_bytes(stored, mean, size);
        const int in_blocks = s->rows / TQ_ROW_BLOCK * TQ_ROW_BLOCK;
        memcpy(s->frame_scores[i], s->offset_scores, (size_t)in_blocks * sizeof(float));
        for (int row = 0; row < in_blocks; row += TQ_ROW_BLOCK) {
            tq_score_rows(1, s->coded_queries + (size_t)row * (size_t)size, (size_t)size, mean, 0, s->frame_scores + i,
                          row);
        }
        for (int row = in_blocks; row < s->rows; row++) {
            s->frame_scores[i][row] =
                s->offset_scores[row] + tq_dot(s->coded_queries + (size_t)row * (size_t)size, mean, size);
        }
    }
    s->last_frame = segments[count - 1].frame;
    s->last_segment = count - 1;
}

// Scores segments whose frames all match the coded queries. With `alone`, no other cell's score has to be kept.
static inline void score_segments(state *s, const segment *segments, int count, bool alone) {
    const tq_cache *cache = s->cache;
    const tq_side_layout *keys = &cache->layout.keys;
    const int head = s->task->head;
    const uint32_t *tile = (const uint32_t *)tq_tile(cache, TQ_KEYS, head, s->block.tile);
    const uint32_t *levels = tq_unpack_keys(keys, tq_basis_of(cache, s->basis, head), tile, s->levels, s->scales);
    score_means(s, segments, count);
    float gains[TQ_TILE];
    for (int i = 0; i < count; i++) {
        gains[i] = tq_frame_head_of(cache, segments[i].frame, head)->gain;
    }
    for (int first = 0; first < s->rows; first += TQ_PAIR) {
        const int rows = TQ_MIN(TQ_PAIR, s->rows - first);
        if (is_empty(s->block.seen[first]) && is_empty(s->block.seen[first + rows - 1])) {
            continue;
        }
        ALIGNED float products[TQ_PAIR][TQ_TILE];
        tq_score_levels(keys->format == TQ_BYTES, rows, levels, s->scales, words_of(&s->key_bytes, first, keys->size),
                        tq_bands(keys), products);
        for (int row = first; row < first + rows; row++) {
            for (int i = 0; i < count; i++) {
                const float factor = s->key_bytes.steps[row] * gains[i];
                const float mean = s->frame_scores[i][row];
                const columns members = segments[i].members;
                TQ_UNROLL
                for (int column = 0; column < TQ_TILE; column += TQ_LANES) {
                    float *scores = s->scores[row] + column;
                    const vf score = v_load(products[row - first] + column) * factor + mean;
                    if (alone && i == 0) {
                        v_store(scores, score);
                    } else if (members.parts[column / TQ_ROW_BLOCK]) {
                        v_store(scores, select_columns(&members, column, score, v_load(scores)));
                    }
                }
            }
        }
    }
}

// Sets the scores. Takes the segments that match the coded queries first, then codes the queries for those that remain.
static inline void score_sealed_keys(state *s, segment *segments, int count) {
    columns unwritten = s->block.any;
    for (int i = 0; i < count; i++) {
        unwritten = without(unwritten, segments[i].members);
    }
    bool first_pass = is_empty(unwritten);
    if (!first_pass) {
        clear_scores(s);
    }
    while (count > 0) {
        int matching = 0;
        for (int i = 0; i < count; i++) {
            const segment next = segments[i];
            if (s->cache->frames[next.frame].basis == s->basis && s->cache->frames[next.frame].shift == s->shift) {
                segments[i] = segments[matching];
                segments[matching++] = next;
            }
        }
        if (matching == 0) {
            code_queries(s, &s->cache->frames[segments[0].frame]);
            continue;
        }
        score_segments(s, segments, matching, first_pass);
        first_pass = false;
        segments += matching;
        count -= matching;
    }
}

// Under MLA the values are part of the keys too, so their levels are also laid out the way keys are. Adds to
// the scores.
static inline void score_sealed_values(state *s) {
    const tq_side_layout *values = &s->cache->layout.values;
    const size_t size = (size_t)values->size;
    tq_unpack_values(values, tq_tile(s->cache, TQ_VALUES, s->task->head, s->block.tile), s->shared_levels);
    for (size_t first_quad = 0; first_quad < TQ_QUADS; first_quad += TQ_LANES) {
        for (size_t channel = 0; channel < size; channel += TQ_LANES) {
            vu square[TQ_LANES];
            TQ_UNROLL
            for (size_t i = 0; i < TQ_LANES; i++) {
                const vb levels = (vb)v_load_words(s->shared_levels + (first_quad + i) * size + channel);
                square[i] = v_transpose_bytes((vu)(levels + (TQ_LEVEL_ZERO - TQ_VALUE_BIAS)));
            }
            v_transpose(square);
            uint32_t *to = s->levels + channel / 4 * TQ_TILE + first_quad / 16 * 64 + first_quad % 16;
            TQ_UNROLL
            for (size_t i = 0; i < TQ_LANES; i++) {
                v_store_words(to + i / 4 * TQ_TILE + i % 4 * 16, square[i]);
            }
        }
    }
    const int wider_bands = values->planes % tq_bands(values);
    const float wider_unit = tq_value_unit(values, 0);
    for (int band = 0; band < (int)size / TQ_BAND; band++) {
        const float unit = band < wider_bands ? wider_unit : 1;
        for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
            v_store(s->scales + band * TQ_TILE + i, v_load(s->value_scales + i) * unit);
        }
    }
    for (int first = 0; first < s->rows; first += TQ_PAIR) {
        const int rows = TQ_MIN(TQ_PAIR, s->rows - first);
        ALIGNED float products[TQ_PAIR][TQ_TILE];
        tq_score_levels(false, rows, s->levels, s->scales, words_of(&s->shared_bytes, first, values->size),
                        tq_bands(values), products);
        for (int row = first; row < first + rows; row++) {
            for (int i = 0; i < TQ_TILE; i++) {
                s->scores[row][i] += products[row - first][i] * s->shared_bytes.steps[row];
            }
        }
    }
}

static inline void cap_scores(state *s) {
    const float cap = fabsf(s->task->attention->softcap) * (float)M_LOG2E;
    for (int row = 0; row < s->rows; row++) {
        for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
            const vf score = v_load(s->scores[row] + i);
            const vf fall = v_exp2(v_abs(score) * (-2 * (float)M_LOG2E / cap));
            v_store(s->scores[row] + i, (vf)((vu)(cap * (1 - fall) / (1 + fall)) | ((vu)score & 0x80000000)));
        }
    }
}

static inline void bias_scores(state *s) {
    const tq_attention *attention = s->task->attention;
    ALIGNED float biases[TQ_TILE];
    for (int row = 0; row < s->rows; row++) {
        int guess = 0;
        for (int i = 0; i < TQ_TILE && (row == 0 || s->tokens[row] != s->tokens[row - 1]); i++) {
            const bool seen = has(&s->block.seen[row], i);
            biases[i] = seen ? tq_mask_bias(attention->mask, s->task->slice, s->tokens[row], cell_of(s, i), &guess) : 0;
        }
        const float slope =
            tq_alibi_slope(attention->alibi_bias, attention->heads, tq_task_query_head(s->task, row)) * (float)M_LOG2E;
        for (int i = 0; i < TQ_TILE; i++) {
            s->scores[row][i] += biases[i] * slope;
        }
    }
}
