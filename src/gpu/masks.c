#include "gpu/masks.h"

#include "cache/mask.h"
#include "gpu/mirror.h"

// Who sees a cell, if not exactly one slice does. A slice's own number is stored plus 1.
enum { NO_VIEWER = 0, MANY_VIEWERS = UINT16_MAX };
static_assert(TQ_MAX_BATCH < MANY_VIEWERS, "a batch has no more slices than tokens");

uint32_t tq_gpu_read_mask(tq_gpu *gpu, const tq_mask_source *source, tq_gpu_place values, uint64_t *bits,
                          tq_handover handover) {
    const size_t row_bytes = tq_column_words(source) * sizeof *bits;
    const int most = (int)(TQ_GPU_SCRATCH_BYTES / row_bytes);
    const int rows = source->slices * source->tokens;
    tq_gpu_launch launch = {.arguments.mask = {source->token_stride, source->slice_stride, source->tokens,
                                               source->columns, (int32_t)(row_bytes / sizeof(uint32_t)), 0}};
    tq_gpu_bind(&launch, 0, values);
    tq_gpu_enter(gpu);
    // The mark spares the GPU from clearing the rows' last words. One that is there by chance only costs time.
    launch.arguments.mask.mark = (uint32_t)tq_mix(++gpu->masks_read);
    tq_handover_begin(gpu, handover);
    for (int first = 0; first < rows; first += most) {
        const size_t bytes = (size_t)TQ_MIN(rows - first, most) * row_bytes;
        launch.arguments.number = first;
        tq_gpu_run_by_threads(gpu, &launch, TQ_KERNEL_mask, bytes / sizeof(uint32_t));
        tq_gpu_download(gpu, (uint8_t *)bits + (size_t)first * row_bytes, (tq_gpu_place){gpu->common, TQ_SCRATCH_START},
                        bytes);
    }
    tq_handover_end(gpu, handover);
    tq_gpu_leave(gpu);
    return launch.arguments.mask.mark;
}

