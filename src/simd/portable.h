// The primitives of simd.h in plain C: their definition, and what the scalar engine codes and multiplies weights with.
#pragma once

#define TQ_LEVEL(name) name##_scalar
#define TQ_VALUE_BIAS 0

#define TQ_EACH_LANE(type, expression)                                                                                 \
    type result;                                                                                                       \
    for (int lane = 0; lane < TQ_LANES; lane++) {                                                                      \
        result[lane] = (expression);                                                                                   \
    }                                                                                                                  \
    return result

TQ_INLINE vu v_table(const uint8_t entries[16]) {
    return v_load_words(entries);
}

TQ_INLINE vu v_lookup(vu table, vu index) {
    vb result;
    for (int i = 0; i < 16; i++) {
        result[i] = ((vb)table)[((vb)index)[i] % 16];
    }
    return (vu)result;
}

TQ_INLINE vu v_gather(const uint32_t *table, int, vi index) {
    TQ_EACH_LANE(vu, table[index[lane]]);
}

TQ_INLINE vf v_load_halves(const uint16_t *from) {
    TQ_EACH_LANE(vf, tq_half_to_float(from[lane]));
}

TQ_INLINE void v_store_halves(uint16_t *to, vf v) {
    for (int lane = 0; lane < TQ_LANES; lane++) {
        to[lane] = tq_float_to_half(v[lane]);
    }
}

TQ_INLINE vi v_load_bytes(const int8_t *from) {
    TQ_EACH_LANE(vi, (int32_t)from[lane]);
}

TQ_INLINE vi v_round(vf v) {
    TQ_EACH_LANE(vi, (int32_t)lrintf(v[lane]));
}

// Both give `b` where `a` is NaN.
TQ_INLINE vf v_min(vf a, vf b) {
    return v_select(a < b, a, b);
}

TQ_INLINE vf v_max(vf a, vf b) {
    return v_select(a > b, a, b);
}

TQ_INLINE vi v_dot4(vi sum, vu unsigned_bytes, vu signed_bytes) {
    for (int byte = 0; byte < 4; byte++) {
        sum += (vi)(unsigned_bytes >> 8 * byte & 0xFF) * ((vi)(signed_bytes << (24 - 8 * byte)) >> 24);
    }
    return sum;
}

#include "simd/vnni.h"
