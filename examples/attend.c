// Decodes 1000 tokens of one head through a 3-bit cache. Each query is an earlier token's key, and finds its value.
#include <stdio.h>
#include <turboquant.h>

enum { TOKENS = 1000, SIZE = 64 };

static float keys[TOKENS][SIZE];
static float values[TOKENS][SIZE];

int main(void) {
    tq_cache *cache = NULL;
    tq_mask *mask = NULL;
    tq_worker alone = {.count = 1};
    const tq_config config = {TQ_TURBO3, TQ_TURBO3, .cells = TOKENS, .heads = 1, .key_size = SIZE, .value_size = SIZE};
    bool failed = tq_cache_create(&config, &cache) || tq_mask_create(&mask) || tq_workspace_create(1, &alone.workspace);
    float output[SIZE] = {0};
    uint32_t random = 1;
    for (int32_t cell = 0; cell < TOKENS && !failed; cell++) {
        for (int i = 0; i < 2 * SIZE; i++) {
            random = random * 1664525 + 1013904223;
            (i % 2 ? values : keys)[cell][i / 2] = random >> 31 ? 1 : -1;
        }
        const tq_attention step = {.mask = mask, .queries = keys[cell / 2], .heads = 1, .scale = 1, .output = output};
        failed = tq_cache_claim(cache, &cell, 1) || tq_cache_write(cache, TQ_KEYS, cell, keys[cell]) ||
                 tq_cache_write(cache, TQ_VALUES, cell, values[cell]) ||
                 tq_mask_begin(mask, &(tq_mask_source){.slices = 1, .tokens = 1, .columns = cell + 1});
        tq_mask_load(mask, alone);
        failed =
            failed || tq_attend(cache, &step, alone) || tq_cache_observe(cache, &step) || tq_cache_seal(cache, alone);
    }
    for (int i = 0; i < SIZE && !failed; i++) {
        printf("stored %5.2f, found %5.2f\n", values[(TOKENS - 1) / 2][i], output[i]);
    }
    tq_workspace_destroy(alone.workspace);
    tq_mask_destroy(mask);
    tq_cache_destroy(cache);
    return failed;
}
