// The pools of frames and bases, which count their users.
#pragma once

#include "cache/cache.h"

// A frame with no users yet, or TQ_TAG_EMPTY if every frame has some.
tq_tag tq_frame_new(tq_cache *cache, int basis);
tq_tag tq_frame_copy(tq_cache *cache, tq_tag original);

// Both ignore TQ_TAG_EMPTY, and caches without frames.
void tq_frame_hold(tq_cache *cache, tq_tag frame);
void tq_frame_release(tq_cache *cache, tq_tag frame);

// Keeps the frame for later imports, and returns the number by which they recognise it.
uint32_t tq_frame_export(tq_cache *cache, tq_tag frame);
bool tq_frame_is_exported(const tq_cache *cache, uint32_t frame, uint32_t check);

enum { TQ_CHECK_BITS = 25 };

// Whether so many frames have users that the next step might find none.
bool tq_frames_are_short(const tq_cache *cache);

// Whether sequences should share bases rather than add more.
bool tq_bases_are_short(const tq_cache *cache);

int tq_basis_capacity(const tq_cache *cache);

// A basis with one user. There is always one to be had.
int tq_basis_new(tq_cache *cache);

// Both ignore TQ_NONE.
void tq_basis_hold(tq_cache *cache, int basis);
void tq_basis_release(tq_cache *cache, int basis);
