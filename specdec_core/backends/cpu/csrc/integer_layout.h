// How a panel of integer weights lies in memory.
//
// A panel is a run of super-blocks of 256 inputs. The last may be shorter, in steps of 64. Each holds
//     scales               [block, PANEL]     float16 or float32
//     offsets              [block, PANEL]     the same, if there are any
//     multipliers          [pair, PANEL, 2]   int8, if there are any: one for each group of a pair
//     offset multipliers   [pair, PANEL, 2]   int8, if there are both
//     codes                [chunk, bits, PANEL] words
// A pair is two neighbouring groups, whose inputs are interleaved as the dot product wants them. A step is four inputs
// in that order, one in each byte of a word. A chunk is eight steps, packed into `bits` words.
#pragma once

#include "matrix.h"

enum { SUPER_BLOCK = 256, MAX_PAIR = 64, CHUNK = 32, STEPS = CHUNK / 4 };
enum { INTERLEAVE = sizeof(InterleavedRun) };
enum { WORD_STRIDE = 4 * PANEL };  // bytes from one of an output's words to the next

typedef struct {
    const char *scales, *offsets, *multipliers, *offset_multipliers, *codes, *end;
    long num_inputs;
} SuperBlock;

// The super-block that starts at `data` with input `first`.
INLINE SuperBlock super_block_at(const Matrix *w, const char *data, long first) {
    SuperBlock b = {.scales = data, .num_inputs = MIN(SUPER_BLOCK, ROUND_UP(w->num_inputs - first, MAX_PAIR))};
    long num_blocks = (b.num_inputs + w->block_size - 1) >> __builtin_ctzl(w->block_size);
    long multiplier_bytes = w->has_multipliers ? (b.num_inputs >> __builtin_ctzl(w->group_size)) * PANEL : 0;
    b.offsets = b.scales + num_blocks * PANEL * w->scale_bytes;
    b.multipliers = b.offsets + num_blocks * PANEL * w->offset_bytes;
    b.offset_multipliers = b.multipliers + multiplier_bytes;
    b.codes = b.offset_multipliers + (w->offset_bytes ? multiplier_bytes : 0);
    b.end = b.codes + b.num_inputs / CHUNK * w->bits * WORD_STRIDE;
    return b;
}

// The input that a column of the codes multiplies.
INLINE long input_of(const Matrix *w, long column) { return w->column_order ? w->column_order[column] : column; }

// Which of a pair's inputs comes at `position` in the interleaved order.
INLINE long interleaved_input(long position, long group_size) {
    long run = position / INTERLEAVE;
    return run % 2 * group_size + run / 2 * INTERLEAVE + position % INTERLEAVE;
}

// Some bits of a step's codes: `size` bits from bit `shift` of each byte of a chunk's word.
typedef struct { int word, shift, size; } BitField;

// The field that holds a step's codes from their bit `bit` up. Each byte holds as many whole codes as fit, which
// take a shift and a mask to read. The remaining steps are cut up among the bits left over at the top of the bytes.
INLINE BitField bit_field(int bits, int step, int bit) {
    int per_byte = 8 / bits, num_whole = bits * per_byte, spare = 8 % bits;
    if (step < num_whole || spare == 0) return (BitField){step / per_byte, step % per_byte * bits, bits};
    int position = (step - num_whole) * bits + bit;
    return (BitField){position / spare, 8 - spare + position % spare, MIN(spare - position % spare, bits - bit)};
}

enum { MAX_FIELDS = 3 };  // that one code is cut into

INLINE Words read_codes(const char *chunk, int bits, int step) {
    Words codes = {0};
    int bit = 0;
    UNROLL for (int i = 0; i < MAX_FIELDS; i++) {
        if (bit == bits) break;
        BitField field = bit_field(bits, step, bit);
        uint32_t mask = 0x01010101u * ((1 << field.size) - 1) << bit;
        codes |= WORDS(chunk + field.word * WORD_STRIDE) >> (field.shift - bit) & mask;
        bit += field.size;
    }
    return codes;
}

// The chunk starts as zeros.
INLINE void write_codes(char *chunk, int bits, int step, Words codes) {
    int bit = 0;
    UNROLL for (int i = 0; i < MAX_FIELDS; i++) {
        if (bit == bits) break;
        BitField field = bit_field(bits, step, bit);
        uint32_t mask = 0x01010101u * ((1 << field.size) - 1) << bit;
        WORDS(chunk + field.word * WORD_STRIDE) |= (codes & mask) << (field.shift - bit);
        bit += field.size;
    }
}

