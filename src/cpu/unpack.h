// Expands the bit planes of one tile into a byte per value. Logic operations limit it: about 6 per vector of bytes up
// to width 3, and 11 above.
#pragma once

#include "cache/layout.h"
#include "simd/simd.h"

enum { TQ_TILE_LEVEL_WORDS = TQ_MAX_HEAD_SIZE / 4 * TQ_TILE };

// Tiles of one head are consecutive. Asking for the next one line by line keeps memory busy while this one is worked
// on.
TQ_INLINE vu tq_load_plane(const uint32_t *words, size_t tile_bytes) {
    __builtin_prefetch((const uint8_t *)words + tile_bytes, 0, 2);
    return v_load_words(words);
}

// From four planes, the nibble of every bit position: nibbles[j] holds those of bit j and, above them, of bit j + 4.
TQ_INLINE void tq_planes_to_nibbles(const vu planes[4], vu nibbles[4]) {
    vu pairs[4];
    TQ_UNROLL
    for (int i = 0; i < 4; i += 2) {
        pairs[i] = (planes[i] & 0x55555555) | (planes[i + 1] & 0x55555555) << 1;
        pairs[i + 1] = (planes[i] >> 1 & 0x55555555) | (planes[i + 1] & 0xAAAAAAAA);
    }
    TQ_UNROLL
    for (int i = 0; i < 2; i++) {
        nibbles[i] = (pairs[i] & 0x33333333) | (pairs[i + 2] & 0x33333333) << 2;
        nibbles[i + 2] = (pairs[i] >> 2 & 0x33333333) | (pairs[i + 2] & 0xCCCCCCCC);
    }
}

// Repeated, so that the bits above the fine ones do not matter.
TQ_INLINE vu tq_fine_table(int width) {
    const vu entries = v_lane_numbers() % 4 * 0x04040404 + 0x03020100;
    return v_lookup(v_table(tq_codebooks[width].fine), entries & ((1U << tq_fine_bits(width)) - 1) * 0x01010101);
}

// The levels of the 8 bit positions of a vector of codes, `stride` words apart. `back` holds the path planes of the
// three channels before. `width` is a constant, so that the planes which it lacks cost nothing.
TQ_INLINE void tq_expand(int width, vu coarse, vu fine_table, const vu *planes, const vu back[3], uint32_t *levels,
                         size_t stride) {
    const int fine_bits = tq_fine_bits(width);
    vu index[TQ_MAX_WIDTH + 2] = {TQ_SUBSET_LOW(planes[0], back[0], back[1], back[2]),
                                  TQ_SUBSET_HIGH(planes[0], back[0], back[1], back[2])};
    TQ_UNROLL
    for (int bit = 1; bit < width; bit++) {
        index[bit + 1] = planes[bit];
    }
    vu coarse_nibbles[4];
    vu fine_nibbles[4];
    const vu fine_planes[4] = {index[0], fine_bits > 1 ? index[1] : (vu){}, fine_bits > 2 ? index[2] : (vu){}};
    tq_planes_to_nibbles(index + fine_bits, coarse_nibbles);
    tq_planes_to_nibbles(fine_planes, fine_nibbles);
    TQ_UNROLL
    for (int j = 0; j < 8; j++) {
        vb bytes = (vb)v_lookup_nibbles(coarse, coarse_nibbles[j % 4] >> j / 4 * 4);
        if (fine_bits > 0) {
            bytes +=
                (vb)v_lookup_nibbles(fine_table, fine_bits == 1 ? index[0] >> j : fine_nibbles[j % 4] >> j / 4 * 4);
        }
        v_store_words(levels + (size_t)j * stride, (vu)bytes);
    }
}

#define TQ_FOR_WIDTH(width, call)                                                                                      \
    switch (width) {                                                                                                   \
    case 1:                                                                                                            \
        call(1);                                                                                                       \
        break;                                                                                                         \
    case 2:                                                                                                            \
        call(2);                                                                                                       \
        break;                                                                                                         \
    case 3:                                                                                                            \
        call(3);                                                                                                       \
        break;                                                                                                         \
    case 4:                                                                                                            \
        call(4);                                                                                                       \
        break;                                                                                                         \
    case 5:                                                                                                            \
        call(5);                                                                                                       \
        break;                                                                                                         \
    default:                                                                                                           \
        call(6);                                                                                                       \
    }

// `before` is the path plane of the 4 channels before the band.
TQ_INLINE void tq_unpack_key_band(int width, const uint32_t *restrict codes, const uint32_t *restrict before,
                                  size_t tile_bytes, uint32_t *restrict levels) {
    const vu coarse = v_table(tq_codebooks[width].coarse);
    const vu fine = tq_fine_table(width);
    for (int quad = 0; quad < TQ_BAND / 4; quad++, before = codes, codes += width * TQ_PLANE_WORDS) {
        for (int word = 0; word < TQ_PLANE_WORDS; word += TQ_LANES) {
            vu planes[TQ_MAX_WIDTH];
            TQ_UNROLL
            for (int bit = 0; bit < width; bit++) {
                planes[bit] = tq_load_plane(codes + bit * TQ_PLANE_WORDS + word, tile_bytes);
            }
            const vu earlier = v_load_words(before + word);
            const vu back[3] = {v_shift_in(planes[0], earlier, 1), v_shift_in(planes[0], earlier, 2),
                                v_shift_in(planes[0], earlier, 3)};
            tq_expand(width, coarse, fine, planes, back, levels + quad * TQ_TILE + word, TQ_PLANE_WORDS);
        }
    }
}

