#include "cache/recode.h"

#include "cache/fit.h"
#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/pack.h"
#include "cache/rows.h"
#include "cache/transfer.h"
#include "cache/turns.h"
#include "cache/window.h"

// A cell of a frame that is whole counts as this many of a frame that has lost some.
enum { WHOLE_WEIGHT = 64 };

// Brings a sealed cell's key back into the window, as the last slot. Other slots keep their numbers, also when these
// leave again.
static void unseal(tq_cache *cache, int cell, tq_run *run) {
    const tq_row_part part = tq_row_part_of(cache, TQ_KEYS, TQ_KEYS);
    tq_half *row = tq_passing_row(cache);
    tq_read_cells(cache, &(tq_transfer){.side = TQ_KEYS, .first_cell = cell, .count = 1, .rows = row});
    const int slot = run->slots[run->count++] = tq_window_add(cache, cell);
    tq_slot_zero_rows(cache, slot);
    for (int head = 0; head < cache->layout.heads; head++) {
        memcpy(tq_slot_row(cache, TQ_KEYS, head, slot), row + (size_t)head * part.head_stride + part.offset,
               cache->layout.keys.row_bytes);
    }
    cache->slots[slot].value_is_packed = true;
}

// Takes the frame from its slots, and adds as many of its cells to the run as fit.
static void unseal_frame(tq_cache *cache, tq_tag frame, tq_run *run) {
    for (int slot = 0; slot < cache->slot_count; slot++) {
        if (cache->slots[slot].frame == frame) {
            tq_slot_assign(cache, slot, TQ_TAG_EMPTY);
        }
    }
    for (int cell = 0; cell < cache->layout.cells && tq_frame_is_used(cache, frame) && run->count < TQ_LONGEST_RUN;
         cell++) {
        if (tq_tag_of(cache, cell) == frame) {
            unseal(cache, cell, run);
        }
    }
}

static int64_t weight_of(const tq_frame *frame) {
    return frame->users < frame->most_users ? 1 : WHOLE_WEIGHT;
}

static int64_t cost_of(const tq_frame *frame) {
    return frame->users * weight_of(frame);
}

// The cheapest two frames that share a basis and fit one run; the cheaper is first. Returns whether there are any.
static bool choose_pair(const tq_cache *cache, tq_tag pair[2]) {
    int count = 0;
    for (int frame = 1; frame < cache->frame_end; frame++) {
        const tq_frame *entry = &cache->frames[frame];
        if (entry->basis != TQ_NONE) {
            cache->ranking[count++] = (tq_ranked){(int64_t)entry->basis << 32 | entry->users, frame};
        }
    }
    tq_sort_ranking(cache, count);
    int64_t least = INT64_MAX;
    for (int i = 1; i < count; i++) {
        const tq_tag tags[2] = {(tq_tag)cache->ranking[i - 1].index, (tq_tag)cache->ranking[i].index};
        const tq_frame *smaller = &cache->frames[tags[0]];
        const tq_frame *larger = &cache->frames[tags[1]];
        const int64_t cost = cost_of(smaller) + cost_of(larger);
        if (smaller->basis == larger->basis && smaller->users + larger->users <= TQ_LONGEST_RUN && cost < least) {
            const bool swaps = cost_of(larger) < cost_of(smaller);
            pair[0] = tags[swaps];
            pair[1] = tags[!swaps];
            least = cost;
        }
    }
    return least < INT64_MAX;
}

static void merge(tq_cache *cache, const tq_tag pair[2]) {
    const int basis = cache->frames[pair[0]].basis;
    tq_run run = {};
    tq_basis_hold(cache, basis);
    unseal_frame(cache, pair[0], &run);
    if (run.count > 0 && !tq_run_join_frame(cache, &run, pair[1])) {
        unseal_frame(cache, pair[1], &run);
        tq_run_measure(cache, &run);
        tq_run_take_new_frame(cache, &run, basis);
    }
    tq_pack(cache, run.slots, run.count);
    tq_basis_release(cache, basis);
}

void tq_free_frames(tq_cache *cache, int count) {
    tq_tag pair[2];
    while (cache->layout.frames - cache->frames_in_use < count && choose_pair(cache, pair)) {
        merge(cache, pair);
    }
}

// A basis goes as a whole, and one frame that has lost cells speaks for all of them.
static int choose_basis(const tq_cache *cache, uint32_t spared) {
    tq_ranked *costs = cache->ranking; // by basis: its cells, and their weight
    for (int basis = 0; basis < cache->basis_end; basis++) {
        costs[basis] = (tq_ranked){0, WHOLE_WEIGHT};
    }
    for (int frame = 1; frame < cache->frame_end; frame++) {
        const tq_frame *entry = &cache->frames[frame];
        if (entry->basis != TQ_NONE) {
            costs[entry->basis].rank += entry->users;
            costs[entry->basis].index = (int32_t)TQ_MIN(costs[entry->basis].index, weight_of(entry));
        }
    }
    int cheapest = TQ_NONE;
    int64_t least = INT64_MAX;
    for (int basis = 0; basis < cache->basis_end; basis++) {
        const int64_t cost =
            costs[basis].rank * costs[basis].index + ((int64_t)tq_basis_is_since(cache, basis, spared) << 48);
        if (cache->bases[basis].users > 0 && cost < least) {
            cheapest = basis;
            least = cost;
        }
    }
    return cheapest;
}

static tq_tag first_frame_of(const tq_cache *cache, int basis) {
    for (int frame = 1; frame < cache->frame_end; frame++) {
        if (cache->frames[frame].basis == basis) {
            return (tq_tag)frame;
        }
    }
    return TQ_TAG_EMPTY;
}

void tq_free_a_basis(tq_cache *cache, uint32_t spared) {
    if (!tq_bases_are_short(cache)) {
        return;
    }
    const int old = choose_basis(cache, spared);
    int replacement = TQ_NONE;
    tq_basis_hold(cache, old);
    for (tq_tag frame; (frame = first_frame_of(cache, old)) != TQ_TAG_EMPTY;) {
        tq_run run = {};
        unseal_frame(cache, frame, &run);
        if (run.count == 0) {
            continue;
        }
        tq_free_frames(cache, 1);
        tq_run_measure(cache, &run);
        if (replacement == TQ_NONE) {
            replacement = tq_basis_to_replace(cache, old);
            tq_basis_hold(cache, replacement);
        }
        tq_run_take_new_frame(cache, &run, replacement);
        tq_pack(cache, run.slots, run.count);
    }
    for (int lineage = 0; lineage < cache->lineage_end; lineage++) {
        if (cache->lineages[lineage].basis == old) {
            tq_lineage_set_basis(cache, lineage, replacement);
        }
    }
    tq_basis_release(cache, replacement);
    tq_basis_release(cache, old);
}

void tq_recode_moved(tq_cache *cache, const int32_t *cells, int count, const int32_t *moves) {
    const int basis = cache->frames[tq_tag_of(cache, cells[0])].basis;
    tq_run run = {};
    tq_last_turn last = {};
    tq_basis_hold(cache, basis);
    for (int i = 0; i < count; i++) {
        unseal(cache, cells[i], &run);
        tq_turn_stored_keys(cache, cells[i], moves[cells[i]], &last);
    }
    tq_free_frames(cache, 1);
    tq_run_measure(cache, &run);
    tq_run_take_new_frame(cache, &run, basis);
    tq_pack(cache, run.slots, run.count);
    tq_basis_release(cache, basis);
}
