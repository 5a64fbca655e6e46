#include "cache/frames.h"

#include "cache/mirror.h"

void tq_basis_hold(tq_cache *cache, int basis) {
    if (basis != TQ_NONE) {
        cache->bases[basis].users++;
    }
}

void tq_basis_release(tq_cache *cache, int basis) {
    if (basis != TQ_NONE && --cache->bases[basis].users == 0) {
        cache->basis_count--;
    }
}

int tq_basis_new(tq_cache *cache) {
    int basis = 0;
    while (basis < cache->basis_end && cache->bases[basis].users > 0) {
        basis++;
    }
    cache->basis_end = TQ_MAX(cache->basis_end, basis + 1);
    cache->bases[basis] = (tq_basis_use){.serial = cache->next_basis_serial++, .users = 1};
    cache->basis_count++;
    return basis;
}

int tq_basis_cells(const tq_cache *cache, int basis) {
    int cells = 0;
    for (int frame = 1; frame < cache->frame_end; frame++) {
        if (cache->frames[frame].basis == basis) {
            cells += cache->frames[frame].users;
        }
    }
    return cells;
}

uint64_t tq_basis_hash(tq_cache *cache, int basis) {
    tq_basis_use *entry = &cache->bases[basis];
    if (entry->hash == 0) {
        entry->hash = tq_hash_words(0, tq_basis_data(cache, basis), cache->layout.basis_bytes, UINT64_MAX);
    }
    return entry->hash;
}

tq_tag tq_frame_new(tq_cache *cache, int basis, int32_t shift, const void *data) {
    while (tq_frame_is_used(cache, (tq_tag)cache->frame_search)) {
        cache->frame_search++;
    }
    const int frame = cache->frame_search;
    cache->frame_end = TQ_MAX(cache->frame_end, frame + 1);
    cache->frames[frame] = (tq_frame){.users = 1, .basis = basis, .shift = shift};
    cache->frames_in_use++;
    tq_basis_hold(cache, basis);
    if (data) {
        memcpy(tq_frame_head_of(cache, (tq_tag)frame, 0), data, cache->layout.frame_bytes);
    }
    tq_touch(cache, TQ_TABLE_FRAMES, frame);
    tq_touch(cache, TQ_TABLE_FRAME_DATA, frame);
    return (tq_tag)frame;
}

void tq_frame_hold(tq_cache *cache, tq_tag frame) {
    if (frame != TQ_TAG_EMPTY && tq_has_frames(&cache->layout)) {
        // Holds overlap by one while a frame is made, and while a cell takes the place of its slot.
        tq_frame *entry = &cache->frames[frame];
        entry->most_users = TQ_MAX(entry->most_users, entry->users);
        entry->users++;
    }
}

void tq_frame_release(tq_cache *cache, tq_tag frame) {
    if (frame != TQ_TAG_EMPTY && tq_has_frames(&cache->layout) && --cache->frames[frame].users == 0) {
        tq_basis_release(cache, cache->frames[frame].basis);
        cache->frames[frame] = (tq_frame){.basis = TQ_NONE};
        cache->frames_in_use--;
        cache->frame_search = TQ_MIN(cache->frame_search, (int)frame);
    }
}
