// Reading a matrix of plain numbers from its file into panels.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "floats.h"
#include "transpose.h"

INLINE long stored_row_bytes(const Matrix *w) { return w->num_inputs * (w->format == FLOAT32 ? 4 : 2); }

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
        transpose_words(rows, stride, stride / 4, to);
    free(rows);
}
