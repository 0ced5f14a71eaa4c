// Reading a matrix of plain numbers from its file into panels.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "floats.h"
#include "transpose.h"

INLINE long stored_row_bytes(const Matrix *w) { return w->num_inputs * (w->format == FLOAT32 ? 4 : 2); }

// Has the system read a matrix in the background, unless its start is already in the page cache.
static void read_ahead(const Matrix *w) {
#ifdef __linux__
    char byte;
    if (w->is_unread && preadv2(w->file, &(struct iovec){&byte, 1}, 1, w->file_offset, RWF_NOWAIT) != 1)
        posix_fadvise(w->file, w->file_offset, w->num_outputs * stored_row_bytes(w), POSIX_FADV_WILLNEED);
#endif
}

// Returns 0, an errno, or -1 if the file ends first.
static long read_fully(int file, long offset, long size, char *buffer) {
    for (long done = 0; done < size;) {
        long count = pread(file, buffer + done, size - done, offset + done);
        if (count == 0) return -1;
        if (count > 0) done += count;
        else if (errno != EINTR) return errno;
    }
    return 0;
}

// PANEL rows of plain numbers, as a file holds them, become a panel.
static void pack_float_panel(const Matrix *w, const char *rows, char *panel) {
    if (w->format != FLOAT16) return transpose_words(rows, stored_row_bytes(w), stored_row_bytes(w) / 4, panel);
    for (long input = 0; input < w->num_inputs; input++)
        for (long row = 0; row < PANEL; row++)
            ((uint16_t *)panel)[input * PANEL + row] = ((const uint16_t *)rows)[row * w->num_inputs + input];
}

// Fills a panel of a streamed expert. A failure is noted for Python, which drops the forward's results.
static void read_panel(const Matrix *w, long panel) {
    long stride = stored_row_bytes(w), size = MIN(PANEL, w->num_outputs - panel * PANEL) * stride;
    char *rows = allocate(PANEL * stride);
    memset(rows + size, 0, PANEL * stride - size);
    long error = read_fully(w->file, w->file_offset + panel * PANEL * stride, size, rows);
    if (error) w->failed_file[0] = w->file, w->failed_file[1] = error;
    pack_float_panel(w, rows, (char *)w->panels + panel * w->panel_bytes);
    free(rows);
}
