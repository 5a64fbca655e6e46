#include "plugin/review.h"

#include "plugin/layer.h"
#include "plugin/weights.h"

enum { LONGEST_SHIFT = 6, MOST_BUFFERS = 16 };

int end_of_shift(const host_graph *graph, int first) {
    if (!cache_tensor_of(graph->nodes[first]->src[0])) {
        return -1;
    }
    for (int last = first; last < graph->n_nodes && last < first + LONGEST_SHIFT; last++) {
        shift_match shift;
        if (match_shift(graph->nodes[last], &shift) && shift.first == graph->nodes[first]) {
            return last;
        }
    }
    return -1;
}

static void keep_operands_plain(const host_tensor *node) {
    const char *reason = node->op == host_ops.mul_mat           ? "the model reads them without flash attention, by"
                         : node->op == host_ops.set_rows        ? "they are transposed or written in parts, by"
                         : node->op == host_ops.flash_attention ? "their attention has a form that we lack, in"
                                                                : "the model also uses them in";
    for (int i = -1; i < HOST_SOURCES; i++) {
        cache_tensor *entry = cache_tensor_of(i < 0 ? node : node->src[i]);
        if (entry) {
            layer_keep_plain(entry, "%s %s", reason, ggml.op_name(node->op));
        }
    }
}

static bool is_layer_of(const packed_layer *layer, const attention_match *match) {
    const tq_config *config = &layer->config;
    return layer->sides[TQ_KEYS] == match->keys && layer->sides[TQ_VALUES] == match->values &&
           config->heads == match->shape.heads && config->value_size == match->shape.value_size;
}

// Whether the attention's tensors are a packed layer or could become one.
static bool can_attend_packed(const attention_match *match) {
    const cache_tensor *values = match->values ? match->values : match->keys;
    if (match->keys->layer || values->layer) {
        return match->keys->layer && is_layer_of(match->keys->layer, match);
    }
    return !match->keys->plain_reason[0] && !values->plain_reason[0];
}

static void rule_out_other_uses(const host_graph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const host_tensor *node = graph->nodes[i];
        attention_match match;
        if (!is_computed(node) || match_attention(node, &match)) {
            continue;
        }
        cache_tensor *written = match_write(node);
        if (written) {
            written->rope = written->layer ? written->rope : rope_of_write(node);
        } else if (end_of_shift(graph, i) >= 0) {
            i = end_of_shift(graph, i);
        } else {
            keep_operands_plain(node);
        }
    }
}

static void pack_attended_layers(const host_graph *graph) {
    int model_layers = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        attention_match match;
        if (!is_computed(graph->nodes[i]) || !match_attention(graph->nodes[i], &match)) {
            continue;
        }
        if (!can_attend_packed(&match)) {
            const cache_tensor *cause = match.keys->plain_reason[0] || !match.values ? match.keys : match.values;
            const char *reason =
                cause->plain_reason[0] ? cause->plain_reason : "attention reads them in several shapes";
            layer_keep_plain(match.keys, "%s", reason);
            layer_keep_plain(match.values ? match.values : match.keys, "%s", reason);
        } else if (!match.keys->layer) {
            model_layers = model_layers ? model_layers : count_model_layers(graph);
            layer_pack(match.keys, match.values, match.shape, model_layers);
        }
    }
}

// A node that attends to a packed layer or writes to one. Says which limit it is past, if any.
static bool is_within_limits(const host_tensor *node) {
    const bool attends = node->op == host_ops.flash_attention;
    const host_tensor *rows = node->src[0];
    const int64_t tokens = attends ? rows->ne[1] * rows->ne[3] : rows->ne[1];
    if (attends && rows->ne[2] > TQ_MAX_HEADS) {
        give_up("this model has %lld heads, and the limit is %d; use a stock cache type", (long long)rows->ne[2],
                TQ_MAX_HEADS);
    }
    if (tokens > TQ_MAX_BATCH) {
        say("a batch of %lld tokens is past the limit of %d; use a smaller -ub", (long long)tokens, TQ_MAX_BATCH);
    }
    return tokens <= TQ_MAX_BATCH;
}

bool review_graph(const host_graph *graph, graph_review *review) {
    rule_out_other_uses(graph);
    pack_attended_layers(graph);
    bool can_run = true;
    cache_buffer *buffers[MOST_BUFFERS];
    int buffer_count = 0;
    *review = (graph_review){};
    for (int i = 0; i < graph->n_nodes && can_run; i++) {
        const host_tensor *node = graph->nodes[i];
        const bool attends = node->op == host_ops.flash_attention;
        cache_tensor *entry = is_computed(node) ? cache_tensor_of(attends ? node->src[ATTEND_K] : node) : nullptr;
        if (!entry) {
            continue;
        }
        int known = 0;
        while (known < buffer_count && buffers[known] != entry->buffer) {
            known++;
        }
        if (known == buffer_count && buffer_count < MOST_BUFFERS) {
            buffers[buffer_count++] = entry->buffer;
        }
        entry->touched |= !entry->layer && !attends;
        if (entry->layer) {
            entry->layer->last_reader = attends ? i : entry->layer->last_reader;
            const bool shifts = !attends && node->op != host_ops.set_rows;
            can_run = shifts || entry->buffer->imagined || is_within_limits(node);
            review->cache_nodes++;
            review->shifts += shifts;
            report_crowding(entry->layer);
        }
    }
    for (int i = 0; i < buffer_count; i++) {
        report_buffer(buffers[i]);
    }
    return can_run;
}

bool review_weights(const host_graph *graph, graph_review *review) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const host_tensor *node = graph->nodes[i];
        const host_tensor *weights = is_computed(node) ? tq_weights_of(node) : nullptr;
        if (weights && !match_weights(node)) {
            say("this model uses %s in a form of %s that TQ weights lack; `turboquant convert` makes a file that runs",
                weights->name, ggml.op_name(node->op));
            return false;
        }
        if (weights) {
            review->weight_nodes++;
            review->weight_scratch_bytes = TQ_MAX(review->weight_scratch_bytes, weight_scratch_bytes(node));
        }
    }
    return true;
}

node_kind kind_of(const host_tensor *node) {
    if (!is_computed(node)) {
        return NODE_VIEW;
    }
    if (node->op == host_ops.set_rows && layer_of(node)) {
        return NODE_WRITE;
    }
    if (node->op == host_ops.flash_attention && layer_of(node->src[ATTEND_K])) {
        return NODE_ATTENTION;
    }
    return layer_of(node->src[0]) ? NODE_SHIFT : tq_weights_of(node) ? NODE_WEIGHTS : NODE_STOCK;
}
