// Rounds the vector that integer dot products multiply with levels.
#pragma once

#include "cpu/row_kernels.h"

enum {
    // Eight levels of up to 64, times bytes whose magnitudes sum to this before rounding, fit in 16 bits.
    TQ_HALF_SUM_LIMIT = 507,
};

// A query as signed bytes: per band, four words of them and the start value of their dot product.
enum { TQ_QUERY_BAND_WORDS = 5 };

// Returns what one step of the bytes is worth. `wide` is for keys that use all 8 bits.
static inline float tq_quantize_query(const float *query, int size, bool wide, uint32_t *words) {
    float step = tq_largest_magnitude(query, size) / 127;
#if TQ_DOT_IN_16_BITS
    vf half_sums = {};
    for (int i = 0; !wide && i < size; i += TQ_BAND) {
        vf sums = v_abs(v_load(query + i)) + v_abs(v_load(query + i + TQ_LANES));
        sums += v_swap(sums, 4);
        half_sums = v_max(sums + v_swap(sums, 1), half_sums);
    }
    const float least_step = v_largest(half_sums) / TQ_HALF_SUM_LIMIT;
    step = least_step > step ? least_step : step;
#endif
    const float factor = step > 1e-30F ? 1 / step : 0;
    for (int i = 0; i < size; i += TQ_BAND, words += TQ_QUERY_BAND_WORDS) {
        tq_round_to_bytes(query + i, factor, words, TQ_BAND);
        const vu bytes[4] = {v_splat_word(words[0]), v_splat_word(words[1]), v_splat_word(words[2]),
                             v_splat_word(words[3])};
        const vi start =
            wide ? v_dot16_wide_start(bytes) : v_dot16_start(v_splat_word(TQ_LEVEL_ZERO * 0x01010101U), bytes);
        words[4] = (uint32_t)start[0];
    }
    return step;
}
