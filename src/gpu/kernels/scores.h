// The scores of a group's queries with a block of 128 cells, which is a tile or a part of the window. Keys pass
// through local memory in lines of one word for each cell, and each thread then scores whole cells.
#pragma once

#include "gpu/kernels/unpack.h"
#include "gpu/kernels/vectors.h"

#define WORDS(name) (s->c->shared + s->locals.name)
#define FLOATS(name) ((TQ_LOCAL float *)WORDS(name))
#define FOR_ROWS(row) TQ_UNROLL for (int row = 0; row < s->rows; row++) // NOLINT(bugprone-macro-parentheses)

enum {
    NO_FRAME = 0xFFFF,
    DOTTED = 0x10000, // beside a tag: the cell's codes are in its scores
    PAIR_STRIDE = TQ_TILE + 1,
    VOTES = 3, // the first words of local memory
    VISIBLE = VOTES,
};

// The same in all threads.
typedef struct {
    const call *c;
    tq_gpu_locals locals;
    int rows; // a constant; those past the last query repeat it
    int slice;
    int head;
    int first_row;
    int last_row;
    int size; // of a query
    int vote;
    int basis; // and shift, that the queries are coded for
    int shift;
    bool in_window;
    int number; // of the block, in the window or among the tiles
} state;

static inline int group_of(const state *s) {
    return s->c->given.attention.heads / s->c->given.cache.heads;
}

static inline int query_head_of(const state *s, int row) {
    return s->head * group_of(s) + TQ_MIN(s->first_row + row, s->last_row) % group_of(s);
}

static inline int token_of(const state *s, int row) {
    return TQ_MIN(s->first_row + row, s->last_row) / group_of(s);
}

static inline TQ_GLOBAL const float *query_of(const state *s, int row) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    return (TQ_GLOBAL const float *)s->c->input0 + s->slice * attention->slice_stride +
           token_of(s, row) * attention->token_stride + query_head_of(s, row) * attention->head_stride;
}

// For a block that is held as rows.
static inline TQ_GLOBAL const uint8_t *row_in_block(const state *s, int side, int token) {
    const int index = s->number * TQ_TILE + token;
    return s->in_window ? slot_row_of(s->c, side, s->head, index) : tile_row_of(s->c, side, s->head, index);
}

// Rounds some channels of every query to bytes, with a step for each band.
static inline void round_queries(const state *s, int first, int count) {
    FOR_THREADS(item, s->rows * count / 4) {
        const int place = item / (count / 4) * s->size + first + item % (count / 4) * 4;
        const float unit = largest_in_band(FLOATS(queries) + place / TQ_BAND * TQ_BAND) / 127;
        uint32_t word = 0;
        for (int i = 0; i < 4; i++) {
            word |= rounded_byte(FLOATS(queries)[place + i] * (unit > 1e-30F ? 1 / unit : 0)) << 8 * i;
        }
        WORDS(query_words)[place / 4] = word;
        if (place % TQ_BAND == 0) {
            FLOATS(query_steps)[place / TQ_BAND] = unit;
        }
    }
    tq_barrier();
}

static inline void load_queries(const state *s) {
    const int rotated = s->c->given.cache.shared ? rotated_size(s->c, VALUES) : 0;
    FOR_THREADS(item, s->rows * s->size) {
        FLOATS(queries)[item] = query_of(s, item / s->size)[item % s->size];
    }
    tq_barrier();
    rotate_values(FLOATS(queries), s->rows, s->size, rotated, false);
    round_queries(s, 0, rotated);
}

