// Lets the AVX-512 and AVX-VNNI levels run on a CPU with neither: their own source, on SIMDe's intrinsics.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// What SIMDe 0.7 lacks, from its narrower forms and from Intel's pseudocode.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#define TQ_EMULATE_LANES(name, result_type, lane_type, parameters, expression)                                         \
    static inline result_type name parameters {                                                                        \
        lane_type lanes[16];                                                                                           \
        for (int i = 0; i < 16; i++) {                                                                                 \
            lanes[i] = (expression);                                                                                   \
        }                                                                                                              \
        result_type result;                                                                                            \
        memcpy(&result, lanes, sizeof result);                                                                         \
        return result;                                                                                                 \
    }

typedef int8_t emulated_bytes __attribute__((vector_size(16)));
typedef uint16_t emulated_halves __attribute__((vector_size(32)));
typedef uint16_t emulated_words __attribute__((vector_size(64)));
typedef int32_t emulated_ints __attribute__((vector_size(64)));

TQ_EMULATE_LANES(emulated_gather, simde__m512i, uint32_t, (simde__m512i index, const uint32_t *table),
                 table[((emulated_ints)index)[i]])
TQ_EMULATE_LANES(emulated_widen, simde__m512, float, (simde__m256i from), tq_half_to_float(((emulated_halves)from)[i]))
TQ_EMULATE_LANES(emulated_narrow, simde__m256i, uint16_t, (simde__m512 from), tq_float_to_half(from[i]))
TQ_EMULATE_LANES(emulated_extend, simde__m512i, int32_t, (simde__m128i from), ((emulated_bytes)from)[i])
TQ_EMULATE_LANES(emulated_round, simde__m512i, int32_t, (simde__m512 from), (int32_t)lrintf(from[i]))

static inline uint32_t emulated_equal(simde__m512i a, simde__m512i b) {
    uint32_t bits = 0;
    for (int i = 0; i < 32; i++) {
        bits |= (uint32_t)(((emulated_words)a)[i] == ((emulated_words)b)[i]) << i;
    }
    return bits;
}

#undef _mm512_i32gather_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtps_epi32
#undef _mm512_cmpeq_epi16_mask
#define _mm512_i32gather_epi32(index, table, scale) emulated_gather(index, table)
#define _mm512_cvtph_ps emulated_widen
#define _mm512_cvtps_ph(from, rounding) emulated_narrow(from)
#define _mm512_cvtepi8_epi32 emulated_extend
#define _mm512_cvtps_epi32 emulated_round
#define _mm512_cmpeq_epi16_mask emulated_equal
