// Any processor, in plain C. This is also the definition that the other instruction sets follow.
#pragma once

#define INSTRUCTION_SET_NAME "portable"

enum { TILE_ROWS = 4 };  // rows whose sums, two vectors each, fit in the registers
enum { CODE_VECS = 1 };  // vectors of outputs whose codes, eight vectors each, fit in the registers
enum { BYTE_BIAS = 0 };  // `dot` counts each code of 8 bits as this much less

INLINE void spin_pause(void) {}  // one turn of a busy wait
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

// In each step, each lane adds its four unsigned codes of `bits` bits times the four signed bytes of x[step].
INLINE Ints dot(Ints sums, const Words *codes, const int32_t *x, int num_steps, int bits) {
    for (int step = 0; step < num_steps; step++)
        for (int shift = 0; shift < 32; shift += 8)
            sums += (Ints)(codes[step] >> shift & 255) * (int8_t)(x[step] >> shift);
    return sums;
}
