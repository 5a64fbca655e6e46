// The paper's quantizers. A code is a float scale and Lloyd-Max indices for the rotated vector; the inner-product kind
// adds a second scale and the signs of the residual under a second rotation.
//
// The paper projects the residual with a Gaussian matrix. A rotation is as unbiased, takes n log n steps instead of
// n^2, and has about a third of the variance.
#include "cache/engine.h"

#include <stdlib.h>

// One round of signs and Hadamard leaves sparse vectors far from Gaussian.
enum { ROUNDS = 3, MOST_STAGES = 2 };

typedef struct {
    int bits;
    uint64_t seed;
    size_t offset; // in a code
    bool unbiased;
} stage;

struct tq_quantizer {
    const tq_engine *engine;
    int dimension;
    int rotated; // the dimension, or 16 if it is less
    int padded;  // a multiple of 16, for the kernels
    int stage_count;
    stage stages[MOST_STAGES];
    size_t code_bytes;
    int32_t shuffle[]; // mixes what the two transforms of an odd size would keep apart
};

typedef struct {
    float *x[MOST_STAGES];
    float *levels;
    float *spare;
    uint8_t *indices;
} buffers;

static size_t index_bytes(const tq_quantizer *quantizer, int bits) {
    return TQ_CEIL_DIV((size_t)quantizer->rotated, 8) * (size_t)bits;
}

static void add_stage(tq_quantizer *quantizer, int bits, uint64_t seed, bool unbiased) {
    if (bits > 0) {
        quantizer->stages[quantizer->stage_count++] = (stage){bits, tq_mix(seed), quantizer->code_bytes, unbiased};
        quantizer->code_bytes += sizeof(float) + index_bytes(quantizer, bits);
    }
}

tq_status tq_quantizer_create(tq_quantizer_kind kind, int dimension, int bits, uint64_t seed,
                              tq_quantizer **quantizer) {
    if (!quantizer || (unsigned)kind > TQ_QUANTIZER_INNER_PRODUCT || dimension < 1 || dimension > TQ_MAX_DIMENSION ||
        bits < 1 || bits > 4) {
        return TQ_ERROR_ARGUMENT;
    }
    const int rotated = TQ_MAX(dimension, TQ_BAND);
    tq_quantizer *made = calloc(1, sizeof *made + (size_t)rotated * sizeof *made->shuffle);
    if (!made) {
        return TQ_ERROR_MEMORY;
    }
    made->engine = tq_engine_find(nullptr);
    made->dimension = dimension;
    made->rotated = rotated;
    made->padded = TQ_CEIL_DIV(rotated, TQ_BAND) * TQ_BAND;
    const bool has_signs = kind == TQ_QUANTIZER_INNER_PRODUCT;
    add_stage(made, bits - has_signs, tq_mix(seed), false);
    add_stage(made, has_signs, tq_mix(seed) + 1, true);
    for (int i = 0; i < rotated; i++) {
        const int other = (int)(tq_mix(tq_mix(~seed) + (uint64_t)i) % (uint64_t)(i + 1));
        made->shuffle[i] = made->shuffle[other];
        made->shuffle[other] = i;
    }
    *quantizer = made;
    return TQ_OK;
}

void tq_quantizer_destroy(tq_quantizer *quantizer) {
    free(quantizer);
}

size_t tq_quantizer_code_bytes(const tq_quantizer *quantizer) {
    return quantizer ? quantizer->code_bytes : 0;
}

// Free x[0] afterwards.
static tq_status make_buffers(const tq_quantizer *quantizer, const void *from, const void *to, buffers *work) {
    if (!quantizer || !from || !to) {
        return TQ_ERROR_ARGUMENT;
    }
    const size_t size = (size_t)quantizer->padded;
    float *all = calloc(5 * size, sizeof *all);
    if (all) {
        *work = (buffers){{all, all + size}, all + 2 * size, all + 3 * size, (uint8_t *)(all + 4 * size)};
    }
    return all ? TQ_OK : TQ_ERROR_MEMORY;
}

