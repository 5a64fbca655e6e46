// Kernels that move rows: into the window, towards the encoder, and out again. A group takes one head of one row.
#pragma once

#include "cache/row_rules.h"
#include "gpu/kernels/unpack.h"
#include "gpu/kernels/vectors.h"

static inline tq_gpu_rows rows_of(const call *c, int side) {
    const tq_gpu_rows keys = c->given.key_rows;
    const tq_gpu_rows values = c->given.value_rows;
    return side == KEYS ? keys : values;
}

static inline tq_gpu_job job_at(const call *c, int index) {
    return LIST_AT(tq_gpu_job, c->given.list)[c->given.number + index];
}

// The caller waits before it reads the row.
static inline void read_row(const call *c, int side, int head, int row, int size, TQ_LOCAL float *x) {
    const tq_gpu_rows rows = rows_of(c, side);
    FOR_THREADS(i, size) {
        if (rows.input >= 0) {
            TQ_GLOBAL const uint8_t *start = (rows.input == 0 ? c->input4 : c->input5) + row * rows.row_bytes;
            const uint32_t place = head * rows.head_stride + rows.offset + i;
            x[i] = rows.is_half ? stored_channel(start, true, 0, (int)place) : ((TQ_GLOBAL const float *)start)[place];
        } else if (rows.input == TQ_FROM_SLOTS) {
            x[i] = stored_channel(slot_row_of(c, side, head, row), rows_are_halves(c, side), size, i);
        } else {
            x[i] = 0;
        }
    }
}

// Brings a row that has been read into the form that the window holds it in.
static inline void rotate_row(const call *c, int side, int size, TQ_LOCAL float *x) {
    tq_barrier();
    rotate_values(x, 1, 0, rows_of(c, side).input >= 0 && size > 0 ? rotated_size(c, side) : 0, false);
}

static inline void store_key_in_slot(const call *c, int head, TQ_GLOBAL uint8_t *stored, int channel, float number) {
    const bool is_labelled = channel < tq_labelled_channels(c->given.cache.shared, c->given.cache.keys.size, head);
    ((TQ_GLOBAL uint16_t *)stored)[channel] = tq_float_to_half(number) & (is_labelled ? 0xFFFE : 0xFFFF);
}

// Writes one head of a given row to its slot, if `wanted`. `x` has room for the key and the value.
static inline void write_head(const call *c, int head, int row, int slot, bool wanted, TQ_LOCAL float *x) {
    const int key_size = wanted && rows_of(c, KEYS).input != TQ_FROM_NOWHERE ? c->given.cache.keys.size : 0;
    const int value_size = wanted && rows_of(c, VALUES).input != TQ_FROM_NOWHERE ? c->given.cache.values.size : 0;
    TQ_LOCAL float *value = x + key_size;
    read_row(c, KEYS, head, row, key_size, x);
    read_row(c, VALUES, head, row, value_size, value);
    rotate_row(c, VALUES, value_size, value);
    FOR_THREADS(i, key_size) {
        store_key_in_slot(c, head, slot_row_of(c, KEYS, head, slot), i, x[i]);
    }
    store_row(value, slot_row_of(c, VALUES, head, slot), rows_are_halves(c, VALUES), value_size);
}

// The list has a slot for each given row.
static inline void run_write(const call *c) {
    const int row = tq_group_number() / c->given.cache.heads;
    write_head(c, tq_group_number() % c->given.cache.heads, row, LIST_AT(int32_t, c->given.list)[row], true,
               (TQ_LOCAL float *)c->shared);
}

// Copies whole slots. None is both read and written.
static inline void run_move(const call *c) {
    const int halves = (int)(c->given.cache.slot_bytes / sizeof(uint16_t));
    const int groups = TQ_CEIL_DIV(halves, TQ_MOVED_HALVES);
    const int first = tq_group_number() % groups * TQ_MOVED_HALVES;
    const tq_gpu_move move = LIST_AT(tq_gpu_move, c->given.list)[tq_group_number() / groups];
    FOR_THREADS(i, TQ_MIN(halves - first, (int)TQ_MOVED_HALVES)) {
        ((TQ_GLOBAL uint16_t *)slot_row_of(c, KEYS, 0, move.to))[first + i] =
            ((TQ_GLOBAL const uint16_t *)slot_row_of(c, KEYS, 0, move.from))[first + i];
    }
}

// ---- Towards the encoder ----

static inline bool job_has_side(tq_gpu_job job, int side) {
    return job.flags & (side == KEYS ? TQ_JOB_KEY : TQ_JOB_VALUE);
}

// The scratch has a column for each head of each job: a row's numbers, and then room for its codes. Keys come first.
static inline TQ_GLOBAL float *column_in_scratch(const call *c, int side, int item) {
    const int keys_before = side == KEYS ? 0 : 2 * c->given.cache.keys.size;
    return scratch_of(c) + keys_before * c->given.count * c->given.cache.heads + item;
}

