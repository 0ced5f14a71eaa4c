// The entry points that library.py calls. Python owns every buffer that crosses here, and all are contiguous.
#include "decoder.h"
#include "delta_net.h"
#include "sampling.h"

const char *instruction_set(void) { return INSTRUCTION_SET_NAME; }

void wake_workers(void) { end_call(begin_call(0)); }

void rest_workers(void) {
    ThreadPool *pool = pthread_getspecific(thread_pool_key);
    if (pool) pool->awake_until_ns = 0;
}

void linear(long num_threads, const Matrix *w, const float *x, float *y, long num_rows) {
    ThreadPool *pool = begin_call(num_threads);
    multiply(pool, w, x, y, num_rows);
    end_call(pool);
}

typedef struct {
    const Matrix *table;
    const int64_t *ids;
    float *y;
} EmbedTask;

static void embed_token(const void *context, long token) {
    const EmbedTask *l = context;
    read_row(l->table, l->ids[token], l->y + token * l->table->num_inputs);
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

void attention(long num_threads, const Attention *a, const KvLayer *kv, const Batch *batch, const float *qkv, float *out) {
    ThreadPool *pool = begin_call(num_threads);
    attend(pool, &(AttentionTask){a, kv, batch, qkv, out});
    end_call(pool);
}

// Layers first..end of a model, with kv[i] for layer i. Only the first may be recurrent: Python keeps the states, so
// it runs `recurrent_inputs` and that layer's own kernel, and passes the result as `given`. If the first attends,
// `given` may be the input of its attention.
void layers(long num_threads, const Layer *layers, const KvLayer *kv, long first, long end, const Batch *batch,
            float *hidden, float *given) {
    long num_rows = batch->num_tokens, size = layers->mlp_norm.size;
    Forward p = {begin_call(num_threads), batch, hidden, allocate_floats(num_rows * (size + MAX_HEAD_DIM))};
    p.cos_sin = p.x + num_rows * size;
    for (long i = first; i < end; i++) {
        if (layers[i].is_recurrent) {
            normalise_rows(p.pool, &layers[i].attention_norm, hidden, p.x, num_rows);
            project_output(&p, layers + i, given);
        } else {
            run_attention(&p, layers + i, kv + i, i == first ? given : NULL);
        }
        run_feed_forward(&p, layers + i);
        finish_layer(&p, layers + i, i);
    }
    free(p.x);
    end_call(p.pool);
}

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
    parallel_for(pool, num_rows, sample_row, &(SampleTask){scores, draws, token_ids, confidences, vocab_size, num_ranks});
    end_call(pool);
}
