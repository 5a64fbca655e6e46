#include "cache/layout.h"

#include "cache/cache.h"

enum {
    SHORT_CONTEXT = 8192,  // from here on, a turbo type may take half a bit more than its name says
    LONG_CONTEXT = 131072, // and from here, with heads of 128 or more, a quarter
    LEAST_WINDOW = 80,
    USUAL_WINDOW = 192,
    CELLS_PER_WINDOW_SLOT =
        128, // a slot takes four times as long to read as a sealed cell, so more need a long context
};

// The host never says which cells it has freed, so frames and bases stay in use until their last cell is written
// again. The pools have room for such leftovers, and for the short frames that roll-backs and shifts leave.
enum {
    CELLS_PER_BASIS = 4096,
    LEAST_BASES = 4,
    BASES_PER_SEQUENCE = 12,
    FRAMES_PER_SEQUENCE = 4,
    MOST_SPARE = 16, // each step of spare room adds a sixteenth to both pools
};

static int half_bits(tq_type type) {
    return 4 + (int)type - TQ_TURBO2;
}

static tq_side_layout side_of(tq_type type, int size) {
    if (size == 0 || type == TQ_F16) {
        return (tq_side_layout){.format = TQ_HALVES, .size = size};
    }
    if (type == TQ_Q8_0) {
        return (tq_side_layout){.format = TQ_BYTES, .size = size};
    }
    return (tq_side_layout){.format = TQ_PLANES, .size = size, .planes = half_bits(type) * (size / TQ_BAND) / 2};
}

static int at_most_cells(const tq_layout *layout, int64_t count) {
    return (int)TQ_MIN(count, layout->cells);
}

// There are always more frames than bases and full tiles together. So when all are in use, two that share a basis
// have few enough cells to be fitted as one.
static void derive_budget(tq_layout *layout) {
    const int64_t others = layout->sequences - 1;
    const int64_t full_frames = TQ_CEIL_DIV(layout->cells, layout->frame_length);
    const int64_t bases = (LEAST_BASES + layout->cells / CELLS_PER_BASIS) * (MOST_SPARE + layout->spare) / MOST_SPARE +
                          others * BASES_PER_SEQUENCE;
    const int64_t frames = full_frames + full_frames * (1 + 2 * layout->spare) / (2 * MOST_SPARE) + bases + 2 +
                           others * FRAMES_PER_SEQUENCE;
    layout->slots = at_most_cells(layout, (int64_t)layout->sequences * (layout->window + TQ_FIRST_TOKENS));
    layout->lineages = at_most_cells(layout, TQ_MAX(layout->slots / (2 * TQ_FIRST_TOKENS), 2 * layout->sequences));
    layout->statistics = at_most_cells(layout, 1 + 2 * others);
    layout->frames = tq_has_frames(layout) ? (int)TQ_MIN(frames, layout->cells + 1) : 0;
    layout->bases = tq_has_frames(layout) ? (int)TQ_MIN(bases, layout->cells + LEAST_BASES) : 0;
    layout->slot_capacity = at_most_cells(layout, (int64_t)layout->slots + TQ_MAX_BATCH + 2 * TQ_LONGEST_RUN);
    const bool are_short = layout->frames < TQ_SHORT_TAG_SLOT && layout->slot_capacity <= TQ_SHORT_TAG_SLOTS;
    layout->tag_bytes = are_short ? sizeof(uint16_t) : sizeof(tq_tag);
}

static void derive_sizes(tq_layout *layout, int window) {
    tq_side_layout *keys = &layout->keys;
    tq_side_layout *values = &layout->values;
    const size_t heads = (size_t)layout->heads;
    const size_t plane_bytes = TQ_TILE * TQ_BAND / 8;

    keys->row_bytes = (size_t)keys->size * sizeof(tq_half);
    keys->tile_bytes = TQ_TILE * keys->row_bytes;
    if (tq_has_frames(layout)) {
        const int planes = keys->format == TQ_BYTES ? tq_bands(keys) * TQ_BYTE_WIDTH : keys->planes;
        keys->tile_bytes = tq_key_codes_offset(keys) * sizeof(uint32_t) + (size_t)planes * plane_bytes;
        layout->frame_bytes = heads * tq_frame_head_bytes(keys->size);
        layout->basis_bytes = heads * tq_basis_bytes(keys->size);
    }
    values->row_bytes = (size_t)values->size + (size_t)(values->format == TQ_HALVES ? values->size : tq_bands(values));
    values->tile_bytes =
        values->format == TQ_PLANES ? TQ_TILE + (size_t)values->planes * plane_bytes : TQ_TILE * values->row_bytes;
    layout->slot_bytes = TQ_CEIL_DIV(heads * (keys->row_bytes + values->row_bytes), 2) * 2;

    layout->tiles = TQ_CEIL_DIV(layout->cells, TQ_TILE);
    layout->window = window;
    // A frame is fitted on tokens that are still in the window, beside its sinks.
    layout->frame_length = TQ_MIN(TQ_TILE, window - window / TQ_WINDOW_PER_SINK);
    derive_budget(layout);
}

