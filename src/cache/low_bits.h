// Bytes hidden in the lowest mantissa bits of a row of f16. Small numbers give up more bits than large ones, so that
// all change by about the same amount, and a channel with a large bias does not change at all. Exponents stay as they
// are, which lets a reader find the same bits.
#pragma once

#include "turboquant.h"

enum {
    TQ_MEAN_LOW_BITS = 4, // a row holds at most this many for each number
    TQ_MOST_LOW_BITS = 6, // and no number gives up more than this
};

// Both return false, and do nothing, if too few of the row's numbers are finite.
bool tq_low_bits_write(tq_half *row, size_t length, const uint8_t *bytes, size_t count);
bool tq_low_bits_read(const tq_half *row, size_t length, uint8_t *bytes, size_t count);

// A hash of the row that its low bits have no part in.
uint64_t tq_high_bits_hash(uint64_t hash, const tq_half *row, size_t length);
