// Cuts attention into groups for a GPU. The plan follows from the shapes, the mask's spans and the count of visible
// slots, so that nothing the process served before changes the order of a sum.
#include "cache/mask.h"
#include "gpu/masks.h"
#include "gpu/mirror.h"

enum {
    FEWEST_ROWS = 4,
    MOST_SHARES = 8,
    PART_COST = 2, // 32 slots of the window take about as many instructions as so many tiles
    // Tiles that a compute unit reads in one launch, which takes it some tens of milliseconds. Windows resets a GPU
    // whose launch takes two seconds.
    TILES_PER_UNIT = 4096,
    MOST_SPLITS = 128, // of the window, and of the tiles
};

static size_t local_words(const tq_gpu_cache *cache, const tq_gpu_attention *plan) {
    return (size_t)tq_gpu_locals_for(plan->chunk_rows, plan->round_parts, plan->shares, cache).end;
}

// As many rows as are wanted and fit, and then the longest rounds.
static bool fit_rounds(const tq_gpu *gpu, const tq_gpu_cache *cache, int wanted_rows, tq_gpu_attention *plan) {
    for (plan->chunk_rows = wanted_rows > FEWEST_ROWS ? TQ_MOST_GROUP_ROWS : FEWEST_ROWS;
         plan->chunk_rows >= FEWEST_ROWS; plan->chunk_rows /= 2) {
        // Short rounds leave most threads without keys, which costs more than the extra rows save.
        const int fewest_parts = plan->chunk_rows > FEWEST_ROWS ? TQ_MOST_PARTS / 2 : TQ_PARTS;
        for (plan->round_parts = TQ_MOST_PARTS; plan->round_parts >= fewest_parts; plan->round_parts -= TQ_PARTS) {
            if (local_words(cache, plan) * 4 <= gpu->local_bytes) {
                return true;
            }
        }
    }
    return false;
}

// Sets the size of a group's work. Every thread gets a share of the values, unless their sums would not fit.
static bool fit_group(const tq_gpu *gpu, const tq_gpu_cache *cache, int wanted_rows, tq_gpu_attention *plan) {
    plan->shares = TQ_CLAMP(gpu->group_size / (cache->values.size / 4), 1, MOST_SHARES);
    while (!fit_rounds(gpu, cache, wanted_rows, plan)) {
        if (--plan->shares == 0) {
            return false;
        }
    }
    return true;
}

bool tq_gpu_can_attend(const tq_gpu *gpu, const tq_gpu_cache *cache) {
    tq_gpu_attention plan;
    return fit_group(gpu, cache, 1, &plan);
}

static int count_chunks(const tq_cache *cache, const tq_attention *attention, const tq_gpu_attention *plan) {
    return attention->mask->source.slices * cache->layout.heads * plan->chunks;
}

static int chunks_per_launch(const tq_gpu *gpu, const tq_gpu_attention *plan) {
    return TQ_MAX(TILES_PER_UNIT * gpu->compute_units / plan->mask_tiles, 1);
}

// The partial results of so many splits fit in the scratch.
static int scratch_room(const tq_gpu_arguments *given) {
    return TQ_GPU_SCRATCH_BYTES /
           (given->attention.chunk_rows * tq_gpu_partial_floats(&given->cache) * (int)sizeof(float));
}

// How many of `count` things a split takes, if about `groups` are to be launched for `chunks`.
static int split_length(int count, int chunks, int groups) {
    const int splits = TQ_CLAMP(groups / chunks, 1, MOST_SPLITS);
    return TQ_MAX(TQ_CEIL_DIV(count, splits), 1);
}

static tq_kernel kernel_for(const tq_gpu_attention *plan) {
    return plan->chunk_rows == FEWEST_ROWS ? TQ_KERNEL_attend4 : TQ_KERNEL_attend8;
}

// As many groups as the GPU holds at once, so that all start together and none waits for a second wave. The window and
// the tiles share them by their cost.
static void plan_splits(tq_gpu *gpu, const tq_gpu_cache *cache, int chunks, int slots, tq_gpu_attention *plan) {
    const int groups = gpu->compute_units * tq_gpu_resident_groups(gpu, kernel_for(plan), local_words(cache, plan));
    const int parts = TQ_CEIL_DIV(slots, TQ_PART);
    const int window_groups =
        (int)TQ_CEIL_DIV((int64_t)groups * PART_COST * parts, PART_COST * parts + plan->mask_tiles);
    plan->split_slots = TQ_PART * split_length(parts, chunks, window_groups + chunks - 1);
    plan->window_splits = TQ_CEIL_DIV(slots, plan->split_slots);
    plan->split_tiles = split_length(plan->mask_tiles, chunks, groups - chunks * plan->window_splits);
    plan->splits = plan->window_splits + TQ_CEIL_DIV(plan->mask_tiles, plan->split_tiles);
}

