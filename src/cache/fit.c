#include "cache/fit.h"

#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/mirror.h"

enum {
    KEY_HORIZON = 1024,   // tokens over which the statistics of keys fade
    FIRST_REVIEW = 512,   // keys after which a young basis gives way to any better one
    REVIEW_PERIOD = 8192, // and between later such reviews
};

// A basis is replaced between reviews only if its error is this many times that of a new one.
static const float STALE = 1.25F;
// A key this many times the usual squared distance from the mean is left out of the statistics.
static const float OUTLIER = 32;

typedef struct {
    int count;
    int slots[TQ_TILE];
} run;

static void load_key(const tq_cache *cache, int head, int slot, float *key) {
    cache->engine->widen((const tq_half *)tq_slot_row(cache, TQ_KEYS, head, slot), key, cache->layout.keys.size);
}

// Sums in lanes, which a compiler may vectorise without changing the order of additions.
static float squared_distance(const float *a, const float *b, const float *weights, int size) {
    float lanes[TQ_BAND] = {0};
    for (int band = 0; band < size; band += TQ_BAND) {
        for (int i = 0; i < TQ_BAND; i++) {
            const float difference = (a[band + i] - b[band + i]) * weights[band + i];
            lanes[i] += difference * difference;
        }
    }
    float sum = 0;
    for (int i = 0; i < TQ_BAND; i++) {
        sum += lanes[i];
    }
    return sum;
}

// Marks the keys that are finite and not far from the rest. Distances are to the run's middle key, whose own
// oddness would only raise them all alike.
static int mark_usual_keys(const tq_cache *cache, const run *keys, int head, bool *usual) {
    const int size = cache->layout.keys.size;
    float key[TQ_MAX_HEAD_SIZE];
    float middle[TQ_MAX_HEAD_SIZE];
    float ones[TQ_MAX_HEAD_SIZE] = {0};
    load_key(cache, head, keys->slots[keys->count / 2], middle);
    for (int i = 0; i < size; i++) {
        middle[i] = isfinite(middle[i]) ? middle[i] : 0;
        ones[i] = 1;
    }
    float distances[TQ_TILE];
    int octaves[256] = {0};
    for (int i = 0; i < keys->count; i++) {
        load_key(cache, head, keys->slots[i], key);
        distances[i] = squared_distance(key, middle, ones, size);
        octaves[tq_float_bits(distances[i]) >> 23 & 0xFF]++;
    }
    int octave = 0;
    for (int below = octaves[0]; below < keys->count - keys->count / 8 && octave < 240; below += octaves[++octave]) {
    }
    const float limit = OUTLIER * tq_float_from_bits((uint32_t)(octave + 1) << 23);
    int count = 0;
    for (int i = 0; i < keys->count; i++) {
        usual[i] = distances[i] <= limit;
        count += usual[i];
    }
    return count;
}

// Finds the run's mean, and adds its variance about that mean to the lineage's statistics.
static void measure_keys(const tq_cache *cache, const run *keys, int head, float share, float *mean, float *variance) {
    const int size = cache->layout.keys.size;
    bool usual[TQ_TILE];
    const int count = mark_usual_keys(cache, keys, head, usual);
    float key[TQ_MAX_HEAD_SIZE];
    float origin[TQ_MAX_HEAD_SIZE]; // a large bias would otherwise swamp the sums of squares
    float squares[TQ_MAX_HEAD_SIZE];
    bool has_origin = false;
    memset(mean, 0, (size_t)size * sizeof *mean);
    memset(squares, 0, (size_t)size * sizeof *squares);
    for (int k = 0; k < keys->count; k++) {
        if (!usual[k]) {
            continue;
        }
        load_key(cache, head, keys->slots[k], key);
        if (!has_origin) {
            memcpy(origin, key, (size_t)size * sizeof *key);
            has_origin = true;
        }
        for (int i = 0; i < size; i++) {
            mean[i] += key[i] - origin[i];
            squares[i] += (key[i] - origin[i]) * (key[i] - origin[i]);
        }
    }
    for (int i = 0; has_origin && i < size; i++) {
        const float offset = mean[i] / (float)count;
        variance[i] += (TQ_MAX(squares[i] / (float)count - offset * offset, 0) - variance[i]) * share;
        mean[i] = origin[i] + offset;
    }
}

static tq_key_statistics statistics_of(const tq_cache *cache, int lineage, int head) {
    const tq_layout *layout = &cache->layout;
    return (tq_key_statistics){
        .size = layout->keys.size,
        .planes = layout->keys.planes,
        .rope = layout->rope,
        .query_energy = cache->lineages[lineage].queries > 0 ? tq_query_energy(cache, lineage, head) : NULL,
        .key_variance = tq_key_variance(cache, lineage, head),
    };
}

// How many times the error of basis `fresh` the lineage would have with `old`, as a mean over heads.
static float staleness(const tq_cache *cache, int lineage, int old, int fresh) {
    float sum = 0;
    for (int head = 0; head < cache->layout.heads; head++) {
        const tq_key_statistics statistics = statistics_of(cache, lineage, head);
        sum += tq_basis_error(tq_basis_of(cache, old, head), &statistics) /
               tq_basis_error(tq_basis_of(cache, fresh, head), &statistics);
    }
    return sum / (float)cache->layout.heads;
}

