#include "gpu/weights.h"

static tq_status status_of(const tq_gpu *gpu, bool fits) {
    return gpu->failed ? TQ_ERROR_DEVICE : fits ? TQ_OK : TQ_ERROR_MEMORY;
}

tq_status tq_gpu_weights_load(tq_gpu *gpu, tq_matrix_shape shape, size_t matrices, const uint8_t *tensor,
                              tq_gpu_weights *weights) {
    const size_t bytes = shape.rows * shape.blocks * tq_block_bytes(shape.type);
    *weights = (tq_gpu_weights){.gpu = gpu, .shape = shape};
    tq_gpu_enter(gpu);
    const bool fits = tq_gpu_fit(gpu, &weights->array, matrices * bytes);
    for (size_t matrix = 0; fits && matrix < matrices; matrix++) {
        tq_gpu_upload(gpu, (tq_gpu_place){weights->array.memory, matrix * bytes},
                      tensor + tq_group_offset(shape, matrix, 0), bytes);
    }
    tq_gpu_leave(gpu);
    return status_of(gpu, fits);
}

void tq_gpu_weights_release(tq_gpu_weights *weights) {
    if (weights->gpu) {
        tq_gpu_enter(weights->gpu);
        tq_gpu_release(weights->gpu, &weights->array);
        tq_gpu_leave(weights->gpu);
    }
}

static size_t count_of(const tq_gpu_vectors *vectors) {
    return (size_t)vectors->counts[0] * vectors->counts[1] * vectors->counts[2];
}

static size_t span_of(const tq_gpu_vectors *vectors, size_t vector_bytes) {
    for (int i = 0; i < 3; i++) {
        vector_bytes += (vectors->counts[i] - 1) * vectors->strides[i];
    }
    return count_of(vectors) ? vector_bytes : 0;
}

static bool bind(tq_gpu *gpu, tq_gpu_launch *launch, const tq_weights_job *job, int which, const void *data,
                 size_t bytes) {
    if (job->on_gpu) {
        tq_gpu_bind(launch, which, (tq_gpu_place){(tq_gpu_memory)data, 0});
    }
    return job->on_gpu || tq_gpu_stage(gpu, launch, which, which == TQ_INPUTS ? nullptr : data, bytes);
}

static void run_by_threads(tq_gpu *gpu, tq_gpu_launch *launch, tq_kernel kernel, size_t threads) {
    launch->arguments.count = (int32_t)threads;
    tq_gpu_run(gpu, launch, kernel, TQ_CEIL_DIV(threads, (size_t)gpu->group_size), 0);
}

static void multiply(tq_gpu *gpu, tq_gpu_launch *launch) {
    const tq_gpu_product *shape = &launch->arguments.product;
    const tq_gpu_vectors *outputs = &shape->outputs;
    run_by_threads(gpu, launch, TQ_KERNEL_prepare_inputs, count_of(&shape->inputs) * shape->blocks);
    const uint32_t run = count_of(&shape->choices) ? 1 : TQ_INPUTS_PER_GROUP;
    const size_t runs = (size_t)TQ_CEIL_DIV(outputs->counts[0], run) * outputs->counts[1] * outputs->counts[2];
    launch->arguments.count = (int32_t)run;
    tq_gpu_run(gpu, launch, TQ_KERNEL_multiply, runs * TQ_CEIL_DIV(shape->rows, TQ_GROUP),
               (size_t)TQ_INPUTS_PER_GROUP * (size_t)TQ_MAX(gpu->group_size, TQ_GROUP));
}

tq_status tq_gpu_weights_run(const tq_gpu_weights *weights, const tq_weights_job *job, tq_handover handover) {
    tq_gpu *gpu = weights->gpu;
    tq_gpu_launch launch = {.buffers = {weights->array.memory}, .arguments.product = job->shape};
    tq_gpu_product *shape = &launch.arguments.product;
    shape->type = weights->shape.type;
    shape->matrix_rows = (uint32_t)weights->shape.rows;
    shape->matrix_blocks = (uint32_t)weights->shape.blocks;
    const size_t row_bytes = (size_t)shape->blocks * TQ_BLOCK * sizeof(float);
    const size_t output_bytes = span_of(&shape->outputs, job->inputs ? shape->rows * sizeof(float) : row_bytes);
    const size_t prepared_words = count_of(&shape->inputs) * shape->blocks * TQ_INPUT_BLOCK_WORDS;
    tq_gpu_enter(gpu);
    const bool fits = bind(gpu, &launch, job, 0, job->inputs, span_of(&shape->inputs, row_bytes)) &&
                      bind(gpu, &launch, job, 1, job->choices, span_of(&shape->choices, sizeof(int32_t))) &&
                      bind(gpu, &launch, job, TQ_INPUTS, job->outputs, output_bytes) &&
                      tq_gpu_stage(gpu, &launch, 2, nullptr, prepared_words * sizeof(uint32_t));
    if (fits) {
        tq_handover_begin(gpu, handover);
        if (job->inputs) {
            multiply(gpu, &launch);
        } else {
            run_by_threads(gpu, &launch, TQ_KERNEL_look_up, count_of(&shape->outputs) * shape->blocks);
        }
        tq_handover_end(gpu, handover);
    }
    if (fits && !job->on_gpu) {
        tq_gpu_unstage(gpu, job->outputs, output_bytes);
    }
    tq_gpu_leave(gpu);
    return status_of(gpu, fits);
}
