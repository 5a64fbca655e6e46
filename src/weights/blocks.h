// TQ3_1S and TQ4_1S as GGUF files hold them. A block is 32 values of a row, rotated: two f16 scales, one for each half,
// then the index of a centroid for each value, in one little-endian string of bits.
#pragma once

#include "codec/numbers.h"

typedef enum { TQ3_1S, TQ4_1S, TQ_WEIGHT_TYPES } tq_weight_type;

enum { TQ_BLOCK = 32, TQ_HALF_BLOCK = 16, TQ_BLOCK_SCALE_BYTES = 4 };

#define TQ_BLOCK_SIGNS 0x696B4B4AU // bit j negates value j before the Hadamard transform
#define TQ_BLOCK_NORM 0.17677669529663688F

static inline float tq_block_factor(int value) {
    return TQ_BLOCK_SIGNS >> value & 1 ? -TQ_BLOCK_NORM : TQ_BLOCK_NORM;
}

typedef struct {
    const char *name;
    float centroids[16];
    // For integer dot products: the centroids in steps of `unit`, raised by TQ_LEVEL_ZERO. TQ3_1S has them twice.
    uint8_t levels[16];
    float unit;
} tq_weight_format;

#ifndef TQ_ON_DEVICE
extern const tq_weight_format tq_weight_formats[TQ_WEIGHT_TYPES];
#endif

static inline int tq_index_bits(tq_weight_type type) {
    return type == TQ3_1S ? 3 : 4;
}

static inline size_t tq_block_bytes(tq_weight_type type) {
    return TQ_BLOCK_SCALE_BYTES + (size_t)tq_index_bits(type) * TQ_BLOCK / 8;
}

typedef struct {
    uint16_t scales[2];
    uint8_t indices[TQ_BLOCK];
} tq_block;

void tq_block_read(tq_weight_type type, const uint8_t *bytes, tq_block *block);
void tq_block_write(tq_weight_type type, const tq_block *block, uint8_t *bytes);

// Rounds exactly as the format's other decoders do.
void tq_block_decode(tq_weight_type type, const tq_block *block, float values[TQ_BLOCK]);
void tq_blocks_decode(tq_weight_type type, const uint8_t *bytes, size_t blocks, float *values);

// The unscaled Hadamard transform of 32 floats, or of 32 vectors.
#define TQ_BLOCK_BUTTERFLIES(type, x)                                                                                  \
    TQ_UNROLL for (int stride = 1; stride < TQ_BLOCK; stride *= 2) {                                                   \
        TQ_UNROLL for (int pair = 0; pair < TQ_HALF_BLOCK; pair++) {                                                   \
            const int lower = pair + (pair & -stride);                                                                 \
            const type sum = (x)[lower] + (x)[lower + stride];                                                         \
            (x)[lower + stride] = (x)[lower] - (x)[lower + stride];                                                    \
            (x)[lower] = sum;                                                                                          \
        }                                                                                                              \
    }
