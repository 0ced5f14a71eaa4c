// A dense MLP, which is also what an expert is.
#pragma once

#include "matmul.h"
#include "norm.h"

// As in spec.py. A matrix that the model does not have has no panels.
typedef struct {
    Matrix gate, up, down;
    long is_gelu;
} Mlp;

typedef struct {
    const Mlp *mlp;
    Rows inner;  // in each row `up`, then `gate`
} ActivationTask;

static void activate_row(const void *context, long row) {
    const ActivationTask *a = context;
    long size = a->mlp->up.num_outputs, is_gated = a->mlp->gate.panels != NULL, is_gelu = a->mlp->is_gelu;
    float *up = row_of(a->inner, row), *input = is_gated ? up + size : up;
    for (long i = 0; i < size; i += LANES) {
        Vec activated = is_gelu ? gelu_tanh(VEC(input + i)) : silu(VEC(input + i));
        if (is_gated) activated *= VEC(up + i);
        VEC(up + i) = activated;
    }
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
