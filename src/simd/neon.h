// The primitives of simd.h for AArch64 with the dot product extension, which has no product of mixed signs.
#pragma once

#include <arm_neon.h>

#define TQ_LEVEL(name) name##_neon
#define TQ_DOT_IN_16_BITS 0
#define TQ_VALUE_BIAS 64 // weights need all 8 bits, so values are made unsigned too

TQ_INLINE vu v_table(const uint8_t entries[16]) {
    return v_load_words(entries);
}

TQ_INLINE vu v_lookup(vu table, vu index) {
    return (vu)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
}

TQ_INLINE vu v_gather(const uint32_t *table, int, vi index) {
    return (vu){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

TQ_INLINE vf v_load_halves(const uint16_t *from) {
    return (vf)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

TQ_INLINE void v_store_halves(uint16_t *to, vf v) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v)));
}

TQ_INLINE vi v_load_bytes(const int8_t *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}

TQ_INLINE vi v_round(vf v) {
    return (vi)vcvtnq_s32_f32((float32x4_t)v);
}

TQ_INLINE vf v_min(vf a, vf b) {
    return (vf)vminnmq_f32((float32x4_t)a, (float32x4_t)b);
}

TQ_INLINE vf v_max(vf a, vf b) {
    return (vf)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b);
}

TQ_INLINE vf v_select_bits(uint32_t bits, int first, vf yes, vf no) {
    return v_select((v_splat_word(bits) & (1U << first) << v_lane_numbers()) != 0, yes, no);
}

TQ_INLINE uint32_t v_equal_bits(const uint16_t *from, uint16_t value) {
    const uint16x8_t places = {1, 2, 4, 8, 16, 32, 64, 128};
    uint32_t bits = 0;
    TQ_UNROLL
    for (int i = 0; i < 32; i += 8) {
        bits |= (uint32_t)vaddvq_u16(vceqq_u16(vld1q_u16(from + i), vdupq_n_u16(value)) & places) << i;
    }
    return bits;
}

// The unsigned operand is below 128, so a signed product is the same.
TQ_INLINE vi v_dot16(vi start, const vu a[4], const vu b[4]) {
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        start = (vi)vdotq_s32((int32x4_t)start, (int8x16_t)a[i], (int8x16_t)b[i]);
    }
    return start;
}

TQ_INLINE vi v_dot16_start(vu constant, const vu b[4]) {
    const vu a[4] = {constant, constant, constant, constant};
    return -v_dot16((vi){}, a, b);
}

TQ_INLINE vi v_dot16_weights(vi sum, const vu weights[4], const vu values[4]) {
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        sum = (vi)vdotq_u32((uint32x4_t)sum, (uint8x16_t)weights[i], (uint8x16_t)values[i]);
    }
    return sum;
}

TQ_INLINE vi v_dot16_wide(vi start, const vu a[4], const vu b[4]) {
    return v_dot16(start, a, b);
}

TQ_INLINE vi v_dot16_wide_start(const vu[4]) {
    return (vi){};
}
