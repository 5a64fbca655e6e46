// Kernels that move rows: into the window, towards the encoder, and out again. A group takes one head of one row.
#pragma once

#include "gpu/kernels/unpack.h"
#include "gpu/kernels/vectors.h"

static inline tq_gpu_rows rows_of(const call *c, int side) {
    const tq_gpu_rows keys = c->given.key_rows;
    const tq_gpu_rows values = c->given.value_rows;
    return side == KEYS ? keys : values;
}

static inline tq_gpu_job job_at(const call *c, int index) {
    return ((TQ_GLOBAL const tq_gpu_job *)(c->common + c->given.list))[index];
}

// Leaves the row in local memory as the window holds it.
static inline void load_row(const call *c, int side, int head, int row, int size, TQ_LOCAL float *x) {
    const tq_gpu_rows rows = rows_of(c, side);
    FOR_THREADS(i, size) {
        if (rows.input >= 0) {
            TQ_GLOBAL const uint8_t *start = (rows.input == 0 ? c->input0 : c->input1) + row * rows.row_bytes;
            const uint32_t place = head * rows.head_stride + rows.offset + i;
            x[i] = rows.is_half ? stored_channel(start, true, 0, (int)place) : ((TQ_GLOBAL const float *)start)[place];
        } else if (rows.input == TQ_FROM_SLOTS) {
            x[i] = stored_channel(slot_row_of(c, side, head, row), rows_are_halves(c, side), size, i);
        } else {
            x[i] = 0;
        }
    }
    tq_barrier();
    rotate_values(x, 1, 0, rows.input >= 0 ? rotated_size(c, side) : 0, false);
}

// The list has a slot for each given row.
static inline void run_write(const call *c) {
    const int side = tq_group_number() % 2;
    const int head = tq_group_number() / 2 % c->given.cache.heads;
    const int row = tq_group_number() / 2 / c->given.cache.heads;
    const int size = rows_of(c, side).input == TQ_FROM_NOWHERE ? 0 : side_of(c, side).size;
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    load_row(c, side, head, row, size, x);
    TQ_GLOBAL uint8_t *stored = slot_row_of(c, side, head, listed(c, row));
    store_row(x, stored, rows_are_halves(c, side), size);
    // Each thread changes only the numbers that it has stored itself.
    FOR_THREADS(i, side == KEYS ? tq_labelled_channels(c->given.cache.shared, size, head) : 0) {
        ((TQ_GLOBAL uint16_t *)stored)[i] &= 0xFFFE;
    }
}

// Copies the queries of the listed tokens, for policy to read.
static inline void run_gather(const call *c) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int size = c->given.cache.shared + c->given.cache.keys.size;
    const int token = listed(c, tq_group_number() / attention->heads);
    TQ_GLOBAL const float *query =
        query_at(c, token / attention->tokens, token % attention->tokens, tq_group_number() % attention->heads);
    FOR_THREADS(i, size) {
        ((TQ_GLOBAL float *)c->output)[(uint64_t)tq_group_number() * size + i] = query[i];
    }
}

// Stores the rows of a side whose tiles hold rows. Others go to scratch for the encoder, one column for each group.
static inline void run_prepare(const call *c) {
    const int side = c->given.side;
    const int size = side_of(c, side).size;
    const int head = tq_group_number() % c->given.cache.heads;
    const tq_gpu_job job = job_at(c, tq_group_number() / c->given.cache.heads);
    const bool as_row = tiles_hold_rows(c, side);
    const bool in_frame = side == KEYS && !as_row;
    const int frame = in_frame ? job.frame : 0;
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    TQ_LOCAL float *coded = x + size;
    load_row(c, side, head, job.row, size, x);
    store_row(x, tile_row_of(c, side, head, job.cell), rows_are_halves(c, side), as_row ? size : 0);
    code_key(c, basis_of(c, frame, head), x, -frame_of(c, frame)->shift, coded, in_frame ? size : 0);
    FOR_THREADS(i, as_row ? 0 : size) {
        scratch_of(c)[i * c->given.count * c->given.cache.heads + tq_group_number()] =
            in_frame
                ? (coded[i] - stored_channel(mean_of(c, frame, head), false, size, i)) / *frame_head_of(c, frame, head)
                : x[i];
    }
}

