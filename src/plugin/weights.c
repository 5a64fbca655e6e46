#include "plugin/weights.h"

#include "cache/engine.h"
#include "system/runtime.h"

enum { INPUTS_PER_CALL = 64, CHUNKS_PER_THREAD = 4 };

// Where the rows of a view lie in its tensor.
typedef struct {
    const uint8_t *tensor;
    tq_matrix_shape shape;
    size_t first_block;
    size_t blocks;
} weight_view;

// One vector that a slice of the weights multiplies.
typedef struct {
    const uint32_t *input;
    size_t output; // its number among the product's vectors
} use;

// The scratch memory of a product.
typedef struct {
    uint32_t *inputs;
    use *uses;    // sorted by slice
    size_t *ends; // of each slice's uses
    size_t *busy; // the count of slices that have uses, then their numbers
} product_plan;

static bool is_carrier(const host_tensor *tensor, tq_weight_type *type) {
    const host_tensor *root = root_of(tensor);
    if (!root || root->type != TQ_CARRIER_TYPE || !root->data || !root->buffer) {
        return false;
    }
    if (gpu_weights_of(root)) {
        *type = gpu_weights_of(root)->shape.type;
        return true;
    }
    return ggml.backend_buft_is_host(type_of(root)) && tq_mark_read(root->data, type);
}

const host_tensor *tq_weights_of(const host_tensor *node) {
    tq_weight_type type;
    for (int i = 0; i < HOST_SOURCES; i++) {
        if (is_carrier(node->src[i], &type)) {
            return root_of(node->src[i]);
        }
    }
    return nullptr;
}

static weight_view view_of(const host_tensor *weights) {
    const host_tensor *root = root_of(weights);
    weight_view view = {
        .tensor = root->data,
        .shape = {.rows = (size_t)root->ne[1], .blocks = (size_t)root->ne[0] / TQ_BLOCK},
        .first_block = weights->view_offs % root->nb[1] / TQ_CARRIER_BLOCK_BYTES,
        .blocks = (size_t)weights->ne[0] / TQ_BLOCK,
    };
    is_carrier(root, &view.shape.type);
    return view;
}

static size_t slice_count(const host_tensor *tensor) {
    return (size_t)(tensor->ne[2] * tensor->ne[3]);
}

// Rows are numbered through the whole tensor.
static size_t first_row_of(const host_tensor *weights, size_t slice) {
    const size_t inner = (size_t)weights->ne[2];
    return (weights->view_offs + slice % inner * weights->nb[2] + slice / inner * weights->nb[3]) /
           root_of(weights)->nb[1];
}

// The group that holds a row. *lane gets the row's place in it.
static tq_group group_at(const weight_view *view, size_t row, size_t *lane) {
    const size_t in_matrix = row % view->shape.rows;
    *lane = in_matrix % TQ_GROUP;
    const size_t rows = tq_group_rows(view->shape, in_matrix - *lane);
    const size_t offset = tq_group_offset(view->shape, row / view->shape.rows, in_matrix - *lane) +
                          view->first_block * rows * tq_block_bytes(view->shape.type);
    return (tq_group){view->shape.type, view->tensor + offset, rows, view->blocks};
}

bool match_weights(const host_tensor *node) {
    tq_weight_type type;
    const host_tensor *weights = node->src[0];
    const bool is_product = node->op == host_ops.mul_mat || node->op == host_ops.mul_mat_id;
    if (!(is_product || node->op == host_ops.get_rows) || !is_carrier(weights, &type) || node->type != HOST_F32 ||
        node->src[node->op == host_ops.mul_mat_id ? 3 : 2]) {
        return false;
    }
    const size_t row = root_of(weights)->nb[1];
    const weight_view view = view_of(weights);
    const bool whole_blocks = weights->nb[0] == TQ_CARRIER_BLOCK_BYTES &&
                              weights->view_offs % TQ_CARRIER_BLOCK_BYTES == 0 &&
                              view.first_block + view.blocks <= view.shape.blocks;
    const bool in_rows = (weights->ne[1] == 1 || weights->nb[1] == row) &&
                         (weights->ne[2] == 1 || weights->nb[2] % row == 0) &&
                         (weights->ne[3] == 1 || weights->nb[3] % row == 0);
    return whole_blocks && in_rows &&
           (!is_product || (node->src[1]->type == HOST_F32 && node->src[1]->nb[0] == sizeof(float)));
}

void release_spare_pages(const host_tensor *node) {
    host_tensor *root = root_of(node->src[0]);
    // A GPU's pinned memory, unlike the CPU's own kinds, names a device, and its pages must stay.
    if (root->extra || ggml.backend_buft_get_device(type_of(root))) {
        return;
    }
    const weight_view view = view_of(root);
    for (size_t matrix = 0; matrix < slice_count(root); matrix++) {
        const size_t end = tq_group_offset(view.shape, matrix, view.shape.rows);
        tq_pages_release((uint8_t *)root->data + end, tq_mark_offset(view.shape, matrix + 1) - end);
    }
    root->extra = root; // no CPU buffer of plain tensors uses this field
}

