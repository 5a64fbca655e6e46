#include "gpu/mirror.h"

#include "cache/seal.h"

#include <stdlib.h>

enum { TABLE_ALIGNMENT = 256, SPARE_FRAMES = 8, SPARE_BASES = 2, CHEAP_GAP_BYTES = 4096 };

_Static_assert(offsetof(tq_slot, cell) == 0, "kernels read the start of a slot's entry");

typedef struct {
    const void *data;
    size_t entry_bytes;
    int used;
} table_view;

static size_t entry_bytes(const tq_layout *layout, tq_table table) {
    const size_t bytes[TQ_TABLES] = {sizeof(tq_tag),
                                     sizeof(tq_slot),
                                     layout->slot_bytes,
                                     sizeof(tq_frame),
                                     layout->frame_bytes,
                                     layout->basis_bytes,
                                     2 * sizeof(float) * (size_t)layout->keys.size};
    return bytes[table];
}

static table_view view_of(const tq_cache *cache, tq_table table) {
    const void *const data[TQ_TABLES] = {cache->tags,       cache->slots,      cache->slot_rows,  cache->frames,
                                         cache->frame_data, cache->basis_data, cache->frequencies};
    const int used[TQ_TABLES] = {cache->layout.cells, cache->slot_count, cache->slot_count,         cache->frame_end,
                                 cache->frame_end,    cache->basis_end,  cache->frequencies != NULL};
    const size_t turn_bytes = sizeof(float) * (size_t)(cache->layout.rope.size / 2 + cache->layout.keys.size);
    return (table_view){data[table], table == TQ_TABLE_TURNS ? turn_bytes : entry_bytes(&cache->layout, table),
                        used[table]};
}

static void usual_capacities(const tq_layout *layout, int batch, int capacities[TQ_TABLES]) {
    capacities[TQ_TABLE_TAGS] = layout->tiles * TQ_TILE;
    capacities[TQ_TABLE_SLOTS] = capacities[TQ_TABLE_SLOT_ROWS] =
        TQ_MIN(layout->window + TQ_FIRST_TOKENS + batch, layout->cells);
    capacities[TQ_TABLE_FRAMES] = capacities[TQ_TABLE_FRAME_DATA] = layout->frames + SPARE_FRAMES;
    capacities[TQ_TABLE_BASES] = layout->bases + SPARE_BASES;
    capacities[TQ_TABLE_TURNS] = 1;
}

// Returns the bytes of them all.
static size_t place_tables(const tq_layout *layout, const int capacities[TQ_TABLES], size_t starts[TQ_TABLES]) {
    size_t end = 0;
    for (tq_table table = 0; table < TQ_TABLES; table++) {
        starts[table] = end;
        end += TQ_CEIL_DIV((size_t)capacities[table] * entry_bytes(layout, table), TABLE_ALIGNMENT) * TABLE_ALIGNMENT;
    }
    return end;
}

static size_t tile_bytes(const tq_layout *layout, tq_side side) {
    return (size_t)layout->heads * (size_t)layout->tiles * (side == TQ_KEYS ? layout->keys : layout->values).tile_bytes;
}

size_t tq_mirror_bytes(const tq_layout *layout, int batch) {
    int capacities[TQ_TABLES];
    size_t starts[TQ_TABLES];
    usual_capacities(layout, TQ_MAX(batch, TQ_USUAL_BATCH), capacities);
    return tile_bytes(layout, TQ_KEYS) + tile_bytes(layout, TQ_VALUES) + place_tables(layout, capacities, starts);
}

bool tq_mirror_check(const tq_cache *cache, bool fits) {
    cache->mirror->failure = fits ? cache->mirror->failure : TQ_ERROR_MEMORY;
    return fits;
}

static tq_status status_of(const tq_cache *cache) {
    return cache->mirror->gpu->failed ? TQ_ERROR_DEVICE : cache->mirror->failure;
}

static void resize_tables(const tq_cache *cache, const int capacities[TQ_TABLES]) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_array tables = {0};
    size_t starts[TQ_TABLES];
    if (!tq_mirror_check(cache, tq_gpu_fit(mirror->gpu, &tables, place_tables(&cache->layout, capacities, starts)))) {
        return;
    }
    tq_gpu_zero(mirror->gpu, (tq_gpu_place){tables.memory, 0}, tables.bytes);
    for (tq_table table = 0; table < TQ_TABLES; table++) {
        tq_gpu_copy(mirror->gpu, (tq_gpu_place){tables.memory, starts[table]}, tq_mirror_place(mirror, table, 0),
                    (size_t)mirror->capacities[table] * entry_bytes(&cache->layout, table));
        mirror->starts[table] = starts[table];
        mirror->capacities[table] = capacities[table];
    }
    tq_gpu_release(mirror->gpu, &mirror->tables);
    mirror->tables = tables;
}

