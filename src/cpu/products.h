// The matrix products of attention, for a few queries against one block of 128 cells.
//
// Sealed cells use integer dot products, and the vector ports limit them: on AVX2, 11 operations per 128 products for
// keys and 9 for values; with VNNI or NEON, 6 and 4. Rows use float multiply-adds, one load each.
#pragma once

#include "cache/layout.h"
#include "cpu/query_bytes.h"

enum {
    TQ_ACCUMULATORS = 8,
    TQ_PAIR = TQ_REGISTERS / 16, // queries that share each load of levels
    TQ_ROWS_AT_ONCE = TQ_MIN(8, TQ_LANES), // each takes a register for its address
    TQ_TILE_VECTORS = TQ_TILE / TQ_LANES,
    TQ_ROW_BLOCK = 32, // rows that are held as floats at once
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

TQ_INLINE void tq_score_levels_as(bool wide, int count, const uint32_t *levels, const float *scales,
                                  const uint32_t *queries, int bands, float products[][TQ_TILE]) {
    const int vectors = TQ_ACCUMULATORS / count;
    for (int first = 0; first < TQ_TILE; first += vectors * TQ_LANES) {
        vf sums[TQ_PAIR][TQ_ACCUMULATORS] = {0};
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

// Rounds weights of up to 255.
TQ_INLINE void tq_quantize_weights(const vf weights[TQ_TILE_VECTORS], tq_byte_weights *bytes) {
    vf half_sums[2] = {0};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_VECTORS; i++) {
        half_sums[tq_byte_in_quad(i * TQ_LANES) / 2] += weights[i];
    }
    const vf excess = v_max(half_sums[0], half_sums[1]) * (1.0F / TQ_HALF_SUM_LIMIT);
    bytes->step = TQ_DOT_IN_16_BITS ? v_largest(v_max(excess, v_splat(1))) : 1;
    const float factor = 1 / bytes->step;
    vi total = {0};
    TQ_UNROLL
    for (int quad = 0; quad < TQ_QUADS; quad += TQ_LANES) {
        vu word = {0};
        TQ_UNROLL
        for (int byte = 0; byte < 4; byte++) {
            const vi rounded = v_round(weights[(quad / 16 * 64 + byte * 16 + quad % 16) / TQ_LANES] * factor);
            word |= (vu)rounded << 8 * byte;
            total += rounded;
        }
        v_store_words(bytes->quads + quad, word);
    }
    bytes->start = TQ_VALUE_BIAS ? -TQ_VALUE_BIAS * (int32_t)v_sum(v_float(total)) : 0;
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
        dots[i / vectors][i % vectors] = (vi)v_splat_word(TQ_VALUE_BIAS ? (uint32_t)queries[i / vectors].weights->start : 0);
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
        TQ_UNROLL
        for (int group = 0; group < TQ_LANES; group += TQ_ROWS_AT_ONCE) {
            const float *from = rows + (size_t)(first + group) * (size_t)size;
            for (int i = 0; i < size; i += TQ_LANES) {
                const vf channels = v_load(query + i);
                TQ_UNROLL
                for (int row = 0; row < TQ_ROWS_AT_ONCE; row++) {
                    sums[group + row] += channels * v_load(from + (size_t)row * (size_t)size + i);
                }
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