// Leaves a sealed key in `key`, as it was coded. A size of 0 does nothing.
static inline void decode_key(const call *c, int head, int cell, int frame, int size, TQ_LOCAL float *key) {
    const tq_basis basis = basis_of(c, frame, head);
    FOR_THREADS(band, size / TQ_BAND) {
        float coded[TQ_BAND];
        decode_key_band(c, head, cell, frame, band, coded);
        hadamard_band(coded);
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            const int place = band * TQ_BAND + i;
            key[basis.order[place]] = key_from_basis(basis, place, coded[i]);
        }
    }
}

// A key's nibbles, or a value's scale byte, among the scales that go with a transfer.
static inline TQ_GLOBAL uint8_t *scales_of(const call *c, int row, int head) {
    const int per_head = 2 + tq_bands(&c->given.cache.keys);
    return c->input1 + (row * c->given.cache.heads + head) * per_head + (c->given.side == KEYS ? 0 : per_head - 1);
}

// The rows of consecutive cells as f16, and their scales. Keys in the window are passed over.
static inline void run_export(const call *c) {
    const int side = c->given.side;
    const int head = tq_group_number() % c->given.cache.heads;
    const int row = tq_group_number() / c->given.cache.heads;
    const int cell = c->given.number + row;
    const tq_tag tag = tag_of(c, cell);
    const int size = side == KEYS && tq_tag_is_slot(tag) ? 0 : side_of(c, side).size;
    const bool as_row = tiles_hold_rows(c, side);
    const bool in_frame = size > 0 && side == KEYS && !as_row && tag != TQ_TAG_EMPTY;
    const int frame = in_frame ? (int)tag : 0;
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    decode_key(c, head, cell, frame, in_frame ? size : 0, x);
    FOR_THREADS(i, in_frame ? 0 : size) {
        x[i] = as_row         ? stored_channel(tile_row_of(c, side, head, cell), rows_are_halves(c, side), size, i)
               : side == KEYS ? 0
                              : decoded_value(c, head, cell, i);
    }
    tq_barrier();
    rotate_values(x, 1, 0, size > 0 ? rotated_size(c, side) : 0, true);

    const tq_gpu_rows rows = rows_of(c, side);
    TQ_GLOBAL uint16_t *halves = (TQ_GLOBAL uint16_t *)(c->output + row * rows.row_bytes);
    FOR_THREADS(i, size) {
        halves[head * rows.head_stride + rows.offset + i] =
            tq_float_to_half(turned_key(c, x, i, in_frame ? frame_of(c, frame)->shift : 0));
    }
    TQ_GLOBAL const uint8_t *tile = tile_of(c, side, head, cell / TQ_TILE);
    FOR_THREADS(i, as_row || size == 0 ? 0 : side == KEYS ? 1 + size / TQ_BAND : 1) {
        scales_of(c, row, head)[i] = side == KEYS
                                         ? (uint8_t)tq_key_nibble((TQ_GLOBAL const uint32_t *)tile, i, cell % TQ_TILE)
                                         : tile[cell % TQ_TILE];
    }
}

// Turns sealed f16 keys. A job's row is its move.
static inline void run_turn(const call *c) {
    const int size = c->given.cache.keys.size;
    const tq_gpu_job job = job_at(c, tq_group_number() / c->given.cache.heads);
    TQ_GLOBAL uint8_t *stored = tile_row_of(c, KEYS, tq_group_number() % c->given.cache.heads, job.cell);
    TQ_LOCAL float *key = (TQ_LOCAL float *)c->shared;
    FOR_THREADS(i, size) {
        key[i] = stored_channel(stored, true, size, i);
    }
    tq_barrier();
    FOR_THREADS(i, size) {
        ((TQ_GLOBAL uint16_t *)stored)[i] = tq_float_to_half(turned_key(c, key, i, job.row));
    }
}
