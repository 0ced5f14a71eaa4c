// Writing and reading one layer of the paged KV cache. kv_cache.py defines the layout and the formats.
#pragma once

#include "tile.h"

enum { PAGE = 16 };  // tokens
enum { MAX_HEAD_DIM = 512 };

typedef struct {
    char *keys;                            // [page, head, head_dim, PAGE]
    char *values;                          // [page, head, PAGE, head_dim]
    float *key_scales, *value_scales;      // [page, head, PAGE]; these and the rest only when quantised
    const float *rotation, *unrotation;    // [head_dim, head_dim]
    const int8_t *levels;                  // what each 4-bit code stands for, in rising order
    long num_heads, head_dim, format, group;
} KvLayer;

INLINE long page_bytes(const KvLayer *kv) {
    const long bits[] = {[FLOAT32] = 32, [BFLOAT16] = 16, [FLOAT16] = 16, [INT8] = 8, [INT4] = 4};
    return PAGE * kv->head_dim * bits[kv->format] / 8;
}

// y = x . rotation, or a copy if there is none. Quantised KV is rotated so that outliers spread over all channels.
static void rotate(const float *x, float *y, const float *rotation, long dim) {
    if (!rotation) {
        memcpy(y, x, dim * sizeof(float));
        return;
    }
    for (long column = 0; column < dim; column += LANES) {
        Vec sums = {0};
        for (long i = 0; i < dim; i++) sums = fused(splat(x[i]), VEC(rotation + i * dim + column), sums);
        VEC(y + column) = sums;
    }
}

static float encode_int8(const float *x, long dim, int8_t *target, long stride) {
    float largest = 1e-20f;
    for (long i = 0; i < dim; i++) largest = MAX(largest, fabsf(x[i]));
    for (long i = 0; i < dim; i++) target[i * stride] = rintf(x[i] / (largest / 127));
    return largest / 127;
}

static float encode_int4(const float *x, long dim, const int8_t *levels, uint8_t *target, long stride) {
    const float level_rms = 46.5f;  // LEVEL_RMS in kv_cache.py
    float norm = 1e-30f, rounded_norm = 0;
    uint8_t codes[MAX_HEAD_DIM];
    for (long i = 0; i < dim; i++) norm += x[i] * x[i];
    float to_levels = level_rms / sqrtf(norm / dim);
    for (long i = 0; i < dim; i++) {
        int code = 0;
        for (int edge = 0; edge < 15; edge++) code += x[i] * to_levels > 0.5f * (levels[edge] + levels[edge + 1]);
        codes[i] = code;
        rounded_norm += levels[code] * levels[code];
    }
    for (long i = 0; i < dim / 2; i++) target[i * stride] = codes[i] | codes[i + dim / 2] << 4;
    return sqrtf(norm / rounded_norm);
}

// Write one head's vector to elements first, first + stride, ... of a page, and its scale if it has one.
static void encode(const KvLayer *kv, const float *vector, char *page, long first, long stride, float *scales,
                   long scale_index) {
    long dim = kv->head_dim;
    float x[MAX_HEAD_DIM];
    rotate(vector, x, kv->rotation, dim);
    if (kv->format == INT8) scales[scale_index] = encode_int8(x, dim, (int8_t *)page + first, stride);
    else if (kv->format == INT4) scales[scale_index] = encode_int4(x, dim, kv->levels, (uint8_t *)page + first, stride);
    else if (kv->format == FLOAT32) for (long i = 0; i < dim; i++) ((float *)page)[first + i * stride] = x[i];
    else if (kv->format == FLOAT16)
        for (long i = 0; i < dim; i++) ((uint16_t *)page)[first + i * stride] = narrow_float16(x[i]);
    else for (long i = 0; i < dim; i++) ((uint16_t *)page)[first + i * stride] = narrow_bfloat16(x[i]);
}

static void write_token(const KvLayer *kv, long slot, long head, const float *key, const float *value) {
    long block = slot / PAGE * kv->num_heads + head, token = slot % PAGE, offset = block * page_bytes(kv);
    long row = kv->format == INT4 ? kv->head_dim / 2 : kv->head_dim;
    encode(kv, key, kv->keys + offset, token, PAGE, kv->key_scales, block * PAGE + token);
    encode(kv, value, kv->values + offset, token * row, 1, kv->value_scales, block * PAGE + token);
}

// What `decode` gives: the tile widens float16 by itself.
INLINE Format decoded_format(const KvLayer *kv) { return kv->format == FLOAT16 ? FLOAT16 : FLOAT32; }
INLINE long decoded_bytes(const KvLayer *kv) { return kv->format == FLOAT16 ? 2 : 4; }

// In 4 bits, each `run` of elements has its second half in the high bits.
static void decode_int4(const KvLayer *kv, const char *page, long run, float *out) {
    long num_bytes = page_bytes(kv);  // a whole number of vectors
    int8_t low[PAGE * MAX_HEAD_DIM / 2], high[PAGE * MAX_HEAD_DIM / 2];
    for (long i = 0; i < num_bytes; i += sizeof(Words)) {
        *(Words *)(low + i) = look_up((const uint8_t *)kv->levels, WORDS(page + i) & 0x0f0f0f0f);
        *(Words *)(high + i) = look_up((const uint8_t *)kv->levels, WORDS(page + i) >> 4 & 0x0f0f0f0f);
    }
    for (long start = 0; start < num_bytes; start += run / 2, out += run) {
        if (run / 2 % LANES)
            for (long i = 0; i < run / 2; i++) out[i] = low[start + i], out[run / 2 + i] = high[start + i];
        else
            for (long i = 0; i < run / 2; i += LANES)
                VEC(out + i) = widen_int8(low + start + i), VEC(out + run / 2 + i) = widen_int8(high + start + i);
    }
}

// A page as the tile can read it, not yet scaled.
static const char *decode(const KvLayer *kv, const char *page, long run, float *out) {
    long count = PAGE * kv->head_dim;
    switch (kv->format) {
        case BFLOAT16: for (long i = 0; i < count; i += LANES) VEC(out + i) = widen_bfloat16(page + 2 * i); break;
        case INT8: for (long i = 0; i < count; i += LANES) VEC(out + i) = widen_int8(page + i); break;
        case INT4: decode_int4(kv, page, run, out); break;
        default: return page;
    }
    return (const char *)out;
}
