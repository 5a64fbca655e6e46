// TQ3_1S and TQ4_1S: the format, and each engine's encoder and products against plain floats.
#include "rig.h"
#include "weights/type_ids.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum {
    ROWS = 75,
    COLUMNS = 256,
    BLOCKS = COLUMNS / TQ_BLOCK,
    VALUES = ROWS * COLUMNS,
    INPUTS = 15,
    LARGEST_BLOCK = 20
};

static float weights[VALUES];
static float decoded[VALUES];
static uint8_t file_rows[ROWS * BLOCKS * LARGEST_BLOCK];

static void round_trip(const tq_engine *engine, tq_weight_type type, float size, const float *importance) {
    for (int i = 0; i < VALUES; i++) {
        weights[i] = gaussian((uint64_t)i) * size;
    }
    engine->encode_weights(type, weights, ROWS, COLUMNS, importance, file_rows);
    tq_blocks_decode(type, file_rows, (size_t)ROWS * BLOCKS, decoded);
}

// The blocks are those that TheTom/llama-cpp-turboquant writes for this input.
static void the_forks_blocks_decode_by_the_formats_definition(void **) {
    static const char *const blocks[] = {"4c38c938926666e3282ee3b29604374e",
                                         "4038a13854659c73879784369636a68a19699656"};
    for (tq_weight_type type = 0; type < TQ_WEIGHT_TYPES; type++) {
        uint8_t bytes[LARGEST_BLOCK];
        uint8_t written[LARGEST_BLOCK];
        float input[TQ_BLOCK];
        float values[TQ_BLOCK];
        float expected[TQ_BLOCK] = {};
        for (size_t i = 0; i < tq_block_bytes(type); i++) {
            bytes[i] = (uint8_t)strtol((char[]){blocks[type][2 * i], blocks[type][2 * i + 1], 0}, nullptr, 16);
        }
        for (int j = 0; j < TQ_BLOCK; j++) {
            int index = 0;
            for (int bit = 0, place = 32 + j * tq_index_bits(type); bit < tq_index_bits(type); bit++, place++) {
                index |= (bytes[place / 8] >> place % 8 & 1) << bit;
            }
            const uint8_t *scale = bytes + (j < 16 ? 0 : 2);
            const float rotated =
                tq_weight_formats[type].centroids[index] * tq_half_to_float((tq_half)(scale[0] | scale[1] << 8));
            for (int i = 0; i < TQ_BLOCK; i++) {
                const bool negative =
                    __builtin_parity((unsigned)(i & j)) != ("+-+-++-+--+-++-+--+-+--+-++-+--+"[i] == '-');
                expected[i] += (negative ? -rotated : rotated) / sqrtf(32);
            }
            input[j] = (float)((37 * j * j + 11 * j) % 101 - 50) / 64;
        }
        tq_block block;
        tq_block_read(type, bytes, &block);
        tq_block_decode(type, &block, values);
        tq_block_write(type, &block, written);
        assert_below(relative_distance(values, expected, TQ_BLOCK), 3e-7);
        assert_below(relative_distance(values, input, TQ_BLOCK), type == TQ3_1S ? 0.2 : 0.1);
        assert_memory_equal(written, bytes, tq_block_bytes(type));
    }
}

static void every_engine_encodes_better_than_the_forks_method(void **) {
    // Its squared error on a Gaussian, as measured on a real model's rotated weights.
    static const double forks[] = {0.0226, 0.00526};
    static const float sizes[] = {1e-3F, 1, 1000};
    for (int i = 0; engine_at(i); i++) {
        for (tq_weight_type type = 0; type < TQ_WEIGHT_TYPES; type++) {
            round_trip(engine_at(i), type, sizes[(i + type) % 3], nullptr);
            assert_below(pow(relative_distance(decoded, weights, VALUES), 2), 0.92 * forks[type]);
            round_trip(engine_at(i), type, 0, nullptr);
            assert_true(engine_at(i)->dot(decoded, decoded, VALUES) == 0);
        }
    }
}

static void importance_moves_error_away_from_the_columns_that_matter(void **) {
    float importance[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) {
        importance[i] = i % 13 ? 1 : 100;
    }
    for (int i = 0; engine_at(i); i++) {
        double errors[2] = {};
        for (int weighed = 0; weighed < 2; weighed++) {
            round_trip(engine_at(i), (tq_weight_type)(i % 2), 1, weighed ? importance : nullptr);
            for (int k = 0; k < VALUES; k++) {
                errors[weighed] += importance[k % COLUMNS] * pow(decoded[k] - weights[k], 2);
            }
        }
        assert_below(errors[1], 0.6 * errors[0]);
    }
}

