#include "plugin/steps.h"

#include "cache/mask.h"

#include <stdlib.h>

enum { CELLS_PER_CLAIM = 512 };

bool note_status(step_context *context, tq_status status) {
    if (status != TQ_OK) {
        int none = TQ_OK;
        atomic_compare_exchange_strong(&context->failure, &none, (int)status);
    }
    return status == TQ_OK;
}

static tq_worker worker_of(const step *self, int index, int count) {
    return (tq_worker){self->context->workspace, index, count};
}

int32_t cell_of_row(const host_tensor *write, int64_t row) {
    const host_tensor *cells = write->src[1];
    const int64_t cell =
        cells->type == HOST_I64 ? ((const int64_t *)cells->data)[row] : ((const int32_t *)cells->data)[row];
    return cell == (int32_t)cell ? (int32_t)cell : -1;
}

bool begin_write(step_context *context, packed_layer *layer, tq_side side) {
    if (layer->written[side]) {
        // No attention followed the batch before, as when a drafter is only fed.
        note_status(context, tq_cache_observe(layer->cache, nullptr));
        note_status(context, tq_cache_seal(layer->cache, (tq_worker){context->workspace, 0, 1}));
        layer->written[TQ_KEYS] = layer->written[TQ_VALUES] = false;
    }
    layer->written[side] = true;
    return !layer->written[!side];
}

void run_claim(host_tensor *, int index, int, void *data) {
    const step *self = data;
    const int64_t rows =
        index == 0 && begin_write(self->context, self->layer, self->side) ? self->original->src[0]->ne[1] : 0;
    for (int64_t first = 0; first < rows; first += CELLS_PER_CLAIM) {
        int32_t cells[CELLS_PER_CLAIM];
        const int taken = (int)TQ_MIN(rows - first, CELLS_PER_CLAIM);
        for (int i = 0; i < taken; i++) {
            cells[i] = cell_of_row(self->original, first + i);
        }
        note_status(self->context, tq_cache_claim(self->layer->cache, cells, taken));
    }
}

void run_write(host_tensor *, int index, int count, void *data) {
    const step *self = data;
    const host_tensor *rows = self->original->src[0];
    float *widened = rows->type == HOST_F16 ? malloc((size_t)rows->ne[0] * sizeof *widened) : nullptr;
    if (rows->type == HOST_F16 && !widened) {
        note_status(self->context, TQ_ERROR_MEMORY);
        return;
    }
    for (int64_t i = rows->ne[1] * index / count; i < rows->ne[1] * (index + 1) / count; i++) {
        const void *row = (const uint8_t *)rows->data + (size_t)i * rows->nb[1];
        for (int64_t k = 0; widened && k < rows->ne[0]; k++) {
            widened[k] = tq_half_to_float(((const tq_half *)row)[k]);
        }
        note_status(self->context, tq_cache_write(self->layer->cache, self->side, cell_of_row(self->original, i),
                                                  widened ? widened : row));
    }
    free(widened);
}

// The threads that a small write leaves idle seal the layer before, which saves a barrier.
void run_claim_and_write(host_tensor *node, int index, int count, void *data) {
    if (index == 0) {
        run_claim(node, 0, 1, data);
        run_write(node, 0, 1, data);
    }
    if (((const step *)data)->unsealed) {
        run_seal(node, index, count, data);
    }
}

void run_mask_begin(host_tensor *, int index, int, void *data) {
    const step *self = data;
    if (index == 0) {
        const tq_mask_source source = mask_source_of(self->original);
        note_status(self->context, tq_mask_begin(self->mask, &source));
        self->mask->column_bits = self->column_bits;
    }
}

void run_mask_load(host_tensor *, int index, int count, void *data) {
    const step *self = data;
    tq_mask_load(self->mask, worker_of(self, index, count));
}

void run_attend(host_tensor *, int index, int count, void *data) {
    step *self = data;
    tq_attention attention = attention_of(self->original);
    attention.mask = self->mask;
    note_status(self->context, tq_attend(self->layer->cache, &attention, worker_of(self, index, count)));
    // The last thread out observes, which saves a barrier.
    if (atomic_fetch_add(&self->workers_done, 1) + 1 < count) {
        return;
    }
    // A batch that is not observed now is before the next one, so that failed batches cannot fill the window.
    const bool observed = note_status(self->context, tq_cache_observe(self->layer->cache, &attention));
    self->layer->written[TQ_KEYS] = self->layer->written[TQ_VALUES] = !observed;
    if (self->context->failure != TQ_OK) {
        // The graph runs on before it can fail, and some operations abort on NaN.
        memset(self->original->data, 0, ggml.nbytes(self->original));
    }
}

void run_seal(host_tensor *, int index, int count, void *data) {
    const step *self = data;
    note_status(self->context, tq_cache_seal(self->unsealed->cache, worker_of(self, index, count)));
}

static bool pairs_halves(const host_tensor *rope) {
    return rope->op_params[ROPE_MODE] == ROPE_MODE_HALVES;
}

void rope_probe_prepare(rope_probe *probe, const host_tensor *rope) {
    const int size = rope->op_params[ROPE_SIZE];
    const size_t bytes = (size_t)size * sizeof(float);
    for (int i = 0; i < size; i++) {
        probe->pairs[i] = (pairs_halves(rope) ? i < size / 2 : i % 2 == 0) ? 1.0F : 0.0F;
    }
    probe->one = 1;
    probe->position = (host_tensor){.type = HOST_I32, .ne = {1, 1, 1, 1}, .nb = {4, 4, 4, 4}, .data = &probe->one};
    probe->input =
        (host_tensor){.type = HOST_F32, .ne = {size, 1, 1, 1}, .nb = {4, bytes, bytes, bytes}, .data = probe->pairs};
    probe->node = probe->input;
    probe->node.op = rope->op;
    probe->node.flags = HOST_FLAG_COMPUTE;
    memcpy(probe->node.op_params, rope->op_params, sizeof rope->op_params);
    probe->node.op_params[ROPE_OFFSET] = 0;
    probe->node.src[0] = &probe->input;
    probe->node.src[1] = &probe->position;
    probe->node.src[2] = rope->src[2];
}

void run_shift(host_tensor *, int index, int, void *data) {
    const step *self = data;
    const shift_match *shift = &self->shift;
    if (index != 0) {
        return;
    }
    const int pairs = shift->geometry.size / 2;
    float frequencies[TQ_MAX_HEAD_SIZE / 2];
    for (int pair = 0; pair < pairs; pair++) {
        const float *first = self->probe->pairs + (pairs_halves(shift->rope) ? pair : 2 * pair);
        frequencies[pair] = atan2f(first[pairs_halves(shift->rope) ? pairs : 1], first[0]);
    }
    const tq_positions positions = {shift->geometry, frequencies, shift->gains ? shift->gains->data : nullptr};
    note_status(self->context, tq_cache_shift(self->layer->cache, shift->rope->src[1]->data, &positions));
}
