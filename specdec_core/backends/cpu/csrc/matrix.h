// A weight matrix in panels of PANEL outputs, each one stream of bytes. See packing.py and integer_layout.h.
// A vector's lanes are always neighbouring outputs, so no sum crosses lanes.
#pragma once

#include "tile.h"

enum { PANEL = 32 };
enum { PREFETCH_BYTES = 4096 };  // far enough ahead to cover the memory's latency

// The collectives of tensor parallelism, which are Python's. Only the thread that called into C may use them.
typedef struct {
    long (*gather)(const float *part, long stride, float *whole, long num_rows, long part_size);
    long (*sum)(float *x, long count);
    long size;
} Ranks;

typedef struct {
    const char *panels;
    const float *bias;            // padded to whole panels, or NULL
    const int64_t *column_order;  // as in IntegerMatrix, or NULL; so is `levels`
    const uint8_t *levels;
    long num_inputs, num_outputs, panel_bytes, format;
    long block_size;   // the inputs that share a scale; all of them if there are no scales
    long block_bytes;  // of one block in a panel; not for INTEGER
    // For INTEGER alone:
    long bits, zero, max_level;
    long group_size;                 // the inputs that are summed as integers: 16 or 32
    long scale_bytes, offset_bytes;  // of one number: 2 or 4, or 0 with no offsets
    long has_multipliers;            // for each group, of its scale and of any offset. Blocks are then super-blocks
    long kernel, has_8_bit_levels, has_input_multiples;  // set by `choose_integer_kernel`
    const Ranks *ranks;              // if each has a part of the inputs, and holds the rows for a part of the outputs
    // For a streamed expert alone:
    long is_unread, file, file_offset;  // the next product fills `panels` from there
    long *failed_file;                  // gets the file and the error, if that fails
} Matrix;

typedef struct {
    float *data;
    long stride;  // from row to row
} Rows;

INLINE float *row_of(Rows rows, long row) { return rows.data + row * rows.stride; }
