// The search for the best codes, with a thread for each head of a row. Its arrays are columns of the scratch: a GPU
// would reserve private arrays of this size for every thread that it can run, which takes gigabytes.
#pragma once

#include "gpu/kernels/rows.h"

#define FOR_BAND(i) TQ_UNROLL for (int i = 0; i < TQ_BAND; i++) // NOLINT(bugprone-macro-parentheses)

typedef struct {
    TQ_GLOBAL float *x;
    TQ_GLOBAL uint32_t *codes; // the search's trace, until it is traced back
    int stride;
    int size;
    int side;
    int head;
    bool is_known; // the row was decoded from given scales
    tq_gpu_job job;
} column;

// A band's loads are all made before its stores, which the compiler must take for stores to the same memory.
static inline void load_band(const column *work, int band, float x[TQ_BAND]) {
    FOR_BAND(i) {
        x[i] = work->x[(band * TQ_BAND + i) * work->stride];
    }
}

static inline void load_codes(const column *work, int band, uint32_t found[TQ_BAND]) {
    FOR_BAND(i) {
        found[i] = work->codes[(band * TQ_BAND + i) * work->stride];
    }
}

// The squared error of the best path into each state.
typedef struct {
    float error[TQ_STATES];
} paths;

static inline paths start_paths(void) {
    paths start;
    TQ_UNROLL
    for (int state = 0; state < TQ_STATES; state++) {
        start.error[state] = state == 0 ? 0.0F : 1e30F;
    }
    return start;
}

static inline float least_error(paths found) {
    float least = found.error[0];
    TQ_UNROLL
    for (int state = 1; state < TQ_STATES; state++) {
        least = fminf(least, found.error[state]);
    }
    return least;
}

static inline int best_state(paths found) {
    const float least = least_error(found);
    int best = 0;
    TQ_UNROLL
    for (int state = TQ_STATES - 1; state >= 0; state--) {
        best = found.error[state] == least ? state : best;
    }
    return best;
}

// Over one band. A channel's trace has a decision for each state, and above those the point nearest to the channel.
static inline paths extend_paths(const call *c, const column *work, paths now, int band, int width, float to_levels,
                                 float weight) {
    float targets[TQ_BAND];
    uint32_t points[TQ_BAND];
    uint32_t nearest[TQ_BAND];
    load_band(work, band, targets);
    FOR_BAND(i) {
        targets[i] = fminf(fmaxf(targets[i] * to_levels + (float)TQ_LEVEL_ZERO, -1e4F), 1e4F);
        points[i] = (uint32_t)(int)rintf(fminf(fmaxf(targets[i], 0.0F), (float)(TQ_LEVEL_RANGE - 1)));
        nearest[i] = constants_of(c)->books[width].nearest[points[i]];
    }
    FOR_BAND(i) {
        float cost[4];
        TQ_UNROLL
        for (int subset = 0; subset < 4; subset++) {
            const float miss = targets[i] - (float)(nearest[i] >> 8 * subset & 0xFF);
            cost[subset] = miss * miss * weight;
        }
        paths next;
        uint32_t trace = points[i] << 8;
        TQ_UNROLL
        for (int state = 0; state < TQ_STATES; state++) {
            const int other = state | TQ_STATES;
            const float from_zero = now.error[state >> 1] + cost[TQ_SUBSET(state)];
            const float from_one = now.error[other >> 1] + cost[TQ_SUBSET(other)];
            next.error[state] = fminf(from_one, from_zero);
            trace |= (uint32_t)(from_one < from_zero) << state;
        }
        work->codes[(band * TQ_BAND + i) * work->stride] = trace;
        now = next;
    }
    return now;
}

// Takes the state after the band, and returns the one before it.
static inline int trace_back(const call *c, const column *work, int band, int width, int state) {
    uint32_t traces[TQ_BAND];
    uint32_t ranks[TQ_BAND];
    load_codes(work, band, traces);
    FOR_BAND(i) {
        ranks[i] = constants_of(c)->books[width].rank[traces[i] >> 8];
    }
    TQ_UNROLL
    for (int i = TQ_BAND - 1; i >= 0; i--) {
        const int path = state | (int)(traces[i] >> state & 1) << 3;
        const uint32_t rank = ranks[i] >> 8 * TQ_SUBSET(path) & 0xFF;
        work->codes[(band * TQ_BAND + i) * work->stride] = rank << 1 | (uint32_t)(path & 1);
        state = path >> 1;
    }
    return state;
}

static inline float root_mean_square(const column *work, int first, int count) {
    float energy = 0;
    for (int band = first / TQ_BAND; band < (first + count) / TQ_BAND; band++) {
        float x[TQ_BAND];
        load_band(work, band, x);
        FOR_BAND(i) {
            energy += x[i] * x[i];
        }
    }
    return sqrtf(energy / (float)count);
}

static inline float stretch_of(const call *c, const column *work, int width) {
    return work->is_known ? 1 : constants_of(c)->stretches[work->side][width];
}

