#include "gpu/mirror.h"

#include "cache/seal.h"
#include "cache/turns.h"

#include <stdlib.h>

enum { TABLE_ALIGNMENT = 256, CHEAP_GAP_BYTES = 4096 };

typedef struct {
    const void *data;
    size_t entry_bytes;
    int used;
} table_view;

static size_t entry_bytes(const tq_layout *layout, int region) {
    const size_t bytes[TQ_REGIONS] = {
        [TQ_TABLE_TAGS] = (size_t)layout->tag_bytes,
        [TQ_TABLE_FRAMES] = sizeof(tq_frame),
        [TQ_TABLE_FRAME_DATA] = layout->frame_bytes,
        [TQ_TABLE_BASES] = layout->basis_bytes,
        [TQ_TABLE_TURNS] = tq_turn_factors(layout) * sizeof(float),
        [TQ_REGION_ENERGIES] = tq_statistics_bytes(layout) / 2,
        [TQ_REGION_ROWS] = layout->slot_bytes,
    };
    return bytes[region];
}

tq_gpu_place tq_mirror_place(const tq_cache *cache, int region, int index) {
    const tq_mirror *mirror = cache->mirror;
    return (tq_gpu_place){mirror->tables.memory,
                          mirror->starts[region] + (size_t)index * entry_bytes(&cache->layout, region)};
}

static table_view view_of(const tq_cache *cache, tq_table table) {
    const void *const data[TQ_TABLES] = {cache->tags, cache->frames, cache->frame_data, cache->basis_data,
                                         cache->frequencies};
    const int used[TQ_TABLES] = {cache->layout.cells, cache->frame_end, cache->frame_end, cache->basis_end,
                                 cache->frequencies != nullptr};
    return (table_view){data[table], entry_bytes(&cache->layout, table), used[table]};
}

// Kernels work out addresses in the first frame and basis even where there are none.
static void list_capacities(const tq_layout *layout, int slots, int capacities[TQ_REGIONS]) {
    capacities[TQ_TABLE_TAGS] = layout->tiles * TQ_TILE;
    capacities[TQ_TABLE_FRAMES] = capacities[TQ_TABLE_FRAME_DATA] = 1 + layout->frames;
    capacities[TQ_TABLE_BASES] = TQ_MAX(layout->bases, 1);
    capacities[TQ_TABLE_TURNS] = 1;
    capacities[TQ_REGION_ENERGIES] = layout->statistics;
    capacities[TQ_REGION_ROWS] = TQ_MIN(slots, layout->cells);
}

// Returns the bytes of them all.
static size_t place_tables(const tq_layout *layout, const int capacities[TQ_REGIONS], size_t starts[TQ_REGIONS]) {
    size_t end = 0;
    for (int region = 0; region < TQ_REGIONS; region++) {
        starts[region] = end;
        end += TQ_CEIL_DIV((size_t)capacities[region] * entry_bytes(layout, region), TABLE_ALIGNMENT) * TABLE_ALIGNMENT;
    }
    return end;
}

static size_t tile_bytes(const tq_layout *layout, tq_side side) {
    return (size_t)layout->heads * (size_t)layout->tiles * (side == TQ_KEYS ? layout->keys : layout->values).tile_bytes;
}

size_t tq_mirror_bytes(const tq_layout *layout, int batch) {
    int capacities[TQ_REGIONS];
    size_t starts[TQ_REGIONS];
    list_capacities(layout, layout->slots + TQ_MAX(batch, TQ_USUAL_BATCH), capacities);
    return tile_bytes(layout, TQ_KEYS) + tile_bytes(layout, TQ_VALUES) + place_tables(layout, capacities, starts);
}

bool tq_mirror_check(const tq_cache *cache, bool fits) {
    cache->mirror->lacked_memory |= !fits;
    return fits;
}

bool tq_mirror_require(const tq_cache *cache, bool fits) {
    if (!fits) {
        tq_gpu_fail(cache->mirror->gpu, "%s has no memory left", cache->mirror->gpu->description);
    }
    return fits;
}

