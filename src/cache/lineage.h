// Tells sequences apart. The host never says whose a cell is, but a token sees its own sequence and no other.
#pragma once

#include "cache/cache.h"

// Gives every new slot a lineage, frees lineages with no slots, and lists the samples for their statistics. `mask` is
// NULL for a step that only wrote.
void tq_lineages_update(tq_cache *cache, const tq_mask *mask);
void tq_lineage_add_query(tq_cache *cache, const tq_attention *attention, tq_sample sample);

// Lists the lineage's last token as a sample, and notes which of its slots that token sees.
void tq_lineage_sample_last(tq_cache *cache, const tq_mask *mask, int lineage);

// A lineage for slots that no query has seen.
int tq_lineage_unattributed(tq_cache *cache);
void tq_lineage_join(tq_cache *cache, int slot, int lineage);

void tq_lineages_clear(tq_cache *cache);

// Keys that are imported from here on belong to another sequence.
static inline void tq_import_end(tq_cache *cache) {
    cache->import_lineage = TQ_NONE;
    cache->import_place = 0;
}

static inline float *tq_query_energy(const tq_cache *cache, int lineage, int head) {
    const size_t row = (size_t)lineage * 2 * (size_t)cache->layout.heads + (size_t)head;
    return cache->statistics + row * (size_t)cache->layout.keys.size;
}

static inline float *tq_key_variance(const tq_cache *cache, int lineage, int head) {
    return tq_query_energy(cache, lineage, cache->layout.heads + head);
}
