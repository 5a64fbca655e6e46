// Vectors of TQ_LANES 32-bit lanes. Kernels are written once against this header and compiled once per CPU level.
// The level's own header supplies what the compiler's vector operators cannot express:
//
//   v_lookup           each 16 bytes of a vector as a table, indexed by each byte in the same part of another
//   v_table            one table in every such part
//   v_gather           a table of `size` words, a constant of 16 or 128, indexed by every lane
//   v_dot16            per lane, the sum over four vectors of four bytes below 128 times four signed bytes
//   v_dot16_start      the start value that makes v_dot16 subtract a constant from its unsigned bytes
//   v_dot16_wide       the same for two signed operands that use all 8 bits, with v_dot16_wide_start
//   v_dot16_weights    the same for weights and values, whose bytes are raised by TQ_VALUE_BIAS
//   v_load_halves, v_store_halves, v_load_bytes, v_round, v_min, v_max, v_select_bits, v_equal_bits
//
// A level may also define TQ_OWN_EXP2 and supply v_exp2, or TQ_OWN_BYTE_MOVES and supply the two functions under it.
// Where TQ_DOT_IN_16_BITS is set, v_dot16 sums each half of a lane in 16 bits, so its callers keep such sums in range.
#pragma once

#include "codec/numbers.h"

#if defined(TQ_LEVEL_AVX512) || defined(TQ_LEVEL_AVX512VNNI)
#define TQ_LANES 16
#define TQ_LEVEL_HEADER "simd/avx512.h"
#elif defined(TQ_LEVEL_AVX2) || defined(TQ_LEVEL_AVXVNNI)
#define TQ_LANES 8
#define TQ_LEVEL_HEADER "simd/avx2.h"
#elif defined(TQ_LEVEL_NEON)
#define TQ_LANES 4
#define TQ_LEVEL_HEADER "simd/neon.h"
#else
#define TQ_LANES 4
#define TQ_LEVEL_HEADER "simd/portable.h"
#endif

// Vector registers, which set how many results a kernel keeps at once.
#if TQ_LANES == 16 || defined(TQ_LEVEL_NEON)
#define TQ_REGISTERS 32
#else
#define TQ_REGISTERS 16
#endif

#define TQ_INLINE static inline __attribute__((always_inline))

typedef float vf __attribute__((vector_size(TQ_LANES * 4)));
typedef int32_t vi __attribute__((vector_size(TQ_LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(TQ_LANES * 4)));
typedef uint8_t vb __attribute__((vector_size(TQ_LANES * 4)));

TQ_INLINE vf v_load(const float *from) {
    vf v;
    memcpy(&v, from, sizeof v);
    return v;
}

TQ_INLINE vu v_load_words(const void *from) {
    vu v;
    memcpy(&v, from, sizeof v);
    return v;
}

TQ_INLINE void v_store(float *to, vf v) {
    memcpy(to, &v, sizeof v);
}

TQ_INLINE void v_store_words(void *to, vu v) {
    memcpy(to, &v, sizeof v);
}

TQ_INLINE vf v_splat(float x) {
    return x - (vf){};
}

TQ_INLINE vu v_splat_word(uint32_t x) {
    return x + (vu){};
}

TQ_INLINE vu v_lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return v_load_words(numbers);
}

TQ_INLINE vi v_select_int(vi mask, vi yes, vi no) {
    return (mask & yes) | (~mask & no);
}

TQ_INLINE vf v_select(vi mask, vf yes, vf no) {
    return (vf)v_select_int(mask, (vi)yes, (vi)no);
}

TQ_INLINE vf v_float(vi v) {
    return __builtin_convertvector(v, vf);
}

TQ_INLINE vf v_abs(vf v) {
    return (vf)((vu)v & 0x7FFFFFFF);
}

TQ_INLINE vi v_clamp_int(vi v, int low, int high) {
    v = v_select_int(v < low, low + (vi){}, v);
    return v_select_int(v > high, high + (vi){}, v);
}

#include TQ_LEVEL_HEADER

#ifndef TQ_OWN_BYTE_MOVES
// v_lookup in a v_table, by the low half of each byte.
TQ_INLINE vu v_lookup_nibbles(vu table, vu index) {
    return v_lookup(table, index & 0x0F0F0F0F);
}

