#include "cpu/level.h"

#include "cpu/engines.h"
#include "cpu/row_kernels.h"

const tq_engine TQ_LEVEL(tq_engine) = {
    .name = TQ_LEVEL_NAME,
    .attend = TQ_LEVEL(tq_attend),
    .encode = TQ_LEVEL(tq_encode),
    .decode = TQ_LEVEL(tq_decode),
    .widen = tq_widen,
    .narrow = tq_narrow,
    .load_bytes = tq_load_bytes,
    .store_bytes = tq_store_bytes,
    .rotate = tq_rotate,
    .rotate_back = tq_rotate_back,
    .code_key = tq_code_key,
    .uncode_key = tq_uncode_key,
    .dot = tq_dot,
    .find_levels = tq_find_levels,
    .read_levels = tq_read_levels,
    .encode_weights = TQ_LEVEL(tq_encode_weights),
    .prepare_input = TQ_LEVEL(tq_prepare_input),
    .multiply_weights = TQ_LEVEL(tq_multiply_weights),
};