// Other threads have the word's other bits.
static inline void replace_bits(TQ_GLOBAL uint32_t *word, uint32_t mask, uint32_t bits) {
    tq_atomic_and(word, ~mask);
    tq_atomic_or(word, bits & mask);
}

// ---- Keys ----

// The lowest scale worth trying in a band, in rungs above the band's own.
static inline int lowest_rung(const call *c, const column *work, tq_basis basis, int band) {
    const int width = basis.widths[band];
    if (width != TQ_BYTE_WIDTH) {
        const float factor = stretch_of(c, work, width) / constants_of(c)->spreads[width];
        return tq_rung_below(root_mean_square(work, band * TQ_BAND, TQ_BAND) * factor) - 1 - basis.rungs[band];
    }
    float peak = 0;
    for (int i = band * TQ_BAND; i < (band + 1) * TQ_BAND; i++) {
        peak = fmaxf(peak, fabsf(work->x[i * work->stride]));
    }
    return tq_rung_below(peak / TQ_BYTE_REACH) + 1 - basis.rungs[band];
}

// Extends the paths over a band with the best of some rungs, and returns how far above the lowest that was. The last
// round repeats the best one, to leave its trace.
static inline int search_band(const call *c, const column *work, paths *found, int band, int width, int lowest,
                              int exponent, int candidates) {
    const paths before = *found;
    float least = INFINITY;
    int best = 0;
    TQ_ROLLED
    for (int round = candidates > 1 ? 0 : 1; round <= candidates; round++) {
        const int rung = lowest + (round < candidates ? round : best);
        const float to_levels = stretch_of(c, work, width) / tq_rung_value(rung + exponent * TQ_RUNGS_PER_OCTAVE);
        *found = extend_paths(c, work, before, band, width, to_levels, tq_rung_value(rung) * tq_rung_value(rung));
        best = round < candidates && least_error(*found) < least ? round : best;
        least = fminf(least, least_error(*found));
    }
    TQ_UNROLL
    for (int state = 0; state < TQ_STATES; state++) {
        found->error[state] -= least;
    }
    return best;
}

static inline void store_key_codes(const call *c, const column *work, tq_basis basis, TQ_GLOBAL uint32_t *words) {
    const int row = work->job.cell % TQ_TILE / 16;
    words += tq_key_codes_offset(&c->given.cache.keys);
    for (int band = 0; band < work->size / TQ_BAND; band++) {
        const int width = basis.widths[band];
        uint32_t found[TQ_BAND];
        load_codes(work, band, found);
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i += 4) {
            const uint32_t bytes = found[i] | found[i + 1] << 8 | found[i + 2] << 16 | found[i + 3] << 24;
            if (width == TQ_BYTE_WIDTH) {
                words[row * TQ_PLANE_WORDS] = bytes;
            }
            for (int bit = 0; width != TQ_BYTE_WIDTH && bit < width; bit++) {
                replace_bits(words + bit * TQ_PLANE_WORDS, 0x01010101U << row, bytes >> bit << row);
            }
            words += width * TQ_PLANE_WORDS;
        }
    }
}

static inline void encode_key(const call *c, const column *work, bool broken) {
    const tq_basis basis = basis_of(c, work->job.frame, work->head);
    const int bands = work->size / TQ_BAND;
    const bool as_bytes = c->given.cache.keys.format == TQ_BYTES;
    const int spare = as_bytes ? 0 : TQ_KEY_CANDIDATES - 1;
    TQ_GLOBAL const uint8_t *known = scales_of(c, work->side, work->job.row, work->head);
    TQ_GLOBAL uint32_t *words =
        (TQ_GLOBAL uint32_t *)tile_of(c, KEYS, work->head, work->job.cell / TQ_TILE) + work->job.cell % 16;
    const int place = work->job.cell % TQ_TILE / 16 * 4;
    int highest = 0;
    for (int band = 0; !work->is_known && band < bands; band++) {
        const int rung = lowest_rung(c, work, basis, band);
        highest = TQ_MAX(highest, rung);
    }
    const int octaves = TQ_CEIL_DIV(highest + spare - TQ_OFFSET_TOP, TQ_RUNGS_PER_OCTAVE);
    const int exponent = work->is_known ? known[0] : TQ_CLAMP(octaves, 0, TQ_EXPONENT_TOP);
    replace_bits(words, 0xFU << place, (uint32_t)(broken ? TQ_EXPONENT_NAN : exponent) << place);

    paths found = start_paths();
    for (int band = 0; band < bands; band++) {
        int offset =
            work->is_known ? known[1 + band] : lowest_rung(c, work, basis, band) - exponent * TQ_RUNGS_PER_OCTAVE;
        offset = work->is_known ? offset : TQ_CLAMP(offset, 0, TQ_OFFSET_TOP - spare);
        if (!as_bytes) {
            offset += search_band(c, work, &found, band, basis.widths[band], basis.rungs[band] + offset, exponent,
                                  work->is_known ? 1 : TQ_KEY_CANDIDATES);
        }
        const float scale = tq_rung_value(basis.rungs[band] + offset + exponent * TQ_RUNGS_PER_OCTAVE);
        for (int i = band * TQ_BAND; as_bytes && i < (band + 1) * TQ_BAND; i++) {
            work->codes[i * work->stride] = rounded_byte(work->x[i * work->stride] / scale);
        }
        replace_bits(words + (1 + band) * TQ_PLANE_WORDS, 0xFU << place, (uint32_t)offset << place);
    }
    for (int band = bands - 1, state = best_state(found); !as_bytes && band >= 0; band--) {
        state = trace_back(c, work, band, basis.widths[band], state);
    }
    store_key_codes(c, work, basis, words);
}

