#include "cache/mask.h"

#include <stdlib.h>

enum { COLUMNS_PER_PIECE = 8192 };

static atomic_uint_fast64_t last_serial;

tq_status tq_mask_create(tq_mask **mask) {
    if (!mask) {
        return TQ_ERROR_ARGUMENT;
    }
    *mask = calloc(1, sizeof **mask);
    return *mask ? TQ_OK : TQ_ERROR_MEMORY;
}

void tq_mask_destroy(tq_mask *mask) {
    if (mask) {
        free(mask->spans);
        free(mask->bits);
        free(mask);
    }
}

static const int32_t *cells_of(const tq_mask_source *source, int slice) {
    return source->cells ? source->cells + (size_t)slice * (size_t)source->columns : nullptr;
}

static int64_t cell_at(const tq_mask_source *source, int slice, int column) {
    const int32_t *cells = cells_of(source, slice);
    return cells ? cells[column] : source->first_cell + (int64_t)slice * source->slice_cells + column;
}

// The columns before the padding, or -1 if the cells are not in the required order.
static int count_columns(const int32_t *cells, int columns) {
    while (columns > 0 && cells[columns - 1] < 0) {
        columns--;
    }
    int disorder = 0;
    for (int i = 1; i < columns; i++) {
        disorder |= cells[i] <= cells[i - 1];
    }
    return disorder ? -1 : columns;
}

static tq_status find_spans(tq_mask *mask) {
    const tq_mask_source *source = &mask->source;
    mask->token_words = TQ_TILE_WORDS;
    mask->end_cell = 0;
    for (int slice = 0; slice < source->slices; slice++) {
        const int columns = source->cells ? count_columns(cells_of(source, slice), source->columns) : source->columns;
        const int64_t first = columns > 0 ? cell_at(source, slice, 0) : 0;
        const int64_t end = columns > 0 ? cell_at(source, slice, columns - 1) + 1 : 0;
        if (columns < 0 || first < 0 || end > TQ_MAX_CELLS) {
            return TQ_ERROR_ARGUMENT;
        }
        const tq_mask_span span = {(int)(first / TQ_TILE), (int)TQ_CEIL_DIV(end, TQ_TILE), columns};
        mask->spans[slice] = span;
        mask->token_words = TQ_MAX(mask->token_words, (size_t)(span.end_tile - span.first_tile) * TQ_TILE_WORDS);
        mask->end_cell = TQ_MAX(mask->end_cell, (int)end);
    }
    return TQ_OK;
}

tq_status tq_mask_begin(tq_mask *mask, const tq_mask_source *source) {
    if (!mask) {
        return TQ_ERROR_ARGUMENT;
    }
    mask->ready = false;
    if (!source || source->slices < 1 || source->tokens < 1 || source->columns < 0) {
        return TQ_ERROR_ARGUMENT;
    }
    if ((int64_t)source->slices * source->tokens > TQ_MAX_BATCH || source->columns > TQ_MAX_CELLS) {
        return TQ_ERROR_LIMIT;
    }
    mask->source = *source;
    mask->column_bits = nullptr;
    if (source->slices > mask->span_capacity) {
        free(mask->spans);
        mask->spans = malloc((size_t)source->slices * sizeof *mask->spans);
        mask->span_capacity = mask->spans ? source->slices : 0;
    }
    const tq_status status = mask->spans ? find_spans(mask) : TQ_ERROR_MEMORY;
    if (status != TQ_OK) {
        return status;
    }
    const size_t words = (size_t)source->slices * (size_t)source->tokens * mask->token_words;
    if (words > mask->bit_capacity) {
        free(mask->bits);
        mask->bits = malloc(words * sizeof *mask->bits);
        mask->bit_capacity = mask->bits ? words : 0;
    }
    if (!mask->bits) {
        return TQ_ERROR_MEMORY;
    }
    memset(mask->bits, 0, words * sizeof *mask->bits);
    atomic_store(&mask->biased, false);
    mask->serial = ++last_serial;
    mask->ready = true;
    return TQ_OK;
}

// Pieces of one row may meet inside a word.
static void set_bits(uint64_t *row, int64_t first, uint64_t bits) {
    const int shift = (int)(first % 64);
    __atomic_fetch_or(row + first / 64, bits << shift, __ATOMIC_RELAXED);
    if (shift && bits >> (64 - shift)) {
        __atomic_fetch_or(row + first / 64 + 1, bits >> (64 - shift), __ATOMIC_RELAXED);
    }
}

