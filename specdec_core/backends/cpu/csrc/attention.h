// Causal attention for a ragged batch, read straight from the pages.
//
// A query's sums run over the keys in the order of their positions. Keys that it may not see add an exact zero, so it
// does not matter which other queries share its pass. A leaf's own key lies past its position, with only zeros between.
#pragma once

#include "kv_cache.h"
#include "thread_pool.h"

// As Paging and ForwardBatch in interface.py.
typedef struct {
    const int64_t *slots, *table;
    long table_stride;
} Paging;

typedef struct {
    const int64_t *positions, *starts, *table_rows;
    const float *layer_inputs;  // [num_tokens, num_layer_inputs], or NULL
    long num_tokens, num_sequences, num_layer_inputs;
    Paging pagings[2];
} Batch;

typedef struct {
    long num_heads;  // of the queries
    long window;     // a token sees this many, itself included; 0 for all
    double scale;
    long only_reads;  // another layer's keys and values
    const float *sinks;  // [num_heads], or NULL: a score of each head that joins its softmax and has no value
} Attention;

enum { PAGES_AHEAD = 4 };     // of what is being read, that are prefetched
enum { BLOCK_QUERIES = 24 };  // queries that share one pass over the pages

// Queries of one sequence that read the same KV head.
typedef struct {
    const KvLayer *kv;
    const int64_t *pages;  // from the first that any of the queries sees
    long head, num_pages, num_keys, num_queries;
    long length;    // num_keys, rounded up to an even number of pages
    float *scores;  // [num_queries, length]
    long page_bytes;
} QueryBlock;

INLINE long page_index(const QueryBlock *b, long page) {
    return b->pages[MIN(page, b->num_pages - 1)] * b->kv->num_heads + b->head;
}

INLINE const char *page_at(const QueryBlock *b, const char *pool, long page) {
    return pool + page_index(b, page) * b->page_bytes;
}

// Pages lie anywhere, so the processor cannot guess the next. After the last keys come the first values.
INLINE const char *page_ahead(const QueryBlock *b, const char *pool, long page) {
    page += PAGES_AHEAD;
    return page < b->num_pages || pool == b->kv->values ? page_at(b, pool, page) : page_at(b, b->kv->values, page - b->num_pages);
}

static void scale_scores(const QueryBlock *b, const float *scales) {
    for (long page = 0; scales && page < b->num_pages; page++)
        for (long query = 0; query < b->num_queries; query++)
            for (long i = 0; i < PAGE; i += LANES)
                VEC(b->scores + query * b->length + page * PAGE + i) *= VEC(scales + page_index(b, page) * PAGE + i);
}

// Two pages at a time: one for each vector of the tile.
static void score_keys(const QueryBlock *b, const float *queries) {
    const KvLayer *kv = b->kv;
    long dim = kv->head_dim, size = decoded_bytes(kv);
    _Alignas(CACHE_LINE) float decoded[2][PAGE * MAX_HEAD_DIM];
    for (long page = 0; page < MIN(PAGES_AHEAD, b->num_pages); page++)
        for (long i = 0; i < b->page_bytes; i += CACHE_LINE) __builtin_prefetch(page_at(b, kv->keys, page) + i);
    long ahead_stride = b->page_bytes / dim;
    for (long page = 0; page < b->num_pages; page += 2) {
        const char *ahead[] = {page_ahead(b, kv->keys, page), page_ahead(b, kv->keys, page + 1)};
        const char *low = decode(kv, page_at(b, kv->keys, page), PAGE * dim, decoded[0]);
        const char *high = decode(kv, page_at(b, kv->keys, page + 1), PAGE * dim, decoded[1]);
        for (long token = 0; token < PAGE; token += LANES)
            for (long first = 0; first < b->num_queries; first += TILE_ROWS) {
                long count = MIN(TILE_ROWS, b->num_queries - first);
                Sums sums[TILE_ROWS];
                memset(sums, 0, count * sizeof(Sums));
                Columns keys = {low + token * size, high + token * size, dim, PAGE * size,
                                ahead[token / LANES % 2], ahead_stride, ahead[1] - ahead[0]};
                multiply_tile(sums, queries + first * dim, dim, count, &keys, decoded_format(kv));
                float *scores = b->scores + first * b->length + page * PAGE + token;
                for (long i = 0; i < count; i++, scores += b->length) VEC(scores) = sums[i].low, VEC(scores + PAGE) = sums[i].high;
            }
    }
    scale_scores(b, kv->key_scales);
}

