#include "cache/repeats.h"

#include "cache/row_rules.h"
#include "cache/rows.h"
#include "cache/transfer.h"

static float distortion_of(const tq_cache *cache) {
    return tq_codebooks[cache->layout.values.planes / tq_bands(&cache->layout.values)].distortion;
}

static uint64_t signs_of(const tq_cache *cache, const uint8_t *stored) {
    uint64_t signs = 0;
    for (int i = 0; i < tq_sign_channels(cache->layout.values.size); i += 8) {
        uint64_t bytes;
        memcpy(&bytes, stored + i, sizeof bytes);
        signs = signs >> 1 | (bytes & 0x8080808080808080);
    }
    return signs;
}

// Sets a bit for each of a group's values that is repeated.
static uint32_t find_repeats(const tq_cache *cache, const uint64_t *signs, int count) {
    const int near = tq_most_unlike_signs(cache->layout.values.size, distortion_of(cache));
    uint32_t repeats = 0;
    for (int i = 0; i < count; i++) {
        int copies = 0;
        for (int other = 0; other < count; other++) {
            copies += __builtin_popcountll(signs[i] ^ signs[other]) <= near;
        }
        repeats |= (uint32_t)(copies >= TQ_LEAST_COPIES) << i;
    }
    return repeats;
}

// The noise is as large as a code's error.
static void add_noise(const tq_cache *cache, int number, int head, float *value) {
    const int size = cache->layout.values.size;
    const float noise = sqrtf(distortion_of(cache) * cache->engine->dot(value, value, size) / (float)size);
    for (int i = 0; i < size; i++) {
        value[i] += tq_noise_at(noise, number, head, i);
    }
}

int tq_repeat_group(const tq_cache *cache, const int32_t *slots, int count) {
    int size = 0;
    while (size < TQ_MIN(count, TQ_REPEAT_GROUP) &&
           cache->slots[slots[size]].lineage == cache->slots[slots[0]].lineage) {
        size++;
    }
    return size;
}

void tq_dither_slots(const tq_cache *cache, const int32_t *slots, int count, int head) {
    for (int size = 0; count > 0; slots += size, count -= size) {
        uint64_t signs[TQ_REPEAT_GROUP];
        size = tq_repeat_group(cache, slots, count);
        for (int i = 0; i < size; i++) {
            signs[i] = signs_of(cache, tq_slot_row(cache, TQ_VALUES, head, slots[i]));
        }
        for (uint32_t repeats = find_repeats(cache, signs, size); repeats; repeats &= repeats - 1) {
            const int slot = slots[__builtin_ctz(repeats)];
            if (tq_slot_needs_packing(&cache->slots[slot], TQ_VALUES)) {
                float value[TQ_MAX_HEAD_SIZE];
                tq_row_load(cache, TQ_VALUES, tq_slot_row(cache, TQ_VALUES, head, slot), value);
                add_noise(cache, cache->slots[slot].number, head, value);
                tq_row_store(cache, TQ_VALUES, value, tq_slot_row(cache, TQ_VALUES, head, slot));
            }
        }
    }
}

static void dither_some_rows(const tq_cache *cache, const tq_transfer *group, int head) {
    const size_t size = (size_t)cache->layout.values.size;
    uint64_t signs[TQ_REPEAT_GROUP];
    for (int i = 0; i < group->count; i++) {
        uint8_t stored[TQ_MAX_HEAD_SIZE + TQ_MAX_BANDS];
        float *value = cache->scratch->rows + (size_t)i * size;
        tq_take_head(cache, TQ_VALUES, TQ_VALUES, head, tq_transfer_part(cache, group, i, i + 1).rows, value);
        tq_row_store(cache, TQ_VALUES, value, stored);
        signs[i] = signs_of(cache, stored);
    }
    for (uint32_t repeats = find_repeats(cache, signs, group->count); repeats; repeats &= repeats - 1) {
        const int i = __builtin_ctz(repeats);
        const tq_transfer one = tq_transfer_part(cache, group, i, i + 1);
        if (!one.known[0] && tq_tag_of(cache, one.first_cell) != TQ_TAG_EMPTY) {
            add_noise(cache, one.first_cell, head, cache->scratch->rows + (size_t)i * size);
            tq_give_head(cache, TQ_VALUES, TQ_VALUES, head, cache->scratch->rows + (size_t)i * size, one.rows);
        }
    }
}

void tq_dither_rows(const tq_cache *cache, const tq_transfer *values) {
    for (int first = 0; first < values->count; first += TQ_REPEAT_GROUP) {
        const tq_transfer group =
            tq_transfer_part(cache, values, first, TQ_MIN(first + TQ_REPEAT_GROUP, values->count));
        for (int head = 0; head < cache->layout.heads; head++) {
            dither_some_rows(cache, &group, head);
        }
    }
}
