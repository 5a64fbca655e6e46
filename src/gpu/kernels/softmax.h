// Turns a round's scores into weights, where they lie. Scores are in octaves.
//
// Values that are rows get f16. Value planes get each weight, times its value's scale, in 15 bits of the heaviest in
// its part: eight words of high bytes, and eight of low ones. One byte would lose the many small weights beside a peak.
#pragma once

#include "gpu/kernels/queries.h"

#define OCTAVES_PER_UNIT 1.442695F
#define HEAVIEST_WEIGHT (127 * 256.0F)

// These follow the weights of a part and a row.
typedef struct __attribute__((aligned(16))) {
    int start;  // of the dot product: minus the share of the levels' zero
    float step; // what a weight of 1 is worth
    float total;
    float unused;
} weight_terms;

static inline TQ_LOCAL weight_terms *terms_of(const state *s, int part, int row) {
    return (TQ_LOCAL weight_terms *)(scores_of(s, part, row) + TQ_PART);
}

static inline bool has_value_planes(const state *s) {
    return !s->in_window && s->c->given.cache.values.format == TQ_PLANES;
}

// The rare steps, for models with a soft cap or with biases in the mask.
static inline void adjust_scores(const state *s, int part, int row, uint32_t seen) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    TQ_GLOBAL const uint16_t *biases = (TQ_GLOBAL const uint16_t *)(s->c->input1 + attention->mask_biases);
    const float slope = tq_alibi_slope(attention->alibi_bias, attention->heads, (int)WORDS(row_heads)[row]);
    TQ_ROLLED
    for (int place = 0; place < TQ_PART; place++) {
        float score = scores_of(s, part, row)[place] * attention->scale;
        if (attention->softcap != 0) {
            score = attention->softcap * (1 - 2 / (exp2f(2 * OCTAVES_PER_UNIT * score / attention->softcap) + 1));
        }
        if (attention->mask_biases && seen >> place & 1) {
            const int cell = s->in_window ? seen_slot_at(s, part, place).cell : sealed_cell_at(s, part, place);
            score += slope * tq_half_to_float(biases[mask_row_of(s, row) * TQ_TILE + column_of(s, cell)]);
        }
        scores_of(s, part, row)[place] = score;
    }
}

// Stores the weights for value planes, and sets their terms.
static inline void round_weights(const state *s, int part, int row, uint32_t seen, float weights[TQ_PART],
                                 weight_terms *terms) {
    TQ_GLOBAL const uint8_t *tile = tile_of(s->c, VALUES, s->head, tile_of_part(s, part));
    float heaviest = 0;
    TQ_UNROLL
    for (int place = 0; place < TQ_PART; place++) {
        const uint32_t four_codes =
            *(TQ_GLOBAL const uint32_t *)(tile + token_at(part & 3, 0) + token_at(0, place & ~3));
        const float scale = tq_scale_value((int)(four_codes >> 8 * (place % 4) & 0xFF));
        weights[place] = seen >> place & 1 ? weights[place] * scale : 0;
        terms->total += weights[place] * 0.0F; // a value that is NaN spoils the result, as it would in floats
        heaviest = fmaxf(heaviest, weights[place]);
    }
    const float to_steps = heaviest > 1e-30F ? HEAVIEST_WEIGHT / heaviest : 0;
    uint32_t high[8] = {0};
    uint32_t low[8] = {0};
    int sums[2] = {0};
    FOR_EIGHT(word) {
        TQ_UNROLL
        for (int byte = 0; byte < 4; byte++) {
            // Both bytes are signed, so the low one is rounded to lie 128 above its value.
            const uint32_t bits =
                tq_float_bits(fmaf(weights[bit_of_level(word, byte)], to_steps, INTEGER_ANCHOR + 128));
            high[word] |= (bits >> 8 & 0xFF) << 8 * byte;
            low[word] |= (bits & 0xFF) << 8 * byte;
        }
        low[word] ^= SIGN_BITS;
        sums[0] = tq_dot_bytes(high[word], 0x01010101, sums[0]);
        sums[1] = tq_dot_bytes(low[word], 0x01010101, sums[1]);
    }
    TQ_LOCAL four_words *stored = (TQ_LOCAL four_words *)scores_of(s, part, row);
    TQ_UNROLL
    for (int i = 0; i < 2; i++) {
        const four_words some_high = {high[4 * i], high[4 * i + 1], high[4 * i + 2], high[4 * i + 3]};
        const four_words some_low = {low[4 * i], low[4 * i + 1], low[4 * i + 2], low[4 * i + 3]};
        stored[i] = some_high;
        stored[2 + i] = some_low;
    }
    terms->start = -TQ_LEVEL_ZERO * (256 * sums[0] + sums[1]);
    terms->step = heaviest * (1 / HEAVIEST_WEIGHT);
}

