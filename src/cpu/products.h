// The matrix products of attention, for one query against one block of 128 cells.
//
// Sealed cells use integer dot products, and the vector ports limit them: on AVX2, 11 operations per 128 products for
// keys and 9 for values; with VNNI or NEON, 6 and 4. Rows use float multiply-adds, one load each.
#pragma once

#include "cache/layout.h"
#include "cpu/row_kernels.h"

enum {
    TQ_ACCUMULATORS = 8,
    TQ_ROW_BLOCK = 32, // rows that are held as floats at once
    // Eight levels of up to 64, times bytes whose magnitudes sum to this before rounding, fit in 16 bits.
    TQ_HALF_SUM_LIMIT = 507,
};

// Calls `call(vectors, first)` over `size` lanes in the largest pieces that registers hold; `vectors` is a constant.
#define TQ_IN_PIECES(size, call)                                                                                       \
    for (int first = 0, left = (size) / TQ_LANES; left > 0;) {                                                         \
        const int taken = left >= 8 ? 8 : left >= 4 ? 4 : left >= 2 ? 2 : 1;                                           \
        taken == 8 ? call(8, first) : taken == 4 ? call(4, first) : taken == 2 ? call(2, first) : call(1, first);      \
        first += taken * TQ_LANES;                                                                                     \
        left -= taken;                                                                                                 \
    }

// ---- Scores from levels ----

// A query as signed bytes: per band, four words of them and the start value of their dot product.
enum { TQ_QUERY_BAND_WORDS = 5 };

// Returns what one step of the bytes is worth. `wide` is for keys that use all 8 bits.
static inline float tq_quantize_query(const float *query, int size, bool wide, uint32_t *words) {
    float step = tq_largest_magnitude(query, size) / 127;
#if TQ_DOT_IN_16_BITS
    vf half_sums = {0};
    for (int i = 0; !wide && i < size; i += TQ_BAND) {
        vf sums = v_abs(v_load(query + i)) + v_abs(v_load(query + i + TQ_LANES));
        sums += v_swap(sums, 4);
        half_sums = v_max(sums + v_swap(sums, 1), half_sums);
    }
    const float least_step = v_largest(half_sums) / TQ_HALF_SUM_LIMIT;
    step = least_step > step ? least_step : step;
#endif
    const float factor = step > 1e-30F ? 1 / step : 0;
    for (int i = 0; i < size; i += TQ_BAND, words += TQ_QUERY_BAND_WORDS) {
        tq_round_to_bytes(query + i, factor, words, TQ_BAND);
        const vu bytes[4] = {v_splat_word(words[0]), v_splat_word(words[1]), v_splat_word(words[2]),
                             v_splat_word(words[3])};
        const vi start = wide ? v_dot16_wide_start(bytes) : v_dot16_start(v_splat_word(TQ_LEVEL_ZERO * 0x01010101U), bytes);
        words[4] = (uint32_t)start[0];
    }
    return step;
}

TQ_INLINE void tq_score_levels_as(bool wide, const uint32_t *levels, const float *scales, const uint32_t *query,
                                  int bands, float *products) {
    for (int first = 0; first < TQ_TILE; first += TQ_ACCUMULATORS * TQ_LANES) {
        vf sums[TQ_ACCUMULATORS] = {0};
        const uint32_t *words = query;
        const uint32_t *band_levels = levels + first;
        const float *band_scales = scales + first;
        for (int band = 0; band < bands; band++) {
            const vu bytes[4] = {v_splat_word(words[0]), v_splat_word(words[1]), v_splat_word(words[2]),
                                 v_splat_word(words[3])};
            const vi start = (vi)v_splat_word(words[4]);
            TQ_UNROLL
            for (int i = 0; i < TQ_ACCUMULATORS; i++) {
                const uint32_t *from = band_levels + i * TQ_LANES;
                const vu keys[4] = {v_load_words(from), v_load_words(from + TQ_TILE), v_load_words(from + 2 * TQ_TILE),
                                    v_load_words(from + 3 * TQ_TILE)};
                const vi dot = wide ? v_dot16_wide(start, keys, bytes) : v_dot16(start, keys, bytes);
                sums[i] += v_float(dot) * v_load(band_scales + i * TQ_LANES);
            }
            words += TQ_QUERY_BAND_WORDS;
            band_levels += 4 * TQ_TILE;
            band_scales += TQ_TILE;
        }
        TQ_UNROLL
        for (int i = 0; i < TQ_ACCUMULATORS; i++) {
            v_store(products + first + i * TQ_LANES, sums[i]);
        }
    }
}

// The query's product with each token of tq_unpack_keys, in steps of the query.
static inline void tq_score_levels(bool wide, const uint32_t *levels, const float *scales, const uint32_t *query,
                                   int bands, float *products) {
    if (wide) {
        tq_score_levels_as(true, levels, scales, query, bands, products);
    } else {
        tq_score_levels_as(false, levels, scales, query, bands, products);
    }
}

// ---- Sums of levels ----

typedef struct {
    uint32_t quads[TQ_QUADS]; // unsigned bytes
    float step;
    int32_t start; // cancels TQ_VALUE_BIAS
} tq_byte_weights;

