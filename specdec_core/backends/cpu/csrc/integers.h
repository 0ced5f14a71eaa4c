// Integer weights times int8 inputs: which tiles are compiled, and how a panel is shared among them.
#pragma once

#include "integer_tile.h"

enum { INTEGER_PREFETCH_BYTES = 8192 };  // a super-block is not read in order, so this passes the end of the next
enum { MIN_ROWS_TO_UNPACK = 13 };        // from here on, unpacking once costs less than unpacking in each tile

// The formats that have tiles of their own: name, source, group size, scaling. Any other is unpacked first, and takes
// one of the last three.
#define EACH_KERNEL(DO)                         \
    DO(q2_k, 2, 16, BY_MULTIPLIERS_WITH_OFFSETS) \
    DO(q3_k, 3, 16, BY_MULTIPLIERS)              \
    DO(q4_k, 4, 32, BY_MULTIPLIERS_WITH_OFFSETS) \
    DO(q5_k, 5, 32, BY_MULTIPLIERS_WITH_OFFSETS) \
    DO(q6_k, 6, 16, BY_MULTIPLIERS)              \
    DO(int4, 4, 32, BY_SCALES)                   \
    DO(int5, 5, 32, BY_SCALES)                   \
    DO(int6, 6, 32, BY_SCALES)                   \
    DO(table, TABLE, 32, BY_SCALES)              \
    DO(unpacked, UNPACKED, 32, BY_SCALES)        \
    DO(int8, 8, 32, BY_SCALES)                   \
    DO(int8_by_16, 8, 16, BY_SCALES)

#define MAX_ROWS(source) MIN(MAX_TILE_ROWS, MAX_SUM_REGISTERS / MIN_TILE_VECS / SUM_REGISTERS(IS_8_BIT(source)))

// Few rows take more outputs at once, so that each input is loaded less often and enough sums are independent.
INLINE int tile_vecs(int source, int num_rows) {
    int has_room = 2 * num_rows * SUM_REGISTERS(IS_8_BIT(source)) < MAX_SUM_REGISTERS;
    return has_room ? 2 : MIN_TILE_VECS;
}

typedef void IntegerTile(TileWeights *t, const QuantisedInputs *x, float *out);

#define DEFINE_TILE(function, source, group_size, scaling, num_rows, is_wide)                        \
    static void function(TileWeights *t, const QuantisedInputs *x, float *out) {                     \
        TileShape shape = {source, group_size, scaling, num_rows, tile_vecs(source, num_rows), is_wide}; \
        if (num_rows <= MAX_ROWS(source)) multiply_integer_tile(t, x, out, shape);                   \
    }
