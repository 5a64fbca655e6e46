#include "cache/fit.h"

#include "cache/frames.h"
#include "cache/lineage.h"
#include "cache/mirror.h"
#include "cache/statistics.h"

enum {
    KEY_HORIZON = 1024,   // tokens over which the statistics of keys fade
    FIRST_REVIEW = 512,   // keys after which a young basis gives way to any better one
    REVIEW_PERIOD = 8192, // and between later such reviews
    YOUNG_CELLS = 1024,   // a basis with fewer cells is young
    FEW_QUERIES = 32,     // these say less about a sequence than its last basis does, or a guess
};

// A basis is replaced if its error is this many times that of a new one. Bases take memory, and each costs a kernel
// one more transform of its queries.
static constexpr float STALE_AT_REVIEW = 1.02F;
static constexpr float STALE = 1.25F;
static constexpr float STALE_WHILE_YOUNG = 2;

// What is known of the queries that will meet the keys being fitted. Either may be TQ_NONE.
typedef struct {
    int statistics;
    int basis; // whose weights follow earlier queries
} guide;

static tq_key_statistics statistics_of(const tq_cache *cache, guide queries, int head, float *buffer) {
    const tq_layout *layout = &cache->layout;
    tq_key_statistics statistics = {
        .size = layout->keys.size,
        .planes = layout->keys.planes,
        .rope = layout->rope,
        .key_variance = tq_fitted_variance(cache, head),
    };
    if (queries.statistics != TQ_NONE) {
        statistics.query_energy = tq_query_energy(cache, queries.statistics, head);
    } else if (queries.basis != TQ_NONE) {
        tq_basis_query_energy(tq_basis_of(cache, queries.basis, head), layout->keys.size, buffer);
        statistics.query_energy = buffer;
    }
    return statistics;
}

// How many times the error of basis `best` the keys would have with `other`, as a mean over heads.
static float staleness(const tq_cache *cache, guide queries, int other, int best) {
    float sum = 0;
    for (int head = 0; head < cache->layout.heads; head++) {
        float buffer[TQ_MAX_HEAD_SIZE];
        const tq_key_statistics statistics = statistics_of(cache, queries, head, buffer);
        sum += tq_basis_error(tq_basis_of(cache, other, head), &statistics) /
               tq_basis_error(tq_basis_of(cache, best, head), &statistics);
    }
    return sum / (float)cache->layout.heads;
}

static int fit_basis(tq_cache *cache, guide queries) {
    const int basis = tq_basis_new(cache);
    for (int head = 0; head < cache->layout.heads; head++) {
        float buffer[TQ_MAX_HEAD_SIZE];
        const tq_key_statistics statistics = statistics_of(cache, queries, head, buffer);
        tq_basis_fit(tq_basis_of(cache, basis, head), &statistics, tq_fitted_mean(cache, head));
    }
    return basis;
}

// Among the bases in use, but for `fresh` and `excluded`. Its staleness is infinite if none suits at all.
static int closest_basis(const tq_cache *cache, guide queries, int fresh, int excluded, float *least) {
    int best = TQ_NONE;
    *least = INFINITY;
    for (int basis = 0; basis < cache->basis_end; basis++) {
        if (basis == fresh || basis == excluded || cache->bases[basis].users == 0) {
            continue;
        }
        const float ratio = staleness(cache, queries, basis, fresh);
        if (best == TQ_NONE || ratio < *least) {
            best = basis;
            *least = fminf(ratio, INFINITY); // which turns NaN into infinity
        }
    }
    return best;
}

int tq_basis_to_replace(tq_cache *cache, int old) {
    const guide queries = {TQ_NONE, old};
    const int fresh = fit_basis(cache, queries);
    const int best = closest_basis(cache, queries, fresh, old, &(float){0});
    tq_basis_release(cache, fresh);
    return best;
}

// A sequence that runs alone from its first token must not depend on what earlier ones left in the pool.
static bool may_displace_a_basis(const tq_cache *cache, const tq_lineage *lineage) {
    if (cache->running != 1 || !lineage->runs || lineage->has_prefix) {
        return false;
    }
    for (int basis = 0; basis < cache->basis_end; basis++) {
        if (cache->bases[basis].users > 0 && !tq_basis_is_since(cache, basis, lineage->born)) {
            return true;
        }
    }
    return false;
}

static bool is_stale(const tq_cache *cache, guide queries, int basis, int fresh, bool at_review) {
    const float ratio = staleness(cache, queries, basis, fresh);
    if (ratio <= (at_review ? STALE_AT_REVIEW : STALE)) {
        return false;
    }
    return at_review || !(ratio <= STALE_WHILE_YOUNG) || tq_basis_cells(cache, basis) >= YOUNG_CELLS;
}

