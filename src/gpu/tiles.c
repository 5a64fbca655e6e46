// Launches the kernels that fill, read and turn a cache's tiles.
#include "cache/rows.h"
#include "gpu/mirror.h"

enum { MOST_JOBS = TQ_TRANSFER_CELLS };

typedef struct {
    int count;
    tq_gpu_job jobs[MOST_JOBS];
} job_list;

// In as many launches as the scratch needs.
static void pack(const tq_cache *cache, tq_gpu_launch *launch, tq_side side, const job_list *list) {
    tq_gpu *gpu = cache->mirror->gpu;
    const size_t size = (size_t)tq_side_of(cache, side)->size;
    const size_t heads = (size_t)cache->layout.heads;
    const int most = size ? (int)(TQ_GPU_SCRATCH_BYTES / (heads * size * 2 * sizeof(float))) : 0;
    launch->arguments.side = (int32_t)side;
    for (int first = 0; size > 0 && first < list->count; first += most) {
        const size_t count = (size_t)TQ_MIN(list->count - first, most);
        launch->arguments.list = tq_gpu_send_list(gpu, list->jobs + first, count * sizeof *list->jobs);
        launch->arguments.count = (int32_t)count;
        tq_gpu_run(gpu, launch, TQ_KERNEL_prepare, count * heads, 2 * size);
        if (!tq_tiles_hold_rows(cache, side)) {
            tq_gpu_run(gpu, launch, TQ_KERNEL_encode, TQ_CEIL_DIV(count * heads, (size_t)gpu->group_size), 0);
        }
    }
}

void tq_gpu_pack(const tq_cache *cache, const int32_t *slots, int count) {
    tq_gpu_launch launch;
    const bool ready = tq_mirror_begin(cache, &launch);
    launch.arguments.key_rows.input = launch.arguments.value_rows.input = TQ_FROM_SLOTS;
    for (tq_side side = TQ_KEYS; ready && side <= TQ_VALUES; side++) {
        for (int i = 0; i < count;) {
            job_list list;
            for (list.count = 0; list.count < MOST_JOBS && i < count; i++) {
                const tq_slot *entry = &cache->slots[slots[i]];
                list.jobs[list.count] = (tq_gpu_job){entry->cell, slots[i], (int32_t)entry->frame, false};
                list.count += tq_slot_needs_packing(entry, side);
            }
            pack(cache, &launch, side, &list);
        }
    }
    tq_gpu_leave(cache->mirror->gpu);
}

static size_t row_bytes_of(const tq_cache *cache, const tq_transfer *transfer) {
    return tq_row_length(cache, transfer->side) * sizeof(tq_half);
}

static size_t scale_bytes_of(const tq_cache *cache, const tq_transfer *transfer) {
    return (size_t)transfer->count * (size_t)cache->layout.heads * tq_scales_per_head(cache);
}

// Returns false if the stored side is not in the rows.
static bool describe_rows(const tq_cache *cache, const tq_transfer *transfer, tq_side stored, tq_gpu_launch *launch) {
    const tq_row_part part = tq_row_part_of(cache, transfer->side, stored);
    launch->arguments.side = (int32_t)stored;
    launch->arguments.key_rows = launch->arguments.value_rows = (tq_gpu_rows){
        .row_bytes = row_bytes_of(cache, transfer),
        .is_half = true,
        .offset = (uint32_t)part.offset,
        .head_stride = (uint32_t)part.head_stride,
    };
    return part.size > 0;
}

void tq_gpu_read(const tq_cache *cache, const tq_transfer *transfer) {
    tq_gpu *gpu = cache->mirror->gpu;
    const size_t bytes = (size_t)transfer->count * row_bytes_of(cache, transfer);
    tq_gpu_launch launch;
    tq_mirror_collect_rows(cache);
    if (tq_mirror_begin(cache, &launch) &&
        tq_mirror_require(cache, tq_gpu_stage(gpu, &launch, 1, nullptr, scale_bytes_of(cache, transfer)) &&
                                     tq_gpu_stage(gpu, &launch, TQ_INPUTS, nullptr, bytes))) {
        launch.arguments.number = transfer->first_cell;
        for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
            if (describe_rows(cache, transfer, stored, &launch)) {
                tq_gpu_run(gpu, &launch, TQ_KERNEL_export, (size_t)transfer->count * (size_t)cache->layout.heads,
                           2 * (size_t)tq_side_of(cache, stored)->size);
            }
        }
        tq_gpu_download(gpu, transfer->scales, (tq_gpu_place){gpu->staged[1].memory, 0},
                        transfer->scales ? scale_bytes_of(cache, transfer) : 0);
        tq_gpu_unstage(gpu, transfer->rows, bytes);
    }
    tq_gpu_leave(gpu);
}

void tq_gpu_store(const tq_cache *cache, const tq_transfer *transfer) {
    tq_gpu *gpu = cache->mirror->gpu;
    tq_gpu_launch launch;
    const bool ready =
        tq_mirror_begin(cache, &launch) &&
        tq_mirror_require(cache, tq_gpu_stage(gpu, &launch, 0, transfer->rows,
                                              (size_t)transfer->count * row_bytes_of(cache, transfer)) &&
                                     tq_gpu_stage(gpu, &launch, 1, transfer->scales, scale_bytes_of(cache, transfer)));
    for (tq_side stored = TQ_KEYS; ready && stored <= TQ_VALUES; stored++) {
        const bool needs_frame = stored == TQ_KEYS && !tq_tiles_hold_rows(cache, stored);
        job_list list;
        list.count = 0;
        for (int row = 0; row < transfer->count; row++) {
            const int cell = transfer->first_cell + row;
            const tq_tag frame = tq_frame_of(cache, cell);
            list.jobs[list.count] = (tq_gpu_job){cell, row, (int32_t)frame, transfer->known[row]};
            list.count += tq_is_in_tile(cache, stored, cell) && !(needs_frame && frame == TQ_TAG_EMPTY);
        }
        if (describe_rows(cache, transfer, stored, &launch)) {
            pack(cache, &launch, stored, &list);
        }
    }
    tq_gpu_leave(gpu);
}

void tq_gpu_turn(const tq_cache *cache, const int32_t *moves) {
    tq_gpu *gpu = cache->mirror->gpu;
    tq_gpu_launch launch;
    const bool ready = tq_mirror_begin(cache, &launch);
    for (int cell = 0; ready && cell < cache->layout.cells;) {
        job_list list;
        for (list.count = 0; list.count < MOST_JOBS && cell < cache->layout.cells; cell++) {
            list.jobs[list.count] = (tq_gpu_job){.cell = cell, .row = moves[cell]};
            list.count += moves[cell] != 0 && tq_tag_of(cache, cell) == TQ_TAG_PLAIN;
        }
        launch.arguments.list = tq_gpu_send_list(gpu, list.jobs, (size_t)list.count * sizeof *list.jobs);
        tq_gpu_run(gpu, &launch, TQ_KERNEL_turn, (size_t)list.count * (size_t)cache->layout.heads,
                   (size_t)cache->layout.keys.size);
    }
    tq_gpu_leave(gpu);
}
