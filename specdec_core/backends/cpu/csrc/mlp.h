// A layer's MLP: dense, or routed among experts.
#pragma once

#include "matmul.h"
#include "norm.h"

// As in spec.py. A matrix that the model does not have has no panels.
typedef struct {
    Matrix gate, up, down;
    long is_gelu;
} Mlp;

typedef struct {
    const Mlp *experts;  // NULL in a dense layer
    Matrix router, shared_router;
    long num_routed, renormalises;
} Routing;

typedef struct {
    const Mlp *mlp;
    Rows inner;  // in each row `up`, then `gate`
} Activating;

static void activate_row(const void *context, long row) {
    const Activating *a = context;
    long size = a->mlp->up.num_outputs, is_gated = a->mlp->gate.panels != NULL, is_gelu = a->mlp->is_gelu;
    float *up = row_of(a->inner, row), *input = is_gated ? up + size : up;
    for (long i = 0; i < size; i += LANES) {
        Vec activated = is_gelu ? gelu_tanh(VEC(input + i)) : silu(VEC(input + i));
        if (is_gated) activated *= VEC(up + i);
        VEC(up + i) = activated;
    }
}

// x = mlp(x), a block of rows at a time so that the wide middle stays in the cache.
static void run_mlp(Team *team, const Mlp *mlp, float *x, long num_rows) {
    long size = mlp->up.num_outputs, num_blocks = CEIL_DIV(num_rows, BLOCK_ROWS), stride = 2 * size + LANES;
    Rows inner = {allocate_floats(MIN(num_rows, BLOCK_ROWS) * stride), stride};
    Product products[] = {{&mlp->up, inner}, {&mlp->gate, {inner.data + size, stride}}};
    for (long block = 0; block < num_blocks; block++) {
        long first = num_rows * block / num_blocks, count = num_rows * (block + 1) / num_blocks - first;
        Rows rows = {x + first * mlp->up.num_inputs, mlp->up.num_inputs};
        multiply_all(team, rows, count, products, mlp->gate.panels ? 2 : 1);
        share_loop(team, count, activate_row, &(Activating){mlp, inner});
        multiply_all(team, inner, count, &(Product){&mlp->down, rows}, 1);
    }
    free(inner.data);
}

typedef struct {
    const Routing *routing;
    float *scores, *shares;  // [num_rows, num_experts]; a share of 0 for an expert that is not taken
} Choosing;

static void choose_experts(const void *context, long row) {
    const Choosing *c = context;
    long count = c->routing->router.num_outputs;
    float *scores = c->scores + row * count, *shares = c->shares + row * count, top = 0, total = 0;
    memset(shares, 0, count * sizeof(float));
    for (long rank = 0; rank < c->routing->num_routed; rank++) {
        long best = 0;
        for (long expert = 1; expert < count; expert++)
            if (scores[expert] > scores[best]) best = expert;
        if (rank == 0) top = scores[best];
        total += shares[best] = expf(scores[best] - top);
        scores[best] = -INFINITY;
    }
    if (!c->routing->renormalises)
        for (long expert = 0; expert < count; expert++) total += expf(scores[expert] - top);
    for (long expert = 0; expert < count; expert++) shares[expert] /= total;
}

// x = the experts' sum, taken in the experts' order. Each expert's weights are read once, for all of its rows.
static void run_experts(Team *team, const Routing *routing, const Mlp *shared, float *x, long num_rows) {
    long size = routing->router.num_inputs, count = routing->router.num_outputs, row_bytes = size * sizeof(float);
    float *sums = memset(allocate_floats(2 * num_rows * (size + count)), 0, num_rows * row_bytes);
    float *gathered = sums + num_rows * size, *scores = gathered + num_rows * size, *shares = scores + num_rows * count;
    multiply(team, &routing->router, x, scores, num_rows);
    share_loop(team, num_rows, choose_experts, &(Choosing){routing, scores, shares});

    for (long expert = 0; expert < count; expert++) {
        long num_gathered = 0;
        for (long row = 0; row < num_rows; row++)
            if (shares[row * count + expert]) memcpy(gathered + size * num_gathered++, x + row * size, row_bytes);
        if (num_gathered) run_mlp(team, routing->experts + expert, gathered, num_gathered);
        for (long row = 0, i = 0; i < num_gathered; row++)
            if (shares[row * count + expert])
                add_scaled(sums + row * size, gathered + size * i++, shares[row * count + expert], size);
    }
    if (shared->up.panels) {
        multiply(team, &routing->shared_router, x, scores, num_rows);
        run_mlp(team, shared, x, num_rows);
        for (long row = 0; row < num_rows; row++)
            add_scaled(sums + row * size, x + row * size, sigmoid(splat(scores[row]))[0], size);
    }
    memcpy(x, sums, num_rows * row_bytes);
    free(sums);
}
