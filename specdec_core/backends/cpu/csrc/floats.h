// Floating-point weights, kept in the checkpoint's precision, times float32 inputs.
#pragma once

#include "matrix.h"

INLINE int is_paired(const Matrix *w) { return w->format >= PAIRS; }
INLINE long lane_bytes(const Matrix *w) { return w->format == FP8 ? 1 : w->format == FLOAT16 ? 2 : 4; }

// Rows a power of two apart would all fall into one set of the cache.
INLINE long staged_stride(const Matrix *w) { return (CEIL_DIV(w->num_inputs, 16) | 1) * 16; }

INLINE Format tile_format(const Matrix *w) {
#ifndef DOT_BFLOAT16
    if (w->format == ROUNDED_PAIRS) return PAIRS;
#endif
    return w->format;
}

// Copies a row of x into the form that the tile reads.
static void stage_row(const Matrix *w, const float *x, float *out) {
    long count = w->num_inputs;
    if (tile_format(w) == ROUNDED_PAIRS) {
        for (long i = 0; i < count / 2; i++)
            out[i] = from_bits(narrow_bfloat16(x[2 * i]) | (uint32_t)narrow_bfloat16(x[2 * i + 1]) << 16);
        if (count % 2) out[count / 2] = from_bits(narrow_bfloat16(x[count - 1]));
        return;
    }
    if (w->format == ROUNDED_PAIRS)
        for (long i = 0; i < count; i++) out[i] = from_bits((uint32_t)narrow_bfloat16(x[i]) << 16);
    else
        memcpy(out, x, count * sizeof(float));
    if (count % 2) out[count] = 0;
}

// One pass over a panel: 2 * LANES of its outputs, for up to TILE_ROWS rows. Only FP8 has blocks and scales.
static void multiply_pass(const Matrix *w, Columns c, const char *block, long column, const float *x, int num_rows,
                          float *sums) {
    for (long first = 0; first < w->num_inputs; first += w->block_size, block += w->block_bytes) {
        Sums tile[TILE_ROWS];
        memset(tile, 0, num_rows * sizeof(Sums));
        c.depth = CEIL_DIV(MIN(w->block_size, w->num_inputs - first), is_paired(w) ? 2 : 1);
        c.low = block + (w->format == FP8 ? PANEL * sizeof(float) : 0) + column * lane_bytes(w);
        c.high = c.low + LANES * lane_bytes(w);
        multiply_tile(tile, x + first, staged_stride(w), num_rows, &c, tile_format(w));
        c.ahead += w->block_bytes * c.ahead_stride / c.stride;

        const float *scales = (const float *)block + column;
        for (int row = 0; row < num_rows; row++) {
            Sums *total = (Sums *)(sums + row * PANEL + column);
            if (w->format != FP8) *total = tile[row];
            else *total = (Sums){fused(tile[row].low, VEC(scales), total->low),
                                 fused(tile[row].high, VEC(scales + LANES), total->high)};
        }
    }
}

// sums[row, PANEL], which starts at zero, becomes x[row] . panel
static void multiply_floats(const Matrix *w, const char *panel, const float *x, long num_rows, float *sums) {
    long num_tiles = CEIL_DIV(num_rows, TILE_ROWS), num_strips = PANEL / (2 * LANES);
    long num_passes = num_tiles * num_strips;
    for (long pass = 0; pass < num_passes; pass++) {
        long tile = pass / num_strips, start = num_rows * tile / num_tiles, end = num_rows * (tile + 1) / num_tiles;
        Columns c = {.stride = PANEL * lane_bytes(w), .second_ahead = CACHE_LINE};
        c.ahead_stride = CEIL_DIV(c.stride, num_passes);  // of several passes, each fetches a share of the next panel
        c.ahead = panel + (num_passes == 1 ? PREFETCH_BYTES : w->panel_bytes + w->panel_bytes * pass / num_passes);
        multiply_pass(w, c, panel, pass % num_strips * 2 * LANES, x + start * staged_stride(w), end - start,
                      sums + start * PANEL);
    }
}

// One output's weights, as an embedding is looked up.
static void read_float_row(const Matrix *w, const char *panel, long output, float *weights) {
    long lane = output % LANES, column = output - lane;
    Format format = is_paired(w) ? PAIRS : w->format;
    for (long first = 0; first < w->num_inputs; first += w->block_size, panel += w->block_bytes) {
        const char *data = panel + (format == FP8 ? PANEL * sizeof(float) : 0) + column * lane_bytes(w);
        float scale = format == FP8 ? ((const float *)panel)[output] : 1;
        for (long i = 0; i < MIN(w->block_size, w->num_inputs - first); i++) {
            long step = is_paired(w) ? i / 2 : i;
            weights[first + i] = scale * widen(data + step * PANEL * lane_bytes(w), format, i % 2)[lane];
        }
    }
}
