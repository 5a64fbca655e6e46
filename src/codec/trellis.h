// The search for the best codes (Viterbi), on one vector per lane.
#pragma once

#include "codec/codebook.h"
#include "simd/simd.h"

// The squared error of the best path into each state. A state is the last three path bits.
typedef struct {
    vf error[TQ_STATES];
} tq_paths;

TQ_INLINE tq_paths tq_paths_start(void) {
    tq_paths paths;
    for (int state = 0; state < TQ_STATES; state++) {
        paths.error[state] = v_splat(state == 0 ? 0.0F : 1e30F);
    }
    return paths;
}

TQ_INLINE vf tq_paths_least(const tq_paths *paths) {
    vf least = paths->error[0];
    for (int state = 1; state < TQ_STATES; state++) {
        least = v_min(paths->error[state], least);
    }
    return least;
}

TQ_INLINE vi tq_paths_best_state(const tq_paths *paths) {
    const vf least = tq_paths_least(paths);
    vi best = {};
    for (int state = TQ_STATES - 1; state >= 0; state--) {
        best = v_select_int(paths->error[state] == least, state + (vi){}, best);
    }
    return best;
}

TQ_INLINE vi tq_nearest_point(vf target) {
    return v_round(v_min(v_max(target, v_splat(0)), v_splat(TQ_LEVEL_RANGE - 1)));
}

// Extends the paths over one band. `to_levels` converts x to levels, and `weight` is the cost of one squared level.
// Each channel's trace holds a decision per state in its low byte, and above that the point nearest to x.
static inline void tq_paths_extend(tq_paths *paths, const tq_codebook *book, const vf x[TQ_BAND], vf to_levels,
                                   vf weight, vi trace[TQ_BAND]) {
    vf targets[TQ_BAND];
    vu nearest[TQ_BAND];
    for (int i = 0; i < TQ_BAND; i++) {
        // The bounds keep errors finite whatever the input.
        targets[i] = v_min(v_max(x[i] * to_levels + (float)TQ_LEVEL_ZERO, v_splat(-1e4F)), v_splat(1e4F));
        const vi point = tq_nearest_point(targets[i]);
        nearest[i] = v_gather(book->nearest, TQ_LEVEL_RANGE, point);
        trace[i] = point << 8;
    }
    tq_paths now = *paths;
    for (int i = 0; i < TQ_BAND; i++) {
        vf cost[4];
        TQ_UNROLL
        for (int subset = 0; subset < 4; subset++) {
            const vf miss = targets[i] - v_float((vi)(nearest[i] >> 8 * subset & 0xFF));
            cost[subset] = miss * miss * weight;
        }
        tq_paths next;
        vi decisions = {};
        TQ_UNROLL
        for (int state = TQ_STATES - 1; state >= 0; state--) {
            const int other = state | TQ_STATES;
            const vf from_zero = now.error[state >> 1] + cost[TQ_SUBSET(state)];
            const vf from_one = now.error[other >> 1] + cost[TQ_SUBSET(other)];
            next.error[state] = v_min(from_one, from_zero);
            decisions = decisions + decisions - (from_one < from_zero);
        }
        trace[i] |= decisions;
        now = next;
    }
    *paths = now;
}

TQ_INLINE vi tq_byte_of_subset(vu word, vi path) {
    return (vi)(word >> (vu)(TQ_SUBSET(path) << 3) & 0xFF);
}

TQ_INLINE vi tq_code_of(const tq_codebook *book, vi point, vi path) {
    return tq_byte_of_subset(v_gather(book->rank, TQ_LEVEL_RANGE, point), path) << 1 | (path & 1);
}

// Codes a band that was decoded from codes, which needs no search: each step takes the nearer of its two levels.
// Returns the lanes that were not near enough to be sure.
static inline vi tq_follow_path(const tq_codebook *book, const vf x[TQ_BAND], vf to_levels, vi *state,
                                vi codes[TQ_BAND]) {
    vf worst = {};
    vi path = *state;
    for (int i = 0; i < TQ_BAND; i++) {
        const vf target = x[i] * to_levels + (float)TQ_LEVEL_ZERO;
        const vi point = tq_nearest_point(target);
        const vu nearest = v_gather(book->nearest, TQ_LEVEL_RANGE, point);
        path <<= 1;
        const vf by_zero = v_abs(target - v_float(tq_byte_of_subset(nearest, path)));
        const vf by_one = v_abs(target - v_float(tq_byte_of_subset(nearest, path | 1)));
        path = (path & 15) - (by_one < by_zero);
        worst = v_max(v_min(by_zero, by_one), worst);
        codes[i] = tq_code_of(book, point, path);
    }
    *state = path;
    return ~(worst < 0.5F * book->spread * sqrtf(book->distortion));
}

// Turns a band's trace into its codes, in place. Takes the state after the band and returns the one before it.
static inline vi tq_trace_back(const tq_codebook *book, vi state, vi trace[TQ_BAND]) {
    for (int i = TQ_BAND - 1; i >= 0; i--) {
        const vi path = state | (trace[i] >> state & 1) << 3;
        trace[i] = tq_code_of(book, trace[i] >> 8, path);
        state = path >> 1;
    }
    return state;
}
