// The entry points that library.py calls. Python owns every buffer that crosses here, and all are contiguous.
#include "decoder.h"
#include "sampling.h"

const char *instruction_set(void) { return INSTRUCTION_SET_NAME; }

void linear(long num_threads, const Matrix *w, const float *x, float *y, long num_rows) {
    Team *team = begin_call(num_threads);
    multiply(team, w, x, y, num_rows);
    end_call(team);
}

typedef struct {
    const Matrix *table;
    const int64_t *ids;
    float *y;
} Lookup;

static void embed_token(const void *context, long token) {
    const Lookup *l = context;
    read_row(l->table, l->ids[token], l->y + token * l->table->num_inputs);
}

void embed(long num_threads, const Matrix *table, const int64_t *ids, float *y, long num_ids) {
    Team *team = begin_call(num_threads);
    share_loop(team, num_ids, embed_token, &(Lookup){table, ids, y});
    end_call(team);
}

void norm(long num_threads, const Norm *norm, const float *x, float *y, long num_rows) {
    Team *team = begin_call(num_threads);
    normalise_rows(team, norm, x, y, num_rows);
    end_call(team);
}

void attention(long num_threads, const Attention *a, const KvLayer *kv, const Batch *batch, const float *qkv, float *out) {
    Team *team = begin_call(num_threads);
    attend(team, &(Attending){a, kv, batch, qkv, out});
    end_call(team);
}

// Layers first..end of a model, with kv[i] for layer i. Only the first may be a delta net: Python keeps the states, so
// it runs `delta_inputs` and `delta_rule` for that layer, and passes the result as `given`. If the first attends,
// `given` may be the input of its attention.
void layers(long num_threads, const Layer *layers, const KvLayer *kv, long first, long end, const Batch *batch,
            float *hidden, float *given) {
    long num_rows = batch->num_tokens, size = layers->mlp_norm.size;
    Pass p = {begin_call(num_threads), batch, hidden, allocate_floats(num_rows * (size + MAX_HEAD_DIM))};
    p.turns = p.x + num_rows * size;
    for (long i = first; i < end; i++) {
        if (layers[i].delta_net.conv) {
            normalise_rows(p.team, &layers[i].attention_norm, hidden, p.x, num_rows);
            project_heads(&p, layers + i, given);
        } else {
            run_attention(&p, layers + i, kv + i, i == first ? given : NULL);
        }
        run_feed_forward(&p, layers + i);
        finish_layer(&p, layers + i, i);
    }
    free(p.x);
    end_call(p.team);
}

void delta_inputs(long num_threads, const Layer *layer, const float *hidden, float *inputs, long num_rows) {
    Team *team = begin_call(num_threads);
    float *x = allocate_floats(num_rows * layer->attention_norm.size);
    normalise_rows(team, &layer->attention_norm, hidden, x, num_rows);
    multiply_three(team, layer->projections, x, inputs, num_rows);
    free(x);
    end_call(team);
}

void delta_rule(long num_threads, const DeltaNet *net, const float *inputs, float *state, float *out, long num_tokens) {
    Team *team = begin_call(num_threads);
    share_loop(team, net->num_value_heads, run_delta_head, &(Recurrence){net, inputs, state, out, num_tokens});
    end_call(team);
}

// With no number of threads given, it uses those of the caller's last forward.
void sample(long num_threads, const float *scores, const Draw *draws, int32_t *token_ids, float *confidences,
            long num_rows, long vocab_size, long num_ranks) {
    Team *last = pthread_getspecific(own_team), *team = begin_call(num_threads ? num_threads : last ? last->num_threads : 1);
    share_loop(team, num_rows, sample_row, &(Sampling){scores, draws, token_ids, confidences, vocab_size, num_ranks});
    end_call(team);
}