// As tq_code_query does it. The window needs the queries as they came, so it is attended to first.
static inline void code_queries(const state *s, tq_basis basis, int size) {
    if (MAY_SKIP(size == 0)) {
        return;
    }
    const int shared = s->c->given.cache.shared;
    const int bands = size / TQ_BAND;
    FOR_THREADS(item, s->rows * size) {
        TQ_GLOBAL const float *query = query_of(s, item / size) + shared;
        const int channel = basis.order[item % size];
        const turning turn = turning_of(s->c, channel, s->shift, true);
        FLOATS(stage)
        [item] = (turn.own * query[channel] + turn.other * query[turn.partner]) /
                 tq_brain_to_float(basis.weights[item % size]);
    }
    tq_barrier();
    FOR_THREADS(item, s->rows * size) {
        float sum = 0;
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            const float term = FLOATS(stage)[item / TQ_BAND * TQ_BAND + i];
            sum += 0x6996 >> (item & i) & 1 ? -term : term; // by the parity of their common bits
        }
        FLOATS(queries)[item / size * s->size + shared + item % size] = sum / 4;
    }
    FOR_THREADS(item, s->rows * bands) {
        float product = 0;
        for (int i = 0, at = item % bands * TQ_BAND; i < TQ_BAND; i++, at++) {
            product += FLOATS(stage)[item * TQ_BAND + i] * tq_brain_to_float(basis.weights[at]) *
                       tq_half_to_float(basis.offsets[at]);
        }
        FLOATS(offset_products)[item] = product;
    }
    FOR_THREADS(band, bands) {
        WORDS(band_planes)[band] = (uint32_t)key_band_offset(s->c, basis, band);
    }
    tq_barrier();
    round_queries(s, shared, size);
}

// ---- Rows of f16 ----

static inline void score_halves(const state *s, int side, int size, int first_channel) {
    const int lines = s->c->given.attention.stage_lines;
    if (MAY_SKIP(size == 0)) {
        return;
    }
    int first = 0;
    TQ_ROLLED
    do {
        const int count = TQ_MIN(lines, size / 2 - first);
        FOR_THREADS(item, TQ_TILE * lines) {
            const int line = item & (lines - 1);
            const int token = item / lines;
            if (line < count && WORDS(seen)[token]) {
                TQ_GLOBAL const uint16_t *pair =
                    (TQ_GLOBAL const uint16_t *)row_in_block(s, side, token) + 2 * (first + line);
                WORDS(stage)[line * PAIR_STRIDE + token] = pair[0] | (uint32_t)pair[1] << 16;
            }
        }
        tq_barrier();
        FOR_THREADS(token, TQ_TILE) {
            float sums[TQ_MOST_GROUP_ROWS] = {0};
            for (int line = 0; WORDS(seen)[token] && line < count; line++) {
                const uint32_t pair = WORDS(stage)[line * PAIR_STRIDE + token];
                FOR_ROWS(row) {
                    TQ_LOCAL const float *query = FLOATS(queries) + row * s->size + first_channel + 2 * (first + line);
                    sums[row] += query[0] * tq_half_to_float((uint16_t)pair) +
                                 query[1] * tq_half_to_float((uint16_t)(pair >> 16));
                }
            }
            FOR_ROWS(row) {
                FLOATS(scores)[row * TQ_TILE + token] += sums[row];
            }
        }
        tq_barrier();
    } while ((first += lines) < size / 2);
}

// ---- Bytes ----

// Adds a staged band, which is band `query_band` of the queries.
static inline void dot_with_queries(const state *s, int staged_band, int query_band, int token, float scale,
                                    float *sums) {
    TQ_LOCAL const uint32_t *levels = WORDS(stage) + 4 * staged_band * TQ_STAGE_STRIDE + token;
    const four_words key = {levels[0], levels[TQ_STAGE_STRIDE], levels[2 * TQ_STAGE_STRIDE],
                            levels[3 * TQ_STAGE_STRIDE]};
    FOR_ROWS(row) {
        const int band = row * (s->size / TQ_BAND) + query_band;
        const int product =
            dot_band(key.a, key.b, key.c, key.d, ((TQ_LOCAL const four_words *)WORDS(query_words))[band], 0);
        sums[row] += (float)product * (FLOATS(query_steps)[band] * scale);
    }
}

