#include "cache/low_bits.h"

#include "codec/numbers.h"

enum { EXPONENTS = 32, INFINITE = 31 };

static int exponent_of(tq_half half) {
    return (half & TQ_HALF_EXPONENT) >> 10;
}

// Finds the bits that a number gives up, by its exponent: one more for each octave below the lowest level that leaves
// room for all the bytes.
static bool share_out(const tq_half *row, size_t length, size_t count, uint8_t widths[EXPONENTS]) {
    const int most = TQ_MIN((int)TQ_CEIL_DIV(8 * count, length) + 2, TQ_MOST_LOW_BITS);
    uint32_t numbers[2][EXPONENTS] = {}; // neighbours are counted apart, since they often have one exponent
    for (size_t i = 0; i < length; i++) {
        numbers[i % 2][exponent_of(row[i])]++;
    }
    size_t room = 0;
    memset(widths, 0, EXPONENTS);
    for (int level = 1; level < INFINITE + most; level++) {
        for (int exponent = TQ_MAX(level - most, 0); exponent < TQ_MIN(level, INFINITE); exponent++) {
            widths[exponent]++;
            room += numbers[0][exponent] + numbers[1][exponent];
        }
        if (room >= 8 * count) {
            return true;
        }
    }
    return false;
}

bool tq_low_bits_write(tq_half *row, size_t length, const uint8_t *bytes, size_t count) {
    uint8_t widths[EXPONENTS];
    if (!share_out(row, length, count, widths)) {
        return false;
    }
    uint64_t waiting = 0;
    int held = 0;
    for (size_t i = 0, taken = 0; taken < count || held > 0; i++) {
        if (held < TQ_MOST_LOW_BITS) {
            for (; held <= 56 && taken < count; held += 8) {
                waiting |= (uint64_t)bytes[taken++] << held;
            }
        }
        const int width = widths[exponent_of(row[i])];
        const unsigned mask = (1U << width) - 1;
        row[i] = (tq_half)((row[i] & ~mask) | (waiting & mask));
        waiting >>= width;
        held -= width;
    }
    return true;
}

bool tq_low_bits_read(const tq_half *row, size_t length, uint8_t *bytes, size_t count) {
    uint8_t widths[EXPONENTS];
    if (!share_out(row, length, count, widths)) {
        return false;
    }
    uint64_t waiting = 0;
    int held = 0;
    for (size_t i = 0, given = 0; given < count;) {
        for (; held < 56 && i < length; i++) {
            const int width = widths[exponent_of(row[i])];
            waiting |= (uint64_t)(row[i] & ((1U << width) - 1)) << held;
            held += width;
        }
        for (; held >= 8 && given < count; held -= 8, waiting >>= 8) {
            bytes[given++] = (uint8_t)waiting;
        }
    }
    return true;
}

uint64_t tq_high_bits_hash(uint64_t hash, const tq_half *row, size_t length) {
    const uint64_t mask = (uint64_t)(0xFFFF >> TQ_MOST_LOW_BITS << TQ_MOST_LOW_BITS) * 0x0001000100010001;
    return tq_hash_words(hash, row, length * sizeof *row, mask);
}
