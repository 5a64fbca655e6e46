#include "plugin/patterns.h"

#include <stdlib.h>
#include <string.h>

enum { ROPE_SEARCH_DEPTH = 8 };

static bool is_vector_of(const host_tensor *tensor, int type, int64_t length) {
    return tensor->type == type && tensor->ne[0] == length && tensor->ne[1] * tensor->ne[2] * tensor->ne[3] == 1 &&
           tensor->nb[0] == (type == HOST_I64 ? sizeof(int64_t) : sizeof(int32_t));
}

cache_tensor *match_write(const host_tensor *node) {
    cache_tensor *entry = node->op == host_ops.set_rows ? cache_tensor_of(node) : nullptr;
    if (!entry) {
        return nullptr;
    }
    const host_tensor *rows = node->src[0];
    const bool whole_rows = node->view_offs == 0 && node->ne[0] == entry->tensor.ne[0] &&
                            node->nb[1] == row_bytes(entry) && node->ne[2] * node->ne[3] == 1;
    const bool plain_source = (rows->type == HOST_F32 || rows->type == HOST_F16) && !cache_tensor_of(rows);
    const bool listed =
        is_vector_of(node->src[1], HOST_I64, rows->ne[1]) || is_vector_of(node->src[1], HOST_I32, rows->ne[1]);
    return whole_rows && plain_source && listed ? entry : nullptr;
}

static tq_rope geometry_of(const host_tensor *rope, int offset) {
    return (tq_rope){rope->op_params[ROPE_SIZE], offset + rope->op_params[ROPE_OFFSET],
                     rope->op_params[ROPE_MODE] != ROPE_MODE_ADJACENT};
}

static tq_rope find_rope(const host_tensor *node, int offset, int depth) { // NOLINT(misc-no-recursion): depth bounds it
    if (!node || depth == 0) {
        return (tq_rope){};
    }
    if (node->op == host_ops.rope) {
        return geometry_of(node, offset);
    }
    if (node->op == host_ops.concat && node->op_params[0] == 0) {
        const tq_rope second = find_rope(node->src[1], offset + (int)node->src[0]->ne[0], depth - 1);
        return second.size ? second : find_rope(node->src[0], offset, depth - 1);
    }
    const bool keeps_channels = is_view_op(node) || node->op == host_ops.cont || node->op == host_ops.cpy ||
                                node->op == host_ops.mul || node->op == host_ops.rms_norm || node->op == host_ops.scale;
    return find_rope(keeps_channels ? node->src[0] : nullptr, offset, depth - 1);
}

tq_rope rope_of_write(const host_tensor *node) {
    return find_rope(node->src[0], 0, ROPE_SEARCH_DEPTH);
}

// A view as [channels, cells, heads, slices] that starts at a row, with heads of `head_size` that fill the row.
static bool views_heads(const host_tensor *view, int64_t head_size) {
    const cache_tensor *entry = cache_tensor_of(view);
    const size_t row = row_bytes(entry);
    return view->view_offs % row == 0 && view->nb[0] == sizeof(tq_half) && view->nb[1] == row &&
           (view->ne[2] == 1 || view->nb[2] == (size_t)head_size * sizeof(tq_half)) &&
           head_size * view->ne[2] == entry->tensor.ne[0] && (view->ne[3] == 1 || view->nb[3] % row == 0);
}

static bool same_cells(const host_tensor *keys, const host_tensor *values) {
    const size_t key_row = row_bytes(cache_tensor_of(keys));
    const size_t value_row = row_bytes(cache_tensor_of(values));
    return memcmp(keys->ne + 1, values->ne + 1, 3 * sizeof *keys->ne) == 0 &&
           keys->view_offs / key_row == values->view_offs / value_row &&
           (keys->ne[3] == 1 || keys->nb[3] / key_row == values->nb[3] / value_row) &&
           cell_count(cache_tensor_of(keys)) == cell_count(cache_tensor_of(values));
}

static bool has_known_inputs(const host_tensor *node) {
    const host_tensor *queries = node->src[ATTEND_Q];
    const host_tensor *mask = node->src[ATTEND_MASK];
    bool known =
        queries->type == HOST_F32 && queries->nb[0] == sizeof(float) && node->type == HOST_F32 &&
        (!mask || (mask->type == HOST_F16 && mask->ne[2] == 1 && (mask->ne[3] == 1 || mask->ne[3] == queries->ne[3])));
    for (int i = 0; i < HOST_SOURCES; i++) {
        known &= i < ATTEND_SOURCES ? i == ATTEND_K || i == ATTEND_V || !cache_tensor_of(node->src[i]) : !node->src[i];
    }
    for (int i = ATTEND_PARAMS; i < HOST_PARAMS; i++) {
        known &= node->op_params[i] == 0;
    }
    return known;
}