// Folds each token's scale into its weight, and rounds the products to bytes.
static inline void tq_quantize_weights(const float *weights, const float *scales, tq_byte_weights *bytes) {
    vf scaled[TQ_TILE / TQ_LANES];
    vf largest = {0};
    vf half_sums[2] = {0};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE / TQ_LANES; i++) {
        scaled[i] = v_load(weights + i * TQ_LANES) * v_load(scales + i * TQ_LANES);
        largest = v_max(scaled[i], largest);
        half_sums[tq_byte_in_quad(i * TQ_LANES) / 2] += scaled[i];
    }
    largest *= 1.0F / 255;
    if (TQ_DOT_IN_16_BITS) {
        largest = v_max(v_max(half_sums[0], half_sums[1]) * (1.0F / TQ_HALF_SUM_LIMIT), largest);
    }
    bytes->step = v_largest(largest);
    const float factor = bytes->step > 1e-37F ? 1 / bytes->step : 0;
    vi total = {0};
    TQ_UNROLL
    for (int quad = 0; quad < TQ_QUADS; quad += TQ_LANES) {
        vu word = {0};
        TQ_UNROLL
        for (int byte = 0; byte < 4; byte++) {
            const vi rounded = v_round(scaled[(quad / 16 * 64 + byte * 16 + quad % 16) / TQ_LANES] * factor);
            word |= (vu)rounded << 8 * byte;
            total += rounded;
        }
        v_store_words(bytes->quads + quad, word);
    }
    bytes->start = TQ_VALUE_BIAS ? -TQ_VALUE_BIAS * (int32_t)v_sum(v_float(total)) : 0;
}

TQ_INLINE void tq_add_level_piece(int vectors, int first, const uint32_t *levels, size_t size, const float *units,
                                  const tq_byte_weights *weights, float *sums) {
    vi dots[TQ_ACCUMULATORS];
    TQ_UNROLL
    for (int i = 0; i < vectors; i++) {
        dots[i] = (vi)v_splat_word((uint32_t)weights->start);
    }
    // Quads 8 apart hold the tokens whose weights tq_quantize_weights kept within a half sum.
    for (int quad = 0; quad < 8; quad++) {
        const uint32_t *words = weights->quads + quad;
        const vu bytes[4] = {v_splat_word(words[0]), v_splat_word(words[8]), v_splat_word(words[16]),
                             v_splat_word(words[24])};
        TQ_UNROLL
        for (int i = 0; i < vectors; i++) {
            const uint32_t *from = levels + (size_t)quad * size + first + i * TQ_LANES;
            const vu values[4] = {v_load_words(from), v_load_words(from + 8 * size), v_load_words(from + 16 * size),
                                  v_load_words(from + 24 * size)};
            dots[i] = v_dot16_weights(dots[i], bytes, values);
        }
    }
    TQ_UNROLL
    for (int i = 0; i < vectors; i++) {
        const int channel = first + i * TQ_LANES;
        v_store(sums + channel, v_load(sums + channel) + v_float(dots[i]) * weights->step * v_load(units + channel));
    }
}

// Adds the weighted tokens of tq_unpack_values to `sums`. `units` has tq_value_unit for each channel.
static inline void tq_add_levels(const uint32_t *levels, int size, const float *units, const tq_byte_weights *weights,
                                 float *sums) {
#define TQ_CALL(vectors, first) tq_add_level_piece(vectors, first, levels, (size_t)size, units, weights, sums)
    TQ_IN_PIECES(size, TQ_CALL)
#undef TQ_CALL
}

// ---- Rows of floats ----

// Adds the query's product with each of TQ_ROW_BLOCK rows that is `seen` to its score.
static inline void tq_score_rows(const float *rows, int size, const float *query, uint32_t seen, float *scores) {
    for (int first = 0; first < TQ_ROW_BLOCK; first += TQ_LANES) {
        if ((seen >> first & ((1U << TQ_LANES) - 1)) == 0) {
            continue;
        }
        vf sums[TQ_LANES] = {0};
        for (int i = 0; i < size; i += TQ_LANES) {
            const vf channels = v_load(query + i);
            TQ_UNROLL
            for (int row = 0; row < TQ_LANES; row++) {
                sums[row] += channels * v_load(rows + (size_t)(first + row) * (size_t)size + i);
            }
        }
        const vf before = v_load(scores + first);
        v_store(scores + first, v_select_bits(seen, first, before + v_sum_each(sums), before));
    }
}

TQ_INLINE void tq_add_row_piece(int vectors, int first, const float *rows, size_t size, const float *weights,
                                uint32_t seen, float *sums) {
    vf totals[TQ_ACCUMULATORS];
    TQ_UNROLL
    for (int i = 0; i < vectors; i++) {
        totals[i] = v_load(sums + first + i * TQ_LANES);
    }
    for (; seen; seen &= seen - 1) {
        const size_t row = (size_t)__builtin_ctz(seen);
        TQ_UNROLL
        for (int i = 0; i < vectors; i++) {
            totals[i] += weights[row] * v_load(rows + row * size + first + i * TQ_LANES);
        }
    }
    TQ_UNROLL
    for (int i = 0; i < vectors; i++) {
        v_store(sums + first + i * TQ_LANES, totals[i]);
    }
}

// Rows that are not `seen` are never read: a weight of zero would not stop another sequence's NaN.
static inline void tq_add_rows(const float *rows, int size, const float *weights, uint32_t seen, float *sums) {
#define TQ_CALL(vectors, first) tq_add_row_piece(vectors, first, rows, (size_t)size, weights, seen, sums)
    TQ_IN_PIECES(size, TQ_CALL)
#undef TQ_CALL
}
