// The paper's quantizers against the paper's figures (arXiv 2504.19874).
#include "rig.h"

#include <stdlib.h>

enum { LARGEST = 1536 };

static const double MSE_FIGURES[] = {0, 0.3634, 0.1175, 0.0345, 0.0095};
static const double PRODUCT_FIGURES[] = {0, 1.57, 0.56, 0.18, 0.047}; // error times dimension

static double dot(const float *a, const float *b, int size) {
    double sum = 0;
    for (int i = 0; i < size; i++) {
        sum += (double)a[i] * b[i];
    }
    return sum;
}

// Every third is one spike, the hardest input for a rotation.
static void make_unit_vector(uint64_t seed, int size, float *vector) {
    for (int i = 0; i < size; i++) {
        vector[i] = seed % 3 ? gaussian(seed << 20 | (uint64_t)i) : (float)((uint64_t)i == seed % (uint64_t)size);
    }
    const float length = (float)sqrt(dot(vector, vector, size));
    for (int i = 0; i < size; i++) {
        vector[i] /= length;
    }
}

// Returns the coded product with `query`.
static float round_trip(tq_quantizer_kind kind, int size, int bits, uint64_t seed, const float *vector,
                        const float *query, float *decoded) {
    tq_quantizer *quantizer = nullptr;
    float product = 0;
    assert_ok(tq_quantizer_create(kind, size, bits, seed, &quantizer));
    uint8_t *code = malloc(tq_quantizer_code_bytes(quantizer));
    assert_ok(tq_quantize(quantizer, vector, 1, code));
    assert_ok(tq_dequantize(quantizer, code, 1, decoded));
    assert_ok(tq_quantized_products(quantizer, query, code, 1, &product));
    assert_below(fabs(product - dot(query, decoded, size)), 1e-4 * sqrt(dot(vector, vector, size)) + 1e-30);
    assert_true(tq_quantizer_code_bytes(quantizer) <= 8 + (size_t)(TQ_MAX(size, 16) + 7) / 8 * (size_t)bits);
    free(code);
    tq_quantizer_destroy(quantizer);
    return product;
}

static double mean_squared_error(tq_quantizer_kind kind, int size, int bits) {
    const int trials = TQ_MIN(150000 / size, 2000);
    double total = 0;
    for (int trial = 0; trial < trials; trial++) {
        float vector[LARGEST];
        float decoded[LARGEST];
        make_unit_vector((uint64_t)trial, size, vector);
        round_trip(kind, size, bits, (uint64_t)trial, vector, vector, decoded);
        total += pow(relative_distance(decoded, vector, (size_t)size), 2);
    }
    return total / trials;
}

static void squared_error_is_the_papers_in_any_dimension(void **) {
    static const int sizes[] = {1, 3, 17, 64, 100, 255, 1000, LARGEST};
    for (int bits = 1; bits <= 4; bits++) {
        for (int i = 0; i < COUNT(sizes); i++) {
            const double ratio = mean_squared_error(TQ_QUANTIZER_MSE, sizes[i], bits) / MSE_FIGURES[bits];
            assert_below(ratio, 1.03);
            assert_below(sizes[i] > 200 ? 0.97 : 0, ratio); // short vectors have thinner tails, and do better
        }
    }
}

// For a random unit query, the product's variance times the dimension is the vector's squared error.
static void product_error_is_at_most_the_papers(void **) {
    for (int bits = 1; bits <= 4; bits++) {
        assert_below(mean_squared_error(TQ_QUANTIZER_INNER_PRODUCT, 64, bits), PRODUCT_FIGURES[bits]);
        assert_below(mean_squared_error(TQ_QUANTIZER_INNER_PRODUCT, 1000, bits), PRODUCT_FIGURES[bits]);
    }
}

// In standard errors of the mean.
static double bias_of(tq_quantizer_kind kind, int bits) {
    enum { SIZE = 100, TRIALS = 3000 };
    float vector[SIZE];
    float query[SIZE];
    float decoded[SIZE];
    make_unit_vector(1, SIZE, vector);
    make_unit_vector(2, SIZE, query);
    for (int i = 0; i < SIZE; i++) {
        query[i] += vector[i];
    }
    double sum = 0;
    double squares = 0;
    for (uint64_t seed = 0; seed < TRIALS; seed++) {
        const double miss = round_trip(kind, SIZE, bits, seed, vector, query, decoded) - dot(vector, query, SIZE);
        sum += miss;
        squares += miss * miss;
    }
    return fabs(sum) / sqrt(squares - sum * sum / TRIALS);
}

static void only_the_inner_product_kind_is_unbiased(void **) {
    for (int bits = 1; bits <= 4; bits++) {
        assert_below(bias_of(TQ_QUANTIZER_INNER_PRODUCT, bits), 3.5);
        assert_below(20, bias_of(TQ_QUANTIZER_MSE, bits));
    }
}

static void extreme_vectors_work_and_bad_ones_are_refused(void **) {
    static const float sizes[] = {1e-30F, 1e30F, 0};
    float query[64];
    float vector[64];
    float decoded[64];
    make_unit_vector(1, 64, query);
    for (int k = 0; k < COUNT(sizes); k++) {
        for (int i = 0; i < 64; i++) {
            vector[i] = query[i] * sizes[k];
        }
        round_trip(TQ_QUANTIZER_INNER_PRODUCT, 64, 4, 0, vector, query, decoded);
        assert_below(sizes[k] > 0 ? relative_distance(decoded, vector, 64) : dot(decoded, decoded, 64) * 1e30, 0.2);
    }
    tq_quantizer *quantizer = nullptr;
    uint8_t code[64];
    assert_int_equal(tq_quantizer_create(TQ_QUANTIZER_MSE, 64, 5, 0, &quantizer), TQ_ERROR_ARGUMENT);
    assert_int_equal(tq_quantizer_create(TQ_QUANTIZER_MSE, 0, 2, 0, &quantizer), TQ_ERROR_ARGUMENT);
    assert_ok(tq_quantizer_create(TQ_QUANTIZER_MSE, 64, 2, 0, &quantizer));
    vector[9] = NAN;
    assert_int_equal(tq_quantize(quantizer, vector, 1, code), TQ_ERROR_ARGUMENT);
    tq_quantizer_destroy(quantizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(squared_error_is_the_papers_in_any_dimension),
        cmocka_unit_test(product_error_is_at_most_the_papers),
        cmocka_unit_test(only_the_inner_product_kind_is_unbiased),
        cmocka_unit_test(extreme_vectors_work_and_bad_ones_are_refused),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
