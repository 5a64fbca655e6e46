// The primitives of simd.h for AVX-512 with BW, DQ and VNNI, with or without VBMI and VBMI2.
#pragma once

#include "simd/x86.h"

#ifdef TQ_LEVEL_AVX512
#define TQ_LEVEL(name) name##_avx512
#else
#define TQ_LEVEL(name) name##_avx512vnni
#endif
#define TQ_VALUE_BIAS 0

TQ_INLINE vu v_table(const uint8_t entries[16]) {
    return (vu)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)entries));
}

TQ_INLINE vu v_lookup(vu table, vu index) {
    return (vu)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

#ifdef TQ_LEVEL_AVX512
#define TQ_OWN_BYTE_MOVES

// The permute reads six bits of each index, and the table is there four times.
TQ_INLINE vu v_lookup_nibbles(vu table, vu index) {
    return (vu)_mm512_permutexvar_epi8((__m512i)index, (__m512i)table);
}

#define v_shift_in(upper, lower, bytes) ((vu)_mm512_shldi_epi32((__m512i)(upper), (__m512i)(lower), 8 * (bytes)))
#endif

// Permutes are several times as fast as the gather instruction.
TQ_INLINE vu v_gather(const uint32_t *table, int size, vi index) {
    vi parts[4];
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const __m512i lower = (__m512i)v_load_words(table + 32 * i % size);
        const __m512i upper = (__m512i)v_load_words(table + (32 * i + 16) % size);
        parts[i] = (vi)_mm512_permutex2var_epi32(lower, (__m512i)index, upper);
    }
    const vi odd = index << 26 >> 31;
    const vi whole =
        v_select_int(index > 63, v_select_int(odd, parts[3], parts[2]), v_select_int(odd, parts[1], parts[0]));
    return (vu)(size > 32 ? whole : parts[0]);
}

TQ_INLINE vf v_load_halves(const uint16_t *from) {
    return (vf)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

TQ_INLINE void v_store_halves(uint16_t *to, vf v) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT));
}

TQ_INLINE vi v_load_bytes(const int8_t *from) {
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

TQ_INLINE vi v_round(vf v) {
    return (vi)_mm512_cvtps_epi32((__m512)v);
}

TQ_INLINE vf v_min(vf a, vf b) {
    return (vf)_mm512_min_ps((__m512)a, (__m512)b);
}

TQ_INLINE vf v_max(vf a, vf b) {
    return (vf)_mm512_max_ps((__m512)a, (__m512)b);
}

TQ_INLINE vf v_select_bits(uint32_t bits, int first, vf yes, vf no) {
    return (vf)_mm512_mask_blend_ps((__mmask16)(bits >> first), (__m512)no, (__m512)yes);
}

TQ_INLINE uint32_t v_equal_bits(const uint16_t *from, uint16_t value) {
    return _mm512_cmpeq_epi16_mask((__m512i)v_load_words(from), _mm512_set1_epi16((short)value));
}

#ifndef TQ_EMULATE
#define TQ_OWN_EXP2

// The polynomial is a fit on [0, 1].
TQ_INLINE vf v_exp2(vf x) {
    const vf r = (vf)_mm512_reduce_ps((__m512)x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const vf fraction = 1.0F + r * (0.69304486F + r * (0.24128017F + r * (0.05224238F + r * 0.01342665F)));
    const __mmask16 counts = _mm512_cmp_ps_mask((__m512)x, _mm512_set1_ps(-60), _CMP_NLT_UQ);
    return (vf)_mm512_maskz_scalef_ps(counts, (__m512)fraction, (__m512)x);
}
#endif

TQ_INLINE vi v_dot4(vi sum, vu unsigned_bytes, vu signed_bytes) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

#include "simd/vnni.h"
