// Finds the blocks of TQ weights, one row in each lane. The search for scales limits it: a comparison with each
// threshold, for each value and candidate.
#include "cpu/level.h"

enum { SCALE_CANDIDATES = 48, SCALE_REFINEMENTS = 2, IMPORTANCE_SWEEPS = 4 };

// Candidates span these multiples of a half's RMS. The error is jagged in the scale, so the best may lie anywhere.
static constexpr float LEAST_SCALE = 0.68F;
static constexpr float LARGEST_SCALE = 1.5F;

// This share of the mean importance is added to every column's, since a short calibration text misses some.
static constexpr float IMPORTANCE_FLOOR = 0.1F;

typedef struct {
    vf targets[TQ_BLOCK]; // rotated
    vf centroids[TQ_BLOCK];
    vf scales[2];
} lanes;

TQ_INLINE vf nearest_centroid(tq_weight_type type, vf x) {
    const float *centroids = tq_weight_formats[type].centroids;
    const int count = 1 << tq_index_bits(type);
    // TQ4_1S is symmetric, which halves the comparisons.
    const int first = type == TQ4_1S ? count / 2 : 0;
    const vu sign = (vu)x & (type == TQ4_1S ? 0x80000000 : 0);
    vf nearest = v_splat(centroids[first]);
    TQ_UNROLL
    for (int i = first + 1; i < count; i++) {
        nearest = v_select((vf)((vu)x ^ sign) >= (centroids[i - 1] + centroids[i]) / 2, v_splat(centroids[i]), nearest);
    }
    return (vf)((vu)nearest ^ sign);
}

static vf inverse_or_zero(vf x) {
    return (vf)((vi)(1 / x) & (v_abs(x) > 1e-20F));
}

static vf rounded_to_half(vf scale) {
    uint16_t halves[TQ_LANES];
    v_store_halves(halves, v_min(v_max(scale, v_splat(-65504)), v_splat(65504)));
    return v_load_halves(halves);
}

// Picks centroids at one scale, then replaces it by the best for them. Returns the energy that they explain.
TQ_INLINE vf try_scale(tq_weight_type type, const vf *targets, vf *scale) {
    const vf inverse = inverse_or_zero(*scale);
    vf product = {};
    vf energy = {};
    for (int i = 0; i < TQ_HALF_BLOCK; i++) {
        const vf centroid = nearest_centroid(type, targets[i] * inverse);
        product += centroid * targets[i];
        energy += centroid * centroid;
    }
    *scale = product / energy;
    return product * *scale;
}

TQ_INLINE void search_half(tq_weight_type type, lanes *work, int half) {
    const vf *targets = work->targets + half * TQ_HALF_BLOCK;
    vf scale = {};
    for (int i = 0; i < TQ_HALF_BLOCK; i++) {
        scale += targets[i] * targets[i];
    }
    for (int lane = 0; lane < TQ_LANES; lane++) {
        scale[lane] = sqrtf(scale[lane] / TQ_HALF_BLOCK) * LEAST_SCALE;
    }
    const float step = powf(LARGEST_SCALE / LEAST_SCALE, 1.0F / (SCALE_CANDIDATES - 1));
    vf best = {};
    vf most = {};
    for (int candidate = 0; candidate < SCALE_CANDIDATES; candidate++, scale *= step) {
        // TQ3_1S's centroids are not symmetric, so a negative scale is a second codebook.
        vf tried = type == TQ3_1S && candidate % 2 ? -scale : scale;
        const vf explained = try_scale(type, targets, &tried);
        best = v_select(explained > most, tried, best);
        most = v_max(explained, most);
    }
    for (int i = 0; i < SCALE_REFINEMENTS; i++) {
        try_scale(type, targets, &best);
    }
    work->scales[half] = rounded_to_half(best);
    const vf inverse = inverse_or_zero(work->scales[half]);
    for (int i = 0; i < TQ_HALF_BLOCK; i++) {
        work->centroids[half * TQ_HALF_BLOCK + i] = nearest_centroid(type, targets[i] * inverse);
    }
}

// Rotation turns the columns' importance into a matrix W whose entry (i, j) is spectrum[i ^ j].
static bool find_spectrum(const float *importance, float floor, float spectrum[TQ_BLOCK]) {
    for (int i = 0; i < TQ_BLOCK; i++) {
        spectrum[i] = importance[i] + floor;
    }
    TQ_BLOCK_BUTTERFLIES(float, spectrum)
    for (int i = TQ_BLOCK - 1; i >= 0; i--) {
        spectrum[i] /= spectrum[0];
    }
    return spectrum[0] == 1;
}

static void add_column(vf sums[TQ_BLOCK], const float spectrum[TQ_BLOCK], int column, vf factor) {
    for (int i = 0; i < TQ_BLOCK; i++) {
        sums[i] += factor * spectrum[i ^ column];
    }
}

