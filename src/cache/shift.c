// Moves cells to other positions. A sealed cell keeps its codes: its frame counts the move, and queries turn instead.
#include "cache/frames.h"
#include "cache/import.h"
#include "cache/mirror.h"
#include "cache/recode.h"
#include "cache/turns.h"
#include "cache/window.h"

#include <stdlib.h>

// What becomes of the cells of one frame that move by one distance.
typedef struct {
    int32_t move;
    int32_t movers;
    tq_tag target;
} frame_move;

static int32_t shifted(const tq_cache *cache, tq_tag frame, int32_t move) {
    return (int32_t)((uint32_t)cache->frames[frame].shift + (uint32_t)move);
}

// Frames that were fitted for slots suit the old positions only.
static void move_rows(tq_cache *cache, const int32_t *moves) {
    for (int slot = 0; slot < cache->slot_count; slot++) {
        if (moves[cache->slots[slot].cell] != 0) {
            tq_slot_assign(cache, slot, TQ_TAG_EMPTY);
        }
    }
    if (cache->mirror) {
        cache->engine->mirror->turn(cache, moves);
        return;
    }
    tq_last_turn last = {};
    for (int cell = 0; cell < cache->layout.cells; cell++) {
        if (moves[cell] != 0 && tq_key_is_halves(cache, cell)) {
            tq_turn_stored_keys(cache, cell, moves[cell], &last);
        }
    }
}

// Counts the cells of each frame that move alike, and returns how many copies of frames the shift needs.
static int plan_moves(const tq_cache *cache, const int32_t *moves, frame_move *plans) {
    int copies = 0;
    memset(plans, 0, (1 + (size_t)cache->layout.frames) * sizeof *plans);
    for (int cell = 0; cell < cache->layout.cells; cell++) {
        const tq_tag frame = moves[cell] != 0 ? tq_frame_of(cache, cell) : TQ_TAG_EMPTY;
        if (frame == TQ_TAG_EMPTY) {
            continue;
        }
        if (plans[frame].move != moves[cell]) {
            plans[frame] = (frame_move){.move = moves[cell]};
            copies++;
        }
        copies -= ++plans[frame].movers == cache->frames[frame].users;
    }
    return copies;
}

// A frame whose cells all move alike moves in place.
static void move_whole_frames(tq_cache *cache, frame_move *plans) {
    for (tq_tag frame = 1; frame < (tq_tag)cache->frame_end; frame++) {
        if (plans[frame].movers > 0 && plans[frame].movers == cache->frames[frame].users) {
            cache->frames[frame].shift = shifted(cache, frame, plans[frame].move);
            plans[frame].target = frame;
            tq_touch(cache, TQ_TABLE_FRAMES, (int)frame);
        }
    }
}

// Other movers get a copy of their frame. Returns false if there is none to spare.
static bool move_to_copy(tq_cache *cache, int cell, int32_t move, frame_move *plans) {
    const tq_tag frame = tq_frame_of(cache, cell);
    frame_move *plan = &plans[frame];
    if (plan->target != TQ_TAG_EMPTY && plan->move == move) {
        tq_cell_retag(cache, cell, plan->target);
        return true;
    }
    if (tq_frames_are_short(cache)) {
        return false;
    }
    const tq_tag copy =
        tq_frame_new(cache, cache->frames[frame].basis, shifted(cache, frame, move), tq_frame_head_of(cache, frame, 0));
    *plan = (frame_move){.move = move, .target = copy};
    tq_cell_retag(cache, cell, copy);
    tq_frame_release(cache, copy);
    return true;
}

static int basis_of_cell(const tq_cache *cache, int cell) {
    return cache->frames[tq_frame_of(cache, cell)].basis;
}

// `left` has room for every cell.
static void move_frames(tq_cache *cache, const int32_t *moves, frame_move *plans, int32_t *left) {
    int count = 0;
    // Merging some small frames costs fewer keys than coding the movers again, unless nearly every cell goes its own
    // way.
    const int copies = plan_moves(cache, moves, plans);
    if (copies > cache->layout.frames - cache->frames_in_use && copies <= cache->layout.frames / 4) {
        tq_free_frames(cache, copies);
        plan_moves(cache, moves, plans);
    }
    move_whole_frames(cache, plans);
    for (int cell = 0; cell < cache->layout.cells; cell++) {
        if (moves[cell] != 0 && tq_frame_of(cache, cell) != TQ_TAG_EMPTY &&
            !move_to_copy(cache, cell, moves[cell], plans)) {
            left[count++] = cell;
        }
    }
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < TQ_MIN(count, first + TQ_TILE) &&
               basis_of_cell(cache, left[end]) == basis_of_cell(cache, left[first])) {
            end++;
        }
        tq_recode_moved(cache, left + first, end - first, moves);
    }
    tq_scratch_discard(cache);
}

tq_status tq_cache_shift(tq_cache *cache, const int32_t *moves, const tq_positions *positions) {
    if (!cache || !moves || !positions) {
        return TQ_ERROR_ARGUMENT;
    }
    const tq_layout *layout = &cache->layout;
    const tq_positions stored = {
        .rope = {positions->rope.size, positions->rope.offset - layout->shared, positions->rope.halves},
        .frequencies = positions->frequencies,
        .gains = positions->gains ? positions->gains + layout->shared : nullptr,
    };
    frame_move *plans = malloc((1 + (size_t)layout->frames) * sizeof *plans);
    int32_t *left = malloc((size_t)layout->cells * sizeof *left);
    tq_status status = plans && left ? tq_settle(cache) : TQ_ERROR_MEMORY;
    if (status == TQ_OK) {
        status = tq_turns_remember(cache, &stored);
    }
    if (status == TQ_OK) {
        tq_import_end(cache);
        tq_window_cancel_seal(cache);
        move_rows(cache, moves);
        if (tq_has_frames(layout)) {
            move_frames(cache, moves, plans, left);
        }
        status = tq_mirror_status(cache);
    }
    free(plans);
    free(left);
    return status;
}
