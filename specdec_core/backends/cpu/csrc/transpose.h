// Transposes rows of a matrix into a panel, where the outputs lie side by side.
#pragma once

#include "matrix.h"

enum { SQUARE = 8 };  // words on each side of a square that is transposed in registers
typedef uint32_t SquareRow __attribute__((vector_size(4 * SQUARE), aligned(1)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (SquareRow){__VA_ARGS__})
#endif

// Three perfect shuffles transpose a square of eight.
INLINE void transpose_square(const char *from, long from_stride, char *to) {
    SquareRow rows[SQUARE], next[SQUARE];
    UNROLL for (int i = 0; i < SQUARE; i++) rows[i] = *(const SquareRow *)(from + i * from_stride);
    UNROLL for (int pass = 0; pass < 3; pass++) {
        UNROLL for (int i = 0; i < SQUARE / 2; i++) {
            next[2 * i] = SHUFFLE(rows[i], rows[i + SQUARE / 2], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * i + 1] = SHUFFLE(rows[i], rows[i + SQUARE / 2], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        UNROLL for (int i = 0; i < SQUARE; i++) rows[i] = next[i];
    }
    UNROLL for (int i = 0; i < SQUARE; i++) *(SquareRow *)(to + i * 4 * PANEL) = rows[i];
}

// to[word, PANEL] = from[PANEL, word], for words of 32 bits. `num_words` is a multiple of SQUARE.
static void transpose_words(const char *from, long from_stride, long num_words, char *to) {
    for (long row = 0; row < PANEL; row += SQUARE)
        for (long word = 0; word < num_words; word += SQUARE)
            transpose_square(from + row * from_stride + 4 * word, from_stride, to + 4 * (word * PANEL + row));
}
