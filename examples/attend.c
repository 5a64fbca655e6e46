// Decodes 1000 tokens of one head through a 3-bit cache. Every value is 1, so the output is close to 1.
#include <stdio.h>
#include <turboquant.h>

enum { TOKENS = 1000, SIZE = 64 };

int main(void) {
    tq_cache *cache = NULL;
    tq_mask *mask = NULL;
    tq_worker alone = {.count = 1};
    const tq_config config = {TQ_TURBO3, TQ_TURBO3, .cells = TOKENS, .heads = 1, .key_size = SIZE, .value_size = SIZE};
    bool failed = tq_cache_create(&config, &cache) || tq_mask_create(&mask) || tq_workspace_create(1, &alone.workspace);
    float output[SIZE] = {0};
    for (int32_t cell = 0; cell < TOKENS && !failed; cell++) {
        float key[SIZE];
        float value[SIZE];
        for (int i = 0; i < SIZE; i++) {
            key[i] = (float)((cell * 31 + i * i) % 17) / 17;
            value[i] = 1;
        }
        const tq_attention step = {.mask = mask, .queries = key, .heads = 1, .scale = 0.125F, .output = output};
        failed = tq_cache_claim(cache, &cell, 1) || tq_cache_write(cache, TQ_KEYS, cell, key) ||
                 tq_cache_write(cache, TQ_VALUES, cell, value) ||
                 tq_mask_begin(mask, &(tq_mask_source){.slices = 1, .tokens = 1, .columns = cell + 1});
        tq_mask_load(mask, alone);
        failed =
            failed || tq_attend(cache, &step, alone) || tq_cache_observe(cache, &step) || tq_cache_seal(cache, alone);
    }
    printf("%s: %.2f\n", failed ? "failed" : "output", output[0]);
    tq_workspace_destroy(alone.workspace);
    tq_mask_destroy(mask);
    tq_cache_destroy(cache);
    return failed;
}
