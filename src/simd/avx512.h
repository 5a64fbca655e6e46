// The primitives of simd.h for AVX-512 with BW, DQ and VNNI.
#pragma once

#include "simd/x86.h"

#define TQ_LEVEL(name) name##_avx512
#define TQ_VALUE_BIAS 0

TQ_INLINE vu v_lookup(const uint8_t table[16], vu index) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)index);
}

TQ_INLINE vu v_gather(const uint32_t *table, vi index) {
    return (vu)_mm512_i32gather_epi32((__m512i)index, table, 4);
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

TQ_INLINE vi v_dot4(vi sum, vu unsigned_bytes, vu signed_bytes) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

#include "simd/vnni.h"
