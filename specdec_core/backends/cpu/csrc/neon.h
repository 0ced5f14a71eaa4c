// 64-bit Arm, with its dot product where the processor has it. portable.h says what each function does.
#pragma once

#include <arm_neon.h>

enum { TILE_ROWS = 12, MIN_TILE_VECS = 2, MAX_SUM_REGISTERS = 24 };
enum { BYTE_BIAS = 128 };  // Arm multiplies signed bytes alone

#define KEEP_IN_ORDER(vector) __asm__ volatile("" : "+w"(vector))

INLINE int16x4_t load_four_bytes(const void *source) {
    int32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))));
}

INLINE void spin_pause(void) { __asm__ volatile("yield"); }
INLINE int all_lanes(Ints mask) { return vminvq_u32((uint32x4_t)mask) != 0; }
INLINE Vec fused(Vec a, Vec b, Vec c) { return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE Vec widen_float16(const void *source) { return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }
INLINE Vec widen_bfloat16(const void *source) { return (Vec)vshll_n_u16(vld1_u16(source), 16); }
INLINE Vec widen_int8(const void *source) { return (Vec)vcvtq_f32_s32(vmovl_s16(load_four_bytes(source))); }
INLINE uint16_t narrow_float16(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0); }

INLINE Words look_up(const uint8_t *table, Words codes) {
    return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}

INLINE Vec widen_fp8(const void *source) {
    uint16x4_t moved = vreinterpret_u16_s16(vshl_n_s16(load_four_bytes(source), 7));
    return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vand_u16(moved, vdup_n_u16(0xbf80))));
}

INLINE Ints widen_byte_pairs(const void *source) { return (Ints)vmovl_s8(vld1_s8(source)); }

INLINE Ints dot_halves(Ints a, Ints b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#ifdef __ARM_FEATURE_DOTPROD
#define INSTRUCTION_SET_NAME "NEON dotprod"
INLINE Ints dot_bytes(Ints sums, Words codes, int32_t inputs) {
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)vdupq_n_s32(inputs));
}
#else
#define INSTRUCTION_SET_NAME "NEON"
INLINE Ints dot_bytes(Ints sums, Words codes, int32_t inputs) {  // no input is -128, so two products fit 16 bits
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)vdupq_n_s32(inputs);
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
}
#endif
#include "dot32.h"
