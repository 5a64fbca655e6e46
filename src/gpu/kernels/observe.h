// Answers to policy's questions, so that rows and queries never leave the GPU. The launch's list has the questions.
#pragma once

#include "cache/row_rules.h"
#include "gpu/kernels/vectors.h"

static inline TQ_GLOBAL float *energies_of(const call *c, int entry, int head) {
    const tq_gpu_cache *cache = &c->given.cache;
    return (TQ_GLOBAL float *)(c->tables + cache->energies) +
           (uint64_t)(entry * cache->heads + head) * cache->keys.size;
}

// The subject is an entry of the statistics, and the items are its samples. A group takes one cache head.
static inline void add_energies(const call *c, int group_number) {
    const tq_gpu_cache *cache = &c->given.cache;
    const int members = c->given.attention.heads / cache->heads;
    const tq_gpu_question question = LIST_AT(tq_gpu_question, c->given.list)[group_number / cache->heads];
    const int head = group_number % cache->heads;
    FOR_THREADS(channel, cache->keys.size) {
        float sum = energies_of(c, question.subject, head)[channel] * question.kept;
        TQ_ROLLED
        for (int member = 0; member < members; member++) {
            TQ_UNROLL_16
            for (int i = 0; i < question.count; i++) {
                const tq_gpu_sample sample = LIST_AT(tq_gpu_sample, question.items)[i];
                const float x =
                    query_at(c, sample.slice, sample.token, head * members + member)[cache->shared + channel];
                sum += tq_believable_energy(x * x) * sample.weight;
            }
        }
        energies_of(c, question.subject, head)[channel] = sum;
    }
}

// The subject is a token, counted through all slices, and the items are slots. A group scores them for one of the
// rating heads. The output starts with those heads' learned sinks.
static inline void run_rate(const call *c) {
    const tq_gpu_cache *cache = &c->given.cache;
    const tq_gpu_attention *attention = &c->given.attention;
    const int samples = tq_rating_heads(attention->heads);
    const int sample = tq_group_number() % samples;
    const tq_gpu_question question = LIST_AT(tq_gpu_question, c->given.list)[tq_group_number() / samples];
    const int query_head = tq_rating_head(attention->heads, sample);
    const int head = query_head / (attention->heads / cache->heads);
    TQ_GLOBAL float *output = (TQ_GLOBAL float *)c->output + sample;
    TQ_LOCAL float *query = (TQ_LOCAL float *)c->shared;
    FOR_THREADS(channel, cache->shared + cache->keys.size) {
        query[channel] = query_at(c, question.subject / attention->tokens, question.subject % attention->tokens,
                                  query_head)[channel];
    }
    FOR_THREADS(first, tq_group_number() < samples ? 1 : 0) {
        *output = attention->has_sinks ? ((TQ_GLOBAL const float *)c->input2)[query_head] : TQ_NO_SCORE;
    }
    tq_barrier();
    rotate_values(query, 1, 0, cache->shared ? rotated_size(c, VALUES) : 0, false);
    FOR_THREADS(i, question.count) {
        const int slot = LIST_AT(int32_t, question.items)[i];
        const float score =
            dot_with_row(c, VALUES, slot_row_of(c, VALUES, head, slot), cache->shared, query) +
            dot_with_row(c, KEYS, slot_row_of(c, KEYS, head, slot), cache->keys.size, query + cache->shared);
        output[question.answer + i * TQ_RATING_HEADS] = score * attention->scale;
    }
}

// ---- Runs. The subject is an entry of the statistics or TQ_NONE, and the items are slots. A group takes one head ----

typedef struct {
    const call *c;
    int head;
    int count;
    TQ_LOCAL int32_t *slots;
    TQ_LOCAL float *distances;
    TQ_LOCAL float *middle; // key
} measured_run;

static inline float key_channel(const measured_run *run, int key, int channel) {
    return stored_channel(slot_row_of(run->c, KEYS, run->head, run->slots[key]), true, 0, channel);
}

