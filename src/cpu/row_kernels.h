// Conversions of one row. Sizes are multiples of 16.
#pragma once

#include "codec/basis.h"
#include "codec/rotation.h"

enum { TQ_BAND_VECTORS = TQ_BAND / TQ_LANES };

typedef int8_t vq __attribute__((vector_size(TQ_LANES)));

static inline void tq_widen(const tq_half *halves, float *row, int size) {
    for (int i = 0; i < size; i += TQ_LANES) {
        v_store(row + i, v_load_halves(halves + i));
    }
}

static inline void tq_narrow(const float *row, tq_half *halves, int size) {
    for (int i = 0; i < size; i += TQ_LANES) {
        v_store_halves(halves + i, v_load(row + i));
    }
}

static inline float tq_dot(const float *a, const float *b, int size) {
    vf sums[TQ_BAND_VECTORS] = {};
    for (int band = 0; band < size; band += TQ_BAND) {
        for (int i = 0; i < TQ_BAND_VECTORS; i++) {
            sums[i] += v_load(a + band + i * TQ_LANES) * v_load(b + band + i * TQ_LANES);
        }
    }
    for (int i = 1; i < TQ_BAND_VECTORS; i++) {
        sums[0] += sums[i];
    }
    return v_sum(sums[0]);
}

// NaN if any entry is not finite.
static inline float tq_largest_magnitude(const float *row, int size) {
    vf largest = {};
    vf poison = {};
    for (int i = 0; i < size; i += TQ_LANES) {
        largest = v_max(v_abs(v_load(row + i)), largest);
        poison += v_load(row + i) * 0.0F;
    }
    return v_largest(largest) + v_sum(poison);
}

static inline void tq_round_to_bytes(const float *row, float factor, void *bytes, int size) {
    for (int i = 0; i < size; i += TQ_LANES) {
        const vi levels = v_round(v_min(v_max(v_load(row + i) * factor, v_splat(-127)), v_splat(127)));
        const vq narrow = __builtin_convertvector(levels, vq);
        memcpy((int8_t *)bytes + i, &narrow, sizeof narrow);
    }
}

// Signed bytes, then a scale byte for each band.
static inline void tq_store_bytes(const float *row, uint8_t *stored, int size) {
    for (int band = 0; band < size; band += TQ_BAND) {
        const uint8_t code = tq_byte_scale_code(tq_largest_magnitude(row + band, TQ_BAND));
        const float scale = tq_scale_value(code);
        stored[size + band / TQ_BAND] = code;
        tq_round_to_bytes(row + band, scale > 0 ? 1 / scale : 0, stored + band, TQ_BAND);
    }
}

static inline void tq_load_bytes(const uint8_t *stored, float *row, int size) {
    for (int band = 0; band < size; band += TQ_BAND) {
        const float scale = tq_scale_value(stored[size + band / TQ_BAND]);
        for (int i = band; i < band + TQ_BAND; i += TQ_LANES) {
            v_store(row + i, v_float(v_load_bytes((const int8_t *)stored + i)) * scale);
        }
    }
}

static inline void tq_find_levels(const float *x, float factor, const float *levels, int level_count, uint8_t *indices,
                                  int size) {
    float thresholds[16];
    for (int level = 1; level < level_count; level++) {
        thresholds[level] = (levels[level - 1] + levels[level]) / 2;
    }
    for (int i = 0; i < size; i += TQ_LANES) {
        const vf scaled = v_load(x + i) * factor;
        vi index = {};
        for (int level = 1; level < level_count; level++) {
            index -= scaled >= thresholds[level];
        }
        const vq narrow = __builtin_convertvector(index, vq);
        memcpy(indices + i, &narrow, sizeof narrow);
    }
}

static inline void tq_read_levels(const uint8_t *indices, const float *levels, float factor, float *x, int size) {
    uint32_t table[16];
    memcpy(table, levels, sizeof table);
    for (int i = 0; i < size; i += TQ_LANES) {
        v_store(x + i, (vf)v_gather(table, 16, v_load_bytes((const int8_t *)indices + i)) * factor);
    }
}

TQ_INLINE vf tq_load_weights(const uint16_t *weights) {
    typedef uint16_t vw __attribute__((vector_size(TQ_LANES * 2)));
    vw brains;
    memcpy(&brains, weights, sizeof brains);
    return (vf)(__builtin_convertvector(brains, vu) << 16);
}

static inline void tq_put_in_order(tq_basis basis, const float *row, float *ordered, int size) {
    for (int i = 0; i < size; i++) {
        ordered[i] = row[basis.order[i]];
    }
}

static inline void tq_code_key(tq_basis basis, const float *key, float *coded, int size) {
    tq_put_in_order(basis, key, coded, size);
    for (int i = 0; i < size; i += TQ_LANES) {
        v_store(coded + i, (v_load(coded + i) - v_load_halves(basis.offsets + i)) * tq_load_weights(basis.weights + i));
    }
    tq_hadamard_bands(coded, size);
}

// Overwrites `coded`.
static inline void tq_uncode_key(tq_basis basis, float *coded, float *key, int size) {
    tq_hadamard_bands(coded, size);
    for (int i = 0; i < size; i += TQ_LANES) {
        v_store(coded + i, v_load(coded + i) / tq_load_weights(basis.weights + i) + v_load_halves(basis.offsets + i));
    }
    for (int i = 0; i < size; i++) {
        key[basis.order[i]] = coded[i];
    }
}

// Returns the query's product with the basis's offset.
static inline float tq_code_query(tq_basis basis, const float *query, float *coded, int size) {
    tq_put_in_order(basis, query, coded, size);
    vf product = {};
    for (int i = 0; i < size; i += TQ_LANES) {
        product += v_load(coded + i) * v_load_halves(basis.offsets + i);
        v_store(coded + i, v_load(coded + i) / tq_load_weights(basis.weights + i));
    }
    tq_hadamard_bands(coded, size);
    return v_sum(product);
}
