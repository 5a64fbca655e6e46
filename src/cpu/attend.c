// Attention's loop, for every vector level. It takes 128 cells at a time: the window's slots first, since they hold
// the largest scores, then the tiles. Each block is unpacked once for all of a task's queries.
#include "cpu/level.h"
#include "cpu/scores.h"

// Unless the cache is dense, the values that one query skips carry at most this share of its attention.
static constexpr float SKIPPED_SHARE = 1.0F / 256;

enum { TILES_TO_EXPECT = 4 };

// Just under log2(255).
static constexpr float LARGEST_WEIGHT_BITS = 7.994F;

// ---- Softmax ----

// A sealed value's scale goes into its weight by way of the score, so that one maximum serves softmax and rounding.
typedef struct {
    vf logarithms[TQ_TILE_VECTORS];
    vf inverses[TQ_TILE_VECTORS];
} scale_terms;

static void load_value_scales(state *s, scale_terms *terms) {
    const uint8_t *codes = tq_tile(s->cache, TQ_VALUES, s->task->head, s->block.tile);
    prefetch(codes + 2 * s->cache->layout.values.tile_bytes, TQ_TILE);
    for (int i = 0; i < TQ_TILE_VECTORS; i++) {
        const vi code = v_load_bytes((const int8_t *)codes + i * TQ_LANES) & 0xFF;
        v_store(s->value_scales + i * TQ_LANES, v_scale_value((vu)code));
        // log2(1 + f), within 10^-4 for eighths. A value of zeros counts as one of the least scale.
        const vi bits = code + TQ_SCALE_BASE;
        const vf f = v_float(bits & 7) * 0.125F;
        const vf fraction = f * (1.439448F + f * (-0.684870F + f * (0.338046F - f * 0.093406F)));
        terms->logarithms[i] = (vf)((vi)(v_float((bits >> 3) - 127) + fraction) | (code == TQ_SCALE_NAN));
        terms->inverses[i] = 1 / (vf)(bits << TQ_SCALE_SHIFT);
    }
}

// Hides what a row does not see, and finds its peak.
TQ_INLINE void find_peak(state *s, int row, const scale_terms *terms, bool sees_all) {
    const columns seen = s->block.seen[row];
    vf highest[2] = {v_splat(TQ_NO_SCORE), v_splat(TQ_NO_SCORE)};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_VECTORS; i++) {
        float *scores = s->scores[row] + i * TQ_LANES;
        vf score = terms ? v_load(scores) + terms->logarithms[i] : v_load(scores);
        score = sees_all ? score : select_columns(&seen, i * TQ_LANES, score, v_splat(-INFINITY));
        v_store(scores, score);
        highest[i % 2] = v_max(score, highest[i % 2]);
    }
    s->peaks[row] = v_largest(v_max(highest[0], highest[1]));
}

TQ_INLINE void weigh_row(state *s, int row, const scale_terms *terms) {
    vf weights[TQ_TILE_VECTORS];
    vf masses[2] = {};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_VECTORS; i++) {
        weights[i] = v_exp2(v_load(s->scores[row] + i * TQ_LANES) - s->peaks[row] + LARGEST_WEIGHT_BITS);
        masses[i % 2] += terms ? weights[i] * terms->inverses[i] : weights[i];
    }
    s->masses[row] = v_sum(masses[0] + masses[1]);
    if (terms) {
        tq_quantize_weights(weights, &s->weights[row]);
    } else {
        memcpy(s->scores[row], weights, sizeof weights);
    }
}

// Turns scores into weights of up to 255, as bytes if there are `terms`. Two passes let rows overlap in the CPU.
TQ_INLINE void weigh_rows(state *s, const scale_terms *terms) {
    for (int row = 0; row < s->rows; row++) {
        is_full(s->block.seen[row]) ? find_peak(s, row, terms, true) : find_peak(s, row, terms, false);
    }
    for (int row = 0; row < s->rows; row++) {
        s->masses[row] = 0;
        if (!is_empty(s->block.seen[row])) {
            weigh_row(s, row, terms);
        }
    }
}

