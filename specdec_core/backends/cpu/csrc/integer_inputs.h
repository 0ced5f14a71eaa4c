// Quantises the inputs of integer weights to int8, with a scale for each group.
//
// An outlier coarsens all inputs that share its scale, so a scale for a whole super-block would raise the perplexity by
// percents. For a K-quant each scale is instead a whole multiple of one unit, which still lets a super-block be summed
// in integers.
#pragma once

#include "integer_layout.h"

enum { MAX_MULTIPLE = 32 };  // with int8 multipliers and 16-bit dot products, a super-block's sum then fits 32 bits

// Two groups. In each, x = scales[group] * multiple * byte. Fields "in halves" have one group in each 16 bits.
typedef struct {
    float scales[2];              // the super-block's unit, if there are multiples
    int32_t multiples_in_halves;  // else these are 1
    int32_t sums_in_halves;       // of multiple * byte, which the group's offset multiplies
    int32_t starts[2];            // see `initial_sums`
} InputPair;

// One super-block of one row.
typedef struct {
    int32_t words[SUPER_BLOCK / 4];  // four bytes for each step of a tile
    InputPair pairs[SUPER_BLOCK / CHUNK];
} QuantisedInputs;

// The larger of two numbers that are not negative, or NaN if either is: as integers, their bits are in that order.
INLINE float larger(float a, float b) { return from_bits(MAX(bits_of(a), bits_of(b))); }

// A group's largest input becomes 127, unless its dot product with some weights could then pass 16 bits. That is rare:
// it takes inputs that are all about as large, and those lose least by a coarser scale. `sum` gets the group's sum.
INLINE float finest_scale(const Matrix *w, const float *x, float *sum, int group_size) {
    int32_t top = bits_of(1e-30f);
    NO_UNROLL for (int i = 0; i < group_size; i++) top = MAX(top, (int32_t)(bits_of(x[i]) & 0x7fffffff));
    Vec sums = {0}, magnitudes = {0};
    UNROLL for (int i = 0; i < group_size; i += LANES) {
        sums += VEC(x + i);
        magnitudes += (Vec)(WORDS(x + i) & 0x7fffffff);
    }
    *sum = sum_lanes(sums);
    // How far a level can lie above and below the zero. 8-bit levels are summed a nibble at a time.
    int above = w->has_8_bit_levels ? 16 : MAX(w->max_level - w->zero, 0), below = w->has_8_bit_levels ? 16 : w->zero;
    float largest_dot = (above + below) * sum_lanes(magnitudes) + abs(above - below) * fabsf(*sum);  // times 2
    float room = 2 * INT16_MAX - (group_size + 1) * MAX(above, below);  // less what rounding can add
    return larger(from_bits(top) * (1.0f / 127), largest_dot * (1 / room));
}

// Rounds a pair to its two scales, into the interleaved order, and sums each group.
INLINE void round_pair(const float *restrict x, const float *scales, InterleavedRun *restrict out,
                       int32_t *restrict sums, int group_size) {
    int32_t levels[MAX_PAIR];
    _Alignas(InterleavedRun) int8_t bytes[MAX_PAIR];
    UNROLL for (int i = 0; i < 2 * group_size; i += LANES)  // adding 1.5 * 2^23 rounds into the low bits
        WORDS(levels + i) = (Words)low_halves((Ints)(VEC(x + i) * (1 / scales[i / group_size]) + 0x1.8p23f));
    for (int i = 0; i < 2 * group_size; i++) bytes[i] = levels[i];
    NO_UNROLL for (int i = 0; i < group_size / INTERLEAVE; i++) {
        out[2 * i] = ((const InterleavedRun *)bytes)[i];
        out[2 * i + 1] = ((const InterleavedRun *)(bytes + group_size))[i];
    }
    int32_t both = 0;
    NO_UNROLL for (int i = 0; i < group_size; i++) both += levels[i] + levels[group_size + i] * 65536;
    sums[0] = (int16_t)both, sums[1] = (both - sums[0]) >> 16;
}

INLINE void quantise_groups(const Matrix *w, const float *x, long num_groups, QuantisedInputs *out, int group_size) {
    float finest[2 * SUPER_BLOCK / CHUNK], unit = 0;
    NO_UNROLL for (long group = 0; group < num_groups; group++) {
        float sum, room = INT16_MAX - (group_size + 1) * MAX_MULTIPLE / 2;  // for `sums_in_halves`
        finest[group] = finest_scale(w, x + group * group_size, &sum, group_size);
        unit = larger(unit, larger(finest[group] / MAX_MULTIPLE, fabsf(sum) * (1 / room)));
    }
    NO_UNROLL for (long first = 0; first < num_groups; first += 2) {
        InputPair *pair = out->pairs + first / 2;
        int32_t multiples[2], sums[2];
        float own_scales[2];
        UNROLL for (int i = 0; i < 2; i++) {
            float ratio = finest[first + i] / unit;
            multiples[i] = !w->has_input_multiples ? 1 : ratio < MAX_MULTIPLE ? (int)ratio + 1 : MAX_MULTIPLE;
            pair->scales[i] = w->has_input_multiples ? unit : finest[first + i];
            own_scales[i] = pair->scales[i] * multiples[i];
        }
        long input = first * group_size;
        round_pair(x + input, own_scales, (InterleavedRun *)(out->words + input / 4), sums, group_size);
        pair->multiples_in_halves = pack_halves(multiples[0], multiples[1]);
        pair->sums_in_halves = pack_halves(multiples[0] * sums[0], multiples[1] * sums[1]);
        initial_sums(pair->starts, w->zero, sums, w->has_8_bit_levels);
    }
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
    if (w->group_size == 16) quantise_groups(w, x, padded / 16, out, 16);
    else quantise_groups(w, x, padded / 32, out, 32);
}

INLINE int half_of(int32_t halves, int which) { return (int16_t)(halves >> 16 * which); }

// A row of inputs as the product takes them: quantised, and scaled back.
static void round_inputs(const Matrix *w, const float *row, float *out) {
    long pair_size = 2 * w->group_size;
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK) {
        QuantisedInputs x;
        quantise_inputs(w, row, first, &x);
        for (long position = 0; position < SUPER_BLOCK; position++) {
            long within = position % pair_size, group = position / INTERLEAVE % 2;
            long input = first + position - within + interleaved_input(within, w->group_size);
            if (input >= w->num_inputs) continue;
            const InputPair *pair = x.pairs + position / pair_size;
            int level = half_of(pair->multiples_in_halves, group) * ((int8_t *)x.words)[position];
            out[input_of(w, input)] = pair->scales[group] * level;
        }
    }
}
