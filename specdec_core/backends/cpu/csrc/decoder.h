// A decoder layer. See models/layers/ for what each part means.
#pragma once

#include "attention.h"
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
    Matrix projections[3];  // query, key and value; or a recurrent layer's input_matrices
    Matrix output_gate, output;
    Attention attention;
    Rope rope;
    long is_recurrent, gate_is_silu;
    Mlp mlp;  // in a routed layer, the shared expert
    Routing routing;
    Matrix input_gate, input_down;
    Norm input_norm;
    double residual_scale, output_scale;
} Layer;

// The state of a forward through some layers.
typedef struct {
    ThreadPool *pool;
    const Batch *batch;
    float *hidden;   // [num_tokens, hidden_size]: the residual stream
    float *x;        // the same shape: a block's input, and then its output
    float *cos_sin;  // [num_tokens, MAX_HEAD_DIM]: the cosines, then the sines, of `rope`
    const Rope *rope;
} Forward;

static void compute_cos_sin(const void *context, long token) {
    const Forward *f = context;
    long count = f->rope->num_frequencies;
    for (long i = 0; i < count; i++) {
        float angle = (f->batch->positions[token] + f->rope->shift) * f->rope->frequencies[i];
        f->cos_sin[token * MAX_HEAD_DIM + i] = cosf(angle) * (float)f->rope->scale;
        f->cos_sin[token * MAX_HEAD_DIM + count + i] = sinf(angle) * (float)f->rope->scale;
    }
}

typedef struct {
    const Layer *layer;
    const KvLayer *kv;
    const float *cos_sin;
    float *qkv;
} RopeTask;

INLINE void rotate_pairs(float *restrict first, float *restrict second, const float *restrict cos_sin, long count) {
    for (long i = 0; i < count; i++) {
        float a = first[i], b = second[i];
        first[i] = a * cos_sin[i] - b * cos_sin[count + i];
        second[i] = b * cos_sin[i] + a * cos_sin[count + i];
    }
}

// Normalises a token's heads, if the layer does, and rotates its queries and keys.
static void apply_rope(const void *context, long token) {
    const RopeTask *t = context;
    const Layer *layer = t->layer;
    long count = layer->rope.num_frequencies, num_heads = layer->attention.num_heads;
    long num_kv_heads = layer->attention.only_reads ? 0 : t->kv->num_heads;
    for (long head = 0; head < num_heads + num_kv_heads; head++) {
        float *x = t->qkv + token * qkv_stride(&layer->attention, t->kv) + head * t->kv->head_dim;
        float *value = x + num_kv_heads * t->kv->head_dim;
        if (layer->value_norm.weight && head >= num_heads) normalise(&layer->value_norm, value, value);
        if (layer->query_norm.weight) normalise(head < num_heads ? &layer->query_norm : &layer->key_norm, x, x);
        rotate_pairs(x, x + count, t->cos_sin + token * MAX_HEAD_DIM, count);
    }
}

typedef struct {
    const Layer *layer;
    const float *gates;
    float *heads;
} GateTask;

static void gate_heads(const void *context, long row) {
    const GateTask *g = context;
    long size = g->layer->output_gate.num_outputs;
    for (long i = row * size; i < (row + 1) * size; i += LANES)
        VEC(g->heads + i) *= g->layer->gate_is_silu ? silu(VEC(g->gates + i)) : sigmoid(VEC(g->gates + i));
}

static void add_block_output(const Forward *f, const Layer *layer, const Norm *post_norm) {
    ResidualTask residual = {post_norm, f->x, f->hidden, layer->mlp_norm.size, layer->residual_scale};
    parallel_rows(f->pool, f->batch->num_tokens, residual.size, add_residual, &residual);
}

// The end of attention and of a recurrent layer alike. f->x still holds the normalised input.
static void project_output(const Forward *f, const Layer *layer, float *heads) {
    long num_rows = f->batch->num_tokens;
    if (layer->output_gate.panels) {
        float *gates = allocate_floats(num_rows * layer->output_gate.num_outputs);
        multiply(f->pool, &layer->output_gate, f->x, gates, num_rows);
        parallel_rows(f->pool, num_rows, layer->output_gate.num_outputs, gate_heads, &(GateTask){layer, gates, heads});
        free(gates);
    }
    long size = layer->output.num_inputs / (layer->output.ranks ? layer->output.ranks->size : 1);
    multiply_and_gather(f->pool, &layer->output, (Rows){heads, size}, f->x, num_rows);
    add_block_output(f, layer, &layer->attention_post_norm);
}

