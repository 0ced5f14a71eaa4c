// A layer of a ModelSpec. See spec.py for what each part means.
#pragma once

#include "attention.h"
#include "delta_net.h"
#include "experts.h"

typedef struct {
    const float *frequencies;  // shared by the layers whose RoPE is the same
    long num_frequencies;
    double scale;
    long shift;
} Rope;

// A matrix that the layer does not have has no panels.
typedef struct {
    Norm attention_norm, attention_post_norm, mlp_norm, mlp_post_norm, query_norm, key_norm, value_norm;
    Matrix projections[3];  // query, key and value; or delta_qkv, delta_beta and delta_alpha
    Matrix output_gate, output;
    Attention attention;
    Rope rope;
    DeltaNet delta_net;
    Mlp mlp;  // in a routed layer, the shared expert
    Routing routing;
    Matrix input_gate, input_down;
    Norm input_norm;
    double residual_scale, output_scale;
} Layer;

// One call's pass through some layers.
typedef struct {
    Team *team;
    const Batch *batch;
    float *hidden;  // [num_tokens, hidden_size]: the residual stream
    float *x;       // the same shape: a block's input, and then its output
    float *turns;   // [num_tokens, MAX_HEAD_DIM]: the cosines, then the sines, of `rope`
    const Rope *rope;
} Pass;

static void fill_turns(const void *context, long token) {
    const Pass *p = context;
    long count = p->rope->num_frequencies;
    for (long i = 0; i < count; i++) {
        float angle = (p->batch->positions[token] + p->rope->shift) * p->rope->frequencies[i];
        p->turns[token * MAX_HEAD_DIM + i] = cosf(angle) * (float)p->rope->scale;
        p->turns[token * MAX_HEAD_DIM + count + i] = sinf(angle) * (float)p->rope->scale;
    }
}

typedef struct {
    const Layer *layer;
    const KvLayer *kv;
    const float *turns;
    float *qkv;
} Turning;

INLINE void turn(float *restrict first, float *restrict second, const float *restrict turns, long count) {
    for (long i = 0; i < count; i++) {
        float a = first[i], b = second[i];
        first[i] = a * turns[i] - b * turns[count + i];
        second[i] = b * turns[i] + a * turns[count + i];
    }
}

static void apply_rope(const void *context, long token) {
    const Turning *t = context;
    const Layer *layer = t->layer;
    long count = layer->rope.num_frequencies, num_heads = layer->attention.num_heads;
    long num_kv_heads = layer->attention.only_reads ? 0 : t->kv->num_heads;
    for (long head = 0; head < num_heads + num_kv_heads; head++) {
        float *x = t->qkv + token * qkv_stride(&layer->attention, t->kv) + head * t->kv->head_dim;
        float *value = x + num_kv_heads * t->kv->head_dim;
        if (layer->value_norm.weight && head >= num_heads) normalise(&layer->value_norm, value, value);
        if (layer->query_norm.weight) normalise(head < num_heads ? &layer->query_norm : &layer->key_norm, x, x);
        turn(x, x + count, t->turns + token * MAX_HEAD_DIM, count);
    }
}

typedef struct {
    const Layer *layer;
    const float *gates;
    float *heads;
} Gating;

static void gate_heads(const void *context, long row) {
    const Gating *g = context;
    long size = g->layer->output_gate.num_outputs;
    for (long i = row * size; i < (row + 1) * size; i += LANES)
        VEC(g->heads + i) *= g->layer->delta_net.conv ? silu(VEC(g->gates + i)) : sigmoid(VEC(g->gates + i));
}

static void add_to_hidden(const Pass *p, const Layer *layer, const Norm *post_norm) {
    Residual residual = {post_norm, p->x, p->hidden, layer->mlp_norm.size, layer->residual_scale};
    share_loop(p->team, p->batch->num_tokens, add_residual, &residual);
}

