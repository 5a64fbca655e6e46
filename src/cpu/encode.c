// Turns rows into codes, one cell in each lane. The trellis search limits it, at about 75 vector operations per channel
// and candidate scale.
#include "codec/trellis.h"
#include "cpu/level.h"
#include "cpu/row_kernels.h"

// One lane's worth of a batch.
typedef struct {
    const tq_code_batch *batch;
    tq_side side;
    int first;
    int count;
    int size;
    vf x[TQ_MAX_HEAD_SIZE];
    vi codes[TQ_MAX_HEAD_SIZE]; // the search's trace, until it is traced back
    vi trace[TQ_MAX_HEAD_SIZE]; // of the candidate being tried
    vi broken;                  // lanes whose row is not finite
} lanes;

static_assert(sizeof(lanes) <= sizeof((tq_coding *)0)->engine, "the scratch must hold a batch");

// Spare lanes repeat the last cell.
static int cell_in_lane(const lanes *work, int lane) {
    return work->first + TQ_MIN(lane, work->count - 1);
}

static void fill_lanes(lanes *work) {
    vi usable = ~(vi){};
    for (int i = 0; i < work->size; i += TQ_LANES) {
        vu square[TQ_LANES];
        TQ_UNROLL
        for (int lane = 0; lane < TQ_LANES; lane++) {
            square[lane] =
                v_load_words(work->batch->scratch->rows + (size_t)cell_in_lane(work, lane) * (size_t)work->size + i);
        }
        v_transpose(square);
        TQ_UNROLL
        for (int k = 0; k < TQ_LANES; k++) {
            work->x[i + k] = (vf)square[k];
            usable &= v_abs((vf)square[k]) < 1e18F;
        }
    }
    for (int i = 0; i < work->size; i++) {
        work->x[i] = (vf)((vi)work->x[i] & usable);
    }
    work->broken = ~usable;
}

static vi known_scales(const lanes *work, int index) {
    vi scales = {};
    for (int lane = 0; lane < TQ_LANES; lane++) {
        scales[lane] = work->batch->known_scales[cell_in_lane(work, lane)][index];
    }
    return scales;
}

static bool none_of(vi chosen) {
    return v_sum(v_float(chosen)) == 0;
}

static vf root_mean_square(const vf *x, int size) {
    vf energy = {};
    for (int i = 0; i < size; i++) {
        energy += x[i] * x[i];
    }
    for (int lane = 0; lane < TQ_LANES; lane++) {
        energy[lane] = sqrtf(energy[lane] / (float)size);
    }
    return energy;
}

static vf largest_magnitude(const vf *x, int size) {
    vf largest = {};
    for (int i = 0; i < size; i++) {
        largest = v_max(v_abs(x[i]), largest);
    }
    return largest;
}

static float stretch_for(const lanes *work, int width) {
    return work->batch->known_scales ? 1 : tq_stretch(work->side == TQ_KEYS, width);
}

// Keeps a candidate in the lanes where it is better, and returns those lanes.
static vi keep_better(tq_paths *best, const tq_paths *candidate, vi *trace, const vi *candidate_trace, int size) {
    const vi better = tq_paths_least(candidate) < tq_paths_least(best);
    for (int state = 0; state < TQ_STATES; state++) {
        best->error[state] = v_select(better, candidate->error[state], best->error[state]);
    }
    for (int i = 0; i < size; i++) {
        trace[i] = v_select_int(better, candidate_trace[i], trace[i]);
    }
    return better;
}

// ---- Keys ----

static vf rung_values(vi rungs) {
    return (vf)(rungs << TQ_RUNG_SHIFT);
}

