// The dot products of simd.h for a level whose v_dot4 multiplies unsigned by signed bytes into 32-bit sums.
#pragma once

#define TQ_DOT_IN_16_BITS 0

TQ_INLINE vi v_dot16(vi start, const vu a[4], const vu b[4]) {
    return v_dot4(v_dot4(v_dot4(v_dot4(start, a[0], b[0]), a[1], b[1]), a[2], b[2]), a[3], b[3]);
}

TQ_INLINE vi v_dot16_start(vu constant, const vu b[4]) {
    const vu a[4] = {constant, constant, constant, constant};
    return -v_dot16((vi){}, a, b);
}

TQ_INLINE vi v_dot16_weights(vi sum, const vu weights[4], const vu values[4]) {
    return v_dot16(sum, weights, values);
}

TQ_INLINE vi v_dot16_wide(vi start, const vu a[4], const vu b[4]) {
    const vu raised[4] = {a[0] ^ 0x80808080, a[1] ^ 0x80808080, a[2] ^ 0x80808080, a[3] ^ 0x80808080};
    return v_dot16(start, raised, b);
}

TQ_INLINE vi v_dot16_wide_start(const vu b[4]) {
    return v_dot16_start(v_splat_word(0x80808080), b);
}
