#include "cache/lineage.h"

#include "cache/frames.h"
#include "cache/mask.h"
#include "cache/statistics.h"

enum {
    QUERY_STRIDE = 4, // a large batch gives a sample of its tokens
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

// The highest cell that the token sees and that is sealed or has been given a frame, or TQ_NONE.
static int last_framed_cell(const tq_cache *cache, const tq_mask *mask, int token) {
    const tq_mask_span span = mask->spans[token / mask->source.tokens];
    const uint64_t *row = tq_mask_row(mask, token / mask->source.tokens, token % mask->source.tokens);
    for (int word = (span.end_tile - span.first_tile) * TQ_TILE_WORDS - 1; word >= 0; word--) {
        for (uint64_t bits = row[word]; bits;) {
            const int bit = 63 - __builtin_clzll(bits);
            const int cell = span.first_tile * TQ_TILE + word * 64 + bit;
            if (tq_frame_for(cache, cell) != TQ_TAG_EMPTY) {
                return cell;
            }
            bits ^= (uint64_t)1 << bit;
        }
    }
    return TQ_NONE;
}

void tq_lineage_set_basis(tq_cache *cache, int lineage, int basis) {
    tq_basis_hold(cache, basis);
    tq_basis_release(cache, cache->lineages[lineage].basis);
    cache->lineages[lineage].basis = basis;
}

// Takes the first free entry from `*search` on, which then moves past it.
static int new_lineage(tq_cache *cache, int *search) {
    while (*search < cache->lineage_end && cache->lineages[*search].slots > 0) {
        ++*search;
    }
    cache->lineage_end = TQ_MAX(cache->lineage_end, *search + 1);
    cache->lineages[*search] = (tq_lineage){
        .born = cache->next_basis_serial,
        .slots = 1, // holds the entry until the next count
        .token = TQ_NONE,
        .parent = TQ_NONE,
        .basis = TQ_NONE,
        .statistics = TQ_NONE,
        .last_cell = TQ_NONE,
    };
    return *search;
}

int tq_lineage_unattributed(tq_cache *cache) {
    const int lineage = new_lineage(cache, &(int){0});
    cache->lineages[lineage].unattributed = cache->lineages[lineage].has_prefix = true;
    return lineage;
}

void tq_lineage_join(tq_cache *cache, int slot, int lineage) {
    cache->slots[slot].lineage = lineage;
    cache->lineages[lineage].seen = cache->clock;
    cache->lineages[lineage].runs = true;
}

// A lineage for a token that starts a sequence, or goes on from the past of another. It goes on with that past's basis.
static int branch(tq_cache *cache, const tq_mask *mask, int token, int parent, int *search) {
    const int index = new_lineage(cache, search);
    tq_lineage *lineage = &cache->lineages[index];
    lineage->parent = parent;
    lineage->adopts = true;
    lineage->last_cell = last_framed_cell(cache, mask, token);
    lineage->has_prefix = lineage->last_cell != TQ_NONE;
    if (parent != TQ_NONE) {
        lineage->has_prefix = cache->lineages[parent].has_prefix;
        lineage->born = cache->lineages[parent].born;
    }
    if (lineage->last_cell != TQ_NONE && tq_has_frames(&cache->layout)) {
        tq_lineage_set_basis(cache, index, cache->frames[tq_frame_for(cache, lineage->last_cell)].basis);
        lineage->until_review = TQ_NONE;
    }
    return index;
}

static bool is_unattributed(const tq_cache *cache, int slot) {
    return cache->lineages[cache->slots[slot].lineage].unattributed;
}

// The slot's token follows `previous`. If it passes over newer slots of that lineage, the sequence was copied or rolled
// back, and they are no longer its own.
static int lineage_after(tq_cache *cache, const tq_mask *mask, int token, int slot, int previous, int *search) {
    // Slots that were only written or imported say nothing of the sequence, but older ones may.
    int known = previous;
    while (known != TQ_NONE && is_unattributed(cache, known)) {
        known = newest_seen(cache, mask, token, cache->slots[known].older);
    }
    if (known == TQ_NONE) {
        return branch(cache, mask, token, TQ_NONE, search);
    }
    const int lineage = cache->slots[known].lineage;
    for (int between = cache->slots[slot].older; between != known; between = cache->slots[between].older) {
        if (cache->slots[between].lineage == lineage) {
            // Sequences that share only their first tokens have nothing else in common.
            return branch(cache, mask, token, cache->slots[known].first ? TQ_NONE : lineage, search);
        }
    }
    cache->lineages[lineage].adopts |= known != previous;
    return lineage;
}

static void place_slot(tq_cache *cache, const tq_mask *mask, int token, int slot, int *search) {
    tq_slot *entry = &cache->slots[slot];
    const int previous = newest_seen(cache, mask, token, entry->older);
    const int lineage = lineage_after(cache, mask, token, slot, previous, search);
    if (previous == TQ_NONE) {
        entry->first = !cache->lineages[lineage].has_prefix;
    } else {
        const tq_slot *before = &cache->slots[previous];
        entry->number = (uint8_t)(before->number + 1);
        entry->first = (uint8_t)(before->first > 0 && before->first < TQ_FIRST_TOKENS ? before->first + 1 : 0);
    }
    tq_lineage_join(cache, slot, lineage);
    cache->lineages[lineage].token = token;
}

static void place_new_slots(tq_cache *cache, const tq_mask *mask) {
    const int tokens = mask ? mask->source.slices * mask->source.tokens : 0;
    int token = 0;
    int unseen = TQ_NONE;
    int search = 0;
    for (int slot = cache->oldest, count = 0; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        if (cache->slots[slot].lineage != TQ_NONE) {
            continue;
        }
        // Slots and tokens come in the same order, and the first token to see a slot is its own.
        int tried = 0;
        for (; tried < tokens && !sees(cache, mask, token, slot); tried++) {
            token = (token + 1) % tokens;
        }
        if (tried < tokens) {
            place_slot(cache, mask, token, slot, &search);
            continue;
        }
        if (unseen == TQ_NONE) {
            unseen = tq_lineage_unattributed(cache);
        }
        cache->slots[slot].number = (uint8_t)count++;
        tq_lineage_join(cache, slot, unseen);
    }
}

// A lineage takes over the slots that it sees of those that did not grow: its past after a branch or an import, and
// first tokens that it shares.
static void adopt_seen_slots(tq_cache *cache, const tq_mask *mask) {
    tq_ranked *takers = cache->ranking;
    int count = 0;
    int adopting = 0;
    for (int index = 0; index < cache->lineage_end; index++) {
        if (cache->lineages[index].token != TQ_NONE) {
            const int place = cache->lineages[index].adopts ? adopting++ : count;
            takers[count++] = takers[place];
            takers[place].index = index;
        }
    }
    for (int slot = 0; slot < cache->slot_count; slot++) {
        if (cache->lineages[cache->slots[slot].lineage].token != TQ_NONE) {
            continue;
        }
        for (int i = 0; i < (cache->slots[slot].first ? count : adopting); i++) {
            if (sees(cache, mask, cache->lineages[takers[i].index].token, slot)) {
                tq_lineage_join(cache, slot, takers[i].index);
                break;
            }
        }
    }
}

void tq_lineages_count(tq_cache *cache) {
    for (int index = 0; index < cache->lineage_end; index++) {
        cache->lineages[index].slots = cache->lineages[index].recent = 0;
    }
    for (int slot = 0; slot < cache->slot_count; slot++) {
        const tq_slot *entry = &cache->slots[slot];
        if (entry->lineage != TQ_NONE) {
            cache->lineages[entry->lineage].slots++;
            cache->lineages[entry->lineage].recent += !entry->first && !entry->waits;
        }
    }
    for (int index = cache->lineage_end - 1; index >= 0; index--) {
        if (cache->lineages[index].slots > 0) {
            continue;
        }
        tq_lineage_set_basis(cache, index, TQ_NONE);
        tq_statistics_release(cache, index);
        cache->lineage_end -= index == cache->lineage_end - 1;
        if (cache->import.lineage == index) {
            cache->import.lineage = TQ_NONE;
        }
    }
}

static void add_sample(tq_cache *cache, const tq_mask *mask, int token, int lineage, int stands_for) {
    cache->samples[cache->sample_count++] =
        (tq_sample){token / mask->source.tokens, token % mask->source.tokens, lineage, stands_for};
}

static void sample_queries(tq_cache *cache, const tq_mask *mask) {
    const int tokens = mask->source.slices * mask->source.tokens;
    const int stride = tokens >= LARGE_BATCH ? QUERY_STRIDE : 1;
    // From the end, so that one walk down the slots serves a whole causal batch.
    int slot = cache->newest;
    for (int end = tokens; end > 0; end -= stride) {
        // A fixed stride could keep meeting the same one of several interleaved sequences.
        const int token = end - 1 - (int)(tq_mix((uint64_t)end) % (uint64_t)TQ_MIN(stride, end));
        slot = newest_seen(cache, mask, token, slot);
        if (slot == TQ_NONE) {
            slot = newest_seen(cache, mask, token, cache->newest);
        }
        if (slot != TQ_NONE && cache->lineages[cache->slots[slot].lineage].statistics != TQ_NONE) {
            add_sample(cache, mask, token, cache->slots[slot].lineage, stride);
        }
    }
}

void tq_lineages_update(tq_cache *cache, const tq_mask *mask) {
    cache->sample_count = 0;
    for (int index = 0; index < cache->lineage_end; index++) {
        tq_lineage *lineage = &cache->lineages[index];
        lineage->token = lineage->parent = TQ_NONE;
        lineage->runs = lineage->adopts = false;
    }
    place_new_slots(cache, mask);
    if (mask) {
        adopt_seen_slots(cache, mask);
    }
    if (mask && tq_has_frames(&cache->layout)) {
        tq_statistics_hand_out(cache);
        sample_queries(cache, mask);
    }
    tq_lineages_count(cache);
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