// nibbles[0] gets the exponent, and nibbles[1 + band] the band's offset, or the lowest of its candidates.
static void choose_key_scales(const lanes *work, tq_basis basis, vi *nibbles) {
    const int bands = work->size / TQ_BAND;
    const int spare = basis.widths[0] == TQ_BYTE_WIDTH ? 0 : TQ_KEY_CANDIDATES - 1;
    vi highest = {};
    for (int band = 0; band < bands; band++) {
        const vf *x = work->x + band * TQ_BAND;
        const int width = basis.widths[band];
        const vf peak = largest_magnitude(x, TQ_BAND);
        const vf scale = width == TQ_BYTE_WIDTH
                             ? peak / TQ_BYTE_REACH
                             : root_mean_square(x, TQ_BAND) * (stretch_for(work, width) / tq_band_spread(width));
        nibbles[1 + band] = ((vi)scale >> TQ_RUNG_SHIFT) + (width == TQ_BYTE_WIDTH ? 1 : -1) - basis.rungs[band];
        highest = v_select_int(nibbles[1 + band] > highest, nibbles[1 + band], highest);
    }
    const vi excess = highest + spare - TQ_OFFSET_TOP;
    nibbles[0] = v_clamp_int((excess + TQ_RUNGS_PER_OCTAVE - 1) / TQ_RUNGS_PER_OCTAVE, 0, TQ_EXPONENT_TOP);
    for (int band = 0; band < bands; band++) {
        nibbles[1 + band] = v_clamp_int(nibbles[1 + band] - nibbles[0] * TQ_RUNGS_PER_OCTAVE, 0, TQ_OFFSET_TOP - spare);
    }
}

static vf band_scale(tq_basis basis, const vi *nibbles, int band) {
    return rung_values(basis.rungs[band] + nibbles[1 + band] + nibbles[0] * TQ_RUNGS_PER_OCTAVE);
}

static bool follow_keys(lanes *work, tq_basis basis, const vi *nibbles) {
    vi state = {};
    vi unsure = {};
    for (int band = 0; band < work->size / TQ_BAND; band++) {
        unsure |= tq_follow_path(&tq_codebooks[basis.widths[band]], work->x + band * TQ_BAND,
                                 1 / band_scale(basis, nibbles, band), &state, work->codes + band * TQ_BAND);
    }
    return none_of(unsure);
}

static void search_keys(lanes *work, tq_basis basis, vi *nibbles) {
    const int bands = work->size / TQ_BAND;
    const int candidates = work->batch->known_scales ? 1 : TQ_KEY_CANDIDATES;
    tq_paths paths = tq_paths_start();
    for (int band = 0; band < bands; band++) {
        const tq_codebook *book = &tq_codebooks[basis.widths[band]];
        const float stretch = stretch_for(work, basis.widths[band]);
        const tq_paths before = paths;
        const vi lowest = nibbles[1 + band];
        vi *trace = work->codes + band * TQ_BAND;
        for (int step = 0; step < candidates; step++) {
            // Errors are counted relative to the token's exponent, which keeps them in range.
            const vf relative = rung_values(basis.rungs[band] + lowest + step);
            const vf scale = rung_values(basis.rungs[band] + lowest + step + nibbles[0] * TQ_RUNGS_PER_OCTAVE);
            tq_paths tried = before;
            vi tried_trace[TQ_BAND];
            tq_paths_extend(&tried, book, work->x + band * TQ_BAND, stretch / scale, relative * relative,
                            step ? tried_trace : trace);
            if (step == 0) {
                paths = tried;
            } else {
                const vi better = keep_better(&paths, &tried, trace, tried_trace, TQ_BAND);
                nibbles[1 + band] = v_select_int(better, lowest + step, nibbles[1 + band]);
            }
        }
        // A loud band's error would otherwise drown the differences that a quiet one makes.
        const vf least = tq_paths_least(&paths);
        for (int state = 0; state < TQ_STATES; state++) {
            paths.error[state] -= least;
        }
    }
    vi state = tq_paths_best_state(&paths);
    for (int band = bands - 1; band >= 0; band--) {
        state = tq_trace_back(&tq_codebooks[basis.widths[band]], state, work->codes + band * TQ_BAND);
    }
}

static void round_keys(lanes *work, tq_basis basis, const vi *nibbles) {
    for (int i = 0; i < work->size; i++) {
        const vf scale = band_scale(basis, nibbles, i / TQ_BAND);
        work->codes[i] = v_round(v_min(v_max(work->x[i] / scale, v_splat(-127)), v_splat(127))) & 0xFF;
    }
}

static void replace_bits(uint32_t *words, vu mask, vu bits) {
    v_store_words(words, (v_load_words(words) & ~mask) | (bits & mask));
}

