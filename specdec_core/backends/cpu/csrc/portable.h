// Any processor, in plain C. This is also the definition that the other instruction sets follow.
#pragma once

#define INSTRUCTION_SET_NAME "portable"

enum { TILE_ROWS = 4 };          // rows of a floating-point tile: their sums, two vectors each, fit in the registers
enum { MIN_TILE_VECS = 1 };      // vectors of outputs in an integer tile, at the least
enum { MAX_SUM_REGISTERS = 4 };  // that an integer tile may fill with sums
enum { BYTE_BIAS = 0 };          // 128 where `dot_bytes` takes its codes as signed

// Stops the compiler from moving all of a tile's multiplications ahead of their additions, which spills registers.
#define KEEP_IN_ORDER(vector)

INLINE void spin_pause(void) {}  // one turn of a busy wait
INLINE int all_lanes(Ints mask) { return mask[0] && mask[1] && mask[2] && mask[3]; }
INLINE Vec fused(Vec a, Vec b, Vec c) { return a * b + c; }

#define EACH_LANE(type, value) ({ type lanes; for (int i = 0; i < LANES; i++) lanes[i] = (value); lanes; })

INLINE float from_float16(uint32_t bits) {
    float size = (bits & 0x7c00) == 0x7c00 ? INFINITY : from_bits((bits & 0x7fff) << 13) * 0x1p112f;
    return bits & 0x8000 ? -size : size;
}

INLINE Vec widen_float16(const void *source) { return EACH_LANE(Vec, from_float16(((const uint16_t *)source)[i])); }
INLINE Vec widen_bfloat16(const void *source) { return (Vec)(EACH_LANE(Words, ((const uint16_t *)source)[i]) << 16); }
INLINE Vec widen_int8(const void *source) { return EACH_LANE(Vec, ((const int8_t *)source)[i]); }

// Moved into a float16's bits, an e4m3 number reads as 1/256 of its value.
INLINE Vec widen_fp8(const void *source) {
    return EACH_LANE(Vec, from_float16((uint32_t)((const int8_t *)source)[i] << 7 & 0xbf80));
}

INLINE uint16_t narrow_float16(float x) {
    uint32_t bits = bits_of(fabsf(x)), sign = bits_of(x) >> 16 & 0x8000;
    if (!(fabsf(x) < 65520.0f)) return sign | 0x7c00;
    if (fabsf(x) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// Each byte of `codes`, which is under 16, replaced by that entry of the table.
INLINE Words look_up(const uint8_t *table, Words codes) {
    Words levels = {0};
    for (int shift = 0; shift < 32; shift += 8) levels |= EACH_LANE(Words, table[codes[i] >> shift & 15]) << shift;
    return levels;
}

// Each lane from two signed bytes, one in each of its 16-bit halves.
INLINE Ints widen_byte_pairs(const void *source) {
    const int8_t *bytes = source;
    return EACH_LANE(Ints, pack_halves(bytes[2 * i], bytes[2 * i + 1]));
}

// In each lane, the dot product of the two signed halves of `a` with those of `b`.
INLINE Ints dot_halves(Ints a, Ints b) { return low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b); }

// Each lane adds the dot product of its four unsigned bytes of `codes` with the four signed bytes of `inputs`.
INLINE Ints dot_bytes(Ints sums, Words codes, int32_t inputs) {
    for (int shift = 0; shift < 32; shift += 8) sums += (Ints)(codes >> shift & 255) * (int8_t)(inputs >> shift);
    return sums;
}

#include "dot32.h"
