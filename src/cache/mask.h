// A mask as one bit per token and cell, whatever columns it came in.
#pragma once

#include "cache/layout.h"

#include <stdatomic.h>

enum { TQ_TILE_WORDS = TQ_TILE / 64 };

typedef struct {
    int first_tile;
    int end_tile;
    int columns; // without padding
} tq_mask_span;

struct tq_mask {
    tq_mask_source source;
    // In place of the values: a bit for each column, in rows of tq_column_words. Set it between beginning and loading.
    const uint64_t *column_bits;
    tq_mask_span *spans; // by slice
    uint64_t *bits;      // [slice][token][tile - first_tile][TQ_TILE_WORDS]
    size_t token_words;
    size_t bit_capacity;
    int span_capacity;
    int end_cell;
    bool ready;
    uint64_t serial;    // differs for each tq_mask_begin in the process, so that a GPU knows what it holds
    atomic_bool biased; // some visible column has a value other than 0
};

// The last word of a row is for whoever made it.
static inline size_t tq_column_words(const tq_mask_source *source) {
    return TQ_CEIL_DIV((size_t)source->columns, 64) + 1;
}

static inline uint64_t *tq_mask_row(const tq_mask *mask, int slice, int token) {
    return mask->bits + ((size_t)slice * (size_t)mask->source.tokens + (size_t)token) * mask->token_words;
}

// `tile` lies in the slice's span.
static inline const uint64_t *tq_mask_tile(const tq_mask *mask, int slice, int token, int tile) {
    return tq_mask_row(mask, slice, token) + (size_t)(tile - mask->spans[slice].first_tile) * TQ_TILE_WORDS;
}

// The bits of the cells from `cell` up to the next multiple of 64.
static inline uint64_t tq_mask_bits(const tq_mask *mask, int slice, int token, int cell) {
    const int tile = cell / TQ_TILE;
    const bool in_span = tile >= mask->spans[slice].first_tile && tile < mask->spans[slice].end_tile;
    return in_span ? tq_mask_tile(mask, slice, token, tile)[cell % TQ_TILE / 64] >> cell % 64 : 0;
}

static inline bool tq_mask_sees(const tq_mask *mask, int slice, int token, int cell) {
    return tq_mask_bits(mask, slice, token, cell) & 1;
}

// The mask's value for a cell that the token sees. `column` carries a guess from one call to the next.
float tq_mask_bias(const tq_mask *mask, int slice, int token, int cell, int *column);
