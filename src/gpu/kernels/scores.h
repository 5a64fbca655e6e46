// The scores of a round. A thread streams the codes of eight cells through its registers, band after band, for all the
// rows at once. Each score is summed in one fixed order, whatever the numbers of slots and frames.
#pragma once

#include "gpu/kernels/queries.h"

// ---- Rows ----

// Whichever of the keys, and under MLA of the values, are held as rows.
static inline void score_rows(const state *s) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    const int key_size = s->in_window || cache->keys.format == TQ_HALVES ? cache->keys.size : 0;
    const int value_size = s->in_window || cache->values.format != TQ_PLANES ? cache->shared : 0;
    FOR_THREADS(item, key_size + value_size > 0 ? s->parts * TQ_PART * s->rows : 0) {
        const int row = item % s->rows;
        const int part = item / s->rows / TQ_PART;
        const int place = item / s->rows % TQ_PART;
        if (!(WORDS(seen)[part * s->rows + row] >> place & 1)) {
            continue;
        }
        float score = 0;
        TQ_ROLLED
        for (int side = KEYS; side <= (value_size > 0 ? VALUES : KEYS); side++) {
            score += dot_with_row(s->c, side, row_at(s, side, part, place), side == KEYS ? key_size : value_size,
                                  query_of(s, row) + (side == KEYS ? cache->shared : 0));
        }
        scores_of(s, part, row)[place] = score;
    }
}

// ---- Codes ----

// Adds one band of eight cells to their sums.
static inline void dot_with_queries(const state *s, int band, uint32_t levels[4][8], const float scales[8],
                                    float sums[TQ_MOST_GROUP_ROWS][8]) {
    FOR_ROWS(row) {
        const four_words bytes = query_band_of(s, band, row)->bytes;
        const band_terms terms = query_band_of(s, band, row)->terms;
        FOR_EIGHT(i) {
            const int product =
                dot_band(levels[0][i], levels[1][i], levels[2][i], levels[3][i], bytes, (int)terms.start);
            sums[row][i] += fmaf(tq_float_from_bits((uint32_t)product), terms.step, terms.anchor) * scales[i];
        }
    }
}

// Under MLA: the part of the keys that is stored as value planes.
static inline void score_value_planes(const state *s) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    const int bands = !s->in_window && cache->values.format == TQ_PLANES ? cache->shared / TQ_BAND : 0;
    FOR_THREADS(item, bands > 0 ? 4 * s->parts : 0) {
        const int part = item >> 2;
        const int byte = item & 3;
        if ((seen_by_any(s, part) >> 8 * byte & 0xFF) == 0) {
            continue;
        }
        TQ_GLOBAL const uint8_t *tile = tile_of(s->c, VALUES, s->head, tile_of_part(s, part));
        float sums[TQ_MOST_GROUP_ROWS][8] = {{0}};
        TQ_ROLLED
        for (int band = 0; band < bands; band++) {
            const int width = value_width(s->c, band);
            codes quads[4];
            uint32_t levels[4][8];
            float units[8];
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                quads[i] = load_value_byte(s->c, tile, part & 3, byte, 4 * band + i, width);
            }
            FOR_EIGHT(i) {
                units[i] = value_unit(s->c, band);
            }
            unpack_four(tables_of(s->c, width), width, quads, false, levels);
            dot_with_queries(s, band, levels, units, sums);
        }
        FOR_EIGHT(i) {
            const float scale = tq_scale_value(tile[token_at(part & 3, 8 * byte + i)]);
            FOR_ROWS(row) {
                scores_of(s, part, row)[8 * byte + i] = sums[row][i] * scale;
            }
        }
    }
}

static inline bool has_present_coding(const state *s, uint32_t frame) {
    TQ_GLOBAL const tq_frame *entry = frame_of(s->c, (int)frame);
    return entry->basis == s->basis && entry->shift == s->shift;
}

// A thread has the tokens 16 i + lane of a tile, for each i below 8, and one share of their bands.
typedef struct {
    int first_part;
    int lane;
    int share;
} key_lane;

static inline int part_in_lane(key_lane own, int i) {
    return own.first_part + i / 4 * 2 + (own.lane >> 3);
}

static inline int place_in_lane(key_lane own, int i) {
    return i % 4 * 8 + (own.lane & 7);
}

static inline tq_tag tag_in_lane(const state *s, key_lane own, int i) {
    return tag_of(s->c, tile_of_part(s, own.first_part) * TQ_TILE + TILE_LANES * i + own.lane);
}

static inline TQ_LOCAL float *score_in_lane(const state *s, key_lane own, int i, int row) {
    return scores_of(s, own.share * s->parts + part_in_lane(own, i), row) + place_in_lane(own, i);
}

