// Attention. A group takes a few queries of one cache head through a share of the blocks, and leaves a softmax in
// progress in the scratch. A second kernel joins the shares. Scores are in octaves.
#pragma once

#include "gpu/kernels/scores.h"

#define OCTAVES_PER_UNIT 1.442695F

// The place of a query's first bit or bias in the mask, counted in tiles.
static inline uint64_t mask_row_of(const state *s, int row) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    return (uint64_t)(s->slice * attention->tokens + (int)WORDS(row_tokens)[row]) * attention->mask_tiles;
}

static inline int span_edge(const state *s, int which) {
    return ((TQ_GLOBAL const int32_t *)s->c->input1)[2 * s->slice + which];
}

// Notes which queries see each cell of the block. Returns whether any sees any.
static inline bool look_at_block(const state *s, int block) {
    const call *c = s->c;
    TQ_GLOBAL const uint32_t *bits = (TQ_GLOBAL const uint32_t *)(c->input1 + c->given.attention.mask_bits);
    TQ_LOCAL uint32_t *visible = c->shared + VISIBLE + block % 2;
    const bool has_scales = !s->in_window && c->given.cache.values.format == TQ_PLANES;
    const int first_cell = span_edge(s, 0) * TQ_TILE;
    FOR_THREADS(token, TQ_TILE) {
        const int index = s->number * TQ_TILE + token;
        const int cell = !s->in_window ? index : index < c->given.cache.slot_count ? cell_of_slot(c, index) : -1;
        const tq_tag tag = s->in_window ? (tq_tag)TQ_TAG_EMPTY : tag_of(c, cell);
        const uint32_t column = (uint32_t)(cell - first_cell);
        uint32_t seen = 0;
        if (cell >= first_cell && cell < span_edge(s, 1) * TQ_TILE && !tq_tag_is_slot(tag)) {
            FOR_ROWS(row) {
                seen |= (bits[mask_row_of(s, row) * (TQ_TILE / 32) + column / 32] >> column % 32 & 1) << row;
            }
        }
        FOR_ROWS(row) {
            FLOATS(scores)[row * TQ_TILE + token] = 0;
        }
        WORDS(cells)[token] = column;
        WORDS(seen)[token] = seen;
        WORDS(tags)[token] = seen && tag != TQ_TAG_EMPTY && c->given.cache.keys.format != TQ_HALVES ? tag : NO_FRAME;
        FLOATS(value_scales)
        [token] = !seen ? 0 : has_scales ? tq_scale_value(tile_of(c, VALUES, s->head, s->number)[token]) : 1;
        if (seen) {
            *visible = (uint32_t)block + 1;
        }
    }
    tq_barrier();
    return *visible == (uint32_t)block + 1;
}

static inline float final_score(const state *s, int row, int token) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    float score = FLOATS(scores)[row * TQ_TILE + token] * attention->scale;
    if (attention->softcap != 0) {
        score = attention->softcap * (1 - 2 / (exp2f(2 * OCTAVES_PER_UNIT * score / attention->softcap) + 1));
    }
    if (attention->mask_biases) {
        TQ_GLOBAL const uint16_t *biases = (TQ_GLOBAL const uint16_t *)(s->c->input1 + attention->mask_biases);
        score += tq_alibi_slope(attention->alibi_bias, attention->heads, query_head_of(s, row)) *
                 tq_half_to_float(biases[mask_row_of(s, row) * TQ_TILE + WORDS(cells)[token]]);
    }
    return score * OCTAVES_PER_UNIT;
}

// For each quad: its largest score, and the largest once each is raised by its value's scale.
static inline void find_largest(const state *s) {
    FOR_THREADS(item, s->rows * TQ_QUADS) {
        const int row = (int)((uint32_t)item / TQ_QUADS);
        float top = TQ_NO_SCORE;
        float heavy = TQ_NO_SCORE;
        TQ_UNROLL
        for (int i = 0; i < 4; i++) {
            const int token = tq_token_of(item & (TQ_QUADS - 1), i);
            const float score = WORDS(seen)[token] >> row & 1 ? final_score(s, row, token) : -INFINITY;
            FLOATS(scores)[row * TQ_TILE + token] = score;
            top = fmaxf(top, score);
            heavy = fmaxf(heavy, score + log2f(FLOATS(value_scales)[token]));
        }
        FLOATS(tops)[item] = top;
        FLOATS(heavies)[item] = heavy;
    }
    tq_barrier();
}

static inline float largest_of(TQ_LOCAL const uint32_t *floats, int fours, float largest) {
    TQ_UNROLL
    for (int i = 0; i < fours; i++) {
        const four_words some = ((TQ_LOCAL const four_words *)floats)[i];
        largest = fmaxf(fmaxf(largest, fmaxf(tq_float_from_bits(some.a), tq_float_from_bits(some.b))),
                        fmaxf(tq_float_from_bits(some.c), tq_float_from_bits(some.d)));
    }
    return largest;
}

