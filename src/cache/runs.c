#include "cache/runs.h"

#include "cache/frames.h"
#include "cache/mirror.h"
#include "cache/row_rules.h"
#include "cache/statistics.h"
#include "cache/window.h"

enum { FEW_KEYS = 16 }; // too few to tell how keys vary

// A frame's scales reach this many times as far as the keys that it was fitted on, for keys that join it later.
static constexpr float HEADROOM = 4;
// The square of f16's smallest step. No variance is taken to be less.
static constexpr float LEAST_VARIANCE = 0x1p-48F;

static void load_key(const tq_cache *cache, int head, int slot, float *key) {
    cache->engine->widen((const tq_half *)tq_slot_row(cache, TQ_KEYS, head, slot), key, cache->layout.keys.size);
}

// Sums in lanes, which a compiler may vectorise without changing the order of additions.
static float squared_distance(const float *a, const float *b, const float *weights, int size) {
    float lanes[TQ_BAND] = {};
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
static int mark_usual_keys(const tq_cache *cache, const tq_run *keys, int head, bool *usual) {
    const int size = cache->layout.keys.size;
    float key[TQ_MAX_HEAD_SIZE];
    float middle[TQ_MAX_HEAD_SIZE];
    float ones[TQ_MAX_HEAD_SIZE] = {};
    load_key(cache, head, keys->slots[keys->count / 2], middle);
    for (int i = 0; i < size; i++) {
        middle[i] = isfinite(middle[i]) ? middle[i] : 0;
        ones[i] = 1;
    }
    float distances[TQ_LONGEST_RUN];
    int octaves[256] = {};
    for (int i = 0; i < keys->count; i++) {
        load_key(cache, head, keys->slots[i], key);
        distances[i] = squared_distance(key, middle, ones, size);
        octaves[tq_octave_of(distances[i])]++;
    }
    int octave = 0;
    for (int below = octaves[0]; below < tq_usual_count(keys->count) && octave < TQ_HIGHEST_USUAL_OCTAVE;) {
        below += octaves[++octave];
    }
    const float limit = tq_outlier_distance(octave);
    int count = 0;
    for (int i = 0; i < keys->count; i++) {
        usual[i] = distances[i] <= limit;
        count += usual[i];
    }
    return count;
}

// Equal keys, or very few, show no variance, and a basis would weight them without bound. They are taken to vary by at
// least f16's rounding, and a few keys by a part of the size of their typical channel.
static void bound_variance(const float *mean, int size, int count, float *variance) {
    float logarithms = 0;
    for (int i = 0; count < FEW_KEYS && i < size; i++) {
        logarithms += log2f(mean[i] * mean[i] + LEAST_VARIANCE);
    }
    const float least = count < FEW_KEYS ? exp2f(logarithms / (float)size) / (float)count : 0;
    for (int i = 0; i < size; i++) {
        variance[i] += least + mean[i] * mean[i] * 0x1p-22F + LEAST_VARIANCE;
    }
}

// Returns how many keys the mean and the variance are of.
static int measure_on_cpu(const tq_cache *cache, const tq_run *keys, int head, float *mean, float *variance) {
    const int size = cache->layout.keys.size;
    bool usual[TQ_LONGEST_RUN];
    const int count = mark_usual_keys(cache, keys, head, usual);
    float key[TQ_MAX_HEAD_SIZE];
    float origin[TQ_MAX_HEAD_SIZE]; // a large bias would otherwise swamp the sums of squares
    bool has_origin = false;
    memset(mean, 0, (size_t)size * sizeof *mean);
    memset(variance, 0, (size_t)size * sizeof *variance);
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
            variance[i] += (key[i] - origin[i]) * (key[i] - origin[i]);
        }
    }
    for (int i = 0; has_origin && i < size; i++) {
        const float offset = mean[i] / (float)count;
        variance[i] = TQ_MAX(variance[i] / (float)count - offset * offset, 0);
        mean[i] = origin[i] + offset;
    }
    return count;
}

// The same. The lineage's query energies come with them, since its basis is chosen next.
static int measure_on_gpu(const tq_cache *cache, const tq_run *run, int head, float *mean, float *variance) {
    const size_t bytes = (size_t)cache->layout.keys.size * sizeof *mean;
    const tq_measured_keys found = cache->engine->mirror->measure(cache, run, head);
    memcpy(mean, found.mean, bytes);
    memcpy(variance, found.variance, bytes);
    if (tq_run_statistics(cache, run) != TQ_NONE) {
        memcpy(tq_query_energy(cache, tq_run_statistics(cache, run), head), found.query_energy, bytes);
    }
    return found.usual_keys;
}

