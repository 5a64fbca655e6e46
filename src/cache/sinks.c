#include "cache/sinks.h"

#include "cache/row_rules.h"
#include "cache/rows.h"

enum {
    MOST_KEPT = TQ_FIRST_TOKENS + TQ_LARGEST_WINDOW / TQ_WINDOW_PER_SINK,
    MOST_RATED = MOST_KEPT + TQ_TILE,
};

// Shares of the attention that goes to the rated slots. A rating moves by FADE of the way to each new share.
static constexpr float ENTRY_SHARE = 0.02F;
static constexpr float EXIT_SHARE = 0.004F;
static constexpr float FADE = 0.06F;

// First tokens and sinks, then some due slots.
typedef struct {
    int kept;
    int count;
    int slots[MOST_RATED];
    float shares[MOST_RATED];
} field;

void tq_sink_restore(tq_slot *slot) {
    slot->rating = ENTRY_SHARE;
}

static float score_of(const tq_cache *cache, int head, int slot, const float *query) {
    const tq_layout *layout = &cache->layout;
    float key[TQ_MAX_HEAD_SIZE];
    if (layout->shared) {
        tq_row_load(cache, TQ_VALUES, tq_slot_row(cache, TQ_VALUES, head, slot), key);
    }
    tq_row_load(cache, TQ_KEYS, tq_slot_row(cache, TQ_KEYS, head, slot), key + layout->shared);
    return cache->engine->dot(query, key, layout->shared + layout->keys.size);
}

// The scores of the field's slots for one of the rating heads. Returns that head's learned sink.
static float score_on_cpu(const tq_cache *cache, const tq_attention *attention, tq_sample last, int sample,
                          const field *rated, float *scores) {
    const tq_layout *layout = &cache->layout;
    const int head = tq_rating_head(attention->heads, sample);
    float query[TQ_MAX_HEAD_SIZE];
    memcpy(query, tq_query(attention, last.slice, last.token, head),
           (size_t)(layout->shared + layout->keys.size) * sizeof *query);
    if (layout->shared) {
        tq_row_rotate(cache, TQ_VALUES, query);
    }
    for (int i = 0; i < rated->count; i++) {
        scores[i] =
            score_of(cache, head / (attention->heads / layout->heads), rated->slots[i], query) * attention->scale;
    }
    return attention->sinks ? attention->sinks[head] : TQ_NO_SCORE;
}

static void take_scores_from_gpu(const tq_cache *cache, int samples, const field *rated, float scores[][MOST_RATED],
                                 float *sinks) {
    memcpy(sinks, cache->engine->mirror->rating_scores(cache, TQ_NONE), (size_t)samples * sizeof *sinks);
    for (int i = 0; i < rated->count; i++) {
        const float *found = cache->engine->mirror->rating_scores(cache, rated->slots[i]);
        for (int sample = 0; sample < samples; sample++) {
            scores[sample][i] = found[sample];
        }
    }
}

// Adds one head's part of the shares. Its scores are overwritten.
static void add_shares(float *restrict scores, float sink, int count, int samples, float *restrict shares) {
    float largest = sink;
    for (int i = 0; i < count; i++) {
        largest = TQ_MAX(scores[i], largest);
    }
    float total = expf(sink - largest);
    for (int i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - largest);
        total += scores[i];
    }
    if (total >= 1) { // and so not NaN
        for (int i = 0; i < count; i++) {
            shares[i] += scores[i] / total / (float)samples;
        }
    }
}