tq_gpu_attention tq_gpu_describe_queries(const tq_attention *attention) {
    return (tq_gpu_attention){
        .head_stride = attention->head_stride,
        .token_stride = attention->token_stride,
        .slice_stride = attention->slice_stride,
        .heads = attention->heads,
        .tokens = attention->mask->source.tokens,
        .has_sinks = attention->sinks != nullptr,
        .scale = attention->scale,
        .softcap = attention->softcap,
        .alibi_bias = attention->alibi_bias,
    };
}

bool tq_gpu_plan_attention(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_gpu_mask *sent = tq_gpu_send_mask(gpu, attention->mask, cache->layout.cells);
    if (!sent) {
        return false;
    }
    tq_gpu_bind(launch, 1, (tq_gpu_place){sent->array.memory, 0});
    tq_gpu_attention *plan = &launch->arguments.attention;
    *plan = tq_gpu_describe_queries(attention);
    plan->mask_joined = sent->joined;
    plan->mask_bits = sent->bits;
    plan->mask_biases = sent->biases;
    plan->mask_tiles = (int32_t)(attention->mask->token_words / TQ_TILE_WORDS);
    const int slots = tq_gpu_list_seen_slots(cache, sent, plan);
    const int rows = plan->tokens * (attention->heads / cache->layout.heads);
    fit_group(gpu, &launch->arguments.cache, rows, plan);
    const tq_gpu_locals locals =
        tq_gpu_locals_for(plan->chunk_rows, plan->round_parts, plan->shares, &launch->arguments.cache);
    plan->group = attention->heads / cache->layout.heads;
    plan->more_sums = locals.more_sums;
    plan->queries = locals.queries;
    plan->query_bands = locals.query_bands;
    plan->bands = locals.bands;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a cache that fits no group is refused when it is made
    plan->chunks = TQ_CEIL_DIV(rows, plan->chunk_rows);
    plan_splits(gpu, &launch->arguments.cache,
                TQ_MIN(count_chunks(cache, attention, plan), chunks_per_launch(gpu, plan)), slots, plan);
    return true;
}

void tq_gpu_attend_bound(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch,
                         tq_questions *questions) {
    tq_gpu *gpu = cache->mirror->gpu;
    tq_gpu_attention *plan = &launch->arguments.attention;
    const int chunks = count_chunks(cache, attention, plan);
    const int most = TQ_MIN(scratch_room(&launch->arguments) / plan->splits, chunks_per_launch(gpu, plan));
    const int finish_words = plan->shares * (cache->layout.values.size + 1) + 2 * plan->splits;
    for (; plan->first_chunk < chunks; plan->first_chunk += most) {
        const size_t count = (size_t)TQ_MIN(chunks - plan->first_chunk, most);
        tq_gpu_run(gpu, launch, kernel_for(plan), count * (size_t)plan->splits,
                   local_words(&launch->arguments.cache, plan));
        tq_gpu_launch finish = *launch;
        const size_t energy_groups = (size_t)questions->energies.count * (size_t)cache->layout.heads;
        finish.arguments.list = questions->energies.list;
        finish.arguments.number = (int32_t)count * plan->chunk_rows;
        questions->energies.count = 0;
        tq_gpu_run(gpu, &finish, TQ_KERNEL_finish, (size_t)finish.arguments.number + energy_groups,
                   (size_t)finish_words);
    }
}

bool tq_gpu_stage_queries(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_mask_source *source = &attention->mask->source;
    const float *last = tq_query(attention, source->slices - 1, source->tokens - 1, attention->heads - 1);
    const size_t floats =
        (size_t)(last - attention->queries) + (size_t)(cache->layout.shared + cache->layout.keys.size);
    return tq_gpu_stage(gpu, launch, 0, attention->queries, floats * sizeof(float)) &&
           tq_gpu_stage(gpu, launch, 2, attention->sinks, (size_t)attention->heads * sizeof(float));
}

void tq_gpu_attend_staged(const tq_cache *cache, const tq_attention *attention, const tq_attention_host *host) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_mask_source *source = &attention->mask->source;
    const size_t output_bytes = (size_t)source->slices * (size_t)source->tokens * (size_t)attention->heads *
                                (size_t)cache->layout.values.size * sizeof(float);
    tq_gpu_launch launch;
    if (tq_mirror_begin(cache, &launch) &&
        tq_mirror_check(cache, tq_gpu_stage_queries(cache, attention, &launch) &&
                                   tq_gpu_stage(gpu, &launch, TQ_INPUTS, nullptr, output_bytes) &&
                                   tq_gpu_plan_attention(cache, attention, &launch) &&
                                   tq_gpu_send_lists(gpu, &launch))) {
        if (host) {
            tq_gpu_attend_on_host(cache, attention, &launch, host);
        } else {
            tq_gpu_send_mask_rows(gpu, attention->mask);
            tq_gpu_attend_bound(cache, attention, &launch, &(tq_questions){});
        }
        tq_gpu_unstage(gpu, attention->output, output_bytes);
    }
    tq_gpu_leave(gpu);
}

void tq_gpu_attend(const tq_cache *cache, const tq_attention *attention) {
    tq_gpu_attend_staged(cache, attention, nullptr);
}
