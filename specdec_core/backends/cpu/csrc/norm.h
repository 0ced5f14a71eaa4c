// RMSNorm and LayerNorm, and adding a block's output to the residual stream.
#pragma once

#include "thread_pool.h"

typedef struct {
    const float *weight, *bias;  // no weight: there is no such norm
    long size, subtracts_mean;
    double epsilon;
} Norm;

INLINE float sum_squares(const float *x, float mean, long size) {
    Vec squares = {0};
    for (long i = 0; i < size; i += LANES) squares = fused(VEC(x + i) - mean, VEC(x + i) - mean, squares);
    return sum_lanes(squares);
}

// y may be x.
static void normalise(const Norm *norm, const float *x, float *y) {
    long size = norm->size;
    Vec sums = {0};
    if (norm->subtracts_mean)
        for (long i = 0; i < size; i += LANES) sums += VEC(x + i);
    float mean = sum_lanes(sums) / size, scale = 1 / sqrtf(sum_squares(x, mean, size) / size + (float)norm->epsilon);
    for (long i = 0; i < size; i += LANES) VEC(y + i) = (VEC(x + i) - mean) * scale * VEC(norm->weight + i);
    if (norm->bias)
        for (long i = 0; i < size; i += LANES) VEC(y + i) += VEC(norm->bias + i);
}

INLINE void scale_floats(float *x, float scale, long size) {
    if (scale == 1) return;
    for (long i = 0; i < size; i += LANES) VEC(x + i) *= scale;
}

// y += scale * x
INLINE void add_scaled(float *y, const float *x, float scale, long size) {
    for (long i = 0; i < size; i += LANES) VEC(y + i) = fused(VEC(x + i), splat(scale), VEC(y + i));
}

typedef struct {
    const Norm *norm;
    const float *x;
    float *y;
} NormTask;

static void normalise_row(const void *context, long row) {
    const NormTask *n = context;
    normalise(n->norm, n->x + row * n->norm->size, n->y + row * n->norm->size);
}

static void normalise_rows(ThreadPool *pool, const Norm *norm, const float *x, float *y, long num_rows) {
    parallel_rows(pool, num_rows, norm->size, normalise_row, &(NormTask){norm, x, y});
}

typedef struct {
    const Norm *post_norm;
    float *update, *hidden;
    long size;
    float scale;
} ResidualTask;

// hidden += scale * post_norm(update)
static void add_residual(const void *context, long row) {
    const ResidualTask *r = context;
    float *update = r->update + row * r->size;
    if (r->post_norm->weight) normalise(r->post_norm, update, update);
    add_scaled(r->hidden + row * r->size, update, r->scale, r->size);
}