// ---- Products ----

static size_t vector_count(const host_tensor *tensor) {
    return (size_t)tensor->ne[1] * slice_count(tensor);
}

static uint8_t *vector_at(const host_tensor *tensor, size_t vector) {
    const size_t slice = vector / (size_t)tensor->ne[1];
    return (uint8_t *)tensor->data + vector % (size_t)tensor->ne[1] * tensor->nb[1] +
           slice % (size_t)tensor->ne[2] * tensor->nb[2] + slice / (size_t)tensor->ne[2] * tensor->nb[3];
}

static size_t input_words(const host_tensor *node) {
    return (size_t)node->src[1]->ne[0] / TQ_BLOCK * TQ_INPUT_WORDS;
}

static size_t input_bytes(const host_tensor *node) {
    return TQ_CEIL_DIV(vector_count(node->src[1]) * input_words(node), 2) * 2 * sizeof(uint32_t);
}

static product_plan plan_of(const host_tensor *node, uint8_t *scratch) {
    use *uses = (use *)(scratch + input_bytes(node));
    size_t *ends = (size_t *)(uses + vector_count(node));
    return (product_plan){(uint32_t *)scratch, uses, ends, ends + slice_count(node->src[0])};
}

size_t weight_scratch_bytes(const host_tensor *node) {
    const size_t lists = vector_count(node) * sizeof(use) + (1 + 2 * slice_count(node->src[0])) * sizeof(size_t);
    return node->op == host_ops.get_rows || gpu_weights_of(node->src[0]) ? 0 : input_bytes(node) + lists;
}

bool shares_inputs(const host_tensor *node, const host_tensor *earlier) {
    return earlier && node->op == earlier->op && node->src[1] == earlier->src[1] && node->src[2] == earlier->src[2] &&
           memcmp(node->src[0]->ne + 2, earlier->src[0]->ne + 2, 2 * sizeof *node->ne) == 0;
}

// The slice of the weights that makes an output vector, or -1 for none.
static int64_t slice_for(const host_tensor *node, size_t output) {
    const host_tensor *weights = node->src[0];
    const int64_t outer = (int64_t)output / node->ne[1];
    if (node->op == host_ops.mul_mat_id) {
        const host_tensor *ids = node->src[2];
        const int32_t expert =
            *(const int32_t *)(vector_at(ids, (size_t)outer) + output % (size_t)node->ne[1] * ids->nb[0]);
        return expert >= 0 && expert < weights->ne[2] ? expert : -1;
    }
    return outer / node->ne[2] / (node->ne[3] / weights->ne[3]) * weights->ne[2] +
           outer % node->ne[2] / (node->ne[2] / weights->ne[2]);
}

static void sort_uses(const host_tensor *node, product_plan plan) {
    const size_t slices = slice_count(node->src[0]);
    const size_t per_token = (size_t)node->src[1]->ne[1];
    memset(plan.ends, 0, slices * sizeof *plan.ends);
    for (size_t output = 0; output < vector_count(node); output++) {
        const int64_t slice = slice_for(node, output);
        plan.ends[TQ_MAX(slice, 0)] += slice >= 0;
    }
    plan.busy[0] = 0;
    for (size_t slice = 0, start = 0; slice < slices; slice++) {
        const size_t count = plan.ends[slice];
        if (count > 0) {
            plan.busy[++plan.busy[0]] = slice;
        }
        plan.ends[slice] = start;
        start += count;
    }
    for (size_t output = 0; output < vector_count(node); output++) {
        const int64_t slice = slice_for(node, output);
        const size_t input = output / (size_t)node->ne[1] * per_token + output % (size_t)node->ne[1] % per_token;
        if (slice >= 0) {
            plan.uses[plan.ends[slice]++] = (use){plan.inputs + input * input_words(node), output};
        }
    }
}

void run_prepare_inputs(host_tensor *, int index, int count, void *data) {
    const step *self = data;
    const host_tensor *inputs = self->original->src[1];
    const product_plan plan = plan_of(self->original, self->context->weight_scratch);
    const size_t blocks = (size_t)inputs->ne[0] / TQ_BLOCK;
    const size_t total = vector_count(inputs) * blocks;
    const size_t end = total * (size_t)(index + 1) / (size_t)count;
    for (size_t block = total * (size_t)index / (size_t)count, run = 0; block < end; block += run) {
        run = TQ_MIN(end - block, blocks - block % blocks);
        const float *values = (const float *)vector_at(inputs, block / blocks) + block % blocks * TQ_BLOCK;
        self->context->engine->prepare_input(values, run, plan.inputs + block * TQ_INPUT_WORDS);
    }
    if (index == 0) {
        sort_uses(self->original, plan);
    }
}

