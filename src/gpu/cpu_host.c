// The CPU as the host of prefill.h and weights.h, so that unpacking can be checked without llama.cpp.
#include "cache/mask.h"
#include "gpu/mirror.h"
#include "gpu/prefill.h"
#include "gpu/weights.h"

#include <stdlib.h>

typedef struct {
    const tq_cache *cache;
    const tq_attention *attention;
} cpu_host;

// Hidden cells count too, with a weight of 0, as they do in a GPU's kernels.
static void attend_one(const cpu_host *self, const tq_gpu_pass *pass, int token, int head, const tq_half *rows,
                       float *output) {
    const tq_layout *layout = &self->cache->layout;
    const tq_engine *engine = self->cache->engine;
    const int group = self->attention->heads / layout->heads;
    const float *query = tq_query(self->attention, pass->slice, token, pass->first_head * group + head);
    const size_t first_row = (size_t)(head / group) * (size_t)pass->cells;
    const tq_half *keys = rows + first_row * (size_t)layout->keys.size;
    const tq_half *values = rows + (size_t)pass->heads * (size_t)pass->cells * (size_t)layout->keys.size +
                            first_row * (size_t)layout->values.size;
    float largest = TQ_NO_SCORE;
    float total = 0;
    for (int cell = 0; cell < pass->cells; cell++, keys += layout->keys.size, values += layout->values.size) {
        float row[TQ_MAX_HEAD_SIZE];
        engine->widen(keys, row, layout->keys.size);
        const bool is_seen = tq_mask_sees(self->attention->mask, pass->slice, token, pass->first_cell + cell);
        const float score =
            engine->dot(query, row, layout->keys.size) * self->attention->scale + (is_seen ? 0 : -INFINITY);
        const float fade = expf(largest - fmaxf(largest, score));
        largest = fmaxf(largest, score);
        const float weight = expf(score - largest);
        total = total * fade + weight;
        engine->widen(values, row, layout->values.size);
        for (int i = 0; i < layout->values.size; i++) {
            output[i] = output[i] * fade + weight * row[i];
        }
    }
    for (int i = 0; total != 0 && i < layout->values.size; i++) {
        output[i] /= total;
    }
}

static void attend(void *context, const tq_unpacked *work) {
    const cpu_host *self = context;
    const tq_layout *layout = &self->cache->layout;
    const tq_gpu_pass *pass = &work->pass;
    tq_gpu *gpu = self->cache->mirror->gpu;
    const int heads = pass->heads * (self->attention->heads / layout->heads);
    const size_t halves = (size_t)pass->heads * (size_t)pass->cells * (size_t)(layout->keys.size + layout->values.size);
    const size_t floats = (size_t)pass->tokens * (size_t)heads * (size_t)layout->values.size;
    tq_half *rows = calloc(halves, sizeof *rows);
    float *output = calloc(floats, sizeof *output);
    if (tq_mirror_check(self->cache, rows && output) && rows && output) {
        tq_gpu_download(gpu, rows, work->keys, halves * sizeof *rows);
        tq_gpu_wait(gpu);
        for (int query = 0; query < pass->tokens * heads; query++) {
            attend_one(self, pass, pass->first_token + query / heads, query % heads, rows,
                       output + (size_t)query * (size_t)layout->values.size);
        }
        tq_gpu_upload(gpu, work->output, output, floats * sizeof *output);
    }
    free(rows);
    free(output);
}

void tq_gpu_attend_unpacked(const tq_cache *cache, const tq_attention *attention) {
    tq_gpu *gpu = cache->mirror->gpu;
    cpu_host self = {cache, attention};
    tq_gpu_enter(gpu);
    if (tq_mirror_check(cache, tq_gpu_fit(gpu, &gpu->unpacked, tq_unpacked_bytes(&cache->layout)))) {
        tq_gpu_attend_staged(cache, attention, &(tq_attention_host){.attend = attend, .context = &self});
    }
    tq_gpu_release(gpu, &gpu->unpacked);
    tq_gpu_leave(gpu);
}

typedef struct {
    tq_gpu *gpu;
    const tq_weights_job *job;
} cpu_multiplier;

static void multiply(void *context, const tq_widened *work) {
    const cpu_multiplier *self = context;
    const size_t columns = (size_t)self->job->shape.blocks * TQ_BLOCK;
    const size_t rows = (size_t)work->rows;
    const float *inputs = (const float *)self->job->inputs + (size_t)work->first_vector * columns;
    tq_half *weights = calloc(rows * columns, sizeof *weights);
    float *output = calloc(rows * (size_t)work->vectors + columns, sizeof *output);
    if (weights && output) {
        float *row = output + rows * (size_t)work->vectors;
        tq_gpu_download(self->gpu, weights, work->weights, rows * columns * sizeof *weights);
        tq_gpu_wait(self->gpu);
        for (size_t i = 0; i < rows; i++) {
            self->gpu->engine.widen(weights + i * columns, row, (int)columns);
            for (size_t vector = 0; vector < (size_t)work->vectors; vector++) {
                output[vector * rows + i] = self->gpu->engine.dot(row, inputs + vector * columns, (int)columns);
            }
        }
        tq_gpu_upload(self->gpu, work->output, output, rows * (size_t)work->vectors * sizeof *output);
    }
    free(weights);
    free(output);
}

tq_status tq_gpu_multiply_widened(const tq_gpu_weights *weights, tq_weights_job job) {
    tq_gpu *gpu = weights->gpu;
    job.host = &(tq_product_host){multiply, &(cpu_multiplier){gpu, &job}};
    tq_gpu_enter(gpu);
    const tq_status status = tq_gpu_weights_run(weights, &job, (tq_handover){});
    tq_gpu_release(gpu, &gpu->unpacked);
    tq_gpu_leave(gpu);
    return status;
}
