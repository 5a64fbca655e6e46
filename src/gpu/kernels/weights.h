// Products with TQ weights, and their rows. The weights lie as weights/matrix.h says, with no marks between matrices.
#pragma once

#include "gpu/kernels/unpack.h"
#include "gpu/kernels/vectors.h"
#include "weights/matrix.h"

static inline uint64_t vector_offset(const tq_gpu_vectors *vectors, uint32_t index) {
    const uint32_t outer = index / vectors->counts[0];
    return index % vectors->counts[0] * vectors->strides[0] + outer % vectors->counts[1] * vectors->strides[1] +
           outer / vectors->counts[1] * vectors->strides[2];
}

static inline int choice_for(const call *c, uint32_t output) {
    return *(TQ_GLOBAL const int32_t *)(c->input1 + vector_offset(&c->given.product.choices, output));
}

// A thread for each block of each vector: rotates it and rounds it.
static inline void run_prepare_inputs(const call *c) {
    const tq_gpu_product *product = &c->given.product;
    const uint32_t item = (uint32_t)(tq_group_number() * tq_threads() + tq_thread());
    if (item >= (uint32_t)c->given.count) {
        return;
    }
    TQ_GLOBAL const float *values =
        (TQ_GLOBAL const float *)(c->input0 + vector_offset(&product->inputs, item / product->blocks)) +
        item % product->blocks * TQ_BLOCK;
    TQ_GLOBAL uint32_t *words = (TQ_GLOBAL uint32_t *)c->input2 + (uint64_t)item * TQ_INPUT_BLOCK_WORDS;
    float x[TQ_BLOCK];
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        x[i] = values[i] * tq_block_factor(i);
    }
    TQ_BLOCK_BUTTERFLIES(float, x)
    float largest = 0;
    float poison = 0;
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        largest = fmaxf(largest, fabsf(x[i]));
        poison += x[i] * 0.0F;
    }
    const float factor = largest > 1e-28F ? 127 / largest : 0;
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i += 4) {
        words[i / 4] = rounded_byte(x[i] * factor) | rounded_byte(x[i + 1] * factor) << 8 |
                       rounded_byte(x[i + 2] * factor) << 16 | rounded_byte(x[i + 3] * factor) << 24;
    }
    words[TQ_BLOCK / 4] = tq_float_bits(largest / 127 + poison);
}

// Where a row's first block in the view lies.
typedef struct {
    TQ_GLOBAL const uint8_t *lines;
    uint32_t rows; // in its group
    uint32_t lane;
} weight_row;

static inline weight_row weight_row_at(const call *c, uint32_t slice, uint32_t row) {
    const tq_gpu_product *product = &c->given.product;
    const uint32_t number = product->first_row + slice % product->slices[0] * product->slice_rows[0] +
                            slice / product->slices[0] * product->slice_rows[1] + row;
    const uint32_t in_matrix = number % product->matrix_rows;
    weight_row found;
    found.lane = in_matrix % TQ_GROUP;
    found.rows = TQ_MIN(product->matrix_rows - (in_matrix - found.lane), (uint32_t)TQ_GROUP);
    found.lines =
        c->keys + ((uint64_t)(number - found.lane) * product->matrix_blocks + product->first_block * found.rows) *
                      tq_block_bytes((tq_weight_type)product->type);
    return found;
}

typedef struct {
    uint32_t words[4];
    uint16_t scales[2]; // of its halves
} stored_block;

static inline stored_block load_block(const call *c, weight_row row, uint32_t block) {
    const tq_weight_type type = (tq_weight_type)c->given.product.type;
    TQ_GLOBAL const uint8_t *lines = row.lines + block * row.rows * (uint32_t)tq_block_bytes(type);
    stored_block found;
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        found.words[i] =
            i < tq_index_bits(type) ? ((TQ_GLOBAL const uint32_t *)lines)[(1 + i) * row.rows + row.lane] : 0;
    }
    found.scales[0] = ((TQ_GLOBAL const uint16_t *)lines)[row.lane];
    found.scales[1] = ((TQ_GLOBAL const uint16_t *)lines)[row.rows + row.lane];
    return found;
}

// The indices of a block's eight quads.
static inline void find_quads(const call *c, const stored_block *stored, uint32_t quads[8]) {
    const tq_weight_type type = (tq_weight_type)c->given.product.type;
    TQ_UNROLL
    for (int half = 0; half < 2; half++) {
        TQ_HALF_TO_QUADS(type, half, stored->words, quads + 4 * half);
    }
}

