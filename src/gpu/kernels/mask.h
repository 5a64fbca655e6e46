// Turns a mask into one bit for each entry, so that a sixteenth of it goes back to the CPU.
#pragma once

#include "gpu/kernels/call.h"

// A thread for each word of the rows from the given number on. They go to the scratch.
static inline void run_mask(const call *c) {
    const tq_gpu_mask_rows *mask = &c->given.mask;
    const int item = tq_group_number() * tq_threads() + tq_thread();
    const int row = c->given.number + item / mask->words;
    const int word = item % mask->words;
    if (item >= c->given.count || word == mask->words - 1) {
        return;
    }
    TQ_GLOBAL const uint16_t *values = (TQ_GLOBAL const uint16_t *)c->input0 + row / mask->tokens * mask->slice_stride +
                                       row % mask->tokens * mask->token_stride;
    TQ_GLOBAL uint32_t *words = (TQ_GLOBAL uint32_t *)scratch_of(c) + (item - word);
    uint32_t visible = 0;
    uint32_t biases = 0;
    TQ_UNROLL
    for (int bit = 0; bit < 32; bit++) {
        const uint32_t value =
            32 * word + bit < mask->columns ? values[32 * word + bit] : (uint32_t)TQ_HALF_MINUS_INFINITY;
        if (value != TQ_HALF_MINUS_INFINITY) {
            visible |= 1U << bit;
            biases |= value & TQ_HALF_MAGNITUDE;
        }
    }
    words[word] = visible;
    if (biases) {
        words[mask->words - 1] = mask->mark;
    }
}
