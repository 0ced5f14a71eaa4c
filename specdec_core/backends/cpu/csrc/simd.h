// SIMD vectors, and the few operations that each instruction set has its own version of.
//
// A row's results are the same bits at any width, beside any neighbours and on any number of threads, because every
// sum is taken in one fixed order. The compiler may not reorder or fuse: a fused multiply-add is written `fused`.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
// Given a count, clang would unroll before inlining has made the bounds known.
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#if defined(__AVX512BW__)
#define LANES 16
#define INSTRUCTION_SET "avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define INSTRUCTION_SET "avx2.h"
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define LANES 4
#define INSTRUCTION_SET "neon.h"
#else
#define LANES 4
#define INSTRUCTION_SET "portable.h"
#endif

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));  // often four bytes a lane
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

typedef struct { Ints first, second; } PairSums;  // the running dot products of two groups of inputs

#define VEC(address) (*(Vec *)(address))
#define WORDS(address) (*(Words *)(address))

enum { CACHE_LINE = 64 };

INLINE Vec splat(float x) { return x - (Vec){0}; }
INLINE Ints splat_int(int32_t x) { return x + (Ints){0}; }
INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }
INLINE Vec blend(Ints mask, Vec yes, Vec no) { return (Vec)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Vec min_lanes(Vec x, Vec limit) { return blend(x > limit, limit, x); }  // these two keep a NaN of x
INLINE Vec max_lanes(Vec x, Vec limit) { return blend(x < limit, limit, x); }
INLINE uint32_t bits_of(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
INLINE float from_bits(uint32_t x) { return (union { float f; uint32_t u; }){.u = x}.f; }
INLINE int32_t pack_halves(int32_t low, int32_t high) { return (low & 0xffff) | (uint32_t)high << 16; }
INLINE Ints low_halves(Ints x) { return (Ints)((Words)x << 16) >> 16; }
INLINE Ints high_halves(Ints x) { return x >> 16; }

// Every instruction set defines the same names. portable.h says in plain C what they do.
#include INSTRUCTION_SET

INLINE uint16_t narrow_bfloat16(float x) {  // to the nearest, ties to even
    return (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

// Adds the two halves of the vector again and again.
INLINE float sum_lanes(Vec v) {
    typedef float Quad __attribute__((vector_size(16)));
    union { Vec whole; Quad quads[LANES / 4]; } u = {v};
    UNROLL for (int half = LANES / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) u.quads[i] += u.quads[i + half];
    return (u.quads[0][0] + u.quads[0][2]) + (u.quads[0][1] + u.quads[0][3]);
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven Taylor terms reach float32's precision.
INLINE Vec exp_lanes(Vec x) {
    Ints underflows = x < -80.0f;  // flushed to 0, since subnormal numbers are slow
    x = min_lanes(x, splat(80.0f));
    Vec n = fused(x, splat(1.44269504f), splat(0x1.8p23f)) - 0x1.8p23f;  // rounds to a whole number
    Vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    Vec series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, r, splat(terms[i]));
    return blend(underflows, splat(0), series * (Vec)((__builtin_convertvector(n, Ints) + 127) << 23));
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp_lanes(-x)); }
INLINE Vec silu(Vec x) { return x / (1.0f + exp_lanes(-x)); }
INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

// Scratch that starts on a cache line. It is small beside the weights, so running out is not worth surviving.
static void *allocate(long num_bytes) {
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, MAX(num_bytes, 1))) abort();
    return memory;
}

INLINE float *allocate_floats(long count) { return allocate(count * sizeof(float)); }
