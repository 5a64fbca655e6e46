// A basis says how the keys of one head become bands:
//
//   coded key   = Hadamard per band of (weight * (key - offset), in the basis's order)
//   coded query = Hadamard per band of (query / weight, in the same order)
//
// so that query . key = query . offset + coded query . coded key. Weights follow the queries, which makes an error
// equally harmful in every channel, and the order puts channels of like variance in one band.
#pragma once

#include "codec/basis_view.h"
#include "turboquant.h"

typedef struct {
    int size;
    int planes; // the sum of the widths to hand out; 0 for bands of bytes
    tq_rope rope;
    const float *query_energy; // mean square per channel; nullptr if no query has been seen
    const float *key_variance;
} tq_key_statistics;

void tq_basis_fit(tq_basis basis, const tq_key_statistics *statistics, const float *key_mean);

// The expected squared error of a score, if keys and queries like these use the basis. It is infinite if the keys
// are of quite another size than those that the basis was fitted on.
float tq_basis_error(tq_basis basis, const tq_key_statistics *statistics);

// The mean squares of the queries that the basis was fitted on, up to a common factor.
void tq_basis_query_energy(tq_basis basis, int size, float *query_energy);

// Whether bytes from outside are a basis that kernels can safely use.
bool tq_basis_is_valid(tq_basis basis, int size, int planes);

// The RMS, in levels, at which a band of this width is coded.
float tq_band_spread(int width);

static inline bool tq_rope_fits(tq_rope rope, int size) {
    return rope.size > 0 && rope.size % 2 == 0 && rope.offset >= 0 && rope.offset <= size - rope.size;
}

// Turns each RoPE pair of `row` by its angle, given as a cosine and a sine.
void tq_rope_turn(tq_rope rope, const float *cosines, const float *sines, float *row);