// Under MLA: the part of the keys that is stored as values.
static inline void score_values(const state *s, int size) {
    const tq_side_layout *values = &s->c->given.cache.values;
    const int channels = 4 * s->c->given.attention.stage_lines;
    const bool as_rows = s->in_window || values->format != TQ_PLANES;
    TQ_LOCAL uint8_t *staged = (TQ_LOCAL uint8_t *)WORDS(stage);
    if (MAY_SKIP(size == 0)) {
        return;
    }
    int first = 0;
    TQ_ROLLED
    do {
        const int count = TQ_MIN(channels, size - first);
        FOR_THREADS(item, count * TQ_PARTS) {
            const int i = item % count;
            const int part = item / count;
            uint32_t levels[8] = {0};
            if (!as_rows) {
                unpack_values(s->c, tile_of(s->c, VALUES, s->head, s->number), first + i,
                              tq_value_width(values, (first + i) / TQ_BAND), part, levels);
            }
            TQ_UNROLL
            for (int place = 0; place < 32; place++) {
                const int token = tq_token_of(8 * part + place / 4, place % 4);
                staged[4 * (i / 4 * TQ_STAGE_STRIDE + token) + i % 4] =
                    as_rows && WORDS(seen)[token] ? row_in_block(s, VALUES, token)[first + i]
                                                  : (uint8_t)(levels[place / 4] >> 8 * (place % 4));
            }
        }
        tq_barrier();
        FOR_THREADS(token, TQ_TILE) {
            float sums[TQ_MOST_GROUP_ROWS] = {0};
            for (int band = first / TQ_BAND; WORDS(seen)[token] && band < (first + count) / TQ_BAND; band++) {
                const float scale = as_rows ? tq_scale_value(row_in_block(s, VALUES, token)[size + band])
                                            : FLOATS(value_scales)[token] * value_unit(s->c, band);
                dot_with_queries(s, band - first / TQ_BAND, band, token, scale, sums);
            }
            FOR_ROWS(row) {
                FLOATS(scores)[row * TQ_TILE + token] += sums[row];
            }
        }
        tq_barrier();
    } while ((first += channels) < size);
}

static inline bool awaits_present_coding(const state *s, uint32_t tag) {
    return tag < TQ_TAG_SLOT && frame_of(s->c, (int)tag)->basis == s->basis &&
           frame_of(s->c, (int)tag)->shift == s->shift;
}

// The codes of every cell whose frame has the basis and shift that the queries are coded for.
static inline void score_codes(const state *s, tq_basis basis, int size) {
    TQ_GLOBAL const uint32_t *tile = (TQ_GLOBAL const uint32_t *)tile_of(s->c, KEYS, s->head, s->number);
    const int lines = s->c->given.attention.stage_lines;
    if (MAY_SKIP(size == 0)) {
        return;
    }
    int first = 0;
    TQ_ROLLED
    do {
        const int count = TQ_MIN(lines, size / 4 - first);
        FOR_THREADS(item, count * TQ_PLANE_WORDS) {
            const int line = (int)((uint32_t)item / TQ_PLANE_WORDS);
            const int lane = item & (TQ_PLANE_WORDS - 1);
            uint32_t levels[8];
            unpack_keys(s->c, basis, tile + WORDS(band_planes)[(first + line) >> 2], first + line, lane, levels);
            TQ_UNROLL
            for (int j = 0; j < 8; j++) {
                WORDS(stage)[line * TQ_STAGE_STRIDE + 16 * j + lane] = levels[j];
            }
        }
        tq_barrier();
        FOR_THREADS(token, TQ_TILE) {
            const uint32_t tag = WORDS(tags)[token];
            if (!awaits_present_coding(s, tag)) {
                continue;
            }
            const int exponent = tq_key_nibble(tile, 0, token);
            const float gain = exponent == TQ_EXPONENT_NAN ? NAN : *frame_head_of(s->c, (int)tag, s->head);
            float sums[TQ_MOST_GROUP_ROWS] = {0};
            for (int band = first / 4; band < (first + count) / 4; band++) {
                dot_with_queries(s, band - first / 4, s->c->given.cache.shared / TQ_BAND + band, token,
                                 key_scale(basis, tile, exponent, band, token), sums);
            }
            FOR_ROWS(row) {
                FLOATS(scores)[row * TQ_TILE + token] += sums[row] * gain;
            }
            WORDS(tags)[token] = first + count == size / 4 ? tag | DOTTED : tag;
        }
        tq_barrier();
    } while ((first += lines) < size / 4);
}