bool tq_gpu_await_mask(tq_gpu *gpu, const tq_mask_source *source, const uint64_t *bits, uint32_t mark) {
    tq_gpu_enter(gpu);
    tq_gpu_wait(gpu);
    tq_gpu_leave(gpu);
    for (size_t row = 1; row <= (size_t)source->slices * (size_t)source->tokens; row++) {
        if (bits[row * tq_column_words(source) - 1] >> 32 == mark) {
            return false;
        }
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

// Every layer sorts its slots by slice, and would otherwise ask each slice about each slot.
static void find_viewers(const tq_mask *mask, const uint64_t *joined, uint16_t *viewers) {
    memset(viewers, 0, (size_t)mask->end_cell * sizeof *viewers);
    for (int slice = 0; slice < mask->source.slices; slice++, joined += mask->token_words) {
        uint16_t *first = viewers + (size_t)mask->spans[slice].first_tile * TQ_TILE;
        for (size_t word = 0; word < mask->token_words; word++) {
            for (uint64_t bits = joined[word]; bits; bits &= bits - 1) {
                uint16_t *viewer = first + 64 * word + __builtin_ctzll(bits);
                *viewer = (uint16_t)(*viewer == NO_VIEWER ? slice + 1 : MANY_VIEWERS);
            }
        }
    }
}

const tq_gpu_mask *tq_gpu_send_mask(tq_gpu *gpu, const tq_mask *mask, int cells) {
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
    // A mask grows with its context, and growing the array would wait for the GPU.
    const size_t full_bytes = span_bytes + tq_gpu_mask_bytes(cells, mask->source.tokens);
    sent->source = mask;
    sent->serial = 0;
    sent->joined = span_bytes;
    sent->bits = mask->source.tokens > 1 ? span_bytes + joined_bytes : span_bytes;
    sent->biases = mask->biased ? sent->bits + bit_bytes : 0;
    if (!tq_gpu_fit_list(&sent->head, span_bytes + joined_bytes + mask->token_words * 64 * sizeof(tq_half)) ||
        !tq_gpu_fit_list(&sent->viewers, slices > 1 ? (size_t)(1 + mask->end_cell) * sizeof(uint16_t) : 0) ||
        !tq_gpu_fit(gpu, &sent->array, TQ_MAX(sent->bits + bit_bytes + bias_bytes, full_bytes))) {
        return nullptr;
    }
    int32_t *spans = sent->head.data;
    for (size_t slice = 0; slice < slices; slice++) {
        spans[2 * slice] = mask->spans[slice].first_tile;
        spans[2 * slice + 1] = mask->spans[slice].end_tile;
    }
    uint64_t *joined = (uint64_t *)(spans + 2 * slices);
    join_tokens(mask, joined);
    if (slices > 1) {
        find_viewers(mask, joined, sent->viewers.data);
    }
    tq_gpu_upload(gpu, (tq_gpu_place){sent->array.memory, 0}, spans, span_bytes + joined_bytes);
    sent->has_rows = false;
    sent->serial = mask->serial;
    return sent;
}

static tq_gpu_mask *sent_copy_of(tq_gpu *gpu, const tq_mask *mask) {
    tq_gpu_mask *sent = gpu->masks;
    while (sent->serial != mask->serial) {
        sent++;
    }
    return sent;
}

void tq_gpu_send_mask_rows(tq_gpu *gpu, const tq_mask *mask) {
    tq_gpu_mask *sent = sent_copy_of(gpu, mask);
    const size_t joined_bytes = (size_t)mask->source.slices * mask->token_words * sizeof *mask->bits;
    if (!sent->has_rows && mask->source.tokens > 1) {
        tq_gpu_upload(gpu, (tq_gpu_place){sent->array.memory, sent->bits}, mask->bits,
                      joined_bytes * (size_t)mask->source.tokens);
    }
    if (!sent->has_rows && mask->biased) {
        tq_half *row = (tq_half *)((uint8_t *)sent->head.data + sent->joined + joined_bytes);
        send_biases(gpu, mask, (tq_gpu_place){sent->array.memory, sent->biases}, row);
    }
    sent->has_rows = true;
}

bool tq_gpu_has_one_viewer(tq_gpu *gpu, const tq_mask *mask, int cell) {
    return mask->source.slices == 1 || ((const uint16_t *)sent_copy_of(gpu, mask)->viewers.data)[cell] != MANY_VIEWERS;
}

static bool slice_sees(const tq_gpu_mask *sent, int slice, int cell) {
    const tq_mask *mask = sent->source;
    const uint64_t *joined = (const uint64_t *)((const uint8_t *)sent->head.data + sent->joined);
    const int column = cell - mask->spans[slice].first_tile * TQ_TILE;
    return column >= 0 && cell < mask->spans[slice].end_tile * TQ_TILE &&
           joined[(size_t)slice * mask->token_words + (size_t)column / 64] >> column % 64 & 1;
}

// Each slice has two edges. For each slot that it sees, oldest first, the second moves on. Unless `entries` is nullptr,
// the slot is stored there first.
static void walk_seen_slots(const tq_cache *cache, const tq_gpu_mask *sent, int32_t (*edges)[2],
                            tq_gpu_seen_slot *entries) {
    const tq_mask *mask = sent->source;
    for (int slot = cache->oldest; slot != TQ_NONE; slot = cache->slots[slot].newer) {
        const int cell = cache->slots[slot].cell;
        int viewer = MANY_VIEWERS;
        if (mask->source.slices > 1) {
            viewer = cell < mask->end_cell ? ((const uint16_t *)sent->viewers.data)[cell] : NO_VIEWER;
        }
        const int first = viewer == MANY_VIEWERS ? 0 : TQ_MAX(viewer - 1, 0);
        const int end = viewer == MANY_VIEWERS ? mask->source.slices : viewer;
        for (int slice = first; slice < end; slice++) {
            if (!slice_sees(sent, slice, cell)) {
                continue;
            }
            if (entries) {
                entries[edges[slice][1]] = (tq_gpu_seen_slot){slot, cell};
            }
            edges[slice][1]++;
        }
    }
}

int tq_gpu_list_seen_slots(const tq_cache *cache, const tq_gpu_mask *sent, tq_gpu_attention *plan) {
    tq_gpu *gpu = cache->mirror->gpu;
    const int slices = sent->source->source.slices;
    int32_t (*edges)[2] = tq_gpu_add_list(gpu, (size_t)slices * sizeof *edges, &plan->window_edges);
    if (!edges) {
        return 0;
    }
    memset(edges, 0, (size_t)slices * sizeof *edges);
    walk_seen_slots(cache, sent, edges, nullptr);
    int count = 0;
    int most = 0;
    for (int slice = 0; slice < slices; slice++) {
        const int seen = edges[slice][1];
        edges[slice][0] = edges[slice][1] = count;
        count += seen;
        most = TQ_MAX(most, seen);
    }
    tq_gpu_seen_slot *entries = tq_gpu_add_list(gpu, (size_t)count * sizeof *entries, &plan->seen_slots);
    if (entries) {
        walk_seen_slots(cache, sent, tq_gpu_list_at(gpu, plan->window_edges), entries);
    }
    return most;
}
