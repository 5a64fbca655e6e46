#include "cache/lineage.h"

#include "cache/engine.h"
#include "cache/frames.h"
#include "cache/mask.h"

enum {
    QUERY_HORIZON = 1024,   // tokens over which the statistics of queries fade
    INHERITED_TOKENS = 128, // what a parent's queries count for in a branch
    QUERY_STRIDE = 4,       // a large batch gives a sample of its tokens
    LARGE_BATCH = 64,
};

// Tokens are numbered through all slices.
static bool sees(const tq_cache *cache, const tq_mask *mask, int token, int slot) {
    return tq_mask_sees(mask, token / mask->source.tokens, token % mask->source.tokens, cache->slots[slot].cell);
}

// The newest slot that the token sees, from `slot` back.
static int newest_seen(const tq_cache *cache, const tq_mask *mask, int token, int slot) {
    while (slot != TQ_NONE && (cache->slots[slot].lineage == TQ_NONE || !sees(cache, mask, token, slot))) {
        slot = cache->slots[slot].older;
    }
    return slot;
}

// A new lineage that starts from the statistics of `parent`, if there is one. When the table is full, sequences share
// an entry: that costs quality and nothing else.
static int branch(tq_cache *cache, int parent) {
    int index = 0;
    while (index < cache->lineage_end && cache->lineages[index].slots > 0) {
        index++;
    }
    if (index == TQ_MAX_LINEAGES) {
        return parent != TQ_NONE ? parent : index - 1;
    }
    cache->lineage_end = TQ_MAX(cache->lineage_end, index + 1);
    tq_lineage *lineage = &cache->lineages[index];
    *lineage = parent != TQ_NONE ? cache->lineages[parent] : (tq_lineage){.basis = TQ_NONE};
    lineage->slots = 1; // holds the entry until the next count
    lineage->token = TQ_NONE;
    lineage->unattributed = lineage->restored = false;
    lineage->queries = TQ_MIN(lineage->queries, INHERITED_TOKENS);
    tq_basis_hold(cache, lineage->basis);
    if (parent != TQ_NONE) {
        memcpy(tq_query_energy(cache, index, 0), tq_query_energy(cache, parent, 0), tq_lineage_bytes(&cache->layout));
    } else {
        memset(tq_query_energy(cache, index, 0), 0, tq_lineage_bytes(&cache->layout));
    }
    return index;
}

int tq_lineage_unattributed(tq_cache *cache) {
    int best = TQ_NONE;
    for (int i = 0, most = LARGE_BATCH; i < cache->lineage_end; i++) {
        if (cache->lineages[i].slots > 0 && cache->lineages[i].queries >= most) {
            most = cache->lineages[i].queries;
            best = i;
        }
    }
    // Another sequence's queries are a better guess than none.
    const int lineage = branch(cache, best);
    cache->lineages[lineage].unattributed = true;
    cache->lineages[lineage].keys = cache->lineages[lineage].next_fit = 0;
    return lineage;
}

void tq_lineage_join(tq_cache *cache, int slot, int lineage) {
    cache->slots[slot].lineage = (int16_t)lineage;
    cache->lineages[lineage].seen = cache->clock;
}

// The slot's token follows `parent`. If it passes over newer slots of the parent's lineage, the sequence was copied or
// rolled back, and they are no longer its own.
static int lineage_after(tq_cache *cache, int slot, int parent) {
    const int lineage = cache->slots[parent].lineage;
    bool diverges = cache->lineages[lineage].unattributed;
    for (int between = cache->slots[slot].older; between != parent; between = cache->slots[between].older) {
        diverges |= cache->slots[between].lineage == lineage;
    }
    // Sequences that share only their first tokens have nothing else in common.
    return diverges ? branch(cache, cache->slots[parent].first ? TQ_NONE : lineage) : lineage;
}

static void place_new_slots(tq_cache *cache, const tq_mask *mask) {
    const int tokens = mask ? mask->source.slices * mask->source.tokens : 0;
    int token = 0;
    int unseen = TQ_NONE;
    for (int slot = cache->oldest; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        tq_slot *entry = &cache->slots[slot];
        if (entry->lineage != TQ_NONE) {
            continue;
        }
        // Slots and tokens come in the same order, and the first token to see a slot is its own.
        int tried = 0;
        for (; tried < tokens && !sees(cache, mask, token, slot); tried++) {
            token = (token + 1) % tokens;
        }
        if (tried == tokens) {
            unseen = unseen != TQ_NONE ? unseen : tq_lineage_unattributed(cache);
            tq_lineage_join(cache, slot, unseen);
            continue;
        }
        const int parent = newest_seen(cache, mask, token, entry->older);
        const int place = parent == TQ_NONE ? 1 : cache->slots[parent].first ? cache->slots[parent].first + 1 : 0;
        entry->first = (uint8_t)(place <= TQ_FIRST_TOKENS ? place : 0);
        tq_lineage_join(cache, slot, parent == TQ_NONE ? branch(cache, TQ_NONE) : lineage_after(cache, slot, parent));
        cache->lineages[entry->lineage].token = token;
    }
}