// Turn scores[begin:end] into weights and the rest into zeros. Returns the weights' sum.
static float softmax_numerators(float *scores, long length, long begin, long end, float scale, float sink) {
    for (long i = 0; i < begin; i++) scores[i] = -INFINITY;
    for (long i = end; i < length; i++) scores[i] = -INFINITY;
    Vec tops = splat(-INFINITY), sums = {0};
    for (long i = 0; i < length; i += LANES) tops = blend(VEC(scores + i) > tops, VEC(scores + i), tops);
    float top = -INFINITY;
    for (int i = 0; i < LANES; i++) top = MAX(top, tops[i]);
    for (long i = 0; i < length; i += LANES) sums += VEC(scores + i) = exp_lanes((VEC(scores + i) - top) * scale);
    return sum_lanes(sums) + expf(sink - top * scale);
}

// sums[strip, BLOCK_QUERIES] holds 2 * LANES channels each. A last strip of one vector takes it twice.
static void sum_values(const QueryBlock *b, Sums *sums) {
    const KvLayer *kv = b->kv;
    long dim = kv->head_dim, size = decoded_bytes(kv);
    _Alignas(CACHE_LINE) float decoded[PAGE * MAX_HEAD_DIM];
    long ahead_stride = CEIL_DIV(b->page_bytes, PAGE * CEIL_DIV(dim, 2 * LANES));
    scale_scores(b, kv->value_scales);
    for (long page = 0; page < b->num_pages; page++) {
        const char *data = decode(kv, page_at(b, kv->values, page), dim, decoded);
        const char *ahead = page_ahead(b, kv->values, page);
        long depth = MIN(PAGE, b->num_keys - page * PAGE);  // the rest of a page is left over from others
        for (long channel = 0; channel < dim; channel += 2 * LANES, ahead += PAGE * ahead_stride) {
            Columns values = {data + channel * size, data + MIN(channel + LANES, dim - LANES) * size, depth, dim * size,
                              ahead, ahead_stride, ahead_stride / 2};
            for (long first = 0; first < b->num_queries; first += TILE_ROWS)
                multiply_tile(sums + channel / (2 * LANES) * BLOCK_QUERIES + first, b->scores + first * b->length + page * PAGE,
                              b->length, MIN(TILE_ROWS, b->num_queries - first), &values, decoded_format(kv));
        }
    }
}

typedef struct {
    const Attention *attention;
    const KvLayer *kv;
    const Batch *batch;
    const float *qkv;  // [num_tokens, query heads + 2 * KV heads, head_dim]
    float *out;        // [num_tokens, query heads, head_dim]
    long *first_blocks;  // [num_sequences + 1], filled in by `attend`
} AttentionTask;

INLINE long qkv_stride(const Attention *a, const KvLayer *kv) { return (a->num_heads + 2 * kv->num_heads) * kv->head_dim; }
INLINE long group_size(const AttentionTask *t) { return t->attention->num_heads / t->kv->num_heads; }

// Where in its sequence's pages a token lies. That is its position, unless it is a leaf.
INLINE long cache_position(const Batch *batch, long sequence, long token) {
    return batch->positions[batch->starts[sequence]] + token - batch->starts[sequence];
}

INLINE void swap(float *a, float *b) {
    float kept = *a;
    *a = *b, *b = kept;
}

