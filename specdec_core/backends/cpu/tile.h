// Vectors, number formats, and the one inner loop that every product here runs through.
//
// Each output is a sum taken in index order, whatever else is in the batch. So a token's logits are
// the same to the last bit at every width, and speculation cannot change the output even at a tie.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
// Left alone, GCC reorders the inner loop until it runs out of registers.
#define KEEP_IN_REGISTERS(a, b) __asm__ volatile("" : "+x"(a), "+x"(b))
#else
#define KEEP_IN_REGISTERS(a, b)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum { LANES = 8, PANEL = 2 * LANES, CACHE_LINE = 64 };
enum { TILE_ROWS = 6 };  // 12 sums, 2 weights, 1 input and 1 mask fill AVX2's 16 registers
typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 } Format;

typedef float Vec __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef struct __attribute__((may_alias)) { Vec low, high; } Strip;  // PANEL neighbouring columns of one row

#define VEC(address) (*(Vec *)(address))

INLINE Vec splat(float x) { return (Vec){x, x, x, x, x, x, x, x}; }
INLINE Vec pick(Ints mask, Vec yes, Vec no) { return (Vec)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE float sum_lanes(Vec v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven Taylor terms reach float32's precision.
INLINE Vec exp_lanes(Vec x) {
    Ints underflows = x < -80.0f;  // flushed to 0, since subnormal numbers are slow
    x = pick(x > 80.0f, splat(80.0f), x);
    Vec n = (x * 1.44269504f + 0x1.8p23f) - 0x1.8p23f;  // rounds to a whole number
    Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    Vec series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return pick(underflows, splat(0), series * (Vec)((__builtin_convertvector(n, Ints) + 127) << 23));
}

INLINE Vec widen_float16(const void *source) {
#if defined(__AVX2__) && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128(source));
#else
    Vec v;
    for (int i = 0; i < LANES; i++) v[i] = ((const _Float16 *)source)[i];
    return v;
#endif
}

// A bfloat16 strip pairs columns i and i + LANES in one word, so that a shift and a mask widen it.
INLINE Strip load_strip(const char *source, Format format) {
    if (format == FLOAT32) return (Strip){VEC(source), VEC(source + 32)};
    if (format == FLOAT16) return (Strip){widen_float16(source), widen_float16(source + 16)};
    Ints words = *(const Ints *)source;
    return (Strip){(Vec)(words << 16), (Vec)(words & -65536)};
}

// A [depth, PANEL] block of the right-hand matrix. Strides are in bytes.
typedef struct {
    const char *data;
    long depth, row_stride;
    const char *ahead;  // fetched meanwhile, so that memory and arithmetic overlap
    long ahead_stride;
} Panel;

// sums[row * num_panels + p] += x[row] . panel p. Few rows take several panels, to keep the adders busy.
// The counts and the format must be constants where this is called, so that the sums stay in registers.
INLINE void multiply_tile(Strip *sums, const float *x, long x_stride, int num_rows, Panel panel, int num_panels,
                          Format format) {
    long panel_stride = panel.depth * panel.row_stride;
    Vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLL for (int i = 0; i < num_rows * num_panels; i++) low[i] = sums[i].low, high[i] = sums[i].high;
    for (long k = 0; k < panel.depth; k++, panel.data += panel.row_stride, panel.ahead += panel.ahead_stride) {
        UNROLL for (int p = 0; p < num_panels; p++) {
            __builtin_prefetch(panel.ahead + p * panel_stride, 0, 2);
            Strip weights = load_strip(panel.data + p * panel_stride, format);
            UNROLL for (int row = 0; row < num_rows; row++) {
                int i = row * num_panels + p;
                low[i] += x[row * x_stride + k] * weights.low;
                high[i] += x[row * x_stride + k] * weights.high;
                KEEP_IN_REGISTERS(low[i], high[i]);
            }
        }
    }
    UNROLL for (int i = 0; i < num_rows * num_panels; i++) sums[i] = (Strip){low[i], high[i]};
}

// One panel against 1 to TILE_ROWS rows.
INLINE void multiply_rows(Strip *sums, const float *x, long x_stride, int num_rows, Panel panel, Format format) {
    switch (num_rows) {
        case 1: multiply_tile(sums, x, x_stride, 1, panel, 1, format); break;
        case 2: multiply_tile(sums, x, x_stride, 2, panel, 1, format); break;
        case 3: multiply_tile(sums, x, x_stride, 3, panel, 1, format); break;
        case 4: multiply_tile(sums, x, x_stride, 4, panel, 1, format); break;
        case 5: multiply_tile(sums, x, x_stride, 5, panel, 1, format); break;
        default: multiply_tile(sums, x, x_stride, 6, panel, 1, format);
    }
}