// Stores the keys whose cells lie in the vector of cells that starts at `first_cell`.
static void store_keys_at(const tq_cache *cache, const lanes *work, tq_basis basis, const vi *nibbles, int first_cell) {
    vu sources = {};
    vu present = {};
    for (int lane = 0; lane < work->count; lane++) {
        const vu here = (vu)(v_lane_numbers() == (uint32_t)(work->batch->cells[work->first + lane] - first_cell));
        sources |= here & (uint32_t)lane;
        present |= here;
    }
    const int row = first_cell % TQ_TILE / 16;
    uint32_t *words = (uint32_t *)tq_tile(cache, TQ_KEYS, work->batch->head, first_cell / TQ_TILE) + first_cell % 16;
    for (int i = 0; i <= work->size / TQ_BAND; i++, words += TQ_PLANE_WORDS) {
        replace_bits(words, present & 0xFU << 4 * row, v_shuffle((vu)nibbles[i], (vu)nibbles[i], sources) << 4 * row);
    }
    for (int quad = 0; quad < work->size / 4; quad++) {
        const vu *codes = (const vu *)work->codes + 4 * quad;
        const vu joined = codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24;
        const vu bytes = v_shuffle(joined, joined, sources);
        const int width = basis.widths[quad / 4];
        if (width == TQ_BYTE_WIDTH) {
            replace_bits(words + quad * TQ_TILE + 16 * row, present, bytes);
            continue;
        }
        for (int bit = 0; bit < width; bit++, words += TQ_PLANE_WORDS) {
            replace_bits(words, present & 0x01010101U << row, bytes >> bit << row);
        }
    }
}

static void store_keys(const tq_cache *cache, const lanes *work, tq_basis basis, const vi *nibbles) {
    const int32_t *cells = work->batch->cells + work->first;
    for (int lane = 0; lane < work->count; lane++) {
        if (lane == 0 || cells[lane] / TQ_LANES != cells[lane - 1] / TQ_LANES) {
            store_keys_at(cache, work, basis, nibbles, cells[lane] / TQ_LANES * TQ_LANES);
        }
    }
}

static void encode_keys(const tq_cache *cache, lanes *work) {
    const tq_code_batch *batch = work->batch;
    const tq_basis basis = tq_basis_of(cache, cache->frames[batch->frame].basis, batch->head);
    const tq_frame_head *frame = tq_frame_head_of(cache, batch->frame, batch->head);
    float mean[TQ_MAX_HEAD_SIZE];
    tq_load_bytes((const uint8_t *)frame->means, mean, work->size);
    for (int lane = 0; lane < work->count; lane++) {
        float *row = batch->scratch->rows + (size_t)(work->first + lane) * (size_t)work->size;
        float coded[TQ_MAX_HEAD_SIZE];
        tq_code_key(basis, row, coded, work->size);
        for (int i = 0; i < work->size; i += TQ_LANES) {
            v_store(row + i, (v_load(coded + i) - v_load(mean + i)) * (1 / frame->gain));
        }
    }
    fill_lanes(work);

    vi nibbles[1 + TQ_MAX_BANDS] = {};
    for (int i = 0; batch->known_scales && i <= work->size / TQ_BAND; i++) {
        nibbles[i] = known_scales(work, i);
    }
    if (!batch->known_scales) {
        choose_key_scales(work, basis, nibbles);
    }
    if (cache->layout.keys.format == TQ_BYTES) {
        round_keys(work, basis, nibbles);
    } else if (!batch->known_scales || !follow_keys(work, basis, nibbles)) {
        search_keys(work, basis, nibbles);
    }
    nibbles[0] |= work->broken & TQ_EXPONENT_NAN;
    store_keys(cache, work, basis, nibbles);
}

// ---- Values ----

static tq_paths search_values_at(const lanes *work, const tq_side_layout *values, vi scale_codes, vi *trace) {
    const vf scale = v_scale_value((vu)v_clamp_int(scale_codes, 1, TQ_SCALE_TOP));
    tq_paths paths = tq_paths_start();
    for (int band = 0; band < tq_bands(values); band++) {
        const int width = tq_value_width(values, band);
        const vf step = scale * tq_value_unit(values, band);
        tq_paths_extend(&paths, &tq_codebooks[width], work->x + band * TQ_BAND, stretch_for(work, width) / step,
                        step * step, trace + band * TQ_BAND);
    }
    return paths;
}

