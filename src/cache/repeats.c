#include "cache/repeats.h"

#include "cache/rows.h"
#include "cache/transfer.h"

// A value is repeated if a batch of tokens has this many near copies of it, itself included. With fewer, as in
// ordinary text or a longer phrase, the noise does more harm than good.
enum { GROUP = TQ_SEAL_BATCH, LEAST_COPIES = 5, SIGN_CHANNELS = 64 };

// The RMS of a random byte about its mean.
static constexpr float BYTE_SPREAD = 73.9F;

static int sign_channels(const tq_cache *cache) {
    return TQ_MIN(cache->layout.values.size, SIGN_CHANNELS);
}

static float distortion_of(const tq_cache *cache) {
    return tq_codebooks[cache->layout.values.planes / tq_bands(&cache->layout.values)].distortion;
}

// The signs of a rotated value's first channels. The share in which two values differ is their angle over pi.
static uint64_t signs_of(const tq_cache *cache, const uint8_t *stored) {
    uint64_t signs = 0;
    for (int i = 0; i < sign_channels(cache); i += 8) {
        uint64_t bytes;
        memcpy(&bytes, stored + i, sizeof bytes);
        signs = signs >> 1 | (bytes & 0x8080808080808080);
    }
    return signs;
}

// Sets a bit for each of a group's values that is repeated.
static uint32_t find_repeats(const tq_cache *cache, const uint64_t *signs, int count) {
    // Values share their errors if they lie about as close as a value does to its code.
    const int near = (int)((float)sign_channels(cache) * sqrtf(distortion_of(cache)) / (float)M_PI);
    uint32_t repeats = 0;
    for (int i = 0; i < count; i++) {
        int copies = 0;
        for (int other = 0; other < count; other++) {
            copies += __builtin_popcountll(signs[i] ^ signs[other]) <= near;
        }
        repeats |= (uint32_t)(copies >= LEAST_COPIES) << i;
    }
    return repeats;
}

// The noise is as large as a code's error. It follows from a number that differs between neighbouring tokens.
static void add_noise(const tq_cache *cache, int number, int head, float *value) {
    const int size = cache->layout.values.size;
    const float noise = sqrtf(distortion_of(cache) * cache->engine->dot(value, value, size) / (float)size);
    uint64_t bytes = 0;
    for (int i = 0; i < size; i++, bytes >>= 8) {
        if (i % 8 == 0) {
            bytes = tq_mix((uint64_t)number << 32 | (uint64_t)head << 16 | (uint64_t)i);
        }
        value[i] += noise * ((float)(bytes & 0xFF) - 127.5F) / BYTE_SPREAD;
    }
}

void tq_dither_slots(const tq_cache *cache, const int32_t *slots, int count, int head) {
    for (int size = 0; count > 0; slots += size, count -= size) {
        uint64_t signs[GROUP];
        for (size = 0;
             size < TQ_MIN(GROUP, count) && cache->slots[slots[size]].lineage == cache->slots[slots[0]].lineage;
             size++) {
            signs[size] = signs_of(cache, tq_slot_row(cache, TQ_VALUES, head, slots[size]));
        }
        for (uint32_t repeats = find_repeats(cache, signs, size); repeats; repeats &= repeats - 1) {
            const int slot = slots[__builtin_ctz(repeats)];
            if (tq_slot_needs_packing(&cache->slots[slot], TQ_VALUES)) {
                float value[TQ_MAX_HEAD_SIZE];
                tq_row_load(cache, TQ_VALUES, tq_slot_row(cache, TQ_VALUES, head, slot), value);
                add_noise(cache, cache->slots[slot].number, head, value);
                tq_row_store(cache, TQ_VALUES, value, tq_slot_row(cache, TQ_VALUES, head, slot));
                tq_touch(cache, TQ_TABLE_SLOT_ROWS, slot);
            }
        }
    }
}

static void dither_some_rows(const tq_cache *cache, const tq_transfer *group, int head) {
    const size_t size = (size_t)cache->layout.values.size;
    uint64_t signs[GROUP];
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
    for (int first = 0; first < values->count; first += GROUP) {
        const tq_transfer group = tq_transfer_part(cache, values, first, TQ_MIN(first + GROUP, values->count));
        for (int head = 0; head < cache->layout.heads; head++) {
            dither_some_rows(cache, &group, head);
        }
    }
}
