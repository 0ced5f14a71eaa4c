// Quantises the inputs of integer weights to int8, with one scale for each pair of groups.
//
// One scale for a whole super-block would save a few instructions, but outliers then raise the perplexity by percents.
#pragma once

#include "integer_layout.h"

typedef struct {
    float scale;             // x = scale * bytes
    int32_t starts[2];       // see `initial_sums`
    int32_t sums_in_halves;  // each group's sum of bytes, which its offset multiplies
    float sums[2];           // each group's sum of x, for offsets that are floats
} InputPair;

// One super-block of one row.
typedef struct {
    int32_t steps[SUPER_BLOCK / 4];
    InputPair pairs[SUPER_BLOCK / CHUNK];
} QuantisedInputs;

// How far a level can lie above and below the zero. 8-bit levels are summed a nibble at a time.
typedef struct { int above, below; } LevelRange;

INLINE LevelRange level_range(const Matrix *w) {
    if (w->has_8_bit_levels) return (LevelRange){16, 16};
    return (LevelRange){MAX(w->max_level - w->zero, 0), w->zero};
}

// Rounds x * factor, and sums each group. Returns the largest dot product that any weights could give with a group.
INLINE int32_t round_pair(const float *restrict x, float factor, LevelRange range, int8_t *restrict bytes,
                          int32_t *restrict sums, int group_size) {
    int32_t levels[MAX_PAIR], largest = 0;
    UNROLL for (int i = 0; i < 2 * group_size; i += LANES)  // adding 1.5 * 2^23 rounds into the low bits
        WORDS(levels + i) = (Words)low_halves((Ints)(VEC(x + i) * factor + 0x1.8p23f));
    for (int i = 0; i < 2 * group_size; i++) bytes[i] = levels[i];
    UNROLL for (int group = 0; group < 2; group++) {
        uint32_t both = 0;  // the sum of the positive levels in the low half, and of the negative ones in the high half
        NO_UNROLL for (int i = group * group_size; i < (group + 1) * group_size; i++)
            both += (uint32_t)MAX(levels[i], 0) + ((uint32_t)MAX(-levels[i], 0) << 16);
        int32_t positive = both & 0xffff, negative = both >> 16;
        sums[group] = positive - negative;
        largest = MAX(largest, range.above * positive + range.below * negative);
        largest = MAX(largest, range.below * positive + range.above * negative);
    }
    return largest;
}

// The largest input becomes 127, unless a group's dot product could then pass 16 bits. That is rare: it takes inputs
// that are all about as large, and those lose least by a coarser scale.
INLINE void quantise_pair(const Matrix *w, const float *restrict x, float factor, int32_t *restrict steps,
                          InputPair *restrict out, int group_size) {
    LevelRange range = level_range(w);
    int8_t bytes[MAX_PAIR];
    int32_t sums[2], largest = round_pair(x, factor, range, bytes, sums, group_size);
    if (__builtin_expect(largest > INT16_MAX, 0)) {
        float rounding = 0.5f * group_size * MAX(range.above, range.below) + 1;
        factor *= (INT16_MAX - rounding) / (largest + rounding);
        round_pair(x, factor, range, bytes, sums, group_size);
    }
    for (int i = 0; i < group_size; i += INTERLEAVE) {
        memcpy((char *)steps + 2 * i, bytes + i, INTERLEAVE);
        memcpy((char *)steps + 2 * i + INTERLEAVE, bytes + group_size + i, INTERLEAVE);
    }
    float scale = 1 / factor;
    *out = (InputPair){scale, {0}, pack_halves(sums[0], sums[1]), {scale * sums[0], scale * sums[1]}};
    initial_sums(out->starts, w->zero, sums, w->has_8_bit_levels);
}

INLINE void quantise_pairs(const Matrix *w, const float *x, long count, QuantisedInputs *out, int group_size) {
    int size = 2 * group_size;
    float factors[SUPER_BLOCK / CHUNK];
    NO_UNROLL for (long pair = 0; pair < count / size; pair++) {
        int32_t top = bits_of(1e-30f);  // as integers, the bits of magnitudes keep their order, with NaN on top
        NO_UNROLL for (int i = 0; i < size; i++) top = MAX(top, (int32_t)(bits_of(x[pair * size + i]) & 0x7fffffff));
        factors[pair] = 127 / from_bits(top);
    }
    NO_UNROLL for (long pair = 0; pair < count / size; pair++)
        quantise_pair(w, x + pair * size, factors[pair], out->steps + pair * size / 4, out->pairs + pair, group_size);
}

// The super-block of a row that starts at input `first`.
static void quantise_inputs(const Matrix *w, const float *row, long first, QuantisedInputs *out) {
    long count = MIN(SUPER_BLOCK, w->num_inputs - first), padded = ROUND_UP(count, MAX_PAIR);
    float gathered[SUPER_BLOCK];
    const float *x = row + first;
    if (w->column_order || count < padded) {
        for (long i = 0; i < padded; i++) gathered[i] = i < count ? row[input_of(w, first + i)] : 0;
        x = gathered;
    }
    if (w->group_size == 16) quantise_pairs(w, x, padded, out, 16);
    else quantise_pairs(w, x, padded, out, 32);
}

// A row of inputs as the product takes them: quantised, and scaled back.
static void round_inputs(const Matrix *w, const float *row, float *out) {
    long pair_size = 2 * w->group_size;
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK) {
        QuantisedInputs x;
        quantise_inputs(w, row, first, &x);
        for (long position = 0; position < SUPER_BLOCK; position++) {
            long pair = position / pair_size;
            long input = first + pair * pair_size + interleaved_input(position % pair_size, w->group_size);
            if (input < w->num_inputs) out[input_of(w, input)] = x.pairs[pair].scale * ((int8_t *)x.steps)[position];
        }
    }
}
