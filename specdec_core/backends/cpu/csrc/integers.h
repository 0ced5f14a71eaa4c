// Integer weights times inputs that are rounded to int8, a row and a chunk of 32 at a time.
//
// A chunk's codes are unpacked into registers once, and then every row passes over them. So a few rows cost what one
// does, the wait for memory, and every row runs through the same instructions whatever the width.
#pragma once

#include "matrix.h"

enum { CHUNK = 32, STEPS = CHUNK / 4 };  // a step is four inputs: one byte each, in one lane

// One chunk of one row: x = scale * bytes.
typedef struct {
    int32_t bytes[STEPS];
    float scale;
    int32_t starts[2];  // for each group, what the matrix's zero adds to the dot product
    float totals[2];    // for each group, the sum of x, which the offset multiplies
} Rounded;

INLINE int level_bits(const Matrix *w) { return w->levels ? 8 : w->bits; }
INLINE long zero_of(const Matrix *w) { return w->zero - (level_bits(w) == 8 ? BYTE_BIAS : 0); }

static void round_chunk(const Matrix *w, const float *restrict x, Rounded *restrict out) {
    int32_t top = 0, sums[2] = {0};
    int8_t bytes[CHUNK];
    for (int i = 0; i < CHUNK; i++) top = MAX(top, (int32_t)(bits_of(x[i]) & 0x7fffffff));  // ordered as the sizes are
    float largest = from_bits(MAX(top, (int32_t)bits_of(1e-30f))), inverse = 127 / largest;
    Ints levels[CHUNK / LANES];
    UNROLL for (int i = 0; i < CHUNK / LANES; i++)  // adding 1.5 * 2^23 rounds, and leaves the result in the low bits
        levels[i] = (Ints)(VEC(x + i * LANES) * inverse + 0x1.8p23f) << 24 >> 24;
    const int32_t *level = (const int32_t *)levels;
    for (int i = 0; i < CHUNK; i++) bytes[i] = level[i];
    for (int i = 0; i < CHUNK / 2; i++) sums[0] += level[i], sums[1] += level[CHUNK / 2 + i];
    if (w->num_groups == 1) sums[0] += sums[1];
    memcpy(out->bytes, bytes, CHUNK);
    out->scale = largest / 127;
    for (int group = 0; group < 2; group++)
        out->starts[group] = -zero_of(w) * sums[group], out->totals[group] = out->scale * sums[group];
}

// Chunk c goes to out[c * num_rows].
static void round_row(const Matrix *w, const float *x, Rounded *out, long num_rows) {
    for (long first = 0; first < w->num_inputs; first += CHUNK, out += num_rows) {
        if (!w->column_order && first + CHUNK <= w->num_inputs) {
            round_chunk(w, x + first, out);
            continue;
        }
        float gathered[CHUNK] = {0};
        for (long i = first; i < MIN(first + CHUNK, w->num_inputs); i++)
            gathered[i - first] = x[w->column_order ? w->column_order[i] : i];
        round_chunk(w, gathered, out);
    }
}

// A plane holds `width` bits of every code of a chunk, in `width` runs of PANEL words.
INLINE Words read_plane(const char *plane, int width, int step) {
    int steps_per_run = 8 / width;
    Words words = WORDS(plane + step / steps_per_run * 4 * PANEL);
    return words >> step % steps_per_run * width & 0x01010101u * ((1 << width) - 1);
}

// Codes of 3, 5 and 6 bits have their high bits in a second plane.
INLINE Words read_codes(const char *planes, int bits, int step) {
    int low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    Words codes = read_plane(planes, low, step);
    if (bits > low) codes |= read_plane(planes + low * 4 * PANEL, bits - low, step) << low;
    return codes;
}

INLINE long header_sets(const Matrix *w) { return w->block_size < CHUNK ? 2 : 1; }
INLINE long header_bytes(const Matrix *w) { return header_sets(w) * PANEL * (w->scale_bytes + w->offset_bytes); }
INLINE long multiplier_bytes(const Matrix *w) { return w->num_multipliers * w->num_groups * PANEL; }
INLINE long chunk_bytes(const Matrix *w) { return multiplier_bytes(w) + w->bits * 4 * PANEL; }

// The scales, or the offsets, of one group for LANES outputs from `column` on.
INLINE Vec read_scales(const Matrix *w, const char *header, const char *chunk, int is_offset, int group, long column) {
    long size = is_offset ? w->offset_bytes : w->scale_bytes;
    if (is_offset) header += header_sets(w) * PANEL * w->scale_bytes;
    header += (group % header_sets(w) * PANEL + column) * size;
    Vec numbers = size == 2 ? widen_float16(header) : VEC(header);
    if (w->num_multipliers <= is_offset) return numbers;
    return numbers * widen_int8(chunk + (is_offset * w->num_groups + group) * PANEL + column);
}

