#include "cache/budget.h"

// Every step walks over all slots, so an idle sequence loses its window when others have added this many tokens.
enum { IDLE_TOKENS = 8192 };

// The order in which lineages give way. Within a kind, those that have been idle for longest go first.
typedef enum {
    HEADLESS, // it has no first tokens, so it is usually what a roll-back or an overwritten sequence left
    IDLE,
    TOO_SHORT, // once sealed, its rows would be too few to carry their frame through an export
    RUNNING,
} kind;

enum { KIND_SHIFT = 56 };

static bool is_too_short(const tq_lineage *lineage) {
    return lineage->last_cell == TQ_NONE && lineage->recent < TQ_ROWS_TO_STAND_ALONE;
}

static kind kind_of(const tq_lineage *lineage) {
    if (lineage->runs) {
        return RUNNING;
    }
    if (lineage->slots == lineage->recent) {
        return HEADLESS;
    }
    return is_too_short(lineage) ? TOO_SHORT : IDLE;
}

// The search takes as long for one token as for a whole batch of them.
static int in_batches(const tq_lineage *lineage, int count) {
    return count > 0 ? TQ_MIN(TQ_MAX(count, TQ_SEAL_BATCH), lineage->recent) : 0;
}

// Raises what a lineage gives up to `count`, and returns how many slots that frees.
static int give_up(tq_lineage *lineage, int count) {
    const int more = TQ_MAX(count - lineage->to_seal, 0);
    lineage->to_seal += more;
    return more;
}

// Sorts the lineages that keep slots into the order in which they give way, and returns their count.
static int rank_lineages(const tq_cache *cache) {
    int count = 0;
    for (int index = 0; index < cache->lineage_end; index++) {
        const tq_lineage *lineage = &cache->lineages[index];
        if (lineage->slots > lineage->to_seal) {
            cache->ranking[count++] = (tq_ranked){(int64_t)kind_of(lineage) << KIND_SHIFT | lineage->seen, index};
        }
    }
    tq_sort_ranking(cache, count);
    return count;
}

// Lowers all running windows alike, to no less than `least`. Returns the excess that is left.
static int shrink_running_windows(tq_cache *cache, int least, int excess) {
    for (int window = cache->layout.window; excess > 0 && window > least;) {
        window = TQ_MAX(window - TQ_SEAL_BATCH / 2, least);
        for (int index = 0; index < cache->lineage_end; index++) {
            tq_lineage *lineage = &cache->lineages[index];
            if (lineage->runs && lineage->recent - lineage->to_seal > window) {
                excess -= give_up(lineage, in_batches(lineage, lineage->recent - window));
            }
        }
    }
    return excess;
}

static void relieve(tq_cache *cache, int excess) {
    const int count = rank_lineages(cache);
    int idle = 0;
    for (; idle < count && !cache->lineages[cache->ranking[idle].index].runs; idle++) {
        tq_lineage *lineage = &cache->lineages[cache->ranking[idle].index];
        excess -= give_up(lineage, in_batches(lineage, excess > 0 ? lineage->to_seal + excess : 0));
    }
    if (cache->running > 1) {
        excess = shrink_running_windows(cache, cache->layout.window / 2, excess);
    }
    int left = 0;
    for (int i = 0; i < count; i++) {
        left += cache->lineages[cache->ranking[i].index].slots > cache->lineages[cache->ranking[i].index].to_seal;
    }
    for (int i = 0; i < count; i++) {
        tq_lineage *lineage = &cache->lineages[cache->ranking[i].index];
        if (i == idle) {
            excess = shrink_running_windows(cache, 0, excess);
        }
        if (lineage->slots > lineage->to_seal && (excess > 0 || left > cache->layout.lineages)) {
            excess -= give_up(lineage, lineage->slots);
            left--;
        }
    }
}

void tq_budget_plan(tq_cache *cache) {
    int kept = 0;
    int lineages = 0;
    cache->running = 0;
    for (int index = 0; index < cache->lineage_end; index++) {
        tq_lineage *lineage = &cache->lineages[index];
        lineage->to_seal = 0;
        if (lineage->slots == 0) {
            continue;
        }
        if (cache->clock - lineage->seen > IDLE_TOKENS && !is_too_short(lineage)) {
            lineage->to_seal = lineage->recent;
        } else if (lineage->runs && !lineage->restored) {
            lineage->to_seal = in_batches(lineage, lineage->recent - cache->layout.window);
        }
        kept += lineage->slots - lineage->to_seal;
        lineages += lineage->slots > lineage->to_seal;
        cache->running += lineage->runs;
    }
    if (kept > cache->layout.slots || lineages > cache->layout.lineages) {
        relieve(cache, kept - cache->layout.slots);
    }
}