// Sets the lineage's basis for the run that was measured last. Returns false if it needs one and the pool is short.
static bool choose_basis(tq_cache *cache, int index, bool at_review) {
    const tq_lineage *lineage = &cache->lineages[index];
    const guide queries = {lineage->queries >= FEW_QUERIES ? lineage->statistics : TQ_NONE, lineage->basis};
    const bool are_short = tq_bases_are_short(cache);
    const int fresh = fit_basis(cache, queries);
    int chosen = fresh;
    if (lineage->basis != TQ_NONE && !is_stale(cache, queries, lineage->basis, fresh, at_review)) {
        chosen = lineage->basis;
    } else if (are_short && may_displace_a_basis(cache, lineage)) {
        chosen = TQ_NONE;
    } else if (are_short) {
        float ratio = 0;
        const int closest = closest_basis(cache, queries, fresh, TQ_NONE, &ratio);
        chosen = isfinite(ratio) ? closest : TQ_NONE;
    } else {
        tq_touch(cache, TQ_TABLE_BASES, fresh);
    }
    if (chosen != TQ_NONE) {
        tq_lineage_set_basis(cache, index, chosen);
    }
    tq_basis_release(cache, fresh);
    return chosen != TQ_NONE;
}

// Sinks take part, so that none needs a frame of its own later.
int tq_gather_run(const tq_cache *cache, int lineage, int slot, tq_run *run) {
    run->count = 0;
    for (; slot != TQ_NONE && run->count < cache->layout.frame_length; slot = cache->slots[slot].newer) {
        const tq_slot *entry = &cache->slots[slot];
        if (entry->lineage == lineage && entry->frame == TQ_TAG_EMPTY && !entry->waits &&
            (entry->due || !entry->first)) {
            run->slots[run->count++] = slot;
        }
    }
    return slot;
}

// The end of an idle sequence, or a window that has shrunk, gives a short run. It joins the frame before it, so that
// the count of frames follows that of the cells.
static bool join_last_frame(tq_cache *cache, const tq_lineage *lineage, const tq_run *run) {
    const int length = cache->layout.frame_length;
    if (run->count >= length / 2 || lineage->last_cell == TQ_NONE) {
        return false;
    }
    const tq_tag frame = tq_frame_for(cache, lineage->last_cell);
    return frame != TQ_TAG_EMPTY && cache->frames[frame].basis == lineage->basis &&
           cache->frames[frame].users + run->count <= length + length / 2 && tq_run_join_frame(cache, run, frame);
}

static bool fit_new_frame(tq_cache *cache, int index, const tq_run *run) {
    tq_lineage *lineage = &cache->lineages[index];
    const size_t channels = (size_t)cache->layout.heads * (size_t)cache->layout.keys.size;
    const int keys = TQ_MIN(lineage->keys + run->count, KEY_HORIZON);
    float *variance = tq_fitted_variance(cache, 0);
    float *kept = lineage->statistics != TQ_NONE ? tq_key_variance(cache, lineage->statistics, 0) : nullptr;
    tq_run_measure(cache, run);
    for (size_t i = 0; kept && i < channels; i++) {
        variance[i] = kept[i] + (variance[i] - kept[i]) * ((float)run->count / (float)keys);
    }
    if (lineage->until_review == TQ_NONE) {
        lineage->until_review = tq_basis_cells(cache, lineage->basis) < YOUNG_CELLS ? FIRST_REVIEW : REVIEW_PERIOD;
    }
    const bool at_review = lineage->until_review <= run->count;
    if (!choose_basis(cache, index, at_review)) {
        return false;
    }
    if (kept) {
        memcpy(kept, variance, channels * sizeof *kept);
    }
    lineage->keys = (int16_t)keys;
    lineage->until_review -= run->count;
    if (at_review) {
        lineage->until_review = keys < FIRST_REVIEW ? FIRST_REVIEW : REVIEW_PERIOD;
    }
    tq_run_take_new_frame(cache, run, lineage->basis);
    return true;
}

tq_fit_result tq_fit_frame(tq_cache *cache, int lineage) {
    tq_run run;
    tq_gather_run(cache, lineage, cache->oldest, &run);
    if (!join_last_frame(cache, &cache->lineages[lineage], &run)) {
        if (tq_frames_are_short(cache)) {
            return TQ_NEEDS_FRAME;
        }
        if (!fit_new_frame(cache, lineage, &run)) {
            return TQ_NEEDS_BASIS;
        }
    }
    // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.ArraySubscript): the caller has a slot that lacks a frame
    cache->lineages[lineage].last_cell = cache->slots[run.slots[run.count - 1]].cell;
    return TQ_FITTED;
}
