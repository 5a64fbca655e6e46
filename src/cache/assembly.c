#include "cache/assembly.h"

#include "cache/frames.h"
#include "cache/mirror.h"
#include "cache/recode.h"
#include "cache/turns.h"

#include <stdlib.h>

// The wholes of one kind that may be under way at once, beyond two for each sequence.
enum { LEAST_WHOLES = 64 };

typedef struct {
    uint64_t name;
    uint64_t missing; // a bit for each piece
    uint64_t hash;    // once it is complete
    uint64_t used_at;
    tq_tag frame; // the cache's copy, as last seen
    uint8_t *data;
} whole;

struct tq_assembly {
    tq_label_sizes sizes;
    uint64_t clock;
    int capacity;
    int counts[TQ_WHOLES];
    whole *last[TQ_WHOLES];
    whole wholes[]; // [kind][capacity]
};

tq_assembly *tq_assembly_create(const tq_cache *cache) {
    const int capacity = LEAST_WHOLES + 2 * TQ_MIN(cache->layout.sequences, TQ_MAX_BATCH);
    tq_assembly *made = calloc(1, sizeof *made + TQ_WHOLES * (size_t)capacity * sizeof(whole));
    if (made) {
        made->sizes = tq_label_sizes_of(cache);
        made->capacity = capacity;
    }
    return made;
}

static whole *wholes_of(tq_assembly *assembly, tq_whole kind) {
    return assembly->wholes + (size_t)kind * (size_t)assembly->capacity;
}

void tq_assembly_destroy(tq_assembly *assembly) {
    for (tq_whole kind = 0; assembly && kind < TQ_WHOLES; kind++) {
        for (int i = 0; i < assembly->counts[kind]; i++) {
            free(wholes_of(assembly, kind)[i].data);
        }
    }
    free(assembly);
}

static whole *find(tq_assembly *assembly, tq_whole kind, uint64_t name) {
    whole *found = assembly->last[kind];
    for (int i = 0; i < assembly->counts[kind] && found->name != name; i++) {
        found = wholes_of(assembly, kind) + i;
    }
    if (!found || found->name != name) {
        return nullptr;
    }
    found->used_at = ++assembly->clock;
    assembly->last[kind] = found;
    return found;
}

// When the table is full, the whole that has gone unused for longest makes room.
static whole *start(tq_assembly *assembly, tq_whole kind, uint64_t name) {
    whole *wholes = wholes_of(assembly, kind);
    whole *entry = wholes + assembly->counts[kind];
    if (assembly->counts[kind] < assembly->capacity) {
        entry->data = malloc((size_t)assembly->sizes.pieces[kind] * assembly->sizes.piece_bytes);
        if (!entry->data) {
            return nullptr;
        }
        assembly->counts[kind]++;
    } else {
        entry = wholes;
        for (int i = 1; i < assembly->capacity; i++) {
            if (wholes[i].used_at < entry->used_at) {
                entry = wholes + i;
            }
        }
    }
    *entry = (whole){.name = name,
                     .missing = ((uint64_t)1 << assembly->sizes.pieces[kind]) - 1,
                     .used_at = ++assembly->clock,
                     .data = entry->data};
    assembly->last[kind] = entry;
    return entry;
}

tq_status tq_assembly_add(tq_assembly *assembly, const tq_label *label, bool *completes) {
    const tq_label_sizes *sizes = &assembly->sizes;
    const uint64_t name = label->kind == TQ_WHOLE_FRAME ? label->frame : label->whole;
    whole *entry = find(assembly, label->kind, name);
    if (!entry) {
        entry = start(assembly, label->kind, name);
    }
    if (!entry) {
        return TQ_ERROR_MEMORY;
    }
    const uint64_t bit = (uint64_t)1 << label->piece_number;
    if (entry->missing & bit) {
        memcpy(entry->data + (size_t)label->piece_number * sizes->piece_bytes, label->piece, sizes->piece_bytes);
        entry->missing ^= bit;
        if (entry->missing == 0) {
            entry->hash = tq_hash_words(0, entry->data, sizes->whole_bytes[label->kind], UINT64_MAX);
            *completes = true;
        }
    }
    return TQ_OK;
}

static const whole *find_complete(tq_assembly *assembly, tq_whole kind, uint64_t hash) {
    const whole *entry = find(assembly, kind, (uint32_t)hash);
    return entry && entry->missing == 0 && entry->hash == hash ? entry : nullptr;
}

static int basis_in_cache(tq_cache *cache, uint64_t hash) {
    for (int basis = 0; basis < cache->basis_end; basis++) {
        if (cache->bases[basis].users > 0 && tq_basis_hash(cache, basis) == hash) {
            return basis;
        }
    }
    return TQ_NONE;
}