bool match_attention(const host_tensor *node, attention_match *match) {
    if (node->op != host_ops.flash_attention) {
        return false;
    }
    const host_tensor *keys = node->src[ATTEND_K];
    const host_tensor *values = node->src[ATTEND_V];
    const bool shared = cache_tensor_of(keys) == cache_tensor_of(values);
    *match = (attention_match){
        .keys = cache_tensor_of(keys),
        .values = shared ? nullptr : cache_tensor_of(values),
        .shape = {.heads = (int)keys->ne[2],
                  .key_size = (int)keys->ne[0],
                  .value_size = (int)values->ne[0],
                  .values_in_keys = shared},
    };
    return match->keys && cache_tensor_of(values) && match->keys->buffer == cache_tensor_of(values)->buffer &&
           views_heads(keys, keys->ne[0]) && views_heads(values, shared ? keys->ne[0] : values->ne[0]) &&
           same_cells(keys, values) && has_known_inputs(node);
}

tq_mask_source mask_source_of(const host_tensor *node) {
    const host_tensor *keys = node->src[ATTEND_K];
    const host_tensor *mask = node->src[ATTEND_MASK];
    const host_tensor *rows = node->src[ATTEND_ROWS];
    const size_t row = row_bytes(cache_tensor_of(keys));
    return (tq_mask_source){
        .slices = (int)node->src[ATTEND_Q]->ne[3],
        .tokens = (int)node->src[ATTEND_Q]->ne[1],
        .columns = (int)(rows ? rows->ne[0] : keys->ne[1]),
        .values = mask ? mask->data : nullptr,
        .token_stride = mask ? mask->nb[1] / sizeof(tq_half) : 0,
        .slice_stride = mask && mask->ne[3] > 1 ? mask->nb[3] / sizeof(tq_half) : 0,
        .cells = rows ? rows->data : nullptr,
        .first_cell = (int32_t)(keys->view_offs / row),
        .slice_cells = keys->ne[3] > 1 ? (int32_t)(keys->nb[3] / row) : 0,
    };
}

tq_attention attention_of(const host_tensor *node) {
    const host_tensor *queries = node->src[ATTEND_Q];
    float parameters[ATTEND_PARAMS];
    memcpy(parameters, node->op_params, sizeof parameters);
    return (tq_attention){
        .queries = queries->data,
        .heads = (int)queries->ne[2],
        .head_stride = queries->nb[2] / sizeof(float),
        .token_stride = queries->nb[1] / sizeof(float),
        .slice_stride = queries->nb[3] / sizeof(float),
        .scale = parameters[ATTEND_SCALE],
        .softcap = parameters[ATTEND_SOFTCAP],
        .alibi_bias = parameters[ATTEND_ALIBI],
        .sinks = node->src[ATTEND_SINKS] ? node->src[ATTEND_SINKS]->data : nullptr,
        .output = node->data,
    };
}

static const host_tensor *source_if(const host_tensor *node, int op) {
    return node && node->op == op ? node->src[0] : nullptr;
}

// Either RoPE in place, or, where a norm follows RoPE in the model: to f32, divide, RoPE, multiply, and back.
bool match_shift(const host_tensor *node, shift_match *match) {
    *match = (shift_match){.keys = cache_tensor_of(node), .rope = node, .first = node};
    if (!match->keys) {
        return false;
    }
    if (node->op != host_ops.rope) {
        const host_tensor *product = source_if(node, host_ops.cpy);
        match->rope = source_if(product, host_ops.mul);
        const host_tensor *quotient = source_if(match->rope, host_ops.rope);
        match->first = source_if(source_if(quotient, host_ops.div), host_ops.reshape);
        const host_tensor *whole = source_if(match->first, host_ops.cpy);
        if (cache_tensor_of(whole) != match->keys || whole->view_src || product->src[1] != quotient->src[1] ||
            !is_vector_of(product->src[1], HOST_F32, match->rope->ne[0])) {
            return false;
        }
        match->gains = product->src[1];
    }
    const host_tensor *rope = match->rope;
    const int mode = rope->op_params[ROPE_MODE];
    match->geometry = geometry_of(rope, match->gains ? 0 : (int)(node->view_offs / sizeof(tq_half)));
    return (mode == ROPE_MODE_ADJACENT || mode == ROPE_MODE_HALVES) && match->geometry.size <= TQ_MAX_HEAD_SIZE &&
           node->view_offs < row_bytes(match->keys) && rope->ne[2] * rope->ne[3] == cell_count(match->keys) &&
           is_vector_of(rope->src[1], HOST_I32, cell_count(match->keys));
}

int count_model_layers(const host_graph *graph) {
    long layers = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        const char *dash = strrchr(graph->nodes[i]->name, '-');
        const long number = dash && strchr("0123456789", dash[1]) ? strtol(dash + 1, nullptr, 10) : -1;
        layers = number >= layers && number < INT16_MAX ? number + 1 : layers;
    }
    return (int)layers;
}
