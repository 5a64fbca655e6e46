// Joins the splits of attention, and rotates the result back.
#pragma once

#include "gpu/kernels/observe.h"
#include "gpu/kernels/softmax.h"

// A group for each query.
static inline void join_splits(const call *c) {
    const tq_gpu_attention *attention = &c->given.attention;
    const int size = c->given.cache.values.size;
    const int chunk = tq_group_number() / attention->chunk_rows;
    const int row = tq_group_number() % attention->chunk_rows;
    const state s = state_of_chunk(c, chunk);
    const int head = query_head_of(&s, row);
    TQ_LOCAL float *x = (TQ_LOCAL float *)c->shared;
    TQ_LOCAL float *tops = x + attention->shares * size;
    TQ_LOCAL float *totals = tops + attention->splits;
    TQ_LOCAL float *share_totals = totals + attention->splits;
    const uint64_t query = (uint64_t)(s.slice * attention->tokens + token_of(&s, row)) * attention->heads + head;
    const bool exists = s.first_row + row <= s.last_row;
    FOR_THREADS(split, attention->splits) {
        tops[split] = partial_of(c, chunk * attention->splits + split, row)[size];
        totals[split] = partial_of(c, chunk * attention->splits + split, row)[size + 1];
    }
    tq_barrier();
    const float sink = attention->has_sinks ? ((TQ_GLOBAL const float *)c->input2)[head] * OCTAVES_PER_UNIT : -INFINITY;
    float largest = sink;
    for (int split = 0; split < attention->splits; split++) {
        largest = fmaxf(largest, tops[split]);
    }
    FOR_THREADS(item, attention->shares * size / 4) {
        const int share = item / (size / 4);
        const int quad = item % (size / 4);
        four_floats sum = {0, 0, 0, 0};
        float total = 0;
        TQ_UNROLL_16
        for (int split = share; split < attention->splits; split += attention->shares) {
            const float fade = exp2f(tops[split] - largest);
            sum =
                added(sum, ((TQ_GLOBAL const four_floats *)partial_of(c, chunk * attention->splits + split, row))[quad],
                      fade);
            total += totals[split] * fade;
        }
        ((TQ_LOCAL four_floats *)x)[item] = sum;
        if (quad == 0) {
            share_totals[share] = total;
        }
    }
    tq_barrier();
    FOR_THREADS(channel, size) {
        float total = exp2f(sink - largest);
        float sum = 0;
        for (int share = 0; share < attention->shares; share++) {
            total += share_totals[share];
            sum += x[share * size + channel];
        }
        x[channel] = total != 0 ? sum / total : 0;
    }
    tq_barrier();
    rotate_values(x, 1, 0, rotated_size(c, VALUES), true);
    FOR_THREADS(channel, exists ? size : 0) {
        ((TQ_GLOBAL float *)c->output)[query * size + channel] = x[channel];
    }
}

// The groups from the given number on add the step's queries to the statistics, which saves a launch.
static inline void run_finish(const call *c) {
    if (tq_group_number() < c->given.number) {
        join_splits(c);
    } else {
        add_energies(c, tq_group_number() - c->given.number);
    }
}
