// The matrix products of attention, for a few queries against one block of 128 cells.
//
// Sealed cells use integer dot products, and the vector ports limit them: on AVX2, 11 operations per 128 products for
// keys and 9 for values; with VNNI or NEON, 6 and 4. Rows use float multiply-adds, which limit them too.
#pragma once

#include "cache/layout.h"
#include "cpu/query_bytes.h"

enum {
    TQ_ACCUMULATORS = 8,
    TQ_PAIR = TQ_REGISTERS / 16,         // queries that share each load of levels
    TQ_FLOAT_QUERIES = TQ_REGISTERS / 8, // likewise, of floats
    TQ_TILE_VECTORS = TQ_TILE / TQ_LANES,
    TQ_ROW_BLOCK = 32, // rows that are held as floats at once
};

// Calls `call(vectors, first)` over `size` lanes in pieces of up to `most` vectors, 4 or 8. `vectors` is a constant.
#define TQ_IN_PIECES(size, most, call)                                                                                 \
    for (int first = 0, left = (size) / TQ_LANES; left > 0;) {                                                         \
        const int taken = left >= 8 && (most) == 8 ? 8 : left >= 4 ? 4 : left >= 2 ? 2 : 1;                            \
        taken == 8 ? call(8, first) : taken == 4 ? call(4, first) : taken == 2 ? call(2, first) : call(1, first);      \
        first += taken * TQ_LANES;                                                                                     \
        left -= taken;                                                                                                 \
    }

// ---- Scores from levels ----

TQ_INLINE void tq_score_levels_as(bool wide, int count, const uint32_t *levels, const float *scales,
                                  const uint32_t *queries, int bands, float products[][TQ_TILE]) {
    const int vectors = TQ_ACCUMULATORS / count;
    for (int first = 0; first < TQ_TILE; first += vectors * TQ_LANES) {
        vf sums[TQ_PAIR][TQ_ACCUMULATORS] = {};
        for (int band = 0; band < bands; band++) {
            vu bytes[TQ_PAIR][TQ_QUERY_BAND_WORDS];
            TQ_UNROLL
            for (int i = 0; i < count * TQ_QUERY_BAND_WORDS; i++) {
                const int query = i / TQ_QUERY_BAND_WORDS;
                const int word = i % TQ_QUERY_BAND_WORDS;
                bytes[query][word] = v_splat_word(queries[(size_t)(query * bands + band) * TQ_QUERY_BAND_WORDS + word]);
            }
            TQ_UNROLL
            for (int i = 0; i < vectors; i++) {
                const uint32_t *from = levels + (size_t)band * 4 * TQ_TILE + first + i * TQ_LANES;
                const vu keys[4] = {v_load_words(from), v_load_words(from + TQ_TILE), v_load_words(from + 2 * TQ_TILE),
                                    v_load_words(from + 3 * TQ_TILE)};
                const vf scale = v_load(scales + (size_t)band * TQ_TILE + first + i * TQ_LANES);
                TQ_UNROLL
                for (int query = 0; query < count; query++) {
                    const vi start = (vi)bytes[query][4];
                    const vi dot = wide ? v_dot16_wide(start, keys, bytes[query]) : v_dot16(start, keys, bytes[query]);
                    sums[query][i] += v_float(dot) * scale;
                }
            }
        }
        TQ_UNROLL
        for (int i = 0; i < count * vectors; i++) {
            v_store(products[i / vectors] + first + i % vectors * TQ_LANES, sums[i / vectors][i % vectors]);
        }
    }
}

// The products of up to TQ_PAIR consecutive queries with each token of tq_unpack_keys, in steps of each query.
static inline void tq_score_levels(bool wide, int count, const uint32_t *levels, const float *scales,
                                   const uint32_t *queries, int bands, float products[][TQ_TILE]) {
#define TQ_CALL(wide, count) tq_score_levels_as(wide, count, levels, scales, queries, bands, products)
    if (count < TQ_PAIR) {
        wide ? TQ_CALL(true, 1) : TQ_CALL(false, 1);
    } else {
        wide ? TQ_CALL(true, TQ_PAIR) : TQ_CALL(false, TQ_PAIR);
    }
#undef TQ_CALL
}

// ---- Sums of levels ----

typedef struct {
    uint32_t quads[TQ_QUADS]; // unsigned bytes
    float step;
    int32_t start; // cancels TQ_VALUE_BIAS
} tq_byte_weights;

