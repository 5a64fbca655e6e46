// Attention's loop, for every vector level. It takes 128 cells at a time: the window's slots first, since they hold
// the largest scores, then the tiles. Each block is unpacked once for all of a task's queries.
#include "cache/mask.h"
#include "cache/rows.h"
#include "cpu/level.h"
#include "cpu/products.h"
#include "cpu/unpack.h"

enum { PARTS = TQ_TILE / TQ_ROW_BLOCK, QUERY_WORDS = TQ_MAX_BANDS * TQ_QUERY_BAND_WORDS };

// Unless the cache is dense, the values that one query skips carry at most this share of its attention.
static const float SKIPPED_SHARE = 1.0F / 256;

// One bit for each column of a block.
typedef struct {
    uint32_t parts[PARTS];
} columns;

typedef struct {
    int tile; // TQ_NONE for a block of slots
    int32_t cells[TQ_TILE];
    columns seen[TQ_TASK_ROWS];
    columns any; // seen by some row
} block;

// The cells of a tile that share a frame.
typedef struct {
    tq_tag frame;
    columns members;
} segment;

typedef struct {
    float steps[TQ_TASK_ROWS];
    uint32_t words[TQ_TASK_ROWS * QUERY_WORDS];
} byte_queries;

#define ALIGNED __attribute__((aligned(64)))

typedef struct {
    const tq_task *task;
    const tq_cache *cache;
    tq_softmax softmax;
    int rows;
    int tokens[TQ_TASK_ROWS];
    float skip_below;
    block block;
    int active[TQ_TASK_ROWS]; // rows whose weights in this block count
    int active_count;

    // The queries for one basis and shift.
    int basis;
    int shift;
    float offset_scores[TQ_TASK_ROWS];
    byte_queries key_bytes;
    byte_queries shared_bytes; // for the channels that keys share with values

    ALIGNED float scores[TQ_TASK_ROWS][TQ_TILE]; // then the weights
    ALIGNED float value_scales[TQ_TILE];
    ALIGNED float units[TQ_MAX_HEAD_SIZE];
    ALIGNED float scales[TQ_MAX_BANDS * TQ_TILE];
    ALIGNED float frame_scores[TQ_TILE][TQ_TASK_ROWS];
    ALIGNED float queries[TQ_TASK_ROWS * TQ_MAX_HEAD_SIZE]; // scaled, and rotated where they meet values
    ALIGNED float coded_queries[TQ_TASK_ROWS * TQ_MAX_HEAD_SIZE];
    ALIGNED union {
        uint32_t levels[TQ_TILE_LEVEL_WORDS];
        float floats[TQ_ROW_BLOCK * TQ_MAX_HEAD_SIZE];
    };
    ALIGNED uint32_t shared_levels[TQ_TILE_LEVEL_WORDS];
} state;

_Static_assert(sizeof(state) <= TQ_SCRATCH_BYTES, "the scratch must hold a task");

static bool is_empty(columns set) {
    return (set.parts[0] | set.parts[1] | set.parts[2] | set.parts[3]) == 0;
}

static columns both(columns a, columns b) {
    for (int part = 0; part < PARTS; part++) {
        a.parts[part] &= b.parts[part];
    }
    return a;
}

static bool has(const columns *set, int column) {
    return set->parts[column / TQ_ROW_BLOCK] >> column % TQ_ROW_BLOCK & 1;
}

static float *query_of(state *s, int row) {
    return s->queries + (size_t)row * (size_t)(s->cache->layout.shared + s->cache->layout.keys.size);
}

static uint32_t *words_of(byte_queries *queries, int row, int size) {
    return queries->words + (size_t)row * (size_t)(size / TQ_BAND) * TQ_QUERY_BAND_WORDS;
}

static float *sums_of(const state *s, int row) {
    return s->softmax.sums + (size_t)row * (size_t)s->cache->layout.values.size;
}

// ---- Scores ----

// A select, not a sum with -infinity, so that a NaN in a hidden cell stays hidden.
TQ_INLINE void add_scores(float *scores, columns where, const float *products, float factor, float bias) {
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
        const vf before = v_load(scores + i);
        const vf after = before + bias + v_load(products + i) * factor;
        v_store(scores + i, v_select_bits(where.parts[i / TQ_ROW_BLOCK], i % TQ_ROW_BLOCK, after, before));
    }
}

static void start_scores(state *s) {
    for (int row = 0; row < s->rows; row++) {
        TQ_UNROLL
        for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
            const uint32_t seen = s->block.seen[row].parts[i / TQ_ROW_BLOCK];
            v_store(s->scores[row] + i, v_select_bits(seen, i % TQ_ROW_BLOCK, v_splat(0), v_splat(-INFINITY)));
        }
    }
}

