#include "cache/import.h"

#include "cache/assembly.h"
#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/repeats.h"
#include "cache/rows.h"
#include "cache/seal.h"
#include "cache/sinks.h"
#include "cache/transfer.h"
#include "cache/window.h"

#include <stdlib.h>

// The window is brought back within its budget after this many rows, and at the end of each call.
enum { ROWS_PER_SEAL = 256 };

// A key in the window whose frame has not arrived.
struct tq_early_row {
    struct tq_early_row *next;
    int cell;
    uint64_t frame;
    tq_half row[]; // only of one that was sealed
};

// Keys on their way in. Those before `stored` are done, and those up to `placed` lack only their codes.
typedef struct {
    tq_cache *cache;
    tq_label_sizes sizes;
    tq_label *labels;
    uint8_t *label_bytes;
    tq_transfer rows;
    int stored;
    int placed;
    int new_slots; // since the window was last within its budget
} importer;

// ---- Keys that came before their frames ----

static void drop_early_row(tq_cache *cache, struct tq_early_row **link) {
    struct tq_early_row *early = *link;
    const int slot = tq_slot_of(cache, early->cell);
    if (slot != TQ_NONE) {
        cache->slots[slot].waits = false;
    }
    *link = early->next;
    free(early);
}

static void drop_early_rows(tq_cache *cache, int first_cell, int end_cell) {
    for (struct tq_early_row **link = &cache->import.early; *link;) {
        if ((*link)->cell >= first_cell && (*link)->cell < end_cell) {
            drop_early_row(cache, link);
        } else {
            link = &(*link)->next;
        }
    }
}

static tq_status keep_early_row(tq_cache *cache, const tq_label *label, const tq_transfer *one) {
    const bool was_sealed = label->from == TQ_FROM_SEALED;
    const size_t bytes = was_sealed ? tq_row_length(cache, TQ_KEYS) * sizeof(tq_half) : 0;
    struct tq_early_row *early = malloc(sizeof *early + bytes);
    if (!early) {
        return TQ_ERROR_MEMORY;
    }
    *early = (struct tq_early_row){cache->import.early, one->first_cell, label->frame};
    memcpy(early->row, one->rows, bytes);
    cache->import.early = early;
    cache->slots[tq_slot_of(cache, one->first_cell)].waits = was_sealed;
    return TQ_OK;
}

static void start_sequence(tq_cache *cache) {
    cache->import.lineage = TQ_NONE;
    cache->import.rows = 0;
    cache->import.has_first_token = false;
}

void tq_import_end(tq_cache *cache) {
    drop_early_rows(cache, 0, cache->layout.cells);
    tq_assembly_destroy(cache->import.assembly);
    cache->import.assembly = nullptr;
    start_sequence(cache);
}

// ---- Keys ----

static void store_placed_rows(importer *self) {
    const tq_transfer part = tq_transfer_part(self->cache, &self->rows, self->stored, self->placed);
    tq_store_tiles(self->cache, &part);
    self->stored = self->placed;
}

// The frame that a label names, with one user, the caller, or TQ_TAG_EMPTY if it has not arrived.
static tq_tag take_frame(importer *self, uint64_t name) {
    tq_cache *cache = self->cache;
    tq_assembly *assembly = cache->import.assembly;
    const tq_tag frame = tq_assembly_find(assembly, cache, name);
    if (frame != TQ_TAG_EMPTY || !tq_assembly_has(assembly, cache, name)) {
        tq_frame_hold(cache, frame);
        return frame;
    }
    if (tq_assembly_needs_room(cache)) {
        store_placed_rows(self); // making room reads tiles
    }
    return tq_assembly_install(assembly, cache, name);
}

static void assign_if_unshifted(tq_cache *cache, int slot, tq_tag frame) {
    if (frame != TQ_TAG_EMPTY && cache->frames[frame].shift == 0) {
        tq_slot_assign(cache, slot, frame);
        // If the sequence is packed before it runs, the rest of its window joins that frame.
        const int lineage = cache->slots[slot].lineage;
        cache->lineages[lineage].last_cell = cache->slots[slot].cell;
        cache->lineages[lineage].until_review = TQ_NONE;
        tq_lineage_set_basis(cache, lineage, cache->frames[frame].basis);
    }
}

// Returns whether the row is done with. Its value is in its tile already, or is yet to come.
static bool place_early_row(importer *self, struct tq_early_row *early, const tq_transfer *spare) {
    tq_cache *cache = self->cache;
    if (tq_slot_of(cache, early->cell) == TQ_NONE) {
        return true;
    }
    const tq_tag frame = take_frame(self, early->frame);
    const int slot = tq_slot_of(cache, early->cell);
    if (frame != TQ_TAG_EMPTY && cache->slots[slot].waits) {
        const tq_transfer one = {TQ_KEYS, early->cell, 1, early->row, spare->scales, &(bool){true}};
        tq_label_read(cache, &self->sizes, TQ_KEYS, early->row, self->label_bytes, one.scales);
        tq_cell_retag(cache, early->cell, frame);
        tq_store_tiles(cache, &one);
    } else if (cache->slots[slot].frame == TQ_TAG_EMPTY) {
        assign_if_unshifted(cache, slot, frame);
    }
    tq_frame_release(cache, frame);
    return frame != TQ_TAG_EMPTY;
}

