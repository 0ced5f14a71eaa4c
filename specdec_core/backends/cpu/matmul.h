// Linear layers: weights stay in the checkpoint's precision and are widened to float32 in registers.
// A few rows cost little more than one, because both wait for the same weights to come from memory.
#pragma once

#include "team.h"
#include "tile.h"

typedef struct {
    const char *panels;  // [CEIL_DIV(num_outputs, PANEL), num_inputs, PANEL]
    const float *bias;   // padded to whole panels, or NULL
    long num_inputs, num_outputs, format;
} Matrix;

typedef enum {
    STORE,  // y = xW
    ADD,    // y += xW
    GATE,   // y = silu(gate) * up, where each panel holds LANES columns of each
} Ending;

enum { GROUP = 2 };               // panels in one unit of work
enum { BLOCK_ROWS = 96 };         // rows of x that stay in cache while the weights stream past
enum { PREFETCH_BYTES = 2048 };   // far enough ahead to cover the memory's latency

static void finish_strip(const Matrix *w, Strip sums, float *y, long row, long panel, Ending ending) {
    long column = panel * PANEL;
    if (w->bias) sums = (Strip){sums.low + VEC(w->bias + column), sums.high + VEC(w->bias + column + LANES)};
    if (ending == GATE) {
        VEC(y + (row * w->num_outputs + column) / 2) = sums.low / (1.0f + exp_lanes(-sums.low)) * sums.high;
        return;
    }
    y += row * w->num_outputs + column;
    if (column + PANEL > w->num_outputs)
        for (long i = 0; i < w->num_outputs - column; i++) y[i] = (ending == ADD ? y[i] : 0) + ((float *)&sums)[i];
    else if (ending == ADD)
        *(Strip *)y = (Strip){VEC(y) + sums.low, VEC(y + LANES) + sums.high};
    else
        *(Strip *)y = sums;
}

INLINE void multiply_group(const Matrix *w, const float *x, float *y, long num_rows, long first, long num_panels,
                           Ending ending, Format format) {
    long depth = w->num_inputs, row_bytes = PANEL * (format == FLOAT32 ? 4 : 2), panel_bytes = depth * row_bytes;
    const char *data = w->panels + first * panel_bytes;
    Panel panel = {data, depth, row_bytes, data + PREFETCH_BYTES, row_bytes};

    if (num_rows <= 2 && num_panels == GROUP) {
        Strip sums[TILE_ROWS] = {0};
        if (num_rows == 1) multiply_tile(sums, x, depth, 1, panel, GROUP, format);
        else multiply_tile(sums, x, depth, 2, panel, GROUP, format);
        for (long i = 0; i < num_rows * GROUP; i++) finish_strip(w, sums[i], y, i / GROUP, first + i % GROUP, ending);
        return;
    }
    long num_tiles = CEIL_DIV(num_rows, TILE_ROWS);
    for (long p = 0; p < num_panels; p++, panel.data += panel_bytes) {
        for (long tile = 0; tile < num_tiles; tile++) {
            // Several tiles pass over one panel, so each fetches its share of the next.
            panel.ahead_stride = CEIL_DIV(row_bytes, num_tiles);
            panel.ahead = panel.data + (num_tiles == 1 ? PREFETCH_BYTES : panel_bytes + panel_bytes * tile / num_tiles);
            long start = num_rows * tile / num_tiles, count = num_rows * (tile + 1) / num_tiles - start;
            Strip sums[TILE_ROWS] = {0};
            multiply_rows(sums, x + start * depth, depth, count, panel, format);
            for (long i = 0; i < count; i++) finish_strip(w, sums[i], y, start + i, first + p, ending);
        }
    }
}

static void multiply(Worker *worker, const Matrix *w, const float *x, float *y, long num_rows, Ending ending) {
    long num_panels = CEIL_DIV(w->num_outputs, PANEL), num_blocks = CEIL_DIV(num_rows, BLOCK_ROWS);
    for (long block = 0; block < num_blocks; block++) {
        long start = num_rows * block / num_blocks, count = num_rows * (block + 1) / num_blocks - start;
        const float *xs = x + start * w->num_inputs;
        float *ys = y + start * w->num_outputs / (ending == GATE ? 2 : 1);
        SHARED_FOR(worker, group, CEIL_DIV(num_panels, GROUP)) {
            long first = group * GROUP, size = MIN(GROUP, num_panels - first);
            if (w->format == BFLOAT16) multiply_group(w, xs, ys, count, first, size, ending, BFLOAT16);
            else if (w->format == FLOAT16) multiply_group(w, xs, ys, count, first, size, ending, FLOAT16);
            else multiply_group(w, xs, ys, count, first, size, ending, FLOAT32);
        }
    }
}
