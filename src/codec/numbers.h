// The small number formats that the cache stores. GPU kernels include this too.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define TQ_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TQ_MAX(a, b) ((a) > (b) ? (a) : (b))
#define TQ_CLAMP(x, low, high) TQ_MIN(TQ_MAX(x, low), high)
#define TQ_CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum { TQ_HALF_MINUS_INFINITY = 0xFC00, TQ_HALF_EXPONENT = 0x7C00, TQ_HALF_MAGNITUDE = 0x7FFF };

// A GPU has instructions for these, and names the memory that a pointer is in.
#ifndef TQ_ON_DEVICE
#define TQ_GLOBAL

#ifdef __SANITIZE_ADDRESS__
#define TQ_UNROLL // GCC rejects the hint on loops that a sanitizer has changed
#else
#define TQ_UNROLL _Pragma("GCC unroll 32")
#endif

static inline float tq_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t tq_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float tq_half_to_float(uint16_t half) {
    const uint32_t magnitude = (uint32_t)(half & TQ_HALF_MAGNITUDE) << 13;
    const uint32_t finite = tq_float_bits(tq_float_from_bits(magnitude) * 0x1p112F);
    const uint32_t bits = (half & TQ_HALF_EXPONENT) == TQ_HALF_EXPONENT ? magnitude | 0x7F800000 : finite;
    return tq_float_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

static inline uint16_t tq_float_to_half(float value) {
    const uint16_t sign = (uint16_t)(tq_float_bits(value) >> 16 & 0x8000);
    const float magnitude = fabsf(value);
    if (!(magnitude < 65520.0F)) {
        return sign | (isnan(value) ? 0x7E00 : TQ_HALF_EXPONENT);
    }
    if (magnitude < 0x1p-14F) {
        return sign | (uint16_t)lrintf(magnitude * 0x1p24F);
    }
    const uint32_t bits = tq_float_bits(magnitude) - (112U << 23);
    return sign | (uint16_t)((bits + 0xFFF + (bits >> 13 & 1)) >> 13);
}
#endif

// The largest that is at most `count`, which is from 1 to 2^24.
static inline int tq_power_of_two_in(int count) {
    return 1 << ((tq_float_bits((float)count) >> 23) - 127);
}

// The upper half of a float, for factors that need range but little precision.
static inline float tq_brain_to_float(uint16_t brain) {
    return tq_float_from_bits((uint32_t)brain << 16);
}

static inline uint16_t tq_float_to_brain(float value) {
    return (uint16_t)((tq_float_bits(value) + 0x8000) >> 16);
}

// Scales are the top bits of a float, so a kernel turns a code into its scale with an add and a shift.
// A scale byte has eight steps per octave, from 2^-21 to about 2^11.
enum { TQ_SCALE_SHIFT = 20, TQ_SCALE_BASE = (127 - 21) * 8, TQ_SCALE_ZERO = 0, TQ_SCALE_TOP = 254, TQ_SCALE_NAN = 255 };

static inline float tq_scale_value(int code) {
    if (__builtin_expect((unsigned)code - 1 >= TQ_SCALE_TOP, 0)) {
        return code == TQ_SCALE_ZERO ? 0.0F : NAN;
    }
    return tq_float_from_bits((uint32_t)(code + TQ_SCALE_BASE) << TQ_SCALE_SHIFT);
}

// The smallest scale that is at least `scale`.
static inline uint8_t tq_scale_code(float scale) {
    if (scale == 0 || !isfinite(scale)) {
        return scale == 0 ? TQ_SCALE_ZERO : TQ_SCALE_NAN;
    }
    const int code = (int)((tq_float_bits(scale) + (1U << TQ_SCALE_SHIFT) - 1) >> TQ_SCALE_SHIFT) - TQ_SCALE_BASE;
    return (uint8_t)TQ_CLAMP(code, 1, TQ_SCALE_TOP);
}

// The largest magnitude that still rounds to a byte.
#define TQ_BYTE_REACH 127.45F

// A band that is stored again must get the same scale, so a peak that rounds down to near the next scale's reach takes
// that scale at once.
static inline uint8_t tq_byte_scale_code(float peak) {
    const uint8_t code = tq_scale_code(peak / TQ_BYTE_REACH);
    if (code <= 1 || code == TQ_SCALE_NAN) {
        return code;
    }
    const float rounded = rintf(peak * (1 / tq_scale_value(code))) * tq_scale_value(code);
    return (uint8_t)(code - (rounded < (TQ_BYTE_REACH + 0.25F) * tq_scale_value(code - 1)));
}

// A key's scale in one band is a rung of a coarser ladder: the band's own rung, plus four for each step of the token's
// exponent, plus the token's 4-bit offset in that band.
enum { TQ_RUNG_SHIFT = 21, TQ_RUNGS_PER_OCTAVE = 4, TQ_EXPONENT_TOP = 14, TQ_EXPONENT_NAN = 15, TQ_OFFSET_TOP = 15 };

static inline float tq_rung_value(int rung) {
    return tq_float_from_bits((uint32_t)rung << TQ_RUNG_SHIFT);
}

static inline int tq_rung_below(float scale) {
    return (int)(tq_float_bits(scale) >> TQ_RUNG_SHIFT);
}

// SplitMix64: the one source of random signs and of hashes.
static inline uint64_t tq_mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static inline uint64_t tq_hash(uint64_t hash, const char *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        hash = tq_mix(hash + (unsigned char)bytes[i]);
    }
    return hash;
}

// For long data. Only the bits of each 8 bytes that `mask` has count. The result is never 0.
#ifndef TQ_ON_DEVICE
static inline uint64_t tq_hash_words(uint64_t hash, const void *data, size_t bytes, uint64_t mask) {
    for (size_t i = 0; i < bytes; i += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (i + sizeof word <= bytes) {
            memcpy(&word, (const uint8_t *)data + i, sizeof word);
        } else {
            memcpy(&word, (const uint8_t *)data + i, bytes - i);
        }
        hash = (hash ^ (word & mask)) * 0x9E3779B97F4A7C15 + (hash >> 32);
    }
    return tq_mix(hash) | (uint64_t)1 << 63;
}
#endif
