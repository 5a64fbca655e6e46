// Coding a decoded row afresh would add error at every round trip. So the lowest mantissa bits of an exported row say
// where it was: 15 bits of its cell's tag, 25 bits that check them, and then, for a sealed cell, each head's scales.
// With its old frame and scales, the search finds the old codes. Any other row is foreign and enters like a new token.
#pragma once

#include "cache/cache.h"

enum { TQ_SINK_PLACE = TQ_FIRST_TOKENS + 1 };

typedef struct {
    enum { TQ_FROM_FOREIGN, TQ_FROM_ZERO, TQ_FROM_WINDOW, TQ_FROM_SEALED } from;
    int place; // a sealed key's frame, or a window row's place among the first tokens, or TQ_SINK_PLACE
} tq_label;

// `scales` are those that a mirror read for the cell, or NULL.
void tq_label_write(tq_cache *cache, tq_side side, int cell, const uint8_t *scales, tq_half *row);
tq_label tq_label_read(const tq_cache *cache, tq_side side, const tq_half *row);

// The scales of one head and stored side, from a row that was sealed.
void tq_label_scales(const tq_cache *cache, tq_side side, tq_side stored, int head, const tq_half *row,
                     uint8_t *scales);
