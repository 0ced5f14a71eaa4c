// A dense MLP, which is also what an expert is.
#pragma once

#include "matmul.h"
#include "norm.h"

// As in spec.py. A matrix that the model does not have has no panels.
typedef struct {
    Matrix gate, up, down;
    long is_gelu;
    double clamp, alpha;  // of gpt-oss's gate; a clamp of 0 in any other
} Mlp;

typedef struct {
    const Mlp *mlp;
    Rows inner;  // in each row `up`, then `gate`
} ActivationTask;

INLINE Vec clamped_swiglu(Vec gate, Vec up, float clamp, float alpha) {
    gate = min_lanes(gate, splat(clamp));
    return gate * sigmoid(alpha * gate) * (max_lanes(min_lanes(up, splat(clamp)), splat(-clamp)) + 1.0f);
}

static void activate_row(const void *context, long row) {
    const ActivationTask *task = context;
    const Mlp *mlp = task->mlp;
    long size = mlp->up.num_outputs;
    float *up = row_of(task->inner, row), *gate = up + size;
    if (mlp->clamp)
        for (long i = 0; i < size; i += LANES) VEC(up + i) = clamped_swiglu(VEC(gate + i), VEC(up + i), mlp->clamp, mlp->alpha);
    else if (!mlp->gate.panels)
        for (long i = 0; i < size; i += LANES) VEC(up + i) = mlp->is_gelu ? gelu_tanh(VEC(up + i)) : silu(VEC(up + i));
    else if (mlp->is_gelu)
        for (long i = 0; i < size; i += LANES) VEC(up + i) *= gelu_tanh(VEC(gate + i));
    else
        for (long i = 0; i < size; i += LANES) VEC(up + i) *= silu(VEC(gate + i));
}

// x = mlp(x), a block of rows at a time so that the wide middle stays in the cache.
static void run_mlp(ThreadPool *pool, const Mlp *mlp, float *x, long num_rows) {
    long size = mlp->up.num_outputs, num_blocks = CEIL_DIV(num_rows, BLOCK_ROWS), stride = 2 * size + LANES;
    Rows inner = {allocate_floats(MIN(num_rows, BLOCK_ROWS) * stride), stride};
    Product products[] = {{&mlp->up, inner}, {&mlp->gate, {inner.data + size, stride}}};
    for (long block = 0; block < num_blocks; block++) {
        long first = num_rows * block / num_blocks, count = num_rows * (block + 1) / num_blocks - first;
        Rows rows = {x + first * mlp->up.num_inputs, mlp->up.num_inputs};
        multiply_all(pool, rows, count, products, mlp->gate.panels ? 2 : 1);
        parallel_for(pool, count, activate_row, &(ActivationTask){mlp, inner});
        multiply_and_gather(pool, &mlp->down, inner, rows.data, count);
    }
    free(inner.data);
}
