// The inner loop of every integer product: a tile of rows and outputs, over one super-block.
//
// The tile keeps its sums in registers, and each code is unpacked once for all its rows. Integer sums are exact, and
// the float steps are the same in a tile of any shape, so a row's result does not depend on the width.
#pragma once

#include "integer_inputs.h"

enum { MAX_TILE_ROWS = 6, MAX_TILE_VECS = 4 };

// Where a tile gets its levels. A number from 2 to 8 stands for packed codes of that many bits.
enum {
    UNPACKED = 0,  // levels of up to 6 bits, a byte each
    TABLE = 1,     // 4-bit codes that index a table of 8-bit levels
};

// How a pair's integer sums become floats.
typedef enum {
    BY_SCALES,                   // each group has a float
    BY_MULTIPLIERS,              // each has an integer, and the super-block a float
    BY_MULTIPLIERS_WITH_OFFSETS  // and so do the offsets; the zero is 0
} Scaling;

// What a tile is compiled for: all of these are constants.
typedef struct {
    int source, group_size;
    Scaling scaling;
    int num_rows, num_vecs;
    int is_wide;  // many tiles share the super-block, so each has little to prefetch
} TileShape;

INLINE int stored_bits(int source) { return source == UNPACKED ? 8 : source == TABLE ? 4 : source; }
#define IS_8_BIT(source) ((source) == 8 || (source) == TABLE)

typedef struct {
    const Matrix *w;
    const SuperBlock *block;
    const char *codes;  // the block's, or its unpacked levels
    const char *ahead;  // later weights are prefetched bit by bit, so that memory and arithmetic overlap
    long ahead_stride;  // for each pair and vector of outputs
} TileWeights;

typedef PairSums TileSums[MAX_TILE_ROWS][MAX_TILE_VECS];

#define FOR_ROWS UNROLL for (int row = 0; row < shape.num_rows; row++)
#define FOR_VECS UNROLL for (int v = 0; v < shape.num_vecs; v++)

// Where a tile is in its super-block.
typedef struct {
    TileWeights *weights;
    const QuantisedInputs *x;
    long column;
    const char *ahead;
} TileCursor;

// sums = the dot products of one pair of groups.
INLINE void sum_pair(TileSums sums, TileCursor *at, long pair, TileShape shape) {
    int bits = stored_bits(shape.source), num_steps = shape.group_size / 2;
    long pair_bytes = num_steps / STEPS * bits * WORD_STRIDE;
    long strip_bytes = pair_bytes * shape.num_vecs * LANES / PANEL * 5 / 4;  // a quarter more, for the scales
    long lines_ahead = CEIL_DIV(shape.is_wide ? strip_bytes / 8 : strip_bytes, CACHE_LINE);

    const char *codes = at->weights->codes + pair * pair_bytes + 4 * at->column;
    FOR_ROWS {
        const int32_t *starts = at->x[row].pairs[pair].starts;
        PairSums initial = {splat_int(starts[0]), splat_int(starts[1])};
        FOR_VECS sums[row][v] = shape.scaling == BY_MULTIPLIERS_WITH_OFFSETS ? (PairSums){0} : initial;
    }
    UNROLL for (int step = 0; step < num_steps; step++) {
        UNROLL for (long line = lines_ahead * step / num_steps; line < lines_ahead * (step + 1) / num_steps; line++)
            __builtin_prefetch(at->ahead + line * CACHE_LINE);
        Words levels[MAX_TILE_VECS];
        FOR_VECS {
            levels[v] = read_codes(codes + step / STEPS * bits * WORD_STRIDE + v * sizeof(Words), bits, step % STEPS);
            if (shape.source == TABLE) levels[v] = look_up(at->weights->w->levels, levels[v]);
        }
        FOR_ROWS {
            int32_t inputs = at->x[row].words[pair * num_steps + step];
            FOR_VECS sums[row][v] = accumulate(sums[row][v], levels[v], inputs, step, IS_8_BIT(shape.source));
        }
    }
    at->ahead += at->weights->ahead_stride * shape.num_vecs;
}

