// Kernels around the host's own attention, which reads f16 rows that we unpack for it. Keys go back to the model's
// basis. Values stay rotated, so the host's output is rotated back instead.
#pragma once

#include "gpu/kernels/round.h"

#define HIDDEN 0xFFFFFFFFU // in place of a tag: no token sees the cell

// A group unpacks one side of one head of the 32 cells of a part, through local memory.
typedef struct {
    const call *c;
    int side;
    int head;
    int tile;
    int part;
    int size;
} unpacking;

static inline int cell_to_unpack(const unpacking *work, int place) {
    return work->tile * TQ_TILE + token_at(work->part, place);
}

static inline TQ_LOCAL uint16_t *staged_row(const unpacking *work, int place) {
    return (TQ_LOCAL uint16_t *)(work->c->shared + TQ_PART + place * tq_gpu_staged_words(work->size));
}

static inline bool has_codes(const unpacking *work, uint32_t tag) {
    return tag != HIDDEN && !tq_tag_is_slot((tq_tag)tag) && !tiles_hold_rows(work->c, work->side) &&
           (work->side == VALUES || tag != TQ_TAG_EMPTY);
}

static inline void find_tags(const unpacking *work) {
    const call *c = work->c;
    const int slice = c->given.pass.slice;
    TQ_GLOBAL const uint8_t *seen =
        c->input1 + c->given.attention.mask_joined + (uint64_t)slice * c->given.attention.mask_tiles * (TQ_TILE / 8);
    const bool in_span = work->tile >= span_edge(c, slice, 0) && work->tile < span_edge(c, slice, 1);
    FOR_THREADS(place, TQ_PART) {
        const int cell = cell_to_unpack(work, place);
        const int column = cell - span_edge(c, slice, 0) * TQ_TILE;
        c->shared[place] = in_span && seen[column >> 3] >> (column & 7) & 1 ? tag_of(c, cell) : HIDDEN;
    }
    tq_barrier();
}

// Hidden cells get zeros: the host multiplies them by a weight of 0, which would not hide a NaN.
static inline void stage_band_of_row(const unpacking *work, uint32_t tag, int place, int band) {
    const call *c = work->c;
    TQ_LOCAL uint16_t *staged = staged_row(work, place) + band * TQ_BAND;
    if (tag == HIDDEN || !(tq_tag_is_slot((tq_tag)tag) || tiles_hold_rows(c, work->side))) {
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            staged[i] = 0;
        }
        return;
    }
    TQ_GLOBAL const uint8_t *stored = tq_tag_is_slot((tq_tag)tag)
                                          ? slot_row_of(c, work->side, work->head, (int)(tag - TQ_TAG_SLOT))
                                          : tile_row_of(c, work->side, work->head, cell_to_unpack(work, place));
    TQ_UNROLL
    for (int i = 0; i < TQ_BAND; i++) {
        staged[i] = tq_float_to_half(stored_channel_of(stored, rows_are_halves(c, work->side), work->size, band, i));
    }
}

static inline void stage_band_of_key(const unpacking *work, int frame, int place, int band) {
    const tq_basis basis = basis_of(work->c, frame, work->head);
    float coded[TQ_BAND];
    decode_key_band(work->c, work->head, cell_to_unpack(work, place), frame, band, coded);
    hadamard_band(coded);
    TQ_UNROLL
    for (int i = 0; i < TQ_BAND; i++) {
        const int at = band * TQ_BAND + i;
        staged_row(work, place)[basis.order[at]] = tq_float_to_half(key_from_basis(basis, at, coded[i]));
    }
}

// Four channels of eight cells.
static inline void stage_values(const unpacking *work, int byte, int quad) {
    const call *c = work->c;
    TQ_GLOBAL const uint8_t *tile = tile_of(c, VALUES, work->head, work->tile);
    const int width = value_width(c, quad / 4);
    const codes given = load_value_byte(c, tile, work->part, byte, quad, width);
    uint32_t levels[8];
    unpack_codes(tables_of(c, width), width, &given, false, levels);
    FOR_EIGHT(i) {
        const int place = 8 * byte + i;
        const float scale = tq_scale_value(tile[token_at(work->part, place)]) * value_unit(c, quad / 4);
        const uint32_t word = signed_levels(levels[i]);
        if (has_codes(work, c->shared[place])) {
            TQ_UNROLL
            for (int k = 0; k < 4; k++) {
                staged_row(work, place)[4 * quad + k] = tq_float_to_half(signed_byte(word, k) * scale);
            }
        }
    }
}

