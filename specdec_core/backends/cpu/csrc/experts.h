// An MLP that is routed among experts.
#pragma once

#include "mlp.h"

// As Experts in spec.py.
typedef struct {
    const Mlp *experts;  // NULL in a dense layer
    Matrix router, shared_router;
    long num_routed, renormalises;
    Norm router_norm, norm, post_norm, shared_post_norm;
    const float *scales;
    const Ranks *ranks;
    long rank;                                      // it holds the experts whose number leaves this remainder
    long (*fetch)(const long *wanted, long count);  // of streamed ones: readies the first few, and says how many
} Routing;

typedef struct {
    const Routing *routing;
    float *scores, *router_weights;  // [num_rows, num_experts]; a share of 0 for an expert that is not taken
} RouterTask;

static void choose_experts(const void *context, long row) {
    const RouterTask *c = context;
    long count = c->routing->router.num_outputs;
    float *scores = c->scores + row * count, *router_weights = c->router_weights + row * count, top = 0, total = 0;
    memset(router_weights, 0, count * sizeof(float));
    for (long rank = 0; rank < c->routing->num_routed; rank++) {
        long best = 0;
        for (long expert = 1; expert < count; expert++)
            if (scores[expert] > scores[best]) best = expert;
        if (rank == 0) top = scores[best];
        total += router_weights[best] = expf(scores[best] - top);
        scores[best] = -INFINITY;
    }
    if (!c->routing->renormalises)
        for (long expert = 0; expert < count; expert++) total += expf(scores[expert] - top);
    for (long expert = 0; expert < count; expert++)
        router_weights[expert] = router_weights[expert] / total * (c->routing->scales ? c->routing->scales[expert] : 1);
}

// Run the wanted experts, each once, on its own run of `rows`. `starts` is by expert.
static void run_routed_experts(ThreadPool *pool, const Routing *routing, const long *wanted, long count, const long *starts, float *rows) {
    for (long num_ready; count; wanted += num_ready, count -= num_ready) {
        if (!(num_ready = routing->fetch ? routing->fetch(wanted, count) : count)) return;  // Python has the error
        for (long i = 0; i < num_ready; i++) {
            const Mlp *expert = routing->experts + wanted[i];
            read_ahead(&expert->up), read_ahead(&expert->gate), read_ahead(&expert->down);
        }
        for (const long *expert = wanted; expert < wanted + num_ready; expert++)
            run_mlp(pool, routing->experts + *expert, rows + starts[*expert] * routing->router.num_inputs,
                    starts[*expert + 1] - starts[*expert]);
    }
}

// sums = the experts' outputs for x, weighted by `router_weights` and added in the experts' order.
static void mix_experts(ThreadPool *pool, const Routing *routing, const float *x, const float *router_weights, float *sums,
                        long num_rows) {
    long size = routing->router.num_inputs, count = routing->router.num_outputs, row_bytes = size * sizeof(float);
    long *starts = allocate((2 * count + 1) * sizeof(long)), *wanted = starts + count + 1, num_wanted = 0, end = 0;
    float *rows = allocate_floats(num_rows * routing->num_routed * size);
    for (long expert = 0; expert < count; expert++) {
        int is_own = !routing->ranks || expert % routing->ranks->size == routing->rank;
        starts[expert] = end;
        for (long row = 0; row < num_rows; row++) {
            if (!router_weights[row * count + expert] || end == num_rows * routing->num_routed) continue;  // NaNs take all
            if (is_own) memcpy(rows + size * end++, x + row * size, row_bytes);
            else memset(rows + size * end++, 0, row_bytes);
        }
        if (is_own && end > starts[expert]) wanted[num_wanted++] = expert;
    }
    starts[count] = end;
    run_routed_experts(pool, routing, wanted, num_wanted, starts, rows);
    if (routing->ranks) routing->ranks->sum(rows, end * size);  // exact, since all ranks but one add zeros

    memset(sums, 0, num_rows * row_bytes);
    for (long expert = 0; expert < count; expert++)
        for (long row = 0, i = starts[expert]; i < starts[expert + 1]; row++)
            if (router_weights[row * count + expert] != 0)
                add_scaled(sums + row * size, rows + size * i++, router_weights[row * count + expert], size);
    free(rows);
    free(starts);
}

// x is the normalised `hidden`, and becomes the result.
static void run_experts(ThreadPool *pool, const Routing *routing, const Mlp *shared, const float *hidden, float *x,
                        long num_rows) {
    long size = routing->router.num_inputs, count = routing->router.num_outputs, has_norms = routing->norm.weight != NULL;
    float *sums = allocate_floats(2 * num_rows * (size + count)), *input = has_norms ? sums + num_rows * size : x;
    float *scores = sums + 2 * num_rows * size, *router_weights = scores + num_rows * count;
    if (has_norms) normalise_rows(pool, &routing->router_norm, hidden, input, num_rows);
    multiply(pool, &routing->router, input, scores, num_rows);
    parallel_rows(pool, num_rows, count * routing->num_routed, choose_experts, &(RouterTask){routing, scores, router_weights});
    if (has_norms) normalise_rows(pool, &routing->norm, hidden, input, num_rows);
    mix_experts(pool, routing, input, router_weights, sums, num_rows);

    if (routing->shared_router.panels) multiply(pool, &routing->shared_router, x, scores, num_rows);
    if (shared->up.panels) run_mlp(pool, shared, x, num_rows);
    for (long row = 0; row < num_rows && shared->up.panels; row++) {
        float *sum = sums + row * size, *own = x + row * size;
        if (has_norms) normalise(&routing->post_norm, sum, sum), normalise(&routing->shared_post_norm, own, own);
        add_scaled(sum, own, has_norms ? 1 : sigmoid(splat(scores[row]))[0], size);
    }
    memcpy(x, sums, num_rows * size * sizeof(float));
    free(sums);
}
