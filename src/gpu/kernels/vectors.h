// Steps on rows of floats in local memory, which a whole group takes together. Those that wait for other threads do so
// before they return, and not before they start.
#pragma once

#include "gpu/kernels/call.h"

// On each `span` of the first `size` channels of `rows` rows.
static inline void hadamard(TQ_LOCAL float *x, int rows, int row_stride, int size, int span) {
    int stride = 1;
    TQ_ROLLED
    do {
        const float factor = stride == 1 ? 1 / sqrtf((float)span) : 1.0F;
        FOR_THREADS(item, rows * size / 2) {
            const int pair = item % (size / 2);
            TQ_LOCAL float *lower = x + item / (size / 2) * row_stride + pair + (pair & -stride);
            const float sum = lower[0] + lower[stride];
            lower[stride] = (lower[0] - lower[stride]) * factor;
            lower[0] = sum * factor;
        }
        tq_barrier();
    } while ((stride *= 2) < span);
}

// The same on one band that a thread holds alone.
static inline void hadamard_band(float x[TQ_BAND]) {
    TQ_UNROLL
    for (int step = 0; step < 4 * TQ_BAND / 2; step++) {
        const int stride = 1 << step / (TQ_BAND / 2);
        const int pair = step % (TQ_BAND / 2);
        const int lower = pair + (pair & -stride);
        const float sum = x[lower] + x[lower + stride];
        x[lower + stride] = x[lower] - x[lower + stride];
        x[lower] = sum;
    }
    TQ_UNROLL
    for (int i = 0; i < TQ_BAND; i++) {
        x[i] *= 0.25F;
    }
}

static inline void flip_signs(TQ_LOCAL float *x, int rows, int row_stride, int size, uint64_t seed) {
    FOR_THREADS(item, rows * size) {
        const int i = item % size;
        x[item / size * row_stride + i] *= tq_mix(seed + (uint64_t)(i / 64 * 64)) >> i % 64 & 1 ? -1.0F : 1.0F;
    }
    tq_barrier();
}

// As tq_rotate and tq_rotate_back do it. Rows of size 0 are left alone.
static inline void rotate_values(TQ_LOCAL float *x, int rows, int row_stride, int size, bool back) {
    if (MAY_SKIP(size == 0)) {
        return;
    }
    const int span = size > 0 ? tq_power_of_two_in(size) : 0;
    const int passes = span < size ? 2 : 1;
    int pass = 0;
    TQ_ROLLED
    do {
        const bool is_tail = (back ? passes - 1 - pass : pass) == 1;
        const uint64_t seed = is_tail ? ~(uint64_t)TQ_VALUE_SEED : (uint64_t)TQ_VALUE_SEED;
        TQ_LOCAL float *start = x + (is_tail ? size - span : 0);
        flip_signs(start, back ? 0 : rows, row_stride, span, seed);
        hadamard(start, rows, row_stride, span, span);
        flip_signs(start, back ? rows : 0, row_stride, span, seed);
    } while (++pass < passes);
}

// The channels of a side that are stored rotated.
static inline int rotated_size(const call *c, int side) {
    return rows_are_halves(c, side) ? 0 : c->given.cache.values.size;
}

// NaN if any is not finite.
static inline float largest_in_band(TQ_LOCAL const float *x) {
    float largest = 0;
    float poison = 0;
    for (int i = 0; i < TQ_BAND; i++) {
        largest = fmaxf(largest, fabsf(x[i]));
        poison += x[i] * 0.0F;
    }
    return largest + poison;
}

static inline uint32_t rounded_byte(float value) {
    return (uint32_t)(int)rintf(fminf(fmaxf(value, -127.0F), 127.0F)) & 0xFF;
}

static inline float stored_channel_of(TQ_GLOBAL const uint8_t *stored, bool as_halves, int size, int band, int i) {
    return as_halves ? tq_half_to_float(((TQ_GLOBAL const uint16_t *)stored)[band * TQ_BAND + i])
                     : (float)(int8_t)stored[band * TQ_BAND + i] * tq_scale_value(stored[size + band]);
}

static inline float stored_channel(TQ_GLOBAL const uint8_t *stored, bool as_halves, int size, int i) {
    return stored_channel_of(stored, as_halves, size, i / TQ_BAND, i % TQ_BAND);
}

static inline float dot_pairs(uint32_t first, uint32_t second, four_floats query) {
    return query.a * tq_half_to_float((uint16_t)first) + query.b * tq_half_to_float((uint16_t)(first >> 16)) +
           query.c * tq_half_to_float((uint16_t)second) + query.d * tq_half_to_float((uint16_t)(second >> 16));
}