// Each lane of `upper` moves up by some bytes, and the top bytes of `lower` follow it.
#define v_shift_in(upper, lower, bytes) ((upper) << 8 * (bytes) | (lower) >> (32 - 8 * (bytes)))
#endif

// Lane i of the result is lane index[i] of a, or of b where it counts past a.
TQ_INLINE vu v_shuffle(vu a, vu b, vu index) {
#ifdef __clang__
    vu shuffled = a;
    TQ_UNROLL
    for (unsigned i = 0; i < TQ_LANES; i++) {
        shuffled[i] = index[i] < TQ_LANES ? a[index[i] % TQ_LANES] : b[index[i] % TQ_LANES];
    }
    return shuffled;
#else
    return __builtin_shuffle(a, b, index);
#endif
}

// Exchanges lanes whose numbers differ by `stride`, a constant power of two.
TQ_INLINE vf v_swap(vf v, unsigned stride) {
    return (vf)v_shuffle((vu)v, (vu)v, v_lane_numbers() ^ stride);
}

// Exchanges the lanes of `a` that have the bit `stride` with the lanes of `b` that lack it.
TQ_INLINE void v_exchange(vu *a, vu *b, unsigned stride) {
    const vu lanes = v_lane_numbers();
    const vu upper = (vu)((lanes & stride) != 0) & TQ_LANES;
    const vu lower = v_shuffle(*a, *b, (lanes & ~stride) + upper);
    *b = v_shuffle(*a, *b, (lanes | stride) + upper);
    *a = lower;
}

TQ_INLINE void v_transpose(vu v[TQ_LANES]) {
    TQ_UNROLL
    for (unsigned stride = TQ_LANES / 2; stride > 0; stride /= 2) {
        TQ_UNROLL
        for (unsigned i = 0; i < TQ_LANES; i++) {
            if (!(i & stride)) {
                v_exchange(&v[i], &v[i + stride], stride);
            }
        }
    }
}

// Transposes the bytes of each four lanes.
TQ_INLINE vu v_transpose_bytes(vu v) {
    return v_lookup(v, v_lane_numbers() % 4 * 0x01010101 + 0x0C080400);
}

TQ_INLINE float v_sum(vf v) {
    TQ_UNROLL
    for (unsigned stride = TQ_LANES / 2; stride > 0; stride /= 2) {
        v += v_swap(v, stride);
    }
    return v[0];
}

// Gives each lane the sum of the lanes before it.
TQ_INLINE vf v_sums_before(vf v) {
    vf before = {};
    TQ_UNROLL
    for (unsigned stride = 1; stride < TQ_LANES; stride *= 2) {
        const vf other = v_swap(v, stride);
        before += (vf)((vi)other & ((v_lane_numbers() & stride) != 0));
        v += other;
    }
    return before;
}

TQ_INLINE float v_largest(vf v) {
    TQ_UNROLL
    for (unsigned stride = TQ_LANES / 2; stride > 0; stride /= 2) {
        v = v_max(v, v_swap(v, stride));
    }
    return v[0];
}

// 2^x for x below 100, within one part in 10^5. It is exactly 0 below -60, which keeps later products clear of
// denormals, and NaN stays NaN. The polynomial is a fit on [-0.5, 0.5].
#ifndef TQ_OWN_EXP2
TQ_INLINE vf v_exp2(vf x) {
    const vf shifted = x + 0x1.8p23F;
    const vf r = x - (shifted - 0x1.8p23F);
    const vf fraction = 1.0F + r * (0.69312420F + r * (0.24022099F + r * (0.05590642F + r * 0.00958285F)));
    const vf power = (vf)(((vu)shifted << 23) + (127U << 23));
    return (vf)((vi)(fraction * power) & ~(x < -60.0F));
}
#endif

// Scale bytes, one in each lane, as tq_scale_value reads them.
TQ_INLINE vf v_scale_value(vu code) {
    const vu value = (code + TQ_SCALE_BASE) << TQ_SCALE_SHIFT;
    return (vf)((value & (vu)(code != TQ_SCALE_ZERO)) | (vu)(code == TQ_SCALE_NAN));
}
