// Prints src/codec/codebooks.c. It trains each trellis codebook on seeded Gaussian vectors with the real search.
#include "codec/trellis.h"

#include <stdio.h>

enum { SIZE = 64, BANDS = SIZE / TQ_BAND, BATCHES = 4096 / TQ_LANES, ROUNDS = 40 };

// A sum of uniform numbers: close enough to a Gaussian, and the same with every maths library.
static float gaussian(uint64_t *counter) {
    double sum = 0;
    for (int i = 0; i < 12; i++) {
        const uint64_t bits = tq_mix((*counter)++);
        sum += (double)((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
    }
    return (float)((sum / 65535.0 - 24.0) / 2.0);
}

// Each run of `scaled` channels is stored with a scale of its own, so it is normalised here too.
static void make_samples(vf samples[BATCHES][SIZE], int scaled) {
    uint64_t counter = 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        for (int lane = 0; lane < TQ_LANES; lane++) {
            for (vf *run = samples[batch]; run < samples[batch] + SIZE; run += scaled) {
                float energy = 0;
                for (int i = 0; i < scaled; i++) {
                    run[i][lane] = gaussian(&counter);
                    energy += run[i][lane] * run[i][lane];
                }
                for (int i = 0; i < scaled; i++) {
                    run[i][lane] /= sqrtf(energy / (float)scaled);
                }
            }
        }
    }
}

static void fill_search_tables(tq_codebook *book, int width) {
    for (int point = 0; point < TQ_LEVEL_RANGE; point++) {
        book->nearest[point] = book->rank[point] = 0;
        for (int subset = 0; subset < 4; subset++) {
            int best = subset;
            for (int index = subset; index < 2 << width; index += 4) {
                const int miss = tq_level(book, width, index) + TQ_LEVEL_ZERO - point;
                const int best_miss = tq_level(book, width, best) + TQ_LEVEL_ZERO - point;
                // Ties go outwards, so that rounding has no bias to one side.
                if (miss * miss < best_miss * best_miss || (miss == -best_miss && point >= TQ_LEVEL_ZERO)) {
                    best = index;
                }
            }
            book->nearest[point] |= (uint32_t)(tq_level(book, width, best) + TQ_LEVEL_ZERO) << 8 * subset;
            book->rank[point] |= (uint32_t)(best >> 2) << 8 * subset;
        }
    }
}

// Codes all samples. Sets the book's distortion, and returns the mean input of each run of levels with one coarse part.
static void measure(tq_codebook *book, int width, vf samples[BATCHES][SIZE], double centres[16]) {
    double counts[16] = {};
    double sums[16] = {};
    double error = 0;
    fill_search_tables(book, width);
    for (int batch = 0; batch < BATCHES; batch++) {
        vi codes[SIZE];
        tq_paths paths = tq_paths_start();
        for (int i = 0; i < SIZE; i += TQ_BAND) {
            tq_paths_extend(&paths, book, samples[batch] + i, v_splat(book->spread), v_splat(1), codes + i);
        }
        vi state = tq_paths_best_state(&paths);
        for (int i = SIZE - TQ_BAND; i >= 0; i -= TQ_BAND) {
            state = tq_trace_back(book, state, codes + i);
        }
        for (int lane = 0; lane < TQ_LANES; lane++) {
            unsigned path = 0;
            for (int i = 0; i < SIZE; i++) {
                const int code = codes[i][lane];
                const double miss =
                    samples[batch][i][lane] * book->spread - (float)tq_decode_next(book, width, code, &path);
                const int run = ((code >> 1) << 2 | (int)TQ_SUBSET(path)) >> tq_fine_bits(width);
                sums[run] += miss;
                counts[run]++;
                error += miss * miss;
            }
        }
    }
    book->distortion = (float)(error / (BATCHES * TQ_LANES * SIZE) / book->spread / book->spread);
    for (int run = 0; run < 16; run++) {
        centres[run] = book->coarse[run] + (counts[run] > 0 ? sums[run] / counts[run] : 0);
    }
}

// Lloyd's iteration with one spread and one step between fine levels. Levels stay symmetric and in order.
static tq_codebook train(int width, int fine_step, float spread, vf samples[BATCHES][SIZE]) {
    const int runs = TQ_MIN(2 << width, 16);
    const int run_span = fine_step * ((1 << tq_fine_bits(width)) - 1);
    const int mirror = 2 * TQ_LEVEL_ZERO - run_span - (width >= 5); // the widest books fill 0..127 to both ends
    tq_codebook book = {.spread = spread};
    tq_codebook best = {.distortion = INFINITY};
    double centres[16];
    for (int i = 0; i < 1 << tq_fine_bits(width); i++) {
        book.fine[i] = (uint8_t)(i * fine_step);
    }
    for (int run = 0; run < runs; run++) {
        centres[run] = mirror / 2.0 + (run - (runs - 1) / 2.0) * (width > 4 ? 128.0 : 104.0) / runs;
    }
    for (int round = 0; round < ROUNDS; round++) {
        int ceiling = TQ_LEVEL_RANGE - 1 - run_span;
        for (int run = runs - 1; run >= runs / 2; run--) {
            const int wanted = (int)lrint((centres[run] + mirror - centres[runs - 1 - run]) / 2);
            const int lowest = (mirror + run_span + 2) / 2 + (run - runs / 2) * (run_span + 1);
            book.coarse[run] = (uint8_t)TQ_MIN(TQ_MAX(wanted, lowest), ceiling);
            book.coarse[runs - 1 - run] = (uint8_t)(mirror - book.coarse[run]);
            ceiling = book.coarse[run] - run_span - 1;
        }
        if (memcmp(book.coarse, best.coarse, sizeof book.coarse) == 0) {
            break;
        }
        measure(&book, width, samples, centres);
        if (book.distortion >= best.distortion) {
            break;
        }
        best = book;
        for (int run = 0; run < runs; run++) {
            centres[run] += 2 * (centres[run] - book.coarse[run]); // whole levels would swallow the plain step
        }
    }
    return best;
}

static tq_codebook best_codebook(int width, vf samples[BATCHES][SIZE]) {
    static const int fine_steps[TQ_MAX_WIDTH + 1][2] = {{0, 0}, {0, 0}, {0, 0}, {0, 0}, {3, 4}, {1, 2}, {1, 1}};
    static const float least_spread[TQ_MAX_WIDTH + 1] = {0, 46, 31, 24, 19, 20, 20};
    tq_codebook best = {.distortion = INFINITY};
    for (int step = fine_steps[width][0]; step <= fine_steps[width][1]; step++) {
        for (int i = 0; i < 7; i++) {
            const tq_codebook book = train(width, step, least_spread[width] + (float)i, samples);
            best = book.distortion < best.distortion ? book : best;
        }
    }
    return best;
}

static void print_words(const char *name, const uint32_t *words) {
    printf("        .%s = {", name);
    for (int i = 0; i < TQ_LEVEL_RANGE; i++) {
        printf("%s0x%08X,", i % 9 ? " " : "\n            ", words[i]);
    }
    printf("\n        },\n");
}

static void print_bytes(const char *name, const uint8_t bytes[16]) {
    printf("        .%s = {", name);
    for (int i = 0; i < 16; i++) {
        printf("%d%s", bytes[i], i < 15 ? ", " : "},\n");
    }
}

// Lloyd's iteration on the Gaussian density itself.
static void print_gaussian_levels(int bits) {
    const int count = 1 << bits;
    double levels[16];
    for (int i = 0; i < count; i++) {
        levels[i] = (i - (count - 1) / 2.0) * 4 / count;
    }
    for (int round = 0; round < 5000; round++) {
        double low = -40;
        for (int i = 0; i < count; i++) {
            const double high = i + 1 < count ? (levels[i] + levels[i + 1]) / 2 : 40;
            const double mass = (erf(high / M_SQRT2) - erf(low / M_SQRT2)) / 2;
            levels[i] = (exp(-low * low / 2) - exp(-high * high / 2)) / sqrt(2 * M_PI) / mass;
            low = high;
        }
    }
    printf("    [%d] = {", bits);
    for (int i = 0; i < count; i++) {
        printf("%s%.5fF,", i % 8 ? " " : "\n        ", levels[i]);
    }
    printf("\n    },\n");
}

int main(void) {
    static vf samples[BATCHES][SIZE];
    printf("// Written by tools/make_codebooks.c.\n#include \"codec/codebook.h\"\n\n// clang-format off\n");
    printf("const tq_codebook tq_codebooks[TQ_MAX_WIDTH + 1] = {\n");
    for (int width = 1; width <= TQ_MAX_WIDTH; width++) {
        make_samples(samples, width > 4 ? TQ_BAND : SIZE); // only keys are that wide
        const tq_codebook book = best_codebook(width, samples);
        printf("    [%d] = {\n", width);
        print_bytes("coarse", book.coarse);
        print_bytes("fine", book.fine);
        printf("        .spread = %.1fF,\n        .distortion = %.3gF,\n", book.spread, book.distortion);
        print_words("nearest", book.nearest);
        print_words("rank", book.rank);
        printf("    },\n");
    }
    printf("};\n\nconst float tq_gaussian_levels[5][16] = {\n");
    for (int bits = 1; bits <= 4; bits++) {
        print_gaussian_levels(bits);
    }
    printf("};\n// clang-format on\n");
    return 0;
}
