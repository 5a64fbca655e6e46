// The rules by which policy judges rows, for the CPU and for GPU kernels alike.
#pragma once

#include "codec/codebook.h"

// ---- Statistics ----

// A query's energy in a channel, unless it is too large to be believed, or NaN.
static inline float tq_believable_energy(float energy) {
    return energy < 1e12F ? energy : 0;
}

// The statistics of a run leave out keys that lie far from the others. Squared distances are compared by octave.
static inline int tq_octave_of(float distance) {
    return (int)(tq_float_bits(distance) >> 23 & 0xFF);
}

// The usual octave is the lowest that holds this many of a run's keys, together with those below it.
static inline int tq_usual_count(int keys) {
    return keys - keys / 8;
}

enum { TQ_HIGHEST_USUAL_OCTAVE = 240 };

static inline float tq_outlier_distance(int usual_octave) {
    return 32 * tq_float_from_bits((uint32_t)(usual_octave + 1) << 23);
}

// ---- Sinks ----

enum { TQ_RATING_HEADS = 16 }; // the most query heads whose scores rate a slot

static inline int tq_rating_heads(int heads) {
    return TQ_MIN(heads, (int)TQ_RATING_HEADS);
}

static inline int tq_rating_head(int heads, int sample) {
    return sample * heads / tq_rating_heads(heads);
}

// ---- Repeated values; see repeats.h ----

// A value is repeated if a group of tokens has this many near copies of it, itself included. With fewer, as in
// ordinary text or a longer phrase, the noise does more harm than good.
enum { TQ_REPEAT_GROUP = 16, TQ_LEAST_COPIES = 5, TQ_SIGN_CHANNELS = 64 };

// Values are compared by the signs of their first channels. The share in which two differ is their angle over pi.
static inline int tq_sign_channels(int size) {
    return TQ_MIN(size, (int)TQ_SIGN_CHANNELS);
}

// Values share their errors if they lie about as close as a value does to its code.
static inline int tq_most_unlike_signs(int size, float distortion) {
    return (int)((float)tq_sign_channels(size) * sqrtf(distortion) / 3.14159265F);
}

// Noise of a given RMS. It follows from a number that differs between neighbouring tokens.
static inline float tq_noise_at(float rms, int number, int head, int channel) {
    const uint64_t bytes = tq_mix((uint64_t)number << 32 | (uint64_t)head << 16 | (uint64_t)(channel & ~7));
    const float byte_rms = 73.9F; // of a random byte about its mean
    return rms * ((float)(bytes >> 8 * (channel & 7) & 0xFF) - 127.5F) / byte_rms;
}
