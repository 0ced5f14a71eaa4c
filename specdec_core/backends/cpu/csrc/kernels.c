// The entry points that library.py calls. Python owns every buffer that crosses here, and all are contiguous.
#include "decoder.h"
#include "delta_net.h"
#include "loading.h"
#include "sampling.h"
#include "short_conv.h"

const char *instruction_set(void) { return INSTRUCTION_SET_NAME; }

void wake_workers(void) { end_call(begin_call(0)); }

void rest_workers(void) {
    ThreadPool *pool = pthread_getspecific(thread_pool_key);
    if (pool) pool->awake_until_ns = 0;
}

// These three run on the calling thread.
void plan_integers(long num_threads, Matrix *w) {
    w->panel_bytes = integer_panel_bytes(w);
    choose_integer_kernel(w);
}

void pack_integers(long num_threads, const Matrix *w, const IntegerRows *rows, long first_panel, long num_panels) {
    for (long i = 0; i < num_panels; i++)
        pack_integer_panel(w, rows, i, w->panels + (first_panel + i) * w->panel_bytes);
}

void rounded_inputs(long num_threads, const Matrix *w, const float *x, float *y, long num_rows) {
    for (long row = 0; row < num_rows; row++) round_inputs(w, x + row * w->num_inputs, y + row * w->num_inputs);
}

void load_matrix(long num_threads, const Matrix *w, FileRows *rows) {
    ThreadPool *pool = begin_call(num_threads);
    int file = open(rows->path, O_RDONLY | O_CLOEXEC);
    parallel_for(pool, num_panels(w), load_panel, &(LoadTask){w, rows, file});
    close(file);
    end_call(pool);
}

void linear(long num_threads, const Matrix *w, const float *x, float *y, long num_rows) {
    ThreadPool *pool = begin_call(num_threads);
    multiply(pool, w, x, y, num_rows);
    end_call(pool);
}

void embed(long num_threads, const Matrix *table, const int64_t *ids, float *y, long num_ids) {
    ThreadPool *pool = begin_call(num_threads);
    parallel_for(pool, num_ids, embed_token, &(EmbedTask){table, ids, y});
    end_call(pool);
}

void norm(long num_threads, const Norm *norm, const float *x, float *y, long num_rows) {
    ThreadPool *pool = begin_call(num_threads);
    normalise_rows(pool, norm, x, y, num_rows);
    end_call(pool);
}

void attention(long num_threads, const Attention *a, const KvLayer *kv, const Batch *batch, const float *qkv,
               float *out) {
    ThreadPool *pool = begin_call(num_threads);
    attend(pool, &(AttentionTask){a, kv, batch, qkv, out});
    end_call(pool);
}

// Layers first..end of a model, with kv[i] for layer i. Only the first may be recurrent: Python keeps the states, so
// it runs `recurrent_inputs` and that layer's own kernel, and passes the result as `given`. If the first attends,
// `given` may be the input of its attention.
void layers(long num_threads, const Layer *layers, const KvLayer *kv, long first, long end, const Batch *batch,
            float *hidden, float *given) {
    ThreadPool *pool = begin_call(num_threads);
    run_layers(pool, layers, kv, first, end, batch, hidden, given);
    end_call(pool);
}

typedef struct {
    Matrix embedding, head;
    Norm norm;
    const Layer *layers;
    const KvLayer *kv;
    long num_layers;
    double embedding_scale;
} Model;

// A whole model with no recurrent layer. `hidden` gets every token's state after the last norm.
void forward(long num_threads, const Model *model, const Batch *batch, const int64_t *token_ids,
             const int64_t *logit_rows, long num_logits, float *hidden, float *logits) {
    ThreadPool *pool = begin_call(num_threads);
    long num_tokens = batch->num_tokens, size = model->norm.size;
    parallel_for(pool, num_tokens, embed_token, &(EmbedTask){&model->embedding, token_ids, hidden});
    scale_floats(hidden, model->embedding_scale, num_tokens * size);
    run_layers(pool, model->layers, model->kv, 0, model->num_layers, batch, hidden, NULL);
    normalise_rows(pool, &model->norm, hidden, hidden, num_tokens);

    float *rows = allocate_floats(num_logits * size);
    for (long i = 0; i < num_logits; i++) memcpy(rows + i * size, hidden + logit_rows[i] * size, size * sizeof(float));
    multiply(pool, &model->head, rows, logits, num_logits);
    free(rows);
    end_call(pool);
}

// The projections that a recurrent layer's own kernel takes.
void recurrent_inputs(long num_threads, const Layer *layer, const float *hidden, float *inputs, long num_rows) {
    ThreadPool *pool = begin_call(num_threads);
    float *x = allocate_floats(num_rows * layer->attention_norm.size);
    normalise_rows(pool, &layer->attention_norm, hidden, x, num_rows);
    multiply_three(pool, layer->projections, x, inputs, num_rows);
    free(x);
    end_call(pool);
}

void sample(long num_threads, const float *scores, const Draw *draws, int32_t *token_ids, float *confidences,
            long num_rows, long vocab_size, long num_ranks) {
    ThreadPool *pool = begin_call(num_threads);
    SampleTask task = {scores, draws, token_ids, confidences, vocab_size, num_ranks};
    parallel_for(pool, num_rows, sample_row, &task);
    end_call(pool);
}