static void place_early_rows(importer *self) {
    for (struct tq_early_row **link = &self->cache->import.early; *link;) {
        if (place_early_row(self, *link, &self->rows)) {
            drop_early_row(self->cache, link);
        } else {
            link = &(*link)->next;
        }
    }
}

static int add_to_window(tq_cache *cache, const tq_label *label, const tq_transfer *one) {
    tq_import *import = &cache->import;
    const bool is_foreign = label->from == TQ_FROM_FOREIGN;
    const int place = is_foreign ? import->rows : label->place;
    if (place == 1 && import->has_first_token) {
        start_sequence(cache);
        import->rows = 1;
    }
    import->has_first_token |= place == 1;
    if (import->lineage == TQ_NONE) {
        import->lineage = tq_lineage_unattributed(cache);
        cache->lineages[import->lineage].restored = true;
    }
    cache->lineages[import->lineage].restored &= !is_foreign;

    const int slot = tq_window_add(cache, one->first_cell);
    tq_slot *entry = &cache->slots[slot];
    tq_slot_zero_rows(cache, slot);
    tq_store_slot(cache, TQ_KEYS, slot, one->rows);
    entry->number = (uint8_t)import->rows;
    entry->first = (uint8_t)(place <= TQ_FIRST_TOKENS ? place : 0);
    entry->value_is_packed = cache->layout.shared == 0 || label->has_value_scale || label->from == TQ_FROM_SEALED;
    if (!is_foreign && place == TQ_SINK_PLACE) {
        tq_sink_restore(entry);
    }
    tq_lineage_join(cache, slot, import->lineage);
    return slot;
}

// A key decides where its cell lives.
static tq_status place_key(importer *self) {
    tq_cache *cache = self->cache;
    const tq_label *label = &self->labels[self->placed];
    const tq_transfer one = tq_transfer_part(cache, &self->rows, self->placed, self->placed + 1);
    const tq_tag frame = label->frame != 0 ? take_frame(self, label->frame) : TQ_TAG_EMPTY;
    tq_status status = TQ_OK;
    cache->import.rows++;
    one.known[0] = label->from == TQ_FROM_SEALED || label->has_value_scale;
    if (label->from == TQ_FROM_SEALED && (frame != TQ_TAG_EMPTY || label->frame == 0)) {
        tq_cell_retag(cache, one.first_cell, label->frame == 0 ? TQ_TAG_PLAIN : frame);
    } else if (label->from != TQ_FROM_ZERO) {
        status = tq_window_reserve(cache, 1);
        if (status == TQ_OK) {
            const int slot = add_to_window(cache, label, &one);
            assign_if_unshifted(cache, slot, frame);
            if (label->frame != 0 && frame == TQ_TAG_EMPTY) {
                status = keep_early_row(cache, label, &one);
            }
            self->new_slots++;
        }
    }
    tq_frame_release(cache, frame);
    self->placed++;
    return status;
}

// Foreign rows are held to one window, as new tokens are.
static bool has_excess(const tq_cache *cache) {
    const tq_import *import = &cache->import;
    const bool is_foreign = import->lineage != TQ_NONE && !cache->lineages[import->lineage].restored;
    return cache->slot_count > cache->layout.slots || (is_foreign && import->rows > cache->layout.window);
}

static void keep_to_budget(importer *self) {
    tq_cache *cache = self->cache;
    store_placed_rows(self);
    tq_seal_excess(cache, cache->import.lineage);
    if (cache->slot_count > cache->layout.slots) {
        drop_early_rows(cache, 0, cache->layout.cells);
        tq_seal_excess(cache, cache->import.lineage);
    }
    self->new_slots = 0;
}

// Reads all labels first, so that a frame whose rows come together has arrived before any of them is placed.
static tq_status import_some_keys(importer *self) {
    tq_cache *cache = self->cache;
    tq_status status = TQ_OK;
    bool completes = false;
    for (int i = 0; status == TQ_OK && i < self->rows.count; i++) {
        const tq_transfer one = tq_transfer_part(cache, &self->rows, i, i + 1);
        self->labels[i] = tq_label_read(cache, &self->sizes, TQ_KEYS, one.rows, self->label_bytes, one.scales);
        if (self->labels[i].frame != 0) {
            status = tq_assembly_add(cache->import.assembly, &self->labels[i], &completes);
        }
    }
    for (self->stored = self->placed = 0; status == TQ_OK && self->placed < self->rows.count;) {
        status = place_key(self);
        if (self->new_slots == ROWS_PER_SEAL) {
            keep_to_budget(self);
        }
    }
    store_placed_rows(self);
    if (completes) {
        place_early_rows(self);
    }
    return status == TQ_OK ? tq_mirror_status(cache) : status;
}

