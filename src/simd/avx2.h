// The primitives of simd.h for AVX2, with or without AVX-VNNI.
#pragma once

#include "simd/x86.h"

#define TQ_VALUE_BIAS 0

TQ_INLINE vu v_table(const uint8_t entries[16]) {
    return (vu)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)entries));
}

TQ_INLINE vu v_lookup(vu table, vu index) {
    return (vu)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

TQ_INLINE vu v_gather(const uint32_t *table, int, vi index) {
    return (vu)_mm256_i32gather_epi32((const int *)table, (__m256i)index, 4);
}

TQ_INLINE vf v_load_halves(const uint16_t *from) {
    return (vf)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

TQ_INLINE void v_store_halves(uint16_t *to, vf v) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT));
}

TQ_INLINE vi v_load_bytes(const int8_t *from) {
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

TQ_INLINE vi v_round(vf v) {
    return (vi)_mm256_cvtps_epi32((__m256)v);
}

TQ_INLINE vf v_min(vf a, vf b) {
    return (vf)_mm256_min_ps((__m256)a, (__m256)b);
}

TQ_INLINE vf v_max(vf a, vf b) {
    return (vf)_mm256_max_ps((__m256)a, (__m256)b);
}

// Lane i takes `yes` where bit first + i of `bits` is set.
TQ_INLINE vf v_select_bits(uint32_t bits, int first, vf yes, vf no) {
    const vu signs = v_splat_word(bits) << (31 - first - v_lane_numbers());
    return (vf)_mm256_blendv_ps((__m256)no, (__m256)yes, (__m256)signs);
}

// Bit i is set where from[i] == value, for 32 entries.
TQ_INLINE uint32_t v_equal_bits(const uint16_t *from, uint16_t value) {
    const __m256i wanted = _mm256_set1_epi16((short)value);
    const __m256i low = _mm256_cmpeq_epi16((__m256i)v_load_words(from), wanted);
    const __m256i high = _mm256_cmpeq_epi16((__m256i)v_load_words(from + 16), wanted);
    return (uint32_t)_mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xD8));
}

#ifdef TQ_LEVEL_AVXVNNI

#define TQ_LEVEL(name) name##_avxvnni

TQ_INLINE vi v_dot4(vi sum, vu unsigned_bytes, vu signed_bytes) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

#include "simd/vnni.h"

#else

#define TQ_LEVEL(name) name##_avx2
#define TQ_DOT_IN_16_BITS 1

typedef uint16_t vh __attribute__((vector_size(32)));

TQ_INLINE vh v_pair_products(vu unsigned_bytes, vu signed_bytes) {
    return (vh)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

TQ_INLINE vi v_join_halves(vh halves) {
    return (vi)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
}

// Partial sums may wrap: only the total has to fit.
TQ_INLINE vh v_half_sums(const vu a[4], const vu b[4]) {
    return v_pair_products(a[0], b[0]) + v_pair_products(a[1], b[1]) + v_pair_products(a[2], b[2]) +
           v_pair_products(a[3], b[3]);
}

TQ_INLINE vi v_dot16(vi start, const vu a[4], const vu b[4]) {
    return v_join_halves((vh)start + v_half_sums(a, b));
}

TQ_INLINE vi v_dot16_start(vu constant, const vu b[4]) {
    const vu a[4] = {constant, constant, constant, constant};
    return (vi)-v_half_sums(a, b);
}

TQ_INLINE vi v_dot16_weights(vi sum, const vu weights[4], const vu values[4]) {
    return sum + v_join_halves(v_half_sums(weights, values));
}

TQ_INLINE vi v_dot16_wide(vi start, const vu a[4], const vu b[4]) {
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const __m256i signed_a = _mm256_sign_epi8((__m256i)a[i], (__m256i)b[i]);
        start += v_join_halves(v_pair_products((vu)_mm256_abs_epi8((__m256i)b[i]), (vu)signed_a));
    }
    return start;
}

TQ_INLINE vi v_dot16_wide_start(const vu[4]) {
    return (vi){};
}

#endif
