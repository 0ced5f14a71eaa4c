// AVX2, with AVX-VNNI where the processor has it. portable.h says what each function does.
#pragma once

#include <immintrin.h>

enum { TILE_ROWS = 6, MIN_TILE_VECS = 1, MAX_SUM_REGISTERS = 12, BYTE_BIAS = 0 };

#define KEEP_IN_ORDER(vector) __asm__ volatile("" : "+x"(vector))

INLINE void spin_pause(void) { _mm_pause(); }
INLINE int all_lanes(Ints mask) { return _mm256_movemask_ps((__m256)mask) == 0xff; }
INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec widen_float16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }

INLINE Vec widen_bfloat16(const void *source) {
    return (Vec)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16);
}

INLINE Vec widen_int8(const void *source) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source))); }
INLINE uint16_t narrow_float16(float x) { return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(x), 0)); }

INLINE Vec widen_fp8(const void *source) {
    __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(moved, _mm_set1_epi16((short)0xbf80)));
}

INLINE Words look_up(const uint8_t *table, Words codes) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (Words)_mm256_shuffle_epi8(twice, (__m256i)codes);
}

INLINE Ints widen_byte_pairs(const void *source) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(source)); }
INLINE Ints dot_halves(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#ifdef __AVXVNNI__
#define INSTRUCTION_SET_NAME "AVX2 VNNI"
INLINE Ints dot_bytes(Ints sums, Words codes, int32_t inputs) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, _mm256_set1_epi32(inputs));
}
#include "dot32.h"
#else
#define INSTRUCTION_SET_NAME "AVX2"
INLINE Ints multiply_byte_pairs(Words codes, int32_t inputs) {
    return (Ints)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(inputs));
}
#include "dot16.h"
#endif