// A lineage that grew takes over the slots that it sees of those that did not: its past after a branch or an import.
static void adopt_seen_slots(tq_cache *cache, const tq_mask *mask) {
    int active[TQ_MAX_LINEAGES];
    int active_count = 0;
    for (int lineage = 0; lineage < cache->lineage_end; lineage++) {
        if (cache->lineages[lineage].slots > 0 && cache->lineages[lineage].token != TQ_NONE) {
            active[active_count++] = lineage;
        }
    }
    cache->most_active = TQ_MAX(cache->most_active, active_count);
    for (int slot = 0; slot < cache->slot_count; slot++) {
        for (int i = 0; i < active_count && cache->lineages[cache->slots[slot].lineage].token == TQ_NONE; i++) {
            if (sees(cache, mask, cache->lineages[active[i]].token, slot)) {
                tq_lineage_join(cache, slot, active[i]);
            }
        }
    }
}

static void count_slots(tq_cache *cache) {
    for (int lineage = 0; lineage < cache->lineage_end; lineage++) {
        cache->lineages[lineage].slots = cache->lineages[lineage].recent = 0;
    }
    for (int slot = 0; slot < cache->slot_count; slot++) {
        tq_lineage *lineage = &cache->lineages[cache->slots[slot].lineage];
        lineage->slots++;
        lineage->recent += !cache->slots[slot].first;
    }
    for (int index = cache->lineage_end - 1; index >= 0; index--) {
        tq_lineage *lineage = &cache->lineages[index];
        if (lineage->slots == 0) {
            tq_basis_release(cache, lineage->basis);
            lineage->basis = TQ_NONE;
            cache->lineage_end -= index == cache->lineage_end - 1;
            cache->import_lineage = cache->import_lineage == index ? TQ_NONE : cache->import_lineage;
        }
    }
}

void tq_lineage_add_query(tq_cache *cache, const tq_attention *attention, tq_sample sample) {
    const tq_layout *layout = &cache->layout;
    const int size = layout->keys.size;
    const int group = attention->heads / layout->heads;
    int32_t *count = &cache->lineages[sample.lineage].queries;
    *count = TQ_MIN(*count + sample.stands_for, QUERY_HORIZON);
    const float share = (float)sample.stands_for / (float)*count;
    for (int head = 0; head < layout->heads; head++) {
        float energy[TQ_MAX_HEAD_SIZE];
        memset(energy, 0, (size_t)size * sizeof *energy);
        for (int member = 0; member < group; member++) {
            const float *query = tq_query(attention, sample.slice, sample.token, head * group + member);
            for (int i = 0; i < size; i++) {
                energy[i] += query[layout->shared + i] * query[layout->shared + i];
            }
        }
        float *mean = tq_query_energy(cache, sample.lineage, head);
        for (int i = 0; i < size; i++) {
            const float finite = energy[i] < 1e12F ? energy[i] : 0; // NaN too
            mean[i] += (finite - mean[i]) * share;
        }
    }
}

static void add_sample(tq_cache *cache, const tq_mask *mask, int token, int lineage, int stands_for) {
    cache->samples[cache->sample_count++] =
        (tq_sample){token / mask->source.tokens, token % mask->source.tokens, (int16_t)lineage, (int16_t)stands_for};
}

static void sample_queries(tq_cache *cache, const tq_mask *mask) {
    const int tokens = mask->source.slices * mask->source.tokens;
    const int stride = tokens >= LARGE_BATCH ? QUERY_STRIDE : 1;
    // From the end, so that one walk down the slots serves a whole causal batch.
    int slot = cache->newest;
    for (int end = tokens; end > 0; end -= stride) {
        // A fixed stride could keep meeting the same one of several interleaved sequences.
        const int token = end - 1 - (int)(tq_mix((uint64_t)(cache->clock + end)) % (uint64_t)TQ_MIN(stride, end));
        slot = newest_seen(cache, mask, token, slot);
        slot = slot != TQ_NONE ? slot : newest_seen(cache, mask, token, cache->newest);
        if (slot != TQ_NONE) {
            add_sample(cache, mask, token, cache->slots[slot].lineage, stride);
        }
    }
}

void tq_lineages_update(tq_cache *cache, const tq_mask *mask) {
    cache->sample_count = 0;
    for (int lineage = 0; lineage < cache->lineage_end; lineage++) {
        cache->lineages[lineage].token = TQ_NONE;
    }
    place_new_slots(cache, mask);
    if (mask) {
        adopt_seen_slots(cache, mask);
        if (tq_has_frames(&cache->layout)) {
            sample_queries(cache, mask);
        }
    }
    count_slots(cache);
}

void tq_lineage_sample_last(tq_cache *cache, const tq_mask *mask, int lineage) {
    const int token = cache->lineages[lineage].token;
    add_sample(cache, mask, token, lineage, 0);
    for (int slot = 0; slot < cache->slot_count; slot++) {
        if (cache->slots[slot].lineage == lineage) {
            cache->slots[slot].seen = sees(cache, mask, token, slot);
        }
    }
}

void tq_lineages_clear(tq_cache *cache) {
    count_slots(cache);
    tq_import_end(cache);
    cache->most_active = 0;
}
