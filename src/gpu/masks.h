// A step's mask on a GPU, and the window's slots that it shows.
#pragma once

#include "gpu/direct.h"

// Has the GPU turn the values of a mask, which lie at `values`, into column bits as cache/mask.h takes them. They go to
// pinned `bits`. Returns a mark for the next call.
uint32_t tq_gpu_read_mask(tq_gpu *gpu, const tq_mask_source *source, tq_gpu_place values, uint64_t *bits,
                          tq_handover handover);

// Waits for the bits, and with them for all answers that earlier batches asked for, so that no layer need wait again.
// Returns false if the mask may have biases, which bits cannot hold.
bool tq_gpu_await_mask(tq_gpu *gpu, const tq_mask_source *source, const uint64_t *bits, uint32_t mark);

// One copy serves every layer of a step, in a cache of so many cells. nullptr if there is no memory.
const tq_gpu_mask *tq_gpu_send_mask(tq_gpu *gpu, const tq_mask *mask, int cells);

// Only our own attention needs each token's bits and biases, which are most of a large batch's mask.
void tq_gpu_send_mask_rows(tq_gpu *gpu, const tq_mask *mask);

// Lists the slots that some token of each slice sees, oldest first. Results thus depend neither on the slots' numbers
// nor on other sequences' slots. Returns the most that a slice has.
int tq_gpu_list_seen_slots(const tq_cache *cache, const tq_gpu_mask *sent, tq_gpu_attention *plan);

// For a cell that some slice of a sent mask sees.
bool tq_gpu_has_one_viewer(tq_gpu *gpu, const tq_mask *mask, int cell);
