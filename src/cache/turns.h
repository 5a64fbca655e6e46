// How RoPE turns keys that move to other positions.
#pragma once

#include "cache/engine.h"

// The turn of the last move, since neighbouring cells nearly always move alike. It starts zeroed.
typedef struct {
    int32_t move;
    tq_turn turn;
} tq_last_turn;

// The floats of the cache's `frequencies`, which have room for any RoPE.
static inline size_t tq_turn_factors(const tq_layout *layout) {
    return (size_t)layout->keys.size / 2 + (size_t)layout->keys.size;
}

// The RoPE factors as they travel in exported rows. The cache's `frequencies` follow.
typedef struct {
    int32_t size;
    int32_t offset;
    int32_t halves;
    int32_t unused;
} tq_turns_header;

static inline size_t tq_turns_bytes(const tq_layout *layout) {
    return sizeof(tq_turns_header) + tq_turn_factors(layout) * sizeof(float);
}

// Writes tq_turns_bytes of them, and returns their hash. The cache has been told its factors.
uint64_t tq_turns_describe(const tq_cache *cache, uint8_t *bytes);

// Keeps the way that keys turn. The RoPE and the gains are those of the stored channels, and the gains may be nullptr.
tq_status tq_turns_remember(tq_cache *cache, const tq_positions *positions);

// Turns the keys of a cell that is in the window, or in a tile of f16 in ordinary memory.
void tq_turn_stored_keys(tq_cache *cache, int cell, int32_t move, tq_last_turn *last);
