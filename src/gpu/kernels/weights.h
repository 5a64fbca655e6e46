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
    words[TQ_INPUT_BLOCK_WORDS - 1] = tq_float_bits(largest / 127 + poison);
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

// The indices of a block's eight quads, and the scales of its halves.
static inline void read_block(const call *c, weight_row row, uint32_t block, uint32_t quads[8], float scales[2]) {
    const tq_weight_type type = (tq_weight_type)c->given.product.type;
    TQ_GLOBAL const uint8_t *lines = row.lines + block * row.rows * tq_block_bytes(type);
    uint32_t words[4];
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        words[i] = i < tq_index_bits(type) ? ((TQ_GLOBAL const uint32_t *)lines)[(1 + i) * row.rows + row.lane] : 0;
    }
    TQ_UNROLL
    for (int half = 0; half < 2; half++) {
        scales[half] = tq_half_to_float(((TQ_GLOBAL const uint16_t *)lines)[half * row.rows + row.lane]);
        TQ_HALF_TO_QUADS(type, half, words, quads + 4 * half);
    }
}

// Adds every `stride`th block of a row, times some prepared vectors.
static inline void multiply_row(const call *c, weight_row row, uint32_t block, uint32_t stride, uint32_t first_input,
                                int count, float *sums) {
    const tq_gpu_product *product = &c->given.product;
    const four_words table = table_at(constants_of(c)->weight_levels[product->type], LIFT_LEVELS, SIGN_BITS);
    for (; block < product->blocks; block += stride) {
        uint32_t levels[8];
        float scales[2];
        read_block(c, row, block, levels, scales);
        TQ_UNROLL
        for (int i = 0; i < 8; i += 2) {
            look_up_nibbles(table, levels[i] | levels[i + 1] << 4, &levels[i], &levels[i + 1]);
        }
        TQ_UNROLL
        for (int i = 0; i < TQ_INPUTS_PER_GROUP; i++) {
            if (i < count) {
                TQ_GLOBAL const uint32_t *words =
                    (TQ_GLOBAL const uint32_t *)c->input2 +
                    ((uint64_t)(first_input + i) * product->blocks + block) * TQ_INPUT_BLOCK_WORDS;
                const four_words first = {words[0], words[1], words[2], words[3]};
                const four_words second = {words[4], words[5], words[6], words[7]};
                sums[i] += ((float)dot_band(levels[0], levels[1], levels[2], levels[3], first, 0) * scales[0] +
                            (float)dot_band(levels[4], levels[5], levels[6], levels[7], second, 0) * scales[1]) *
                           tq_float_from_bits(words[TQ_INPUT_BLOCK_WORDS - 1]);
            }
        }
    }
}

// A group takes 32 rows and a run of `count` vectors that use the same matrix. Its threads share out the blocks.
static inline void run_multiply(const call *c) {
    const tq_gpu_product *product = &c->given.product;
    const tq_gpu_vectors *outputs = &product->outputs;
    const uint32_t row_groups = TQ_CEIL_DIV(product->rows, TQ_GROUP);
    const uint32_t runs = TQ_CEIL_DIV(outputs->counts[0], (uint32_t)c->given.count);
    const uint32_t first_row = (uint32_t)tq_group_number() % row_groups * TQ_GROUP;
    const uint32_t outer = (uint32_t)tq_group_number() / row_groups / runs;
    const uint32_t inner = (uint32_t)tq_group_number() / row_groups % runs * (uint32_t)c->given.count;
    const uint32_t first_output = outer * outputs->counts[0] + inner;
    const int count = TQ_MIN(c->given.count, (int)(outputs->counts[0] - inner));
    const bool has_experts = product->choices.counts[0] > 0;
    const uint32_t slice =
        has_experts ? (uint32_t)choice_for(c, first_output)
                    : outer / outputs->counts[1] / (outputs->counts[2] / product->slices[1]) * product->slices[0] +
                          outer % outputs->counts[1] / (outputs->counts[1] / product->slices[0]);
    const int shares = TQ_MAX(tq_threads() / TQ_GROUP, 1);
    TQ_LOCAL float *partial = (TQ_LOCAL float *)c->shared;
    FOR_THREADS(item, shares * TQ_GROUP) {
        const uint32_t row = first_row + (uint32_t)item % TQ_GROUP;
        float sums[TQ_INPUTS_PER_GROUP] = {0};
        if (row < product->rows && slice < product->slices[0] * product->slices[1]) {
            multiply_row(c, weight_row_at(c, slice, row), (uint32_t)item / TQ_GROUP, (uint32_t)shares,
                         outer * product->inputs.counts[0] + inner % product->inputs.counts[0], count, sums);
        }
        TQ_UNROLL
        for (int i = 0; i < TQ_INPUTS_PER_GROUP; i++) {
            partial[i * shares * TQ_GROUP + item] = sums[i];
        }
    }
    tq_barrier();
    FOR_THREADS(item, count * TQ_GROUP) {
        const uint32_t row = first_row + (uint32_t)item % TQ_GROUP;
        float sum = 0;
        for (int share = 0; share < shares; share++) {
            sum += partial[(item / TQ_GROUP * shares + share) * TQ_GROUP + item % TQ_GROUP];
        }
        if (row < product->rows) {
            ((TQ_GLOBAL float *)(c->output + vector_offset(outputs, first_output + (uint32_t)item / TQ_GROUP)))[row] =
                sum * constants_of(c)->weight_units[product->type];
        }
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
    uint32_t quads[8];
    float scales[2];
    float x[TQ_BLOCK];
    read_block(c, weight_row_at(c, output / product->outputs.counts[0], row < product->rows ? row : 0),
               item % product->blocks, quads, scales);
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        x[i] = constants_of(c)->centroids[product->type][quads[i / 4] >> 8 * (i % 4) & 0xF] * scales[i / TQ_HALF_BLOCK];
    }
    TQ_BLOCK_BUTTERFLIES(float, x)
    TQ_GLOBAL float *values =
        (TQ_GLOBAL float *)(c->output + vector_offset(&product->outputs, output)) + item % product->blocks * TQ_BLOCK;
    TQ_UNROLL
    for (int i = 0; i < TQ_BLOCK; i++) {
        values[i] = row < product->rows ? x[i] * tq_block_factor(i) : NAN;
    }
}