size_t tq_layout_bytes(const tq_layout *layout) {
    const size_t tile = (size_t)layout->heads * (layout->keys.tile_bytes + layout->values.tile_bytes);
    return sizeof(tq_cache) + (size_t)layout->tiles * (tile + TQ_TILE * (size_t)layout->tag_bytes) +
           (size_t)(1 + layout->frames) * (sizeof(tq_frame) + layout->frame_bytes) +
           (size_t)layout->bases * (sizeof(tq_basis_use) + layout->basis_bytes) +
           (size_t)layout->slots * (sizeof(tq_slot) + layout->slot_bytes) +
           (size_t)layout->lineages * sizeof(tq_lineage) +
           (size_t)(layout->statistics + 1) * (sizeof(int32_t) + tq_statistics_bytes(layout));
}

static double nominal_bits(tq_type type) {
    return tq_type_is_turbo(type) ? half_bits(type) / 2.0 : type == TQ_Q8_0 ? 8.5 : 16;
}

// Sets the largest window that the bits of one sequence allow, and gives what is left to the pools. Returns false if
// not even the least window fits.
static bool fit_window(tq_layout *layout, double code_bits) {
    tq_layout trial = *layout;
    trial.cells = TQ_CEIL_DIV(TQ_MAX(layout->cells, SHORT_CONTEXT), TQ_TILE) * TQ_TILE;
    trial.sequences = 1;
    trial.spare = 0;
    const int channels = layout->keys.size + layout->values.size;
    const double allowance = trial.cells >= LONG_CONTEXT && channels >= 2 * 128 ? 0.25 : 0.5;
    const double budget = (code_bits + allowance * channels) * layout->heads * trial.cells / 8;
    // Among a few sequences one may well fill the cache. Among many, each has only its share of the cells.
    const int context = trial.cells / TQ_CEIL_DIV(layout->sequences, TQ_USUAL_SEQUENCES);
    const int wanted = TQ_CLAMP(context / CELLS_PER_WINDOW_SLOT, USUAL_WINDOW, TQ_LARGEST_WINDOW);
    for (int step = MOST_SPARE + wanted; step >= LEAST_WINDOW; step--) {
        layout->window = TQ_MIN(step, wanted);
        layout->spare = trial.spare = step - layout->window;
        derive_sizes(&trial, layout->window);
        if ((double)tq_layout_bytes(&trial) <= budget) {
            return true;
        }
    }
    return false;
}

static bool is_head_size(int size) {
    return size > 0 && size <= TQ_MAX_HEAD_SIZE && size % TQ_BAND == 0;
}

static tq_status check(const tq_config *config) {
    if (!config || (unsigned)config->key_type >= TQ_TYPE_COUNT || (unsigned)config->value_type >= TQ_TYPE_COUNT ||
        config->cells < 1 || config->heads < 1) {
        return TQ_ERROR_ARGUMENT;
    }
    if (config->cells > TQ_MAX_CELLS || config->heads > TQ_MAX_HEADS) {
        return TQ_ERROR_LIMIT;
    }
    const int shared = config->values_in_keys ? config->value_size : 0;
    if (!is_head_size(config->key_size) || !is_head_size(config->value_size) || shared > config->key_size) {
        return TQ_ERROR_SHAPE;
    }
    const bool rope_fits = tq_rope_fits(config->rope, config->key_size) && config->rope.offset >= shared;
    return config->rope.size == 0 || rope_fits ? TQ_OK : TQ_ERROR_ARGUMENT;
}

tq_status tq_layout_plan(const tq_config *config, int sequences, tq_layout *layout) {
    const tq_status status = sequences >= 1 ? check(config) : TQ_ERROR_ARGUMENT;
    if (status != TQ_OK) {
        return status;
    }
    const int shared = config->values_in_keys ? config->value_size : 0;
    const tq_type value_type = shared ? config->key_type : config->value_type;
    *layout = (tq_layout){
        .keys = side_of(config->key_type, config->key_size - shared),
        .values = side_of(value_type, config->value_size),
        .shared = shared,
        .rope = {config->rope.size, config->rope.offset - shared, config->rope.halves},
        .cells = config->cells,
        .heads = config->heads,
        .sequences = TQ_MIN(sequences, config->cells),
    };
    const double code_bits =
        nominal_bits(config->key_type) * layout->keys.size + nominal_bits(value_type) * layout->values.size;
    // With few or small heads the fixed costs can use up the allowance. Values then give up a plane for the window.
    const bool has_budget = layout->keys.format == TQ_PLANES && layout->values.format == TQ_PLANES;
    if (!fit_window(layout, code_bits) && has_budget && layout->values.size >= 64) {
        layout->values.planes--;
        fit_window(layout, code_bits);
    }
    derive_sizes(layout, layout->window);
    return TQ_OK;
}

tq_status tq_cache_size(const tq_config *config, size_t *bytes) {
    return tq_cache_size_for(config, 1, bytes);
}

tq_status tq_cache_size_for(const tq_config *config, int sequences, size_t *bytes) {
    tq_layout layout;
    const tq_status status = bytes ? tq_layout_plan(config, sequences, &layout) : TQ_ERROR_ARGUMENT;
    if (status == TQ_OK) {
        *bytes = tq_layout_bytes(&layout);
    }
    return status;
}