// The end of attention and of a delta net alike. p->x still holds the normalised input.
static void project_heads(const Pass *p, const Layer *layer, float *heads) {
    long num_rows = p->batch->num_tokens;
    if (layer->output_gate.panels) {
        float *gates = allocate_floats(num_rows * layer->output_gate.num_outputs);
        multiply(p->team, &layer->output_gate, p->x, gates, num_rows);
        share_loop(p->team, num_rows, gate_heads, &(Gating){layer, gates, heads});
        free(gates);
    }
    long size = layer->output.num_inputs / (layer->output.ranks ? layer->output.ranks->size : 1);
    multiply_out(p->team, &layer->output, (Rows){heads, size}, p->x, num_rows);
    add_to_hidden(p, layer, &layer->attention_post_norm);
}

// x times three matrices, whose outputs lie side by side in y.
static void multiply_three(Team *team, const Matrix *w, float *x, float *y, long num_rows) {
    long second = w[0].num_outputs, third = second + w[1].num_outputs, stride = third + w[2].num_outputs;
    Product products[] = {{w, {y, stride}}, {w + 1, {y + second, stride}}, {w + 2, {y + third, stride}}};
    multiply_all(team, (Rows){x, w->num_inputs}, num_rows, products, 3);
}

// It reads `input`, or with none the normalised hidden state.
static void run_attention(Pass *p, const Layer *layer, const KvLayer *kv, float *input) {
    long num_rows = p->batch->num_tokens, stride = qkv_stride(&layer->attention, kv);
    float *qkv = allocate_floats(num_rows * (stride + layer->output.num_inputs)), *heads = qkv + num_rows * stride;
    if (layer->rope.frequencies && !(p->rope && p->rope->frequencies == layer->rope.frequencies)) {
        p->rope = &layer->rope;
        share_loop(p->team, num_rows, fill_turns, p);
    }
    if (!input) normalise_rows(p->team, &layer->attention_norm, p->hidden, input = p->x, num_rows);
    if (!layer->attention.only_reads) multiply_three(p->team, layer->projections, input, qkv, num_rows);
    else multiply_all(p->team, (Rows){input, layer->mlp_norm.size}, num_rows, &(Product){layer->projections, {qkv, stride}}, 1);
    share_loop(p->team, num_rows, apply_rope, &(Turning){layer, kv, p->turns, qkv});
    attend(p->team, &(Attending){&layer->attention, kv, p->batch, qkv, heads});
    project_heads(p, layer, heads);
    free(qkv);
}

static void run_feed_forward(const Pass *p, const Layer *layer) {
    long num_rows = p->batch->num_tokens;
    normalise_rows(p->team, &layer->mlp_norm, p->hidden, p->x, num_rows);
    if (layer->routing.experts) run_experts(p->team, &layer->routing, &layer->mlp, p->hidden, p->x, num_rows);
    else run_mlp(p->team, &layer->mlp, p->x, num_rows);
    add_to_hidden(p, layer, &layer->mlp_post_norm);
}

// What Gemma 4 does at the end of layer `index`.
static void finish_layer(const Pass *p, const Layer *layer, long index) {
    long num_rows = p->batch->num_tokens, size = layer->input_gate.num_outputs;
    if (size) {
        float *gates = allocate_floats(num_rows * size);
        multiply(p->team, &layer->input_gate, p->hidden, gates, num_rows);
        for (long row = 0; row < num_rows; row++) {
            const float *input = p->batch->layer_inputs + row * p->batch->num_layer_inputs + index * size;
            for (long i = 0; i < size; i += LANES) VEC(gates + row * size + i) = gelu_tanh(VEC(gates + row * size + i)) * VEC(input + i);
        }
        multiply(p->team, &layer->input_down, gates, p->x, num_rows);
        add_to_hidden(p, layer, &layer->input_norm);
        free(gates);
    }
    if (layer->output_scale != 1)
        for (long i = 0; i < num_rows * layer->mlp_norm.size; i += LANES) VEC(p->hidden + i) *= (float)layer->output_scale;
}