// Each slot's share in a softmax over the field, as a mean over some query heads.
static void measure_shares(const tq_cache *cache, const tq_attention *attention, tq_sample last, field *rated) {
    const int samples = tq_rating_heads(attention->heads);
    const int count = rated->count;
    float scores[TQ_RATING_HEADS][MOST_RATED];
    float sinks[TQ_RATING_HEADS];
    if (cache->mirror) {
        take_scores_from_gpu(cache, samples, rated, scores, sinks);
    } else {
        for (int sample = 0; sample < samples; sample++) {
            sinks[sample] = score_on_cpu(cache, attention, last, sample, rated, scores[sample]);
        }
    }
    for (int i = 0; i < count; i++) {
        for (int sample = 0; !cache->slots[rated->slots[i]].seen && sample < samples; sample++) {
            scores[sample][i] = -INFINITY;
        }
    }
    memset(rated->shares, 0, sizeof rated->shares);
    for (int sample = 0; sample < samples; sample++) {
        add_shares(scores[sample], sinks[sample], count, samples, rated->shares);
    }
}

// Lets due slots take free places among the sinks, or those of sinks with half their rating.
static bool promote(tq_cache *cache, field *rated) {
    const int places = cache->layout.window / TQ_WINDOW_PER_SINK;
    bool changed = false;
    for (int i = rated->kept; i < rated->count; i++) {
        int sinks = 0;
        int weakest = TQ_NONE;
        for (int k = 0; rated->shares[i] >= ENTRY_SHARE && k < i; k++) {
            const float rating = cache->slots[rated->slots[k]].rating;
            sinks += rating > 0;
            weakest =
                rating > 0 && (weakest == TQ_NONE || rating < cache->slots[weakest].rating) ? rated->slots[k] : weakest;
        }
        const bool full = sinks >= places && weakest != TQ_NONE;
        if (rated->shares[i] >= (full ? fmaxf(ENTRY_SHARE, 2 * cache->slots[weakest].rating) : ENTRY_SHARE)) {
            cache->slots[full ? weakest : rated->slots[i]].rating = 0;
            cache->slots[rated->slots[i]].rating = rated->shares[i];
            changed = true;
        }
    }
    return changed;
}

static bool update_sinks(tq_cache *cache, const field *rated) {
    bool changed = false;
    for (int i = 0; i < rated->kept; i++) {
        float *rating = &cache->slots[rated->slots[i]].rating;
        if (*rating > 0) {
            *rating += (rated->shares[i] - *rating) * FADE;
            changed |= *rating < EXIT_SHARE;
            *rating = *rating < EXIT_SHARE ? 0 : *rating;
        }
    }
    return changed;
}

// Sinks beyond the lineage's places, as after it took over another's slots, lose theirs.
static void gather_kept(tq_cache *cache, int lineage, field *rated) {
    int places = cache->layout.window / TQ_WINDOW_PER_SINK;
    rated->kept = 0;
    for (int slot = cache->oldest; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        tq_slot *entry = &cache->slots[slot];
        if (entry->lineage == lineage && entry->rating > 0 && (places-- <= 0 || rated->kept == MOST_KEPT)) {
            entry->rating = 0;
        } else if (entry->lineage == lineage && (entry->first || entry->rating > 0) && rated->kept < MOST_KEPT) {
            rated->slots[rated->kept++] = slot;
        }
    }
    rated->count = rated->kept;
}

bool tq_sinks_review(tq_cache *cache, const tq_attention *attention, tq_sample last) {
    if (cache->mirror && !cache->engine->mirror->rating_scores(cache, TQ_NONE)) {
        return false;
    }
    const int lineage = last.lineage;
    bool changed = false;
    field rated;
    gather_kept(cache, lineage, &rated);
    for (int slot = cache->oldest; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        const tq_slot *entry = &cache->slots[slot];
        if (entry->lineage == lineage && entry->due && !entry->first && entry->rating == 0) {
            rated.slots[rated.count++] = slot;
        }
        if (rated.count > rated.kept && (rated.count == rated.kept + TQ_TILE || entry->newer == TQ_NONE)) {
            measure_shares(cache, attention, last, &rated);
            changed |= update_sinks(cache, &rated);
            changed |= promote(cache, &rated);
            gather_kept(cache, lineage, &rated);
        }
    }
    return changed;
}
