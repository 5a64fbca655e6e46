#include "codec/basis.h"

#include "codec/numbers.h"

static int first_of_pair(tq_rope rope, int pair) {
    return rope.offset + (rope.halves ? pair : 2 * pair);
}

static int second_of_pair(tq_rope rope, int pair) {
    return first_of_pair(rope, pair) + (rope.halves ? rope.size / 2 : 1);
}

void tq_rope_turn(tq_rope rope, const float *cosines, const float *sines, float *row) {
    for (int pair = 0; pair < rope.size / 2; pair++) {
        float *first = row + first_of_pair(rope, pair);
        float *second = row + second_of_pair(rope, pair);
        const float turned = *first * cosines[pair] - *second * sines[pair];
        *second = *first * sines[pair] + *second * cosines[pair];
        *first = turned;
    }
}

// RoPE moves energy within a pair as positions grow, so both its channels get their mean. The floor keeps a channel
// that was silent so far from getting an unbounded weight.
static void smooth(const float *energy, int size, tq_rope rope, float *smoothed) {
    float largest = 0x1p-60F;
    for (int i = 0; i < size; i++) {
        smoothed[i] = energy[i];
        largest = TQ_MAX(largest, energy[i]);
    }
    for (int pair = 0; pair < rope.size / 2; pair++) {
        const int first = first_of_pair(rope, pair);
        const int second = second_of_pair(rope, pair);
        smoothed[first] = smoothed[second] = (energy[first] + energy[second]) / 2;
    }
    for (int i = 0; i < size; i++) {
        smoothed[i] += largest * 1e-7F;
    }
}

// Without queries, take them to be alike in all channels, except where keys are far above the usual size: models that
// scale a channel of the keys up scale it down in the queries.
static void guess_queries(const float *key_variance, int size, float *query_energy) {
    float logarithms = 0;
    for (int i = 0; i < size; i++) {
        logarithms += log2f(key_variance[i]);
    }
    const float usual_limit = 4 * exp2f(logarithms / (float)size);
    for (int i = 0; i < size; i++) {
        query_energy[i] = 1 / fmaxf(key_variance[i], usual_limit);
    }
}

static void smooth_statistics(const tq_key_statistics *statistics, float *query_energy, float *key_variance) {
    smooth(statistics->key_variance, statistics->size, statistics->rope, key_variance);
    if (statistics->query_energy) {
        smooth(statistics->query_energy, statistics->size, statistics->rope, query_energy);
    } else {
        guess_queries(key_variance, statistics->size, query_energy);
    }
    // Only the ratios between channels count, and products with the variances must stay within a float's range.
    float largest = 0;
    for (int i = 0; i < statistics->size; i++) {
        largest = TQ_MAX(largest, query_energy[i]);
    }
    for (int i = 0; i < statistics->size; i++) {
        query_energy[i] /= largest;
    }
}

// Most important first, and equal ones by channel. Counting the channels that go before each one is several times as
// quick as qsort at these sizes, since it has no branch. The bits of positive floats have their order.
static void order_channels(const float *importance, int size, uint16_t *order) {
    int32_t ranks[TQ_MAX_HEAD_SIZE];
    memcpy(ranks, importance, (size_t)size * sizeof *ranks);
    bool is_taken[TQ_MAX_HEAD_SIZE] = {};
    for (int channel = 0; channel < size; channel++) {
        int lanes[TQ_BAND] = {};
        for (int band = 0; band < size; band += TQ_BAND) {
            for (int i = 0; i < TQ_BAND; i++) {
                lanes[i] += ranks[band + i] > ranks[channel];
            }
        }
        int place = 0;
        for (int i = 0; i < TQ_BAND; i++) {
            place += lanes[i];
        }
        while (is_taken[place]) {
            place++;
        }
        is_taken[place] = true;
        order[place] = (uint16_t)channel;
    }
}

float tq_band_spread(int width) {
    return width == TQ_BYTE_WIDTH ? 60.0F : tq_codebooks[width].spread;
}

static float band_distortion(int width) {
    return width == TQ_BYTE_WIDTH ? 2.3e-5F : tq_codebooks[width].distortion;
}

// Water-filling: each further plane goes to the band whose error it cuts most.
static void hand_out_planes(const float *variances, int bands, int planes, uint16_t *widths) {
    for (int band = 0; band < bands; band++) {
        widths[band] = planes ? 1 : TQ_BYTE_WIDTH;
    }
    for (int given = bands; given < planes; given++) {
        int best = 0;
        float best_gain = -1;
        for (int band = 0; band < bands; band++) {
            const int width = widths[band];
            if (width == TQ_MAX_WIDTH) {
                continue;
            }
            const float gain = variances[band] * (band_distortion(width) - band_distortion(width + 1));
            // Even the NaN of a faulty GPU must choose a band that has room.
            if (!(gain <= best_gain)) {
                best = band;
                best_gain = gain;
            }
        }
        widths[best]++;
    }
}