static inline float dot_aligned_halves(TQ_GLOBAL const four_words *stored, int size,
                                       TQ_LOCAL const four_floats *query) {
    float sum = 0;
    TQ_UNROLL_4
    for (int band = 0; band < size / TQ_BAND; band++, query += 4) {
        const four_words low = stored[2 * band];
        const four_words high = stored[2 * band + 1];
        sum += (dot_pairs(low.a, low.b, query[0]) + dot_pairs(low.c, low.d, query[1])) +
               (dot_pairs(high.a, high.b, query[2]) + dot_pairs(high.c, high.d, query[3]));
    }
    return sum;
}

static inline float dot_with_row(const call *c, int side, TQ_GLOBAL const uint8_t *stored, int size,
                                 TQ_LOCAL const float *query) {
    const bool as_halves = rows_are_halves(c, side);
    if (as_halves && c->given.cache.slot_bytes % sizeof(four_words) == 0) {
        return dot_aligned_halves((TQ_GLOBAL const four_words *)stored, size, (TQ_LOCAL const four_floats *)query);
    }
    float sum = 0;
    TQ_ROLLED
    for (int band = 0; band < size / TQ_BAND; band++) {
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            sum += query[band * TQ_BAND + i] * stored_channel_of(stored, as_halves, size, band, i);
        }
    }
    return sum;
}

static inline void store_band(TQ_LOCAL const float *row, TQ_GLOBAL uint8_t *stored, int size, int band) {
    const uint8_t code = tq_byte_scale_code(largest_in_band(row + band * TQ_BAND));
    const float scale = tq_scale_value(code);
    stored[size + band] = code;
    for (int i = band * TQ_BAND; i < (band + 1) * TQ_BAND; i++) {
        stored[i] = (uint8_t)rounded_byte(row[i] * (scale > 0 ? 1 / scale : 0));
    }
}

static inline void store_row(TQ_LOCAL const float *row, TQ_GLOBAL uint8_t *stored, bool as_halves, int size) {
    FOR_THREADS(i, as_halves ? size : 0) {
        ((TQ_GLOBAL uint16_t *)stored)[i] = tq_float_to_half(row[i]);
    }
    FOR_THREADS(band, as_halves ? 0 : size / TQ_BAND) {
        store_band(row, stored, size, band);
    }
}

// ---- Shifts ----

// A turned channel is `own` times itself plus `other` times its partner.
typedef struct {
    int partner;
    float own;
    float other;
} turning;

// An angle in turns, nearly within one. Floats alone would lose it, so the product and 2 pi each come in two pieces.
static inline float reduced_turns(float positions, float frequency) {
    const float angle = positions * frequency;
    const float whole = rintf(angle * 0.15915494F);
    const float rest = fmaf(whole, 1.7484555e-7F, fmaf(whole, -6.2831855F, angle));
    return (rest + fmaf(positions, frequency, -angle)) * 0.15915494F;
}

static inline turning turning_of(const call *c, int channel, int shift, bool is_query) {
    const tq_gpu_cache *cache = &c->given.cache;
    const int place = channel - cache->rope_offset;
    const int pairs = cache->rope_size / 2;
    turning turn = {channel, 1, 0};
    if (shift != 0 && place >= 0 && place < cache->rope_size) {
        TQ_GLOBAL const float *frequencies = (TQ_GLOBAL const float *)(c->tables + cache->turns);
        TQ_GLOBAL const float *gains = frequencies + pairs;
        const bool is_second = cache->rope_halves ? place >= pairs : place % 2 == 1;
        const float frequency = frequencies[cache->rope_halves ? place % pairs : place / 2];
        float turns =
            reduced_turns((float)(shift & ~0xFFF), frequency) + reduced_turns((float)(shift & 0xFFF), frequency);
        turns -= rintf(turns);
        turn.partner += (is_second ? -1 : 1) * (cache->rope_halves ? pairs : 1);
        const float ratio = gains[channel] / gains[turn.partner];
        turn.own = tq_sine_of_turns(turns + 0.25F);
        turn.other = tq_sine_of_turns(is_second != is_query ? turns : -turns) * (is_query ? 1 / ratio : ratio);
    }
    return turn;
}

static inline float turned_key(const call *c, TQ_LOCAL const float *key, int channel, int shift) {
    const turning turn = turning_of(c, channel, shift, false);
    return turn.partner == channel ? key[channel] : turn.own * key[channel] + turn.other * key[turn.partner];
}

// As tq_code_key does it, after turning the key by `shift`. A size of 0 does nothing.
static inline void code_key(const call *c, tq_basis basis, TQ_LOCAL const float *key, int shift, TQ_LOCAL float *coded,
                            int size) {
    FOR_THREADS(i, size) {
        coded[i] = (turned_key(c, key, basis.order[i], shift) - tq_half_to_float(basis.offsets[i])) *
                   tq_brain_to_float(basis.weights[i]);
    }
    tq_barrier();
    hadamard(coded, 1, 0, size, TQ_BAND);
}

// The reverse for one place of the basis, after the Hadamard transform.
static inline float key_from_basis(tq_basis basis, int place, float coded) {
    return coded / tq_brain_to_float(basis.weights[place]) + tq_half_to_float(basis.offsets[place]);
}
