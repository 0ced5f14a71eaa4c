// AVX2, with AVX-VNNI where the processor has it. portable.h says what each function does.
#pragma once

#include <immintrin.h>

enum { TILE_ROWS = 6, CODE_VECS = 1, BYTE_BIAS = 0 };

INLINE void spin_pause(void) { _mm_pause(); }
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

#ifdef __AVXVNNI__
#define INSTRUCTION_SET_NAME "AVX2 VNNI"
#define DOT_BYTES(sums, codes, x) \
    (Ints) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(codes), _mm256_set1_epi32(x))
#else
#define INSTRUCTION_SET_NAME "AVX2"
#define MULTIPLY_PAIRS(codes, x) _mm256_maddubs_epi16((__m256i)(codes), _mm256_set1_epi32(x))
#define WIDEN_PAIRS(pairs, factor) _mm256_madd_epi16((__m256i)(pairs), _mm256_set1_epi16(factor))
#endif
#include "x86_dot.h"