// Adds the block's weights to the totals, and lists the rows for which they count.
static void update_softmax(state *s) {
    ALIGNED int32_t skipped[TQ_TASK_ROWS];
    for (int row = 0; row < s->rows; row += TQ_LANES) {
        const vf before = v_load(s->origins + row);
        const vf origin = v_max(v_load(s->peaks + row), before);
        const vf fade = v_exp2(before - origin);
        const vf gain = v_exp2(v_load(s->peaks + row) - origin);
        const vf total = v_load(s->totals + row) * fade;
        const vf mass = v_load(s->masses + row) * gain;
        const vi skip = mass <= total * s->skip_below;
        v_store(s->origins + row, v_select(skip, before, origin));
        v_store(s->totals + row, v_select(skip, v_load(s->totals + row), total + mass));
        v_store(s->fades + row, fade);
        v_store(s->gains + row, gain);
        v_store_words(skipped + row, (vu)skip);
    }
    int count = 0;
    for (int row = 0; row < s->rows; row++) {
        s->active[count] = row;
        count += !skipped[row];
    }
    s->active_count = count;
}

// ---- Values ----

static void multiply(float *row, int size, float factor) {
    for (int i = 0; i < size; i += TQ_LANES) {
        v_store(row + i, v_load(row + i) * factor);
    }
}

// What all these queries see is added for them together.
static void add_loaded_rows(state *s, int part, const int *rows, int count) {
    const int size = s->cache->layout.values.size;
    const float *weights[TQ_FLOAT_QUERIES] = {};
    float *sums[TQ_FLOAT_QUERIES] = {};
    uint32_t common = count == TQ_FLOAT_QUERIES ? UINT32_MAX : 0;
    for (int i = 0; i < count; i++) {
        weights[i] = s->scores[rows[i]] + part * TQ_ROW_BLOCK;
        sums[i] = sums_of(s, rows[i]);
        common &= s->block.seen[rows[i]].parts[part];
    }
    if (count == TQ_FLOAT_QUERIES) {
        tq_add_rows(TQ_FLOAT_QUERIES, s->floats, size, weights, common, sums);
    }
    for (int i = 0; i < count; i++) {
        tq_add_rows(1, s->floats, size, weights + i, s->block.seen[rows[i]].parts[part] & ~common, sums + i);
    }
}

static void add_value_rows(state *s) {
    const int size = s->cache->layout.values.size;
    for (int i = 0; i < s->active_count; i++) {
        multiply(sums_of(s, s->active[i]), size, s->fades[s->active[i]]);
        multiply(s->scores[s->active[i]], TQ_TILE, s->gains[s->active[i]]);
    }
    for (int part = 0; part < PARTS; part++) {
        if (s->block.any.parts[part]) {
            load_rows(s, TQ_VALUES, part);
            for (int first = 0; first < s->active_count; first += TQ_FLOAT_QUERIES) {
                add_loaded_rows(s, part, s->active + first, TQ_MIN(s->active_count - first, TQ_FLOAT_QUERIES));
            }
        }
    }
}

static void add_sealed_values(state *s) {
    const tq_side_layout *values = &s->cache->layout.values;
    const uint32_t *levels = s->cache->layout.shared ? s->shared_levels : s->levels;
    if (!s->cache->layout.shared) {
        tq_unpack_values(values, tq_tile(s->cache, TQ_VALUES, s->task->head, s->block.tile), s->levels);
    }
    for (int first = 0; first < s->active_count; first += TQ_PAIR) {
        const int count = TQ_MIN(TQ_PAIR, s->active_count - first);
        tq_level_sum queries[TQ_PAIR] = {};
        for (int i = 0; i < count; i++) {
            const int row = s->active[first + i];
            queries[i] =
                (tq_level_sum){&s->weights[row], sums_of(s, row), s->fades[row], s->gains[row] * s->weights[row].step};
        }
        tq_add_levels(count, levels, values->size, queries);
    }
}

// While tiles are added, each band's sums are in units of its own levels.
static void convert_units(state *s, bool to_levels) {
    const tq_side_layout *values = &s->cache->layout.values;
    for (int band = 0; values->format == TQ_PLANES && band < values->planes % tq_bands(values); band++) {
        const float unit = tq_value_unit(values, band);
        for (int row = 0; row < s->rows; row++) {
            multiply(sums_of(s, row) + band * TQ_BAND, TQ_BAND, to_levels ? 1 / unit : unit);
        }
    }
}

// ---- Blocks ----

