// The parts of the rig that reach past the public API.
#include "cache/transfer.h"
#include "gpu/direct.h"
#include "rig.h"

#include <stdlib.h>

static tq_gpu_place put_on_gpu(tq_gpu *gpu, tq_gpu_array *array, const void *data, size_t bytes) {
    enum { OFFSET = 64 };
    assert_true(tq_gpu_fit(gpu, array, OFFSET + bytes));
    tq_gpu_upload(gpu, (tq_gpu_place){array->memory, OFFSET}, data, bytes);
    return (tq_gpu_place){array->memory, OFFSET};
}

void step_directly(rig *host, const int32_t *cells) {
    tq_gpu *gpu = tq_gpu_of(host->cache->engine);
    const size_t tokens = (size_t)host->tokens;
    const size_t output_bytes = rig_output_size(host) * sizeof(float);
    tq_gpu_array arrays[5] = {};
    tq_direct_step step = {
        .cells = cells, .count = host->tokens, .claims = true, .attention = &host->attention, .observes = true};
    tq_gpu_enter(gpu);
    for (tq_side side = TQ_KEYS; side <= last_side(host); side++) {
        const size_t bytes = row_size(host, side) * sizeof(float);
        uint8_t *rows = fresh(nullptr, tokens, bytes);
        for (size_t token = 0; token < tokens; token++) {
            memcpy(rows + token * bytes, exact_row(host, side, cells[token]), bytes);
        }
        step.rows[side] = (tq_direct_rows){put_on_gpu(gpu, &arrays[side], rows, tokens * bytes), bytes, false};
        free(rows);
    }
    step.queries = put_on_gpu(gpu, &arrays[2], host->queries, tokens * host->attention.token_stride * sizeof(float));
    step.sinks = put_on_gpu(gpu, &arrays[3], host->sinks, sizeof host->sinks);
    step.output = put_on_gpu(gpu, &arrays[4], host->output, output_bytes);
    const tq_status status = tq_direct_run(host->cache, &step, (tq_handover){});
    tq_gpu_download(gpu, host->output, step.output, output_bytes);
    for (int i = 0; i < COUNT(arrays); i++) {
        tq_gpu_release(gpu, &arrays[i]);
    }
    tq_gpu_leave(gpu);
    assert_ok(status);
}

tq_half *rig_decode(rig *host, tq_side side, int cells) {
    tq_cache *cache = host->cache;
    tq_half *rows = fresh(nullptr, (size_t)cells * row_size(host, side), sizeof *rows);
    const tq_transfer all = {.side = side, .count = cells, .rows = rows};
    assert_ok(tq_settle(cache));
    for (int first = 0; first < cells; first += TQ_TRANSFER_CELLS) {
        const tq_transfer part = tq_transfer_window(cache, &all, first, TQ_TRANSFER_CELLS);
        tq_read_cells(cache, &part);
    }
    return rows;
}

int rig_window_cells(const rig *host, int sequence) {
    int count = 0;
    assert_ok(tq_settle(host->cache));
    for (int slot = 0; slot < host->cache->slot_count; slot++) {
        count += (int)(host->members[host->cache->slots[slot].cell] >> sequence & 1);
    }
    return count;
}

static void check_pools(const tq_cache *cache, const int *frame_users) {
    int *basis_users = fresh(nullptr, (size_t)cache->basis_end, sizeof(int));
    int frames = 0;
    int bases = 0;
    for (int frame = 1; frame < cache->frame_end; frame++) {
        const tq_frame *entry = &cache->frames[frame];
        assert_int_equal(entry->users, frame_users[frame]);
        assert_int_equal(entry->basis != TQ_NONE, entry->users > 0);
        frames += entry->users > 0;
        basis_users[entry->basis == TQ_NONE ? cache->basis_end : entry->basis]++;
    }
    for (int lineage = 0; lineage < cache->lineage_end; lineage++) {
        basis_users[cache->lineages[lineage].basis == TQ_NONE ? cache->basis_end : cache->lineages[lineage].basis]++;
    }
    for (int basis = 0; basis < cache->basis_end; basis++) {
        assert_int_equal(cache->bases[basis].users, basis_users[basis]);
        bases += basis_users[basis] > 0;
    }
    assert_int_equal(cache->frames_in_use, frames);
    assert_int_equal(cache->basis_count, bases);
    assert_in_range(frames, 0, cache->layout.frames);
    assert_in_range(bases, 0, TQ_MAX(cache->layout.bases - 1, 0));
    free(basis_users);
}

void check_bookkeeping(const tq_cache *cache) {
    int *frame_users = fresh(nullptr, 1 + (size_t)cache->layout.frames, sizeof(int));
    int slots = 0;
    for (int slot = cache->oldest, older = TQ_NONE; slot != TQ_NONE; older = slot, slot = cache->slots[slot].newer) {
        assert_true(slot < cache->slot_count && slots++ < cache->slot_count);
        assert_int_equal(cache->slots[slot].older, older);
        assert_int_equal(tq_slot_of(cache, cache->slots[slot].cell), slot);
        frame_users[cache->slots[slot].frame]++;
    }
    assert_int_equal(slots, cache->slot_count);
    for (int cell = 0; cell < cache->layout.cells; cell++) {
        slots -= tq_slot_of(cache, cell) != TQ_NONE;
        frame_users[tq_frame_of(cache, cell)]++;
    }
    assert_int_equal(slots, 0);
    check_pools(cache, frame_users);
    free(frame_users);
}