static void check_group(const tq_engine *engine, tq_weight_type type, size_t first_row, size_t rows) {
    static float inputs[INPUTS][COLUMNS];
    static uint32_t prepared[INPUTS][BLOCKS * TQ_INPUT_WORDS];
    static alignas(64) uint8_t packed[TQ_GROUP * (BLOCKS * LARGEST_BLOCK + sizeof(uint32_t))];
    const uint32_t *pointers[INPUTS];
    for (int i = 0; i < INPUTS; i++) {
        for (int k = 0; k < COLUMNS; k++) {
            inputs[i][k] = gaussian(~(uint64_t)(i * COLUMNS + k)) * (k % 97 ? 1.0F : 30.0F);
        }
        engine->prepare_input(inputs[i], BLOCKS, prepared[i]);
        pointers[i] = prepared[i];
    }
    tq_group_pack((tq_group){type, file_rows + first_row * BLOCKS * tq_block_bytes(type), rows, BLOCKS}, packed);
    const tq_group group = {type, packed, rows, BLOCKS};
    float products[INPUTS][TQ_GROUP];
    float found[INPUTS * TQ_GROUP];
    float expected[INPUTS * TQ_GROUP];
    engine->multiply_weights(group, pointers, INPUTS, products);
    for (size_t row = 0; row < rows; row++) {
        float values[COLUMNS];
        tq_group_decode_row(group, row, values);
        assert_memory_equal(values, decoded + (first_row + row) * COLUMNS, sizeof values);
        for (size_t i = 0; i < INPUTS; i++) {
            found[row * INPUTS + i] = products[i][row];
            expected[row * INPUTS + i] = engine->dot(values, inputs[i], COLUMNS);
        }
    }
    assert_below(relative_distance(found, expected, rows * INPUTS), 0.015);
}

static void every_engine_multiplies_as_floats_do(void **) {
    for (tq_weight_type type = 0; type < TQ_WEIGHT_TYPES; type++) {
        round_trip(engine_at(0), type, 0.02F, nullptr);
        for (int i = 0; engine_at(i); i++) {
            const clock_t start = clock();
            for (size_t row = 0; row < ROWS; row += TQ_GROUP) {
                check_group(engine_at(i), type, row, TQ_MIN(ROWS - row, TQ_GROUP));
            }
            print_message("%s %-8s %.2f ms\n", tq_weight_formats[type].name, engine_at(i)->name,
                          (double)(clock() - start) * 1e3 / CLOCKS_PER_SEC);
        }
    }
}

static void the_numbering_of_types_is_told_from_sizes(void **) {
    static const struct {
        uint32_t ids[2];
        uint64_t block_bytes[2];
        uint32_t written[2]; // 0 if no numbering fits
    } cases[] = {
        {{44, 45}, {16, 20}, {45, 46}}, {{45, 46}, {16, 20}, {45, 46}}, {{46, 47}, {16, 20}, {45, 46}},
        {{45, 8}, {20, 34}, {46, 8}},   {{46, 8}, {16, 34}, {45, 8}},   {{47, 46}, {9, 20}, {42, 46}},
        {{45, 45}, {16, 20}, {}},       {{45, 8}, {18, 34}, {}},        {{48, 46}, {20, 20}, {}},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        gguf_tensor tensors[2];
        for (int k = 0; k < 2; k++) {
            tensors[k] = (gguf_tensor){
                .shape = {64, 32}, .elements = 2048, .type = cases[i].ids[k], .span = 64 * cases[i].block_bytes[k]};
        }
        const unsigned schemes =
            tq_schemes_that_fit(&(gguf_header){.tensor_count = 2, .tensors = tensors, .alignment = 32}, TQ_ALL_SCHEMES);
        assert_int_equal(schemes != 0, cases[i].written[0] != 0);
        for (int k = 0; schemes && k < 2; k++) {
            assert_int_equal(tq_written_id(&tensors[k], schemes), cases[i].written[k]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_forks_blocks_decode_by_the_formats_definition),
        cmocka_unit_test(every_engine_encodes_better_than_the_forks_method),
        cmocka_unit_test(importance_moves_error_away_from_the_columns_that_matter),
        cmocka_unit_test(every_engine_multiplies_as_floats_do),
        cmocka_unit_test(the_numbering_of_types_is_told_from_sizes),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