// Adds the codes of the lane's cells that have a bit in `chosen`.
static inline void score_codes(const state *s, key_lane own, uint32_t chosen) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    TQ_LOCAL const key_band *bands = (TQ_LOCAL const key_band *)WORDS(bands);
    TQ_GLOBAL const uint32_t *words =
        (TQ_GLOBAL const uint32_t *)tile_of(s->c, KEYS, s->head, tile_of_part(s, own.first_part)) + own.lane;
    float sums[TQ_MOST_GROUP_ROWS][8] = {{0}};
    TQ_ROLLED
    for (int band = own.share; band < tq_bands(&cache->keys); band += s->band_shares) {
        const key_band at = bands[band];
        // Each lane asks for one cache line of the next turn's band, which has two for each bit of its width.
        const key_band next = bands[TQ_MIN(band + s->band_shares, tq_bands(&cache->keys) - 1)];
        if (own.lane < 2 * next.width) {
            tq_prefetch(words + next.offset + own.lane * (CACHE_LINE / 4));
        }
        const uint32_t offsets = words[(1 + band) * TQ_PLANE_WORDS];
        uint32_t levels[4][8];
        float scales[8];
        unpack_key_band(s->c, words + at.offset, at.width, at.width_before, 0, levels);
        FOR_EIGHT(i) {
            scales[i] = tq_rung_value(at.rung + (int)(offsets >> 4 * i & 0xF));
        }
        dot_with_queries(s, cache->shared / TQ_BAND + band, levels, scales, sums);
    }
    // All loads go before the first branch, so that they are in flight together.
    const uint32_t exponents = words[0];
    float factors[8];
    FOR_EIGHT(i) {
        const uint32_t exponent = exponents >> 4 * i & 0xF;
        const tq_tag frame = tag_in_lane(s, own, i);
        const float gain = *frame_head_of(s->c, chosen >> i & 1 ? (int)frame : 0, s->head);
        factors[i] = exponent == TQ_EXPONENT_NAN ? NAN : gain * (float)(1 << exponent);
    }
    FOR_EIGHT(i) {
        if (chosen >> i & 1) {
            FOR_ROWS(row) {
                *score_in_lane(s, own, i, row) += sums[row][i] * factors[i];
            }
        }
    }
}

// The rows' products with the mean of each frame in the table.
static inline void score_means(const state *s, int table) {
    const tq_gpu_cache *cache = &s->c->given.cache;
    FOR_THREADS(item, TQ_FRAME_ENTRIES * s->rows) {
        const uint32_t pending = WORDS(frames)[table * TQ_FRAME_ENTRIES + item / s->rows];
        if (pending == NO_OFFER) {
            continue;
        }
        TQ_GLOBAL const uint8_t *mean = mean_of(s->c, (int)(pending & ~UNDOTTED), s->head);
        TQ_LOCAL const four_floats *query = (TQ_LOCAL const four_floats *)(query_of(s, item % s->rows) + cache->shared);
        float bias = 0;
        TQ_UNROLL_4
        for (int band = 0; band < tq_bands(&cache->keys); band++) {
            float product = 0;
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                const uint32_t word = ((TQ_GLOBAL const uint32_t *)mean)[4 * band + i];
                const four_floats x = query[4 * band + i];
                product += x.a * signed_byte(word, 0) + x.b * signed_byte(word, 1) + x.c * signed_byte(word, 2) +
                           x.d * signed_byte(word, 3);
            }
            bias += product * tq_scale_value(mean[cache->keys.size + band]) +
                    query_band_of(s, cache->shared / TQ_BAND + band, item % s->rows)->terms.offset_product;
        }
        FLOATS(biases)[item] = bias;
    }
    FOR_THREADS(entry, TQ_FRAME_ENTRIES) {
        WORDS(frames)[(1 - table) * TQ_FRAME_ENTRIES + entry] = NO_OFFER;
    }
    tq_barrier();
}

// A lane's word has a byte for each of these, with a bit for each of its cells.
enum { LACKS_CODES = 0, LACKS_MEAN = 8, HAS_PRESENT_CODING = 16 };

static inline key_lane lane_of(const state *s, int item) {
    const key_lane own = {item % (4 * s->parts) / TILE_LANES * TQ_PARTS, item % TILE_LANES, item / (4 * s->parts)};
    return own;
}

// Only cells that are seen and have a frame lack anything, and only the first share adds means.
static inline uint32_t review_lane(const state *s, key_lane own, uint32_t word) {
    uint32_t framed = 0;
    uint32_t coded = 0;
    FOR_EIGHT(i) {
        const tq_tag tag = tag_in_lane(s, own, i);
        const bool is_framed = seen_by_any(s, part_in_lane(own, i)) >> place_in_lane(own, i) & 1 && tag != TQ_TAG_EMPTY;
        framed |= (uint32_t)is_framed << i;
        coded |= (uint32_t)has_present_coding(s, is_framed ? tag : 0) << i;
    }
    const uint32_t may_lack = framed << LACKS_CODES | (own.share == 0 ? framed << LACKS_MEAN : 0);
    return (word & may_lack) | coded << HAS_PRESENT_CODING;
}