// One chunk of CODE_VECS vectors of outputs, against every row. The last four arguments are constants.
INLINE void multiply_chunk(const Matrix *w, const char *header, const char *chunk, long column, const Rounded *x,
                           long num_rows, float *sums, int bits, int has_levels, int num_groups, int has_offsets) {
    Words codes[CODE_VECS][STEPS];
    Vec scales[CODE_VECS][2], offsets[CODE_VECS][2];
    UNROLL for (int v = 0; v < CODE_VECS; v++) {
        UNROLL for (int step = 0; step < STEPS; step++) {
            codes[v][step] = read_codes(chunk + multiplier_bytes(w) + 4 * (column + v * LANES), bits, step);
            if (has_levels) codes[v][step] = look_up(w->levels, codes[v][step]);
        }
        UNROLL for (int group = 0; group < num_groups; group++) {
            scales[v][group] = read_scales(w, header, chunk, 0, group, column + v * LANES);
            if (has_offsets) offsets[v][group] = read_scales(w, header, chunk, 1, group, column + v * LANES);
        }
    }
    int num_steps = STEPS / num_groups;
    for (const Rounded *end = x + num_rows; x < end; x++, sums += PANEL) {
        Vec totals[CODE_VECS];
        UNROLL for (int v = 0; v < CODE_VECS; v++) {
            Vec products;
            UNROLL for (int group = 0; group < num_groups; group++) {
                Vec dots = to_floats(dot(splat_int(x->starts[group]), codes[v] + group * num_steps,
                                         x->bytes + group * num_steps, num_steps, has_levels ? 8 : bits));
                if (group) products = fused(dots, scales[v][group], products);
                else products = dots * scales[v][group];
            }
            totals[v] = VEC(sums + column + v * LANES);
            UNROLL for (int group = 0; group < has_offsets * num_groups; group++)
                totals[v] = fused(offsets[v][group], splat(x->totals[group]), totals[v]);
            totals[v] = fused(products, splat(x->scale), totals[v]);
        }
        UNROLL for (int v = 0; v < CODE_VECS; v++) VEC(sums + column + v * LANES) = totals[v];
    }
}

INLINE void multiply_chunks(const Matrix *matrix, const char *data, const Rounded *x, long num_rows, float *sums,
                            int bits, int has_levels, int num_groups, int has_offsets) {
    const Matrix copy = *matrix, *w = &copy;  // which no store can change, so it stays in registers
    const char *header = NULL, *ahead = data + PREFETCH_BYTES;
    for (long first = 0, next_block = 0; first < w->num_inputs; first += CHUNK, data += chunk_bytes(w), x += num_rows) {
        if (first >= next_block) header = data, data += header_bytes(w), next_block = first + w->block_size;
        for (; ahead < data + PREFETCH_BYTES + chunk_bytes(w); ahead += CACHE_LINE) __builtin_prefetch(ahead, 0, 2);
        for (long column = 0; column < PANEL; column += CODE_VECS * LANES)
            multiply_chunk(w, header, data, column, x, num_rows, sums, bits, has_levels, num_groups, has_offsets);
    }
}

#define FORM_CASE(bits, has_levels)                                                                            \
    if (w->num_groups == 1 && w->offset_bytes) multiply_chunks(w, panel, x, num_rows, sums, bits, has_levels, 1, 1); \
    else if (w->num_groups == 1) multiply_chunks(w, panel, x, num_rows, sums, bits, has_levels, 1, 0);         \
    else if (w->offset_bytes) multiply_chunks(w, panel, x, num_rows, sums, bits, has_levels, 2, 1);            \
    else multiply_chunks(w, panel, x, num_rows, sums, bits, has_levels, 2, 0);                                 \
    break;

// sums[row, PANEL] += x[chunk, row] . panel
static void multiply_integers(const Matrix *w, const char *panel, const Rounded *x, long num_rows, float *sums) {
    switch (w->levels ? 0 : w->bits) {
        case 0: FORM_CASE(4, 1)
        case 2: FORM_CASE(2, 0)
        case 3: FORM_CASE(3, 0)
        case 4: FORM_CASE(4, 0)
        case 5: FORM_CASE(5, 0)
        case 6: FORM_CASE(6, 0)
        default: FORM_CASE(8, 0)
    }
}

// One output's weights, as an embedding is looked up.
static void read_integers(const Matrix *w, const char *data, long output, float *weights) {
    long lane = output % LANES, column = output - lane;
    const char *header = NULL;
    for (long first = 0; first < w->num_inputs; first += CHUNK, data += chunk_bytes(w)) {
        if (first % w->block_size == 0) header = data, data += header_bytes(w);
        for (long step = 0; step < STEPS; step++) {
            int group = step * w->num_groups / STEPS;
            float scale = read_scales(w, header, data, 0, group, column)[lane];
            float offset = w->offset_bytes ? read_scales(w, header, data, 1, group, column)[lane] : 0;
            uint32_t codes = read_codes(data + multiplier_bytes(w) + 4 * column, w->bits, step)[lane];
            for (long i = first + 4 * step; i < MIN(first + 4 * step + 4, w->num_inputs); i++, codes >>= 8) {
                long level = w->levels ? w->levels[codes & 255] : codes & 255;
                weights[w->column_order ? w->column_order[i] : i] = scale * (level - w->zero) + offset;
            }
        }
    }
}
