#include "cache/turns.h"

#include "cache/mirror.h"
#include "cache/rows.h"

#include <stdlib.h>

static const float *gains_of(const tq_cache *cache) {
    return cache->frequencies + cache->layout.rope.size / 2;
}

void tq_turn_for(const tq_cache *cache, int shift, tq_turn *turn) {
    for (int pair = 0; pair < cache->layout.rope.size / 2; pair++) {
        const float angle = (float)remainder((double)shift * cache->frequencies[pair], 2 * M_PI);
        turn->cosines[pair] = cosf(angle);
        turn->sines[pair] = sinf(angle);
    }
}

void tq_turn_key(const tq_cache *cache, const tq_turn *turn, float *key) {
    const float *gains = gains_of(cache);
    for (int i = 0; i < cache->layout.keys.size; i++) {
        key[i] /= gains[i];
    }
    tq_rope_turn(cache->layout.rope, turn->cosines, turn->sines, key);
    for (int i = 0; i < cache->layout.keys.size; i++) {
        key[i] *= gains[i];
    }
}

void tq_turn_query(const tq_cache *cache, const tq_turn *turn, float *query) {
    const float *gains = gains_of(cache);
    float sines[TQ_MAX_HEAD_SIZE / 2];
    for (int pair = 0; pair < cache->layout.rope.size / 2; pair++) {
        sines[pair] = -turn->sines[pair];
    }
    for (int i = 0; i < cache->layout.keys.size; i++) {
        query[i] *= gains[i];
    }
    tq_rope_turn(cache->layout.rope, turn->cosines, sines, query);
    for (int i = 0; i < cache->layout.keys.size; i++) {
        query[i] /= gains[i];
    }
}

tq_status tq_turns_remember(tq_cache *cache, const tq_positions *positions) {
    tq_layout *layout = &cache->layout;
    const float *gains = positions->gains;
    bool valid = positions->frequencies && tq_rope_fits(positions->rope, layout->keys.size);
    for (int i = 0; gains && i < layout->keys.size; i++) {
        valid &= isnormal(gains[i]);
    }
    if (!valid) {
        return TQ_ERROR_ARGUMENT;
    }
    if (!cache->frequencies) {
        cache->frequencies = calloc(tq_turn_factors(layout), sizeof(float));
    }
    if (!cache->frequencies) {
        return TQ_ERROR_MEMORY;
    }
    const size_t pairs = (size_t)positions->rope.size / 2;
    memcpy(cache->frequencies, positions->frequencies, pairs * sizeof(float));
    for (int i = 0; i < layout->keys.size; i++) {
        cache->frequencies[pairs + (size_t)i] = gains ? gains[i] : 1;
    }
    layout->rope = positions->rope;
    tq_touch(cache, TQ_TABLE_TURNS, 0);
    return TQ_OK;
}

uint64_t tq_turns_describe(const tq_cache *cache, uint8_t *bytes) {
    const tq_layout *layout = &cache->layout;
    const tq_turns_header header = {layout->rope.size, layout->rope.offset, layout->rope.halves, 0};
    memcpy(bytes, &header, sizeof header);
    memcpy(bytes + sizeof header, cache->frequencies, tq_turn_factors(layout) * sizeof(float));
    return tq_hash_words(0, bytes, tq_turns_bytes(layout), UINT64_MAX);
}

void tq_turn_stored_keys(tq_cache *cache, int cell, int32_t move, tq_last_turn *last) {
    const int slot = tq_slot_of(cache, cell);
    if (last->move != move) {
        last->move = move;
        tq_turn_for(cache, move, &last->turn);
    }
    for (int head = 0; head < cache->layout.heads; head++) {
        uint8_t *stored =
            slot != TQ_NONE ? tq_slot_row(cache, TQ_KEYS, head, slot) : tq_tile_row(cache, TQ_KEYS, head, cell);
        float key[TQ_MAX_HEAD_SIZE];
        tq_row_load(cache, TQ_KEYS, stored, key);
        tq_turn_key(cache, &last->turn, key);
        if (slot != TQ_NONE) {
            tq_row_store_in_slot(cache, TQ_KEYS, head, slot, key);
        } else {
            tq_row_store(cache, TQ_KEYS, key, stored);
        }
    }
}