// As mark_usual_keys in cache/runs.c. Returns the distance from the middle key up to which a key is usual.
static inline float find_usual_keys(const measured_run *run) {
    const int size = run->c->given.cache.keys.size;
    TQ_LOCAL uint32_t *usual_octave = run->c->shared;
    FOR_THREADS(channel, size) {
        const float x = key_channel(run, run->count / 2, channel);
        run->middle[channel] = isfinite(x) ? x : 0;
    }
    FOR_THREADS(first, 1) {
        *usual_octave = TQ_HIGHEST_USUAL_OCTAVE;
    }
    tq_barrier();
    FOR_THREADS(key, run->count) {
        float distance = 0;
        TQ_UNROLL_16
        for (int channel = 0; channel < size; channel++) {
            const float difference = key_channel(run, key, channel) - run->middle[channel];
            distance += difference * difference;
        }
        run->distances[key] = distance;
    }
    tq_barrier();
    FOR_THREADS(key, run->count) {
        const int octave = tq_octave_of(run->distances[key]);
        int within = 0;
        for (int other = 0; other < run->count; other++) {
            within += tq_octave_of(run->distances[other]) <= octave;
        }
        if (within >= tq_usual_count(run->count)) {
            tq_atomic_min(usual_octave, (uint32_t)octave);
        }
    }
    tq_barrier();
    return tq_outlier_distance((int)*usual_octave);
}

// Sums start from a usual key, since a large bias would swamp the sums of squares.
static inline void measure_channel(const measured_run *run, float limit, int channel, TQ_GLOBAL float *answer) {
    const int size = run->c->given.cache.keys.size;
    int usual = 0;
    float origin = 0;
    float sum = 0;
    float squares = 0;
    float least = INFINITY;
    float largest = -INFINITY;
    TQ_UNROLL_16
    for (int key = 0; key < run->count; key++) {
        const float x = key_channel(run, key, channel);
        if (isfinite(x)) {
            least = fminf(least, x);
            largest = fmaxf(largest, x);
        }
        if (run->distances[key] <= limit) {
            origin = usual == 0 ? x : origin;
            sum += x - origin;
            squares += (x - origin) * (x - origin);
            usual++;
        }
    }
    if (least > largest) {
        least = largest = 0;
    }
    const float offset = sum / (float)TQ_MAX(usual, 1);
    answer[TQ_MEASURED_MEAN * size + channel] = origin + offset;
    answer[TQ_MEASURED_VARIANCE * size + channel] = fmaxf(squares / (float)TQ_MAX(usual, 1) - offset * offset, 0.0F);
    ((TQ_GLOBAL uint32_t *)answer)[TQ_MEASURED_BOUNDS * size + channel] =
        tq_float_to_half(least) | (uint32_t)tq_float_to_half(largest) << 16;
    if (channel == 0) {
        answer[TQ_MEASURED_ARRAYS * size] = (float)usual;
    }
}

static inline void run_measure(const call *c) {
    const int size = c->given.cache.keys.size;
    const tq_gpu_question question = LIST_AT(tq_gpu_question, c->given.list)[tq_group_number() / c->given.cache.heads];
    measured_run run;
    run.c = c;
    run.head = tq_group_number() % c->given.cache.heads;
    run.count = question.count;
    run.slots = (TQ_LOCAL int32_t *)c->shared + 1;
    run.distances = (TQ_LOCAL float *)run.slots + run.count;
    run.middle = run.distances + run.count;
    FOR_THREADS(key, run.count) {
        run.slots[key] = LIST_AT(int32_t, question.items)[key];
    }
    tq_barrier();
    const float limit = find_usual_keys(&run);
    TQ_GLOBAL float *answer = (TQ_GLOBAL float *)c->output + question.answer + run.head * tq_gpu_measured_floats(size);
    FOR_THREADS(channel, size) {
        measure_channel(&run, limit, channel, answer);
        answer[TQ_MEASURED_ENERGY * size + channel] =
            question.subject == TQ_NONE ? 0 : energies_of(c, question.subject, run.head)[channel];
    }
}
