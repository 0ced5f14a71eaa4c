// Linear layers, in whatever format their weights have.
#pragma once

#include "floats.h"
#include "integers.h"
#include "streaming.h"
#include "thread_pool.h"

enum { BLOCK_ROWS = 48 };  // of x, which stay in the cache while the weights stream past

typedef struct {
    const Matrix *w;
    Rows y;
} Product;

// A block of rows times the matrices that take their inputs in the same form.
typedef struct {
    const Product *products;
    Rows x;
    long first_row, num_rows;
    void *prepared;  // Rounded[chunk, row], or float[row, staged_stride]
} MatmulTask;

INLINE long num_panels(const Matrix *w) { return CEIL_DIV(w->num_outputs, PANEL); }

INLINE long prepared_bytes(const Matrix *w) {
    return w->format == INTEGER ? CEIL_DIV(w->num_inputs, CHUNK) * sizeof(Rounded) : staged_stride(w) * sizeof(float);
}

INLINE int takes_same_inputs(const Matrix *a, const Matrix *b) {
    return a->format == b->format && a->column_order == b->column_order && a->num_groups == b->num_groups &&
           zero_of(a) == zero_of(b);
}

static void prepare_row(const void *context, long row) {
    const MatmulTask *m = context;
    const Matrix *w = m->products->w;
    const float *x = row_of(m->x, m->first_row + row);
    if (w->format == INTEGER) round_row(w, x, (Rounded *)m->prepared + row, m->num_rows);
    else stage_row(w, x, (float *)m->prepared + row * staged_stride(w));
}

static void multiply_panel(const void *context, long panel) {
    const MatmulTask *m = context;
    const Product *product = m->products;
    for (; panel >= num_panels(product->w); product++) panel -= num_panels(product->w);
    const Matrix *w = product->w;
    if (w->is_unread) read_panel(w, panel);

    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * PANEL];
    memset(sums, 0, m->num_rows * PANEL * sizeof(float));
    if (w->format == INTEGER) multiply_integers(w, w->panels + panel * w->panel_bytes, m->prepared, m->num_rows, sums);
    else multiply_floats(w, w->panels + panel * w->panel_bytes, m->prepared, m->num_rows, sums);

    long column = panel * PANEL, count = MIN(PANEL, w->num_outputs - column);
    for (long row = 0; row < m->num_rows; row++) {
        float *from = sums + row * PANEL, *to = row_of(product->y, m->first_row + row) + column;
        if (w->bias)
            for (long i = 0; i < PANEL; i += LANES) VEC(from + i) += VEC(w->bias + column + i);
        if (count == PANEL) memcpy(to, from, PANEL * sizeof(float));  // a known size needs no call
        else memcpy(to, from, count * sizeof(float));
    }
}

// y = xW + bias for each product. Those of one x share a loop, because a small model's matrices take microseconds.
static void multiply_all(ThreadPool *pool, Rows x, long num_rows, const Product *products, long num_products) {
    long num_blocks = CEIL_DIV(num_rows, BLOCK_ROWS);
    for (const Product *first = products, *next = first; first < products + num_products; first = next) {
        long total_panels = 0;
        for (; next < products + num_products && takes_same_inputs(first->w, next->w); next++)
            total_panels += num_panels(next->w);
        MatmulTask m = {first, x, .prepared = allocate(MIN(num_rows, BLOCK_ROWS) * prepared_bytes(first->w))};
        for (long block = 0; block < num_blocks; block++) {
            m.first_row = num_rows * block / num_blocks;
            m.num_rows = num_rows * (block + 1) / num_blocks - m.first_row;
            parallel_for(pool, m.num_rows, prepare_row, &m);
            parallel_for(pool, total_panels, multiply_panel, &m);
            for (const Product *each = first; each < next; each++)
                if (each->w->is_unread) ((Matrix *)each->w)->is_unread = 0;
        }
        free(m.prepared);
    }
}

// Both x and y are contiguous.
static void multiply(ThreadPool *pool, const Matrix *w, const float *x, float *y, long num_rows) {
    multiply_all(pool, (Rows){(float *)x, w->num_inputs}, num_rows, &(Product){w, {y, w->num_outputs}}, 1);
}

// The product that ends a block, into contiguous rows. Among ranks, x is this one's part, and y is whole.
static void multiply_and_gather(ThreadPool *pool, const Matrix *w, Rows x, float *y, long num_rows) {
    if (!w->ranks) return multiply_all(pool, x, num_rows, &(Product){w, {y, w->num_outputs}}, 1);
    float *whole = allocate_floats(num_rows * (w->num_inputs + w->num_outputs)), *part = whole + num_rows * w->num_inputs;
    w->ranks->gather(x.data, x.stride, whole, num_rows, w->num_inputs / w->ranks->size);
    multiply(pool, w, whole, part, num_rows);
    w->ranks->gather(part, w->num_outputs, y, num_rows, w->num_outputs);
    free(whole);
}

static void read_row(const Matrix *w, long row, float *weights) {
    const char *panel = w->panels + row / PANEL * w->panel_bytes;
    if (w->format == INTEGER) read_integers(w, panel, row % PANEL, weights);
    else read_floats(w, panel, row % PANEL, weights);
}