// ---- Values ----

static inline void encode_value(const call *c, const column *work, bool broken) {
    const tq_side_layout *values = &c->given.cache.values;
    const int bands = tq_bands(values);
    const int last_width = tq_value_width(values, bands - 1);
    const float wanted = root_mean_square(work, 0, work->size) *
                         (stretch_of(c, work, last_width) / constants_of(c)->spreads[last_width]);
    const int below = (int)(tq_float_bits(wanted) >> TQ_SCALE_SHIFT) - TQ_SCALE_BASE;
    const int candidates = work->is_known ? 1 : TQ_VALUE_CANDIDATES;
    const int lowest = work->is_known ? *scales_of(c, work->side, work->job.row, work->head)
                                      : TQ_CLAMP(below, 1, TQ_SCALE_TOP + 1 - TQ_VALUE_CANDIDATES);
    paths found = start_paths();
    float least = INFINITY;
    int best = 0;
    TQ_ROLLED
    for (int round = candidates > 1 ? 0 : 1; round <= candidates; round++) {
        const int code = lowest + (round < candidates ? round : best);
        found = start_paths();
        for (int band = 0; band < bands; band++) {
            const int width = tq_value_width(values, band);
            const float unit = tq_scale_value(TQ_CLAMP(code, 1, TQ_SCALE_TOP)) * value_unit(c, band);
            found = extend_paths(c, work, found, band, width, stretch_of(c, work, width) / unit, unit * unit);
        }
        best = round < candidates && least_error(found) < least ? round : best;
        least = fminf(least, least_error(found));
    }
    for (int band = bands - 1, state = best_state(found); band >= 0; band--) {
        state = trace_back(c, work, band, tq_value_width(values, band), state);
    }

    const int token = work->job.cell % TQ_TILE;
    const int place = 8 * tq_byte_in_quad(token) + tq_quad_of(token) % 8;
    TQ_GLOBAL uint8_t *tile = tile_of(c, VALUES, work->head, work->job.cell / TQ_TILE);
    tile[token] = (uint8_t)(broken ? TQ_SCALE_NAN : wanted > 0 ? lowest + best : TQ_SCALE_ZERO);
    for (int bit = 0; tq_value_plane_size(values, bit) > 0; bit++) {
        TQ_GLOBAL uint32_t *plane =
            (TQ_GLOBAL uint32_t *)(tile + TQ_TILE) + tq_value_plane_offset(values, bit, tq_quad_of(token) / 8);
        for (int band = 0; band < tq_value_plane_size(values, bit) / TQ_BAND; band++) {
            uint32_t found[TQ_BAND];
            load_codes(work, band, found);
            FOR_BAND(i) {
                replace_bits(plane + band * TQ_BAND + i, 1U << place, found[i] >> bit << place);
            }
        }
    }
}

// Groups take turns at keys and values.
static inline void run_encode(const call *c) {
    const int item = tq_group_number() / 2 * tq_threads() + tq_thread();
    column work;
    work.side = tq_group_number() % 2;
    work.stride = c->given.count * c->given.cache.heads;
    if (item >= work.stride || tiles_hold_rows(c, work.side)) {
        return;
    }
    work.job = job_at(c, item / c->given.cache.heads);
    if (!job_has_side(work.job, work.side)) {
        return;
    }
    work.size = side_of(c, work.side).size;
    work.x = column_in_scratch(c, work.side, item);
    work.codes = (TQ_GLOBAL uint32_t *)(work.x + work.size * work.stride);
    work.head = item % c->given.cache.heads;
    work.is_known = work.job.flags & TQ_JOB_KNOWN;
    bool broken = false;
    for (int band = 0; band < work.size / TQ_BAND; band++) {
        float x[TQ_BAND];
        load_band(&work, band, x);
        FOR_BAND(i) {
            broken |= !(fabsf(x[i]) < 1e18F);
        }
    }
    for (int i = 0; broken && i < work.size; i++) {
        work.x[i * work.stride] = 0;
    }
    if (work.side == KEYS) {
        encode_key(c, &work, broken);
    } else {
        encode_value(c, &work, broken);
    }
}
