// Integer weights times int8 inputs: which kernel a matrix takes, and how a panel is shared among its tiles.
#pragma once

#include "integer_kernel.h"

enum { INTEGER_PREFETCH_BYTES = 8192 };  // a super-block is not read in order, so this passes the end of the next
enum { NARROW_PREFETCH_BYTES = 2048 };   // AVX2's tiles of one or two rows do read it in order, and gain by a near one
enum { MIN_ROWS_TO_UNPACK = 12 };        // from here on, unpacking once costs less than unpacking in each tile

extern const IntegerKernel q2_k_kernel, q3_k_kernel, q4_k_kernel, q5_k_kernel, q6_k_kernel;
extern const IntegerKernel int4_kernel, int5_kernel, int6_kernel, unpacked_int6_kernel;
extern const IntegerKernel int8_table_kernel, int8_kernel, int8_by_16_kernel;

// A matrix takes the first that can run it.
static const IntegerKernel *const INTEGER_KERNELS[] = {
    &q2_k_kernel, &q3_k_kernel, &q4_k_kernel, &q5_k_kernel, &q6_k_kernel,
    &int4_kernel, &int5_kernel, &int6_kernel, &unpacked_int6_kernel,
    &int8_table_kernel, &int8_kernel, &int8_by_16_kernel,
};

INLINE int reads_as_stored(const IntegerKernel *kernel, const Matrix *w) {
    return w->levels ? kernel->source == TABLE && w->bits == 4 : kernel->source == w->bits;
}

static int can_run(const IntegerKernel *kernel, const Matrix *w) {
    if (kernel->group_size != w->group_size) return 0;
    if (kernel->source == 8) return 1;
    if (kernel->source == UNPACKED) return w->max_level < 64;
    if (!reads_as_stored(kernel, w)) return 0;
    if (kernel->scaling == BY_SCALES) return 1;
    if (!w->has_multipliers || w->scale_bytes != 2 || w->num_inputs % SUPER_BLOCK) return 0;
    return kernel->scaling == BY_MULTIPLIERS ? w->offset_bytes == 0 : w->offset_bytes == 2 && w->zero == 0;
}

static void choose_integer_kernel(Matrix *w) {
    w->kernel = 0;
    while (!can_run(INTEGER_KERNELS[w->kernel], w)) w->kernel++;
    w->has_8_bit_levels = IS_8_BIT(INTEGER_KERNELS[w->kernel]->source);
    w->has_input_multiples = INTEGER_KERNELS[w->kernel]->scaling != BY_SCALES;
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
            const InputPair *inputs = x[row].pairs + pair;
            float sums[2];
            UNROLL for (int i = 0; i < 2; i++) sums[i] = inputs->scales[i] * half_of(inputs->sums_in_halves, i);
            UNROLL for (int v = 0; v < PANEL / LANES; v++) {
                totals[v] = fused(offsets[pair][v].first, splat(sums[0]), totals[v]);
                totals[v] = fused(offsets[pair][v].second, splat(sums[1]), totals[v]);
            }
        }
        UNROLL for (int v = 0; v < PANEL / LANES; v++) VEC(out + v * LANES) += totals[v];
    }
}

// out[row, PANEL] += x[super-block, row] . panel
static void multiply_integers(const Matrix *w, const char *panel, const QuantisedInputs *x, int num_rows, float *out) {
    const IntegerKernel *kernel = INTEGER_KERNELS[w->kernel];
    int is_packed = kernel->source != UNPACKED && kernel->source != 8;
    int num_wide_tiles = kernel->wide_tile && num_rows >= MIN_ROWS_TO_UNPACK ? num_rows / MAX_TILE_ROWS : 0;
    int unpacks = !reads_as_stored(kernel, w) || num_wide_tiles;

    // The other rows are shared evenly among as few tiles as will hold them. The first `num_larger` have one more.
    int num_others = num_rows - num_wide_tiles * MAX_TILE_ROWS, num_tiles = CEIL_DIV(num_others, kernel->max_rows);
    int tile_rows = num_others / MAX(num_tiles, 1), num_larger = num_others % MAX(num_tiles, 1);
    int num_pairs = ROUND_UP(w->num_inputs, MAX_PAIR) >> __builtin_ctzl(2 * w->group_size);
    int ahead_stride = CEIL_DIV((int)w->panel_bytes, (num_wide_tiles + num_tiles) * num_pairs * (PANEL / LANES));
    int is_narrow = num_rows <= 2 && tile_vecs(kernel->source, num_rows) == MAX_TILE_VECS;
    long prefetch_bytes = is_narrow ? NARROW_PREFETCH_BYTES : INTEGER_PREFETCH_BYTES;

    _Alignas(CACHE_LINE) char unpacked[SUPER_BLOCK * PANEL];
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK, x += num_rows) {
        SuperBlock b = super_block_at(w, panel, first);
        TileWeights weights = {w, &b, unpacked, panel + prefetch_bytes, ahead_stride};
        if (unpacks) unpack_levels(w, &b, unpacked);
        int row = 0;
        for (int tile = 0; tile < num_wide_tiles; tile++, row += MAX_TILE_ROWS)
            kernel->wide_tile(&weights, x + row, out + row * PANEL);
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
