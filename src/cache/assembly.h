// Puts frames, bases and RoPE factors together again from the pieces that imported rows carry. The rows may come in
// many calls, so this is kept until the next step.
#pragma once

#include "cache/labels.h"

typedef struct tq_assembly tq_assembly;

// nullptr if there is no memory.
tq_assembly *tq_assembly_create(const tq_cache *cache);
void tq_assembly_destroy(tq_assembly *assembly);

// Takes the piece of a label that names a frame. Sets `completes` if it was the last that its whole lacked.
tq_status tq_assembly_add(tq_assembly *assembly, const tq_label *label, bool *completes);

// Whether a named frame has arrived, with all that it needs. RoPE factors that the cache lacks are taken over.
bool tq_assembly_has(tq_assembly *assembly, tq_cache *cache, uint64_t name);

// The cache's copy of a frame that has arrived, or TQ_TAG_EMPTY if it has none yet.
tq_tag tq_assembly_find(tq_assembly *assembly, tq_cache *cache, uint64_t name);

// Makes that copy, with one user, the caller. If a pool is short, other keys are coded again to make room.
tq_tag tq_assembly_install(tq_assembly *assembly, tq_cache *cache, uint64_t name);

// Whether tq_assembly_install would have to make room.
bool tq_assembly_needs_room(const tq_cache *cache);
