// A group's queries: as floats for rows and means, and as bytes for codes.
#pragma once

#include "gpu/kernels/round.h"

// A float that holds this number, plus any integer below 2^22, has that integer in its lowest bits. A dot product that
// starts from those bits is thus a float without a conversion.
#define INTEGER_ANCHOR 12582912.0F

// What goes with the bytes of a band of a query.
typedef struct __attribute__((aligned(16))) {
    uint32_t start; // of the dot product: the anchor, less the share of the levels' zero
    float step;
    float anchor;         // times minus the step
    float offset_product; // with the basis's offsets
} band_terms;

typedef struct {
    four_words bytes;
    band_terms terms;
} query_band;

// Where a band of keys lies in a tile, and its scale, under the basis that the queries are coded for.
typedef struct __attribute__((aligned(16))) {
    int offset;
    int width;
    int width_before;
    int rung;
} key_band;

static inline TQ_GLOBAL const float *given_query(const state *s, int row) {
    return query_at(s->c, s->slice, (int)WORDS(row_tokens)[row], (int)WORDS(row_heads)[row]);
}

static inline TQ_LOCAL float *query_of(const state *s, int row) {
    return FLOATS(queries) + row * (s->size + TQ_ROW_PADDING);
}

static inline TQ_LOCAL query_band *query_band_of(const state *s, int band, int row) {
    return (TQ_LOCAL query_band *)WORDS(query_bands) + band * s->rows + row;
}

static inline void round_query_band(const state *s, int band, int row, int level_zero, float offset_product) {
    TQ_LOCAL const float *x = query_of(s, row) + band * TQ_BAND;
    // Without its two lowest bits, the step's product with the anchor is exact.
    const float step = tq_float_from_bits(tq_float_bits(largest_in_band(x) * (1 / 127.0F)) & ~3U);
    const float to_bytes = step > 1e-30F ? 1 / step : 0;
    uint32_t words[4] = {0};
    TQ_UNROLL
    for (int i = 0; i < TQ_BAND; i++) {
        words[i / 4] |= rounded_byte(x[i] * to_bytes) << 8 * (i % 4);
    }
    const four_words bytes = {words[0], words[1], words[2], words[3]};
    const int sum = dot_band(0x01010101, 0x01010101, 0x01010101, 0x01010101, bytes, 0);
    const band_terms terms = {tq_float_bits(INTEGER_ANCHOR) - (uint32_t)(level_zero * sum), step,
                              -INTEGER_ANCHOR * step, offset_product};
    query_band_of(s, band, row)->bytes = bytes;
    query_band_of(s, band, row)->terms = terms;
}

// Under MLA, the channels that meet values are rotated as those are. The caller waits before it reads the bytes.
static inline void load_queries(const state *s) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    const int rotated = cache->shared ? rotated_size(s->c, VALUES) : 0;
    FOR_THREADS(channel, s->in_window || cache->keys.format == TQ_HALVES ? s->size : cache->shared) {
        FOR_ROWS(row) {
            query_of(s, row)[channel] = given_query(s, row)[channel];
        }
    }
    if (MAY_SKIP(rotated == 0)) {
        return;
    }
    tq_barrier();
    rotate_values(FLOATS(queries), s->rows, s->size + TQ_ROW_PADDING, rotated, false);
    FOR_THREADS(item, rotated / TQ_BAND * s->rows) {
        round_query_band(s, item / s->rows, item % s->rows, TQ_LEVEL_ZERO, 0);
    }
}

// As tq_code_query does it. A size of 0 does nothing.
static inline void code_queries(const state *s, tq_basis basis, int size) {
    if (MAY_SKIP(size == 0)) {
        return;
    }
    const int shared = s->c->given.cache.shared;
    FOR_THREADS(place, size) {
        const int channel = basis.order[place];
        const turning turn = turning_of(s->c, channel, s->shift, true);
        const float factor = 1 / tq_brain_to_float(basis.weights[place]);
        FOR_ROWS(row) {
            TQ_GLOBAL const float *query = given_query(s, row) + shared;
            query_of(s, row)[shared + place] = (turn.own * query[channel] + turn.other * query[turn.partner]) * factor;
        }
    }
    FOR_THREADS(band, size / TQ_BAND) {
        const key_band found = {key_band_offset(s->c, basis, band), basis.widths[band],
                                band > 0 ? basis.widths[band - 1] : 0, basis.rungs[band]};
        ((TQ_LOCAL key_band *)WORDS(bands))[band] = found;
    }
    tq_barrier();
    FOR_THREADS(item, size / TQ_BAND * s->rows) {
        const int band = item / s->rows;
        TQ_LOCAL float *query = query_of(s, item % s->rows) + shared + band * TQ_BAND;
        float x[TQ_BAND];
        float offset_product = 0;
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            x[i] = query[i];
            offset_product += x[i] * tq_brain_to_float(basis.weights[band * TQ_BAND + i]) *
                              tq_half_to_float(basis.offsets[band * TQ_BAND + i]);
        }
        hadamard_band(x);
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            query[i] = x[i];
        }
        round_query_band(s, shared / TQ_BAND + band, item % s->rows,
                         basis.widths[band] == TQ_BYTE_WIDTH ? 0 : TQ_LEVEL_ZERO, offset_product);
    }
    tq_barrier();
}
