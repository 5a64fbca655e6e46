// The state of a group that attends. It has a few queries of one cache head, called rows, and one split of the cells:
// some tiles, or some of the window's slots. It takes them in rounds of up to TQ_MOST_PARTS parts of 32 cells. A cell's
// place in its part is its bit in the value planes.
#pragma once

#include "gpu/kernels/unpack.h"
#include "gpu/kernels/vectors.h"

#define WORDS(name) (s->c->shared + s->locals.name)
#define FLOATS(name) ((TQ_LOCAL float *)WORDS(name))
#define FOR_ROWS(row) TQ_UNROLL for (int row = 0; row < s->rows; row++) // NOLINT(bugprone-macro-parentheses)
#define FOR_EIGHT(i) TQ_UNROLL for (int i = 0; i < 8; i++)              // NOLINT(bugprone-macro-parentheses)

// A frame is offered for scoring by its number, with UNDOTTED if the codes of the cell that offers it are not scored
// yet.
#define UNDOTTED 0x40000000U
#define NO_OFFER 0xFFFFFFFFU

enum { CACHE_LINE = 128, TILE_LANES = 16 };

// The same in all threads.
typedef struct {
    const call *c;
    tq_gpu_locals locals;
    int rows; // a constant; those past the last query repeat it
    int slice;
    int head;
    int first_row;
    int last_row;
    int size;  // of a query
    int basis; // and shift, that the queries are coded for
    int shift;
    bool in_window;
    int first; // of the round: a tile, or an index in the list of seen slots
    int end;   // of the split, likewise
    int parts;
    int band_shares;  // threads that score the same cells, each into a copy of the scores; more than 1 in a short round
    int rounds_added; // to the result so far; rounds in which no cell is seen are passed over
} state;

static inline int group_of(const state *s) {
    return s->c->given.attention.group;
}

static inline int query_head_of(const state *s, int row) {
    return s->head * group_of(s) + TQ_MIN(s->first_row + row, s->last_row) % group_of(s);
}

static inline int token_of(const state *s, int row) {
    return TQ_MIN(s->first_row + row, s->last_row) / group_of(s);
}

// `chunk` is counted within the launch.
static inline state state_of_chunk(const call *c, int chunk) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int context = (attention->first_chunk + chunk) / attention->chunks;
    state s;
    s.c = c;
    s.slice = context / c->given.cache.heads;
    s.head = context % c->given.cache.heads;
    s.first_row = (attention->first_chunk + chunk) % attention->chunks * attention->chunk_rows;
    s.last_row = attention->tokens * group_of(&s) - 1;
    s.size = c->given.cache.shared + c->given.cache.keys.size;
    s.rows = s.shift = s.first = s.end = s.parts = 0;
    s.basis = TQ_NONE;
    s.band_shares = 1;
    s.rounds_added = 0;
    s.in_window = false;
    return s;
}

// What a group of attention leaves for one of its rows. The groups of a chunk's splits are neighbours.
static inline TQ_GLOBAL float *partial_of(const call *c, int group, int row) {
    return scratch_of(c) + (group * c->given.attention.chunk_rows + row) * tq_gpu_partial_floats(&c->given.cache);
}

static inline int span_edge(const call *c, int slice, int which) {
    return ((TQ_GLOBAL const int32_t *)c->input1)[2 * slice + which];
}

static inline int window_edge(const state *s, int which) {
    const call *c = s->c;
    return LIST_AT(int32_t, c->given.attention.window_edges)[2 * s->slice + which];
}

// Places past the split's end repeat its last slot, so that they can be read.
static inline tq_gpu_seen_slot seen_slot_at(const state *s, int part, int place) {
    const call *c = s->c;
    return LIST_AT(tq_gpu_seen_slot,
                   c->given.attention.seen_slots)[TQ_MIN(s->first + part * TQ_PART + place, s->end - 1)];
}

static inline int tile_of_part(const state *s, int part) {
    return s->first + (part >> 2);
}

static inline int sealed_cell_at(const state *s, int part, int place) {
    return tile_of_part(s, part) * TQ_TILE + token_at(part & 3, place);
}

// The place of a query's first bit or bias in the mask, counted in tiles.
static inline uint64_t mask_row_of(const state *s, int row) {
    const tq_gpu_attention *attention = &s->c->given.attention;
    return (uint64_t)(s->slice * attention->tokens + (int)WORDS(row_tokens)[row]) * attention->mask_tiles;
}

static inline TQ_GLOBAL const uint8_t *mask_bits_of(const state *s, int row) {
    return s->c->input1 + s->c->given.attention.mask_bits + mask_row_of(s, row) * (TQ_TILE / 8);
}

static inline int column_of(const state *s, int cell) {
    return cell - span_edge(s->c, s->slice, 0) * TQ_TILE;
}

static inline TQ_LOCAL float *scores_of(const state *s, int part, int row) {
    return FLOATS(scores) + (part * s->rows + row) * TQ_PART_STRIDE;
}

// The places of a part that some row sees.
static inline uint32_t seen_by_any(const state *s, int part) {
    uint32_t seen = 0;
    FOR_ROWS(row) {
        seen |= WORDS(seen)[part * s->rows + row];
    }
    return seen;
}

