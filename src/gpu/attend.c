// Cuts attention into groups for a GPU, and sends it masks.
#include "cache/mask.h"
#include "gpu/mirror.h"

#include <stdlib.h>

enum {
    FEWEST_ROWS = 4,
    MOST_LINES = 32,
    FEWEST_LINES = 8,
    GROUPS_PER_UNIT = 4, // enough to hide the wait for memory
    LEAST_BLOCKS_PER_SPLIT = 2,
    MOST_SPLITS = 256,
};

// Sets the rows and lines of a group: as many rows as are wanted and fit, and then as many lines.
static bool fit_group(const tq_gpu *gpu, const tq_gpu_cache *cache, int wanted_rows, tq_gpu_attention *plan) {
    const int most_rows = wanted_rows > 8 ? TQ_MOST_GROUP_ROWS : wanted_rows > FEWEST_ROWS ? 8 : FEWEST_ROWS;
    for (plan->chunk_rows = most_rows; plan->chunk_rows >= FEWEST_ROWS; plan->chunk_rows /= 2) {
        for (plan->stage_lines = MOST_LINES; plan->stage_lines >= FEWEST_LINES; plan->stage_lines /= 2) {
            if ((size_t)tq_gpu_locals_for(plan->chunk_rows, plan->stage_lines, cache).end * 4 <= gpu->local_bytes) {
                return true;
            }
        }
    }
    return false;
}

bool tq_gpu_can_attend(const tq_gpu *gpu, const tq_gpu_cache *cache) {
    tq_gpu_attention plan;
    return fit_group(gpu, cache, 1, &plan);
}

// The mask's values by cell, for models that put a bias there.
static void send_biases(tq_gpu *gpu, const tq_mask *mask, tq_gpu_place to, tq_half *row) {
    const size_t row_bytes = mask->token_words * 64 * sizeof *row;
    for (int slice = 0; slice < mask->source.slices; slice++) {
        const int first = mask->spans[slice].first_tile * TQ_TILE;
        for (int token = 0; token < mask->source.tokens; token++, to.offset += row_bytes) {
            for (int cell = first, column = 0; cell < mask->spans[slice].end_tile * TQ_TILE; cell++) {
                const bool seen = tq_mask_sees(mask, slice, token, cell);
                row[cell - first] = seen ? tq_float_to_half(tq_mask_bias(mask, slice, token, cell, &column)) : 0;
            }
            tq_gpu_upload(gpu, to, row, row_bytes);
        }
    }
}

// One copy serves every layer of a step. NULL if there is no memory.
static const tq_gpu_mask *send_mask(tq_gpu *gpu, const tq_mask *mask) {
    tq_gpu_mask *sent = NULL;
    for (tq_gpu_mask *known = gpu->masks; known < gpu->masks + TQ_GPU_MASKS; known++) {
        if (known->serial == mask->serial) {
            return known;
        }
        sent = known->source == mask ? known : sent;
    }
    sent = sent ? sent : &gpu->masks[gpu->masks_sent++ % TQ_GPU_MASKS];
    const size_t slices = (size_t)mask->source.slices;
    const size_t words = slices * (size_t)mask->source.tokens * mask->token_words;
    const size_t bias_bytes = mask->biased ? words * 64 * sizeof(tq_half) : 0;
    *sent = (tq_gpu_mask){.source = mask, .array = sent->array, .bits = slices * 2 * sizeof(int32_t)};
    sent->biases = mask->biased ? sent->bits + words * sizeof *mask->bits : 0;
    int32_t *buffer = calloc(TQ_MAX(2 * slices, mask->biased ? mask->token_words * 32 : 0), sizeof *buffer);
    if (!buffer || !tq_gpu_fit(gpu, &sent->array, sent->bits + words * sizeof *mask->bits + bias_bytes)) {
        free(buffer);
        return NULL;
    }
    for (size_t slice = 0; slice < slices; slice++) {
        buffer[2 * slice] = mask->spans[slice].first_tile;
        buffer[2 * slice + 1] = mask->spans[slice].end_tile;
    }
    tq_gpu_upload(gpu, (tq_gpu_place){sent->array.memory, 0}, buffer, sent->bits);
    tq_gpu_upload(gpu, (tq_gpu_place){sent->array.memory, sent->bits}, mask->bits, words * sizeof *mask->bits);
    if (mask->biased) {
        send_biases(gpu, mask, (tq_gpu_place){sent->array.memory, sent->biases}, (tq_half *)buffer);
    }
    free(buffer);
    sent->serial = mask->serial;
    return sent;
}

