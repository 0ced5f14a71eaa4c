// The one inner loop of every floating-point product, in linear layers and in attention alike.
// Numbers stay narrow in memory and are widened in registers, and each output is a sum in index order.
#pragma once

#include "simd.h"

// As in structs.py.
typedef enum {
    FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FP8, INTEGER,
    PAIRS,          // bfloat16, two neighbouring inputs in each word
    ROUNDED_PAIRS,  // the same, times an x that is rounded to bfloat16 too
} Format;

typedef struct { Vec low, high; } Sums;  // of one row

// Two vectors' worth of columns of the right-hand matrix. Strides are in bytes.
typedef struct {
    const char *low, *high;
    long depth, stride;  // steps, which take two inputs each in the paired formats
    const char *ahead;   // fetched meanwhile, so that memory and arithmetic overlap
    long ahead_stride;
    long second_ahead;  // from `ahead` to what is fetched beside it, where a step reads two cache lines or two pages
} Columns;

INLINE Vec widen(const char *source, Format format, int half) {
    switch (format) {
        case FLOAT16: return widen_float16(source);
        case FP8: return widen_fp8(source);
        case PAIRS: return (Vec)(WORDS(source) << (half ? 0 : 16) & 0xffff0000);
        default: return VEC(source);
    }
}

INLINE Vec add_product(Vec sums, Vec weights, float x, Format format) {
#ifdef DOT_BFLOAT16
    if (format == ROUNDED_PAIRS) return DOT_BFLOAT16(sums, weights, bits_of(x));
#endif
    return fused(weights, splat(x), sums);
}

// sums[row] += x[row] . columns. The row count and the format are constants here, so the sums stay in registers.
INLINE void multiply_rows(Sums *sums, const float *x, long x_stride, int num_rows, Columns c, Format format) {
    Vec low[TILE_ROWS], high[TILE_ROWS];
    UNROLL for (int row = 0; row < num_rows; row++) low[row] = sums[row].low, high[row] = sums[row].high;
    for (long step = 0; step < c.depth; step++, c.low += c.stride, c.high += c.stride, c.ahead += c.ahead_stride) {
        __builtin_prefetch(c.ahead);
        if (LANES == 16 && format != FP8) __builtin_prefetch(c.ahead + c.second_ahead);
        UNROLL for (int half = 0; half < (format == PAIRS ? 2 : 1); half++, x++) {
            Vec low_weights = widen(c.low, format, half), high_weights = widen(c.high, format, half);
            UNROLL for (int row = 0; row < num_rows; row++) {
                low[row] = add_product(low[row], low_weights, x[row * x_stride], format);
                high[row] = add_product(high[row], high_weights, x[row * x_stride], format);
                if (LANES == 8) {  // with only 16 registers
                    KEEP_IN_ORDER(low[row]);
                    KEEP_IN_ORDER(high[row]);
                }
            }
        }
    }
    UNROLL for (int row = 0; row < num_rows; row++) sums[row] = (Sums){low[row], high[row]};
}

#define ROWS_CASE(n, format) \
    case n: if (n <= TILE_ROWS) multiply_rows(sums, x, x_stride, MIN(n, TILE_ROWS), *columns, format); return;
#define FORMAT_CASE(format)                                                                  \
    case format: switch (num_rows) {                                                         \
        ROWS_CASE(1, format) ROWS_CASE(2, format) ROWS_CASE(3, format) ROWS_CASE(4, format)    \
        ROWS_CASE(5, format) ROWS_CASE(6, format) ROWS_CASE(7, format) ROWS_CASE(8, format)    \
        ROWS_CASE(9, format) ROWS_CASE(10, format) ROWS_CASE(11, format) ROWS_CASE(12, format) \
    } return;

// 1 to TILE_ROWS rows.
__attribute__((noinline)) static void multiply_tile(Sums *sums, const float *x, long x_stride, int num_rows,
                                                    const Columns *columns, Format format) {
    switch (format) {
        FORMAT_CASE(FLOAT32) FORMAT_CASE(FLOAT16) FORMAT_CASE(FP8) FORMAT_CASE(PAIRS)
#ifdef DOT_BFLOAT16
        FORMAT_CASE(ROUNDED_PAIRS)
#endif
        default: abort();
    }
}
