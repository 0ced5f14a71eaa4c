// Loads a whole matrix from its file. Each panel is read, decoded or quantised, and packed while it is in the cache.
#pragma once

#include "gguf_blocks.h"
#include "integer_packing.h"
#include "quantise.h"
#include "streaming.h"

// As Extent in weights/disk.py. Plain numbers have a GGUF type too, whatever their file.
typedef struct {
    const char *path;
    const int64_t *row_order;  // or NULL
    long offset, row_bytes, gguf_type;
    _Atomic long has_failed;  // a read failed, or a scale is not finite. Python then finds the cause
} FileRows;

typedef struct {
    const Matrix *w;
    FileRows *rows;
    int file;
} LoadTask;

// A panel's rows, with one read for each run of them that lie together. Rows past the matrix's end are zeros.
static int read_panel_rows(const LoadTask *task, long panel, char *buffer) {
    const int64_t *order = task->rows->row_order;
    long row_bytes = task->rows->row_bytes, last = MIN((panel + 1) * PANEL, task->w->num_outputs);
    memset(buffer + (last - panel * PANEL) * row_bytes, 0, ((panel + 1) * PANEL - last) * row_bytes);
    for (long first = panel * PANEL, end; first < last; buffer += (end - first) * row_bytes, first = end) {
        for (end = first + 1; end < last && (!order || order[end] == order[end - 1] + 1);) end++;
        long offset = task->rows->offset + (order ? order[first] : first) * row_bytes;
        if (read_fully(task->file, offset, (end - first) * row_bytes, buffer)) return 0;
    }
    return 1;
}

INLINE Vec widen_stored(const char *row, GgufType type, long input) {
    if (type == GGUF_F32) return VEC(row + 4 * input);
    return type == GGUF_F16 ? widen_float16(row + 2 * input) : widen_bfloat16(row + 2 * input);
}

// One row of the file becomes row `row` of `out`.
static void decode_row(const Matrix *w, const FileRows *rows, const char *stored, IntegerRows out, long row) {
    GgufType type = rows->gguf_type;
    long num_blocks = w->num_inputs / w->block_size, block_bytes = rows->row_bytes / num_blocks;
    long first_block = row * ROUND_UP(w->num_inputs, MAX_PAIR) / w->block_size;
    long groups_per_block = w->block_size / w->group_size;
    for (long block = first_block; block < first_block + num_blocks; block++, stored += block_bytes) {
        uint8_t *codes = (uint8_t *)out.codes + block * w->block_size;
        uint16_t *scale = (uint16_t *)out.scales + block;
        if (type == GGUF_F32 || type == GGUF_F16 || type == GGUF_BF16) {
            Vec weights[GROUP_VECS];
            UNROLL for (int v = 0; v < GROUP_VECS; v++) weights[v] = widen_stored(stored, type, v * LANES);
            *scale = quantise_group(weights, w->bits, codes);
        } else {
            long group = block * groups_per_block;
            DecodedBlock parts = {codes, (uint8_t *)out.multipliers + group, (uint8_t *)out.offset_multipliers + group,
                                  scale, (uint16_t *)out.offsets + block};
            decode_block(type, (const uint8_t *)stored, parts);
        }
    }
}

INLINE int are_finite_float16(const char *numbers, long count) {
    uint16_t top = 0;
    for (long i = 0; i < count; i++) top = MAX(top, (uint16_t)(((const uint16_t *)numbers)[i] & 0x7c00));
    return top < 0x7c00;
}

static int pack_stored_integers(const Matrix *w, const FileRows *rows, const char *stored, char *panel) {
    long size = ROUND_UP(w->num_inputs, MAX_PAIR), num_blocks = PANEL * size / w->block_size;
    long num_groups = PANEL * size / w->group_size, num_bytes = PANEL * size + 4 * num_blocks + 2 * num_groups;
    IntegerRows out = {.codes = allocate(num_bytes)};
    out.scales = out.codes + PANEL * size, out.offsets = out.scales + 2 * num_blocks;
    out.multipliers = out.offsets + 2 * num_blocks, out.offset_multipliers = out.multipliers + num_groups;
    memset(out.scales, 0, 4 * num_blocks);
    if (size > w->num_inputs) memset(out.codes, 0, PANEL * size);
    for (long row = 0; row < PANEL; row++) decode_row(w, rows, stored + row * rows->row_bytes, out, row);
    pack_integer_panel(w, &out, 0, panel);
    int is_finite = are_finite_float16(out.scales, 2 * num_blocks);  // and the offsets after them
    free(out.codes);
    return is_finite;
}

static void load_panel(const void *context, long index) {
    const LoadTask *task = context;
    const Matrix *w = task->w;
    char *stored = allocate(PANEL * task->rows->row_bytes), *panel = (char *)w->panels + index * w->panel_bytes;
    if (!read_panel_rows(task, index, stored)) task->rows->has_failed = 1;
    else if (w->format != INTEGER) pack_float_panel(w, stored, panel);
    else if (!pack_stored_integers(w, task->rows, stored, panel)) task->rows->has_failed = 1;
    free(stored);
}
