// Writing and reading one layer of the paged KV cache. kv_cache.py defines the layout and the formats.
#pragma once

#include "tile.h"

enum { PAGE = PANEL };  // tokens, so that a page of keys is one panel
enum { MAX_HEAD_DIM = 256 };

typedef struct {
    char *keys;                            // [page, head, head_dim, PAGE]
    char *values;                          // [page, head, PAGE, head_dim]
    float *key_scales, *value_scales;      // [page, head, PAGE]; these and the rest only when quantised
    const float *rotation, *unrotation;    // [head_dim, head_dim]
    const int8_t *levels;                  // what each 4-bit code stands for, in rising order
    long num_heads, head_dim, format;
} KvLayer;

INLINE long page_bytes(const KvLayer *kv) {
    const long bits[] = {[FLOAT32] = 32, [BFLOAT16] = 16, [FLOAT16] = 16, [INT8] = 8, [INT4] = 4};
    return PAGE * kv->head_dim * bits[kv->format] / 8;
}

// y = x . rotation, or a copy if there is none.
static void rotate(const float *x, float *y, const float *rotation, long dim) {
    if (!rotation) {
        memcpy(y, x, dim * sizeof(float));
        return;
    }
    for (long column = 0; column < dim; column += PANEL) {
        const char *data = (const char *)(rotation + column);
        Strip sums = {0};
        multiply_tile(&sums, x, 0, 1, (Panel){data, dim, dim * sizeof(float), data, 0}, 1, FLOAT32);
        memcpy(y + column, &sums, sizeof sums);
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
    else for (long i = 0, at = first; i < dim; i++, at += stride) {
        uint32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        if (kv->format == FLOAT32) ((float *)page)[at] = x[i];
        else if (kv->format == FLOAT16) ((_Float16 *)page)[at] = x[i];
        else ((uint16_t *)page)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, ties to even
    }
}

static void write_token(const KvLayer *kv, long slot, long head, const float *key, const float *value) {
    long block = slot / PAGE * kv->num_heads + head, token = slot % PAGE, offset = block * page_bytes(kv);
    long row = kv->format == INT4 ? kv->head_dim / 2 : kv->head_dim;
    encode(kv, key, kv->keys + offset, token, PAGE, kv->key_scales, block * PAGE + token);
    encode(kv, value, kv->values + offset, token * row, 1, kv->value_scales, block * PAGE + token);
}

// LANES signed bytes; or, given `levels`, the levels named by four bits of each byte, from `shift` up.
INLINE Vec widen_bytes(const char *source, const int8_t *levels, int shift) {
#ifdef __AVX2__
    __m128i bytes = _mm_loadl_epi64((const void *)source);
    if (levels) {
        __m128i codes = _mm_and_si128(_mm_srli_epi16(bytes, shift), _mm_set1_epi8(15));
        bytes = _mm_shuffle_epi8(_mm_loadu_si128((const void *)levels), codes);
    }
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
#else
    Vec v;
    for (int i = 0; i < LANES; i++) v[i] = levels ? levels[(uint8_t)source[i] >> shift & 15] : (int8_t)source[i];
    return v;
#endif
}

// A page as float32, not yet scaled. In 4 bits, each `run` of elements has its second half in the high bits.
static const float *decode(const KvLayer *kv, const char *page, long run, float *out) {
    long count = PAGE * kv->head_dim;
    const int8_t *levels = kv->levels;
    switch (kv->format) {
        case FLOAT32: return (const float *)page;
        case FLOAT16: for (long i = 0; i < count; i += LANES) VEC(out + i) = widen_float16(page + 2 * i); break;
        case BFLOAT16:
            for (long i = 0; i < count; i++) {
                uint32_t bits = (uint32_t)((const uint16_t *)page)[i] << 16;
                memcpy(out + i, &bits, sizeof bits);
            }
            break;
        case INT8: for (long i = 0; i < count; i += LANES) VEC(out + i) = widen_bytes(page + i, NULL, 0); break;
        case INT4:
            for (long start = 0; start < count; start += run)
                for (long i = start; i < start + run / 2; i += LANES, page += LANES) {
                    VEC(out + i) = widen_bytes(page, levels, 0);
                    VEC(out + i + run / 2) = widen_bytes(page, levels, 4);
                }
    }
    return out;
}
