// Dot products of codes and int8 inputs, summed in 16 bits: for x86 without VNNI. dot32.h defines each function.
//
// A lane holds two codes of one group, and then two of the next. So the halves of the lane sum the two groups side by
// side, at one multiplication and one addition a step. They may wrap around on the way: only the total has to fit.
#pragma once

typedef uint16_t InterleavedRun;
enum { UNPACKS_AHEAD = 1 };

// Codes of 8 bits would saturate, so their low nibbles are summed in `first` and their high ones in `second`.
#define SUM_REGISTERS(is_8_bit) ((is_8_bit) ? 2 : 1)

INLINE void initial_sums(int32_t starts[2], int zero, const int32_t input_sums[2], int is_8_bit) {
    int low = is_8_bit ? zero & 15 : zero, high = zero >> 4;
    starts[0] = pack_halves(-low * input_sums[0], -low * input_sums[1]);
    starts[1] = pack_halves(-high * input_sums[0], -high * input_sums[1]);
}

INLINE Ints add_byte_products(Ints sums, Words codes, int32_t inputs) {
    sums = (Ints)((Shorts)sums + (Shorts)multiply_byte_pairs(codes, inputs));
    KEEP_IN_ORDER(sums);
    return sums;
}

INLINE PairSums accumulate(PairSums sums, Words codes, int32_t inputs, int step, int is_8_bit) {
    if (!is_8_bit) return (PairSums){add_byte_products(sums.first, codes, inputs), sums.second};
    return (PairSums){add_byte_products(sums.first, codes & 0x0f0f0f0f, inputs),
                      add_byte_products(sums.second, codes >> 4 & 0x0f0f0f0f, inputs)};
}

INLINE Ints sums_in_halves(PairSums sums) { return sums.first; }

INLINE PairSums sums_by_group(PairSums sums, int is_8_bit) {
    PairSums groups = {low_halves(sums.first), high_halves(sums.first)};
    if (is_8_bit) groups.first += 16 * low_halves(sums.second), groups.second += 16 * high_halves(sums.second);
    return groups;
}
