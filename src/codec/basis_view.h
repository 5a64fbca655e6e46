// How a basis is stored. GPU kernels include this too.
#pragma once

#include "codec/codebook.h"

// A view of tq_basis_bytes() of storage. Arrays of channels are in the basis's order.
typedef struct {
    TQ_GLOBAL uint16_t *order;
    TQ_GLOBAL uint16_t *weights; // bfloat16, with the rotation's random signs
    TQ_GLOBAL uint16_t *offsets; // f16
    TQ_GLOBAL uint16_t *rungs;   // per band: its usual scale, on the ladder of numbers.h
    TQ_GLOBAL uint16_t *widths;
} tq_basis;

static inline size_t tq_basis_bytes(int size) {
    return (size_t)(3 * size + 2 * (size / TQ_BAND)) * sizeof(uint16_t);
}

static inline tq_basis tq_basis_view(TQ_GLOBAL uint8_t *storage, int size) {
    tq_basis basis;
    basis.order = (TQ_GLOBAL uint16_t *)storage;
    basis.weights = basis.order + size;
    basis.offsets = basis.weights + size;
    basis.rungs = basis.offsets + size;
    basis.widths = basis.rungs + size / TQ_BAND;
    return basis;
}
