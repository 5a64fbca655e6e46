#include "shapes.h"

void assert_same_rows(const rig *host, const saved_sequence *saved, const saved_sequence *reference) {
    const tq_config *config = &host->options.config;
    const size_t rows = (size_t)reference->count * (size_t)config->heads;
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        for (size_t i = 0; i < rows * (size_t)(side == TQ_KEYS ? config->key_size : config->value_size); i++) {
            const float expected = tq_half_to_float(reference->rows[side][i]);
            assert_below(fabsf(tq_half_to_float(saved->rows[side][i]) - expected), 1e-4 + fabsf(expected) / 250);
        }
    }
}

void every_pair_of_types_agrees_with_the_reference(void **state) {
    (void)state;
    static const double limits[TQ_TYPE_COUNT] = {0.42, 0.32, 0.22, 0.17, 0.12, 0.02, 0.002};
    for (tq_type keys = 0; keys < TQ_TYPE_COUNT; keys++) {
        for (tq_type values = 0; values < TQ_TYPE_COUNT; values++) {
            check_case((rig_options){.config = {.key_type = keys, .value_type = values}},
                       fmax(limits[keys], limits[values]));
        }
    }
}

void every_head_size_agrees_with_the_reference(void **state) {
    (void)state;
    static const int sizes[][2] = {{16, 16},   {32, 48},   {80, 80},   {96, 96},   {112, 112},
                                   {128, 128}, {192, 128}, {256, 256}, {512, 512}, {64, 768}};
    for (int i = 0; i < COUNT(sizes); i++) {
        const tq_config config = {.key_type = i % 2 ? TQ_TURBO3 : TQ_TURBO3_5,
                                  .value_type = i % 3 ? TQ_TURBO3 : TQ_TURBO3_5,
                                  .key_size = sizes[i][0],
                                  .value_size = sizes[i][1],
                                  .rope.halves = i % 2};
        check_case((rig_options){.config = config}, i < 2 ? 0.33 : 0.25); // few bands leave little choice of widths
    }
}

void values_inside_keys_agree_with_the_reference(void **state) {
    (void)state;
    static const tq_type types[] = {TQ_TURBO3, TQ_TURBO3_5, TQ_Q8_0};
    for (int i = 0; i < COUNT(types); i++) {
        const tq_config config = {
            .key_type = types[i], .key_size = i == 1 ? 512 : 576, .value_size = 512, .values_in_keys = true};
        check_case((rig_options){.config = config, .gqa = 3}, 0.25);
    }
}

void every_kind_of_mask_and_score_agrees_with_the_reference(void **state) {
    (void)state;
    const rig_options cases[] = {
        {.softcap = 2},
        {.alibi_bias = 8, .gqa = 6},
        {.alibi_bias = 8, .cell_lists = true},
        {.sinks = true},
        {.sliding_window = 300},
        {.non_causal = true},
        {.cell_lists = true, .config.heads = 3},
        {.gqa = 1},
        {.gqa = 7, .workers = 5},
        {.gqa = 16},
        {.config.rope.size = 16},
        {.outlier_gain = 16, .key_bias = 256},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        rig_options options = cases[i];
        options.config.key_type = options.config.value_type = TQ_TURBO4;
        check_case(options, 0.12);
    }
}