// Rounds weights of up to 255. Many that are each too small for a byte can together hold much of the attention, so it
// is their running sum that is rounded, down each lane and on into the next. A weight of 0 stays 0, and the bytes'
// sum is right to half a step.
TQ_INLINE void tq_quantize_weights(const vf weights[TQ_TILE_VECTORS], tq_byte_weights *bytes) {
    vf half_sums[2] = {};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_VECTORS; i++) {
        half_sums[tq_byte_in_quad(i * TQ_LANES) / 2] += weights[i];
    }
    const float half_sum = TQ_DOT_IN_16_BITS ? v_largest(v_max(half_sums[0], half_sums[1])) : 0;
    bytes->step = half_sum > TQ_HALF_SUM_LIMIT ? half_sum / TQ_HALF_SUM_LIMIT : 1;
    const float factor = 1 / bytes->step;

    vf running = v_sums_before(half_sums[0] + half_sums[1]) * factor;
    vu rounded[TQ_TILE_VECTORS + 1];
    rounded[0] = (vu)v_round(running);
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_VECTORS; i++) {
        running += weights[i] * factor;
        rounded[i + 1] = (vu)v_round(running);
    }
    TQ_UNROLL
    for (int quad = 0; quad < TQ_QUADS; quad += TQ_LANES) {
        vu word = {};
        TQ_UNROLL
        for (int byte = 0; byte < 4; byte++) {
            const int i = (quad / 16 * 64 + byte * 16 + quad % 16) / TQ_LANES;
            word |= (rounded[i + 1] - rounded[i]) << 8 * byte;
        }
        v_store_words(bytes->quads + quad, word);
    }
    // Weights that are NaN round to anything, which must not overflow here.
    const vi totals = (vi)(rounded[TQ_TILE_VECTORS] - rounded[0]) & UINT16_MAX;
    bytes->start = -TQ_VALUE_BIAS * (int32_t)v_sum(v_float(totals));
}

// One query's sums become sums * fade + gain * the weighted levels.
typedef struct {
    const tq_byte_weights *weights;
    float *sums;
    float fade;
    float gain;
} tq_level_sum;

TQ_INLINE void tq_add_level_piece(int count, int vectors, int first, const uint32_t *levels, size_t size,
                                  const tq_level_sum *queries) {
    vi dots[TQ_PAIR][TQ_ACCUMULATORS];
    TQ_UNROLL
    for (int i = 0; i < count * vectors; i++) {
        dots[i / vectors][i % vectors] =
            (vi)v_splat_word(TQ_VALUE_BIAS ? (uint32_t)queries[i / vectors].weights->start : 0);
    }
    // Quads 8 apart hold the tokens whose weights tq_quantize_weights kept within a half sum.
    _Pragma("GCC unroll 1") for (int quad = 0; quad < 8; quad++) {
        vu bytes[TQ_PAIR][4];
        TQ_UNROLL
        for (int i = 0; i < count * 4; i++) {
            bytes[i / 4][i % 4] = v_splat_word(queries[i / 4].weights->quads[quad + 8 * (i % 4)]);
        }
        TQ_UNROLL
        for (int i = 0; i < vectors; i++) {
            const uint32_t *from = levels + (size_t)quad * size + first + i * TQ_LANES;
            const vu values[4] = {v_load_words(from), v_load_words(from + 8 * size), v_load_words(from + 16 * size),
                                  v_load_words(from + 24 * size)};
            TQ_UNROLL
            for (int query = 0; query < count; query++) {
                dots[query][i] = v_dot16_weights(dots[query][i], bytes[query], values);
            }
        }
    }
    TQ_UNROLL
    for (int query = 0; query < count; query++) {
        const tq_level_sum to = queries[query];
        TQ_UNROLL
        for (int i = 0; i < vectors; i++) {
            float *sums = to.sums + first + i * TQ_LANES;
            v_store(sums, v_load(sums) * to.fade + v_float(dots[query][i]) * to.gain);
        }
    }
}

// Adds the weighted tokens of tq_unpack_values for up to TQ_PAIR queries.
static inline void tq_add_levels(int count, const uint32_t *levels, int size, const tq_level_sum *queries) {
#define TQ_CALL(vectors, first)                                                                                        \
    (count < TQ_PAIR ? tq_add_level_piece(1, vectors, first, levels, (size_t)size, queries)                            \
                     : tq_add_level_piece(TQ_PAIR, vectors, first, levels, (size_t)size, queries))
    TQ_IN_PIECES(size, 8, TQ_CALL)
#undef TQ_CALL
}