void tq_run_measure(const tq_cache *cache, const tq_run *run) {
    for (int head = 0; head < cache->layout.heads; head++) {
        float *mean = tq_fitted_mean(cache, head);
        float *variance = tq_fitted_variance(cache, head);
        const int count = (cache->mirror ? measure_on_gpu : measure_on_cpu)(cache, run, head, mean, variance);
        bound_variance(mean, cache->layout.keys.size, TQ_MAX(count, 1), variance);
    }
}

// The largest squared distance of a finite key from `mean`. A GPU measures a run before its basis is chosen, so it
// gives the distance of the farthest corner of a box around the keys. That takes one or two of a frame's 15 octaves.
static float farthest_key(const tq_cache *cache, const tq_run *run, int head, const float *mean, const float *weights) {
    const int size = cache->layout.keys.size;
    float key[TQ_MAX_HEAD_SIZE] = {};
    if (cache->mirror) {
        const tq_half *bounds = cache->engine->mirror->measure(cache, run, head).bounds;
        for (int i = 0; i < size; i++, bounds += 2) {
            const float least = tq_half_to_float(bounds[0]);
            const float largest = tq_half_to_float(bounds[1]);
            key[i] = largest - mean[i] > mean[i] - least ? largest : least;
        }
        return squared_distance(key, mean, weights, size);
    }
    float farthest = 0;
    for (int i = 0; i < run->count; i++) {
        load_key(cache, head, run->slots[i], key);
        const float distance = squared_distance(key, mean, weights, size);
        if (isfinite(distance)) {
            farthest = fmaxf(farthest, distance);
        }
    }
    return farthest;
}

// The gain at which the top exponent holds any band of the run's farthest key. That key is taken to be at least
// `least_distance` times the mean's own squared size away from the mean.
static float gain_for(const tq_cache *cache, const tq_run *run, tq_tag frame, int head, float least_distance) {
    const int size = cache->layout.keys.size;
    const tq_basis basis = tq_basis_of(cache, cache->frames[frame].basis, head);
    float key[TQ_MAX_HEAD_SIZE];
    float mean[TQ_MAX_HEAD_SIZE];
    float weights[TQ_MAX_HEAD_SIZE] = {};
    cache->engine->load_bytes((const uint8_t *)tq_frame_head_of(cache, frame, head)->means, key, size);
    cache->engine->uncode_key(basis, key, mean, size);
    float least_reach = INFINITY;
    float own_size = 0;
    for (int i = 0; i < size; i++) {
        const int band = i / TQ_BAND;
        const float weight = weights[basis.order[i]] = tq_brain_to_float(basis.weights[i]);
        own_size += weight * weight * (mean[basis.order[i]] * mean[basis.order[i]] + 0x1p20F * LEAST_VARIANCE);
        least_reach = fminf(least_reach, tq_rung_value(basis.rungs[band]) * tq_band_spread(basis.widths[band]));
    }
    const float farthest = fmaxf(own_size * least_distance, farthest_key(cache, run, head, mean, weights));
    return sqrtf(farthest / TQ_BAND) / least_reach / (float)(1 << (TQ_EXPONENT_TOP + 2));
}

static void assign(tq_cache *cache, const tq_run *run, tq_tag frame) {
    for (int i = 0; i < run->count; i++) {
        tq_slot_assign(cache, run->slots[i], frame);
    }
}

void tq_run_take_new_frame(tq_cache *cache, const tq_run *run, int basis) {
    const int size = cache->layout.keys.size;
    const tq_tag frame = tq_frame_new(cache, basis, 0, nullptr);
    // Even keys that equal their mean come back from an export a rounding away from it, and the fewer they are, the
    // less they say about the keys that may join them.
    const float least_distance = 1 / (float)(run->count * run->count);
    for (int head = 0; head < cache->layout.heads; head++) {
        tq_frame_head *stored = tq_frame_head_of(cache, frame, head);
        float coded[TQ_MAX_HEAD_SIZE];
        memset(stored, 0, tq_frame_head_bytes(size));
        cache->engine->code_key(tq_basis_of(cache, basis, head), tq_fitted_mean(cache, head), coded, size);
        cache->engine->store_bytes(coded, (uint8_t *)stored->means, size);
        stored->gain = HEADROOM * gain_for(cache, run, frame, head, least_distance);
    }
    assign(cache, run, frame);
    tq_frame_release(cache, frame);
}

bool tq_run_join_frame(tq_cache *cache, const tq_run *run, tq_tag frame) {
    // Keys far nearer than those of the frame would fall below its lowest scale.
    enum { MOST_OCTAVES_BELOW = 10 };
    if (cache->frames[frame].shift != 0) {
        return false;
    }
    for (int head = 0; head < cache->layout.heads; head++) {
        const float share = gain_for(cache, run, frame, head, 0x1p-16F) / tq_frame_head_of(cache, frame, head)->gain;
        if (!(share <= 1 && share * (1 << MOST_OCTAVES_BELOW) >= 1)) {
            return false;
        }
    }
    assign(cache, run, frame);
    return true;
}