// Rows may come from any file, and kernels take a basis's numbers as places in memory.
static bool has_valid_basis(tq_assembly *assembly, const tq_cache *cache, uint64_t hash) {
    const tq_side_layout *keys = &cache->layout.keys;
    const whole *entry = find_complete(assembly, TQ_WHOLE_BASIS, hash);
    for (int head = 0; entry && head < cache->layout.heads; head++) {
        const tq_basis basis = tq_basis_view(entry->data + (size_t)head * tq_basis_bytes(keys->size), keys->size);
        if (!tq_basis_is_valid(basis, keys->size, keys->planes)) {
            return false;
        }
    }
    return entry != nullptr;
}

// A cache learns its RoPE factors in its first shift, so one in a new process has none.
static bool has_turns(tq_assembly *assembly, tq_cache *cache, uint64_t hash) {
    if (cache->frequencies) {
        uint8_t own[sizeof(tq_turns_header) + TQ_MAX_HEAD_SIZE * 3 / 2 * sizeof(float)];
        return tq_turns_describe(cache, own) == hash;
    }
    const whole *entry = find_complete(assembly, TQ_WHOLE_TURNS, hash);
    if (!entry) {
        return false;
    }
    const tq_turns_header *header = (const tq_turns_header *)entry->data;
    const tq_rope rope = {header->size, header->offset, header->halves != 0};
    const tq_rope own = cache->layout.rope;
    const float *factors = (const float *)(header + 1);
    if (!tq_rope_fits(rope, cache->layout.keys.size) ||
        (own.size > 0 && (own.size != rope.size || own.offset != rope.offset || own.halves != rope.halves))) {
        return false;
    }
    return tq_turns_remember(cache, &(tq_positions){rope, factors, factors + rope.size / 2}) == TQ_OK;
}

static const tq_frame_header *header_of(const whole *frame) {
    return (const tq_frame_header *)frame->data;
}

tq_tag tq_assembly_find(tq_assembly *assembly, tq_cache *cache, uint64_t name) {
    const whole *entry = find(assembly, TQ_WHOLE_FRAME, name);
    if (!entry || !tq_frame_is_used(cache, entry->frame)) {
        return TQ_TAG_EMPTY;
    }
    // Its cells may have been overwritten since, and its place given to another frame.
    const tq_frame *copy = &cache->frames[entry->frame];
    const bool is_same = copy->shift == header_of(entry)->shift &&
                         tq_basis_hash(cache, copy->basis) == header_of(entry)->basis &&
                         memcmp((const uint8_t *)tq_frame_head_of(cache, entry->frame, 0), header_of(entry) + 1,
                                cache->layout.frame_bytes) == 0;
    return is_same ? entry->frame : TQ_TAG_EMPTY;
}

bool tq_assembly_has(tq_assembly *assembly, tq_cache *cache, uint64_t name) {
    const whole *entry = find(assembly, TQ_WHOLE_FRAME, name);
    if (!entry || entry->missing != 0 || tq_frame_name(entry->hash) != name) {
        return false;
    }
    const tq_frame_header *header = header_of(entry);
    return header->shift == (int32_t)header->shift &&
           (header->shift == 0 || has_turns(assembly, cache, header->turns)) &&
           (basis_in_cache(cache, header->basis) != TQ_NONE || has_valid_basis(assembly, cache, header->basis));
}

bool tq_assembly_needs_room(const tq_cache *cache) {
    return tq_frames_are_short(cache) || tq_bases_are_short(cache);
}

tq_tag tq_assembly_install(tq_assembly *assembly, tq_cache *cache, uint64_t name) {
    whole *entry = find(assembly, TQ_WHOLE_FRAME, name);
    const tq_frame_header *header = header_of(entry);
    int basis = basis_in_cache(cache, header->basis);
    if (basis != TQ_NONE) {
        tq_basis_hold(cache, basis);
        cache->bases[basis].serial = cache->next_basis_serial++;
    } else {
        tq_free_a_basis(cache, cache->import.first_basis);
        basis = tq_basis_new(cache);
        memcpy(tq_basis_data(cache, basis), find_complete(assembly, TQ_WHOLE_BASIS, header->basis)->data,
               cache->layout.basis_bytes);
        tq_touch(cache, TQ_TABLE_BASES, basis);
    }
    tq_free_frames(cache, 1);
    entry->frame = tq_frame_new(cache, basis, (int32_t)header->shift, header + 1);
    tq_basis_release(cache, basis);
    return entry->frame;
}
