// Launches the kernels that fill, read and turn a cache's tiles.
#include "cache/repeats.h"
#include "cache/row_rules.h"
#include "cache/rows.h"
#include "gpu/mirror.h"

enum { MOST_JOBS = TQ_TRANSFER_CELLS };

typedef struct {
    int count;
    tq_gpu_job jobs[MOST_JOBS];
} job_list;

static bool send_jobs(const tq_cache *cache, tq_gpu_launch *launch, const job_list *list) {
    tq_gpu *gpu = cache->mirror->gpu;
    const size_t bytes = (size_t)list->count * sizeof *list->jobs;
    void *room = tq_gpu_add_list(gpu, bytes, &launch->arguments.list);
    if (room) {
        memcpy(room, list->jobs, bytes);
    }
    return tq_mirror_require(cache, tq_gpu_send_lists(gpu, launch));
}

// For two rows of floats, and the counts of signs in which a value differs from others.
static size_t row_words(const tq_cache *cache) {
    return 2 * (size_t)TQ_MAX(cache->layout.keys.size, cache->layout.values.size) +
           TQ_REPEAT_GROUP * TQ_SIGN_CHANNELS / TQ_BAND;
}

static_assert(2 * sizeof(float) * TQ_MAX_HEADS * 2 * TQ_MAX_HEAD_SIZE <= TQ_GPU_SCRATCH_BYTES,
              "any job fits the scratch");

// In as many launches as the scratch needs.
static void pack(const tq_cache *cache, tq_gpu_launch *launch, const job_list *list) {
    tq_gpu *gpu = cache->mirror->gpu;
    const size_t heads = (size_t)cache->layout.heads;
    const size_t channels = (size_t)cache->layout.keys.size + (size_t)cache->layout.values.size;
    const int most = (int)(TQ_GPU_SCRATCH_BYTES / (2 * sizeof(float) * heads * channels));
    if (list->count == 0 || !send_jobs(cache, launch, list)) {
        return;
    }
    for (int first = 0; first < list->count; first += most) {
        const size_t count = (size_t)TQ_MIN(list->count - first, most);
        launch->arguments.number = first;
        launch->arguments.count = (int32_t)count;
        tq_gpu_run(gpu, launch, TQ_KERNEL_prepare, 2 * count * heads, row_words(cache));
        tq_gpu_run(gpu, launch, TQ_KERNEL_encode, 2 * TQ_CEIL_DIV(count * heads, (size_t)gpu->group_size), 0);
    }
}

void tq_gpu_pack(const tq_cache *cache, const int32_t *slots, int count) {
    tq_gpu_launch launch;
    const bool ready = tq_mirror_begin(cache, &launch);
    launch.arguments.key_rows.input = launch.arguments.value_rows.input = TQ_FROM_SLOTS;
    while (ready && count > 0) {
        job_list list;
        for (list.count = 0; count > 0 && list.count + TQ_REPEAT_GROUP <= MOST_JOBS;) {
            const int group = tq_repeat_group(cache, slots, count);
            for (int i = 0; i < group; i++, slots++, count--) {
                const tq_slot *entry = &cache->slots[*slots];
                list.jobs[list.count++] = (tq_gpu_job){
                    .cell = entry->cell,
                    .row = *slots,
                    .frame = (int32_t)entry->frame,
                    .flags = tq_slot_needs_packing(entry, TQ_VALUES) ? TQ_JOB_KEY | TQ_JOB_VALUE : TQ_JOB_KEY,
                    .number = entry->number,
                    .jobs_before = (uint8_t)i,
                    .group_jobs = (uint8_t)group,
                };
            }
        }
        pack(cache, &launch, &list);
    }
    tq_gpu_leave(cache->mirror->gpu);
}

static size_t row_bytes_of(const tq_cache *cache, const tq_transfer *transfer) {
    return tq_row_length(cache, transfer->side) * sizeof(tq_half);
}

static size_t scale_bytes_of(const tq_cache *cache, const tq_transfer *transfer) {
    return (size_t)transfer->count * (size_t)cache->layout.heads * tq_scales_per_head(cache);
}

static tq_gpu_rows describe_side(const tq_cache *cache, const tq_transfer *transfer, tq_side stored) {
    const tq_row_part part = tq_row_part_of(cache, transfer->side, stored);
    return (tq_gpu_rows){
        .row_bytes = row_bytes_of(cache, transfer),
        .input = part.size > 0 ? 0 : TQ_FROM_NOWHERE,
        .is_half = true,
        .offset = (uint32_t)part.offset,
        .head_stride = (uint32_t)part.head_stride,
    };
}

