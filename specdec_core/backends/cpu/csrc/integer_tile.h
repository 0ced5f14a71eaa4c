// The inner loop of every integer product: a tile of rows and outputs, over one super-block.
//
// The tile keeps its sums in registers, and each code is unpacked once for all its rows. A pair of groups is summed in
// integers, with the file's own multipliers where it has them, and only then in floats. Integer sums are exact, and
// the float steps are the same in a tile of any shape, so a row's result does not depend on the width.
#pragma once

#include "integer_inputs.h"

enum { MAX_TILE_ROWS = 6, MAX_TILE_VECS = 4 };

// Where a tile gets its levels. A number from 2 to 8 stands for packed codes of that many bits.
enum {
    UNPACKED = 0,  // levels of under 8 bits, a byte each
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
    SuperBlock block;
    const char *ahead;  // later weights are prefetched bit by bit, so that memory and arithmetic overlap
    long ahead_stride;  // for each pair and vector of outputs
} TileWeights;

typedef Vec TileFloats[MAX_TILE_ROWS][MAX_TILE_VECS];
typedef PairSums TileSums[MAX_TILE_ROWS][MAX_TILE_VECS];

#define FOR_ROWS UNROLL for (int row = 0; row < shape.num_rows; row++)
#define FOR_VECS UNROLL for (int v = 0; v < shape.num_vecs; v++)

// sums = the dot products of one pair of groups.
INLINE void sum_pair(TileSums sums, const char *codes, const uint8_t *levels, const QuantisedInputs *x, long pair,
                     TileShape shape) {
    int bits = stored_bits(shape.source), num_steps = shape.group_size / 2;
    FOR_ROWS {
        const int32_t *starts = x[row].pairs[pair].starts;
        FOR_VECS sums[row][v] = shape.scaling == BY_MULTIPLIERS_WITH_OFFSETS ? (PairSums){0} : (PairSums){splat_int(starts[0]), splat_int(starts[1])};
    }
    UNROLL for (int step = 0; step < num_steps; step++) {
        Words weights[MAX_TILE_VECS];
        FOR_VECS {
            weights[v] = read_codes(codes + step / STEPS * bits * WORD_STRIDE + v * sizeof(Words), bits, step % STEPS);
            if (shape.source == TABLE) weights[v] = look_up(levels, weights[v]);
        }
        FOR_ROWS {
            int32_t inputs = x[row].steps[pair * num_steps + step];
            FOR_VECS sums[row][v] = accumulate(sums[row][v], weights[v], inputs, step, IS_8_BIT(shape.source));
        }
    }
}

// One instruction applies both groups' multipliers. `totals` and `offsets` are in units of the super-block's scale.
INLINE void add_by_multipliers(TileFloats totals, TileSums sums, const SuperBlock *b, const Vec *offsets,
                               const QuantisedInputs *x, long pair, long column, TileShape shape) {
    FOR_VECS {
        Ints multipliers = read_multipliers(b->multipliers, pair, column + v * LANES), offset_multipliers;
        if (shape.scaling == BY_MULTIPLIERS_WITH_OFFSETS)
            offset_multipliers = read_multipliers(b->offset_multipliers, pair, column + v * LANES);
        FOR_ROWS {
            const InputPair *inputs = x[row].pairs + pair;
            Vec product = to_floats(dot_halves(sums_in_halves(sums[row][v]), multipliers));
            if (shape.scaling == BY_MULTIPLIERS_WITH_OFFSETS)
                product = fused(to_floats(dot_halves(splat_int(inputs->sums_in_halves), offset_multipliers)), offsets[v], product);
            totals[row][v] = fused(product, splat(inputs->scale), totals[row][v]);
            KEEP_IN_ORDER(totals[row][v]);
        }
    }
}

INLINE void add_by_scales(TileFloats totals, TileSums sums, const Matrix *w, const SuperBlock *b,
                          const QuantisedInputs *x, long pair, long column, TileShape shape) {
    FOR_VECS {
        PairFloats scales = read_pair(w, b->scales, w->scale_bytes, b->multipliers, pair, column + v * LANES);
        FOR_ROWS {
            PairSums groups = sums_by_group(sums[row][v], IS_8_BIT(shape.source));
            Vec product = fused(to_floats(groups.second), scales.second, to_floats(groups.first) * scales.first);
            totals[row][v] = fused(product, splat(x[row].pairs[pair].scale), totals[row][v]);
            KEEP_IN_ORDER(totals[row][v]);
        }
    }
}

// out[row, PANEL] += x[row] . the super-block. BY_SCALES leaves any offsets to the caller.
INLINE void multiply_integer_tile(TileWeights *t, const QuantisedInputs *x, float *out, TileShape shape) {
    const Matrix *w = t->w;
    const SuperBlock *b = &t->block;
    const char *ahead = t->ahead;
    long pair_bytes = 2 * shape.group_size / CHUNK * stored_bits(shape.source) * WORD_STRIDE;
    long num_pairs = (uint64_t)b->num_inputs / (2 * shape.group_size);
    long strip_bytes = pair_bytes * shape.num_vecs * LANES / PANEL * 5 / 4;  // a quarter more, for the scales
    long lines_ahead = CEIL_DIV(shape.is_wide ? strip_bytes / 8 : strip_bytes, CACHE_LINE);
    NO_UNROLL for (long column = 0; column < PANEL; column += shape.num_vecs * LANES) {
        TileFloats totals;
        Vec scales[MAX_TILE_VECS], offsets[MAX_TILE_VECS];
        FOR_VECS {
            FOR_ROWS totals[row][v] = splat(0);
            if (shape.scaling == BY_SCALES) scales[v] = splat(1);
            else scales[v] = widen_float16(b->scales + 2 * (column + v * LANES));
            if (shape.scaling == BY_MULTIPLIERS_WITH_OFFSETS) {
                scales[v] = blend(scales[v] == 0, splat(0x1p-60f), scales[v]);  // as good as 0, and it can be divided by
                offsets[v] = widen_float16(b->offsets + 2 * (column + v * LANES)) / scales[v];
            }
        }
        long pair = 0;
        NO_UNROLL do {
            UNROLL for (long line = 0; line < lines_ahead; line++) __builtin_prefetch(ahead + line * CACHE_LINE);
            ahead += t->ahead_stride * shape.num_vecs;
            TileSums sums;
            sum_pair(sums, b->codes + pair * pair_bytes + 4 * column, w->levels, x, pair, shape);
            if (shape.scaling == BY_SCALES) add_by_scales(totals, sums, w, b, x, pair, column, shape);
            else add_by_multipliers(totals, sums, b, offsets, x, pair, column, shape);
        } while (++pair < num_pairs);
        FOR_ROWS FOR_VECS {
            float *total = out + row * PANEL + column + v * LANES;
            VEC(total) = fused(totals[row][v], scales[v], VEC(total));
        }
    }
    t->ahead = ahead;
}