static void attend_to_block(state *s, segment *segments, int segment_count) {
    const tq_cache *cache = s->cache;
    const bool key_rows = s->block.tile == TQ_NONE || tq_tiles_hold_rows(cache, TQ_KEYS);
    const bool value_rows = s->block.tile == TQ_NONE || tq_tiles_hold_rows(cache, TQ_VALUES);
    if (key_rows) {
        clear_scores(s);
    } else {
        score_sealed_keys(s, segments, segment_count);
    }
    if (key_rows && cache->layout.keys.size > 0) {
        score_rows(s, TQ_KEYS);
    }
    scale_terms terms;
    if (!value_rows) {
        load_value_scales(s, &terms);
    }
    if (cache->layout.shared) {
        value_rows ? score_rows(s, TQ_VALUES) : score_sealed_values(s);
    }
    if (s->task->attention->softcap != 0) {
        cap_scores(s);
    }
    if (s->task->attention->mask->biased) {
        bias_scores(s);
    }
    value_rows ? weigh_rows(s, nullptr) : weigh_rows(s, &terms);
    update_softmax(s);
    if (s->active_count > 0) {
        value_rows ? add_value_rows(s) : add_sealed_values(s);
    }
}

// Takes the slots from `slot` on that some token sees as the block's next columns, and returns the next to look at. For
// several tokens it pays to read the mask for a run of consecutive cells at once.
static int take_slots(state *s, int slot, int tokens, int *count, columns *by_token) {
    const tq_cache *cache = s->cache;
    const tq_mask *mask = s->task->attention->mask;
    const int cell = cache->slots[slot].cell;
    const int part = *count / TQ_ROW_BLOCK;
    const int place = *count % TQ_ROW_BLOCK;
    uint64_t bits[TQ_TASK_ROWS];
    uint64_t any = 0;
    for (int i = 0; i < tokens; i++) {
        bits[i] = tq_mask_bits(mask, s->task->slice, s->tokens[0] + i, cell);
        any |= bits[i];
    }
    if (!(any & 1)) {
        return cache->slots[slot].newer;
    }
    int run = 0;
    for (; slot != TQ_NONE && place + run < TQ_ROW_BLOCK && any >> run & 1 && cache->slots[slot].cell == cell + run;
         slot = cache->slots[slot].newer, run++) {
        s->block.slots[(*count)++] = slot;
        prefetch(tq_slot_row(cache, TQ_KEYS, s->task->head, slot), cache->layout.keys.row_bytes);
        prefetch(tq_slot_row(cache, TQ_VALUES, s->task->head, slot), cache->layout.values.row_bytes + 63);
    }
    const uint32_t taken = (uint32_t)(((uint64_t)1 << run) - 1);
    for (int i = 0; i < tokens; i++) {
        by_token[i].parts[part] |= ((uint32_t)bits[i] & taken) << place;
    }
    s->block.any.parts[part] |= taken << place;
    return slot;
}

// Slots are taken by age, and only those that are seen. Their numbers and their neighbours depend on earlier requests,
// and must have no say in the order of any sum.
static void attend_to_window(state *s) {
    const int tokens = s->tokens[s->rows - 1] - s->tokens[0] + 1;
    s->block.tile = TQ_NONE;
    for (int slot = s->cache->oldest; slot != TQ_NONE;) {
        columns by_token[TQ_TASK_ROWS];
        memset(by_token, 0, (size_t)tokens * sizeof *by_token);
        s->block.any = (columns){};
        int count = 0;
        while (slot != TQ_NONE && count < TQ_TILE) {
            slot = take_slots(s, slot, tokens, &count, by_token);
        }
        for (int row = 0; row < s->rows; row++) {
            s->block.seen[row] = by_token[s->tokens[row] - s->tokens[0]];
        }
        if (count > 0) {
            attend_to_block(s, nullptr, 0);
        }
    }
}

// A bit for each of the TQ_ROW_BLOCK cells from `first_cell` on that has a tag, which is not a slot's.
static uint32_t cells_with_tag(const tq_cache *cache, int first_cell, tq_tag tag) {
    if (cache->layout.tag_bytes == sizeof(uint16_t)) {
        return v_equal_bits((const uint16_t *)cache->tags + first_cell, (uint16_t)tag);
    }
    uint32_t bits = 0;
    for (int i = 0; i < TQ_ROW_BLOCK; i++) {
        bits |= (((const tq_tag *)cache->tags)[first_cell + i] == tag ? UINT32_MAX : 0) & 1U << i;
    }
    return bits;
}