// Rows `first` to `end` of one slice, for all its uses.
static void multiply_rows(const step *self, const weight_view *view, product_plan plan, size_t slice, size_t first,
                          size_t end) {
    const host_tensor *node = self->original;
    const size_t origin = first_row_of(node->src[0], slice);
    for (size_t start = slice ? plan.ends[slice - 1] : 0; start < plan.ends[slice]; start += INPUTS_PER_CALL) {
        const size_t count = TQ_MIN(plan.ends[slice] - start, INPUTS_PER_CALL);
        const uint32_t *inputs[INPUTS_PER_CALL];
        float *outputs[INPUTS_PER_CALL];
        for (size_t i = 0; i < count; i++) {
            inputs[i] = plan.uses[start + i].input;
            outputs[i] = (float *)vector_at(node, plan.uses[start + i].output);
        }
        for (size_t row = first, rows = 0; row < end; row += rows) {
            size_t lane = 0;
            float products[INPUTS_PER_CALL][TQ_GROUP];
            const tq_group group = group_at(view, origin + row, &lane);
            rows = TQ_MIN(group.rows - lane, end - row);
            self->context->engine->multiply_weights(group, inputs, (int)count, products);
            for (size_t i = 0; i < count; i++) {
                memcpy(outputs[i] + row, products[i] + lane, rows * sizeof(float));
            }
        }
    }
}

void run_product(host_tensor *, int index, int count, void *data) {
    step *self = data;
    const host_tensor *product = self->original;
    const product_plan plan = plan_of(product, self->context->weight_scratch);
    const weight_view view = view_of(product->src[0]);
    const size_t rows = (size_t)product->ne[0];
    const size_t groups = TQ_CEIL_DIV(rows, TQ_GROUP);
    const size_t total = plan.busy[0] * groups;
    const size_t chunks = TQ_MIN(total, (size_t)count * CHUNKS_PER_THREAD);
    for (size_t chunk = (size_t)index; chunk < chunks;
         chunk = (size_t)count + (size_t)atomic_fetch_add(&self->next_chunk, 1)) {
        const size_t end = total * (chunk + 1) / chunks;
        for (size_t item = total * chunk / chunks, run = 0; item < end; item += run) {
            run = TQ_MIN(end - item, groups - item % groups);
            multiply_rows(self, &view, plan, plan.busy[1 + item / groups], item % groups * TQ_GROUP,
                          TQ_MIN((item % groups + run) * TQ_GROUP, rows));
        }
    }
    for (size_t output = (size_t)index; product->op == host_ops.mul_mat_id && output < vector_count(product);
         output += (size_t)count) {
        if (slice_for(product, output) < 0) {
            memset(vector_at(product, output), 0, rows * sizeof(float));
        }
    }
}

// ---- On a GPU ----

// `first` is the first dimension that counts vectors.
static tq_gpu_vectors vectors_of(const host_tensor *tensor, int first) {
    tq_gpu_vectors vectors = {};
    for (int i = 0; tensor && i < 3; i++) {
        vectors.strides[i] = tensor->nb[first + i];
        vectors.counts[i] = (uint32_t)tensor->ne[first + i];
    }
    return vectors;
}

tq_weights_job gpu_job_of(const host_tensor *node) {
    const host_tensor *weights = node->src[0];
    const host_tensor *inputs = node->op == host_ops.get_rows ? nullptr : node->src[1];
    const host_tensor *choices = node->src[inputs ? 2 : 1];
    const weight_view view = view_of(weights);
    const size_t row = root_of(weights)->nb[1];
    return (tq_weights_job){
        .shape = {.inputs = vectors_of(inputs, 1),
                  .outputs = vectors_of(node, 1),
                  .choices = vectors_of(choices, 0),
                  .first_block = (uint32_t)view.first_block,
                  .blocks = (uint32_t)view.blocks,
                  .first_row = (uint32_t)first_row_of(weights, 0),
                  .rows = (uint32_t)weights->ne[1],
                  .slices = {(uint32_t)weights->ne[2], (uint32_t)weights->ne[3]},
                  .slice_rows = {(uint32_t)(weights->nb[2] / row), (uint32_t)(weights->nb[3] / row)}},
        .inputs = inputs ? inputs->data : nullptr,
        .choices = choices ? choices->data : nullptr,
        .outputs = node->data,
    };
}

// ---- Rows ----

void run_look_up(host_tensor *, int index, int count, void *data) {
    const step *self = data;
    const host_tensor *result = self->original;
    const host_tensor *weights = result->src[0];
    const host_tensor *numbers = result->src[1];
    const weight_view view = view_of(weights);
    for (size_t output = (size_t)index; output < vector_count(result); output += (size_t)count) {
        const size_t slice = output / (size_t)result->ne[1];
        const int32_t row =
            *(const int32_t *)(vector_at(numbers, slice) + output % (size_t)result->ne[1] * numbers->nb[0]);
        if (note_status(self->context, row >= 0 && row < weights->ne[1] ? TQ_OK : TQ_ERROR_ARGUMENT)) {
            size_t lane = 0;
            const tq_group group = group_at(&view, first_row_of(weights, slice) + (size_t)row, &lane);
            tq_group_decode_row(group, lane, (float *)vector_at(result, output));
        }
    }
}
