// Attention. A group takes its rows through one split of the cells, and leaves a softmax in progress in the scratch.
#pragma once

#include "gpu/kernels/rows.h"
#include "gpu/kernels/scores.h"
#include "gpu/kernels/values.h"

static inline void start_split(state *s, int split) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    s->in_window = tq_opaque_uniform(split < attention->window_splits);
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
        WORDS(frames)[entry] = NO_OFFER;
    }
    tq_barrier();
}

// The split that has a new token writes its rows, which saves a launch. No other group reads them.
static inline void write_new_token(const state *s) {
    const bool has_it =
        s->c->given.attention.writes && s->in_window && s->first < s->end && s->end == window_edge(s, 1);
    if (MAY_SKIP(!has_it)) {
        return;
    }
    const int slot = has_it ? seen_slot_at(s, 0, s->end - s->first - 1).slot : 0;
    write_head(s->c, s->head, s->slice, slot, has_it, FLOATS(scores));
    tq_barrier();
}

static inline void start_round(state *s) {
    const int most = s->c->given.attention.round_parts;
    const int left = s->in_window ? TQ_CEIL_DIV(s->end - s->first, TQ_PART) : (s->end - s->first) * TQ_PARTS;
    s->parts = TQ_CLAMP(left, 0, most);
    if (!s->in_window && s->parts > 0 && s->c->given.cache.keys.format != TQ_HALVES) {
        s->band_shares = TQ_MIN(most / s->parts, tq_bands(&s->c->given.cache.keys));
    }
}

// The same call, with sizes that the compiler takes for new. It would otherwise work out all that follows from them
// before the first round, and have too few registers left for the rounds themselves.
static inline call call_for_round(const call *c) {
    call fresh = *c;
    fresh.given.cache.keys.size = tq_opaque_uniform(fresh.given.cache.keys.size);
    fresh.given.cache.values.size = tq_opaque_uniform(fresh.given.cache.values.size);
    fresh.given.cache.shared = tq_opaque_uniform(fresh.given.cache.shared);
    return fresh;
}

static inline void attend(const call *c, int rows) {
    const tq_gpu_attention *attention = &c->given.attention;
    state own = state_of_chunk(c, tq_group_number() / attention->splits);
    state *s = &own;
    s->rows = rows;
    s->locals = tq_gpu_locals_for(rows, attention->round_parts, attention->shares, &c->given.cache);
    s->locals.more_sums = attention->more_sums;
    s->locals.queries = attention->queries;
    s->locals.query_bands = attention->query_bands;
    s->locals.bands = attention->bands;
    start_split(s, tq_group_number() % attention->splits);
    load_queries(s);
    write_new_token(s);

    int flag = 0;
    TQ_ROLLED
    do {
        const call fresh = call_for_round(c);
        s->c = &fresh;
        start_round(s);
        const bool is_visible = look_at_round(s, flag);
        flag = 1 - flag;
        if (!MAY_SKIP(!is_visible)) {
            score_round(s);
            find_weights(s);
            add_values(s);
            s->rounds_added++;
        }
        s->first += s->in_window ? s->parts * TQ_PART : s->parts / TQ_PARTS;
        s->c = c;
    } while (s->first < s->end);

    const int size = c->given.cache.values.size;
    FOR_THREADS(i, s->rounds_added > 0 ? 0 : size + 2) {
        FOR_ROWS(row) {
            result_of(s, row)[i] = i == size ? TQ_NO_SCORE : 0;
        }
    }
}

static inline void run_attend4(const call *c) {
    attend(c, 4);
}

static inline void run_attend8(const call *c) {
    attend(c, TQ_MOST_GROUP_ROWS);
}
