// LFM2's gated short convolution. See models/layers/short_conv.py.
#pragma once

#include "norm.h"

// As Rule in backends/recurrent.py.
typedef struct {
    const float *conv;    // [conv_size, size]
    const float *inputs;  // [conv_size - 1 + num_tokens, 3 * size]: in each row the query, the key and the value
    float *out;           // [num_tokens, size]
    long size, conv_size;
} ShortConvTask;

static void convolve_token(const void *context, long token) {
    const ShortConvTask *t = context;
    const float *window = t->inputs + token * 3 * t->size, *query = window + (t->conv_size - 1) * 3 * t->size;
    for (long i = 0; i < t->size; i += LANES) {
        Vec sums = {0};
        for (long tap = 0; tap < t->conv_size; tap++) {
            const float *key = window + (3 * tap + 1) * t->size + i;
            sums = fused(VEC(key) * VEC(key + t->size), VEC(t->conv + tap * t->size + i), sums);
        }
        VEC(t->out + token * t->size + i) = sums * VEC(query + i);
    }
}

void short_conv(long num_threads, const float *conv, const float *inputs, float *out, long num_tokens, long size, long conv_size) {
    ThreadPool *pool = begin_call(num_threads);
    parallel_for(pool, num_tokens, convolve_token, &(ShortConvTask){conv, inputs, out, size, conv_size});
    end_call(pool);
}
