// Reading a matrix of plain numbers from its file into panels.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "floats.h"

enum { TILE = 8 };  // words on each side of a square that is transposed in registers
typedef uint32_t TileRow __attribute__((vector_size(4 * TILE), aligned(1)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (TileRow){__VA_ARGS__})
#endif

INLINE long stored_row_bytes(const Matrix *w) { return w->num_inputs * (w->format == FLOAT32 ? 4 : 2); }

// Three perfect shuffles transpose a square of eight.
INLINE void transpose_tile(const char *from, long from_stride, char *to) {
    TileRow rows[TILE], next[TILE];
    UNROLL for (int i = 0; i < TILE; i++) rows[i] = *(const TileRow *)(from + i * from_stride);
    UNROLL for (int pass = 0; pass < 3; pass++) {
        UNROLL for (int i = 0; i < TILE / 2; i++) {
            next[2 * i] = SHUFFLE(rows[i], rows[i + TILE / 2], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * i + 1] = SHUFFLE(rows[i], rows[i + TILE / 2], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        UNROLL for (int i = 0; i < TILE; i++) rows[i] = next[i];
    }
    UNROLL for (int i = 0; i < TILE; i++) *(TileRow *)(to + i * 4 * PANEL) = rows[i];
}

// Unless the start of a matrix is in the page cache, have the system read all of it meanwhile, many blocks at once.
static void read_ahead(const Matrix *w) {
#ifdef __linux__
    char byte;
    if (w->is_unread && preadv2(w->file, &(struct iovec){&byte, 1}, 1, w->file_offset, RWF_NOWAIT) != 1)
        posix_fadvise(w->file, w->file_offset, w->num_outputs * stored_row_bytes(w), POSIX_FADV_WILLNEED);
#endif
}

// A failure is noted for Python, which drops the forward's results.
static void read_panel(const Matrix *w, long panel) {
    long stride = stored_row_bytes(w), size = MIN(PANEL, w->num_outputs - panel * PANEL) * stride;
    char *rows = allocate(PANEL * stride), *to = (char *)w->panels + panel * w->panel_bytes;
    memset(rows + size, 0, PANEL * stride - size);
    for (long done = 0, count; done < size; done += MAX(count, 0)) {
        count = pread(w->file, rows + done, size - done, w->file_offset + panel * PANEL * stride + done);
        if (count > 0 || (count < 0 && errno == EINTR)) continue;
        w->failed_file[0] = w->file, w->failed_file[1] = count ? errno : -1;
        break;
    }
    if (w->format == FLOAT16)
        for (long input = 0; input < w->num_inputs; input++)
            for (long row = 0; row < PANEL; row++)
                ((uint16_t *)to)[input * PANEL + row] = ((uint16_t *)rows)[row * w->num_inputs + input];
    else
        for (long word = 0; word < stride / 4; word += TILE)
            for (long row = 0; row < PANEL; row += TILE)
                transpose_tile(rows + row * stride + 4 * word, stride, to + 4 * (word * PANEL + row));
    free(rows);
}