void tq_basis_fit(tq_basis basis, const tq_key_statistics *statistics, const float *key_mean) {
    const int size = statistics->size;
    float query_energy[TQ_MAX_HEAD_SIZE];
    float key_variance[TQ_MAX_HEAD_SIZE];
    smooth_statistics(statistics, query_energy, key_variance);

    float importance[TQ_MAX_HEAD_SIZE];
    float mean_importance = 0;
    for (int i = 0; i < size; i++) {
        importance[i] = query_energy[i] * key_variance[i];
        mean_importance += importance[i] / (float)size;
    }
    order_channels(importance, size, basis.order);

    float variances[TQ_MAX_BANDS] = {};
    for (int i = 0; i < size; i++) {
        const int channel = basis.order[i];
        const float weight = sqrtf(query_energy[channel]) / sqrtf(mean_importance);
        basis.weights[i] = tq_float_to_brain(tq_mix((uint64_t)i) & 1 ? -weight : weight);
        basis.offsets[i] = tq_float_to_half(key_mean[channel]);
        variances[i / TQ_BAND] += importance[channel] / mean_importance / TQ_BAND;
    }
    hand_out_planes(variances, size / TQ_BAND, statistics->planes, basis.widths);
    for (int band = 0; band < size / TQ_BAND; band++) {
        // A band that is far below the others has no say in any score; the floor leaves range for those that have.
        const float deviation = sqrtf(TQ_MAX(variances[band], 1e-5F));
        basis.rungs[band] = (uint16_t)tq_rung_below(deviation / tq_band_spread(basis.widths[band]));
    }
}

float tq_basis_error(tq_basis basis, const tq_key_statistics *statistics) {
    const int bands = statistics->size / TQ_BAND;
    float query_energy[TQ_MAX_HEAD_SIZE];
    float key_variance[TQ_MAX_HEAD_SIZE];
    smooth_statistics(statistics, query_energy, key_variance);

    float queries[TQ_MAX_BANDS] = {};
    float keys[TQ_MAX_BANDS] = {};
    float usual[TQ_MAX_BANDS];
    float excess = 0;
    for (int band = 0; band < bands; band++) {
        for (int i = band * TQ_BAND; i < (band + 1) * TQ_BAND; i++) {
            const float weight = tq_brain_to_float(basis.weights[i]);
            queries[band] += query_energy[basis.order[i]] / (weight * weight);
            keys[band] += key_variance[basis.order[i]] * weight * weight / TQ_BAND;
        }
        const float deviation = tq_rung_value(basis.rungs[band]) * tq_band_spread(basis.widths[band]);
        usual[band] = deviation * deviation;
        excess = TQ_MAX(excess, keys[band] / usual[band]);
    }
    // A frame's gain makes up for keys of another size, but its mean is stored with scales of a limited range.
    if (!(excess > 0x1p-16F && excess < 0x1p16F)) {
        return INFINITY;
    }
    // A token's offsets span under four octaves, so a band cannot use a scale far below that of the loudest.
    float error = 0;
    for (int band = 0; band < bands; band++) {
        error += queries[band] * TQ_MAX(keys[band], usual[band] * excess / 32) * band_distortion(basis.widths[band]);
    }
    return error;
}

void tq_basis_query_energy(tq_basis basis, int size, float *query_energy) {
    for (int i = 0; i < size; i++) {
        query_energy[basis.order[i]] = tq_brain_to_float(basis.weights[i]) * tq_brain_to_float(basis.weights[i]);
    }
}

bool tq_basis_is_valid(tq_basis basis, int size, int planes) {
    // No scale may pass a float's largest exponent.
    enum { HIGHEST_RUNG = (254 - TQ_EXPONENT_NAN) * TQ_RUNGS_PER_OCTAVE - TQ_OFFSET_TOP };
    bool is_taken[TQ_MAX_HEAD_SIZE] = {false};
    for (int i = 0; i < size; i++) {
        const float weight = fabsf(tq_brain_to_float(basis.weights[i]));
        if (basis.order[i] >= size || is_taken[basis.order[i]] || !(weight > 0x1p-50F && weight < 0x1p50F)) {
            return false;
        }
        is_taken[basis.order[i]] = true;
    }
    int given = 0;
    for (int band = 0; band < size / TQ_BAND; band++) {
        const int width = basis.widths[band];
        const bool is_width = planes == 0 ? width == TQ_BYTE_WIDTH : width >= 1 && width <= TQ_MAX_WIDTH;
        if (!is_width || basis.rungs[band] > HIGHEST_RUNG) {
            return false;
        }
        given += width;
    }
    return planes == 0 || given == planes;
}
