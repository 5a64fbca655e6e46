#include "plugin/stock_nodes.h"

#include "plugin/host.h"

static void narrow(host_tensor *tensor, int dimension, int64_t first, int64_t count) {
    if (tensor) {
        tensor->data = (uint8_t *)tensor->data + (size_t)first * tensor->nb[dimension];
        tensor->ne[dimension] = count;
    }
}

// A tensor of its own over the memory of one slice of a source, or nullptr if the node has no such source.
static host_tensor *take_slice(stock_node *part, const host_tensor *whole, int source, int dimension, int slice) {
    const host_tensor *given = whole->src[source];
    if (!given) {
        return nullptr;
    }
    host_tensor *own = part->node.src[source] = &part->sources[source];
    *own = (host_tensor){.type = given->type, .buffer = root_of(given)->buffer, .data = given->data};
    memcpy(own->ne, given->ne, sizeof own->ne);
    memcpy(own->nb, given->nb, sizeof own->nb);
    narrow(own, dimension, own->ne[dimension] > 1 ? slice : 0, 1); // one mask may serve all slices
    return own;
}

static host_tensor dense_at(tq_gpu_place place, host_buffer *buffer, int type, int64_t channels, int64_t rows,
                            int64_t matrices) {
    host_tensor tensor = {.type = type, .buffer = buffer, .ne = {channels, rows, matrices, 1}};
    tensor.data = (void *)(place.memory + place.offset); // NOLINT(performance-no-int-to-ptr)
    tensor.nb[0] = type == HOST_F16 ? sizeof(tq_half) : sizeof(float);
    for (int i = 1; i < HOST_DIMS; i++) {
        tensor.nb[i] = tensor.nb[i - 1] * (size_t)tensor.ne[i - 1];
    }
    return tensor;
}

static void start_node(stock_node *part, const host_tensor *whole, host_tensor output) {
    part->node = output;
    part->node.op = whole->op;
    part->node.flags = HOST_FLAG_COMPUTE;
    memcpy(part->node.op_params, whole->op_params, sizeof whole->op_params);
}

void stock_product_make(stock_node *part, const host_tensor *whole, const tq_widened *work) {
    host_buffer *buffer = root_of(whole)->buffer;
    start_node(part, whole, dense_at(work->output, buffer, HOST_F32, work->rows, work->vectors, 1));
    part->sources[0] = dense_at(work->weights, buffer, HOST_F16, whole->src[0]->ne[0], work->rows, 1);
    part->node.src[0] = &part->sources[0];
    host_tensor *inputs = take_slice(part, whole, 1, 3, 0);
    narrow(inputs, 1, work->first_vector, work->vectors);
    if (inputs) {
        inputs->nb[2] = inputs->nb[3] = inputs->nb[1] * (size_t)work->vectors;
    }
}

void stock_attention_make(stock_node *part, const host_tensor *whole, const tq_unpacked *work) {
    const tq_gpu_pass *pass = &work->pass;
    const int64_t group = whole->src[ATTEND_Q]->ne[2] / whole->src[ATTEND_K]->ne[2];
    host_buffer *buffer = root_of(whole)->buffer;
    start_node(part, whole, dense_at(work->output, buffer, HOST_F32, whole->ne[0], pass->heads * group, pass->tokens));
    for (int source = ATTEND_K; source <= ATTEND_V; source++) {
        part->sources[source] = dense_at(source == ATTEND_K ? work->keys : work->values, buffer, HOST_F16,
                                         whole->src[source]->ne[0], pass->cells, pass->heads);
        part->node.src[source] = &part->sources[source];
    }
    host_tensor *queries = take_slice(part, whole, ATTEND_Q, 3, pass->slice);
    narrow(queries, 1, pass->first_token, pass->tokens);
    narrow(queries, 2, pass->first_head * group, pass->heads * group);
    narrow(take_slice(part, whole, ATTEND_MASK, 3, pass->slice), 1, pass->first_token, pass->tokens);
    narrow(take_slice(part, whole, ATTEND_SINKS, 1, 0), 0, pass->first_head * group, pass->heads * group);
    take_slice(part, whole, ATTEND_ROWS, 1, pass->slice);
}
