#include "cache/frames.h"

#include "cache/mirror.h"

// Bases beyond these multiples of the usual count are shared, and no longer kept for imports.
enum { BASES_TO_SHARE = 8, BASES_TO_KEEP = 16 };

int tq_basis_capacity(const tq_cache *cache) {
    return cache->frame_capacity + TQ_MAX_LINEAGES + 1;
}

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

static void free_frame(tq_cache *cache, int frame) {
    tq_basis_release(cache, cache->frames[frame].basis);
    cache->frames[frame] = (tq_frame){.basis = TQ_NONE};
    cache->frame_search = TQ_MIN(cache->frame_search, frame);
}

// Frees the frames of the export that has gone unused for longest. Returns false if only frames in use are left.
static bool forget_oldest_export(tq_cache *cache) {
    uint32_t longest = 0;
    for (int frame = 1; frame < cache->frame_end; frame++) {
        if (cache->frames[frame].check && cache->frames[frame].users == 0) {
            longest = TQ_MAX(longest, cache->exports - cache->frames[frame].exported + 1);
        }
    }
    for (int frame = 1; longest && frame < cache->frame_end; frame++) {
        const tq_frame *entry = &cache->frames[frame];
        if (entry->check && entry->users == 0 && cache->exports - entry->exported + 1 == longest) {
            free_frame(cache, frame);
        }
    }
    return longest > 0;
}

bool tq_bases_are_short(const tq_cache *cache) {
    return cache->basis_count >= BASES_TO_SHARE * cache->layout.bases;
}

int tq_basis_new(tq_cache *cache) {
    while (cache->basis_count >= BASES_TO_KEEP * cache->layout.bases && forget_oldest_export(cache)) {
    }
    int basis = 0;
    while (basis < cache->basis_end && cache->bases[basis].users > 0) {
        basis++;
    }
    cache->basis_end = TQ_MAX(cache->basis_end, basis + 1);
    cache->bases[basis].users = 1;
    cache->basis_count++;
    return basis;
}

tq_tag tq_frame_new(tq_cache *cache, int basis) {
    do {
        while (cache->frame_search < cache->frame_end && cache->frames[cache->frame_search].basis != TQ_NONE) {
            cache->frame_search++;
        }
        if (cache->frame_search < cache->frame_capacity) {
            const int frame = cache->frame_search;
            cache->frame_end = TQ_MAX(cache->frame_end, frame + 1);
            cache->frames[frame] = (tq_frame){.basis = basis};
            tq_touch(cache, TQ_TABLE_FRAMES, frame);
            tq_basis_hold(cache, basis);
            return (tq_tag)frame;
        }
    } while (forget_oldest_export(cache));
    return TQ_TAG_EMPTY;
}

tq_tag tq_frame_copy(tq_cache *cache, tq_tag original) {
    const tq_tag copy = tq_frame_new(cache, cache->frames[original].basis);
    if (copy != TQ_TAG_EMPTY) {
        cache->frames[copy].shift = cache->frames[original].shift;
        memcpy(tq_frame_head_of(cache, copy, 0), tq_frame_head_of(cache, original, 0), cache->layout.frame_bytes);
        tq_touch(cache, TQ_TABLE_FRAME_DATA, copy);
    }
    return copy;
}

void tq_frame_hold(tq_cache *cache, tq_tag frame) {
    if (frame != TQ_TAG_EMPTY && tq_has_frames(&cache->layout) && cache->frames[frame].users++ == 0) {
        cache->frames_in_use++;
    }
}

void tq_frame_release(tq_cache *cache, tq_tag frame) {
    if (frame != TQ_TAG_EMPTY && tq_has_frames(&cache->layout) && --cache->frames[frame].users == 0) {
        cache->frames_in_use--;
        if (!cache->frames[frame].check) {
            free_frame(cache, frame);
        }
    }
}

bool tq_frames_are_short(const tq_cache *cache) {
    return cache->frames_in_use > cache->frame_capacity - cache->frame_capacity / 8;
}

// `bytes` is a multiple of 4.
static uint64_t hash_words(uint64_t hash, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (const uint8_t *)data + i, sizeof word);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15 + (hash >> 32);
    }
    return tq_mix(hash);
}

uint32_t tq_frame_export(tq_cache *cache, tq_tag frame) {
    tq_frame *entry = &cache->frames[frame];
    if (!entry->check) {
        // A hash of the contents means the same in every process, and can never name another frame by its place alone.
        const tq_layout *layout = &cache->layout;
        uint64_t hash = hash_words((uint32_t)entry->shift, tq_frame_head_of(cache, frame, 0), layout->frame_bytes);
        hash = hash_words(hash, tq_basis_of(cache, entry->basis, 0).order, layout->basis_bytes);
        entry->check = (uint32_t)(hash >> (64 - TQ_CHECK_BITS)) | 1;
    }
    entry->exported = cache->exports;
    return entry->check;
}

bool tq_frame_is_exported(const tq_cache *cache, uint32_t frame, uint32_t check) {
    return frame > 0 && frame < (uint32_t)cache->frame_end && check && cache->frames[frame].check == check;
}
