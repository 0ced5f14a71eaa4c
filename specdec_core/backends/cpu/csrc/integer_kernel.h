// A kernel is the tiles of one format, compiled for each number of rows. The kernels_*.c files define them, so that
// they compile side by side.
#pragma once

#include "integer_tile.h"

typedef void IntegerTile(TileWeights *weights, const QuantisedInputs *x, float *out);

typedef struct {
    int source, group_size;
    Scaling scaling;
    int max_rows;
    IntegerTile *tiles[MAX_TILE_ROWS];  // by their rows, from 1
    IntegerTile *wide_tile;             // MAX_TILE_ROWS rows of unpacked levels; NULL where unpacking gains nothing
} IntegerKernel;

#define MAX_ROWS(source) MIN(MAX_TILE_ROWS, MAX_SUM_REGISTERS / MIN_TILE_VECS / SUM_REGISTERS(IS_8_BIT(source)))

// A tile takes two vectors of outputs if their sums fit in the registers, so that each input is loaded half as often.
// The narrowest take the whole panel, and so read their weights in order.
INLINE int tile_vecs(int source, int num_rows) {
    int registers_per_vec = num_rows * SUM_REGISTERS(IS_8_BIT(source));
    int num_spare = source == UNPACKED ? 0 : 1;  // for the mask that unpacks codes
    if (PANEL == MAX_TILE_VECS * LANES && MAX_TILE_VECS * registers_per_vec < MAX_SUM_REGISTERS) return MAX_TILE_VECS;
    return 2 * registers_per_vec + num_spare <= MAX_SUM_REGISTERS ? 2 : MIN_TILE_VECS;
}

#define DEFINE_TILE(function, source, group_size, scaling, num_rows, is_wide)                            \
    static void function(TileWeights *weights, const QuantisedInputs *x, float *out) {                   \
        TileShape shape = {source, group_size, scaling, num_rows, tile_vecs(source, num_rows), is_wide}; \
        if (num_rows <= MAX_ROWS(source)) multiply_integer_tile(weights, x, out, shape);                 \
    }

#define DEFINE_KERNEL(name, source, group_size, scaling)                      \
    DEFINE_TILE(name##_1, source, group_size, scaling, 1, 0)                  \
    DEFINE_TILE(name##_2, source, group_size, scaling, 2, 0)                  \
    DEFINE_TILE(name##_3, source, group_size, scaling, 3, 0)                  \
    DEFINE_TILE(name##_4, source, group_size, scaling, 4, 0)                  \
    DEFINE_TILE(name##_5, source, group_size, scaling, 5, 0)                  \
    DEFINE_TILE(name##_6, source, group_size, scaling, 6, 0)                  \
    DEFINE_TILE(name##_wide, UNPACKED, group_size, scaling, MAX_TILE_ROWS, 1) \
    const IntegerKernel name = {                                              \
        source, group_size, scaling, MAX_ROWS(source),                        \
        {name##_1, name##_2, name##_3, name##_4, name##_5, name##_6},         \
        UNPACKS_AHEAD && !IS_8_BIT(source) ? name##_wide : NULL,              \
    };
