#include "gpu/prefill.h"

#include "cache/mask.h"
#include "gpu/mirror.h"

enum { FEWEST_ROWS = 64 }; // queries of one cache head; our own kernel serves fewer sooner than they are unpacked

static size_t head_bytes(const tq_layout *layout, int cells) {
    return (size_t)cells * (size_t)(layout->keys.size + layout->values.size) * sizeof(tq_half);
}

// Under MLA the host would need the values twice, rotated and not.
size_t tq_unpacked_bytes(const tq_layout *layout) {
    const size_t one = head_bytes(layout, layout->tiles * TQ_TILE);
    return layout->shared ? 0 : TQ_MAX(one, TQ_MIN(one * (size_t)layout->heads, (size_t)TQ_USUAL_UNPACKED_BYTES));
}

static int output_floats(const tq_cache *cache, const tq_attention *attention) {
    return attention->heads / cache->layout.heads * cache->layout.values.size;
}

static size_t unpack_words(const tq_layout *layout) {
    return TQ_PART * (size_t)(1 + tq_gpu_staged_words(TQ_MAX(layout->keys.size, layout->values.size)));
}

// The first call for a slice. It takes as many heads and tokens as fit, and the same number of heads as each later one.
static tq_unpacked first_pass(const tq_cache *cache, const tq_attention *attention, int slice) {
    const tq_gpu *gpu = cache->mirror->gpu;
    const tq_layout *layout = &cache->layout;
    const tq_mask_source *source = &attention->mask->source;
    const int room = TQ_GPU_SCRATCH_BYTES / (int)sizeof(float) / output_floats(cache, attention);
    tq_gpu_pass pass = {.slice = slice, .heads = layout->heads};
    if (source->cells) {
        pass.cells = TQ_MAX(attention->mask->spans[slice].end_tile, 1) * TQ_TILE;
    } else {
        pass.first_cell = source->first_cell + slice * source->slice_cells;
        pass.cells = source->columns;
    }
    while (pass.heads > 1 && (layout->heads % pass.heads != 0 || pass.heads * source->tokens > room ||
                              (size_t)pass.heads * head_bytes(layout, pass.cells) > tq_unpacked_bytes(layout))) {
        pass.heads--;
    }
    pass.tokens = TQ_MIN(source->tokens, room);
    const size_t key_bytes = (size_t)pass.heads * (size_t)pass.cells * (size_t)layout->keys.size * sizeof(tq_half);
    return (tq_unpacked){
        pass, {gpu->unpacked.memory, 0}, {gpu->unpacked.memory, key_bytes}, {gpu->common, TQ_SCRATCH_START}};
}

bool tq_gpu_leaves_to_host(const tq_cache *cache, const tq_attention *attention, const tq_attention_host *host) {
    tq_gpu *gpu = cache->mirror->gpu;
    const size_t bytes = tq_unpacked_bytes(&cache->layout);
    const size_t words = TQ_MAX(unpack_words(&cache->layout), (size_t)output_floats(cache, attention));
    // The host would count a head's ALiBi slope from the first head of a pass.
    if (bytes == 0 || words * 4 > gpu->local_bytes || attention->alibi_bias > 0) {
        return false;
    }
    if (!tq_gpu_fit_exactly(gpu, &gpu->unpacked, bytes)) {
        return false; // our own kernel is slower, and needs no memory
    }
    const int rows = attention->mask->source.tokens * (attention->heads / cache->layout.heads);
    const tq_unpacked first = first_pass(cache, attention, 0);
    return rows >= FEWEST_ROWS && first.pass.cells > 0 && host->accepts(host->context, &first);
}

void tq_gpu_attend_on_host(const tq_cache *cache, const tq_attention *attention, tq_gpu_launch *launch,
                           const tq_attention_host *host) {
    tq_gpu *gpu = cache->mirror->gpu;
    const int tokens = attention->mask->source.tokens;
    tq_gpu_launch unpack = *launch;
    tq_gpu_bind(&unpack, TQ_INPUTS, (tq_gpu_place){gpu->unpacked.memory, 0});
    for (int slice = 0; slice < attention->mask->source.slices; slice++) {
        tq_unpacked work = first_pass(cache, attention, slice);
        tq_gpu_pass *pass = &work.pass;
        const int most_tokens = pass->tokens;
        const int tiles = TQ_CEIL_DIV(pass->first_cell % TQ_TILE + pass->cells, TQ_TILE);
        for (; pass->first_head < cache->layout.heads; pass->first_head += pass->heads) {
            unpack.arguments.pass = *pass;
            tq_gpu_run(gpu, &unpack, TQ_KERNEL_unpack, (size_t)tiles * (size_t)pass->heads * 2 * TQ_PARTS,
                       unpack_words(&cache->layout));
            for (pass->first_token = 0; pass->first_token < tokens && !gpu->failed; pass->first_token += most_tokens) {
                pass->tokens = TQ_MIN(most_tokens, tokens - pass->first_token);
                host->attend(host->context, &work);
                launch->arguments.pass = *pass;
                tq_gpu_run(gpu, launch, TQ_KERNEL_place, (size_t)pass->tokens * (size_t)pass->heads,
                           (size_t)output_floats(cache, attention));
            }
        }
    }
}
