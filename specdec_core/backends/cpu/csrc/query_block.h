// The three steps of attention for a block of queries: scores, softmax, and the weighted sum of the values.
#pragma once

#include "kv_cache.h"

enum { PAGES_AHEAD = 4 };     // how far ahead pages are prefetched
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
    if (page >= b->num_pages && pool == b->kv->keys) return page_at(b, b->kv->values, page - b->num_pages);
    return page_at(b, pool, page);
}

// Multiplies each score by the scale of its quantised key or value, if there are scales.
static void scale_scores(const QueryBlock *b, const float *scales) {
    for (long page = 0; scales && page < b->num_pages; page++)
        for (long query = 0; query < b->num_queries; query++)
            for (long i = 0; i < PAGE; i += LANES)
                VEC(b->scores + query * b->length + page * PAGE + i) *= VEC(scales + page_index(b, page) * PAGE + i);
}

// scores = queries . keys, two pages at a time: one for each vector of the tile.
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
                for (long i = 0; i < count; i++, scores += b->length) {
                    VEC(scores) = sums[i].low;
                    VEC(scores + PAGE) = sums[i].high;
                }
            }
    }
    scale_scores(b, kv->key_scales);
}

// Turns scores[begin:end] into the numerators of their softmax, and the rest into zeros. Returns the denominator.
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

// sums[strip, query] += scores . values. A strip is 2 * LANES channels; a last strip of one vector takes it twice.
static void sum_values(const QueryBlock *b, Sums *sums) {
    const KvLayer *kv = b->kv;
    long dim = kv->head_dim, size = decoded_bytes(kv);
    _Alignas(CACHE_LINE) float decoded[PAGE * MAX_HEAD_DIM];
    long ahead_stride = CEIL_DIV(b->page_bytes, PAGE * CEIL_DIV(dim, 2 * LANES));
    scale_scores(b, kv->value_scales);
    for (long page = 0; page < b->num_pages; page++) {
        const char *data = decode(kv, page_at(b, kv->values, page), dim, decoded);
        const char *ahead = page_ahead(b, kv->values, page);
        long depth = MIN(PAGE, b->num_keys - page * PAGE);  // the rest of a page holds stale values
        for (long channel = 0; channel < dim; channel += 2 * LANES, ahead += PAGE * ahead_stride) {
            long second = MIN(channel + LANES, dim - LANES);
            Columns values = {data + channel * size, data + second * size, depth, dim * size,
                              ahead, ahead_stride, ahead_stride / 2};
            Sums *strip = sums + channel / (2 * LANES) * BLOCK_QUERIES;
            for (long first = 0; first < b->num_queries; first += TILE_ROWS)
                multiply_tile(strip + first, b->scores + first * b->length + page * PAGE, b->length,
                              MIN(TILE_ROWS, b->num_queries - first), &values, decoded_format(kv));
        }
    }
}