// The weights of a part, relative to its own largest score, which is returned.
static inline float weigh_part(const state *s, int part, int row) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    const uint32_t seen = WORDS(seen)[part * s->rows + row];
    TQ_LOCAL four_floats *stored = (TQ_LOCAL four_floats *)scores_of(s, part, row);
    float to_octaves = attention->scale * OCTAVES_PER_UNIT;
    if (attention->softcap != 0 || attention->mask_biases) {
        adjust_scores(s, part, row, seen);
        to_octaves = OCTAVES_PER_UNIT;
    }
    float weights[TQ_PART];
    float top = TQ_NO_SCORE;
    FOR_EIGHT(i) {
        const four_floats some = stored[i];
        const float scores[4] = {some.a, some.b, some.c, some.d};
        TQ_UNROLL
        for (int k = 0; k < 4; k++) {
            weights[4 * i + k] = seen >> (4 * i + k) & 1 ? scores[k] * to_octaves : -INFINITY;
            top = fmaxf(top, weights[4 * i + k]);
        }
    }
    weight_terms terms = {0, 1, 0, 0};
    TQ_UNROLL
    for (int place = 0; place < TQ_PART; place++) {
        weights[place] = exp2f(weights[place] - top);
        terms.total += weights[place];
    }
    if (has_value_planes(s)) {
        round_weights(s, part, row, seen, weights, &terms);
    } else {
        TQ_UNROLL
        for (int i = 0; i < TQ_PART / 8; i++) {
            // Weights are scaled up, so that f16 holds the small ones too.
            ((TQ_LOCAL four_words *)stored)[i] = eight_halves(weights + 8 * i, HEAVIEST_WEIGHT);
        }
        terms.step = 1 / HEAVIEST_WEIGHT;
    }
    *terms_of(s, part, row) = terms;
    return top;
}

// Each row has two words for its largest score so far. Rounds take turns at them.
static inline void find_weights(const state *s) {
    const int parity = s->rounds_added & 1;
    FOR_THREADS(item, TQ_MOST_PARTS * s->rows) {
        const int part = item / s->rows;
        const int row = item % s->rows;
        FLOATS(tops)[row * TQ_MOST_PARTS + part] = part < s->parts ? weigh_part(s, part, row) : TQ_NO_SCORE;
    }
    tq_barrier();
    FOR_THREADS(item, TQ_MOST_PARTS * s->rows) {
        const int part = item / s->rows;
        const int row = item % s->rows;
        const float before = FLOATS(largest)[2 * row + parity];
        float largest = before;
        TQ_UNROLL
        for (int i = 0; i < TQ_MOST_PARTS / 4; i++) {
            const four_floats tops = ((TQ_LOCAL const four_floats *)FLOATS(tops))[row * (TQ_MOST_PARTS / 4) + i];
            largest = fmaxf(fmaxf(largest, fmaxf(tops.a, tops.b)), fmaxf(tops.c, tops.d));
        }
        if (part < s->parts) {
            const float factor = exp2f(FLOATS(tops)[row * TQ_MOST_PARTS + part] - largest);
            terms_of(s, part, row)->step *= factor;
            terms_of(s, part, row)->total *= factor;
        }
        if (part == 0) {
            FLOATS(largest)[2 * row + 1 - parity] = largest;
            FLOATS(fades)[row] = exp2f(before - largest);
        }
    }
    // The next round's cells offer their frames to an empty table.
    FOR_THREADS(entry, TQ_FRAME_ENTRIES) {
        WORDS(frames)[entry] = NO_OFFER;
    }
    tq_barrier();
}