// Converts the seen rows of one part of the block to floats.
static void load_rows(state *s, tq_side side, int part) {
    const tq_cache *cache = s->cache;
    const int size = tq_side_of(cache, side)->size;
    for (int i = 0; i < TQ_ROW_BLOCK; i++) {
        float *row = s->floats + (size_t)i * (size_t)size;
        if (!(s->block.any.parts[part] >> i & 1)) {
            if (s->block.any.parts[part] >> i / TQ_LANES * TQ_LANES & ((1U << TQ_LANES) - 1)) {
                memset(row, 0, (size_t)size * sizeof *row); // its neighbours are read, and leftovers could be slow denormals
            }
            continue;
        }
        const int column = part * TQ_ROW_BLOCK + i;
        const uint8_t *stored = s->block.tile == TQ_NONE
                                    ? tq_slot_row(cache, side, s->task->head, cache->tags[s->block.cells[column]] - TQ_TAG_SLOT)
                                    : tq_tile_row(cache, side, s->task->head, s->block.tile * TQ_TILE + column);
        if (tq_rows_are_halves(cache, side)) {
            tq_widen((const tq_half *)stored, row, size);
        } else {
            tq_load_bytes(stored, row, size);
        }
    }
}

static void score_rows(state *s, tq_side side) {
    const int offset = side == TQ_KEYS ? s->cache->layout.shared : 0;
    for (int part = 0; part < PARTS; part++) {
        if (s->block.any.parts[part]) {
            load_rows(s, side, part);
            for (int row = 0; row < s->rows; row++) {
                tq_score_rows(s->floats, tq_side_of(s->cache, side)->size, query_of(s, row) + offset,
                              s->block.seen[row].parts[part], s->scores[row] + part * TQ_ROW_BLOCK);
            }
        }
    }
}

static void code_queries(state *s, const tq_frame *frame) {
    const tq_layout *layout = &s->cache->layout;
    const int size = layout->keys.size;
    const tq_basis basis = tq_basis_of(s->cache, frame->basis, s->task->head);
    s->basis = frame->basis;
    s->shift = frame->shift;
    tq_turn turn;
    if (frame->shift != 0) {
        tq_turn_for(s->cache, frame->shift, &turn);
    }
    for (int row = 0; row < s->rows; row++) {
        float query[TQ_MAX_HEAD_SIZE];
        float *coded = s->coded_queries + (size_t)row * (size_t)size;
        memcpy(query, query_of(s, row) + layout->shared, (size_t)size * sizeof *query);
        if (frame->shift != 0) {
            tq_turn_query(s->cache, &turn, query);
        }
        s->offset_scores[row] = tq_code_query(basis, query, coded, size);
        s->key_bytes.steps[row] =
            tq_quantize_query(coded, size, layout->keys.format == TQ_BYTES, words_of(&s->key_bytes, row, size));
    }
}

static bool is_coded_for(const state *s, tq_tag frame) {
    return s->cache->frames[frame].basis == s->basis && s->cache->frames[frame].shift == s->shift;
}

// Scores segments whose frames all match the coded queries.
static void score_segments(state *s, const segment *segments, int count) {
    const tq_cache *cache = s->cache;
    const tq_side_layout *keys = &cache->layout.keys;
    const int head = s->task->head;
    // Softmax ignores a shift common to all keys, but frames have different means, so each one's share goes back in.
    for (int i = 0; i < count; i++) {
        float mean[TQ_MAX_HEAD_SIZE];
        tq_load_bytes((const uint8_t *)tq_frame_head_of(cache, segments[i].frame, head)->means, mean, keys->size);
        for (int row = 0; row < s->rows; row++) {
            const float *query = s->coded_queries + (size_t)row * (size_t)keys->size;
            s->frame_scores[i][row] = s->offset_scores[row] + tq_dot(query, mean, keys->size);
        }
    }
    const uint32_t *tile = (const uint32_t *)tq_tile(cache, TQ_KEYS, head, s->block.tile);
    const uint32_t *levels = tq_unpack_keys(keys, tq_basis_of(cache, s->basis, head), tile, s->levels, s->scales);
    for (int row = 0; row < s->rows; row++) {
        ALIGNED float products[TQ_TILE];
        bool scored = false;
        for (int i = 0; i < count; i++) {
            const columns where = both(segments[i].members, s->block.seen[row]);
            if (is_empty(where)) {
                continue;
            }
            if (!scored) {
                tq_score_levels(keys->format == TQ_BYTES, levels, s->scales, words_of(&s->key_bytes, row, keys->size),
                                tq_bands(keys), products);
                scored = true;
            }
            const float factor = s->key_bytes.steps[row] * tq_frame_head_of(cache, segments[i].frame, head)->gain;
            add_scores(s->scores[row], where, products, factor, s->frame_scores[i][row]);
        }
    }
}

