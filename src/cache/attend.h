// How one attention call is cut into tasks.
#pragma once

#include "cache/engine.h"

typedef struct {
    int chunk_rows; // queries in a task
    int chunks;     // for one slice and one cache head
    int groups;     // chunks in the whole call
    int splits;     // tasks that share the context of one chunk
} tq_attend_plan;

tq_status tq_attention_check(const tq_cache *cache, const tq_attention *attention);
tq_attend_plan tq_attend_plan_for(const tq_cache *cache, const tq_attention *attention, int workers);

// `index` is below groups * splits.
tq_task tq_attend_task(const tq_cache *cache, const tq_attention *attention, tq_attend_plan plan, int index);
