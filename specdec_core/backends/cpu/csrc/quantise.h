// Quantises a group of 32 weights at load, to the same codes and scale as weights/quantise.py, which explains how.
#pragma once

#include "simd.h"

enum { GROUP = 32, GROUP_VECS = GROUP / LANES, MAX_SEARCHED_BITS = 4 };

// A group's sum, by adding its two halves again and again.
INLINE float sum_group(Vec *terms) {
    UNROLL for (int half = GROUP_VECS / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) terms[i] += terms[i + half];
    return sum_lanes(terms[0]);
}

INLINE float inverse_scale(float scale) { return 1 / copysignf(MAX(fabsf(scale), 0x1p-24f), scale); }

// `largest` is the weight of the largest magnitude.
INLINE float searched_scale(const Vec *weights, float largest, int zero) {
    const float search_steps[] = {0, -0.5f, 0.5f};
    float per_level = inverse_scale(-largest), best_scale = 0, best_fit = 0;
    UNROLL for (int i = 0; i < 3; i++) {
        Vec products[GROUP_VECS], squares[GROUP_VECS];
        UNROLL for (int v = 0; v < GROUP_VECS; v++) {
            Vec levels = weights[v] * (per_level * (zero + search_steps[i])) + 0x1.8p23f - 0x1.8p23f;
            levels = max_lanes(min_lanes(levels, splat(zero - 1)), splat(-zero));
            products[v] = levels * weights[v], squares[v] = levels * levels;
        }
        float product = sum_group(products), square = sum_group(squares);
        float scale = product / MAX(square, 1), fit = scale * product;
        best_scale = fit <= best_fit ? best_scale : scale;
        best_fit = MAX(fit, best_fit);
    }
    return best_scale;
}

// Returns the scale as a float16.
INLINE uint16_t quantise_group(const Vec *weights, int bits, uint8_t *restrict codes) {
    int zero = 1 << (bits - 1);
    uint32_t top = 0;  // the bits of a magnitude, and below them whether the weight is negative
    NO_UNROLL for (int i = 0; i < GROUP; i++) {
        uint32_t word = ((const uint32_t *)weights)[i];
        top = MAX(top, word << 1 | word >> 31);
    }
    float largest = from_bits(top >> 1 | top << 31);
    if (!isfinite(largest)) return narrow_float16(INFINITY);
    float exact = bits <= MAX_SEARCHED_BITS ? searched_scale(weights, largest, zero) : fabsf(largest) / (zero - 1);
    uint16_t scale[LANES] = {narrow_float16(exact)};
    float inverse = inverse_scale(widen_float16(scale)[0]);
    Ints levels[GROUP_VECS];
    UNROLL for (int v = 0; v < GROUP_VECS; v++) {
        Vec shifted = max_lanes(min_lanes(weights[v] * inverse + (zero + 0.5f), splat(2 * zero - 1)), splat(0));
        levels[v] = __builtin_convertvector(shifted, Ints);
    }
    NO_UNROLL for (int i = 0; i < GROUP; i++) codes[i] = ((const int32_t *)levels)[i];
    return scale[0];
}
