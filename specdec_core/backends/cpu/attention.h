// Causal attention for a ragged batch, read straight from the pages.
#pragma once

#include "kv_cache.h"
#include "team.h"

// As in batch.py.
typedef struct {
    const long *positions, *slots;  // [num_tokens]
    const long *starts;             // [num_sequences + 1]
    const long *page_table;         // [num_sequences, max_pages]
    long num_tokens, num_sequences, max_pages;
} Batch;

typedef struct {
    long num_heads;  // of the queries
    long window;     // a token sees this many, itself included; 0 for all
    double scale;
} Attention;

enum { BLOCK_QUERIES = 4 * TILE_ROWS };  // queries that share one pass over the pages

// Queries of one sequence that read the same KV head.
typedef struct {
    const KvLayer *kv;
    const long *pages;  // from the first that any of the queries sees
    long head, num_pages, num_keys, num_queries;
    float *scores;  // [num_queries, num_pages * PAGE]
} Block;

INLINE long page_index(const Block *b, long page) { return b->pages[page] * b->kv->num_heads + b->head; }

// Pages lie anywhere, so the processor cannot guess the next.
INLINE const char *fetch_page(const Block *b, const char *pool, long page) {
    long size = page_bytes(b->kv);
    const char *next = pool + page_index(b, MIN(page + 2, b->num_pages - 1)) * size;
    for (long i = 0; i < size; i += CACHE_LINE) __builtin_prefetch(next + i, 0, 2);
    return pool + page_index(b, page) * size;
}

INLINE void scale_page(const Block *b, const float *scales, long page) {
    if (!scales) return;
    scales += page_index(b, page) * PAGE;
    for (long query = 0; query < b->num_queries; query++)
        for (long i = 0; i < PAGE; i += LANES) VEC(b->scores + (query * b->num_pages + page) * PAGE + i) *= VEC(scales + i);
}

static void score_keys(const Block *b, const float *queries) {
    long dim = b->kv->head_dim;
    float decoded[PAGE * MAX_HEAD_DIM];
    for (long page = 0; page < b->num_pages; page++) {
        const char *keys = (const char *)decode(b->kv, fetch_page(b, b->kv->keys, page), PAGE * dim, decoded);
        for (long first = 0; first < b->num_queries; first += TILE_ROWS) {
            long count = MIN(TILE_ROWS, b->num_queries - first);
            Strip sums[TILE_ROWS];
            for (long i = 0; i < count; i++) sums[i] = (Strip){0};
            multiply_rows(sums, queries + first * dim, dim, count, (Panel){keys, dim, sizeof(Strip), keys, 0}, FLOAT32);
            for (long i = 0; i < count; i++) ((Strip *)b->scores)[(first + i) * b->num_pages + page] = sums[i];
        }
        scale_page(b, b->kv->key_scales, page);
    }
}

// Turn scores[begin:end] into weights and the rest into zeros. Returns the weights' sum.
static float weigh(float *scores, long length, long begin, long end, float scale) {
    for (long i = 0; i < begin; i++) scores[i] = -INFINITY;
    for (long i = end; i < length; i++) scores[i] = -INFINITY;
    Vec tops = splat(-INFINITY), sums = {0};
    for (long i = 0; i < length; i += LANES) tops = pick(VEC(scores + i) > tops, VEC(scores + i), tops);
    float top = -INFINITY;
    for (int i = 0; i < LANES; i++) top = MAX(top, tops[i]);
    for (long i = 0; i < length; i += LANES) sums += VEC(scores + i) = exp_lanes((VEC(scores + i) - top) * scale);
    return sum_lanes(sums);
}

