// The functions of one CPU level. Their files are compiled once per level, and TQ_LEVEL() gives each copy its name.
#pragma once

#include "cache/engine.h"
#include "simd/simd.h"

void TQ_LEVEL(tq_attend)(const tq_task *task, tq_softmax result, void *scratch);
void TQ_LEVEL(tq_encode)(const tq_cache *cache, tq_side side, const tq_code_batch *batch);
void TQ_LEVEL(tq_decode)(const tq_cache *cache, tq_side side, int head, int first_cell, int count, float *rows);

void TQ_LEVEL(tq_encode_weights)(tq_weight_type type, const float *values, size_t rows, size_t columns,
                                 const float *importance, uint8_t *bytes);
void TQ_LEVEL(tq_prepare_input)(const float *values, size_t blocks, uint32_t *words);
void TQ_LEVEL(tq_multiply_weights)(tq_group group, const uint32_t *const *inputs, int count,
                                   float products[][TQ_GROUP]);
