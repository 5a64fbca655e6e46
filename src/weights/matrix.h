// TQ weights as the kernels read them, and as llama.cpp carries them.
//
// Rows come in groups of 32, one row to a lane, so that a product needs no sums across lanes. For each block, a group
// has a line of first scales, a line of second scales, and 3 or 4 lines of index words. A last, narrower group has
// shorter lines. Byte c of a word belongs to value 4q + c, for these quads q:
//
//   TQ4_1S  word w: quad 2w in bits 0-3, and quad 2w + 1 in bits 4-7
//   TQ3_1S  word h, for half h: quad 4h in bits 0-2, quad 4h + 1 in bits 3-5, and the low bits of quad 4h + 3 in 6-7
//           word 2: quad 2 in bits 0-2, quad 6 in bits 3-5, and the high bits of quads 3 and 7 in bits 6 and 7
//
// llama.cpp is told that such a tensor is Q5_0, which is larger and which no CPU backend repacks. Each matrix starts
// with a mark that tells the plug-in the real type. As a Q5_0 scale it is NaN, which no real tensor has.
#pragma once

#include "weights/blocks.h"

enum {
    TQ_GROUP = 32,
    TQ_CARRIER_TYPE = 6,
    TQ_CARRIER_BLOCK_BYTES = 22,
    TQ_MARK_BYTES = 8,
    TQ_MATRIX_LAYOUT = 1, // in the mark and in the names of derived files
    TQ_MATRIX_ALIGNMENT = 64,
    TQ_INPUT_WORDS = 11, // for one block of a vector: both halves as tq_quantize_query gives them, then their step
};

typedef struct {
    tq_weight_type type;
    size_t rows;
    size_t blocks; // in a row
} tq_matrix_shape;

// The rest are offsets from the start of a tensor, whose matrices are numbered through its outer dimensions.
static inline size_t tq_mark_offset(tq_matrix_shape shape, size_t matrix) {
    return matrix * shape.rows * shape.blocks * TQ_CARRIER_BLOCK_BYTES;
}

// `row` starts a group, or is the count of rows.
static inline size_t tq_group_offset(tq_matrix_shape shape, size_t matrix, size_t row) {
    const size_t start =
        (tq_mark_offset(shape, matrix) + TQ_MARK_BYTES + TQ_MATRIX_ALIGNMENT - 1) / TQ_MATRIX_ALIGNMENT;
    return start * TQ_MATRIX_ALIGNMENT + row * shape.blocks * tq_block_bytes(shape.type);
}

static inline size_t tq_group_rows(tq_matrix_shape shape, size_t first_row) {
    return shape.rows - first_row < TQ_GROUP ? shape.rows - first_row : TQ_GROUP;
}

// Whether the carrier has room for the mark, the alignment, and the lanes that are read past a narrow group.
static inline bool tq_matrix_fits(tq_matrix_shape shape) {
    const size_t spare = shape.rows * shape.blocks * (TQ_CARRIER_BLOCK_BYTES - tq_block_bytes(shape.type));
    return spare >= TQ_MARK_BYTES + TQ_MATRIX_ALIGNMENT + TQ_GROUP * sizeof(uint32_t);
}

void tq_mark_write(tq_weight_type type, uint8_t mark[TQ_MARK_BYTES]);

// Returns false for real Q5_0.
bool tq_mark_read(const void *tensor, tq_weight_type *type);

// Some blocks of the rows of one group.
typedef struct {
    tq_weight_type type;
    const uint8_t *data; // of the first of those blocks
    size_t rows;
    size_t blocks;
} tq_group;

// From rows as a file holds them. The group takes as many bytes.
void tq_group_pack(tq_group rows, uint8_t *packed);

void tq_group_decode_row(tq_group group, size_t row, float *values);

// The four quads of one half, from a block's words. These may be single words or vectors of them.
#define TQ_HALF_TO_QUADS(type, half, words, quads)                                                                     \
    do {                                                                                                               \
        if ((type) == TQ4_1S) {                                                                                        \
            (quads)[0] = (words)[2 * (half)] & 0x0F0F0F0F;                                                             \
            (quads)[1] = (words)[2 * (half)] >> 4 & 0x0F0F0F0F;                                                        \
            (quads)[2] = (words)[2 * (half) + 1] & 0x0F0F0F0F;                                                         \
            (quads)[3] = (words)[2 * (half) + 1] >> 4 & 0x0F0F0F0F;                                                    \
        } else {                                                                                                       \
            (quads)[0] = (words)[half] & 0x07070707;                                                                   \
            (quads)[1] = (words)[half] >> 3 & 0x07070707;                                                              \
            (quads)[2] = (words)[2] >> 3 * (half) & 0x07070707;                                                        \
            (quads)[3] = ((words)[half] >> 6 & 0x03030303) | ((words)[2] >> (4 + (half)) & 0x04040404);                \
        }                                                                                                              \
    } while (0)
