// A dense MLP, which is also what an expert is.
#pragma once

#include "matmul.h"
#include "norm.h"

// As in models/layers/. A matrix that the model does not have has no panels.
typedef struct {
    Matrix gate, up, down;
    long is_gelu;
    double clamp, alpha;  // of gpt-oss's gate; a clamp of 0 in any other
} Mlp;

typedef struct {
    MatmulTask matmul;  // of `up`, and of any `gate`
    const Mlp *mlp;
} MlpTask;

INLINE Vec clamped_swiglu(Vec gate, Vec up, float clamp, float alpha) {
    gate = min_lanes(gate, splat(clamp));
    return gate * sigmoid(alpha * gate) * (max_lanes(min_lanes(up, splat(clamp)), splat(-clamp)) + 1.0f);
}

// The same panel of `up` and of `gate`, activated while they are in the cache.
static void multiply_and_activate_panel(const void *context, long panel) {
    const MlpTask *task = context;
    const Mlp *mlp = task->mlp;
    long size = task->matmul.num_rows * PANEL;
    _Alignas(CACHE_LINE) float up[BLOCK_ROWS * PANEL], gate[BLOCK_ROWS * PANEL];
    sum_panel(&task->matmul, 0, panel, up);
    if (mlp->gate.panels) sum_panel(&task->matmul, 1, panel, gate);
    if (mlp->clamp)
        for (long i = 0; i < size; i += LANES)
            VEC(up + i) = clamped_swiglu(VEC(gate + i), VEC(up + i), mlp->clamp, mlp->alpha);
    else if (!mlp->gate.panels)
        for (long i = 0; i < size; i += LANES) VEC(up + i) = mlp->is_gelu ? gelu_tanh(VEC(up + i)) : silu(VEC(up + i));
    else if (mlp->is_gelu)
        for (long i = 0; i < size; i += LANES) VEC(up + i) *= gelu_tanh(VEC(gate + i));
    else
        for (long i = 0; i < size; i += LANES) VEC(up + i) *= silu(VEC(gate + i));
    store_panel(&task->matmul, 0, panel, up);
}

// x = mlp(x), a block of rows at a time so that the wide middle stays in the cache.
static void run_mlp(ThreadPool *pool, const Mlp *mlp, float *x, long num_rows) {
    // Rows a power of two apart would all fall into one set of the cache.
    long stride = mlp->up.num_outputs + CACHE_LINE / sizeof(float);
    Rows inner = {allocate_floats(MIN(num_rows, BLOCK_ROWS) * stride), stride};
    Product products[] = {{&mlp->up, inner}, {&mlp->gate}};
    for (long first = 0, count; first < num_rows; first += count) {
        count = next_block_rows(num_rows - first);
        Rows rows = {x + first * mlp->up.num_inputs, mlp->up.num_inputs};
        MlpTask task = {{products, mlp->gate.panels ? 2 : 1, rows}, mlp};
        run_matmul(pool, &task.matmul, count, multiply_and_activate_panel, num_panels(&mlp->up));
        multiply_and_gather(pool, &mlp->down, inner, rows.data, count);
    }
    free(inner.data);
}
