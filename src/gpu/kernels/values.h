// Adds a round's values to its split's result. A thread sums four channels of its share of the round's cells.
#pragma once

#include "gpu/kernels/softmax.h"

static inline void sum_planes(const state *s, int quad, int share, float sums[TQ_MOST_GROUP_ROWS][4]) {
    const int width = value_width(s->c, quad / 4);
    const level_tables tables = tables_of(s->c, width);
    const float unit = value_unit(s->c, quad / 4);
    TQ_ROLLED
    for (int part = share; part < s->parts; part += s->c->given.attention.shares) {
        if (!seen_by_any(s, part)) {
            continue;
        }
        // The next turn's planes.
        const int next = TQ_MIN(part + s->c->given.attention.shares, s->parts - 1);
        TQ_UNROLL
        for (int bit = 0; bit < MOST_VALUE_WIDTH; bit++) {
            if (bit < width) {
                tq_prefetch(value_plane_of(s->c, tile_of(s->c, VALUES, s->head, tile_of_part(s, next)), bit, next & 3) +
                            4 * quad);
            }
        }
        codes channels[4];
        uint32_t levels[4][8];
        load_value_codes(s->c, tile_of(s->c, VALUES, s->head, tile_of_part(s, part)), part & 3, quad, width, channels);
        unpack_four(tables, width, channels, true, levels);
        FOR_ROWS(row) {
            TQ_LOCAL const four_words *weights = (TQ_LOCAL const four_words *)scores_of(s, part, row);
            const weight_terms terms = *terms_of(s, part, row);
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                const uint32_t *x = levels[i];
                int product = dot_band(x[0], x[1], x[2], x[3], weights[0], 0);
                product = dot_band(x[4], x[5], x[6], x[7], weights[1], product) * 256 + terms.start;
                product = dot_band(x[0], x[1], x[2], x[3], weights[2], product);
                product = dot_band(x[4], x[5], x[6], x[7], weights[3], product);
                sums[row][i] += (float)product * (terms.step * unit);
            }
        }
    }
}

// Four channels of a value as they are stored: two pairs of f16, or four bytes and their scale.
typedef struct {
    uint32_t first;
    uint32_t second;
} stored_quad;

// A row of bytes may start at any address.
static inline stored_quad load_quad(TQ_GLOBAL const uint8_t *row, int size, int quad, bool as_halves) {
    stored_quad found;
    if (as_halves) {
        TQ_GLOBAL const uint32_t *pairs = (TQ_GLOBAL const uint32_t *)row + 2 * quad;
        found.first = pairs[0];
        found.second = pairs[1];
    } else {
        TQ_GLOBAL const uint8_t *bytes = row + 4 * quad;
        found.first = bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
        found.second = row[size + quad / 4];
    }
    return found;
}

static inline float channel_of_quad(stored_quad stored, int i, bool as_halves) {
    if (as_halves) {
        return tq_half_to_float((uint16_t)((i < 2 ? stored.first : stored.second) >> 16 * (i % 2)));
    }
    return signed_byte(stored.first, i) * tq_scale_value((int)stored.second);
}

// Eight cells at a time, whose loads are all in flight together.
static inline void sum_rows(const state *s, int quad, int share, bool as_halves, float sums[TQ_MOST_GROUP_ROWS][4]) {
    TQ_ROLLED
    for (int eighth = share; eighth < 4 * s->parts; eighth += s->c->given.attention.shares) {
        const int part = eighth >> 2;
        const int first = 8 * (eighth & 3);
        if ((seen_by_any(s, part) >> first & 0xFF) == 0) {
            continue;
        }
        stored_quad stored[8];
        FOR_EIGHT(cell) {
            stored[cell] =
                load_quad(row_at(s, VALUES, part, first + cell), s->c->given.cache.values.size, quad, as_halves);
        }
        FOR_EIGHT(cell) {
            float values[4];
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                values[i] = channel_of_quad(stored[cell], i, as_halves);
            }
            FOR_ROWS(row) {
                const bool is_seen = WORDS(seen)[part * s->rows + row] >> (first + cell) & 1;
                const uint16_t half = ((TQ_LOCAL const uint16_t *)scores_of(s, part, row))[first + cell];
                const float weight = tq_half_to_float(half) * terms_of(s, part, row)->step;
                TQ_UNROLL
                for (int i = 0; i < 4; i++) {
                    // A select, unlike a weight of 0, keeps a NaN in a hidden cell hidden.
                    sums[row][i] = is_seen ? fmaf(weight, values[i], sums[row][i]) : sums[row][i];
                }
            }
        }
    }
}

static inline TQ_GLOBAL float *result_of(const state *s, int row) {
    return partial_of(s->c, tq_group_number(), row);
}

// The same thread has these channels in every round.
static inline void add_to_result(const state *s, int row, int quad, four_floats sums) {
    TQ_GLOBAL four_floats *result = (TQ_GLOBAL four_floats *)result_of(s, row) + quad;
    *result = s->rounds_added > 0 ? added(sums, *result, FLOATS(fades)[row]) : sums;
}

// Where the sums of an item of add_values wait for those of the other shares.
static inline TQ_LOCAL four_floats *sums_of(const state *s, int item, int row) {
    const int freed = s->c->given.attention.round_parts * TQ_FREED_QUADS;
    if (item >= freed) {
        return (TQ_LOCAL four_floats *)FLOATS(more_sums) + (item - freed) * s->rows + row;
    }
    return (TQ_LOCAL four_floats *)scores_of(s, item / TQ_FREED_QUADS, row) + TQ_FREED_QUADS + item % TQ_FREED_QUADS;
}

// Adds the round to the split's result.
static inline void add_values(const state *s) {
    const int size = s->c->given.cache.values.size;
    const int quads = size / 4;
    const int shares = s->c->given.attention.shares;
    FOR_THREADS(item, quads * shares) {
        const int share = item / quads;
        const int quad = item % quads;
        float sums[TQ_MOST_GROUP_ROWS][4] = {{0}};
        if (has_value_planes(s)) {
            sum_planes(s, quad, share, sums);
        } else if (rows_are_halves(s->c, VALUES)) {
            sum_rows(s, quad, share, true, sums);
        } else {
            sum_rows(s, quad, share, false, sums);
        }
        FOR_ROWS(row) {
            const four_floats found = {sums[row][0], sums[row][1], sums[row][2], sums[row][3]};
            if (shares == 1) {
                add_to_result(s, row, quad, found);
            } else {
                *sums_of(s, item, row) = found;
            }
        }
    }
    tq_barrier();
    FOR_THREADS(item, shares > 1 ? quads * s->rows : 0) {
        four_floats sums = {0, 0, 0, 0};
        for (int share = 0; share < shares; share++) {
            sums = added(sums, *sums_of(s, share * quads + item % quads, item / quads), 1);
        }
        add_to_result(s, item / quads, item % quads, sums);
    }
    FOR_THREADS(row, s->rows) {
        float total = s->rounds_added > 0 ? result_of(s, row)[size + 1] * FLOATS(fades)[row] : 0;
        TQ_UNROLL_4
        for (int part = 0; part < s->parts; part++) {
            total += terms_of(s, part, row)->total;
        }
        result_of(s, row)[size] = FLOATS(largest)[2 * row + 1 - (s->rounds_added & 1)];
        result_of(s, row)[size + 1] = total;
    }
    tq_barrier();
}
