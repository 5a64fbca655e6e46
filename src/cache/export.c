// Rows as f16, with the labels that let an import find their codes again. An export changes no cell.
#include "cache/frames.h"
#include "cache/labels.h"
#include "cache/rows.h"
#include "cache/transfer.h"
#include "cache/turns.h"

#include <stdlib.h>

typedef struct {
    tq_cache *cache;
    tq_label_sizes sizes;
    uint8_t *label;
    uint8_t *turns; // these two as they travel
    uint8_t *frame;
    tq_tag described; // the frame that is there, or TQ_TAG_EMPTY
    uint64_t frame_hash;
    uint64_t turns_hash;
} exporter;

// Each export hands out the pieces from the first on. The frame's own then come first, and a frame that has lost most
// of its cells still arrives if other frames bring its basis.
static void start_pieces_again(tq_cache *cache) {
    for (int frame = 1; frame < cache->frame_end; frame++) {
        cache->frames[frame].exported = 0;
    }
    for (int basis = 0; basis < cache->basis_end; basis++) {
        cache->bases[basis].exported = 0;
    }
    cache->turns_exported = 0;
}

static void describe_frame(exporter *self, tq_tag frame) {
    tq_cache *cache = self->cache;
    const tq_frame *entry = &cache->frames[frame];
    if (entry->shift != 0 && self->turns_hash == 0) {
        self->turns_hash = tq_turns_describe(cache, self->turns);
    }
    const tq_frame_header header = {tq_basis_hash(cache, entry->basis), entry->shift ? self->turns_hash : 0,
                                    entry->shift};
    memcpy(self->frame, &header, sizeof header);
    memcpy(self->frame + sizeof header, tq_frame_head_of(cache, frame, 0), cache->layout.frame_bytes);
    self->frame_hash = tq_hash_words(0, self->frame, self->sizes.whole_bytes[TQ_WHOLE_FRAME], UINT64_MAX);
    self->described = frame;
}

// Returns a count of pieces, and advances it.
static int next_of(int32_t *count, int period) {
    const int now = *count % period;
    *count = now + 1;
    return now;
}

static void add_next_piece(exporter *self, tq_tag frame, tq_label *label) {
    tq_cache *cache = self->cache;
    tq_frame *entry = &cache->frames[frame];
    const int *pieces = self->sizes.pieces;
    if (self->described != frame) {
        describe_frame(self, frame);
    }
    const int unshifted = pieces[TQ_WHOLE_FRAME] + pieces[TQ_WHOLE_BASIS];
    const int turn = next_of(&entry->exported, unshifted + (entry->shift ? pieces[TQ_WHOLE_TURNS] : 0));
    const uint8_t *whole = self->frame;
    label->frame = tq_frame_name(self->frame_hash);
    label->kind = TQ_WHOLE_FRAME;
    label->piece_number = turn;
    if (turn >= unshifted) {
        whole = self->turns;
        label->kind = TQ_WHOLE_TURNS;
        label->whole = (uint32_t)self->turns_hash;
        label->piece_number = next_of(&cache->turns_exported, pieces[TQ_WHOLE_TURNS]);
    } else if (turn >= pieces[TQ_WHOLE_FRAME]) {
        whole = tq_basis_data(cache, entry->basis);
        label->kind = TQ_WHOLE_BASIS;
        label->whole = (uint32_t)tq_basis_hash(cache, entry->basis);
        label->piece_number = next_of(&cache->bases[entry->basis].exported, pieces[TQ_WHOLE_BASIS]);
    }
    label->piece = whole + (size_t)label->piece_number * self->sizes.piece_bytes;
}

// A number near f16's largest may decode to a larger one. Codes themselves have no infinity.
static void keep_finite(tq_half *row, size_t length) {
    for (size_t i = 0; i < length; i++) {
        row[i] = (tq_half)(row[i] - ((row[i] & TQ_HALF_MAGNITUDE) == TQ_HALF_EXPONENT));
    }
}

static void finish_row(exporter *self, const tq_transfer *one) {
    const tq_cache *cache = self->cache;
    const int cell = one->first_cell;
    const int slot = tq_slot_of(cache, cell);
    const bool in_tile = tq_is_in_tile(cache, one->side, cell);
    if (tq_side_of(cache, one->side)->format != TQ_HALVES && (in_tile || one->side == TQ_VALUES)) {
        keep_finite(one->rows, tq_row_length(cache, one->side));
    }
    if (tq_tag_of(cache, cell) == TQ_TAG_EMPTY || (one->side == TQ_VALUES && !in_tile)) {
        return;
    }
    tq_label label = {
        .from = in_tile ? TQ_FROM_SEALED : TQ_FROM_WINDOW,
        .has_value_scale =
            tq_row_part_of(cache, one->side, TQ_VALUES).size > 0 && tq_is_in_tile(cache, TQ_VALUES, cell),
    };
    if (!in_tile) {
        label.place = cache->slots[slot].rating > 0 ? TQ_SINK_PLACE : cache->slots[slot].first;
    }
    if (self->sizes.bytes > 0 && tq_frame_for(cache, cell) != TQ_TAG_EMPTY) {
        add_next_piece(self, tq_frame_for(cache, cell), &label);
    }
    tq_label_write(cache, &self->sizes, one->side, &label, one->scales, self->label, one->rows);
}

static tq_status export_rows(tq_cache *cache, const tq_transfer *transfer) {
    exporter self = {.cache = cache};
    if (transfer->side == TQ_KEYS) {
        self.sizes = tq_label_sizes_of(cache);
    }
    const size_t *bytes = self.sizes.whole_bytes;
    self.label = malloc(1 + self.sizes.bytes + bytes[TQ_WHOLE_TURNS] + bytes[TQ_WHOLE_FRAME]);
    if (!self.label) {
        return TQ_ERROR_MEMORY;
    }
    self.turns = self.label + self.sizes.bytes;
    self.frame = self.turns + bytes[TQ_WHOLE_TURNS];
    if (transfer->side == TQ_KEYS) {
        if (transfer->first_cell < cache->export_end) {
            start_pieces_again(cache);
        }
        cache->export_end = transfer->first_cell + transfer->count;
    }
    tq_status status = TQ_OK;
    const int at_once = cache->mirror ? TQ_TRANSFER_CELLS : TQ_TILE;
    for (int first = 0; status == TQ_OK && first < transfer->count; first += at_once) {
        tq_transfer part = tq_transfer_window(cache, transfer, first, at_once);
        part.known = nullptr;
        tq_read_cells(cache, &part);
        status = tq_mirror_status(cache);
        for (int i = 0; status == TQ_OK && i < part.count; i++) {
            const tq_transfer one = tq_transfer_part(cache, &part, i, i + 1);
            finish_row(&self, &one);
        }
    }
    free(self.label);
    return status;
}

tq_status tq_cache_export(tq_cache *cache, tq_side side, int32_t first_cell, int count, tq_half *rows) {
    tq_transfer transfer = {.side = side, .first_cell = first_cell, .count = count, .rows = rows};
    tq_status status = tq_transfer_begin(cache, &transfer);
    if (status == TQ_OK) {
        status = export_rows(cache, &transfer);
    }
    tq_transfer_end(cache, &transfer);
    return status;
}