// Splits the seen cells of a tile by frame. Cells in the window are struck from `any`; empty ones have no segment.
static int find_segments(const tq_cache *cache, int tile, columns *any, segment *segments) {
    int count = 0;
    columns left = *any;
    for (int part = 0; part < PARTS; part++) {
        while (left.parts[part]) {
            const int bit = __builtin_ctz(left.parts[part]);
            const tq_tag tag = tq_tag_of(cache, tile * TQ_TILE + part * TQ_ROW_BLOCK + bit);
            if (tq_tag_is_slot(tag)) {
                left.parts[part] &= ~(1U << bit);
                any->parts[part] &= ~(1U << bit);
                continue;
            }
            segments[count].frame = tag;
            for (int other = 0; other < PARTS; other++) {
                segments[count].members.parts[other] =
                    cells_with_tag(cache, tile * TQ_TILE + other * TQ_ROW_BLOCK, tag);
                left.parts[other] &= ~segments[count].members.parts[other];
            }
            count += tag != TQ_TAG_EMPTY;
        }
    }
    return count;
}

static void attend_to_tile(state *s, int tile) {
    const tq_mask *mask = s->task->attention->mask;
    const uint64_t *bits = tq_mask_tile(mask, s->task->slice, 0, tile);
    const size_t token_words = mask->token_words;
    block *cells = &s->block;
    columns any = {};
    for (int row = 0; row < s->rows; row++) {
        memcpy(&cells->seen[row], bits + (size_t)s->tokens[row] * token_words, sizeof(columns));
        for (int part = 0; part < PARTS; part++) {
            any.parts[part] |= cells->seen[row].parts[part];
        }
    }
    cells->tile = tile;
    cells->any = any;
    const size_t tag_bytes = TQ_TILE * (size_t)s->cache->layout.tag_bytes;
    prefetch((const uint8_t *)s->cache->tags + (size_t)(tile + 2) * tag_bytes, tag_bytes);
    segment segments[TQ_TILE];
    const int count = find_segments(s->cache, tile, &cells->any, segments);
    if (is_empty(cells->any)) {
        return;
    }
    for (int row = 0; !is_empty(without(any, cells->any)) && row < s->rows; row++) {
        cells->seen[row] = both(cells->seen[row], cells->any);
    }
    attend_to_block(s, segments, count);
    // Unpacking values asks for the next ones. Soon after it last ran, they are still likely to be needed.
    s->tiles_skipped = s->active_count > 0 ? 0 : s->tiles_skipped + 1;
    if (s->tiles_skipped > 0 && s->tiles_skipped < TILES_TO_EXPECT && s->cache->layout.values.format == TQ_PLANES) {
        prefetch(tq_tile(s->cache, TQ_VALUES, s->task->head, tile + 1), s->cache->layout.values.tile_bytes);
    }
}

static void load_queries(state *s) {
    const tq_layout *layout = &s->cache->layout;
    for (int row = 0; row < s->rows; row++) {
        const float *given = tq_task_query(s->task, row);
        float *query = query_of(s, row);
        s->tokens[row] = tq_task_token(s->task, row);
        for (int i = 0; i < layout->shared + layout->keys.size; i += TQ_LANES) {
            v_store(query + i, v_load(given + i) * (s->task->attention->scale * (float)M_LOG2E));
        }
        if (layout->shared) {
            tq_row_rotate(s->cache, TQ_VALUES, query);
            s->shared_bytes.steps[row] =
                tq_quantize_query(query, layout->shared, false, words_of(&s->shared_bytes, row, layout->shared));
        }
    }
}

void TQ_LEVEL(tq_attend)(const tq_task *task, tq_softmax result, void *scratch) {
    const tq_mask_span span = task->attention->mask->spans[task->slice];
    state *s = scratch;
    s->task = task;
    s->cache = task->cache;
    s->rows = task->rows;
    s->sums = result.sums;
    s->basis = TQ_NONE;
    s->skip_below = 0;
    tq_softmax_start(task, result);
    for (int row = 0; row < TQ_TASK_ROWS; row++) {
        s->origins[row] = s->peaks[row] = TQ_NO_SCORE;
        s->totals[row] = s->masses[row] = 0;
    }
    load_queries(s);
    if (task->window) {
        attend_to_window(s);
    }

    s->skip_below = s->cache->dense_values ? 0 : SKIPPED_SHARE / (float)TQ_MAX(1, span.end_tile - span.first_tile);
    s->tiles_skipped = 0;
    for (tq_side side = TQ_KEYS; task->first_tile < task->end_tile && side <= TQ_VALUES; side++) {
        prefetch(tq_tile(s->cache, side, task->head, task->first_tile), tq_side_of(s->cache, side)->tile_bytes);
    }
    convert_units(s, true);
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
        attend_to_tile(s, tile);
    }
    convert_units(s, false);
    for (int row = 0; row < s->rows; row++) {
        result.largest[row] = (s->origins[row] - LARGEST_WEIGHT_BITS) * (float)M_LN2;
        result.total[row] = s->totals[row];
    }
}