// Returns a word per 4 channels and token: levels raised by TQ_LEVEL_ZERO, in `buffer`, or the tile's own signed bytes.
// `scales` gets a row of TQ_TILE for each band. Tokens of another basis come out as nonsense.
static inline const uint32_t *tq_unpack_keys(const tq_side_layout *keys, tq_basis basis, const uint32_t *tile,
                                             uint32_t *buffer, float *scales) {
    const int bands = tq_bands(keys);
    for (int word = 0; word < TQ_PLANE_WORDS; word += TQ_LANES) {
        const vu exponents = tq_load_plane(tile + word, keys->tile_bytes);
        vf factors[8];
        TQ_UNROLL
        for (int j = 0; j < 8; j++) {
            const vu exponent = exponents >> 4 * j & 0xF;
            factors[j] = (vf)((exponent + 127) << 23 | (vu)(exponent == TQ_EXPONENT_NAN));
        }
        for (int band = 0; band < bands; band++) {
            const vu offsets = tq_load_plane(tile + (1 + band) * TQ_PLANE_WORDS + word, keys->tile_bytes);
            const uint32_t rung = basis.rungs[band];
            TQ_UNROLL
            for (int j = 0; j < 8; j++) {
                const vf scale = (vf)(((offsets >> 4 * j & 0xF) + rung) << TQ_RUNG_SHIFT);
                v_store(scales + band * TQ_TILE + 16 * j + word, scale * factors[j]);
            }
        }
    }
    const uint32_t *codes = tile + tq_key_codes_offset(keys);
    if (keys->format == TQ_BYTES) {
        for (int word = 0; word < keys->size / 4 * TQ_TILE; word += TQ_PLANE_WORDS) {
            tq_load_plane(codes + word, keys->tile_bytes);
        }
        return codes;
    }
    static const uint32_t start[TQ_PLANE_WORDS] = {};
    const uint32_t *before = start;
    for (int band = 0; band < bands; band++) {
        const int width = basis.widths[band];
#define TQ_CALL(constant)                                                                                              \
    tq_unpack_key_band(constant, codes, before, keys->tile_bytes, buffer + band * (TQ_BAND / 4) * TQ_TILE)
        TQ_FOR_WIDTH(width, TQ_CALL)
#undef TQ_CALL
        codes += TQ_BAND / 4 * width * TQ_PLANE_WORDS;
        before = codes - width * TQ_PLANE_WORDS;
    }
    return buffer;
}

TQ_INLINE void tq_unpack_value_run(int width, const tq_side_layout *values, const uint32_t *restrict codes, int first,
                                   int end, uint32_t *restrict levels) {
    const size_t size = (size_t)values->size;
    const size_t tile_bytes = values->tile_bytes;
    const vu coarse = (vu)((vb)v_table(tq_codebooks[width].coarse) - (TQ_LEVEL_ZERO - TQ_VALUE_BIAS));
    const vu fine = tq_fine_table(width);
    for (int row = 0; row < 4; row++) {
        const uint32_t *rows[TQ_MAX_WIDTH];
        TQ_UNROLL
        for (int bit = 0; bit < width; bit++) {
            rows[bit] = codes + tq_value_plane_offset(values, bit, row);
        }
        for (int i = first; i < end; i += TQ_LANES) {
            vu planes[TQ_MAX_WIDTH];
            vu back[3];
            TQ_UNROLL
            for (int bit = 0; bit < width; bit++) {
                planes[bit] = tq_load_plane(rows[bit] + i, tile_bytes);
            }
            TQ_UNROLL
            for (int k = 0; k < 3; k++) {
                back[k] = v_load_words(rows[0] + i - k - 1);
                if (i == 0) {
                    back[k] &= (vu)((vi)v_lane_numbers() > k); // what lies before the row is no part of the path
                }
            }
            tq_expand(width, coarse, fine, planes, back, levels + (size_t)row * 8 * size + (size_t)i, size);
        }
    }
}

// `levels` gets a word per quad of tokens and channel, of signed bytes raised by TQ_VALUE_BIAS.
static inline void tq_unpack_values(const tq_side_layout *values, const uint8_t *tile, uint32_t *levels) {
    const int wider = values->planes % tq_bands(values) * TQ_BAND;
    for (int first = 0, end = wider ? wider : values->size; first < values->size; first = end, end = values->size) {
#define TQ_CALL(constant) tq_unpack_value_run(constant, values, (const uint32_t *)(tile + TQ_TILE), first, end, levels)
        TQ_FOR_WIDTH(tq_value_width(values, first / TQ_BAND), TQ_CALL)
#undef TQ_CALL
    }
}