// The queries' products with a frame's mean go to the frame's cells.
static inline void score_mean(const state *s, int frame, int size) {
    const int bands = size / TQ_BAND;
    TQ_GLOBAL const uint8_t *mean = mean_of(s->c, frame, s->head);
    FOR_THREADS(item, s->rows * bands) {
        const int band = item % bands;
        TQ_LOCAL const float *query =
            FLOATS(queries) + item / bands * s->size + s->c->given.cache.shared + band * TQ_BAND;
        float product = 0;
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            product += query[i] * (float)(int8_t)(((TQ_GLOBAL const uint32_t *)mean)[4 * band + i / 4] >> 8 * (i % 4));
        }
        FLOATS(band_biases)[item] = product * tq_scale_value(mean[size + band]) + FLOATS(offset_products)[item];
    }
    tq_barrier();
    FOR_THREADS(token, TQ_TILE) {
        const int mine = (WORDS(tags)[token] & NO_FRAME) == (uint32_t)frame ? bands : 0;
        float sums[TQ_MOST_GROUP_ROWS] = {0};
        for (int band = 0; band < mine; band++) {
            FOR_ROWS(row) {
                sums[row] += FLOATS(band_biases)[row * bands + band];
            }
        }
        FOR_ROWS(row) {
            FLOATS(scores)[row * TQ_TILE + token] += sums[row];
        }
    }
}

// The least frame above `done` that a visible cell has, doubled, plus 1 if its codes have been scored. Each vote clears
// the word of the next, which no thread can still be reading.
static inline uint32_t next_frame(state *s, uint32_t done) {
    TQ_LOCAL uint32_t *vote = s->c->shared + s->vote;
    s->vote = (s->vote + 1) % VOTES;
    FOR_THREADS(token, TQ_TILE) {
        const uint32_t tag = WORDS(tags)[token];
        if ((tag & NO_FRAME) > done && tag != NO_FRAME && (token == 0 || WORDS(tags)[token - 1] != tag)) {
            tq_atomic_min(vote, 2 * (tag & NO_FRAME) + tag / DOTTED);
        }
        if (token == 0) {
            s->c->shared[s->vote] = 2 * NO_FRAME;
        }
    }
    tq_barrier();
    return *vote;
}

static inline void score_frames(state *s) {
    uint32_t next = next_frame(s, 0);
    if (MAY_SKIP(next / 2 == NO_FRAME)) {
        return;
    }
    do {
        const int size = next / 2 == NO_FRAME ? 0 : s->c->given.cache.keys.size;
        const int frame = size ? (int)next / 2 : 0;
        const tq_basis basis = basis_of(s->c, frame, s->head);
        const bool recodes = size > 0 && !awaits_present_coding(s, (uint32_t)frame);
        s->basis = recodes ? frame_of(s->c, frame)->basis : s->basis;
        s->shift = recodes ? frame_of(s->c, frame)->shift : s->shift;
        code_queries(s, basis, recodes ? size : 0);
        score_codes(s, basis, next % 2 ? 0 : size);
        score_mean(s, frame, size);
        next = next_frame(s, next / 2);
    } while (next / 2 != NO_FRAME);
}

static inline void score_block(state *s) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    const bool has_codes = !s->in_window && cache->keys.format != TQ_HALVES;
    const bool shares_halves = cache->values.format == TQ_HALVES;
    int side = KEYS;
    TQ_ROLLED
    do {
        const int size = side == KEYS ? (has_codes ? 0 : cache->keys.size) : (shares_halves ? cache->shared : 0);
        score_halves(s, side, size, side == KEYS ? cache->shared : 0);
    } while (++side <= (shares_halves ? VALUES : KEYS));
    score_values(s, shares_halves ? 0 : cache->shared);
    score_frames(s);
}