#define DEFINE_TILES(name, source, group_size, scaling)     \
    DEFINE_TILE(name##_1, source, group_size, scaling, 1, 0) \
    DEFINE_TILE(name##_2, source, group_size, scaling, 2, 0) \
    DEFINE_TILE(name##_3, source, group_size, scaling, 3, 0) \
    DEFINE_TILE(name##_4, source, group_size, scaling, 4, 0) \
    DEFINE_TILE(name##_5, source, group_size, scaling, 5, 0) \
    DEFINE_TILE(name##_6, source, group_size, scaling, 6, 0) \
    DEFINE_TILE(name##_wide, UNPACKED, group_size, scaling, MAX_TILE_ROWS, 1)
EACH_KERNEL(DEFINE_TILES)

typedef struct {
    int source, group_size;
    Scaling scaling;
    IntegerTile *tiles[MAX_TILE_ROWS];  // by their rows, from 1
    IntegerTile *wide_tile;  // for unpacked levels, or NULL where a wide batch gains nothing by those
} IntegerKernel;

#define LIST_KERNEL(name, source, group_size, scaling) \
    {source, group_size, scaling, {name##_1, name##_2, name##_3, name##_4, name##_5, name##_6}, UNPACKS_AHEAD && !IS_8_BIT(source) ? name##_wide : NULL},
static const IntegerKernel INTEGER_KERNELS[] = {EACH_KERNEL(LIST_KERNEL)};

INLINE int reads_as_stored(const IntegerKernel *kernel, const Matrix *w) {
    return w->levels ? kernel->source == TABLE && w->bits == 4 : kernel->source == w->bits;
}

static int can_run(const IntegerKernel *kernel, const Matrix *w) {
    if (kernel->group_size != w->group_size) return 0;
    if (kernel->source == 8) return 1;
    if (kernel->source == UNPACKED) return !w->levels && w->bits < 8;
    if (!reads_as_stored(kernel, w)) return 0;
    if (kernel->scaling == BY_SCALES) return 1;
    if (kernel->scaling == BY_MULTIPLIERS) return w->has_multipliers && !w->offset_bytes;
    return w->has_multipliers && w->offset_bytes && w->zero == 0;
}

static void choose_integer_kernel(Matrix *w) {
    for (w->kernel = 0; !can_run(INTEGER_KERNELS + w->kernel, w);) w->kernel++;
    w->has_8_bit_levels = IS_8_BIT(INTEGER_KERNELS[w->kernel].source);
}

// out[row, PANEL] += each group's offset times the sum of its inputs.
static void add_offsets(const Matrix *w, const SuperBlock *b, const QuantisedInputs *x, long num_rows, float *out) {
    PairFloats offsets[SUPER_BLOCK / CHUNK][PANEL / LANES];
    long num_pairs = b->num_inputs >> __builtin_ctzl(2 * w->group_size);
    for (long pair = 0; pair < num_pairs; pair++)
        for (int v = 0; v < PANEL / LANES; v++)
            offsets[pair][v] = read_pair(w, b->offsets, w->offset_bytes, b->offset_multipliers, pair, v * LANES);
    for (long row = 0; row < num_rows; row++, out += PANEL) {
        Vec totals[PANEL / LANES] = {0};
        for (long pair = 0; pair < num_pairs; pair++) {
            const float *sums = x[row].pairs[pair].sums;
            UNROLL for (int v = 0; v < PANEL / LANES; v++)
                totals[v] = fused(offsets[pair][v].second, splat(sums[1]), fused(offsets[pair][v].first, splat(sums[0]), totals[v]));
        }
        UNROLL for (int v = 0; v < PANEL / LANES; v++) VEC(out + v * LANES) += totals[v];
    }
}

// out[row, PANEL] += x[super-block, row] . panel
static void multiply_integers(const Matrix *w, const char *panel, const QuantisedInputs *x, int num_rows, float *out) {
    const IntegerKernel *kernel = INTEGER_KERNELS + w->kernel;
    int is_packed = kernel->source != UNPACKED && kernel->source != 8;
    int num_wide_tiles = kernel->wide_tile && num_rows >= MIN_ROWS_TO_UNPACK ? num_rows / MAX_TILE_ROWS : 0;
    int unpacks = !reads_as_stored(kernel, w) || num_wide_tiles;

    // The other rows are shared evenly among as few tiles as will hold them. The first `num_larger` have one more.
    int num_others = num_rows - num_wide_tiles * MAX_TILE_ROWS, num_tiles = CEIL_DIV(num_others, MAX_ROWS(kernel->source));
    int tile_rows = num_others / MAX(num_tiles, 1), num_larger = num_others % MAX(num_tiles, 1);
    int num_pairs = ROUND_UP(w->num_inputs, MAX_PAIR) >> __builtin_ctzl(2 * w->group_size);
    int ahead_stride = CEIL_DIV((int)w->panel_bytes, (num_wide_tiles + num_tiles) * num_pairs * (PANEL / LANES));

    _Alignas(CACHE_LINE) char unpacked[SUPER_BLOCK * PANEL];
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK, x += num_rows) {
        SuperBlock b = super_block_at(w, panel, first);
        TileWeights weights = {w, &b, unpacked, panel + INTEGER_PREFETCH_BYTES, ahead_stride};
        if (unpacks) unpack_levels(w, &b, unpacked);
        int row = 0;
        for (int tile = 0; tile < num_wide_tiles; tile++, row += MAX_TILE_ROWS) kernel->wide_tile(&weights, x + row, out + row * PANEL);
        if (is_packed || !unpacks) weights.codes = b.codes;
        for (int tile = 0; tile < num_tiles; tile++) {
            int count = tile < num_larger ? tile_rows + 1 : tile_rows;
            kernel->tiles[count - 1](&weights, x + row, out + row * PANEL);
            row += count;
        }
        if (w->offset_bytes && kernel->scaling == BY_SCALES) add_offsets(w, &b, x, num_rows, out);
        panel = b.end;
    }
}