static bool follow_values(lanes *work, const tq_side_layout *values) {
    const vf scale = v_scale_value((vu)known_scales(work, 0));
    vi state = {};
    vi unsure = ~(scale > 0);
    for (int band = 0; band < tq_bands(values); band++) {
        unsure |= tq_follow_path(&tq_codebooks[tq_value_width(values, band)], work->x + band * TQ_BAND,
                                 1 / (scale * tq_value_unit(values, band)), &state, work->codes + band * TQ_BAND);
    }
    return none_of(unsure);
}

// Returns the scale bytes.
static vi search_values(lanes *work, const tq_side_layout *values) {
    const int last_width = tq_value_width(values, tq_bands(values) - 1);
    const vf wanted =
        root_mean_square(work->x, work->size) * (stretch_for(work, last_width) / tq_band_spread(last_width));
    const vi lowest = work->batch->known_scales ? known_scales(work, 0)
                                                : v_clamp_int(((vi)wanted >> TQ_SCALE_SHIFT) - TQ_SCALE_BASE, 1,
                                                              TQ_SCALE_TOP + 1 - TQ_VALUE_CANDIDATES);
    vi scales = lowest;
    tq_paths paths = search_values_at(work, values, lowest, work->codes);
    for (int step = 1; !work->batch->known_scales && step < TQ_VALUE_CANDIDATES; step++) {
        const tq_paths tried = search_values_at(work, values, lowest + step, work->trace);
        scales = v_select_int(keep_better(&paths, &tried, work->codes, work->trace, work->size), lowest + step, scales);
    }
    vi state = tq_paths_best_state(&paths);
    for (int band = tq_bands(values) - 1; band >= 0; band--) {
        state = tq_trace_back(&tq_codebooks[tq_value_width(values, band)], state, work->codes + band * TQ_BAND);
    }
    return (scales & (wanted > 0)) | (work->broken & TQ_SCALE_NAN);
}

static void encode_values(const tq_cache *cache, lanes *work) {
    const tq_side_layout *values = &cache->layout.values;
    fill_lanes(work);
    const bool followed = work->batch->known_scales && follow_values(work, values);
    const vi scales = followed ? known_scales(work, 0) : search_values(work, values);
    vu *by_cell = (vu *)work->codes;
    for (int i = 0; i < work->size; i += TQ_LANES) {
        v_transpose(by_cell + i);
    }
    for (int lane = 0; lane < work->count; lane++) {
        const int cell = work->batch->cells[work->first + lane];
        const int token = cell % TQ_TILE;
        const int place = 8 * tq_byte_in_quad(token) + tq_quad_of(token) % 8;
        uint8_t *tile = tq_tile(cache, TQ_VALUES, work->batch->head, cell / TQ_TILE);
        tile[token] = (uint8_t)scales[lane];
        for (int bit = 0, size; (size = tq_value_plane_size(values, bit)) > 0; bit++) {
            uint32_t *plane = (uint32_t *)(tile + TQ_TILE) + tq_value_plane_offset(values, bit, tq_quad_of(token) / 8);
            for (int i = 0; i < size; i += TQ_LANES) {
                replace_bits(plane + i, v_splat_word(1U << place), by_cell[i + lane] >> bit << place);
            }
        }
    }
}

void TQ_LEVEL(tq_encode)(const tq_cache *cache, tq_side side, const tq_code_batch *batch) {
    lanes *work = (lanes *)batch->scratch->engine;
    work->batch = batch;
    work->side = side;
    work->size = tq_side_of(cache, side)->size;
    for (work->first = 0; work->first < batch->count; work->first += TQ_LANES) {
        work->count = TQ_MIN(TQ_LANES, batch->count - work->first);
        if (side == TQ_KEYS) {
            encode_keys(cache, work);
        } else {
            encode_values(cache, work);
        }
    }
}
