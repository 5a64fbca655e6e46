// What a sequence's queries and keys have been like, channel by channel. The cache has a fixed number of entries for
// these, and the sequences that have been idle for longest give theirs up.
#pragma once

#include "cache/cache.h"

// Gives an entry to each lineage in the step that lacks one, as long as not all entries are in the step.
void tq_statistics_hand_out(tq_cache *cache);
void tq_statistics_release(tq_cache *cache, int lineage);

// Returns the share of the lineage's mean energies that the sample's queries are to take.
float tq_statistics_count_query(tq_cache *cache, tq_sample sample);

// Counts the sample, and adds its queries on the CPU.
void tq_statistics_add_query(tq_cache *cache, const tq_attention *attention, tq_sample sample);

static inline float *tq_query_energy(const tq_cache *cache, int entry, int head) {
    const size_t row = (size_t)entry * 2 * (size_t)cache->layout.heads + (size_t)head;
    return cache->statistics + row * (size_t)cache->layout.keys.size;
}

static inline float *tq_key_variance(const tq_cache *cache, int entry, int head) {
    return tq_query_energy(cache, entry, cache->layout.heads + head);
}
