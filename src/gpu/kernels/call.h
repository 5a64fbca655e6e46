// A kernel's view of its launch: the buffers, and the parts of a cache in them. Work is shared out in loops over the
// threads of a group, so a group may have any size.
#pragma once

#include "codec/basis_view.h"
#include "gpu/arguments.h"

// These loops mostly run once, and unrolling one would cost a division for its count. A compiler that knew the first
// item to be constant would keep all that follows from it in registers, through every round of attention.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FOR_THREADS(item, count) TQ_ROLLED for (int item = tq_opaque(tq_thread()); item < (count); item += tq_threads())

// PoCL copies all the code that follows a barrier which may be skipped, and then takes hours. So loops with barriers
// run at least once, and a step with nothing to do is skipped only elsewhere. Running it anyway must do no harm.
#ifdef TQ_NO_SKIPPED_BARRIERS
#define MAY_SKIP(condition) false
#else
#define MAY_SKIP(condition) (condition)
#endif

enum { KEYS, VALUES };

typedef struct {
    TQ_GLOBAL uint8_t *keys;
    TQ_GLOBAL uint8_t *values;
    TQ_GLOBAL uint8_t *tables;
    TQ_GLOBAL uint8_t *common;
    TQ_GLOBAL uint8_t *input0;
    TQ_GLOBAL uint8_t *input1;
    TQ_GLOBAL uint8_t *input2;
    TQ_GLOBAL uint8_t *input3;
    TQ_GLOBAL uint8_t *input4;
    TQ_GLOBAL uint8_t *input5;
    TQ_GLOBAL uint8_t *output;
    TQ_LOCAL uint32_t *shared;
    tq_gpu_arguments given;
} call;

// One wide load.
typedef struct __attribute__((aligned(16))) {
    uint32_t a, b, c, d;
} four_words;

typedef struct __attribute__((aligned(16))) {
    float a, b, c, d;
} four_floats;

static inline four_floats added(four_floats sum, four_floats more, float factor) {
    const four_floats result = {sum.a + more.a * factor, sum.b + more.b * factor, sum.c + more.c * factor,
                                sum.d + more.d * factor};
    return result;
}

static inline four_words eight_halves(const float *x, float factor) {
    uint32_t pairs[4];
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        pairs[i] = tq_float_to_half(x[2 * i] * factor) | (uint32_t)tq_float_to_half(x[2 * i + 1] * factor) << 16;
    }
    const four_words halves = {pairs[0], pairs[1], pairs[2], pairs[3]};
    return halves;
}

static inline uint32_t word_of(four_words words, int index) {
    return index == 0 ? words.a : index == 1 ? words.b : index == 2 ? words.c : words.d;
}

static inline TQ_GLOBAL const tq_gpu_constants *constants_of(const call *c) {
    return (TQ_GLOBAL const tq_gpu_constants *)c->common;
}

static inline TQ_GLOBAL float *scratch_of(const call *c) {
    return (TQ_GLOBAL float *)(c->common + TQ_SCRATCH_START);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LIST_AT(type, offset) ((TQ_GLOBAL const type *)(c->input3 + (offset)))

static inline TQ_GLOBAL const float *query_at(const call *c, int slice, int token, int head) {
    const tq_gpu_attention *attention = &c->given.attention;
    return (TQ_GLOBAL const float *)c->input0 + slice * attention->slice_stride + token * attention->token_stride +
           head * attention->head_stride;
}

static inline tq_side_layout side_of(const call *c, int side) {
    const tq_side_layout keys = c->given.cache.keys;
    const tq_side_layout values = c->given.cache.values;
    return side == KEYS ? keys : values;
}

static inline tq_tag tag_of(const call *c, int cell) {
    return tq_stored_tag(c->tables + c->given.cache.tags, c->given.cache.tag_bytes, cell);
}

static inline TQ_GLOBAL uint8_t *tile_of(const call *c, int side, int head, int tile) {
    const uint64_t index = (uint64_t)head * c->given.cache.tiles + tile;
    return (side == KEYS ? c->keys : c->values) + index * side_of(c, side).tile_bytes;
}

static inline TQ_GLOBAL uint8_t *tile_row_of(const call *c, int side, int head, int cell) {
    return tile_of(c, side, head, cell / TQ_TILE) + cell % TQ_TILE * side_of(c, side).row_bytes;
}

static inline TQ_GLOBAL uint8_t *slot_row_of(const call *c, int side, int head, int slot) {
    const tq_gpu_cache *cache = &c->given.cache;
    const uint32_t keys_before = side == KEYS ? 0 : cache->heads * cache->keys.row_bytes;
    return c->tables + cache->slot_rows + (uint64_t)slot * cache->slot_bytes + keys_before +
           head * side_of(c, side).row_bytes;
}

static inline bool rows_are_halves(const call *c, int side) {
    return side == KEYS || c->given.cache.values.format == TQ_HALVES;
}

static inline bool tiles_hold_rows(const call *c, int side) {
    return side_of(c, side).format == TQ_HALVES || (side == VALUES && side_of(c, side).format == TQ_BYTES);
}

static inline TQ_GLOBAL const tq_frame *frame_of(const call *c, int frame) {
    return (TQ_GLOBAL const tq_frame *)(c->tables + c->given.cache.frames) + frame;
}

// The gain, which the mean follows as a row of bytes.
static inline TQ_GLOBAL float *frame_head_of(const call *c, int frame, int head) {
    const tq_gpu_cache *cache = &c->given.cache;
    return (TQ_GLOBAL float *)(c->tables + cache->frame_data + (uint64_t)frame * cache->frame_bytes +
                               head * cache->frame_head_bytes);
}

static inline TQ_GLOBAL uint8_t *mean_of(const call *c, int frame, int head) {
    return (TQ_GLOBAL uint8_t *)(frame_head_of(c, frame, head) + 1);
}

static inline tq_basis basis_of(const call *c, int frame, int head) {
    const tq_gpu_cache *cache = &c->given.cache;
    const uint64_t start = cache->bases + (uint64_t)frame_of(c, frame)->basis * cache->basis_bytes;
    return tq_basis_view(c->tables + start + head * cache->basis_head_bytes, cache->keys.size);
}

static inline float value_unit(const call *c, int band) {
    return band < c->given.cache.wide_bands ? c->given.cache.wide_unit : 1.0F;
}
