// A ragged batch of tokens, as ForwardBatch and Paging in backends/interface.py.
#pragma once

#include "simd.h"

typedef struct {
    const int64_t *slots, *table;
    long table_stride;
} Paging;

typedef struct {
    const int64_t *positions, *starts, *table_rows;
    const float *layer_inputs;  // [num_tokens, num_layer_inputs], or NULL
    long num_tokens, num_sequences, num_layer_inputs;
    Paging pagings[2];
} Batch;

// Where in its sequence's pages a token lies. That is its position, unless it is a leaf.
INLINE long cache_position(const Batch *batch, long sequence, long token) {
    return batch->positions[batch->starts[sequence]] + token - batch->starts[sequence];
}