static tq_status import_keys(tq_cache *cache, const tq_transfer *transfer) {
    tq_import *import = &cache->import;
    importer self = {.cache = cache, .sizes = tq_label_sizes_of(cache)};
    if (!import->assembly) {
        import->assembly = tq_assembly_create(cache);
    }
    self.labels = malloc((size_t)TQ_CLAMP(transfer->count, 1, TQ_TRANSFER_CELLS) * sizeof *self.labels);
    self.label_bytes = malloc(1 + self.sizes.bytes);
    tq_status status = import->assembly && self.labels && self.label_bytes ? TQ_OK : TQ_ERROR_MEMORY;
    if (status == TQ_OK) {
        if (transfer->first_cell < import->end_cell) {
            start_sequence(cache);
        }
        if (import->rows == 0) {
            import->first_basis = cache->next_basis_serial;
        }
        // What the cells held goes first, which frees its frames for the new rows.
        import->end_cell = transfer->first_cell + transfer->count;
        drop_early_rows(cache, transfer->first_cell, import->end_cell);
        for (int cell = import->end_cell - 1; cell >= transfer->first_cell; cell--) {
            tq_cell_retag(cache, cell, TQ_TAG_EMPTY);
        }
    }
    for (int first = 0; status == TQ_OK && first < transfer->count; first += TQ_TRANSFER_CELLS) {
        self.rows = tq_transfer_window(cache, transfer, first, TQ_TRANSFER_CELLS);
        status = import_some_keys(&self);
    }
    // Scattered rows come one by one, and most leave nothing to pack.
    if (self.new_slots > 0 && has_excess(cache)) {
        keep_to_budget(&self);
    }
    free(self.labels);
    free(self.label_bytes);
    return status;
}

// ---- Values ----

// The caller's rows stay as they are.
static tq_status store_foreign_values(const tq_cache *cache, tq_transfer part) {
    const size_t bytes = (size_t)part.count * tq_row_length(cache, TQ_VALUES) * sizeof(tq_half);
    tq_half *copy = malloc(bytes);
    if (!copy) {
        return TQ_ERROR_MEMORY;
    }
    part.rows = memcpy(copy, part.rows, bytes);
    tq_dither_rows(cache, &part);
    tq_store_tiles(cache, &part);
    free(copy);
    return TQ_OK;
}

// A value goes where its key went. One that was sealed also goes to its tile at once, while its scale is known.
static tq_status import_some_values(tq_cache *cache, const tq_transfer *part) {
    bool codes_afresh = false;
    for (int i = 0; i < part->count; i++) {
        const tq_transfer one = tq_transfer_part(cache, part, i, i + 1);
        const int slot = tq_slot_of(cache, one.first_cell);
        const tq_label label = tq_label_read(cache, nullptr, TQ_VALUES, one.rows, nullptr, one.scales);
        one.known[0] = label.has_value_scale;
        if (slot != TQ_NONE) {
            tq_store_slot(cache, TQ_VALUES, slot, one.rows);
            cache->slots[slot].value_is_packed = label.has_value_scale || cache->slots[slot].waits;
        }
        codes_afresh |= slot == TQ_NONE && label.from == TQ_FROM_FOREIGN;
    }
    if (codes_afresh && !tq_tiles_hold_rows(cache, TQ_VALUES)) {
        return store_foreign_values(cache, *part);
    }
    tq_store_tiles(cache, part);
    return TQ_OK;
}

static tq_status import_values(tq_cache *cache, const tq_transfer *transfer) {
    tq_status status = TQ_OK;
    for (int first = 0; status == TQ_OK && first < transfer->count; first += TQ_TRANSFER_CELLS) {
        const tq_transfer part = tq_transfer_window(cache, transfer, first, TQ_TRANSFER_CELLS);
        status = import_some_values(cache, &part);
    }
    start_sequence(cache);
    return status;
}

tq_status tq_cache_import(tq_cache *cache, tq_side side, int32_t first_cell, int count, const tq_half *rows) {
    tq_transfer transfer = {.side = side, .first_cell = first_cell, .count = count, .rows = (tq_half *)rows};
    tq_status status = tq_transfer_begin(cache, &transfer);
    if (status == TQ_OK) {
        tq_window_cancel_seal(cache);
        status = side == TQ_KEYS ? import_keys(cache, &transfer) : import_values(cache, &transfer);
    }
    if (status == TQ_OK) {
        status = tq_mirror_status(cache);
    }
    tq_transfer_end(cache, &transfer);
    return status;
}
