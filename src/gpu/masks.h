// A step's mask on a GPU, and the window's slots that it shows.
#pragma once

#include "gpu/gpu.h"

// One copy serves every layer of a step. nullptr if there is no memory.
const tq_gpu_mask *tq_gpu_send_mask(tq_gpu *gpu, const tq_mask *mask);

// Lists the slots that some token of each slice sees, oldest first. Results thus depend neither on the slots' numbers
// nor on other sequences' slots. Returns the most that a slice has.
int tq_gpu_list_seen_slots(const tq_cache *cache, const tq_gpu_mask *sent, tq_gpu_attention *plan);
