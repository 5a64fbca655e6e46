// Attention. A group takes its rows through one split of the cells, and leaves a softmax in progress in the scratch. A
// second kernel joins the splits.
#pragma once

#include "gpu/kernels/observe.h"
#include "gpu/kernels/scores.h"
#include "gpu/kernels/softmax.h"

// ---- Values. A thread sums four channels of its share of the round's cells ----

static inline void sum_planes(const state *s, int quad, int share, float sums[TQ_MOST_GROUP_ROWS][4]) {
    const int width = value_width(s->c, quad / 4);
    const level_tables tables = tables_of(s->c, width);
    const float unit = value_unit(s->c, quad / 4);
    TQ_ROLLED
    for (int part = share; part < s->parts; part += s->c->given.attention.shares) {
        if (!seen_by_any(s, part)) {
            continue;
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

// Eight cells at a time, whose loads are all in flight together.
static inline void sum_rows(const state *s, int quad, int share, bool as_halves, float sums[TQ_MOST_GROUP_ROWS][4]) {
    const int size = s->c->given.cache.values.size;
    TQ_ROLLED
    for (int eighth = share; eighth < 4 * s->parts; eighth += s->c->given.attention.shares) {
        const int part = eighth >> 2;
        const int first = 8 * (eighth & 3);
        if ((seen_by_any(s, part) >> first & 0xFF) == 0) {
            continue;
        }
        float values[8][4];
        FOR_EIGHT(cell) {
            TQ_GLOBAL const uint8_t *stored = row_at(s, VALUES, part, first + cell);
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                values[cell][i] = stored_channel_of(stored, as_halves, size, quad >> 2, 4 * (quad & 3) + i);
            }
        }
        FOR_ROWS(row) {
            const uint32_t seen = WORDS(seen)[part * s->rows + row] >> first;
            FOR_EIGHT(cell) {
                const float weight = scores_of(s, part, row)[first + cell] * terms_of(s, part, row)->step;
                TQ_UNROLL
                for (int i = 0; i < 4; i++) {
                    // A select, unlike a weight of 0, keeps a NaN in a hidden cell hidden.
                    sums[row][i] = seen >> cell & 1 ? fmaf(weight, values[cell][i], sums[row][i]) : sums[row][i];
                }
            }
        }
    }
}

static inline TQ_LOCAL float *sums_of(const state *s, int share, int row) {
    return FLOATS(sums) + (share * s->rows + row) * s->c->given.cache.values.size;
}

static inline void add_values(const state *s) {
    const int quads = s->c->given.cache.values.size / 4;
    FOR_THREADS(item, quads * s->c->given.attention.shares) {
        const int share = item / quads;
        const int quad = item % quads;
        float sums[TQ_MOST_GROUP_ROWS][4];
        FOR_ROWS(row) {
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                sums[row][i] = sums_of(s, share, row)[4 * quad + i] * FLOATS(fades)[row];
            }
        }
        if (has_value_planes(s)) {
            sum_planes(s, quad, share, sums);
        } else if (rows_are_halves(s->c, VALUES)) {
            sum_rows(s, quad, share, true, sums);
        } else {
            sum_rows(s, quad, share, false, sums);
        }
        FOR_ROWS(row) {
            const four_floats found = {sums[row][0], sums[row][1], sums[row][2], sums[row][3]};
            ((TQ_LOCAL four_floats *)sums_of(s, share, row))[quad] = found;
        }
    }
    tq_barrier();
}

// ---- Splits ----

static inline TQ_GLOBAL float *partial_of(const call *c, int chunk, int split, int row) {
    const tq_gpu_attention *attention = &c->given.attention;
    return scratch_of(c) +
           ((chunk * attention->chunk_rows + row) * attention->splits + split) * tq_gpu_partial_floats(&c->given.cache);
}

// `chunk` is counted within the launch.
static inline state state_of_chunk(const call *c, int chunk) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int context = (attention->first_chunk + chunk) / attention->chunks;
    state s;
    s.c = c;
    s.slice = context / c->given.cache.heads;
    s.head = context % c->given.cache.heads;
    s.first_row = (attention->first_chunk + chunk) % attention->chunks * attention->chunk_rows;
    s.last_row = attention->tokens * group_of(&s) - 1;
    s.size = c->given.cache.shared + c->given.cache.keys.size;
    s.rows = s.shift = s.first = s.end = s.parts = 0;
    s.basis = TQ_NONE;
    s.in_window = false;
    return s;
}

static inline void start_split(state *s, int split) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    s->in_window = split < attention->window_splits;
    if (s->in_window) {
        s->first = window_edge(s, 0) + split * attention->split_slots;
        s->end = TQ_MIN(s->first + attention->split_slots, window_edge(s, 1));
    } else {
        s->first = span_edge(s->c, s->slice, 0) + (split - attention->window_splits) * attention->split_tiles;
        s->end = TQ_MIN(s->first + attention->split_tiles, span_edge(s->c, s->slice, 1));
    }
    FOR_THREADS(flag, 2) {
        s->c->shared[flag] = 0;
    }
    FOR_THREADS(row, s->rows) {
        WORDS(row_tokens)[row] = (uint32_t)token_of(s, row);
        WORDS(row_heads)[row] = (uint32_t)query_head_of(s, row);
        FLOATS(largest)[2 * row] = TQ_NO_SCORE;
    }
    FOR_THREADS(entry, TQ_FRAME_ENTRIES) {
        WORDS(frames)[entry] = SCORED;
    }
    FOR_THREADS(item, TQ_MOST_PARTS * s->rows) {
        FLOATS(totals)[item] = 0;
    }
    FOR_THREADS(item, attention->shares * s->rows * s->c->given.cache.values.size / 4) {
        const four_floats zeros = {0, 0, 0, 0};
        ((TQ_LOCAL four_floats *)FLOATS(sums))[item] = zeros;
    }
    tq_barrier();
}