// Adds a block's products with some prepared vectors. `count` is a constant, and there are `inputs` of them.
static inline void multiply_block(const call *c, four_words table, const stored_block *stored, uint32_t block,
                                  uint32_t first_input, int count, int inputs, float *sums) {
    uint32_t levels[8];
    find_quads(c, stored, levels);
    TQ_UNROLL
    for (int i = 0; i < 8; i += 2) {
        look_up_nibbles(table, levels[i] | levels[i + 1] << 4, &levels[i], &levels[i + 1]);
    }
    TQ_UNROLL
    for (int i = 0; i < count; i++) {
        // The sums past the last input repeat it.
        const uint32_t input = first_input + (uint32_t)TQ_MIN(i, inputs - 1);
        TQ_GLOBAL const four_words *words =
            (TQ_GLOBAL const four_words *)c->input2 +
            ((uint64_t)input * c->given.product.blocks + block) * (TQ_INPUT_BLOCK_WORDS / 4);
        sums[i] += ((float)dot_band(levels[0], levels[1], levels[2], levels[3], words[0], 0) *
                        tq_half_to_float(stored->scales[0]) +
                    (float)dot_band(levels[4], levels[5], levels[6], levels[7], words[1], 0) *
                        tq_half_to_float(stored->scales[1])) *
                   tq_float_from_bits(words[2].a);
    }
}

// Adds every `stride`th block of a row. The loads of several blocks are in flight together.
static inline void multiply_row(const call *c, weight_row row, uint32_t first, uint32_t stride, uint32_t first_input,
                                int count, int inputs, float *sums) {
    enum { AT_ONCE = 4 };
    const tq_gpu_product *product = &c->given.product;
    const four_words table = table_at(constants_of(c)->weight_levels[product->type], LIFT_LEVELS, SIGN_BITS);
    TQ_ROLLED
    for (; first < product->blocks; first += AT_ONCE * stride) {
        stored_block stored[AT_ONCE];
        TQ_UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            stored[i] = load_block(c, row, TQ_MIN(first + i * stride, product->blocks - 1));
        }
        TQ_UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            if (first + i * stride < product->blocks) {
                multiply_block(c, table, &stored[i], first + i * stride, first_input, count, inputs, sums);
            }
        }
    }
}

// A group takes some rows and a run of `count` vectors that use the same matrix. Its threads share out the blocks.
static inline void run_multiply(const call *c) {
    const tq_gpu_product *product = &c->given.product;
    const tq_gpu_vectors *outputs = &product->outputs;
    const uint32_t group_rows = product->group_rows;
    const uint32_t row_groups = TQ_CEIL_DIV(product->rows, group_rows);
    const uint32_t runs = TQ_CEIL_DIV(outputs->counts[0], (uint32_t)c->given.count);
    const uint32_t first_row = (uint32_t)tq_group_number() % row_groups * group_rows;
    const uint32_t outer = (uint32_t)tq_group_number() / row_groups / runs;
    const uint32_t inner = (uint32_t)tq_group_number() / row_groups % runs * (uint32_t)c->given.count;
    const uint32_t first_output = outer * outputs->counts[0] + inner;
    const int count = TQ_MIN(c->given.count, (int)(outputs->counts[0] - inner));
    const bool has_experts = product->choices.counts[0] > 0;
    const uint32_t slice =
        has_experts ? (uint32_t)choice_for(c, first_output)
                    : outer / outputs->counts[1] / (outputs->counts[2] / product->slices[1]) * product->slices[0] +
                          outer % outputs->counts[1] / (outputs->counts[1] / product->slices[0]);
    const int shares = TQ_MAX(tq_threads() / (int)group_rows, 1);
    TQ_LOCAL float *partial = (TQ_LOCAL float *)c->shared;
    FOR_THREADS(item, shares * (int)group_rows) {
        const uint32_t row = first_row + (uint32_t)item % group_rows;
        float sums[TQ_INPUTS_PER_GROUP] = {0};
        if (row < product->rows && slice < product->slices[0] * product->slices[1]) {
            const weight_row found = weight_row_at(c, slice, row);
            const uint32_t input = outer * product->inputs.counts[0] + inner % product->inputs.counts[0];
            const uint32_t share = (uint32_t)item / group_rows;
            if (count == 1) {
                multiply_row(c, found, share, (uint32_t)shares, input, 1, count, sums);
            } else if (count <= TQ_INPUTS_PER_GROUP / 2) {
                multiply_row(c, found, share, (uint32_t)shares, input, TQ_INPUTS_PER_GROUP / 2, count, sums);
            } else {
                multiply_row(c, found, share, (uint32_t)shares, input, TQ_INPUTS_PER_GROUP, count, sums);
            }
        }
        TQ_UNROLL
        for (int i = 0; i < TQ_INPUTS_PER_GROUP; i++) {
            partial[i * shares * group_rows + item] = sums[i];
        }
    }
    tq_barrier();
    FOR_THREADS(item, count * (int)group_rows) {
        const uint32_t row = first_row + (uint32_t)item % group_rows;
        float sum = 0;
        for (int share = 0; share < shares; share++) {
            sum += partial[(item / group_rows * shares + share) * group_rows + item % group_rows];
        }
        if (row < product->rows) {
            ((TQ_GLOBAL float *)(c->output + vector_offset(outputs, first_output + (uint32_t)item / group_rows)))[row] =
                sum * constants_of(c)->weight_units[product->type];
        }
    }
}

