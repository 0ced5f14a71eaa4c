// A whole Llama-shaped forward, with no return to Python between its layers.
#pragma once

#include "attention.h"
#include "matmul.h"

typedef struct {
    const float *attention_norm, *mlp_norm;  // [hidden_size]
    const float *query_norm, *key_norm;      // [head_dim], or NULL
    Matrix qkv, out, gate_up, down;
    Attention attention;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    const float *frequencies;  // [num_frequencies], of the rotary embedding
    long num_layers, num_frequencies;
    double rotary_scale, epsilon;
} Decoder;

static void normalise(const float *x, const float *weight, float *y, long size, float epsilon) {
    Vec squares = {0};
    for (long i = 0; i < size; i += LANES) squares += VEC(x + i) * VEC(x + i);
    float scale = 1 / sqrtf(sum_lanes(squares) / size + epsilon);
    for (long i = 0; i < size; i += LANES) VEC(y + i) = VEC(x + i) * scale * VEC(weight + i);
}

static void normalise_rows(Worker *worker, const float *x, const float *weight, float *y, long num_rows, long size,
                           float epsilon) {
    SHARED_FOR(worker, row, num_rows) normalise(x + row * size, weight, y + row * size, size, epsilon);
}

// turns is [num_tokens, 2, num_frequencies]: cosines, then sines.
static void fill_turns(Worker *worker, const Decoder *d, const Batch *batch, float *turns) {
    long n = d->num_frequencies;
    SHARED_FOR(worker, token, batch->num_tokens)
        for (long i = 0; i < n; i++) {
            float angle = batch->positions[token] * d->frequencies[i];
            turns[2 * n * token + i] = cosf(angle) * (float)d->rotary_scale;
            turns[2 * n * token + n + i] = sinf(angle) * (float)d->rotary_scale;
        }
}

static void embed_positions(Worker *worker, const Decoder *d, const Layer *layer, const KvLayer *kv, long num_tokens,
                            const float *turns, float *qkv) {
    long n = d->num_frequencies, dim = kv->head_dim, num_heads = layer->attention.num_heads;
    SHARED_FOR(worker, token, num_tokens)
        for (long head = 0; head < num_heads + kv->num_heads; head++) {
            float *x = qkv + token * layer->qkv.num_outputs + head * dim;
            const float *cos = turns + 2 * n * token, *sin = cos + n;
            if (layer->query_norm) normalise(x, head < num_heads ? layer->query_norm : layer->key_norm, x, dim, d->epsilon);
            for (long i = 0; i < n; i++) {
                float a = x[i], b = x[n + i];
                x[i] = a * cos[i] - b * sin[i];
                x[n + i] = b * cos[i] + a * sin[i];
            }
        }
}

// hidden comes in as embeddings and leaves normalised. `narrow`, `wide` and `turns` are scratch.
static void run_layers(Worker *worker, const Decoder *d, const KvLayer *kv, const Batch *batch, float *hidden,
                       float *narrow, float *wide, float *turns) {
    long rows = batch->num_tokens, size = d->layers->qkv.num_inputs;
    fill_turns(worker, d, batch, turns);
    for (const Layer *layer = d->layers; layer < d->layers + d->num_layers; layer++, kv++) {
        normalise_rows(worker, hidden, layer->attention_norm, narrow, rows, size, d->epsilon);
        multiply(worker, &layer->qkv, narrow, wide, rows, STORE);
        embed_positions(worker, d, layer, kv, rows, turns, wide);
        attend(worker, &layer->attention, kv, batch, wide, narrow);
        multiply(worker, &layer->out, narrow, hidden, rows, ADD);

        normalise_rows(worker, hidden, layer->mlp_norm, narrow, rows, size, d->epsilon);
        multiply(worker, &layer->gate_up, narrow, wide, rows, GATE);
        multiply(worker, &layer->down, wide, hidden, rows, ADD);
    }
    normalise_rows(worker, hidden, d->final_norm, hidden, rows, size, d->epsilon);
}