// Adds the means that the table has, and offers the other cells' frames to the other table. Returns the new word.
static inline uint32_t add_means(const state *s, key_lane own, int table, uint32_t word) {
    uint32_t offered = NO_OFFER;
    tq_tag frames[8];
    FOR_EIGHT(i) {
        frames[i] = tag_in_lane(s, own, i);
    }
    FOR_EIGHT(i) {
        if (!(word >> (LACKS_MEAN + i) & 1)) {
            continue;
        }
        const int entry = (int)(frames[i] % TQ_FRAME_ENTRIES);
        if (word >> (HAS_PRESENT_CODING + i) & 1 &&
            (WORDS(frames)[table * TQ_FRAME_ENTRIES + entry] & ~UNDOTTED) == frames[i]) {
            FOR_ROWS(row) {
                *score_in_lane(s, own, i, row) += FLOATS(biases)[entry * s->rows + row];
            }
            word ^= 1U << (LACKS_MEAN + i);
        } else {
            offer_frame(s, 1 - table, frames[i] | (word >> (LACKS_CODES + i) & 1 ? UNDOTTED : 0), &offered);
        }
    }
    return word;
}

// Scores what the present coding and table allow. Each step has a loop of its own, so that the long one in the middle
// need keep nothing of the others in registers.
static inline void score_lanes(const state *s, int lanes, int table) {
    FOR_THREADS(item, lanes) {
        WORDS(pending)[item] = review_lane(s, lane_of(s, item), WORDS(pending)[item]);
    }
    FOR_THREADS(item, lanes) {
        const uint32_t word = WORDS(pending)[item];
        const uint32_t chosen = word >> LACKS_CODES & word >> HAS_PRESENT_CODING;
        WORDS(pending)[item] = word ^ chosen << LACKS_CODES;
        if (chosen) {
            score_codes(s, lane_of(s, item), chosen);
        }
    }
    FOR_THREADS(item, lanes) {
        WORDS(pending)[item] = add_means(s, lane_of(s, item), table, WORDS(pending)[item]);
    }
}

static inline uint32_t least_offer(const state *s, int table) {
    TQ_LOCAL const four_words *offers = (TQ_LOCAL const four_words *)(WORDS(frames) + table * TQ_FRAME_ENTRIES);
    uint32_t least = NO_OFFER;
    TQ_UNROLL
    for (int i = 0; i < TQ_FRAME_ENTRIES / 4; i++) {
        const four_words some = offers[i];
        const uint32_t of_four = TQ_MIN(TQ_MIN(some.a, some.b), TQ_MIN(some.c, some.d));
        least = TQ_MIN(least, of_four);
    }
    return least;
}

// Each pass serves one basis and shift, and finishes at least one frame. Most rounds need one pass.
static inline void score_frames(state *s) {
    int table = 0;
    uint32_t next = least_offer(s, table);
    if (MAY_SKIP(next == NO_OFFER)) {
        return;
    }
    TQ_ROLLED
    do {
        const uint32_t frame = next == NO_OFFER ? 0 : next & ~UNDOTTED;
        const bool recodes = next != NO_OFFER && !has_present_coding(s, frame);
        if (recodes) {
            s->basis = frame_of(s->c, (int)frame)->basis;
            s->shift = frame_of(s->c, (int)frame)->shift;
        }
        code_queries(s, basis_of(s->c, (int)frame, s->head), recodes ? s->c->given.cache.keys.size : 0);
        score_means(s, table);
        score_lanes(s, next == NO_OFFER ? 0 : 4 * s->parts * s->band_shares, table);
        tq_barrier();
        table = 1 - table;
        next = least_offer(s, table);
    } while (next != NO_OFFER);
}

static inline void join_band_shares(const state *s) {
    if (MAY_SKIP(s->band_shares == 1)) {
        return;
    }
    FOR_THREADS(item, s->parts * s->rows * (TQ_PART / 4)) {
        TQ_LOCAL four_floats *first =
            (TQ_LOCAL four_floats *)scores_of(s, 0, item / (TQ_PART / 4)) + item % (TQ_PART / 4);
        four_floats sum = *first;
        for (int share = 1; share < s->band_shares; share++) {
            sum = added(sum, first[share * s->parts * s->rows * (TQ_PART_STRIDE / 4)], 1);
        }
        *first = sum;
    }
    tq_barrier();
}

// At most one of the first two has work, since keys and values have one type under MLA.
static inline void score_round(state *s) {
    score_rows(s);
    score_value_planes(s);
    tq_barrier();
    score_frames(s);
    join_band_shares(s);
}
