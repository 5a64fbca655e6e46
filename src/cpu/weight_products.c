// Products of TQ weights with rotated vectors. Memory limits one vector. Many are limited by the ports that multiply:
// for 16 values of a row, 4 dot products and 2 float operations.
#include "cpu/level.h"
#include "cpu/query_bytes.h"

enum { GROUP_VECTORS = TQ_GROUP / TQ_LANES, MOST_VECTORS = 4, MOST_INPUTS = 8, PREFETCH_BYTES = 2048 };

void TQ_LEVEL(tq_prepare_input)(const float *values, size_t blocks, uint32_t *words) {
    for (; blocks > 0; blocks--, values += TQ_BLOCK, words += TQ_INPUT_WORDS) {
        float rotated[TQ_BLOCK];
        TQ_UNROLL
        for (int i = 0; i < TQ_BLOCK; i += TQ_LANES) {
            const vu flips = v_splat_word(TQ_BLOCK_SIGNS >> i) >> v_lane_numbers() << 31;
            v_store(rotated + i, (vf)((vu)v_load(values + i) ^ flips));
        }
        tq_hadamard(rotated, TQ_BLOCK);
        words[TQ_INPUT_WORDS - 1] = tq_float_bits(tq_quantize_query(rotated, TQ_BLOCK, false, words));
    }
}

// `count` inputs against `vectors` vectors of rows, from `first_row` on. The first three arguments are constants.
TQ_INLINE void multiply_piece(tq_weight_type type, int count, int vectors, tq_group group, size_t first_row,
                              const uint32_t *const *inputs, float products[][TQ_GROUP]) {
    const vu table = v_table(tq_weight_formats[type].levels);
    const uint8_t *lines = group.data;
    vf sums[MOST_INPUTS][MOST_VECTORS] = {};
    for (size_t block = 0; block < group.blocks; block++, lines += group.rows * tq_block_bytes(type)) {
        for (size_t line = 0; count == 1 && line < TQ_GROUP * tq_block_bytes(type); line += 64) {
            __builtin_prefetch(lines + PREFETCH_BYTES + line);
        }
        TQ_UNROLL
        for (int half = 0; half < 2; half++) {
            vu levels[MOST_VECTORS][4];
            vf scales[MOST_VECTORS];
            TQ_UNROLL
            for (int i = 0; i < vectors; i++) {
                const size_t row = first_row + (size_t)i * TQ_LANES;
                vu words[4] = {};
                TQ_UNROLL
                for (int word = 0; word < tq_index_bits(type); word++) {
                    words[word] = v_load_words(lines + 4 * ((size_t)(1 + word) * group.rows + row));
                }
                TQ_HALF_TO_QUADS(type, half, words, levels[i]);
                TQ_UNROLL
                for (int quad = 0; quad < 4; quad++) {
                    levels[i][quad] = v_lookup(table, levels[i][quad]);
                }
                scales[i] = v_load_halves((const uint16_t *)lines + (size_t)half * group.rows + row);
            }
            TQ_UNROLL
            for (int input = 0; input < count; input++) {
                const uint32_t *words = inputs[input] + block * TQ_INPUT_WORDS;
                const float step = tq_float_from_bits(words[TQ_INPUT_WORDS - 1]);
                words += (size_t)half * TQ_QUERY_BAND_WORDS;
                const vu bytes[4] = {v_splat_word(words[0]), v_splat_word(words[1]), v_splat_word(words[2]),
                                     v_splat_word(words[3])};
                TQ_UNROLL
                for (int i = 0; i < vectors; i++) {
                    sums[input][i] +=
                        v_float(v_dot16((vi)v_splat_word(words[4]), levels[i], bytes)) * (scales[i] * step);
                }
            }
        }
    }
    TQ_UNROLL
    for (int i = 0; i < count * vectors; i++) {
        v_store(products[i / vectors] + first_row + (size_t)(i % vectors) * TQ_LANES,
                sums[i / vectors][i % vectors] * tq_weight_formats[type].unit);
    }
}

TQ_INLINE void multiply_inputs(tq_weight_type type, int count, tq_group group, const uint32_t *const *inputs,
                               float products[][TQ_GROUP]) {
    const int vectors = count == 1 ? TQ_MIN(GROUP_VECTORS, MOST_VECTORS) : TQ_REGISTERS / 16;
    for (size_t row = 0; row < group.rows; row += (size_t)vectors * TQ_LANES) {
        multiply_piece(type, count, vectors, group, row, inputs, products);
    }
}

TQ_INLINE void multiply_as(tq_weight_type type, tq_group group, const uint32_t *const *inputs, int count,
                           float products[][TQ_GROUP]) {
    for (int taken = 0; count > 0; count -= taken, inputs += taken, products += taken) {
        taken = TQ_MIN(1 << (31 - __builtin_clz((unsigned)count)), MOST_INPUTS);
        switch (taken) {
        case 1:
            multiply_inputs(type, 1, group, inputs, products);
            break;
        case 2:
            multiply_inputs(type, 2, group, inputs, products);
            break;
        case 4:
            multiply_inputs(type, 4, group, inputs, products);
            break;
        default:
            multiply_inputs(type, MOST_INPUTS, group, inputs, products);
        }
    }
}

void TQ_LEVEL(tq_multiply_weights)(tq_group group, const uint32_t *const *inputs, int count,
                                   float products[][TQ_GROUP]) {
    if (group.type == TQ3_1S) {
        multiply_as(TQ3_1S, group, inputs, count, products);
    } else {
        multiply_as(TQ4_1S, group, inputs, count, products);
    }
}