// Turns scores into weights: as floats, and times the values' scales as bytes with a step for each part.
static inline void find_weights(const state *s, int parity) {
    FOR_THREADS(item, s->rows * TQ_QUADS) {
        const int row = (int)((uint32_t)item / TQ_QUADS);
        const float before = FLOATS(largest)[2 * row + parity];
        const float largest = largest_of(WORDS(tops) + row * TQ_QUADS, TQ_QUADS / 4, before);
        const float heaviest = exp2f(largest_of(WORDS(heavies) + (item & ~7), 2, TQ_NO_SCORE) - largest);
        const float to_bytes = heaviest > 1e-30F ? 127 / heaviest : 0;
        const float fade = exp2f(before - largest);
        float total = FLOATS(totals)[item] * fade;
        uint32_t bytes = 0;
        TQ_UNROLL
        for (int i = 0; i < 4; i++) {
            const int token = tq_token_of(item & (TQ_QUADS - 1), i);
            const float weight = exp2f(FLOATS(scores)[row * TQ_TILE + token] - largest);
            const float scale = WORDS(seen)[token] >> row & 1 ? FLOATS(value_scales)[token] : 0;
            FLOATS(scores)[row * TQ_TILE + token] = weight;
            total += weight + scale * 0.0F; // a broken value spoils the result, as it would in floats
            bytes |= rounded_byte(weight * scale * to_bytes) << 8 * i;
        }
        FLOATS(totals)[item] = total;
        WORDS(weight_words)[item] = bytes;
        if ((item & 7) == 0) {
            FLOATS(weight_steps)[item >> 3] = heaviest / 127;
        }
        if ((item & (TQ_QUADS - 1)) == 0) {
            FLOATS(largest)[2 * row + 1 - parity] = largest;
            FLOATS(fades)[row] = fade;
        }
    }
    tq_barrier();
}

static inline void sum_planes(const state *s, int channel, int width, float *sums) {
    TQ_GLOBAL const uint8_t *tile = tile_of(s->c, VALUES, s->head, s->number);
    const float unit = value_unit(s->c, channel / TQ_BAND);
    TQ_ROLLED
    for (int part = 0; part < TQ_PARTS; part++) {
        uint32_t levels[8];
        unpack_values(s->c, tile, channel, width, part, levels);
        FOR_ROWS(row) {
            TQ_LOCAL const four_words *weights =
                (TQ_LOCAL const four_words *)WORDS(weight_words) + 2 * (row * TQ_PARTS + part);
            const int product = dot_band(levels[4], levels[5], levels[6], levels[7], weights[1],
                                         dot_band(levels[0], levels[1], levels[2], levels[3], weights[0], 0));
            sums[row] += (float)product * (FLOATS(weight_steps)[row * TQ_PARTS + part] * unit);
        }
    }
}

static inline void sum_rows(const state *s, int channel, float *sums) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    TQ_GLOBAL const uint8_t *stored = row_in_block(s, VALUES, 0);
    for (int token = 0; token < TQ_TILE;
         token++, stored += s->in_window ? cache->slot_bytes : cache->values.row_bytes) {
        const uint32_t seen = WORDS(seen)[token];
        const float value =
            seen ? stored_channel(stored, rows_are_halves(s->c, VALUES), cache->values.size, channel) : 0;
        FOR_ROWS(row) {
            sums[row] += seen >> row & 1 ? FLOATS(scores)[row * TQ_TILE + token] * value : 0;
        }
    }
}

static inline void add_values(const state *s) {
    const int size = s->c->given.cache.values.size;
    FOR_THREADS(channel, size) {
        float sums[TQ_MOST_GROUP_ROWS];
        FOR_ROWS(row) {
            sums[row] = FLOATS(sums)[row * size + channel] * FLOATS(fades)[row];
        }
        // Each kind of band gets a loop of its own, with its tables outside it.
        const int width = tq_value_width(&s->c->given.cache.values, channel / TQ_BAND);
        if (s->in_window || s->c->given.cache.values.format != TQ_PLANES) {
            sum_rows(s, channel, sums);
        } else if (width == 3) {
            sum_planes(s, channel, 3, sums);
        } else if (width == 4) {
            sum_planes(s, channel, 4, sums);
        } else {
            sum_planes(s, channel, TQ_MIN(width, 2), sums);
        }
        FOR_ROWS(row) {
            FLOATS(sums)[row * size + channel] = sums[row];
        }
    }
    tq_barrier();
}

// The sums of one query in one share, then its largest score and its total.
static inline TQ_GLOBAL float *partial_of(const call *c, int chunk, int split, int row) {
    const tq_gpu_attention *attention = &c->given.attention;
    return scratch_of(c) +
           ((chunk * attention->splits + split) * attention->chunk_rows + row) * (c->given.cache.values.size + 2);
}

