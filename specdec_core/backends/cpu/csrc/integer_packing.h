// Packs the rows of an IntegerMatrix into panels, as integer_layout.h lays them out.
#pragma once

#include "integer_layout.h"
#include "transpose.h"

// Whole panels of rows, with their columns padded to a multiple of MAX_PAIR. Each array is [row, items].
typedef struct {
    char *codes, *scales, *offsets, *multipliers, *offset_multipliers;
} IntegerRows;

static long integer_panel_bytes(const Matrix *w) {
    const char *end = (const char *)w;  // any address will do
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK) end = super_block_at(w, end, first).end;
    return end - (const char *)w;
}

// One of a panel's arrays of scales or multipliers: [PANEL, items], where an item stands for `span` inputs.
typedef struct {
    const char *data;
    long item_bytes, span;
} ItemRows;

// Fills to..end with the items from `first_input` on, as [item, PANEL].
static void transpose_items(ItemRows from, long row_inputs, long first_input, const char *to, const char *end) {
    long stride = CEIL_DIV(row_inputs, from.span);
    for (long item = first_input / from.span; to < end; item++, to += PANEL * from.item_bytes)
        for (long row = 0; row < PANEL; row++)
            if (from.item_bytes == 2) ((uint16_t *)to)[row] = ((const uint16_t *)from.data)[row * stride + item];
            else ((uint32_t *)to)[row] = ((const uint32_t *)from.data)[row * stride + item];
}

// A step of a pair in the interleaved order, from the pair's words in the inputs' order.
INLINE Words interleaved_step(const char *pair, long step, long group_size) {
    const char *first = pair + step / 2 * WORD_STRIDE, *second = first + group_size / 4 * WORD_STRIDE;
    if (INTERLEAVE == 4) return WORDS(step % 2 ? second : first);
    if (step % 2) return WORDS(first) >> 16 | (WORDS(second) & 0xffff0000);
    return (WORDS(first) & 0xffff) | WORDS(second) << 16;
}

INLINE void pack_codes(const char *words, const SuperBlock *b, long group_size, int bits) {
    char *chunk = (char *)b->codes;
    for (long input = 0; input < b->num_inputs; input += CHUNK, chunk += bits * WORD_STRIDE) {
        long within_pair = input & (2 * group_size - 1);
        const char *pair = words + (input - within_pair) / 4 * WORD_STRIDE + within_pair / 8 * WORD_STRIDE;
        NO_UNROLL for (long byte = 0; byte < WORD_STRIDE; byte += sizeof(Words)) {
            Words steps[STEPS];
            UNROLL for (int step = 0; step < STEPS; step++)
                steps[step] = interleaved_step(pair + byte, step, group_size);
            UNROLL for (int word = 0; word < bits; word++) WORDS(chunk + word * WORD_STRIDE + byte) = (Words){0};
            UNROLL for (int step = 0; step < STEPS; step++) write_codes(chunk + byte, bits, step, steps[step]);
        }
    }
}

// Panel `panel` of `rows` goes to `data`.
static void pack_integer_panel(const Matrix *w, const IntegerRows *rows, long panel, const char *data) {
    _Alignas(CACHE_LINE) char words[SUPER_BLOCK * PANEL];
    long size = ROUND_UP(w->num_inputs, MAX_PAIR), pair_size = 2 * w->group_size, first_row = panel * PANEL;
    long first_block = first_row * CEIL_DIV(size, w->block_size), first_group = first_row * size / w->group_size;
    ItemRows scales = {rows->scales + first_block * w->scale_bytes, w->scale_bytes, w->block_size};
    ItemRows offsets = {rows->offsets + first_block * w->offset_bytes, w->offset_bytes, w->block_size};
    ItemRows multipliers = {rows->multipliers + first_group, 2, pair_size};
    ItemRows offset_multipliers = {rows->offset_multipliers + first_group, 2, pair_size};
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK) {
        SuperBlock b = super_block_at(w, data, first);
        transpose_items(scales, size, first, b.scales, b.offsets);
        transpose_items(offsets, size, first, b.offsets, b.multipliers);
        transpose_items(multipliers, size, first, b.multipliers, b.offset_multipliers);
        transpose_items(offset_multipliers, size, first, b.offset_multipliers, b.codes);
        transpose_words(rows->codes + first_row * size + first, size, b.num_inputs / 4, words);
        FOR_CONSTANT_BITS(w->bits, pack_codes(words, &b, w->group_size, bits))
        data = b.end;
    }
}