static inline void decode_block(const call *c, weight_row row, uint32_t block, float x[TQ_BLOCK]) {
    const stored_block stored = load_block(c, row, block);
    uint32_t quads[8];
    find_quads(c, &stored, quads);
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        x[i] = constants_of(c)->centroids[c->given.product.type][quads[i / 4] >> 8 * (i % 4) & 0xF] *
               tq_half_to_float(stored.scales[i / TQ_HALF_BLOCK]);
    }
    TQ_BLOCK_BUTTERFLIES(float, x)
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        x[i] *= tq_block_factor(i);
    }
}

// A thread for each block of each row. A row that does not exist comes out as NaN.
static inline void run_look_up(const call *c) {
    const tq_gpu_product *product = &c->given.product;
    const uint32_t item = (uint32_t)(tq_group_number() * tq_threads() + tq_thread());
    if (item >= (uint32_t)c->given.count) {
        return;
    }
    const uint32_t output = item / product->blocks;
    const uint32_t row = (uint32_t)choice_for(c, output);
    float x[TQ_BLOCK];
    decode_block(c, weight_row_at(c, output / product->outputs.counts[0], row < product->rows ? row : 0),
                 item % product->blocks, x);
    TQ_GLOBAL float *values =
        (TQ_GLOBAL float *)(c->output + vector_offset(&product->outputs, output)) + item % product->blocks * TQ_BLOCK;
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        values[i] = row < product->rows ? x[i] : NAN;
    }
}

// A thread for each block of the rows, which it leaves as f16 for the host's matrix product.
static inline void run_widen(const call *c) {
    const tq_gpu_product *product = &c->given.product;
    const uint32_t item = (uint32_t)(tq_group_number() * tq_threads() + tq_thread());
    if (item >= (uint32_t)c->given.count) {
        return;
    }
    const uint32_t row = item % product->rows;
    const uint32_t block = item / product->rows;
    float x[TQ_BLOCK];
    decode_block(c, weight_row_at(c, 0, row), block, x);
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK / 8; i++) {
        ((TQ_GLOBAL four_words *)c->output)[(row * product->blocks + block) * (TQ_BLOCK / 8) + i] =
            eight_halves(x + 8 * i, 1);
    }
}

// Moves the host's products from the scratch to their places, for the vectors from the given number on. A thread's rows
// lie apart, so that neighbouring threads move neighbouring numbers.
static inline void run_place_products(const call *c) {
    const tq_gpu_product *product = &c->given.product;
    const uint32_t item = (uint32_t)(tq_group_number() * tq_threads() + tq_thread());
    if (item >= (uint32_t)c->given.count) {
        return;
    }
    const uint32_t stride = TQ_CEIL_DIV(product->rows, TQ_PLACED_ROWS);
    const uint32_t vector = item / stride;
    TQ_GLOBAL float *output =
        (TQ_GLOBAL float *)(c->output + ((uint32_t)c->given.number + vector) * product->outputs.strides[0]);
    float found[TQ_PLACED_ROWS];
    TQ_UNROLL
    for (uint32_t i = 0; i < TQ_PLACED_ROWS; i++) {
        found[i] = scratch_of(c)[vector * product->rows + TQ_MIN(item % stride + i * stride, product->rows - 1)];
    }
    TQ_UNROLL
    for (uint32_t i = 0; i < TQ_PLACED_ROWS; i++) {
        if (item % stride + i * stride < product->rows) {
            output[item % stride + i * stride] = found[i];
        }
    }
}