// A K-quant's super-block is summed in integers. One instruction applies the multipliers of both groups of a pair.
INLINE void multiply_by_multipliers(TileCursor *at, float *out, TileShape shape) {
    const SuperBlock *b = at->weights->block;
    int num_pairs = SUPER_BLOCK / 2 / shape.group_size;
    Ints totals[MAX_TILE_ROWS][MAX_TILE_VECS];
    FOR_ROWS FOR_VECS totals[row][v] = splat_int(0);
    NO_UNROLL for (long pair = 0; pair < num_pairs; pair++) {
        TileSums sums;
        sum_pair(sums, at, pair, shape);
        FOR_VECS {
            Shorts multipliers = (Shorts)read_multipliers(b->multipliers, pair, at->column + v * LANES);
            FOR_ROWS {
                Shorts multiples = (Shorts)splat_int(at->x[row].pairs[pair].multiples_in_halves);
                totals[row][v] += dot_halves(sums_in_halves(sums[row][v]), (Ints)(multipliers * multiples));
            }
        }
    }
    FOR_VECS {
        long column = at->column + v * LANES;
        Vec products[MAX_TILE_ROWS];
        FOR_ROWS products[row] = to_floats(totals[row][v]) * widen_float16(b->scales + 2 * column);
        if (shape.scaling == BY_MULTIPLIERS_WITH_OFFSETS) {
            Ints offsets[MAX_TILE_ROWS] = {0};
            UNROLL for (int pair = 0; pair < num_pairs; pair++) {
                Ints multipliers = read_multipliers(b->offset_multipliers, pair, column);
                FOR_ROWS {
                    offsets[row] += dot_halves(splat_int(at->x[row].pairs[pair].sums_in_halves), multipliers);
                    KEEP_IN_ORDER(offsets[row]);
                }
            }
            Vec offset = widen_float16(b->offsets + 2 * column);
            FOR_ROWS products[row] = fused(to_floats(offsets[row]), offset, products[row]);
        }
        FOR_ROWS {
            float *total = out + row * PANEL + column;
            VEC(total) = fused(products[row], splat(at->x[row].pairs->scales[0]), VEC(total));
        }
    }
}

// In any other format each group's sum becomes a float. Offsets are left to the caller.
INLINE void multiply_by_scales(TileCursor *at, float *out, TileShape shape) {
    const Matrix *w = at->weights->w;
    const SuperBlock *b = at->weights->block;
    Vec totals[MAX_TILE_ROWS][MAX_TILE_VECS];
    FOR_ROWS FOR_VECS totals[row][v] = VEC(out + row * PANEL + at->column + v * LANES);
    NO_UNROLL for (long pair = 0; pair * 2 * shape.group_size < b->num_inputs; pair++) {
        TileSums sums;
        sum_pair(sums, at, pair, shape);
        FOR_VECS {
            PairFloats scales = read_pair(w, b->scales, w->scale_bytes, b->multipliers, pair, at->column + v * LANES);
            FOR_ROWS {
                PairSums groups = sums_by_group(sums[row][v], IS_8_BIT(shape.source));
                const float *input_scales = at->x[row].pairs[pair].scales;
                Vec total = fused(to_floats(groups.first) * scales.first, splat(input_scales[0]), totals[row][v]);
                totals[row][v] = fused(to_floats(groups.second) * scales.second, splat(input_scales[1]), total);
            }
        }
    }
    FOR_ROWS FOR_VECS VEC(out + row * PANEL + at->column + v * LANES) = totals[row][v];
}

// out[row, PANEL] += x[row] . the super-block
INLINE void multiply_integer_tile(TileWeights *weights, const QuantisedInputs *x, float *out, TileShape shape) {
    TileCursor at = {weights, x, 0, weights->ahead};
    NO_UNROLL for (; at.column < PANEL; at.column += shape.num_vecs * LANES)
        if (shape.scaling == BY_SCALES) multiply_by_scales(&at, out, shape);
        else multiply_by_multipliers(&at, out, shape);
    weights->ahead = at.ahead;
}
