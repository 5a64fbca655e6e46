#include "cache/statistics.h"

#include "cache/mirror.h"
#include "cache/row_rules.h"

enum {
    QUERY_HORIZON = 1024,   // tokens over which the statistics of queries fade
    INHERITED_TOKENS = 128, // what a parent's queries count for in a branch
};

void tq_statistics_release(tq_cache *cache, int lineage) {
    tq_lineage *owner = &cache->lineages[lineage];
    if (owner->statistics != TQ_NONE) {
        cache->owners[owner->statistics] = 0;
    }
    owner->statistics = TQ_NONE;
    owner->queries = owner->keys = 0;
}

// A free entry, or else that of the lineage that has been idle for longest, or else TQ_NONE.
static int entry_to_take(const tq_cache *cache) {
    int best = TQ_NONE;
    int64_t oldest = INT64_MAX;
    for (int entry = 0; entry < cache->layout.statistics; entry++) {
        if (cache->owners[entry] == 0) {
            return entry;
        }
        const tq_lineage *owner = &cache->lineages[cache->owners[entry] - 1];
        if (!owner->runs && owner->seen < oldest) {
            oldest = owner->seen;
            best = entry;
        }
    }
    return best;
}

static void take_entry(tq_cache *cache, int index, int entry) {
    tq_lineage *lineage = &cache->lineages[index];
    const tq_lineage *parent = lineage->parent != TQ_NONE ? &cache->lineages[lineage->parent] : nullptr;
    float *statistics = tq_query_energy(cache, entry, 0);
    const int inherited = parent ? parent->statistics : TQ_NONE;
    if (cache->mirror) {
        cache->engine->mirror->start_energies(cache, entry, inherited);
    }
    if (inherited != TQ_NONE) {
        memmove(statistics, tq_query_energy(cache, inherited, 0), tq_statistics_bytes(&cache->layout));
        lineage->queries = (int16_t)TQ_MIN(parent->queries, INHERITED_TOKENS);
        lineage->keys = parent->keys;
        lineage->until_review = parent->until_review;
    } else {
        memset(statistics, 0, tq_statistics_bytes(&cache->layout));
        lineage->queries = lineage->keys = 0;
    }
    if (cache->owners[entry] != 0) {
        tq_statistics_release(cache, cache->owners[entry] - 1);
    }
    cache->owners[entry] = index + 1;
    lineage->statistics = entry;
}

void tq_statistics_hand_out(tq_cache *cache) {
    for (int index = 0; index < cache->lineage_end; index++) {
        if (cache->lineages[index].token == TQ_NONE || cache->lineages[index].statistics != TQ_NONE) {
            continue;
        }
        const int entry = entry_to_take(cache);
        if (entry == TQ_NONE) {
            return;
        }
        take_entry(cache, index, entry);
    }
}

float tq_statistics_count_query(tq_cache *cache, tq_sample sample) {
    tq_lineage *lineage = &cache->lineages[sample.lineage];
    lineage->queries = (int16_t)TQ_MIN(lineage->queries + sample.stands_for, QUERY_HORIZON);
    return (float)sample.stands_for / (float)lineage->queries;
}

void tq_statistics_add_query(tq_cache *cache, const tq_attention *attention, tq_sample sample) {
    const tq_layout *layout = &cache->layout;
    const int size = layout->keys.size;
    const int group = attention->heads / layout->heads;
    const float share = tq_statistics_count_query(cache, sample);
    for (int head = 0; head < layout->heads; head++) {
        float energy[TQ_MAX_HEAD_SIZE];
        memset(energy, 0, (size_t)size * sizeof *energy);
        for (int member = 0; member < group; member++) {
            const float *query = tq_query(attention, sample.slice, sample.token, head * group + member);
            for (int i = 0; i < size; i++) {
                energy[i] += query[layout->shared + i] * query[layout->shared + i];
            }
        }
        float *mean = tq_query_energy(cache, cache->lineages[sample.lineage].statistics, head);
        for (int i = 0; i < size; i++) {
            mean[i] += (tq_believable_energy(energy[i]) - mean[i]) * share;
        }
    }
}
