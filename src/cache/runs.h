// A run is the keys of some slots that are to share a frame.
#pragma once

#include "cache/cache.h"

typedef struct {
    int count;
    int32_t slots[TQ_LONGEST_RUN];
} tq_run;

static inline float *tq_fitted_mean(const tq_cache *cache, int head) {
    return cache->fitted + (size_t)head * (size_t)cache->layout.keys.size;
}

static inline float *tq_fitted_variance(const tq_cache *cache, int head) {
    return tq_fitted_mean(cache, cache->layout.heads + head);
}

// The entry of the statistics that the run's lineage has, or TQ_NONE.
static inline int tq_run_statistics(const tq_cache *cache, const tq_run *run) {
    const int lineage = cache->slots[run->slots[0]].lineage;
    return lineage == TQ_NONE ? TQ_NONE : cache->lineages[lineage].statistics;
}

// Leaves the run's mean and variance in the cache's `fitted`.
void tq_run_measure(const tq_cache *cache, const tq_run *run);

// Assigns a new frame to the run that was measured last. The caller has checked that frames are not short.
void tq_run_take_new_frame(tq_cache *cache, const tq_run *run, int basis);

// Assigns a frame that was fitted on other keys, if its scales reach these. Returns whether they do.
bool tq_run_join_frame(tq_cache *cache, const tq_run *run, tq_tag frame);
