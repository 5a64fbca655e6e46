// The types, shapes and masks on which every engine is compared with the reference.
#pragma once

#include "rig.h"

// Queries and weights are rounded to bytes. turbo4's own error is about 0.1, and errors add as squares.
#define KERNEL_ERROR 0.025

// Each test program has its own. The limit is on the error against true attention.
void check_case(rig_options options, double error_limit);

// The keys and values of all cells, as an engine decodes them.
typedef struct {
    tq_half *rows[2];
} decoded_rows;

decoded_rows decode_rows(rig *host);
void assert_same_rows(const rig *host, decoded_rows found, decoded_rows reference);
void decoded_free(decoded_rows decoded);

void every_pair_of_types_agrees_with_the_reference(void **state);
void every_head_size_agrees_with_the_reference(void **state);
void values_inside_keys_agree_with_the_reference(void **state);
void every_kind_of_mask_and_score_agrees_with_the_reference(void **state);
void many_small_weights_beside_a_peak_all_count(void **state);

#define SHAPE_TESTS                                                                                                    \
    cmocka_unit_test(every_pair_of_types_agrees_with_the_reference),                                                   \
        cmocka_unit_test(every_head_size_agrees_with_the_reference),                                                   \
        cmocka_unit_test(values_inside_keys_agree_with_the_reference),                                                 \
        cmocka_unit_test(many_small_weights_beside_a_peak_all_count),                                                  \
        cmocka_unit_test(every_kind_of_mask_and_score_agrees_with_the_reference)