// Queries first..last of one KV head, where query n is head n % group of that head's group, at token n / group.
static void attend_block(const AttentionTask *t, long sequence, long head, long first, long last) {
    const Attention *a = t->attention;
    const KvLayer *kv = t->kv;
    const int64_t *positions = t->batch->positions;
    long dim = kv->head_dim, group = group_size(t), window = a->window ? a->window : INT32_MAX;
    long earliest = INT32_MAX;
    for (long token = first / group; token <= last / group; token++) earliest = MIN(earliest, positions[token]);
    long first_page = MAX(0, earliest + 1 - window) / PAGE, skipped = first_page * PAGE;
    long num_keys = cache_position(t->batch, sequence, last / group) + 1 - skipped, length = CEIL_DIV(num_keys, 2 * PAGE) * 2 * PAGE;
    const Paging *paging = t->batch->pagings + kv->group;
    long table_row = t->batch->table_rows ? t->batch->table_rows[sequence] : sequence;
    QueryBlock b = {kv, paging->table + table_row * paging->table_stride + first_page, head, CEIL_DIV(num_keys, PAGE),
               num_keys, last + 1 - first, length, allocate_floats((last + 1 - first) * length), page_bytes(kv)};
    _Alignas(CACHE_LINE) float queries[BLOCK_QUERIES * MAX_HEAD_DIM], mixed[MAX_HEAD_DIM], totals[BLOCK_QUERIES];
    _Alignas(CACHE_LINE) Sums sums[MAX_HEAD_DIM / (2 * LANES)][BLOCK_QUERIES];
    long num_strips = CEIL_DIV(dim, 2 * LANES);
    for (long strip = 0; strip < num_strips; strip++) memset(sums[strip], 0, b.num_queries * sizeof(Sums));

    for (long n = first; n <= last; n++)
        rotate(t->qkv + n / group * qkv_stride(a, kv) + (head * group + n % group) * dim, queries + (n - first) * dim, kv->rotation, dim);
    score_keys(&b, queries);
    for (long n = first; n <= last; n++) {
        long end = positions[n / group] + 1 - skipped;
        float *scores = b.scores + (n - first) * length, *own = scores + cache_position(t->batch, sequence, n / group) - skipped;
        swap(own, scores + end - 1);  // a leaf's weights are summed as if it lay at its position
        float sink = a->sinks ? a->sinks[head * group + n % group] : -INFINITY;
        totals[n - first] = softmax_numerators(scores, length, MAX(0, end - window), end, a->scale, sink);
        swap(own, scores + end - 1);
    }
    sum_values(&b, sums[0]);
    for (long n = first; n <= last; n++) {
        for (long strip = 0; strip < num_strips; strip++) {
            VEC(mixed + 2 * LANES * strip) = sums[strip][n - first].low / totals[n - first];
            VEC(mixed + 2 * LANES * strip + LANES) = sums[strip][n - first].high / totals[n - first];
        }
        rotate(mixed, t->out + (n / group * a->num_heads + head * group + n % group) * dim, kv->unrotation, dim);
    }
    free(b.scores);
}

INLINE long count_blocks(const AttentionTask *t, long sequence) {
    return CEIL_DIV((t->batch->starts[sequence + 1] - t->batch->starts[sequence]) * group_size(t), BLOCK_QUERIES);
}

// Items run through the KV heads, and in each through all sequences' blocks. So a long sequence is spread among threads.
static void attend_item(const void *context, long item) {
    const AttentionTask *t = context;
    long num_sequences = t->batch->num_sequences, num_blocks = t->first_blocks[num_sequences];
    long block = item % num_blocks, sequence = 0;
    for (long after = num_sequences; after - sequence > 1;) {
        long middle = (sequence + after) / 2;
        if (block < t->first_blocks[middle]) after = middle;
        else sequence = middle;
    }
    long first = t->batch->starts[sequence] * group_size(t) + (block - t->first_blocks[sequence]) * BLOCK_QUERIES;
    long end = t->batch->starts[sequence + 1] * group_size(t);
    attend_block(t, sequence, item / num_blocks, first, MIN(first + BLOCK_QUERIES, end) - 1);
}

static void store_head(const void *context, long head) {
    const AttentionTask *t = context;
    const KvLayer *kv = t->kv;
    for (long token = 0; token < t->batch->num_tokens; token++) {
        const float *key = t->qkv + token * qkv_stride(t->attention, kv) + (t->attention->num_heads + head) * kv->head_dim;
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