static inline void end_split(const state *s, int chunk, int split, int parity) {
    const int size = s->c->given.cache.values.size;
    FOR_THREADS(channel, size) {
        float sums[TQ_MOST_GROUP_ROWS] = {0};
        for (int share = 0; share < s->c->given.attention.shares; share++) {
            FOR_ROWS(row) {
                sums[row] += sums_of(s, share, row)[channel];
            }
        }
        FOR_ROWS(row) {
            partial_of(s->c, chunk, split, row)[channel] = sums[row];
        }
    }
    FOR_THREADS(row, s->rows) {
        float total = 0;
        TQ_UNROLL
        for (int part = 0; part < TQ_MOST_PARTS; part++) {
            total += FLOATS(totals)[part * s->rows + row];
        }
        partial_of(s->c, chunk, split, row)[size] = FLOATS(largest)[2 * row + parity];
        partial_of(s->c, chunk, split, row)[size + 1] = total;
    }
}

static inline void attend(const call *c, int rows) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int chunk = tq_group_number() / attention->splits;
    const int split = tq_group_number() % attention->splits;
    state own = state_of_chunk(c, chunk);
    state *s = &own;
    s->rows = rows;
    s->locals = tq_gpu_locals_for(rows, attention->round_parts, attention->shares, &c->given.cache);
    start_split(s, split);
    load_queries(s);

    int round = 0;
    int parity = 0;
    TQ_ROLLED
    do {
        const int left = s->in_window ? TQ_CEIL_DIV(s->end - s->first, TQ_PART) : (s->end - s->first) * TQ_PARTS;
        s->parts = TQ_CLAMP(left, 0, attention->round_parts);
        const bool is_visible = look_at_round(s, round++);
        if (!MAY_SKIP(!is_visible)) {
            score_round(s);
            find_weights(s, parity);
            add_values(s);
            parity = 1 - parity;
        }
        s->first += s->in_window ? attention->round_parts * TQ_PART : attention->round_parts / TQ_PARTS;
    } while (s->first < s->end);
    end_split(s, chunk, split, parity);
}

static inline void run_attend4(const call *c) {
    attend(c, 4);
}

static inline void run_attend8(const call *c) {
    attend(c, TQ_MOST_GROUP_ROWS);
}

// A group for each query.
static inline void join_splits(const call *c) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int size = c->given.cache.values.size;
    const int chunk = tq_group_number() / attention->chunk_rows;
    const int row = tq_group_number() % attention->chunk_rows;
    const state s = state_of_chunk(c, chunk);
    const int head = query_head_of(&s, row);
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    TQ_LOCAL float *tops = x + attention->shares * size;
    TQ_LOCAL float *totals = tops + attention->splits;
    TQ_LOCAL float *share_totals = totals + attention->splits;
    const uint64_t query = (uint64_t)(s.slice * attention->tokens + token_of(&s, row)) * attention->heads + head;
    const bool exists = s.first_row + row <= s.last_row;
    FOR_THREADS(split, attention->splits) {
        tops[split] = partial_of(c, chunk, split, row)[size];
        totals[split] = partial_of(c, chunk, split, row)[size + 1];
    }
    tq_barrier();
    const float sink = attention->has_sinks ? ((TQ_GLOBAL const float *)c->input2)[head] * OCTAVES_PER_UNIT : -INFINITY;
    float largest = sink;
    for (int split = 0; split < attention->splits; split++) {
        largest = fmaxf(largest, tops[split]);
    }
    FOR_THREADS(item, attention->shares * size / 4) {
        const int share = item / (size / 4);
        const int quad = item % (size / 4);
        four_floats sum = {0, 0, 0, 0};
        float total = 0;
        TQ_UNROLL_4
        for (int split = share; split < attention->splits; split += attention->shares) {
            const four_floats some = ((TQ_GLOBAL const four_floats *)partial_of(c, chunk, split, row))[quad];
            const float fade = exp2f(tops[split] - largest);
            const four_floats more = {sum.a + some.a * fade, sum.b + some.b * fade, sum.c + some.c * fade,
                                      sum.d + some.d * fade};
            sum = more;
            total += totals[split] * fade;
        }
        ((TQ_LOCAL four_floats *)x)[item] = sum;
        if (quad == 0) {
            share_totals[share] = total;
        }
    }
    tq_barrier();
    FOR_THREADS(channel, size) {
        float total = exp2f(sink - largest);
        float sum = 0;
        for (int share = 0; share < attention->shares; share++) {
            total += share_totals[share];
            sum += x[share * size + channel];
        }
        x[channel] = total != 0 ? sum / total : 0;
    }
    tq_barrier();
    rotate_values(x, 1, 0, rotated_size(c, VALUES), true);
    FOR_THREADS(channel, exists ? size : 0) {
        ((TQ_GLOBAL float *)c->output)[query * size + channel] = x[channel];
    }
}

// The groups from the given number on add the step's queries to the statistics, which saves a launch.
static inline void run_finish(const call *c) {
    if (tq_group_number() < c->given.number) {
        join_splits(c);
    } else {
        add_energies(c, tq_group_number() - c->given.number);
    }
}