// Takes the segments that match the coded queries first, then codes the queries for those that remain.
static void score_sealed_keys(state *s, segment *segments, int count) {
    while (count > 0) {
        int matching = 0;
        for (int i = 0; i < count; i++) {
            if (is_coded_for(s, segments[i].frame)) {
                const segment match = segments[i];
                segments[i] = segments[matching];
                segments[matching++] = match;
            }
        }
        if (matching == 0) {
            code_queries(s, &s->cache->frames[segments[0].frame]);
            continue;
        }
        score_segments(s, segments, matching);
        segments += matching;
        count -= matching;
    }
}

// Under MLA the values are part of the keys too, so their levels are also laid out the way keys are.
static void score_sealed_values(state *s) {
    const tq_side_layout *values = &s->cache->layout.values;
    const size_t size = (size_t)values->size;
    tq_unpack_values(values, tq_tile(s->cache, TQ_VALUES, s->task->head, s->block.tile), s->shared_levels);
    for (int token = 0; token < TQ_TILE; token++) {
        const uint32_t *quad = s->shared_levels + (size_t)tq_quad_of(token) * size;
        for (size_t i = 0; i < size; i += TQ_LANES) {
            const vu bytes = (v_load_words(quad + i) >> 8 * tq_byte_in_quad(token)) + (TQ_LEVEL_ZERO - TQ_VALUE_BIAS);
            const vq narrow = __builtin_convertvector(bytes, vq);
            for (size_t word = 0; word < TQ_LANES / 4; word++) {
                memcpy(&s->levels[(i / 4 + word) * TQ_TILE + (size_t)token], (const uint8_t *)&narrow + 4 * word, 4);
            }
        }
    }
    for (int band = 0; band < tq_bands(values); band++) {
        for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
            v_store(s->scales + band * TQ_TILE + i, v_load(s->value_scales + i) * s->units[band * TQ_BAND]);
        }
    }
    for (int row = 0; row < s->rows; row++) {
        ALIGNED float products[TQ_TILE];
        tq_score_levels(false, s->levels, s->scales, words_of(&s->shared_bytes, row, values->size), tq_bands(values),
                        products);
        add_scores(s->scores[row], s->block.seen[row], products, s->shared_bytes.steps[row], 0);
    }
}

static void cap_scores(state *s) {
    const float cap = s->task->attention->softcap;
    for (int row = 0; row < s->rows; row++) {
        for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
            const vf score = v_load(s->scores[row] + i);
            const vf fall = v_exp2(v_abs(score) * (-2 * (float)M_LOG2E / fabsf(cap)));
            const vf capped = (vf)((vu)(fabsf(cap) * (1 - fall) / (1 + fall)) | ((vu)score & 0x80000000));
            const uint32_t seen = s->block.seen[row].parts[i / TQ_ROW_BLOCK];
            v_store(s->scores[row] + i, v_select_bits(seen, i % TQ_ROW_BLOCK, capped, score));
        }
    }
}

static void bias_scores(state *s) {
    const tq_attention *attention = s->task->attention;
    ALIGNED float biases[TQ_TILE];
    for (int row = 0; row < s->rows; row++) {
        int guess = 0;
        for (int i = 0; i < TQ_TILE && (row == 0 || s->tokens[row] != s->tokens[row - 1]); i++) {
            const int cell = s->block.tile == TQ_NONE ? s->block.cells[i] : s->block.tile * TQ_TILE + i;
            const bool seen = has(&s->block.seen[row], i);
            biases[i] = seen ? tq_mask_bias(attention->mask, s->task->slice, s->tokens[row], cell, &guess) : 0;
        }
        const float slope = tq_alibi_slope(attention, tq_task_query_head(s->task, row));
        add_scores(s->scores[row], s->block.seen[row], biases, slope, 0);
    }
}

// ---- Softmax and values ----

