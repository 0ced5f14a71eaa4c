// Causal attention for a ragged batch, read straight from the pages.
//
// A query's sums run over the keys in the order of their positions. Keys that it may not see add an exact zero, so it
// does not matter which other queries share its block. A leaf of a draft tree has its own key past its position, with
// only zeros between.
#pragma once

#include "batch.h"
#include "query_block.h"
#include "thread_pool.h"

typedef struct {
    long num_heads;  // of the queries
    long window;     // a token sees this many, itself included; 0 for all
    double scale;
    long only_reads;     // it has no keys and values of its own, and reads another layer's
    const float *sinks;  // [num_heads], or NULL: a score of each head that joins its softmax and has no value
} Attention;

typedef struct {
    const Attention *attention;
    const KvLayer *kv;
    const Batch *batch;
    const float *qkv;    // [num_tokens, query heads + 2 * KV heads, head_dim]
    float *out;          // [num_tokens, query heads, head_dim]
    long *first_blocks;  // [num_sequences + 1], filled in by `attend`
} AttentionTask;

INLINE long qkv_stride(const Attention *a, const KvLayer *kv) {
    return (a->num_heads + 2 * kv->num_heads) * kv->head_dim;
}

INLINE long queries_per_kv_head(const AttentionTask *t) { return t->attention->num_heads / t->kv->num_heads; }

INLINE void swap(float *a, float *b) {
    float kept = *a;
    *a = *b, *b = kept;
}

// Queries first..last of one KV head. Query n belongs to token n / group, and is number n % group of that head's.
static void attend_block(const AttentionTask *t, long sequence, long head, long first, long last) {
    const Attention *a = t->attention;
    const KvLayer *kv = t->kv;
    const Batch *batch = t->batch;
    long dim = kv->head_dim, group = queries_per_kv_head(t), window = a->window ? a->window : INT32_MAX;

    long earliest = INT32_MAX;
    for (long token = first / group; token <= last / group; token++) earliest = MIN(earliest, batch->positions[token]);
    long first_page = MAX(0, earliest + 1 - window) / PAGE, num_skipped = first_page * PAGE;
    long num_keys = cache_position(batch, sequence, last / group) + 1 - num_skipped;
    const Paging *paging = batch->pagings + kv->group;
    long table_row = batch->table_rows ? batch->table_rows[sequence] : sequence;
    QueryBlock b = {
        .kv = kv,
        .pages = paging->table + table_row * paging->table_stride + first_page,
        .head = head,
        .num_pages = CEIL_DIV(num_keys, PAGE),
        .num_keys = num_keys,
        .num_queries = last + 1 - first,
        .length = ROUND_UP(num_keys, 2 * PAGE),
        .page_bytes = page_bytes(kv),
    };
    b.scores = allocate_floats(b.num_queries * b.length);

    _Alignas(CACHE_LINE) float queries[BLOCK_QUERIES * MAX_HEAD_DIM], denominators[BLOCK_QUERIES];
    for (long n = first; n <= last; n++) {
        const float *query = t->qkv + n / group * qkv_stride(a, kv) + (head * group + n % group) * dim;
        rotate(query, queries + (n - first) * dim, kv->rotation, dim);
    }
    score_keys(&b, queries);

    for (long n = first; n <= last; n++) {
        long end = batch->positions[n / group] + 1 - num_skipped;
        float *scores = b.scores + (n - first) * b.length;
        float *own_score = scores + cache_position(batch, sequence, n / group) - num_skipped;
        float sink = a->sinks ? a->sinks[head * group + n % group] : -INFINITY;
        swap(own_score, scores + end - 1);  // a leaf's weights are summed as if it lay at its position
        denominators[n - first] = softmax_numerators(scores, b.length, MAX(0, end - window), end, a->scale, sink);
        swap(own_score, scores + end - 1);
    }

    _Alignas(CACHE_LINE) Sums sums[MAX_HEAD_DIM / (2 * LANES)][BLOCK_QUERIES];
    long num_strips = CEIL_DIV(dim, 2 * LANES);
    for (long strip = 0; strip < num_strips; strip++) memset(sums[strip], 0, b.num_queries * sizeof(Sums));
    sum_values(&b, sums[0]);
    for (long n = first; n <= last; n++) {
        _Alignas(CACHE_LINE) float output[MAX_HEAD_DIM];
        for (long strip = 0; strip < num_strips; strip++) {
            VEC(output + 2 * LANES * strip) = sums[strip][n - first].low / denominators[n - first];
            VEC(output + 2 * LANES * strip + LANES) = sums[strip][n - first].high / denominators[n - first];
        }
        rotate(output, t->out + (n / group * a->num_heads + head * group + n % group) * dim, kv->unrotation, dim);
    }
    free(b.scores);
}

INLINE long count_blocks(const AttentionTask *t, long sequence) {
    long num_tokens = t->batch->starts[sequence + 1] - t->batch->starts[sequence];
    return CEIL_DIV(num_tokens * queries_per_kv_head(t), BLOCK_QUERIES);
}

// Items run through the KV heads, and in each through all sequences' blocks. That spreads a long one over threads.
static void attend_item(const void *context, long item) {
    const AttentionTask *t = context;
    long num_sequences = t->batch->num_sequences, num_blocks = t->first_blocks[num_sequences];
    long block = item % num_blocks, sequence = 0;
    for (long after = num_sequences; after - sequence > 1;) {
        long middle = (sequence + after) / 2;
        if (block < t->first_blocks[middle]) after = middle;
        else sequence = middle;
    }
    long group = queries_per_kv_head(t), end = t->batch->starts[sequence + 1] * group;
    long first = t->batch->starts[sequence] * group + (block - t->first_blocks[sequence]) * BLOCK_QUERIES;
    attend_block(t, sequence, item / num_blocks, first, MIN(first + BLOCK_QUERIES, end) - 1);
}

static void store_head(const void *context, long head) {
    const AttentionTask *t = context;
    const KvLayer *kv = t->kv;
    for (long token = 0; token < t->batch->num_tokens; token++) {
        const float *row = t->qkv + token * qkv_stride(t->attention, kv);
        const float *key = row + (t->attention->num_heads + head) * kv->head_dim;
        write_token(kv, t->batch->pagings[kv->group].slots[token], head, key, key + kv->num_heads * kv->head_dim);
    }
}

// For a batch that is a single block, which saves a loop.
static void store_and_attend_head(const void *context, long head) {
    store_head(context, head);
    attend_item(context, head);
}

static void attend(ThreadPool *pool, AttentionTask *t) {
    long num_sequences = t->batch->num_sequences, num_heads = t->kv->num_heads;
    t->first_blocks = allocate((num_sequences + 1) * sizeof(long));
    t->first_blocks[0] = 0;
    for (long i = 0; i < num_sequences; i++) t->first_blocks[i + 1] = t->first_blocks[i] + count_blocks(t, i);
    long num_blocks = t->first_blocks[num_sequences];
    if (t->attention->only_reads) {
        parallel_for(pool, num_heads * num_blocks, attend_item, t);
    } else if (num_blocks == 1) {
        parallel_for(pool, num_heads, store_and_attend_head, t);
    } else {
        parallel_for(pool, num_heads, store_head, t);
        parallel_for(pool, num_heads * num_blocks, attend_item, t);
    }
    free(t->first_blocks);
}
