#include "gpu/weights.h"

enum {
    FEWEST_HOST_VECTORS = 32, // our own kernel reads the weights once for every 8, which is sooner done for fewer
    MOST_HOST_VECTORS = 2048, // in one call, so that its output has room for many rows
    FEWEST_GROUP_ROWS = 8,    // a line of their codes is one sector of memory
    GROUPS_PER_UNIT = 4,
};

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

// A small matrix gets groups of fewer rows, so that the whole GPU has loads in flight.
static void multiply(tq_gpu *gpu, tq_gpu_launch *launch) {
    tq_gpu_product *shape = &launch->arguments.product;
    const tq_gpu_vectors *outputs = &shape->outputs;
    tq_gpu_run_by_threads(gpu, launch, TQ_KERNEL_prepare_inputs, count_of(&shape->inputs) * shape->blocks);
    const uint32_t run = count_of(&shape->choices) ? 1 : TQ_INPUTS_PER_GROUP;
    const size_t runs = (size_t)TQ_CEIL_DIV(outputs->counts[0], run) * outputs->counts[1] * outputs->counts[2];
    shape->group_rows = TQ_GROUP;
    while (shape->group_rows > FEWEST_GROUP_ROWS &&
           shape->rows / shape->group_rows < (uint32_t)(GROUPS_PER_UNIT * gpu->compute_units)) {
        shape->group_rows /= 2;
    }
    launch->arguments.count = (int32_t)run;
    tq_gpu_run(gpu, launch, TQ_KERNEL_multiply, runs * TQ_CEIL_DIV(shape->rows, shape->group_rows),
               (size_t)TQ_INPUTS_PER_GROUP * (size_t)TQ_MAX(gpu->group_size, TQ_GROUP));
}

// Whether the host is to serve a product: one matrix, and many dense vectors. Any batch reserves the memory, so that it
// is taken at the start.
static bool leaves_to_host(tq_gpu *gpu, const tq_weights_job *job) {
    const tq_gpu_product *shape = &job->shape;
    const size_t columns = (size_t)shape->blocks * TQ_BLOCK;
    if (!job->host || !job->inputs || count_of(&shape->choices) > 0 ||
        count_of(&shape->outputs) != shape->outputs.counts[0] || shape->inputs.strides[0] != columns * sizeof(float) ||
        TQ_GROUP * columns * sizeof(tq_half) > TQ_USUAL_UNPACKED_BYTES) {
        return false;
    }
    return tq_gpu_fit_exactly(gpu, &gpu->unpacked, TQ_USUAL_UNPACKED_BYTES) &&
           shape->outputs.counts[0] >= FEWEST_HOST_VECTORS;
}

static void multiply_on_host(tq_gpu *gpu, const tq_gpu_launch *launch, const tq_product_host *host) {
    const tq_gpu_product *whole = &launch->arguments.product;
    const int vectors = (int)whole->outputs.counts[0];
    const int most_vectors = TQ_MIN(vectors, MOST_HOST_VECTORS);
    const size_t room = TQ_MIN(TQ_USUAL_UNPACKED_BYTES / sizeof(tq_half) / TQ_BLOCK / whole->blocks,
                               TQ_GPU_SCRATCH_BYTES / sizeof(float) / (size_t)most_vectors);
    const size_t passes = TQ_CEIL_DIV(whole->rows, room / TQ_GROUP * TQ_GROUP);
    const uint32_t most_rows = (uint32_t)TQ_CEIL_DIV(whole->rows, passes * TQ_GROUP) * TQ_GROUP;
    for (uint32_t first = 0; first < whole->rows && !gpu->failed; first += most_rows) {
        tq_widened work = {{gpu->unpacked.memory, 0},
                           {gpu->common, TQ_SCRATCH_START},
                           .rows = (int)TQ_MIN(whole->rows - first, most_rows)};
        tq_gpu_launch widen = *launch;
        widen.arguments.product.first_row += first;
        widen.arguments.product.rows = (uint32_t)work.rows;
        tq_gpu_launch place = widen;
        tq_gpu_bind(&widen, TQ_INPUTS, work.weights);
        tq_gpu_run_by_threads(gpu, &widen, TQ_KERNEL_widen, (size_t)work.rows * whole->blocks);
        place.arguments.offsets[TQ_INPUTS] += first * sizeof(float);
        for (; work.first_vector < vectors; work.first_vector += most_vectors) {
            work.vectors = TQ_MIN(vectors - work.first_vector, most_vectors);
            host->multiply(host->context, &work);
            place.arguments.number = work.first_vector;
            tq_gpu_run_by_threads(gpu, &place, TQ_KERNEL_place_products,
                                  (size_t)work.vectors * TQ_CEIL_DIV((size_t)work.rows, TQ_PLACED_ROWS));
        }
    }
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
    const bool on_host = leaves_to_host(gpu, job);
    const bool fits = bind(gpu, &launch, job, 0, job->inputs, span_of(&shape->inputs, row_bytes)) &&
                      bind(gpu, &launch, job, 1, job->choices, span_of(&shape->choices, sizeof(int32_t))) &&
                      bind(gpu, &launch, job, TQ_INPUTS, job->outputs, output_bytes) &&
                      tq_gpu_stage(gpu, &launch, 2, nullptr, on_host ? 0 : prepared_words * sizeof(uint32_t));
    if (fits) {
        tq_handover_begin(gpu, handover);
        if (on_host) {
            multiply_on_host(gpu, &launch, job->host);
        } else if (job->inputs) {
            multiply(gpu, &launch);
        } else {
            tq_gpu_run_by_threads(gpu, &launch, TQ_KERNEL_look_up, count_of(&shape->outputs) * shape->blocks);
        }
        tq_handover_end(gpu, handover);
    }
    if (fits && !job->on_gpu) {
        tq_gpu_unstage(gpu, job->outputs, output_bytes);
    }
    tq_gpu_leave(gpu);
    return status_of(gpu, fits);
}