// ---- Rows of floats ----

// Turns TQ_LANES rows into a vector for each channel, in place: that of channel c starts in row c % TQ_LANES.
static inline void tq_transpose_rows(float *rows, int size) {
    for (int first = 0; first < size; first += TQ_LANES) {
        vu square[TQ_LANES];
        TQ_UNROLL
        for (int i = 0; i < TQ_LANES; i++) {
            square[i] = v_load_words(rows + (size_t)i * (size_t)size + first);
        }
        v_transpose(square);
        TQ_UNROLL
        for (int i = 0; i < TQ_LANES; i++) {
            v_store_words(rows + (size_t)i * (size_t)size + first, square[i]);
        }
    }
}

// Adds the products of `count` queries, a constant, with TQ_ROW_BLOCK transposed rows to their scores.
TQ_INLINE void tq_score_rows(int count, const float *rows, size_t size, const float *queries, size_t query_stride,
                             float scores[][TQ_TILE], int column) {
    enum { VECTORS = TQ_MIN(TQ_ROW_BLOCK / TQ_LANES, 4), MOST_CHAINS = 4 };
    // Few queries leave too few sums to hide the latency of one, so channels take turns among several.
    const int chains = TQ_CLAMP(TQ_ACCUMULATORS / (count * VECTORS), 1, MOST_CHAINS);
    for (int first = 0; first < TQ_ROW_BLOCK; first += VECTORS * TQ_LANES) {
        vf sums[MOST_CHAINS][TQ_FLOAT_QUERIES * VECTORS] = {};
        for (size_t lane = 0; lane < TQ_LANES; lane += (size_t)chains) {
            const float *from = rows + ((size_t)first + lane) * size;
            for (size_t square = 0; square < size; square += TQ_LANES) {
                TQ_UNROLL
                for (int i = 0; i < chains * count * VECTORS; i++) {
                    const size_t chain = (size_t)(i / (count * VECTORS));
                    const int sum = i % (count * VECTORS);
                    sums[chain][sum] += queries[(size_t)(sum / VECTORS) * query_stride + square + lane + chain] *
                                        v_load(from + ((size_t)(sum % VECTORS) * TQ_LANES + chain) * size + square);
                }
            }
        }
        TQ_UNROLL
        for (int i = 0; i < chains * count * VECTORS; i++) {
            const int sum = i % (count * VECTORS);
            float *to = scores[sum / VECTORS] + column + first + sum % VECTORS * TQ_LANES;
            v_store(to, v_load(to) + sums[i / (count * VECTORS)][sum]);
        }
    }
}

TQ_INLINE void tq_add_row_piece(int count, int vectors, int first, const float *rows, size_t size,
                                const float *const *weights, uint32_t seen, float *const *sums) {
    vf totals[TQ_FLOAT_QUERIES][TQ_ACCUMULATORS];
    TQ_UNROLL
    for (int i = 0; i < count * vectors; i++) {
        totals[i / vectors][i % vectors] = v_load(sums[i / vectors] + first + i % vectors * TQ_LANES);
    }
    for (; seen; seen &= seen - 1) {
        const size_t row = (size_t)__builtin_ctz(seen);
        TQ_UNROLL
        for (int i = 0; i < count * vectors; i++) {
            totals[i / vectors][i % vectors] +=
                weights[i / vectors][row] * v_load(rows + row * size + first + i % vectors * TQ_LANES);
        }
    }
    TQ_UNROLL
    for (int i = 0; i < count * vectors; i++) {
        v_store(sums[i / vectors] + first + i % vectors * TQ_LANES, totals[i / vectors][i % vectors]);
    }
}

// For `count` queries, a constant, that all see the same rows. The others are never read: a weight of zero would not
// stop another sequence's NaN.
TQ_INLINE void tq_add_rows(int count, const float *rows, int size, const float *const *weights, uint32_t seen,
                           float *const *sums) {
#define TQ_CALL(vectors, first) tq_add_row_piece(count, vectors, first, rows, (size_t)size, weights, seen, sums)
    TQ_IN_PIECES(seen ? size : 0, count > 1 ? 4 : 8, TQ_CALL)
#undef TQ_CALL
}
