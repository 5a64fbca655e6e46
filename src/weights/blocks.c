#include "weights/blocks.h"

#include "codec/numbers.h"

// The centroids are the format's. Each unit is the one that rounds them best for Gaussian values: to 0.008 RMS.
const tq_weight_format tq_weight_formats[TQ_WEIGHT_TYPES] = {
    [TQ3_1S] = {"tq3_1s",
                {-1.996684F, -1.291398F, -0.740341F, -0.247508F, 0.230106F, 0.725222F, 1.277503F, 1.988943F},
                {2, 24, 41, 56, 71, 87, 104, 126, 2, 24, 41, 56, 71, 87, 104, 126},
                0.03207F},
    [TQ4_1S] = {"tq4_1s",
                {-2.732590F, -2.069017F, -1.618046F, -1.256231F, -0.942340F, -0.656759F, -0.388048F, -0.128395F,
                 0.128395F, 0.388048F, 0.656759F, 0.942340F, 1.256231F, 1.618046F, 2.069017F, 2.732590F},
                {1, 16, 27, 35, 42, 49, 55, 61, 67, 73, 79, 86, 93, 101, 112, 127},
                0.043331F},
};

// Eight indices take a whole number of bytes.
void tq_block_read(tq_weight_type type, const uint8_t *bytes, tq_block *block) {
    const int bits = tq_index_bits(type);
    memcpy(block->scales, bytes, sizeof block->scales);
    for (int eighth = 0; eighth < 4; eighth++) {
        uint32_t word;
        memcpy(&word, bytes + (size_t)((eighth + 1) * bits), sizeof word);
        word >>= 32 - 8 * bits;
        for (int i = 0; i < 8; i++) {
            block->indices[8 * eighth + i] = (uint8_t)(word >> bits * i & ((1U << bits) - 1));
        }
    }
}

void tq_block_write(tq_weight_type type, const tq_block *block, uint8_t *bytes) {
    const int bits = tq_index_bits(type);
    memcpy(bytes, block->scales, sizeof block->scales);
    for (int eighth = 0; eighth < 4; eighth++) {
        uint32_t word = 0;
        for (int i = 0; i < 8; i++) {
            word |= (uint32_t)block->indices[8 * eighth + i] << bits * i;
        }
        memcpy(bytes + TQ_BLOCK_SCALE_BYTES + (size_t)(eighth * bits), &word, (size_t)bits);
    }
}

void tq_block_decode(tq_weight_type type, const tq_block *block, float values[TQ_BLOCK]) {
    const float scales[2] = {tq_half_to_float(block->scales[0]), tq_half_to_float(block->scales[1])};
    float x[TQ_BLOCK];
    for (int i = 0; i < TQ_BLOCK; i++) {
        x[i] = tq_weight_formats[type].centroids[block->indices[i]] * scales[i / TQ_HALF_BLOCK];
    }
    TQ_BLOCK_BUTTERFLIES(float, x)
    for (int i = 0; i < TQ_BLOCK; i++) {
        values[i] = x[i] * tq_block_factor(i);
    }
}

void tq_blocks_decode(tq_weight_type type, const uint8_t *bytes, size_t blocks, float *values) {
    for (size_t i = 0; i < blocks; i++) {
        tq_block block;
        tq_block_read(type, bytes + i * tq_block_bytes(type), &block);
        tq_block_decode(type, &block, values + i * TQ_BLOCK);
    }
}