// x times three matrices, whose outputs lie side by side in y.
static void multiply_three(ThreadPool *pool, const Matrix *w, float *x, float *y, long num_rows) {
    long second = w[0].num_outputs, third = second + w[1].num_outputs, stride = third + w[2].num_outputs;
    Product products[] = {{w, {y, stride}}, {w + 1, {y + second, stride}}, {w + 2, {y + third, stride}}};
    multiply_all(pool, (Rows){x, w->num_inputs}, num_rows, products, 3);
}

// The attention block. It reads `input`, or with none the normalised hidden state.
static void run_attention(Forward *f, const Layer *layer, const KvLayer *kv, float *input) {
    long num_rows = f->batch->num_tokens, stride = qkv_stride(&layer->attention, kv);
    float *qkv = allocate_floats(num_rows * (stride + layer->output.num_inputs)), *heads = qkv + num_rows * stride;
    if (layer->rope.frequencies && !(f->rope && f->rope->frequencies == layer->rope.frequencies)) {
        f->rope = &layer->rope;
        parallel_for(f->pool, num_rows, compute_cos_sin, f);
    }
    if (!input) {
        normalise_rows(f->pool, &layer->attention_norm, f->hidden, f->x, num_rows);
        input = f->x;
    }
    Product queries = {layer->projections, {qkv, stride}};
    if (layer->attention.only_reads) multiply_all(f->pool, (Rows){input, layer->mlp_norm.size}, num_rows, &queries, 1);
    else multiply_three(f->pool, layer->projections, input, qkv, num_rows);
    parallel_rows(f->pool, num_rows, stride, apply_rope, &(RopeTask){layer, kv, f->cos_sin, qkv});
    attend(f->pool, &(AttentionTask){&layer->attention, kv, f->batch, qkv, heads});
    project_output(f, layer, heads);
    free(qkv);
}

static void run_feed_forward(const Forward *f, const Layer *layer) {
    long num_rows = f->batch->num_tokens;
    normalise_rows(f->pool, &layer->mlp_norm, f->hidden, f->x, num_rows);
    if (layer->routing.experts) run_experts(f->pool, &layer->routing, &layer->mlp, f->hidden, f->x, num_rows);
    else run_mlp(f->pool, &layer->mlp, f->x, num_rows);
    add_block_output(f, layer, &layer->mlp_post_norm);
}

// Gemma 4's third block, which gates the tokens' own embeddings for layer `index`.
static void add_layer_input(const Forward *f, const Layer *layer, long index) {
    long num_rows = f->batch->num_tokens, size = layer->input_gate.num_outputs;
    float *gates = allocate_floats(num_rows * size);
    multiply(f->pool, &layer->input_gate, f->hidden, gates, num_rows);
    for (long row = 0; row < num_rows; row++) {
        const float *input = f->batch->layer_inputs + row * f->batch->num_layer_inputs + index * size;
        float *gate = gates + row * size;
        for (long i = 0; i < size; i += LANES) VEC(gate + i) = gelu_tanh(VEC(gate + i)) * VEC(input + i);
    }
    multiply(f->pool, &layer->input_down, gates, f->x, num_rows);
    add_block_output(f, layer, &layer->input_norm);
    free(gates);
}

// See `layers` in kernels.c.
static void run_layers(ThreadPool *pool, const Layer *layers, const KvLayer *kv, long first, long end,
                       const Batch *batch, float *hidden, float *given) {
    long num_rows = batch->num_tokens, size = layers->mlp_norm.size;
    Forward f = {pool, batch, hidden, allocate_floats(num_rows * (size + MAX_HEAD_DIM))};
    f.cos_sin = f.x + num_rows * size;
    for (long i = first; i < end; i++) {
        const Layer *layer = layers + i;
        if (layer->is_recurrent) {
            normalise_rows(pool, &layer->attention_norm, hidden, f.x, num_rows);
            project_output(&f, layer, given);
        } else {
            run_attention(&f, layer, kv + i, i == first ? given : NULL);
        }
        run_feed_forward(&f, layer);
        if (layer->input_gate.panels) add_layer_input(&f, layer, i);
        scale_floats(hidden, layer->output_scale, num_rows * size);
    }
    free(f.x);
}
