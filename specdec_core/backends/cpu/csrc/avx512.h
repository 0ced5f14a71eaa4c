// AVX-512, with VNNI and BF16 where the processor has them. portable.h says what each function does.
#pragma once

#include <immintrin.h>

enum { TILE_ROWS = 12, MIN_TILE_VECS = 2, MAX_SUM_REGISTERS = 24, BYTE_BIAS = 0 };

#define KEEP_IN_ORDER(vector) __asm__ volatile("" : "+v"(vector))

INLINE void spin_pause(void) { _mm_pause(); }
INLINE int all_lanes(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) == 0xffff; }
INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec widen_float16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }

INLINE Vec widen_bfloat16(const void *source) {
    return (Vec)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16);
}

INLINE Vec widen_int8(const void *source) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(source))); }
INLINE uint16_t narrow_float16(float x) { return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(x), 0)); }

INLINE Vec widen_fp8(const void *source) {
    __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16((short)0xbf80)));
}

INLINE Words look_up(const uint8_t *table, Words codes) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)codes);
}

INLINE Ints widen_byte_pairs(const void *source) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(source)); }
INLINE Ints dot_halves(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#ifdef __AVX512VNNI__
#define INSTRUCTION_SET_NAME "AVX-512 VNNI"
INLINE Ints dot_bytes(Ints sums, Words codes, int32_t inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(inputs));
}
#include "dot32.h"
#else
#define INSTRUCTION_SET_NAME "AVX-512"
INLINE Ints multiply_byte_pairs(Words codes, int32_t inputs) {
    return (Ints)_mm512_maddubs_epi16((__m512i)codes, _mm512_set1_epi32(inputs));
}
#include "dot16.h"
#endif

#ifdef __AVX512BF16__
// sums + the dot product of each lane's two bfloat16 weights with the two of x.
#define DOT_BFLOAT16(sums, weights, x) _mm512_dpbf16_ps(sums, (__m512bh)(weights), (__m512bh)_mm512_set1_epi32(x))
#endif