// sums is [head_dim / PANEL, BLOCK_QUERIES].
static void sum_values(const Block *b, Strip *sums) {
    long dim = b->kv->head_dim, length = b->num_pages * PAGE;
    float decoded[PAGE * MAX_HEAD_DIM];
    for (long page = 0; page < b->num_pages; page++) {
        const float *values = decode(b->kv, fetch_page(b, b->kv->values, page), dim, decoded);
        long depth = MIN(PAGE, b->num_keys - page * PAGE);  // the rest of a page is left over from others
        scale_page(b, b->kv->value_scales, page);
        for (long strip = 0; strip < dim / PANEL; strip++) {
            const char *data = (const char *)(values + strip * PANEL);
            for (long first = 0; first < b->num_queries; first += TILE_ROWS)
                multiply_rows(sums + strip * BLOCK_QUERIES + first, b->scores + first * length + page * PAGE, length,
                              MIN(TILE_ROWS, b->num_queries - first), (Panel){data, depth, dim * sizeof(float), data, 0},
                              FLOAT32);
        }
    }
}

// Queries first..last of one KV head, where query n is head n % group of that head's group, at token n / group.
static void attend_block(const Attention *a, const KvLayer *kv, const Batch *batch, long sequence, long head, long first,
                         long last, const float *queries, long stride, float *out, float *scores) {
    long dim = kv->head_dim, group = a->num_heads / kv->num_heads, window = a->window ? a->window : INT32_MAX;
    long first_page = MAX(0, batch->positions[first / group] + 1 - window) / PAGE;
    long num_keys = batch->positions[last / group] + 1 - first_page * PAGE;
    Block b = {kv, batch->page_table + sequence * batch->max_pages + first_page, head, CEIL_DIV(num_keys, PAGE),
               num_keys, last + 1 - first, scores};
    float rotated[BLOCK_QUERIES * MAX_HEAD_DIM], totals[BLOCK_QUERIES], mixed[MAX_HEAD_DIM];
    Strip sums[dim / PANEL * BLOCK_QUERIES];
    memset(sums, 0, sizeof sums);

    for (long n = first; n <= last; n++)
        rotate(queries + n / group * stride + (head * group + n % group) * dim, rotated + (n - first) * dim, kv->rotation, dim);
    score_keys(&b, rotated);
    for (long n = first, length = b.num_pages * PAGE; n <= last; n++) {
        long end = batch->positions[n / group] + 1 - first_page * PAGE;
        totals[n - first] = weigh(scores + (n - first) * length, length, MAX(0, end - window), end, a->scale);
    }
    sum_values(&b, sums);
    for (long n = first; n <= last; n++) {
        for (long strip = 0; strip < dim / PANEL; strip++) {
            Strip sum = sums[strip * BLOCK_QUERIES + n - first];
            ((Strip *)mixed)[strip] = (Strip){sum.low / totals[n - first], sum.high / totals[n - first]};
        }
        rotate(mixed, out + (n / group * a->num_heads + head * group + n % group) * dim, kv->unrotation, dim);
    }
}

// qkv is [num_tokens, query heads + 2 * KV heads, head_dim].
static void attend(Worker *worker, const Attention *a, const KvLayer *kv, const Batch *batch, const float *qkv,
                   float *out) {
    long dim = kv->head_dim, group = a->num_heads / kv->num_heads, stride = (a->num_heads + 2 * kv->num_heads) * dim;
    SHARED_FOR(worker, head, kv->num_heads)
        for (long token = 0; token < batch->num_tokens; token++) {
            const float *key = qkv + token * stride + (a->num_heads + head) * dim;
            write_token(kv, batch->slots[token], head, key, key + kv->num_heads * dim);
        }

    float *scores = malloc(BLOCK_QUERIES * batch->max_pages * PAGE * sizeof(float));
    for (long sequence = 0; sequence < batch->num_sequences; sequence++) {
        long begin = batch->starts[sequence] * group, end = batch->starts[sequence + 1] * group;
        long num_blocks = CEIL_DIV(end - begin, BLOCK_QUERIES);
        SHARED_FOR(worker, item, kv->num_heads * num_blocks) {
            long first = begin + item % num_blocks * BLOCK_QUERIES, last = MIN(first + BLOCK_QUERIES, end) - 1;
            attend_block(a, kv, batch, sequence, item / num_blocks, first, last, qkv, stride, out, scores);
        }
    }
    free(scores);
}
