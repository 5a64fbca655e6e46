#include "weights/matrix.h"

#include <string.h>

void tq_mark_write(tq_weight_type type, uint8_t mark[TQ_MARK_BYTES]) {
    const uint8_t bytes[TQ_MARK_BYTES] = {0xFF, 0x7F, 'T', 'Q', (uint8_t)('0' + tq_index_bits(type)), TQ_MATRIX_LAYOUT};
    memcpy(mark, bytes, sizeof bytes);
}

bool tq_mark_read(const void *tensor, tq_weight_type *type) {
    for (*type = 0; *type < TQ_WEIGHT_TYPES; ++*type) {
        uint8_t mark[TQ_MARK_BYTES];
        tq_mark_write(*type, mark);
        if (memcmp(tensor, mark, sizeof mark) == 0) {
            return true;
        }
    }
    return false;
}

static void quads_to_words(tq_weight_type type, const uint32_t quads[8], uint32_t words[4]) {
    for (size_t i = 0; i < 4; i++) {
        words[i] = quads[2 * i] | quads[2 * i + 1] << 4;
    }
    if (type == TQ3_1S) {
        words[0] = quads[0] | quads[1] << 3 | (quads[3] & 0x03030303) << 6;
        words[1] = quads[4] | quads[5] << 3 | (quads[7] & 0x03030303) << 6;
        words[2] = quads[2] | quads[6] << 3 | (quads[3] & 0x04040404) << 4 | (quads[7] & 0x04040404) << 5;
    }
}

void tq_group_pack(tq_group rows, uint8_t *packed) {
    const size_t block_bytes = tq_block_bytes(rows.type);
    for (size_t row = 0; row < rows.rows; row++) {
        for (size_t i = 0; i < rows.blocks; i++) {
            uint8_t *lines = packed + i * rows.rows * block_bytes;
            tq_block block;
            uint32_t quads[8];
            uint32_t words[4];
            tq_block_read(rows.type, rows.data + (row * rows.blocks + i) * block_bytes, &block);
            memcpy(quads, block.indices, sizeof quads);
            quads_to_words(rows.type, quads, words);
            memcpy(lines + 2 * row, &block.scales[0], 2);
            memcpy(lines + 2 * (rows.rows + row), &block.scales[1], 2);
            for (size_t word = 0; word < (size_t)tq_index_bits(rows.type); word++) {
                memcpy(lines + 4 * ((1 + word) * rows.rows + row), &words[word], 4);
            }
        }
    }
}

void tq_group_decode_row(tq_group group, size_t row, float *values) {
    for (size_t i = 0; i < group.blocks; i++) {
        const uint8_t *lines = group.data + i * group.rows * tq_block_bytes(group.type);
        tq_block block;
        uint32_t words[4] = {};
        uint32_t quads[8];
        for (size_t word = 0; word < (size_t)tq_index_bits(group.type); word++) {
            memcpy(&words[word], lines + 4 * ((1 + word) * group.rows + row), 4);
        }
        for (size_t half = 0; half < 2; half++) {
            memcpy(&block.scales[half], lines + 2 * (half * group.rows + row), 2);
            TQ_HALF_TO_QUADS(group.type, half, words, quads + 4 * half);
        }
        memcpy(block.indices, quads, sizeof quads);
        tq_block_decode(group.type, &block, values + i * TQ_BLOCK);
    }
}