// The basis in use that suits the lineage best, if any suits it at all.
static int basis_to_borrow(const tq_cache *cache, int lineage, int fresh) {
    int best = TQ_NONE;
    float least = STALE;
    for (int basis = 0; basis < cache->basis_end; basis++) {
        const float ratio =
            basis != fresh && cache->bases[basis].users > 0 ? staleness(cache, lineage, basis, fresh) : least;
        if (ratio < least) {
            best = basis;
            least = ratio;
        }
    }
    return best;
}

// Bases take memory and each costs a kernel one more transform of its queries, so a lineage keeps its own while it can.
static void choose_basis(tq_cache *cache, int index, int fresh) {
    tq_lineage *lineage = &cache->lineages[index];
    const bool review = lineage->keys >= lineage->next_fit;
    if (review) {
        lineage->next_fit = lineage->keys + (lineage->keys < FIRST_REVIEW ? FIRST_REVIEW : REVIEW_PERIOD);
    }
    int chosen = lineage->basis;
    if (chosen == TQ_NONE || !(staleness(cache, index, chosen, fresh) <= (review ? 1.02F : STALE))) {
        chosen = tq_bases_are_short(cache) ? basis_to_borrow(cache, index, fresh) : TQ_NONE;
        chosen = chosen != TQ_NONE ? chosen : fresh;
    }
    if (chosen == fresh) {
        tq_touch(cache, TQ_TABLE_BASES, fresh);
    }
    tq_basis_hold(cache, chosen);
    tq_basis_release(cache, lineage->basis);
    tq_basis_release(cache, fresh);
    lineage->basis = chosen;
}

// Stores the coded mean and the gain.
static void fill_frame(const tq_cache *cache, const run *keys, tq_tag frame, int head, const float *mean) {
    const int size = cache->layout.keys.size;
    const tq_basis basis = tq_basis_of(cache, cache->frames[frame].basis, head);
    tq_frame_head *stored = tq_frame_head_of(cache, frame, head);
    float coded[TQ_MAX_HEAD_SIZE];
    float rounded[TQ_MAX_HEAD_SIZE];
    float weights[TQ_MAX_HEAD_SIZE] = {0};
    memset(stored, 0, tq_frame_head_bytes(size));
    cache->engine->code_key(basis, mean, coded, size);
    cache->engine->store_bytes(coded, (uint8_t *)stored->means, size);
    cache->engine->load_bytes((const uint8_t *)stored->means, rounded, size);

    float rounding = 0;
    float least_reach = INFINITY;
    for (int i = 0; i < size; i++) {
        const int band = i / TQ_BAND;
        rounding += (coded[i] - rounded[i]) * (coded[i] - rounded[i]);
        weights[basis.order[i]] = tq_brain_to_float(basis.weights[i]);
        least_reach = fminf(least_reach, tq_rung_value(basis.rungs[band]) * tq_band_spread(basis.widths[band]));
    }
    float farthest = 1e-12F;
    for (int i = 0; i < keys->count; i++) {
        load_key(cache, head, keys->slots[i], coded);
        const float distance = squared_distance(coded, mean, weights, size);
        farthest = isfinite(distance) ? fmaxf(farthest, distance) : farthest;
    }
    stored->gain = tq_frame_gain(farthest, rounding, least_reach);
}

static run run_from(const tq_cache *cache, int slot) {
    const int lineage = cache->slots[slot].lineage;
    run keys = {.count = 1, .slots = {slot}};
    while ((slot = cache->slots[slot].newer) != TQ_NONE && keys.count < cache->layout.frame_length) {
        const tq_slot *entry = &cache->slots[slot];
        if (entry->lineage == lineage && entry->frame == TQ_TAG_EMPTY &&
            (entry->due || (!entry->first && entry->rating == 0))) {
            keys.slots[keys.count++] = slot;
        }
    }
    return keys;
}

bool tq_fit_frame(tq_cache *cache, int slot) {
    const tq_layout *layout = &cache->layout;
    const int index = cache->slots[slot].lineage;
    tq_lineage *lineage = &cache->lineages[index];
    const run keys = run_from(cache, slot);
    lineage->keys += keys.count;
    const float share = (float)keys.count / (float)TQ_MIN(lineage->keys, KEY_HORIZON);

    const int fresh = tq_basis_new(cache);
    for (int head = 0; head < layout->heads; head++) {
        float *mean = cache->means + (size_t)head * (size_t)layout->keys.size;
        measure_keys(cache, &keys, head, share, mean, tq_key_variance(cache, index, head));
        const tq_key_statistics statistics = statistics_of(cache, index, head);
        tq_basis_fit(tq_basis_of(cache, fresh, head), &statistics, mean);
    }
    choose_basis(cache, index, fresh);

    const tq_tag frame = tq_frame_new(cache, lineage->basis);
    if (frame == TQ_TAG_EMPTY) {
        return false;
    }
    if (cache->mirror) {
        cache->engine->mirror->fill_frame(cache, frame, keys.slots, keys.count);
    }
    for (int head = 0; !cache->mirror && head < layout->heads; head++) {
        fill_frame(cache, &keys, frame, head, cache->means + (size_t)head * (size_t)layout->keys.size);
    }
    for (int i = 0; i < keys.count; i++) {
        cache->slots[keys.slots[i]].frame = frame;
        tq_frame_hold(cache, frame);
    }
    return true;
}
