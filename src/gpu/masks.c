#include "gpu/masks.h"

#include "cache/mask.h"
#include "gpu/mirror.h"

#include <stdlib.h>

// The contents are kept.
static bool fit_list(tq_gpu_list *list, size_t bytes) {
    if (bytes > list->bytes) {
        void *larger = realloc(list->data, 2 * bytes);
        if (!larger) {
            return false;
        }
        *list = (tq_gpu_list){larger, 2 * bytes};
    }
    return true;
}

// The mask's values by cell, for models that put a bias there.
static void send_biases(tq_gpu *gpu, const tq_mask *mask, tq_gpu_place to, tq_half *row) {
    const size_t row_bytes = mask->token_words * 64 * sizeof *row;
    for (int slice = 0; slice < mask->source.slices; slice++) {
        const int first = mask->spans[slice].first_tile * TQ_TILE;
        for (int token = 0; token < mask->source.tokens; token++, to.offset += row_bytes) {
            for (int cell = first, column = 0; cell < mask->spans[slice].end_tile * TQ_TILE; cell++) {
                const bool seen = tq_mask_sees(mask, slice, token, cell);
                row[cell - first] = seen ? tq_float_to_half(tq_mask_bias(mask, slice, token, cell, &column)) : 0;
            }
            tq_gpu_upload(gpu, to, row, row_bytes);
        }
    }
}

static void join_tokens(const tq_mask *mask, uint64_t *joined) {
    const size_t words = mask->token_words;
    memset(joined, 0, (size_t)mask->source.slices * words * sizeof *joined);
    for (int slice = 0; slice < mask->source.slices; slice++, joined += words) {
        for (int token = 0; token < mask->source.tokens; token++) {
            const uint64_t *row = tq_mask_row(mask, slice, token);
            for (size_t word = 0; word < words; word++) {
                joined[word] |= row[word];
            }
        }
    }
}

const tq_gpu_mask *tq_gpu_send_mask(tq_gpu *gpu, const tq_mask *mask) {
    tq_gpu_mask *sent = nullptr;
    for (tq_gpu_mask *known = gpu->masks; known < gpu->masks + TQ_GPU_MASKS; known++) {
        if (known->serial == mask->serial) {
            return known;
        }
        if (known->source == mask) {
            sent = known;
        }
    }
    if (!sent) {
        sent = &gpu->masks[gpu->masks_sent++ % TQ_GPU_MASKS];
    }
    const size_t slices = (size_t)mask->source.slices;
    const size_t span_bytes = slices * 2 * sizeof(int32_t);
    const size_t joined_bytes = slices * mask->token_words * sizeof *mask->bits;
    const size_t bit_bytes = joined_bytes * (size_t)mask->source.tokens;
    const size_t bias_bytes = mask->biased ? bit_bytes * 8 * sizeof(tq_half) : 0;
    sent->source = mask;
    sent->serial = 0;
    sent->joined = span_bytes;
    sent->bits = mask->source.tokens > 1 ? span_bytes + joined_bytes : span_bytes;
    sent->biases = mask->biased ? sent->bits + bit_bytes : 0;
    if (!fit_list(&sent->head, span_bytes + joined_bytes) ||
        !fit_list(&gpu->list, mask->biased ? mask->token_words * 64 * sizeof(tq_half) : 0) ||
        !tq_gpu_fit(gpu, &sent->array, sent->bits + bit_bytes + bias_bytes)) {
        return nullptr;
    }
    int32_t *spans = sent->head.data;
    for (size_t slice = 0; slice < slices; slice++) {
        spans[2 * slice] = mask->spans[slice].first_tile;
        spans[2 * slice + 1] = mask->spans[slice].end_tile;
    }
    join_tokens(mask, (uint64_t *)(spans + 2 * slices));
    tq_gpu_upload(gpu, (tq_gpu_place){sent->array.memory, 0}, spans, span_bytes + joined_bytes);
    if (mask->source.tokens > 1) {
        tq_gpu_upload(gpu, (tq_gpu_place){sent->array.memory, sent->bits}, mask->bits, bit_bytes);
    }
    if (mask->biased) {
        send_biases(gpu, mask, (tq_gpu_place){sent->array.memory, sent->biases}, gpu->list.data);
    }
    sent->serial = mask->serial;
    return sent;
}

int tq_gpu_send_seen_slots(const tq_cache *cache, const tq_gpu_mask *sent, tq_gpu_launch *launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_mask *mask = sent->source;
    const uint64_t *joined = (const uint64_t *)((const uint8_t *)sent->head.data + sent->joined);
    int end = mask->source.slices; // each slice's edges take the room of one entry
    int most = 0;
    for (int slice = 0; slice < mask->source.slices; slice++, joined += mask->token_words) {
        if (!fit_list(&gpu->list, (size_t)(end + cache->slot_count) * sizeof(tq_gpu_seen_slot))) {
            return -1;
        }
        tq_gpu_seen_slot *entries = gpu->list.data;
        const int first = end;
        const int first_cell = mask->spans[slice].first_tile * TQ_TILE;
        const int columns = mask->spans[slice].end_tile * TQ_TILE - first_cell;
        for (int slot = cache->oldest; slot != TQ_NONE; slot = cache->slots[slot].newer) {
            const int column = cache->slots[slot].cell - first_cell;
            if (column >= 0 && column < columns && joined[column / 64] >> column % 64 & 1) {
                entries[end++] = (tq_gpu_seen_slot){slot, cache->slots[slot].cell};
            }
        }
        const int32_t edges[2] = {first, end};
        memcpy(&entries[slice], edges, sizeof edges);
        most = TQ_MAX(most, end - first);
    }
    return tq_gpu_stage(gpu, launch, 3, gpu->list.data, (size_t)end * sizeof(tq_gpu_seen_slot)) ? most : -1;
}
