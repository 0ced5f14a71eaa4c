// Dot products of codes and int8 inputs, summed in 32 bits: for processors that multiply and add four bytes at once.
//
// Two groups are summed together. Even steps belong to the first, and odd steps to the second.
#pragma once

typedef uint32_t InterleavedRun;  // the two groups take turns in runs of this many bytes
enum { UNPACKS_AHEAD = 0 };       // whether a wide batch gains by unpacking the codes once, not in every tile

#define SUM_REGISTERS(is_8_bit) 2  // for one row and one vector of outputs

// What the sums start from, so that they come out as if `zero` had been taken off every code.
INLINE void initial_sums(int32_t starts[2], int zero, const int32_t input_sums[2], int is_8_bit) {
    if (is_8_bit) zero -= BYTE_BIAS;
    starts[0] = -zero * input_sums[0];
    starts[1] = -zero * input_sums[1];
}

// One step: each lane's four codes times the four inputs.
INLINE PairSums accumulate(PairSums sums, Words codes, int32_t inputs, int step, int is_8_bit) {
    if (is_8_bit) codes ^= 0x01010101u * BYTE_BIAS;
    Ints next = dot_bytes(step % 2 ? sums.second : sums.first, codes, inputs);
    KEEP_IN_ORDER(next);
    return step % 2 ? (PairSums){sums.first, next} : (PairSums){next, sums.second};
}

// The first group's sum in the low half of each lane, and the second's in the high half. Not for codes of 8 bits.
INLINE Ints sums_in_halves(PairSums sums) { return (Ints)(((Words)sums.first & 0xffff) | (Words)sums.second << 16); }

// Each group's sum in whole lanes.
INLINE PairSums sums_by_group(PairSums sums, int is_8_bit) { return sums; }
