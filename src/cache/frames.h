// The pools of frames and bases, which count their users. Neither outlives its last user.
#pragma once

#include "cache/cache.h"

static inline bool tq_frames_are_short(const tq_cache *cache) {
    return cache->frames_in_use >= cache->layout.frames;
}

// One entry of the pool stays free, for the basis that each fit compares with the one in use.
static inline bool tq_bases_are_short(const tq_cache *cache) {
    return cache->basis_count >= cache->layout.bases - 1;
}

// A frame with one user, the caller, who has checked that frames are not short. `data` is copied unless it is nullptr.
tq_tag tq_frame_new(tq_cache *cache, int basis, int32_t shift, const void *data);

// Both ignore TQ_TAG_EMPTY, and caches without frames.
void tq_frame_hold(tq_cache *cache, tq_tag frame);
void tq_frame_release(tq_cache *cache, tq_tag frame);

static inline bool tq_frame_is_used(const tq_cache *cache, tq_tag frame) {
    return frame != TQ_TAG_EMPTY && frame < (tq_tag)cache->frame_end && cache->frames[frame].basis != TQ_NONE;
}

// A basis with one user, the caller, who fills it. If bases are short, the caller releases it before taking another.
int tq_basis_new(tq_cache *cache);

// Both ignore TQ_NONE.
void tq_basis_hold(tq_cache *cache, int basis);
void tq_basis_release(tq_cache *cache, int basis);

// The cells and slots of all its frames.
int tq_basis_cells(const tq_cache *cache, int basis);

// Serial numbers wrap.
static inline bool tq_basis_is_since(const tq_cache *cache, int basis, uint32_t serial) {
    return cache->bases[basis].serial - serial < cache->next_basis_serial - serial;
}

// The same in every process, and never 0.
uint64_t tq_basis_hash(tq_cache *cache, int basis);