static void grow_tables(const tq_cache *cache) {
    int capacities[TQ_TABLES];
    for (tq_table table = 0; table < TQ_TABLES; table++) {
        const int used = view_of(cache, table).used;
        capacities[table] =
            used > cache->mirror->capacities[table] ? used + used / 4 : cache->mirror->capacities[table];
    }
    if (memcmp(capacities, cache->mirror->capacities, sizeof capacities) != 0) {
        resize_tables(cache, capacities);
    }
}

// Stretches the nearest range, unless that would send much that has not changed and there is room for another.
static void touch(const tq_cache *cache, tq_table table, int index) {
    tq_changes *changes = &cache->mirror->changes[table];
    int nearest = 0;
    int least = INT32_MAX;
    for (int i = 0; i < changes->count; i++) {
        const int gap = TQ_MAX(0, TQ_MAX(changes->ranges[i].first - index - 1, index - changes->ranges[i].end));
        nearest = gap < least ? i : nearest;
        least = TQ_MIN(gap, least);
    }
    const bool is_far = changes->count == 0 || (size_t)least * entry_bytes(&cache->layout, table) > CHEAP_GAP_BYTES;
    if (is_far && changes->count < TQ_MOST_RANGES) {
        nearest = changes->count++;
        changes->ranges[nearest].first = changes->ranges[nearest].end = index;
    }
    changes->ranges[nearest].first = TQ_MIN(changes->ranges[nearest].first, index);
    changes->ranges[nearest].end = TQ_MAX(changes->ranges[nearest].end, index + 1);
}

static void touch_new_rows(const tq_cache *cache) {
    atomic_store_explicit(&cache->mirror->has_new_rows, true, memory_order_relaxed);
}

static void find_new_rows(const tq_cache *cache) {
    const bool has_new_rows = atomic_exchange(&cache->mirror->has_new_rows, false);
    for (int slot = 0; has_new_rows && slot < cache->slot_count; slot++) {
        if (cache->slots[slot].lineage == TQ_NONE) {
            touch(cache, TQ_TABLE_SLOT_ROWS, slot);
        }
    }
}

static void send_changes(const tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    for (tq_table table = 0; table < TQ_TABLES; table++) {
        tq_changes *changes = &mirror->changes[table];
        for (; changes->count > 0; changes->count--) {
            const table_view view = view_of(cache, table);
            const int first = changes->ranges[changes->count - 1].first;
            const int count = TQ_MIN(changes->ranges[changes->count - 1].end, view.used) - first;
            const size_t offset = (size_t)first * view.entry_bytes;
            tq_gpu_upload(mirror->gpu, tq_mirror_place(mirror, table, offset), (const uint8_t *)view.data + offset,
                          (size_t)TQ_MAX(count, 0) * view.entry_bytes);
        }
    }
}

static tq_gpu_cache describe(const tq_cache *cache) {
    const tq_layout *layout = &cache->layout;
    const size_t *starts = cache->mirror->starts;
    return (tq_gpu_cache){
        .tags = starts[TQ_TABLE_TAGS],
        .slots = starts[TQ_TABLE_SLOTS],
        .slot_rows = starts[TQ_TABLE_SLOT_ROWS],
        .frames = starts[TQ_TABLE_FRAMES],
        .frame_data = starts[TQ_TABLE_FRAME_DATA],
        .bases = starts[TQ_TABLE_BASES],
        .turns = starts[TQ_TABLE_TURNS],
        .keys = layout->keys,
        .values = layout->values,
        .shared = layout->shared,
        .rope_size = layout->rope.size,
        .rope_offset = layout->rope.offset,
        .rope_halves = layout->rope.halves,
        .heads = layout->heads,
        .tiles = layout->tiles,
        .slot_count = cache->slot_count,
        .slot_entry_bytes = sizeof(tq_slot),
        .slot_bytes = (uint32_t)layout->slot_bytes,
        .frame_bytes = (uint32_t)layout->frame_bytes,
        .basis_bytes = (uint32_t)layout->basis_bytes,
        .wide_unit = layout->values.format == TQ_PLANES ? tq_value_unit(&layout->values, 0) : 1,
    };
}