static tq_status take_status(const tq_cache *cache) {
    const bool lacked_memory = cache->mirror->lacked_memory;
    cache->mirror->lacked_memory = false;
    if (cache->mirror->gpu->failed) {
        return TQ_ERROR_DEVICE;
    }
    return lacked_memory ? TQ_ERROR_MEMORY : TQ_OK;
}

// Only the window's table ever grows, for a batch that is larger than any before. Returns false if there is no memory.
static bool fit_tables(const tq_cache *cache, int slots) {
    tq_mirror *mirror = cache->mirror;
    if (slots <= mirror->capacities[TQ_REGION_ROWS]) {
        return true;
    }
    tq_gpu_array tables = {};
    int capacities[TQ_REGIONS];
    size_t starts[TQ_REGIONS];
    const int batch = TQ_CEIL_DIV(TQ_MAX(slots - cache->layout.slots, 1), TQ_USUAL_BATCH) * TQ_USUAL_BATCH;
    list_capacities(&cache->layout, cache->layout.slots + batch, capacities);
    if (!tq_gpu_fit(mirror->gpu, &tables, place_tables(&cache->layout, capacities, starts))) {
        return false;
    }
    tq_gpu_zero(mirror->gpu, (tq_gpu_place){tables.memory, 0}, tables.bytes);
    for (int region = 0; region < TQ_REGIONS; region++) {
        tq_gpu_copy(mirror->gpu, (tq_gpu_place){tables.memory, starts[region]}, tq_mirror_place(cache, region, 0),
                    (size_t)mirror->capacities[region] * entry_bytes(&cache->layout, region));
        mirror->starts[region] = starts[region];
        mirror->capacities[region] = capacities[region];
    }
    tq_gpu_release(mirror->gpu, &mirror->tables);
    mirror->tables = tables;
    return true;
}

static tq_status reserve(const tq_cache *cache, int slots) {
    if (slots > cache->mirror->capacities[TQ_REGION_ROWS]) {
        tq_gpu_enter(cache->mirror->gpu);
        tq_mirror_check(cache, fit_tables(cache, slots));
        tq_gpu_leave(cache->mirror->gpu);
    }
    return take_status(cache);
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

static void send_changes(const tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    for (tq_table table = 0; table < TQ_TABLES; table++) {
        tq_changes *changes = &mirror->changes[table];
        for (; changes->count > 0; changes->count--) {
            const table_view view = view_of(cache, table);
            const int first = changes->ranges[changes->count - 1].first;
            const int count = TQ_MIN(changes->ranges[changes->count - 1].end, view.used) - first;
            const size_t offset = (size_t)first * view.entry_bytes;
            tq_gpu_upload(mirror->gpu, tq_mirror_place(cache, table, first), (const uint8_t *)view.data + offset,
                          (size_t)TQ_MAX(count, 0) * view.entry_bytes);
        }
    }
}

static tq_gpu_cache describe(const tq_cache *cache) {
    const tq_layout *layout = &cache->layout;
    const size_t *starts = cache->mirror->starts;
    return (tq_gpu_cache){
        .tags = starts[TQ_TABLE_TAGS],
        .slot_rows = starts[TQ_REGION_ROWS],
        .energies = starts[TQ_REGION_ENERGIES],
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
        .tag_bytes = layout->tag_bytes,
        .slot_bytes = (uint32_t)layout->slot_bytes,
        .frame_bytes = (uint32_t)layout->frame_bytes,
        .basis_bytes = (uint32_t)layout->basis_bytes,
        .frame_head_bytes = (uint32_t)(layout->frame_bytes / (size_t)layout->heads),
        .basis_head_bytes = (uint32_t)(layout->basis_bytes / (size_t)layout->heads),
        .narrow_width = layout->values.planes / tq_bands(&layout->values),
        .wide_bands = layout->values.planes % tq_bands(&layout->values),
        .wide_unit = layout->values.format == TQ_PLANES ? tq_value_unit(&layout->values, 0) : 1,
    };
}

bool tq_mirror_begin(const tq_cache *cache, tq_gpu_launch *launch) {
    const tq_mirror *mirror = cache->mirror;
    tq_gpu_enter(mirror->gpu);
    const bool ready = !mirror->gpu->failed && tq_mirror_require(cache, fit_tables(cache, cache->slot_count));
    *launch = (tq_gpu_launch){
        .buffers = {mirror->tiles[TQ_KEYS].memory, mirror->tiles[TQ_VALUES].memory, mirror->tables.memory},
        .arguments.cache = describe(cache),
    };
    if (ready) {
        send_changes(cache);
        tq_gpu_update_rows(cache, *launch);
    }
    return !mirror->gpu->failed;
}

static void settle(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    const tq_attention observed = {.heads = mirror->open_heads};
    mirror->open_heads = 0;
    if (observed.heads > 0 && !mirror->gpu->failed) {
        tq_observe_rows(cache, &observed);
        tq_seal_alone(cache);
    }
}

static void clear(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_enter(mirror->gpu);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        tq_gpu_zero(mirror->gpu, (tq_gpu_place){mirror->tiles[side].memory, 0}, mirror->tiles[side].bytes);
    }
    tq_gpu_leave(mirror->gpu);
    mirror->open_heads = 0;
}