// For a side that is held as rows.
static inline TQ_GLOBAL const uint8_t *row_at(const state *s, int side, int part, int place) {
    return s->in_window ? slot_row_of(s->c, side, s->head, seen_slot_at(s, part, place).slot)
                        : tile_row_of(s->c, side, s->head, sealed_cell_at(s, part, place));
}

// Offers a cell's frame for the next pass. Each entry keeps its least offer, so frames whose codes are scored go first.
static inline void offer_frame(const state *s, int table, uint32_t pending, uint32_t *offered) {
    if (pending != NO_OFFER && pending != *offered) {
        tq_atomic_min(WORDS(frames) + table * TQ_FRAME_ENTRIES + pending % TQ_FRAME_ENTRIES, pending);
        *offered = pending;
    }
}

// Sets, for each row, a bit for each of eight places from `place` on that it sees.
static inline void look_at_slots(const state *s, int part, int place, uint32_t *seen) {
    FOR_EIGHT(i) {
        const tq_gpu_seen_slot entry = seen_slot_at(s, part, place + i);
        const uint32_t exists = s->first + part * TQ_PART + place + i < s->end;
        const uint32_t column = (uint32_t)column_of(s, entry.cell);
        tq_prefetch(slot_row_of(s->c, KEYS, s->head, entry.slot));
        tq_prefetch(slot_row_of(s->c, VALUES, s->head, entry.slot));
        FOR_ROWS(row) {
            seen[row] |= (mask_bits_of(s, row)[column / 8] >> column % 8 & exists) << i;
        }
    }
}

static inline void look_at_sealed_cells(const state *s, int part, int place, uint32_t *seen) {
    const int first_cell = sealed_cell_at(s, part, place);
    tq_tag tags[8];
    uint32_t sealed = 0;
    uint32_t any = 0;
    uint32_t offered = NO_OFFER;
    FOR_EIGHT(i) {
        tags[i] = tag_of(s->c, first_cell + i);
        sealed |= (uint32_t)!tq_tag_is_slot(tags[i]) << i;
    }
    FOR_ROWS(row) {
        seen[row] = mask_bits_of(s, row)[column_of(s, first_cell) >> 3] & sealed;
        any |= seen[row];
    }
    FOR_EIGHT(i) {
        if (any >> i & 1 && tags[i] != TQ_TAG_EMPTY && s->c->given.cache.keys.format != TQ_HALVES) {
            offer_frame(s, 0, tags[i] | UNDOTTED, &offered);
        }
    }
    // The items of a tile ask for its first codes, which then arrive while the queries are being coded. Later ones are
    // asked for a turn ahead, since all that the GPU's groups have before them may not fit in its cache.
    const bool takes_all = s->band_shares > 2;
    const uint32_t first_line = (uint32_t)(4 * (part & 3) + place / 8) * CACHE_LINE;
    TQ_UNROLL
    for (int side = KEYS; side <= VALUES; side++) {
        uint32_t bytes = side_of(s->c, side).tile_bytes;
        if (!takes_all && side == KEYS) {
            bytes = TQ_MIN(bytes, (uint32_t)s->band_shares * TILE_LANES * CACHE_LINE);
        } else if (!takes_all && part >= TQ_PARTS) {
            bytes = TQ_TILE; // the scales
        }
        TQ_ROLLED
        for (uint32_t at = first_line; any && at < bytes; at += TILE_LANES * CACHE_LINE) {
            tq_prefetch(tile_of(s->c, side, s->head, tile_of_part(s, part)) + at);
        }
    }
}

// Notes which rows see each cell of the round, and clears the scores. Returns whether any sees any. Rounds take turns
// at two flags, since a thread may start the next before all have read this one's.
static inline bool look_at_round(const state *s, int flag) {
    TQ_LOCAL uint32_t *visible = s->c->shared + flag;
    FOR_THREADS(item, 4 * s->parts) {
        const int part = item >> 2;
        const int byte = item & 3;
        uint32_t seen[TQ_MOST_GROUP_ROWS] = {0};
        uint32_t any = 0;
        if (s->in_window) {
            look_at_slots(s, part, 8 * byte, seen);
        } else {
            look_at_sealed_cells(s, part, 8 * byte, seen);
        }
        FOR_ROWS(row) {
            ((TQ_LOCAL uint8_t *)(WORDS(seen) + part * s->rows + row))[byte] = (uint8_t)seen[row];
            any |= seen[row];
        }
        if (any) {
            *visible = (uint32_t)s->first + 1;
        }
    }
    FOR_THREADS(item, 4 * s->parts * s->band_shares) {
        const four_floats zeros = {0, 0, 0, 0};
        FOR_ROWS(row) {
            TQ_LOCAL four_floats *scores = (TQ_LOCAL four_floats *)scores_of(s, item >> 2, row) + 2 * (item & 3);
            scores[0] = zeros;
            scores[1] = zeros;
        }
        WORDS(pending)[item] = ~0U;
    }
    tq_barrier();
    return *visible == (uint32_t)s->first + 1;
}