static inline uint32_t turned_pair(const unpacking *work, int place, int pair, int shift) {
    TQ_LOCAL const uint16_t *key = staged_row(work, place);
    uint32_t halves = 0;
    TQ_ROLLED
    for (int i = 0; i < 2; i++) {
        const turning turn = turning_of(work->c, 2 * pair + i, shift, false);
        const float turned =
            turn.own * tq_half_to_float(key[2 * pair + i]) + turn.other * tq_half_to_float(key[turn.partner]);
        halves |= (uint32_t)tq_float_to_half(turned) << 16 * i;
    }
    return halves;
}

// The output has the keys of each head of the pass, and then their values.
static inline void store_staged_rows(const unpacking *work) {
    const call *c = work->c;
    const tq_gpu_pass *pass = &c->given.pass;
    const uint64_t keys_before = work->side == KEYS ? 0 : pass->heads * c->given.cache.keys.size;
    const uint64_t start = (keys_before + (uint64_t)(work->head - pass->first_head) * work->size) * pass->cells;
    const int pieces = work->size / 8;
    FOR_THREADS(item, TQ_PART * pieces) {
        const int place = item / pieces;
        const int piece = item % pieces;
        const int row = cell_to_unpack(work, place) - pass->first_cell;
        const uint32_t tag = c->shared[place];
        const int shift = work->side == KEYS && has_codes(work, tag) ? frame_of(c, (int)tag)->shift : 0;
        TQ_GLOBAL uint32_t *to = (TQ_GLOBAL uint32_t *)c->output + (start + (uint64_t)row * work->size) / 2 + 4 * piece;
        TQ_LOCAL const uint32_t *from = (TQ_LOCAL const uint32_t *)staged_row(work, place) + 4 * piece;
        if (row < 0 || row >= pass->cells) {
            continue;
        }
        if (shift == 0) {
            const four_words halves = {from[0], from[1], from[2], from[3]};
            *(TQ_GLOBAL four_words *)to = halves;
            continue;
        }
        TQ_ROLLED
        for (int i = 0; i < 4; i++) {
            to[i] = turned_pair(work, place, 4 * piece + i, shift);
        }
    }
}

static inline void run_unpack(const call *c) {
    const int number = tq_group_number() / (2 * TQ_PARTS);
    unpacking work;
    work.c = c;
    work.side = tq_group_number() / TQ_PARTS % 2;
    work.part = tq_group_number() % TQ_PARTS;
    work.head = c->given.pass.first_head + number % c->given.pass.heads;
    work.tile = c->given.pass.first_cell / TQ_TILE + number / c->given.pass.heads;
    work.size = side_of(c, work.side).size;
    find_tags(&work);
    FOR_THREADS(item, work.side == VALUES && !tiles_hold_rows(c, VALUES) ? work.size : 0) {
        stage_values(&work, item & 3, item >> 2);
    }
    FOR_THREADS(item, TQ_PART * work.size / TQ_BAND) {
        const int place = item % TQ_PART;
        const uint32_t tag = c->shared[place];
        if (!has_codes(&work, tag)) {
            stage_band_of_row(&work, tag, place, item / TQ_PART);
        } else if (work.side == KEYS) {
            stage_band_of_key(&work, (int)tag, place, item / TQ_PART);
        }
    }
    tq_barrier();
    store_staged_rows(&work);
}

// Moves the host's output from the scratch to its place. A group takes the queries of one token and cache head.
static inline void run_place(const call *c) {
    const tq_gpu_attention *attention = &c->given.attention;
    const tq_gpu_pass *pass = &c->given.pass;
    const int size = c->given.cache.values.size;
    const int rows = attention->heads / c->given.cache.heads;
    const int token = pass->slice * attention->tokens + pass->first_token + tq_group_number() / pass->heads;
    const int head = pass->first_head + tq_group_number() % pass->heads;
    TQ_GLOBAL float *output = (TQ_GLOBAL float *)c->output + ((uint64_t)token * attention->heads + head * rows) * size;
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    FOR_THREADS(i, rows * size) {
        x[i] = scratch_of(c)[tq_group_number() * rows * size + i];
    }
    tq_barrier();
    rotate_values(x, rows, size, rotated_size(c, VALUES), true);
    FOR_THREADS(i, rows * size) {
        output[i] = x[i];
    }
}
