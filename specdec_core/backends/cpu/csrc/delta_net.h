// The gated delta rule, a token at a time, so that the state is the same bits however a sequence is cut into forwards.
#pragma once

#include "kv_cache.h"
#include "norm.h"

// As in models/layers/delta_net.py.
typedef struct {
    const float *conv;         // [conv_size, conv_dim]
    const float *rate, *step;  // [num_value_heads]
    Norm norm;
    long num_key_heads, num_value_heads, key_dim, value_dim, conv_size;
} DeltaNet;

// As Rule in backends/recurrent.py.
typedef struct {
    const DeltaNet *net;
    const float *inputs;  // [conv_size - 1 + num_tokens, conv_dim + 2 * num_value_heads]
    float *state;         // [num_value_heads, key_dim, value_dim]
    float *out;           // [num_tokens, num_value_heads, value_dim], normalised
    long num_tokens;
} Recurrence;

INLINE long conv_dim(const DeltaNet *net) {
    return 2 * net->num_key_heads * net->key_dim + net->num_value_heads * net->value_dim;
}

INLINE long input_stride(const DeltaNet *net) { return conv_dim(net) + 2 * net->num_value_heads; }

// `size` channels from `first` on, of the token whose window starts at `inputs`.
static void convolve(const DeltaNet *net, const float *inputs, long first, long size, float *out) {
    for (long i = first; i < first + size; i += LANES) {
        Vec sums = {0};
        for (long tap = 0; tap < net->conv_size; tap++)
            sums = fused(VEC(inputs + tap * input_stride(net) + i), VEC(net->conv + tap * conv_dim(net) + i), sums);
        VEC(out + i - first) = silu(sums);
    }
}

static void scale_to_length(float *x, long size, float length) {
    float scale = length / sqrtf(sum_squares(x, 0, size) + 1e-6f);
    for (long i = 0; i < size; i += LANES) VEC(x + i) *= scale;
}

static void run_delta_head(const void *context, long head) {
    const Recurrence *r = context;
    const DeltaNet *net = r->net;
    long keys = net->key_dim, values = net->value_dim, key_head = head / (net->num_value_heads / net->num_key_heads);
    float query[MAX_HEAD_DIM], key[MAX_HEAD_DIM], value[MAX_HEAD_DIM], *state = r->state + head * keys * values;
    for (long token = 0; token < r->num_tokens; token++) {
        const float *window = r->inputs + token * input_stride(net);
        convolve(net, window, key_head * keys, keys, query);
        convolve(net, window, (net->num_key_heads + key_head) * keys, keys, key);
        convolve(net, window, 2 * net->num_key_heads * keys + head * values, values, value);
        scale_to_length(query, keys, 1 / sqrtf(keys));
        scale_to_length(key, keys, 1);

        const float *gates = window + (net->conv_size - 1) * input_stride(net) + conv_dim(net) + head;
        float beta = 1 / (1 + expf(-gates[0])), alpha = gates[net->num_value_heads] + net->step[head];
        float decay = expf(net->rate[head] * (alpha > 20 ? alpha : log1pf(expf(alpha))));

        float recalled[MAX_HEAD_DIM], *out = r->out + (token * net->num_value_heads + head) * values;
        memset(recalled, 0, values * sizeof(float));
        memset(out, 0, values * sizeof(float));
        for (long k = 0; k < keys; k++) add_scaled(recalled, state + k * values, key[k], values);
        for (long i = 0; i < values; i += LANES) VEC(value + i) = (VEC(value + i) - VEC(recalled + i) * decay) * beta;
        for (long k = 0; k < keys; k++)
            for (long i = 0; i < values; i += LANES) {
                Vec next = fused(splat(key[k]), VEC(value + i), VEC(state + k * values + i) * decay);
                VEC(state + k * values + i) = next;
                VEC(out + i) = fused(splat(query[k]), next, VEC(out + i));
            }
        normalise(&net->norm, out, out);
    }
}

void delta_rule(long num_threads, const DeltaNet *net, const float *inputs, float *state, float *out, long num_tokens) {
    ThreadPool *pool = begin_call(num_threads);
    parallel_for(pool, net->num_value_heads, run_delta_head, &(Recurrence){net, inputs, state, out, num_tokens});
    end_call(pool);
}