void tq_gpu_attend_bound(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_mask *mask = attention->mask;
    const tq_gpu_mask *sent = send_mask(gpu, mask);
    if (!tq_mirror_check(cache, sent != NULL) || !sent) {
        return;
    }
    tq_gpu_bind(launch, 1, (tq_gpu_place){sent->array.memory, 0});
    tq_gpu_attention *plan = &launch->arguments.attention;
    *plan = (tq_gpu_attention){
        .head_stride = attention->head_stride,
        .token_stride = attention->token_stride,
        .slice_stride = attention->slice_stride,
        .mask_bits = sent->bits,
        .mask_biases = sent->biases,
        .mask_tiles = (int32_t)(mask->token_words / TQ_TILE_WORDS),
        .heads = attention->heads,
        .tokens = mask->source.tokens,
        .has_sinks = attention->sinks != NULL,
        .scale = attention->scale,
        .softcap = attention->softcap,
        .alibi_bias = attention->alibi_bias,
    };
    const int rows = plan->tokens * (attention->heads / cache->layout.heads);
    const int size = cache->layout.values.size;
    fit_group(gpu, &launch->arguments.cache, rows, plan);
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a cache that fits no group is refused when it is made
    plan->chunks = TQ_CEIL_DIV(rows, plan->chunk_rows);
    const int chunks = mask->source.slices * cache->layout.heads * plan->chunks;
    const int room = TQ_GPU_SCRATCH_BYTES / (plan->chunk_rows * (size + 2) * (int)sizeof(float));
    const int blocks = plan->mask_tiles + TQ_CEIL_DIV(cache->slot_count, TQ_TILE);
    const int useful =
        TQ_MIN(gpu->compute_units * GROUPS_PER_UNIT / chunks, TQ_CEIL_DIV(blocks, LEAST_BLOCKS_PER_SPLIT));
    plan->splits = TQ_CLAMP(useful, 1, TQ_MIN(room, MOST_SPLITS));

    const tq_kernel kernel = plan->chunk_rows == 4   ? TQ_KERNEL_attend4
                             : plan->chunk_rows == 8 ? TQ_KERNEL_attend8
                                                     : TQ_KERNEL_attend16;
    const size_t local_words =
        (size_t)tq_gpu_locals_for(plan->chunk_rows, plan->stage_lines, &launch->arguments.cache).end;
    for (; plan->first_chunk < chunks; plan->first_chunk += room / plan->splits) {
        const size_t count = (size_t)TQ_MIN(chunks - plan->first_chunk, room / plan->splits);
        tq_gpu_run(gpu, launch, kernel, count * (size_t)plan->splits, local_words);
        tq_gpu_run(gpu, launch, TQ_KERNEL_finish, count * (size_t)plan->chunk_rows,
                   (size_t)size + 2 * (size_t)plan->splits);
    }
}

void tq_gpu_attend(const tq_cache *cache, const tq_attention *attention) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_mask_source *source = &attention->mask->source;
    const float *last = tq_query(attention, source->slices - 1, source->tokens - 1, attention->heads - 1);
    const size_t query_floats =
        (size_t)(last - attention->queries) + (size_t)(cache->layout.shared + cache->layout.keys.size);
    const size_t head_bytes = (size_t)attention->heads * sizeof(float);
    const size_t output_bytes =
        (size_t)source->slices * (size_t)source->tokens * (size_t)cache->layout.values.size * head_bytes;
    tq_gpu_launch launch;
    if (tq_mirror_begin(cache, &launch) &&
        tq_mirror_check(cache, tq_gpu_stage(gpu, &launch, 0, attention->queries, query_floats * sizeof(float)) &&
                                   tq_gpu_stage(gpu, &launch, 2, attention->sinks, head_bytes) &&
                                   tq_gpu_stage(gpu, &launch, TQ_INPUTS, NULL, output_bytes))) {
        tq_gpu_attend_bound(cache, attention, &launch);
        tq_gpu_unstage(gpu, attention->output, output_bytes);
    }
    tq_gpu_leave(gpu);
}