// Enters the GPU as tq_mirror_begin does.
static bool begin_transfer(const tq_cache *cache, const tq_transfer *transfer, tq_gpu_launch *launch) {
    const bool ready = tq_mirror_begin(cache, launch);
    launch->arguments.key_rows = describe_side(cache, transfer, TQ_KEYS);
    launch->arguments.value_rows = describe_side(cache, transfer, TQ_VALUES);
    return ready;
}

// The flags of the sides that a transfer has of a cell, and that are in its tile, or with false in its slot.
static uint8_t sides_of(const tq_cache *cache, const tq_transfer *transfer, int cell, bool in_tile) {
    uint8_t flags = 0;
    for (tq_side stored = TQ_KEYS; stored <= TQ_VALUES; stored++) {
        if (tq_row_part_of(cache, transfer->side, stored).size > 0 && tq_is_in_tile(cache, stored, cell) == in_tile) {
            flags |= stored == TQ_KEYS ? TQ_JOB_KEY : TQ_JOB_VALUE;
        }
    }
    return flags;
}

void tq_gpu_read(const tq_cache *cache, const tq_transfer *transfer) {
    tq_gpu *gpu = cache->mirror->gpu;
    const size_t bytes = (size_t)transfer->count * row_bytes_of(cache, transfer);
    job_list list;
    for (list.count = 0; list.count < transfer->count; list.count++) {
        const int cell = transfer->first_cell + list.count;
        list.jobs[list.count] =
            (tq_gpu_job){cell, tq_slot_of(cache, cell), .flags = sides_of(cache, transfer, cell, false)};
    }
    tq_gpu_launch launch;
    if (begin_transfer(cache, transfer, &launch) && send_jobs(cache, &launch, &list) &&
        tq_mirror_require(cache, tq_gpu_stage(gpu, &launch, 1, nullptr, scale_bytes_of(cache, transfer)) &&
                                     tq_gpu_stage(gpu, &launch, TQ_INPUTS, nullptr, bytes))) {
        tq_gpu_run(gpu, &launch, TQ_KERNEL_export, 2 * (size_t)transfer->count * (size_t)cache->layout.heads,
                   row_words(cache));
        tq_gpu_download(gpu, transfer->scales, (tq_gpu_place){gpu->staged[1].memory, 0},
                        transfer->scales ? scale_bytes_of(cache, transfer) : 0);
        tq_gpu_unstage(gpu, transfer->rows, bytes);
    }
    tq_gpu_leave(gpu);
}

void tq_gpu_store(const tq_cache *cache, const tq_transfer *transfer) {
    tq_gpu *gpu = cache->mirror->gpu;
    job_list list;
    list.count = 0;
    for (int row = 0; row < transfer->count; row++) {
        const int cell = transfer->first_cell + row;
        tq_gpu_job job = {cell, row, (int32_t)tq_frame_of(cache, cell), .flags = sides_of(cache, transfer, cell, true)};
        if (!tq_tiles_hold_rows(cache, TQ_KEYS) && job.frame == TQ_TAG_EMPTY) {
            job.flags &= (uint8_t)~TQ_JOB_KEY;
        }
        if (job.flags != 0) {
            job.flags |= transfer->known[row] ? TQ_JOB_KNOWN : 0;
            list.jobs[list.count++] = job;
        }
    }
    if (list.count == 0) {
        return;
    }
    tq_gpu_launch launch;
    if (begin_transfer(cache, transfer, &launch) &&
        tq_mirror_require(cache,
                          tq_gpu_stage(gpu, &launch, TQ_ROW_INPUT, transfer->rows,
                                       (size_t)transfer->count * row_bytes_of(cache, transfer)) &&
                              tq_gpu_stage(gpu, &launch, 1, transfer->scales, scale_bytes_of(cache, transfer)))) {
        pack(cache, &launch, &list);
    }
    tq_gpu_leave(gpu);
}

void tq_gpu_turn(const tq_cache *cache, const int32_t *moves) {
    tq_gpu *gpu = cache->mirror->gpu;
    tq_gpu_launch launch;
    const bool ready = tq_mirror_begin(cache, &launch);
    tq_gpu_forget_questions(cache);
    for (int cell = 0; ready && cell < cache->layout.cells;) {
        job_list list;
        for (list.count = 0; list.count < MOST_JOBS && cell < cache->layout.cells; cell++) {
            if (moves[cell] != 0 && tq_key_is_halves(cache, cell)) {
                list.jobs[list.count++] = (tq_gpu_job){.cell = cell, .row = moves[cell]};
            }
        }
        if (list.count > 0 && send_jobs(cache, &launch, &list)) {
            tq_gpu_run(gpu, &launch, TQ_KERNEL_turn, (size_t)list.count * (size_t)cache->layout.heads,
                       row_words(cache));
        }
    }
    tq_gpu_leave(gpu);
}
