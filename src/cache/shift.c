// Moves cells to other positions. A sealed cell keeps its codes: its frame counts the move, and queries turn instead.
#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/mirror.h"
#include "cache/rows.h"
#include "cache/transfer.h"
#include "cache/window.h"

#include <stdlib.h>

// Where the cells of one frame go when they move by one distance.
typedef struct {
    int32_t move;
    int32_t movers; // cells of the frame that move so
    tq_tag target;
} frame_move;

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

static tq_status remember_positions(tq_cache *cache, const tq_positions *positions) {
    tq_layout *layout = &cache->layout;
    const float *gains = positions->gains;
    const tq_rope rope = {positions->rope.size, positions->rope.offset - layout->shared, positions->rope.halves};
    bool valid = positions->frequencies && tq_rope_fits(rope, layout->keys.size);
    for (int i = 0; gains && i < layout->keys.size; i++) {
        valid &= isnormal(gains[layout->shared + i]);
    }
    if (!valid) {
        return TQ_ERROR_ARGUMENT;
    }
    const size_t pairs = (size_t)rope.size / 2;
    float *factors = realloc(cache->frequencies, (pairs + (size_t)layout->keys.size) * sizeof *factors);
    if (!factors) {
        return TQ_ERROR_MEMORY;
    }
    memcpy(factors, positions->frequencies, pairs * sizeof *factors);
    for (int i = 0; i < layout->keys.size; i++) {
        factors[pairs + (size_t)i] = gains ? gains[layout->shared + i] : 1;
    }
    cache->frequencies = factors;
    layout->rope = rope;
    tq_touch(cache, TQ_TABLE_TURNS, 0);
    return TQ_OK;
}

// The turn of the last move, since neighbouring cells nearly always move alike.
typedef struct {
    int32_t move;
    tq_turn turn;
} last_turn;

static void turn_stored_keys(tq_cache *cache, int cell, int32_t move, last_turn *last) {
    const tq_tag tag = cache->tags[cell];
    if (tq_tag_is_slot(tag)) {
        tq_touch(cache, TQ_TABLE_SLOT_ROWS, tag - TQ_TAG_SLOT);
    } else if (cache->mirror) {
        return;
    }
    if (last->move != move) {
        last->move = move;
        tq_turn_for(cache, move, &last->turn);
    }
    for (int head = 0; head < cache->layout.heads; head++) {
        uint8_t *stored = tq_tag_is_slot(tag) ? tq_slot_row(cache, TQ_KEYS, head, tag - TQ_TAG_SLOT)
                                              : tq_tile_row(cache, TQ_KEYS, head, cell);
        float key[TQ_MAX_HEAD_SIZE];
        tq_row_load(cache, TQ_KEYS, stored, key);
        tq_turn_key(cache, &last->turn, key);
        tq_row_store(cache, TQ_KEYS, key, stored);
    }
}

// A frame whose cells all move alike, and that no import will look for, moves in place. Other movers get a copy.
static tq_tag moved_frame(tq_cache *cache, tq_tag frame, int32_t move, frame_move *plan) {
    if (plan->target != TQ_TAG_EMPTY && plan->move == move) {
        return plan->target;
    }
    const bool in_place =
        plan->move == move && plan->movers == cache->frames[frame].users && !cache->frames[frame].check;
    *plan = (frame_move){.move = move, .target = in_place ? frame : tq_frame_copy(cache, frame)};
    if (plan->target != TQ_TAG_EMPTY) {
        cache->frames[plan->target].shift = (int32_t)((uint32_t)cache->frames[plan->target].shift + (uint32_t)move);
        tq_touch(cache, TQ_TABLE_FRAMES, plan->target);
    }
    return plan->target;
}

static bool is_under_frame(const tq_cache *cache, int cell) {
    return tq_has_frames(&cache->layout) && cache->tags[cell] != TQ_TAG_EMPTY && !tq_tag_is_slot(cache->tags[cell]);
}

static void move_cells(tq_cache *cache, const int32_t *moves, frame_move *plans) {
    last_turn last = {0};
    int unsealed = TQ_NONE;
    for (int cell = 0; cell < cache->layout.cells; cell++) {
        if (moves[cell] == 0 || cache->tags[cell] == TQ_TAG_EMPTY) {
            continue;
        }
        if (is_under_frame(cache, cell)) {
            const tq_tag target = moved_frame(cache, cache->tags[cell], moves[cell], &plans[cache->tags[cell]]);
            if (target != TQ_TAG_EMPTY) {
                tq_cell_retag(cache, cell, target);
                continue;
            }
            // With no frame to spare, the cell is coded once more.
            unsealed = unsealed != TQ_NONE ? unsealed : tq_lineage_unattributed(cache);
            tq_lineage_join(cache, tq_unseal(cache, cell), unsealed);
        }
        turn_stored_keys(cache, cell, moves[cell], &last);
    }
    if (cache->mirror && !tq_has_frames(&cache->layout)) {
        cache->engine->mirror->turn(cache, moves);
    }
}

tq_status tq_cache_shift(tq_cache *cache, const int32_t *moves, const tq_positions *positions) {
    if (!cache || !moves || !positions) {
        return TQ_ERROR_ARGUMENT;
    }
    tq_settle(cache, true);
    frame_move *plans = calloc((size_t)cache->frame_capacity, sizeof *plans);
    tq_status status = plans ? remember_positions(cache, positions) : TQ_ERROR_MEMORY;
    int copies = 0;
    int movers = 0;
    for (int cell = 0; status == TQ_OK && cell < cache->layout.cells; cell++) {
        if (moves[cell] != 0 && is_under_frame(cache, cell)) {
            frame_move *plan = &plans[cache->tags[cell]];
            const bool alike = plan->move == moves[cell];
            *plan = (frame_move){.move = moves[cell], .movers = alike ? plan->movers + 1 : 1};
            copies += !alike;
            movers++;
        }
    }
    if (status == TQ_OK && copies >= cache->frame_capacity - cache->frames_in_use &&
        !tq_window_has_room(cache, movers)) {
        status = TQ_ERROR_LIMIT;
    }
    if (status == TQ_OK) {
        // Frames that were fitted for slots suit the old positions only.
        tq_window_cancel_seal(cache);
        for (int slot = 0; slot < cache->slot_count; slot++) {
            if (moves[cache->slots[slot].cell] != 0) {
                tq_slot_unassign(cache, slot);
            }
        }
        move_cells(cache, moves, plans);
    }
    free(plans);
    return status == TQ_OK ? tq_mirror_status(cache) : status;
}
