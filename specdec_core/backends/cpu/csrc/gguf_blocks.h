// Decodes the common GGUF block types into the arrays of an IntegerMatrix, as weights/gguf/blocks.py does in numpy.
#pragma once

#include "simd.h"

typedef enum {  // the format's own numbers
    GGUF_F32 = 0, GGUF_F16 = 1, GGUF_Q4_0 = 2, GGUF_Q4_1 = 3, GGUF_Q5_0 = 6, GGUF_Q5_1 = 7, GGUF_Q8_0 = 8,
    GGUF_Q2_K = 10, GGUF_Q3_K = 11, GGUF_Q4_K = 12, GGUF_Q5_K = 13, GGUF_Q6_K = 14, GGUF_IQ4_NL = 20, GGUF_BF16 = 30,
} GgufType;

// Where one block's parts go.
typedef struct {
    uint8_t *codes, *multipliers, *offset_multipliers;
    uint16_t *scale, *offset;
} DecodedBlock;

enum { FLOAT16_SIGN = 0x8000 };

INLINE uint16_t read_uint16(const uint8_t *bytes) { return bytes[0] | bytes[1] << 8; }

// Each `run` bytes hold several runs of values, the first in their lowest `bits`. They go to `out` from bit `shift` up.
INLINE void unpack_runs(const uint8_t *restrict packed, int bits, int run, int count, int shift,
                        uint8_t *restrict out) {
    UNROLL for (int i = 0; i < count / run; i++) {
        const uint8_t *from = packed + i / (8 / bits) * run;
        NO_UNROLL for (int j = 0; j < run; j++) {
            uint8_t value = (from[j] >> i % (8 / bits) * bits & ((1 << bits) - 1)) << shift;
            out[i * run + j] = shift ? out[i * run + j] | value : value;
        }
    }
}

INLINE void unpack_five_bits(const uint8_t *high, const uint8_t *low, uint8_t *codes) {
    unpack_runs(low, 4, 16, 32, 0, codes);
    uint32_t fifth_bits = read_uint16(high) | (uint32_t)read_uint16(high + 2) << 16;
    for (int i = 0; i < 32; i++) codes[i] |= (fifth_bits >> i & 1) << 4;
}

// The first 16 bytes of Q4_K and Q5_K. Of each eight multipliers, the last four have a nibble in the last four bytes.
INLINE void decode_k_header(const uint8_t *block, DecodedBlock out) {
    *out.scale = read_uint16(block), *out.offset = read_uint16(block + 2) ^ FLOAT16_SIGN;
    uint32_t words[3];
    memcpy(words, block + 4, sizeof words);
    UNROLL for (int i = 0; i < 2; i++) {
        uint32_t eight[] = {words[i] & 0x3f3f3f3f, (words[2] >> 4 * i & 0x0f0f0f0f) | (words[i] >> 2 & 0x30303030)};
        memcpy(i ? out.offset_multipliers : out.multipliers, eight, sizeof eight);
    }
}

INLINE void decode_block(GgufType type, const uint8_t *block, DecodedBlock out) {
    switch (type) {
        case GGUF_Q8_0:
            *out.scale = read_uint16(block);
            unpack_runs(block + 2, 8, 32, 32, 0, out.codes);
            for (int i = 0; i < 32; i++) out.codes[i] ^= 128;
            break;
        case GGUF_Q4_0:
        case GGUF_IQ4_NL:
            *out.scale = read_uint16(block);
            unpack_runs(block + 2, 4, 16, 32, 0, out.codes);
            break;
        case GGUF_Q4_1:
            *out.scale = read_uint16(block), *out.offset = read_uint16(block + 2);
            unpack_runs(block + 4, 4, 16, 32, 0, out.codes);
            break;
        case GGUF_Q5_0:
            *out.scale = read_uint16(block);
            unpack_five_bits(block + 2, block + 6, out.codes);
            break;
        case GGUF_Q5_1:
            *out.scale = read_uint16(block), *out.offset = read_uint16(block + 2);
            unpack_five_bits(block + 4, block + 8, out.codes);
            break;
        case GGUF_Q2_K:
            for (int i = 0; i < 16; i++) out.multipliers[i] = block[i] & 15, out.offset_multipliers[i] = block[i] >> 4;
            unpack_runs(block + 16, 2, 32, 256, 0, out.codes);
            *out.scale = read_uint16(block + 80), *out.offset = read_uint16(block + 82) ^ FLOAT16_SIGN;
            break;
        case GGUF_Q3_K:
            unpack_runs(block + 32, 2, 32, 256, 0, out.codes);
            unpack_runs(block, 1, 32, 256, 2, out.codes);
            unpack_runs(block + 96, 4, 8, 16, 0, out.multipliers);
            unpack_runs(block + 104, 2, 4, 16, 4, out.multipliers);
            for (int i = 0; i < 16; i++) out.multipliers[i] -= 32;
            *out.scale = read_uint16(block + 108);
            break;
        case GGUF_Q4_K:
            decode_k_header(block, out);
            unpack_runs(block + 16, 4, 32, 256, 0, out.codes);
            break;
        case GGUF_Q5_K:
            decode_k_header(block, out);
            unpack_runs(block + 48, 4, 32, 256, 0, out.codes);
            unpack_runs(block + 16, 1, 32, 256, 4, out.codes);
            break;
        case GGUF_Q6_K:
            unpack_runs(block, 4, 64, 256, 0, out.codes);
            unpack_runs(block + 128, 2, 32, 256, 4, out.codes);
            memcpy(out.multipliers, block + 192, 16);
            *out.scale = read_uint16(block + 208);
            break;
        default: abort();
    }
}
