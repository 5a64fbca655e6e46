// Tells sequences apart. The host never says whose a cell is, but a token sees its own sequence and no other.
#pragma once

#include "cache/cache.h"

// Gives every new slot a lineage, frees lineages with no slots, and lists the samples for their statistics. `mask` is
// nullptr for a step that only wrote.
void tq_lineages_update(tq_cache *cache, const tq_mask *mask);

// Counts each lineage's slots, and frees those with none. Slots that wait for an import do not count as recent.
void tq_lineages_count(tq_cache *cache);

// Lists the lineage's last token as a sample, and notes which of its slots that token sees.
void tq_lineage_sample_last(tq_cache *cache, const tq_mask *mask, int lineage);

// A lineage for slots that no query has seen.
int tq_lineage_unattributed(tq_cache *cache);
void tq_lineage_join(tq_cache *cache, int slot, int lineage);

void tq_lineage_set_basis(tq_cache *cache, int lineage, int basis);