// One bit for each of up to 64 columns that is visible.
static uint64_t visible_columns(tq_mask *mask, const tq_half *values, int count) {
    const uint64_t all = UINT64_MAX >> (64 - count);
    tq_half any_shown = 0;
    tq_half any_nonzero = 0;
    for (int i = 0; values && i < count; i++) {
        any_shown |= values[i] ^ TQ_HALF_MINUS_INFINITY;
        any_nonzero |= values[i];
    }
    if (!any_nonzero || !any_shown) {
        return any_nonzero ? 0 : all;
    }
    uint64_t visible = 0;
    for (int i = 0; i < count; i++) {
        if (values[i] != TQ_HALF_MINUS_INFINITY) {
            visible |= (uint64_t)1 << i;
            if (values[i] & TQ_HALF_MAGNITUDE) {
                atomic_store_explicit(&mask->biased, true, memory_order_relaxed);
            }
        }
    }
    return visible;
}

static const tq_half *values_of(const tq_mask_source *source, int slice, int token) {
    return source->values + (size_t)slice * source->slice_stride + (size_t)token * source->token_stride;
}

static void load_piece(tq_mask *mask, int slice, int token, int first_column) {
    const tq_mask_source *source = &mask->source;
    const int end = TQ_MIN(first_column + COLUMNS_PER_PIECE, mask->spans[slice].columns);
    const int64_t origin = (int64_t)mask->spans[slice].first_tile * TQ_TILE;
    uint64_t *row = tq_mask_row(mask, slice, token);
    const uint64_t *column_bits = mask->column_bits;
    if (column_bits) {
        column_bits += ((size_t)slice * (size_t)source->tokens + (size_t)token) * tq_column_words(source);
    }
    if (column_bits && !source->cells && cell_at(source, slice, 0) == origin) {
        for (int column = first_column; column < end; column += 64) {
            row[column / 64] = column_bits[column / 64] & UINT64_MAX >> (64 - TQ_MIN(64, end - column));
        }
        return;
    }
    for (int column = first_column; column < end; column += 64) {
        const int count = TQ_MIN(64, end - column);
        uint64_t visible =
            column_bits
                ? column_bits[column / 64] & UINT64_MAX >> (64 - count)
                : visible_columns(mask, source->values ? values_of(source, slice, token) + column : nullptr, count);
        // Take the columns in runs whose cells lie within 64 of each other.
        while (visible) {
            const int first = __builtin_ctzll(visible);
            const int64_t first_cell = cell_at(source, slice, column + first);
            uint64_t bits = 0;
            if (cell_at(source, slice, column + count - 1) - first_cell == count - 1 - first) {
                bits = visible >> first;
                visible = 0;
            }
            for (; visible; visible &= visible - 1) {
                const int64_t distance = cell_at(source, slice, column + __builtin_ctzll(visible)) - first_cell;
                if (distance >= 64) {
                    break;
                }
                bits |= (uint64_t)1 << distance;
            }
            set_bits(row, first_cell - origin, bits);
        }
    }
}

void tq_mask_load(tq_mask *mask, tq_worker worker) {
    if (!mask || !mask->ready || worker.index < 0 || worker.index >= worker.count) {
        return;
    }
    const tq_mask_source *source = &mask->source;
    const int64_t pieces_per_row = TQ_CEIL_DIV(source->columns, COLUMNS_PER_PIECE);
    const int64_t pieces = pieces_per_row * source->slices * source->tokens;
    for (int64_t piece = pieces * worker.index / worker.count; piece < pieces * (worker.index + 1) / worker.count;
         piece++) {
        const int row = (int)(piece / pieces_per_row);
        load_piece(mask, row / source->tokens, row % source->tokens, (int)(piece % pieces_per_row) * COLUMNS_PER_PIECE);
    }
}

float tq_mask_bias(const tq_mask *mask, int slice, int token, int cell, int *column) {
    const tq_mask_source *source = &mask->source;
    int low = 0;
    int high = mask->spans[slice].columns - 1;
    for (int guess = TQ_MIN(*column, high); low < high; guess = (low + high) / 2) {
        const int64_t found = cell_at(source, slice, guess);
        low = found < cell ? guess + 1 : found == cell ? guess : low;
        high = found < cell ? high : guess;
    }
    *column = low + 1;
    return tq_half_to_float(values_of(source, slice, token)[low]);
}