// `chunk` is counted within the launch.
static inline state state_of_chunk(const call *c, int chunk) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int context = (attention->first_chunk + chunk) / attention->chunks;
    state s;
    s.c = c;
    s.rows = 0;
    s.slice = context / c->given.cache.heads;
    s.head = context % c->given.cache.heads;
    s.first_row = (attention->first_chunk + chunk) % attention->chunks * attention->chunk_rows;
    s.last_row = attention->tokens * group_of(&s) - 1;
    s.size = c->given.cache.shared + c->given.cache.keys.size;
    s.vote = s.shift = s.number = 0;
    s.basis = TQ_NONE;
    s.in_window = false;
    return s;
}

static inline void start_softmax(const state *s) {
    FOR_THREADS(i, VISIBLE + 2) {
        s->c->shared[i] = i < VOTES ? 2 * NO_FRAME : 0;
    }
    FOR_THREADS(row, s->rows) {
        WORDS(row_tokens)[row] = (uint32_t)token_of(s, row);
        FLOATS(largest)[2 * row] = TQ_NO_SCORE;
    }
    FOR_THREADS(item, s->rows * TQ_QUADS) {
        FLOATS(totals)[item] = 0;
    }
    FOR_THREADS(item, s->rows * s->c->given.cache.values.size) {
        FLOATS(sums)[item] = 0;
    }
}

static inline void attend(const call *c, int rows) {
    const int splits = c->given.attention.splits;
    const int size = c->given.cache.values.size;
    const int chunk = tq_group_number() / splits;
    const int split = tq_group_number() % splits;
    state own = state_of_chunk(c, chunk);
    state *s = &own;
    s->rows = rows;
    s->locals = tq_gpu_locals_for(rows, c->given.attention.stage_lines, &c->given.cache);
    start_softmax(s);
    load_queries(s);

    const int window = TQ_CEIL_DIV(c->given.cache.slot_count, TQ_TILE);
    const int blocks = window + span_edge(s, 1) - span_edge(s, 0);
    int parity = 0;
    int block = blocks * split / splits;
    const int end = blocks * (split + 1) / splits;
    do {
        // With an empty share, the block is one past the window's end, where nothing is visible.
        s->in_window = block < window || block == end;
        s->number = block == end ? window : s->in_window ? block : block - window + span_edge(s, 0);
        const bool is_visible = look_at_block(s, block);
        if (!MAY_SKIP(!is_visible)) {
            score_block(s);
            find_largest(s);
            find_weights(s, parity);
            add_values(s);
            parity = 1 - parity;
        }
    } while (++block < end);

    FOR_THREADS(item, rows * size) {
        partial_of(c, chunk, split, item / size)[item % size] = FLOATS(sums)[item];
    }
    FOR_THREADS(row, rows) {
        float total = 0;
        for (int quad = 0; quad < TQ_QUADS; quad++) {
            total += FLOATS(totals)[row * TQ_QUADS + quad];
        }
        partial_of(c, chunk, split, row)[size] = FLOATS(largest)[2 * row + parity];
        partial_of(c, chunk, split, row)[size + 1] = total;
    }
}

static inline void run_attend4(const call *c) {
    attend(c, 4);
}

static inline void run_attend8(const call *c) {
    attend(c, 8);
}

static inline void run_attend16(const call *c) {
    attend(c, TQ_MOST_GROUP_ROWS);
}

// A group for each query.
static inline void run_finish(const call *c) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int size = c->given.cache.values.size;
    const int chunk = tq_group_number() / attention->chunk_rows;
    const int row = tq_group_number() % attention->chunk_rows;
    const state s = state_of_chunk(c, chunk);
    const int head = query_head_of(&s, row);
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    TQ_LOCAL float *tops = x + size;
    TQ_LOCAL float *totals = tops + attention->splits;
    FOR_THREADS(split, attention->splits) {
        tops[split] = partial_of(c, chunk, split, row)[size];
        totals[split] = partial_of(c, chunk, split, row)[size + 1];
    }
    tq_barrier();
    const float sink = attention->has_sinks ? ((TQ_GLOBAL const float *)c->input2)[head] * OCTAVES_PER_UNIT : -INFINITY;
    FOR_THREADS(channel, size) {
        float largest = sink;
        for (int split = 0; split < attention->splits; split++) {
            largest = fmaxf(largest, tops[split]);
        }
        float total = exp2f(sink - largest);
        float sum = 0;
        for (int split = 0; split < attention->splits; split++) {
            const float fade = exp2f(tops[split] - largest);
            total += totals[split] * fade;
            sum += partial_of(c, chunk, split, row)[channel] * fade;
        }
        x[channel] = total != 0 ? sum / total : 0;
    }
    tq_barrier();
    rotate_values(x, 1, 0, rotated_size(c, VALUES), true);
    const uint64_t query = (uint64_t)(s.slice * attention->tokens + token_of(&s, row)) * attention->heads + head;
    FOR_THREADS(channel, s.first_row + row <= s.last_row ? size : 0) {
        ((TQ_GLOBAL float *)c->output)[query * size + channel] = x[channel];
    }
}