// `pull` is W times the error.
static void refit_scale(lanes *work, const float spectrum[TQ_BLOCK], int half, vf pull[TQ_BLOCK]) {
    vf weighted[TQ_BLOCK] = {};
    vf slope = {};
    vf curvature = {};
    for (int i = half * TQ_HALF_BLOCK; i < (half + 1) * TQ_HALF_BLOCK; i++) {
        add_column(weighted, spectrum, i, work->centroids[i]);
    }
    for (int i = half * TQ_HALF_BLOCK; i < (half + 1) * TQ_HALF_BLOCK; i++) {
        slope += work->centroids[i] * pull[i];
        curvature += work->centroids[i] * weighted[i];
    }
    const vf scale = rounded_to_half(work->scales[half] + slope * inverse_or_zero(curvature));
    for (int i = 0; i < TQ_BLOCK; i++) {
        pull[i] -= (scale - work->scales[half]) * weighted[i];
    }
    work->scales[half] = scale;
}

// Moves one scale or centroid at a time to where the weighted error is least.
TQ_INLINE void descend(tq_weight_type type, lanes *work, const float spectrum[TQ_BLOCK]) {
    vf pull[TQ_BLOCK] = {};
    for (int i = 0; i < TQ_BLOCK; i++) {
        add_column(pull, spectrum, i, work->targets[i] - work->centroids[i] * work->scales[i / TQ_HALF_BLOCK]);
    }
    for (int pass = 0; pass < 2 * IMPORTANCE_SWEEPS; pass++) {
        const int half = pass % 2;
        const vf inverse = inverse_or_zero(work->scales[half]);
        for (int i = half * TQ_HALF_BLOCK; i < (half + 1) * TQ_HALF_BLOCK; i++) {
            const vf centroid = nearest_centroid(type, work->centroids[i] + pull[i] * inverse);
            add_column(pull, spectrum, i, (work->centroids[i] - centroid) * work->scales[half]);
            work->centroids[i] = centroid;
        }
        refit_scale(work, spectrum, half, pull);
    }
}

static void load_targets(lanes *work, const float *values, int rows, size_t columns) {
    for (int first = 0; first < TQ_BLOCK; first += TQ_LANES) {
        vu square[TQ_LANES];
        for (int lane = 0; lane < TQ_LANES; lane++) {
            square[lane] = v_load_words(values + (size_t)TQ_MIN(lane, rows - 1) * columns + first);
        }
        v_transpose(square);
        for (int i = first; i < first + TQ_LANES; i++) {
            work->targets[i] = (vf)square[i - first] * (TQ_BLOCK_SIGNS >> i & 1 ? -TQ_BLOCK_NORM : TQ_BLOCK_NORM);
        }
    }
    TQ_BLOCK_BUTTERFLIES(vf, work->targets)
}

TQ_INLINE void store_blocks(tq_weight_type type, const lanes *work, int rows, size_t row_bytes, uint8_t *bytes) {
    uint16_t scales[2][TQ_LANES];
    vu quads[TQ_BLOCK / 4] = {};
    v_store_halves(scales[0], work->scales[0]);
    v_store_halves(scales[1], work->scales[1]);
    for (int i = 0; i < TQ_BLOCK; i++) {
        vi index = {};
        TQ_UNROLL
        for (int level = 1; level < 1 << tq_index_bits(type); level++) {
            index -= work->centroids[i] >= tq_weight_formats[type].centroids[level];
        }
        quads[i / 4] |= (vu)index << 8 * (i % 4);
    }
    for (int lane = 0; lane < rows; lane++) {
        tq_block block = {{scales[0][lane], scales[1][lane]}, {}};
        for (size_t quad = 0; quad < TQ_BLOCK / 4; quad++) {
            const uint32_t indices = quads[quad][lane];
            memcpy(block.indices + 4 * quad, &indices, sizeof indices);
        }
        tq_block_write(type, &block, bytes + (size_t)lane * row_bytes);
    }
}

TQ_INLINE void encode_as(tq_weight_type type, const float *values, size_t rows, size_t columns, const float *importance,
                         uint8_t *bytes) {
    const size_t row_bytes = columns / TQ_BLOCK * tq_block_bytes(type);
    float floor = 0;
    for (size_t i = 0; importance && i < columns; i++) {
        floor += importance[i] * (IMPORTANCE_FLOOR / (float)columns);
    }
    for (size_t row = 0; row < rows; row += TQ_LANES) {
        const int count = (int)TQ_MIN(rows - row, TQ_LANES);
        for (size_t column = 0; column < columns; column += TQ_BLOCK) {
            lanes work;
            float spectrum[TQ_BLOCK];
            load_targets(&work, values + row * columns + column, count, columns);
            for (int half = 0; half < 2; half++) {
                search_half(type, &work, half);
            }
            if (importance && find_spectrum(importance + column, floor, spectrum)) {
                descend(type, &work, spectrum);
            }
            store_blocks(type, &work, count, row_bytes,
                         bytes + row * row_bytes + column / TQ_BLOCK * tq_block_bytes(type));
        }
    }
}

void TQ_LEVEL(tq_encode_weights)(tq_weight_type type, const float *values, size_t rows, size_t columns,
                                 const float *importance, uint8_t *bytes) {
    if (type == TQ3_1S) {
        encode_as(TQ3_1S, values, rows, columns, importance, bytes);
    } else {
        encode_as(TQ4_1S, values, rows, columns, importance, bytes);
    }
}