// Runs `statement` with `bits` as a constant.
#define FOR_CONSTANT_BITS(value, statement)              \
    switch (value) {                                     \
        case 2: { enum { bits = 2 }; statement; } break; \
        case 3: { enum { bits = 3 }; statement; } break; \
        case 4: { enum { bits = 4 }; statement; } break; \
        case 5: { enum { bits = 5 }; statement; } break; \
        case 6: { enum { bits = 6 }; statement; } break; \
        default: { enum { bits = 8 }; statement; }       \
    }

INLINE void unpack_chunks(const uint8_t *levels, const SuperBlock *b, char *out, int bits) {
    for (const char *chunk = b->codes; chunk < b->end; chunk += bits * WORD_STRIDE, out += STEPS * WORD_STRIDE)
        NO_UNROLL for (long byte = 0; byte < WORD_STRIDE; byte += sizeof(Words)) {
            Words codes[STEPS];
            UNROLL for (int step = 0; step < STEPS; step++) codes[step] = read_codes(chunk + byte, bits, step);
            if (bits <= 4 && levels)
                UNROLL for (int step = 0; step < STEPS; step++) codes[step] = look_up(levels, codes[step]);
            UNROLL for (int step = 0; step < STEPS; step++) WORDS(out + step * WORD_STRIDE + byte) = codes[step];
        }
}

// A super-block's levels, a byte each: out[step, PANEL, 4].
__attribute__((noinline)) static void unpack_levels(const Matrix *w, const SuperBlock *b, char *out) {
    FOR_CONSTANT_BITS(w->bits, unpack_chunks(w->levels, b, out, bits))
}

// The multipliers of a pair's two groups, in the halves of each lane.
INLINE Ints read_multipliers(const char *multipliers, long pair, long column) {
    return widen_byte_pairs(multipliers + 2 * (pair * PANEL + column));
}

typedef struct { Vec first, second; } PairFloats;

// The scales, or the offsets, of a pair's two groups.
INLINE PairFloats read_pair(const Matrix *w, const char *numbers, long item_bytes, const char *multipliers, long pair,
                            long column) {
    if (w->has_multipliers) {
        Ints both = read_multipliers(multipliers, pair, column);
        Vec number = item_bytes == 2 ? widen_float16(numbers + 2 * column) : VEC(numbers + 4 * column);
        return (PairFloats){number * to_floats(low_halves(both)), number * to_floats(high_halves(both))};
    }
    int shift = __builtin_ctzl(w->block_size) - __builtin_ctzl(w->group_size);
    long first = (2 * pair >> shift) * PANEL + column, second = ((2 * pair + 1) >> shift) * PANEL + column;
    if (item_bytes == 2) return (PairFloats){widen_float16(numbers + 2 * first), widen_float16(numbers + 2 * second)};
    return (PairFloats){VEC(numbers + 4 * first), VEC(numbers + 4 * second)};
}

// One output's weights, as an embedding is looked up.
static void read_integer_row(const Matrix *w, const char *data, long output, float *weights) {
    _Alignas(CACHE_LINE) uint8_t levels[SUPER_BLOCK / 4][PANEL][4];
    long lane = output % LANES, column = output - lane, pair_size = 2 * w->group_size;
    for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK) {
        SuperBlock b = super_block_at(w, data, first);
        unpack_levels(w, &b, (char *)levels);
        for (long pair = 0, start = 0; start < b.num_inputs; pair++, start += pair_size) {
            PairFloats scale = read_pair(w, b.scales, w->scale_bytes, b.multipliers, pair, column), offset = {0};
            if (w->offset_bytes) offset = read_pair(w, b.offsets, w->offset_bytes, b.offset_multipliers, pair, column);
            float scales[] = {scale.first[lane], scale.second[lane]};
            float offsets[] = {offset.first[lane], offset.second[lane]};
            for (long position = 0; position < pair_size; position++) {
                long input = first + start + interleaved_input(position, w->group_size);
                if (input >= w->num_inputs) continue;
                long group = position / INTERLEAVE % 2, level = levels[(start + position) / 4][output][position % 4];
                weights[input_of(w, input)] = scales[group] * (level - w->zero) + offsets[group];
            }
        }
        data = b.end;
    }
}
