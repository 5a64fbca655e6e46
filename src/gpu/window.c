// The window's rows live on the GPU. Rows that the CPU writes go there before the next launch, and never come back.
#include "cache/window.h"

#include "gpu/mirror.h"

void tq_gpu_touch_row(const tq_cache *cache, int slot, tq_side side) {
    tq_mirror *mirror = cache->mirror;
    __atomic_store_n(&mirror->slots[slot].is_unsent[side], true, __ATOMIC_RELAXED);
    atomic_store_explicit(&mirror->has_unsent_rows, true, memory_order_relaxed);
}

static bool is_wholly_unsent(const tq_gpu_slot *slot) {
    return slot->is_unsent[TQ_KEYS] && slot->is_unsent[TQ_VALUES];
}

// All moves run at once, so no slot may be the source of one and the target of another. A slot that was added since
// the last launch is wholly unsent and needs no move. All other sources lie above all targets.
void tq_gpu_remove_row(const tq_cache *cache, int slot, int last) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_slot moved = mirror->slots[last];
    if (slot != last && (moved.is_unsent[TQ_KEYS] || moved.is_unsent[TQ_VALUES])) {
        tq_slot_copy_rows(cache, slot, last);
    }
    if (is_wholly_unsent(&moved)) {
        moved.source = 0;
    } else if (moved.source == 0) {
        moved.source = 1 + last;
    }
    mirror->slots[slot] = moved;
    mirror->slots[last] = (tq_gpu_slot){};
    mirror->has_moved_rows = true;
    mirror->answers.run_count = 0;
}

static void move_rows(const tq_cache *cache, tq_gpu_launch *launch) {
    tq_mirror *mirror = cache->mirror;
    size_t count = 0;
    for (int slot = 0; slot < cache->slot_count; slot++) {
        count += mirror->slots[slot].source != 0;
    }
    if (count == 0) {
        return;
    }
    tq_gpu_move *next = tq_gpu_add_list(mirror->gpu, count * sizeof *next, &launch->arguments.list);
    for (int slot = 0; next && slot < cache->slot_count; slot++) {
        if (mirror->slots[slot].source != 0) {
            *next++ = (tq_gpu_move){slot, mirror->slots[slot].source - 1};
            mirror->slots[slot].source = 0;
        }
    }
    if (tq_mirror_require(cache, tq_gpu_send_lists(mirror->gpu, launch))) {
        const size_t groups = TQ_CEIL_DIV(cache->layout.slot_bytes / sizeof(tq_half), TQ_MOVED_HALVES);
        tq_gpu_run(mirror->gpu, launch, TQ_KERNEL_move, count * groups, 0);
    }
}

static size_t offset_of(const tq_cache *cache, int slot, tq_side side) {
    return (size_t)(tq_slot_row(cache, side, 0, slot) - cache->slot_rows);
}

static void send_bytes(const tq_cache *cache, size_t first, size_t end) {
    tq_gpu_place to = tq_mirror_place(cache, TQ_REGION_ROWS, 0);
    to.offset += first;
    tq_gpu_upload(cache->mirror->gpu, to, cache->slot_rows + first, end - first);
}

// Neighbouring sides go in one copy.
static void send_rows(const tq_cache *cache) {
    size_t first = 0;
    bool in_run = false;
    for (int slot = 0; slot < cache->slot_count; slot++) {
        for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
            bool *is_unsent = &cache->mirror->slots[slot].is_unsent[side];
            if (*is_unsent && !in_run) {
                first = offset_of(cache, slot, side);
            } else if (!*is_unsent && in_run) {
                send_bytes(cache, first, offset_of(cache, slot, side));
            }
            in_run = *is_unsent;
            *is_unsent = false;
        }
    }
    if (in_run) {
        send_bytes(cache, first, offset_of(cache, cache->slot_count, TQ_KEYS));
    }
}

void tq_gpu_update_rows(const tq_cache *cache, tq_gpu_launch launch) {
    tq_mirror *mirror = cache->mirror;
    if (mirror->has_moved_rows) {
        move_rows(cache, &launch);
        mirror->has_moved_rows = false;
    }
    if (atomic_exchange(&mirror->has_unsent_rows, false)) {
        send_rows(cache);
        mirror->answers.run_count = 0;
    }
}