// Turns scores into weights, and lists the rows whose weights count.
static void update_softmax(state *s) {
    const int size = s->cache->layout.values.size;
    s->active_count = 0;
    for (int row = 0; row < s->rows; row++) {
        if (is_empty(s->block.seen[row])) {
            continue;
        }
        float *scores = s->scores[row];
        vf highest[2] = {v_splat(TQ_NO_SCORE), v_splat(TQ_NO_SCORE)};
        TQ_UNROLL
        for (int i = 0; i < TQ_TILE / TQ_LANES; i++) {
            highest[i % 2] = v_max(v_load(scores + i * TQ_LANES), highest[i % 2]);
        }
        const float largest = v_largest(v_max(highest[0], highest[1]));
        if (largest > s->softmax.largest[row]) {
            const vf fade = v_exp2(v_splat((s->softmax.largest[row] - largest) * (float)M_LOG2E));
            for (int i = 0; i < size; i += TQ_LANES) {
                v_store(sums_of(s, row) + i, v_load(sums_of(s, row) + i) * fade);
            }
            s->softmax.total[row] *= fade[0];
            s->softmax.largest[row] = largest;
        }
        const float origin = s->softmax.largest[row];
        vf totals = {0};
        for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
            const vf weights = v_exp2((v_load(scores + i) - origin) * (float)M_LOG2E);
            v_store(scores + i, weights);
            totals += weights;
        }
        const float total = v_sum(totals);
        if (!(total < s->softmax.total[row] * s->skip_below)) {
            s->softmax.total[row] += total;
            s->active[s->active_count++] = row;
        }
    }
}

static void add_value_rows(state *s) {
    for (int part = 0; part < PARTS; part++) {
        if (s->block.any.parts[part]) {
            load_rows(s, TQ_VALUES, part);
            for (int i = 0; i < s->active_count; i++) {
                const int row = s->active[i];
                tq_add_rows(s->floats, s->cache->layout.values.size, s->scores[row] + part * TQ_ROW_BLOCK,
                            s->block.seen[row].parts[part], sums_of(s, row));
            }
        }
    }
}

// A value that was not finite spoils the rows that see it, and gets scale 0 for the others.
static void load_value_scales(state *s) {
    const uint8_t *codes = tq_tile(s->cache, TQ_VALUES, s->task->head, s->block.tile);
    vi any_broken = {0};
    for (int i = 0; i < TQ_TILE; i += TQ_LANES) {
        const vi code = v_load_bytes((const int8_t *)codes + i) & 0xFF;
        any_broken |= code == TQ_SCALE_NAN;
        v_store(s->value_scales + i, v_scale_value((vu)(code & (code != TQ_SCALE_NAN))));
    }
    for (int i = 0; v_sum(v_float(any_broken)) != 0 && i < TQ_TILE; i++) {
        for (int row = 0; codes[i] == TQ_SCALE_NAN && row < s->rows; row++) {
            s->softmax.total[row] = has(&s->block.seen[row], i) ? NAN : s->softmax.total[row];
        }
    }
}

static void add_sealed_values(state *s) {
    const tq_side_layout *values = &s->cache->layout.values;
    const uint32_t *levels = s->cache->layout.shared ? s->shared_levels : s->levels;
    if (!s->cache->layout.shared) {
        tq_unpack_values(values, tq_tile(s->cache, TQ_VALUES, s->task->head, s->block.tile), s->levels);
    }
    tq_byte_weights weights[TQ_TASK_ROWS];
    for (int i = 0; i < s->active_count; i++) {
        tq_quantize_weights(s->scores[s->active[i]], s->value_scales, &weights[i]);
    }
    for (int i = 0; i < s->active_count; i++) {
        tq_add_levels(levels, values->size, s->units, &weights[i], sums_of(s, s->active[i]));
    }
}

// ---- Blocks ----