static void rotate(const tq_quantizer *quantizer, const stage *part, float *x, float *spare) {
    for (uint64_t round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < quantizer->rotated; i++) {
            spare[i] = x[quantizer->shuffle[i]];
        }
        memcpy(x, spare, (size_t)quantizer->rotated * sizeof *x);
        quantizer->engine->rotate(x, quantizer->rotated, tq_mix(part->seed + round));
    }
}

static void rotate_back(const tq_quantizer *quantizer, const stage *part, float *x, float *spare) {
    for (uint64_t round = ROUNDS; round-- > 0;) {
        quantizer->engine->rotate_back(x, quantizer->rotated, tq_mix(part->seed + round));
        memcpy(spare, x, (size_t)quantizer->rotated * sizeof *x);
        for (int i = 0; i < quantizer->rotated; i++) {
            x[quantizer->shuffle[i]] = spare[i];
        }
    }
}

// Eight indices fill `bits` bytes, the first lowest.
static void pack_indices(const uint8_t *indices, int bits, uint8_t *code, size_t bytes) {
    for (; bytes > 0; bytes -= (size_t)bits, code += bits, indices += 8) {
        uint64_t word;
        memcpy(&word, indices, sizeof word);
        word = (word & 0x00FF00FF00FF00FF) | (word >> 8 & 0x00FF00FF00FF00FF) << bits;
        word = (word & 0x0000FFFF0000FFFF) | (word >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
        word = (word & 0xFFFFFFFF) | word >> 32 << 4 * bits;
        for (int i = 0; i < bits; i++) {
            code[i] = (uint8_t)(word >> 8 * i);
        }
    }
}

static void unpack_indices(const uint8_t *code, size_t bytes, int bits, uint8_t *indices) {
    const uint64_t pairs = ((1U << 2 * bits) - 1) * 0x0000000100000001;
    const uint64_t singles = ((1U << bits) - 1) * 0x0001000100010001;
    for (; bytes > 0; bytes -= (size_t)bits, code += bits, indices += 8) {
        uint64_t word = 0;
        for (int i = 0; i < bits; i++) {
            word |= (uint64_t)code[i] << 8 * i;
        }
        word = (word & ((1U << 4 * bits) - 1)) | word >> 4 * bits << 32;
        word = (word & pairs) | (word >> 2 * bits & pairs) << 16;
        word = (word & singles) | (word >> bits & singles) << 8;
        memcpy(indices, &word, sizeof word);
    }
}

static void indices_to_levels(const tq_quantizer *quantizer, const stage *part, float scale, const buffers *work) {
    quantizer->engine->read_levels(work->indices, tq_gaussian_levels[part->bits], scale, work->levels,
                                   quantizer->padded);
    memset(work->levels + quantizer->rotated, 0, (size_t)(quantizer->padded - quantizer->rotated) * sizeof(float));
}

static void read_stage(const tq_quantizer *quantizer, const stage *part, const uint8_t *code, const buffers *work) {
    float scale;
    memcpy(&scale, code + part->offset, sizeof scale);
    unpack_indices(code + part->offset + sizeof scale, index_bytes(quantizer, part->bits), part->bits, work->indices);
    indices_to_levels(quantizer, part, scale, work);
}

// Rotates x, codes it and leaves the residual in it. x is `unit` times smaller than the vector.
static void write_stage(const tq_quantizer *quantizer, const stage *part, float unit, const buffers *work,
                        uint8_t *code) {
    const tq_engine *engine = quantizer->engine;
    float *x = work->x[0];
    rotate(quantizer, part, x, work->spare);
    const float energy = engine->dot(x, x, quantizer->padded);
    float scale = sqrtf(energy / (float)quantizer->rotated);
    engine->find_levels(x, scale > 0 ? 1 / scale : 0, tq_gaussian_levels[part->bits], 1 << part->bits, work->indices,
                        quantizer->padded);
    indices_to_levels(quantizer, part, 1, work);
    if (part->unbiased && energy > 0) {
        // With its own product exact, what is left is at right angles to x and points nowhere on average.
        scale = energy / engine->dot(x, work->levels, quantizer->padded);
    }
    for (int i = 0; i < quantizer->rotated; i++) {
        x[i] -= scale * work->levels[i];
    }
    scale *= unit;
    memcpy(code + part->offset, &scale, sizeof scale);
    pack_indices(work->indices, part->bits, code + part->offset + sizeof scale, index_bytes(quantizer, part->bits));
}

static void load_vector(const tq_quantizer *quantizer, const float *vector, float factor, float *x) {
    memset(x, 0, (size_t)quantizer->padded * sizeof *x);
    for (int i = 0; i < quantizer->dimension; i++) {
        x[i] = vector[i] * factor;
    }
}

tq_status tq_quantize(const tq_quantizer *quantizer, const float *vectors, size_t count, void *codes) {
    buffers work = {};
    tq_status status = make_buffers(quantizer, vectors, codes, &work);
    for (size_t n = 0; n < count && status == TQ_OK; n++, vectors += quantizer->dimension) {
        // Dividing by the largest entry keeps sums of squares in range.
        int32_t largest = 0x00800000;
        for (int i = 0; i < quantizer->dimension; i++) {
            largest = TQ_MAX(largest, (int32_t)(tq_float_bits(vectors[i]) & 0x7FFFFFFF));
        }
        const float unit = tq_float_from_bits((uint32_t)largest);
        status = isfinite(unit) ? TQ_OK : TQ_ERROR_ARGUMENT;
        load_vector(quantizer, vectors, 1 / unit, work.x[0]);
        for (int i = 0; i < quantizer->stage_count && status == TQ_OK; i++) {
            write_stage(quantizer, &quantizer->stages[i], unit, &work, (uint8_t *)codes + n * quantizer->code_bytes);
        }
    }
    free(work.x[0]);
    return status;
}

tq_status tq_dequantize(const tq_quantizer *quantizer, const void *codes, size_t count, float *vectors) {
    buffers work = {};
    const tq_status status = make_buffers(quantizer, codes, vectors, &work);
    for (size_t n = 0; n < count && status == TQ_OK; n++, vectors += quantizer->dimension) {
        float *x = memset(work.x[0], 0, (size_t)quantizer->padded * sizeof *x);
        for (const stage *part = quantizer->stages + quantizer->stage_count; part-- > quantizer->stages;) {
            read_stage(quantizer, part, (const uint8_t *)codes + n * quantizer->code_bytes, &work);
            for (int i = 0; i < quantizer->rotated; i++) {
                x[i] += work.levels[i];
            }
            rotate_back(quantizer, part, x, work.spare);
        }
        memcpy(vectors, x, (size_t)quantizer->dimension * sizeof *x);
    }
    free(work.x[0]);
    return status;
}

tq_status tq_quantized_products(const tq_quantizer *quantizer, const float *query, const void *codes, size_t count,
                                float *products) {
    buffers work = {};
    const tq_status status = make_buffers(quantizer, query ? codes : nullptr, products, &work);
    for (int i = 0; status == TQ_OK && i < quantizer->stage_count; i++) {
        if (i == 0) {
            load_vector(quantizer, query, 1, work.x[0]);
        } else {
            memcpy(work.x[i], work.x[i - 1], (size_t)quantizer->padded * sizeof(float));
        }
        rotate(quantizer, &quantizer->stages[i], work.x[i], work.spare);
    }
    for (size_t n = 0; n < count && status == TQ_OK; n++) {
        products[n] = 0;
        for (int i = 0; i < quantizer->stage_count; i++) {
            read_stage(quantizer, &quantizer->stages[i], (const uint8_t *)codes + n * quantizer->code_bytes, &work);
            products[n] += quantizer->engine->dot(work.x[i], work.levels, quantizer->padded);
        }
    }
    free(work.x[0]);
    return status;
}