// The RMS of the noise that a value gets, as in cache/repeats.c. `unlike` has a word for each band of each value that
// it is compared with. `members` is 0 for a row that gets none.
static inline float noise_for(const call *c, int index, int head, int members, TQ_LOCAL const float *x,
                              TQ_LOCAL int *unlike) {
    const tq_side_layout *values = &c->given.cache.values;
    const int bands = tq_sign_channels(values->size) / TQ_BAND;
    const tq_gpu_job job = job_at(c, index);
    FOR_THREADS(item, members * bands) {
        TQ_GLOBAL const uint8_t *own = slot_row_of(c, VALUES, head, job.row) + item % bands * TQ_BAND;
        TQ_GLOBAL const uint8_t *other =
            slot_row_of(c, VALUES, head, job_at(c, index - job.jobs_before + item / bands).row) +
            item % bands * TQ_BAND;
        int count = 0;
        TQ_UNROLL
        for (int i = 0; i < TQ_BAND; i++) {
            count += (own[i] ^ other[i]) >> 7;
        }
        unlike[item] = count;
    }
    tq_barrier();
    const float distortion = constants_of(c)->books[values->planes / tq_bands(values)].distortion;
    int copies = 0;
    for (int member = 0; member < members; member++) {
        int count = 0;
        for (int band = 0; band < bands; band++) {
            count += unlike[member * bands + band];
        }
        copies += count <= tq_most_unlike_signs(values->size, distortion);
    }
    float energy = 0;
    for (int i = 0; copies >= TQ_LEAST_COPIES && i < values->size; i++) {
        energy += x[i] * x[i];
    }
    return sqrtf(distortion * energy / (float)values->size);
}

// Stores the rows of a side whose tiles hold rows. Others go to the scratch, for the encoder.
static inline void run_prepare(const call *c) {
    const int side = tq_group_number() % 2;
    const int item = tq_group_number() / 2;
    const int head = item % c->given.cache.heads;
    const tq_gpu_job job = job_at(c, item / c->given.cache.heads);
    const int size = job_has_side(job, side) ? side_of(c, side).size : 0;
    const bool as_row = tiles_hold_rows(c, side);
    const bool in_frame = side == KEYS && !as_row && size > 0;
    const int frame = in_frame ? job.frame : 0;
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    TQ_LOCAL float *coded = x + size;
    read_row(c, side, head, job.row, size, x);
    rotate_row(c, side, size, x);
    store_row(x, tile_row_of(c, side, head, job.cell), rows_are_halves(c, side), as_row ? size : 0);
    code_key(c, basis_of(c, frame, head), x, -frame_of(c, frame)->shift, coded, in_frame ? size : 0);
    const int members = side == VALUES && !as_row && size > 0 ? job.group_jobs : 0;
    const float noise = noise_for(c, item / c->given.cache.heads, head, members, x, (TQ_LOCAL int *)coded);
    FOR_THREADS(i, as_row ? 0 : size) {
        float number = x[i];
        if (in_frame) {
            number =
                (coded[i] - stored_channel(mean_of(c, frame, head), false, size, i)) / *frame_head_of(c, frame, head);
        } else if (noise > 0) {
            number += tq_noise_at(noise, job.number, head, i);
        }
        column_in_scratch(c, side, item)[i * c->given.count * c->given.cache.heads] = number;
    }
}

// ---- Out again ----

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
static inline TQ_GLOBAL uint8_t *scales_of(const call *c, int side, int row, int head) {
    const int per_head = 2 + tq_bands(&c->given.cache.keys);
    return c->input1 + (row * c->given.cache.heads + head) * per_head + (side == KEYS ? 0 : per_head - 1);
}

// The rows of cells as f16, and their scales. A job's row is its slot, and its flags name the sides that are there.
static inline void run_export(const call *c) {
    const int side = tq_group_number() % 2;
    const int head = tq_group_number() / 2 % c->given.cache.heads;
    const int row = tq_group_number() / 2 / c->given.cache.heads;
    const tq_gpu_job job = job_at(c, row);
    const int cell = job.cell;
    const tq_tag tag = tag_of(c, cell);
    const int size = rows_of(c, side).input == TQ_FROM_NOWHERE ? 0 : side_of(c, side).size;
    const bool in_slot = job_has_side(job, side);
    const bool as_row = in_slot || tiles_hold_rows(c, side);
    const bool in_frame = size > 0 && side == KEYS && !as_row && tag != TQ_TAG_EMPTY;
    const int frame = in_frame ? (int)tag : 0;
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    decode_key(c, head, cell, frame, in_frame ? size : 0, x);
    TQ_GLOBAL const uint8_t *stored = in_slot ? slot_row_of(c, side, head, job.row) : tile_row_of(c, side, head, cell);
    FOR_THREADS(i, in_frame ? 0 : size) {
        if (as_row) {
            x[i] = stored_channel(stored, rows_are_halves(c, side), size, i);
        } else {
            x[i] = side == KEYS ? 0 : decoded_value(c, head, cell, i);
        }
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
        scales_of(c, side, row, head)[i] =
            side == KEYS ? (uint8_t)tq_key_nibble((TQ_GLOBAL const uint32_t *)tile, i, cell % TQ_TILE)
                         : tile[cell % TQ_TILE];
    }
}

// Turns f16 keys, in the window or in tiles. A job's row is its move.
static inline void run_turn(const call *c) {
    const int size = c->given.cache.keys.size;
    const int head = tq_group_number() % c->given.cache.heads;
    const tq_gpu_job job = job_at(c, tq_group_number() / c->given.cache.heads);
    const tq_tag tag = tag_of(c, job.cell);
    TQ_GLOBAL uint8_t *stored = tq_tag_is_slot(tag) ? slot_row_of(c, KEYS, head, (int)(tag - TQ_TAG_SLOT))
                                                    : tile_row_of(c, KEYS, head, job.cell);
    TQ_LOCAL float *key = (TQ_LOCAL float *)c->shared;
    FOR_THREADS(i, size) {
        key[i] = stored_channel(stored, true, size, i);
    }
    tq_barrier();
    FOR_THREADS(i, size) {
        const float turned = turned_key(c, key, i, job.row);
        if (tq_tag_is_slot(tag)) {
            store_key_in_slot(c, head, stored, i, turned);
        } else {
            ((TQ_GLOBAL uint16_t *)stored)[i] = tq_float_to_half(turned);
        }
    }
}
