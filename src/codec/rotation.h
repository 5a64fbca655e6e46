// Orthogonal transforms that spread a vector's energy evenly over its channels. Sizes are 16 or more.
#pragma once

#include "codec/codebook.h"
#include "simd/simd.h"

// The orthonormal Hadamard transform, which is its own inverse. `size` is a power of two.
TQ_INLINE void tq_hadamard(float *x, int size) {
    const float norm = 1.0F / sqrtf((float)size);
    for (int i = 0; i < size; i += TQ_LANES) {
        vf v = v_load(x + i) * norm;
        TQ_UNROLL
        for (unsigned stride = 1; stride < TQ_LANES; stride *= 2) {
            const vu upper_sign = (vu)((v_lane_numbers() & stride) != 0) << 31;
            v = v_swap(v, stride) + (vf)((vu)v ^ upper_sign);
        }
        v_store(x + i, v);
    }
    for (int stride = TQ_LANES; stride < size; stride *= 2) {
        for (int block = 0; block < size; block += 2 * stride) {
            for (int i = block; i < block + stride; i += TQ_LANES) {
                const vf lower = v_load(x + i);
                const vf upper = v_load(x + i + stride);
                v_store(x + i, lower + upper);
                v_store(x + i + stride, lower - upper);
            }
        }
    }
}

TQ_INLINE void tq_hadamard_bands(float *x, int size) {
    for (int i = 0; i < size; i += TQ_BAND) {
        tq_hadamard(x + i, TQ_BAND);
    }
}

TQ_INLINE void tq_flip_signs(float *x, int size, uint64_t seed) {
    for (int block = 0; block < size; block += 64) {
        const uint64_t signs = tq_mix(seed + (uint64_t)block);
        for (int i = block; i < TQ_MIN(block + 64, size); i += TQ_LANES) {
            const vu flips = v_splat_word((uint32_t)(signs >> (i - block))) >> v_lane_numbers() << 31;
            v_store(x + i, (vf)((vu)v_load(x + i) ^ flips));
        }
    }
}

// Random signs, then a Hadamard transform. A size that is no power of two gets two transforms that overlap.
static inline void tq_rotate(float *x, int size, uint64_t seed) {
    const int span = tq_power_of_two_in(size);
    tq_flip_signs(x, span, seed);
    tq_hadamard(x, span);
    if (span < size) {
        tq_flip_signs(x + size - span, span, ~seed);
        tq_hadamard(x + size - span, span);
    }
}

static inline void tq_rotate_back(float *x, int size, uint64_t seed) {
    const int span = tq_power_of_two_in(size);
    if (span < size) {
        tq_hadamard(x + size - span, span);
        tq_flip_signs(x + size - span, span, ~seed);
    }
    tq_hadamard(x, span);
    tq_flip_signs(x, span, seed);
}