static void attend_to_block(state *s, segment *segments, int segment_count) {
    const tq_cache *cache = s->cache;
    const bool key_rows = s->block.tile == TQ_NONE || tq_tiles_hold_rows(cache, TQ_KEYS);
    const bool value_rows = s->block.tile == TQ_NONE || tq_tiles_hold_rows(cache, TQ_VALUES);
    start_scores(s);
    if (!key_rows) {
        score_sealed_keys(s, segments, segment_count);
    } else if (cache->layout.keys.size > 0) {
        score_rows(s, TQ_KEYS);
    }
    if (!value_rows) {
        load_value_scales(s);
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
    update_softmax(s);
    if (s->active_count > 0) {
        value_rows ? add_value_rows(s) : add_sealed_values(s);
    }
}

static void attend_to_window(state *s) {
    const tq_cache *cache = s->cache;
    const tq_mask *mask = s->task->attention->mask;
    block *slots = &s->block;
    slots->tile = TQ_NONE;
    for (int slot = 0; slot < cache->slot_count;) {
        columns by_token[TQ_TASK_ROWS];
        const int tokens = s->tokens[s->rows - 1] - s->tokens[0] + 1;
        memset(by_token, 0, (size_t)tokens * sizeof *by_token);
        slots->any = (columns){0};
        int count = 0;
        for (; slot < cache->slot_count && count < TQ_TILE; slot++) {
            uint32_t any = 0;
            for (int i = 0; i < tokens; i++) {
                const uint32_t seen = tq_mask_sees(mask, s->task->slice, s->tokens[0] + i, cache->slots[slot].cell);
                by_token[i].parts[count / TQ_ROW_BLOCK] |= seen << count % TQ_ROW_BLOCK;
                any |= seen;
            }
            slots->any.parts[count / TQ_ROW_BLOCK] |= any << count % TQ_ROW_BLOCK;
            slots->cells[count] = cache->slots[slot].cell;
            count += (int)any;
        }
        for (int row = 0; row < s->rows; row++) {
            slots->seen[row] = by_token[s->tokens[row] - s->tokens[0]];
        }
        if (count > 0) {
            attend_to_block(s, NULL, 0);
        }
    }
}

// Splits the seen cells of a tile by frame. Cells in the window are struck from `any`; empty ones have no segment.
static int find_segments(const tq_tag *tags, columns *any, segment *segments) {
    int count = 0;
    columns left = *any;
    for (int part = 0; part < PARTS; part++) {
        while (left.parts[part]) {
            const int bit = __builtin_ctz(left.parts[part]);
            const tq_tag tag = tags[part * TQ_ROW_BLOCK + bit];
            if (tq_tag_is_slot(tag)) {
                left.parts[part] &= ~(1U << bit);
                any->parts[part] &= ~(1U << bit);
                continue;
            }
            segments[count].frame = tag;
            for (int other = 0; other < PARTS; other++) {
                segments[count].members.parts[other] = v_equal_bits(tags + other * TQ_ROW_BLOCK, tag);
                left.parts[other] &= ~segments[count].members.parts[other];
            }
            count += tag != TQ_TAG_EMPTY;
        }
    }
    return count;
}

static void attend_to_tile(state *s, int tile) {
    block *cells = &s->block;
    cells->tile = tile;
    cells->any = (columns){0};
    for (int row = 0; row < s->rows; row++) {
        memcpy(&cells->seen[row], tq_mask_tile(s->task->attention->mask, s->task->slice, s->tokens[row], tile),
               sizeof(columns));
        for (int part = 0; part < PARTS; part++) {
            cells->any.parts[part] |= cells->seen[row].parts[part];
        }
    }
    segment segments[TQ_TILE];
    const int count = find_segments(s->cache->tags + (size_t)tile * TQ_TILE, &cells->any, segments);
    if (is_empty(cells->any)) {
        return;
    }
    for (int row = 0; row < s->rows; row++) {
        cells->seen[row] = both(cells->seen[row], cells->any);
    }
    attend_to_block(s, segments, count);
}

static void load_queries(state *s) {
    const tq_layout *layout = &s->cache->layout;
    for (int row = 0; row < s->rows; row++) {
        const float *given = tq_task_query(s->task, row);
        float *query = query_of(s, row);
        s->tokens[row] = tq_task_token(s->task, row);
        for (int i = 0; i < layout->shared + layout->keys.size; i += TQ_LANES) {
            v_store(query + i, v_load(given + i) * s->task->attention->scale);
        }
        if (layout->shared) {
            tq_row_rotate(s->cache, TQ_VALUES, query);
            s->shared_bytes.steps[row] =
                tq_quantize_query(query, layout->shared, false, words_of(&s->shared_bytes, row, layout->shared));
        }
    }
}

void TQ_LEVEL(tq_attend)(const tq_task *task, tq_softmax result, void *scratch) {
    const tq_side_layout *values = &task->cache->layout.values;
    const tq_mask_span span = task->attention->mask->spans[task->slice];
    state *s = scratch;
    s->task = task;
    s->cache = task->cache;
    s->softmax = result;
    s->rows = task->rows;
    s->basis = TQ_NONE;
    s->skip_below = 0;
    tq_softmax_start(task, result);
    load_queries(s);
    if (task->window) {
        attend_to_window(s);
    }

    for (int band = 0; values->format == TQ_PLANES && band < tq_bands(values); band++) {
        for (int i = 0; i < TQ_BAND; i += TQ_LANES) {
            v_store(s->units + band * TQ_BAND + i, v_splat(tq_value_unit(values, band)));
        }
    }
    s->skip_below = s->cache->dense_values ? 0 : SKIPPED_SHARE / (float)TQ_MAX(1, span.end_tile - span.first_tile);
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
        attend_to_tile(s, tile);
    }
}