bool tq_mirror_begin(const tq_cache *cache, tq_gpu_launch *launch) {
    const tq_mirror *mirror = cache->mirror;
    tq_gpu_enter(mirror->gpu);
    find_new_rows(cache);
    if (status_of(cache) == TQ_OK) {
        grow_tables(cache);
    }
    if (status_of(cache) == TQ_OK) {
        send_changes(cache);
    }
    *launch = (tq_gpu_launch){
        .buffers = {mirror->tiles[TQ_KEYS].memory, mirror->tiles[TQ_VALUES].memory, mirror->tables.memory},
        .arguments.cache = describe(cache),
    };
    return status_of(cache) == TQ_OK;
}

// One wait serves all the caches of a GPU.
static void await_answers(const tq_mirror *mirror) {
    tq_gpu_enter(mirror->gpu);
    if (mirror->gpu->waits <= mirror->asked_at) {
        tq_gpu_wait(mirror->gpu);
    }
    tq_gpu_leave(mirror->gpu);
}

void tq_mirror_collect_rows(const tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    if (mirror->end_slot > mirror->first_slot) {
        await_answers(mirror);
        memcpy(tq_slot_row(cache, TQ_KEYS, 0, mirror->first_slot), mirror->rows.data,
               (size_t)(mirror->end_slot - mirror->first_slot) * cache->layout.slot_bytes);
        mirror->first_slot = mirror->end_slot = 0;
    }
}

static void settle(tq_cache *cache, bool with_frames) {
    tq_mirror *mirror = cache->mirror;
    tq_mirror_collect_rows(cache);
    find_new_rows(cache);
    if (mirror->observed.heads > 0) {
        await_answers(mirror);
        if (status_of(cache) == TQ_OK) {
            tq_observe_rows(cache, &mirror->observed);
            tq_seal_alone(cache, true);
        }
        mirror->observed.heads = 0;
    }
    if (with_frames && mirror->has_new_frames && status_of(cache) == TQ_OK) {
        tq_gpu_enter(mirror->gpu);
        tq_gpu_download(mirror->gpu, cache->frame_data, tq_mirror_place(mirror, TQ_TABLE_FRAME_DATA, 0),
                        (size_t)cache->frame_end * cache->layout.frame_bytes);
        tq_gpu_wait(mirror->gpu);
        tq_gpu_leave(mirror->gpu);
        mirror->has_new_frames = false;
    }
}

static void clear(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_enter(mirror->gpu);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        tq_gpu_zero(mirror->gpu, (tq_gpu_place){mirror->tiles[side].memory, 0}, mirror->tiles[side].bytes);
    }
    tq_gpu_leave(mirror->gpu);
    mirror->first_slot = mirror->end_slot = mirror->observed.heads = 0;
}

static tq_status create(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror = calloc(1, sizeof *mirror);
    if (!mirror) {
        return TQ_ERROR_MEMORY;
    }
    mirror->gpu = tq_gpu_of(cache->engine);
    const tq_gpu_cache shape = describe(cache);
    if (!tq_gpu_can_attend(mirror->gpu, &shape)) {
        return TQ_ERROR_ENGINE;
    }
    int capacities[TQ_TABLES];
    usual_capacities(&cache->layout, TQ_USUAL_BATCH, capacities);
    tq_gpu_enter(mirror->gpu);
    if (tq_mirror_check(
            cache, tq_gpu_fit(mirror->gpu, &mirror->tiles[TQ_KEYS], tile_bytes(&cache->layout, TQ_KEYS)) &&
                       tq_gpu_fit(mirror->gpu, &mirror->tiles[TQ_VALUES], tile_bytes(&cache->layout, TQ_VALUES)))) {
        resize_tables(cache, capacities);
        clear(cache);
        tq_gpu_wait(mirror->gpu); // some drivers find the memory only when it is first used
    }
    tq_gpu_leave(mirror->gpu);
    return status_of(cache);
}

static void destroy(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_enter(mirror->gpu);
    tq_gpu_release(mirror->gpu, &mirror->tiles[TQ_KEYS]);
    tq_gpu_release(mirror->gpu, &mirror->tiles[TQ_VALUES]);
    tq_gpu_release(mirror->gpu, &mirror->tables);
    tq_gpu_release_pinned(mirror->gpu, &mirror->rows);
    tq_gpu_release_pinned(mirror->gpu, &mirror->queries);
    tq_gpu_leave(mirror->gpu);
    free(mirror);
}

const struct tq_mirror_calls tq_gpu_mirror_calls = {
    .create = create,
    .destroy = destroy,
    .status = status_of,
    .clear = clear,
    .touch = touch,
    .touch_new_rows = touch_new_rows,
    .settle = settle,
    .attend = tq_gpu_attend,
    .fill_frame = tq_gpu_fill_frame,
    .pack_due_slots = tq_gpu_pack_due_slots,
    .read = tq_gpu_read,
    .store = tq_gpu_store,
    .turn = tq_gpu_turn,
};
