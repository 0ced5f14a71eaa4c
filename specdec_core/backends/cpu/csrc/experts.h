// A mixture of experts.
#pragma once

#include "mlp.h"

// As Experts in models/layers/.
typedef struct {
    const Mlp *experts;  // NULL in a dense layer
    Matrix router, shared_router;
    long num_routed, renormalises;
    Norm router_norm, norm, post_norm, shared_post_norm;
    const float *scales;
    const Ranks *ranks;
    long rank;  // this one holds the experts whose number leaves this remainder
    // For streamed experts: loads the first few of those wanted, and returns how many. 0 is an error.
    long (*fetch)(const long *wanted, long count);
} Routing;

typedef struct {
    const Routing *routing;
    float *scores, *weights;  // [num_rows, num_experts]; an expert that is not chosen has a weight of 0
} RouterTask;

// The softmax weights of a row's top experts.
static void choose_experts(const void *context, long row) {
    const RouterTask *task = context;
    const Routing *routing = task->routing;
    long count = routing->router.num_outputs;
    float *scores = task->scores + row * count, *weights = task->weights + row * count, top = 0, total = 0;
    memset(weights, 0, count * sizeof(float));
    for (long rank = 0; rank < routing->num_routed; rank++) {
        long best = 0;
        for (long expert = 1; expert < count; expert++)
            if (scores[expert] > scores[best]) best = expert;
        if (rank == 0) top = scores[best];
        total += weights[best] = expf(scores[best] - top);
        scores[best] = -INFINITY;
    }
    if (!routing->renormalises)
        for (long expert = 0; expert < count; expert++) total += expf(scores[expert] - top);
    for (long expert = 0; expert < count; expert++)
        weights[expert] = weights[expert] / total * (routing->scales ? routing->scales[expert] : 1);
}

// Runs each wanted expert once, in place on rows starts[expert]..starts[expert + 1].
static void run_wanted_experts(ThreadPool *pool, const Routing *routing, const long *wanted, long count,
                               const long *starts, float *rows) {
    while (count) {
        long num_ready = routing->fetch ? routing->fetch(wanted, count) : count;
        if (num_ready == 0) return;  // Python has the error
        for (long i = 0; i < num_ready; i++) {
            const Mlp *expert = routing->experts + wanted[i];
            read_ahead(&expert->up), read_ahead(&expert->gate), read_ahead(&expert->down);
        }
        for (const long *expert = wanted; expert < wanted + num_ready; expert++)
            run_mlp(pool, routing->experts + *expert, rows + starts[*expert] * routing->router.num_inputs,
                    starts[*expert + 1] - starts[*expert]);
        wanted += num_ready, count -= num_ready;
    }
}

// sums = the experts' outputs for x, times their weights, added in the experts' order.
static void mix_experts(ThreadPool *pool, const Routing *routing, const float *x, const float *weights, float *sums,
                        long num_rows) {
    long size = routing->router.num_inputs, count = routing->router.num_outputs, row_bytes = size * sizeof(float);
    long *starts = allocate((2 * count + 1) * sizeof(long)), *wanted = starts + count + 1, num_wanted = 0;
    long end = 0, capacity = num_rows * routing->num_routed;
    float *rows = allocate_floats(capacity * size);  // sorted by expert
    for (long expert = 0; expert < count; expert++) {
        int is_local = !routing->ranks || expert % routing->ranks->size == routing->rank;
        starts[expert] = end;
        for (long row = 0; row < num_rows && end < capacity; row++) {  // a row of NaNs would choose every expert
            if (weights[row * count + expert] == 0) continue;
            if (is_local) memcpy(rows + size * end++, x + row * size, row_bytes);
            else memset(rows + size * end++, 0, row_bytes);
        }
        if (is_local && end > starts[expert]) wanted[num_wanted++] = expert;
    }
    starts[count] = end;
    run_wanted_experts(pool, routing, wanted, num_wanted, starts, rows);
    if (routing->ranks) routing->ranks->sum(rows, end * size);  // exact, since all ranks but one add zeros

    memset(sums, 0, num_rows * row_bytes);
    for (long expert = 0; expert < count; expert++)
        for (long row = 0, i = starts[expert]; i < starts[expert + 1]; row++)
            if (weights[row * count + expert] != 0)
                add_scaled(sums + row * size, rows + size * i++, weights[row * count + expert], size);
    free(rows);
    free(starts);
}

// sums += the shared expert's output for x, which it overwrites. `gates` is scratch for a number for each row.
static void add_shared_expert(ThreadPool *pool, const Routing *routing, const Mlp *shared, float *x, float *gates,
                              float *sums, long num_rows) {
    long size = routing->router.num_inputs;
    if (routing->shared_router.panels) multiply(pool, &routing->shared_router, x, gates, num_rows);
    run_mlp(pool, shared, x, num_rows);
    for (long row = 0; row < num_rows; row++, sums += size, x += size) {
        if (routing->norm.weight) {
            normalise(&routing->post_norm, sums, sums);
            normalise(&routing->shared_post_norm, x, x);
            add_scaled(sums, x, 1, size);
        } else {
            add_scaled(sums, x, sigmoid(splat(gates[row]))[0], size);
        }
    }
}

// x is the normalised `hidden`, and becomes the result.
static void run_experts(ThreadPool *pool, const Routing *routing, const Mlp *shared, const float *hidden, float *x,
                        long num_rows) {
    long size = routing->router.num_inputs, count = routing->router.num_outputs;
    int has_own_norms = routing->norm.weight != NULL;
    float *sums = allocate_floats(2 * num_rows * (size + count)), *input = has_own_norms ? sums + num_rows * size : x;
    float *scores = sums + 2 * num_rows * size, *weights = scores + num_rows * count;
    if (has_own_norms) normalise_rows(pool, &routing->router_norm, hidden, input, num_rows);
    multiply(pool, &routing->router, input, scores, num_rows);
    parallel_rows(pool, num_rows, count * routing->num_routed, choose_experts, &(RouterTask){routing, scores, weights});
    if (has_own_norms) normalise_rows(pool, &routing->norm, hidden, input, num_rows);
    mix_experts(pool, routing, input, weights, sums, num_rows);
    if (shared->up.panels) add_shared_expert(pool, routing, shared, x, scores, sums, num_rows);
    memcpy(x, sums, num_rows * size * sizeof(float));
    free(sums);
}