static tq_status create(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror = calloc(1, sizeof *mirror);
    if (!mirror) {
        return TQ_ERROR_MEMORY;
    }
    mirror->gpu = tq_gpu_of(cache->engine);
    mirror->slots = calloc((size_t)cache->layout.slot_capacity, sizeof *mirror->slots);
    if (!mirror->slots) {
        return TQ_ERROR_MEMORY;
    }
    const tq_gpu_cache shape = describe(cache);
    if (!tq_gpu_can_attend(mirror->gpu, &shape)) {
        return TQ_ERROR_ENGINE;
    }
    tq_gpu_enter(mirror->gpu);
    if (tq_mirror_check(cache,
                        tq_gpu_fit(mirror->gpu, &mirror->tiles[TQ_KEYS], tile_bytes(&cache->layout, TQ_KEYS)) &&
                            tq_gpu_fit(mirror->gpu, &mirror->tiles[TQ_VALUES], tile_bytes(&cache->layout, TQ_VALUES)) &&
                            fit_tables(cache, 1) && tq_gpu_reserve_answers(cache))) {
        clear(cache);
        tq_gpu_wait(mirror->gpu); // some drivers find the memory only when it is first used
    }
    tq_gpu_leave(mirror->gpu);
    return take_status(cache);
}

static void destroy(tq_cache *cache) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_enter(mirror->gpu);
    tq_gpu_release(mirror->gpu, &mirror->tiles[TQ_KEYS]);
    tq_gpu_release(mirror->gpu, &mirror->tiles[TQ_VALUES]);
    tq_gpu_release(mirror->gpu, &mirror->tables);
    tq_gpu_release_pinned(mirror->gpu, &mirror->answers.floats);
    tq_gpu_leave(mirror->gpu);
    free(mirror->answers.runs.data);
    free(mirror->slots);
    free(mirror);
}

const struct tq_mirror_calls tq_gpu_mirror_calls = {
    .create = create,
    .destroy = destroy,
    .status = take_status,
    .reserve = reserve,
    .clear = clear,
    .touch = touch,
    .touch_row = tq_gpu_touch_row,
    .remove_row = tq_gpu_remove_row,
    .start_energies = tq_gpu_start_energies,
    .settle = settle,
    .attend = tq_gpu_attend,
    .observe = tq_gpu_observe,
    .rating_scores = tq_gpu_rating_scores,
    .measure = tq_gpu_measure,
    .pack = tq_gpu_pack,
    .read = tq_gpu_read,
    .store = tq_gpu_store,
    .turn = tq_gpu_turn,
};
