// The integer dot product of AVX2 and AVX-512, which differ only in their width.
#pragma once

#ifdef DOT_BYTES

INLINE Ints dot(Ints sums, const Words *codes, const int32_t *x, int num_steps, int bits) {
    UNROLL for (int step = 0; step < num_steps; step++) sums = DOT_BYTES(sums, codes[step], x[step]);
    return sums;
}

#else

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// Without VNNI, products are summed in 16 bits. Those hold eight steps of 4-bit codes, and half as many for each
// further bit. Codes of 8 bits would overflow in one step, so they go in two halves.
INLINE Ints dot(Ints sums, const Words *codes, const int32_t *x, int num_steps, int bits) {
    int run = bits == 5 || bits == 6 ? 8 >> (bits - 4) : num_steps;
    UNROLL for (int shift = 0; shift <= 4 * (bits == 8); shift += 4)
        UNROLL for (int first = 0; first < num_steps; first += run) {
            Shorts pairs = {0};
            UNROLL for (int step = first; step < first + run; step++)
                pairs += (Shorts)MULTIPLY_PAIRS(codes[step] >> shift & (bits == 8 ? 0x0f0f0f0f : ~0u), x[step]);
            sums += (Ints)WIDEN_PAIRS(pairs, 1 << shift);
        }
    return sums;
}

#endif
