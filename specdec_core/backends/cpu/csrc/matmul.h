// Linear layers, in whatever format their weights have.
#pragma once

#include "floats.h"
#include "integers.h"
#include "streaming.h"
#include "thread_pool.h"

enum { BLOCK_ROWS = 48 };  // of x, which stay in the cache while the weights stream past

enum { MAX_PRODUCTS = 3 };

typedef struct {
    const Matrix *w;
    Rows y;
} Product;

// One block of rows times a few matrices.
typedef struct {
    const Product *products;
    long num_products;
    Rows x;
    long first_row, num_rows;
    // x in the form that each product takes: QuantisedInputs[super-block, row], or float[row, staged_stride]
    void *prepared[MAX_PRODUCTS];
    long source[MAX_PRODUCTS];  // the first product that takes the same form, and prepares it for all of them
} MatmulTask;

INLINE long num_panels(const Matrix *w) { return CEIL_DIV(w->num_outputs, PANEL); }

INLINE long prepared_row_bytes(const Matrix *w) {
    if (w->format == INTEGER) return CEIL_DIV(w->num_inputs, SUPER_BLOCK) * sizeof(QuantisedInputs);
    return staged_stride(w) * sizeof(float);
}

INLINE int takes_same_inputs(const Matrix *a, const Matrix *b) {
    return a->format == b->format && a->column_order == b->column_order && a->group_size == b->group_size &&
           a->bits == b->bits && a->zero == b->zero && a->has_8_bit_levels == b->has_8_bit_levels;
}

static void prepare_row(const void *context, long row) {
    const MatmulTask *m = context;
    const float *x = row_of(m->x, m->first_row + row);
    for (long i = 0; i < m->num_products; i++) {
        const Matrix *w = m->products[i].w;
        if (m->source[i] != i) continue;
        if (w->format != INTEGER) {
            stage_row(w, x, (float *)m->prepared[i] + row * staged_stride(w));
            continue;
        }
        QuantisedInputs *out = (QuantisedInputs *)m->prepared[i] + row;
        for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK, out += m->num_rows) quantise_inputs(w, x, first, out);
    }
}

// Panels are numbered through all the products.
static void multiply_panel(const void *context, long panel) {
    const MatmulTask *m = context;
    const Product *product = m->products;
    for (; panel >= num_panels(product->w); product++) panel -= num_panels(product->w);
    const Matrix *w = product->w;
    const void *x = m->prepared[product - m->products];
    if (w->is_unread) read_panel(w, panel);

    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * PANEL];
    memset(sums, 0, m->num_rows * PANEL * sizeof(float));
    if (w->format == INTEGER) multiply_integers(w, w->panels + panel * w->panel_bytes, x, m->num_rows, sums);
    else multiply_floats(w, w->panels + panel * w->panel_bytes, x, m->num_rows, sums);

    long column = panel * PANEL, count = MIN(PANEL, w->num_outputs - column);
    for (long row = 0; row < m->num_rows; row++) {
        float *from = sums + row * PANEL, *to = row_of(product->y, m->first_row + row) + column;
        if (w->bias)
            for (long i = 0; i < PANEL; i += LANES) VEC(from + i) += VEC(w->bias + column + i);
        if (count < PANEL) memcpy(to, from, count * sizeof(float));
        else UNROLL for (long i = 0; i < PANEL; i += LANES) VEC(to + i) = VEC(from + i);
    }
}

// y = xW + bias for each product. They share one loop, because a small model's matrices take microseconds.
static void multiply_all(ThreadPool *pool, Rows x, long num_rows, const Product *products, long num_products) {
    MatmulTask m = {products, num_products, x};
    long total_panels = 0, num_blocks = CEIL_DIV(num_rows, BLOCK_ROWS);
    for (long i = 0; i < num_products; i++) {
        const Matrix *w = products[i].w;
        while (!takes_same_inputs(products[m.source[i]].w, w)) m.source[i]++;
        m.prepared[i] = m.source[i] == i ? allocate(MIN(num_rows, BLOCK_ROWS) * prepared_row_bytes(w)) : m.prepared[m.source[i]];
        total_panels += num_panels(w);
    }
    for (long block = 0; block < num_blocks; block++) {
        m.first_row = num_rows * block / num_blocks;
        m.num_rows = num_rows * (block + 1) / num_blocks - m.first_row;
        parallel_for(pool, m.num_rows, prepare_row, &m);
        parallel_for(pool, total_panels, multiply_panel, &m);
        for (long i = 0; i < num_products; i++)
            if (products[i].w->is_unread) ((Matrix *)products[i].w)->is_unread = 0;
    }
    for (long i = 0; i < num_products; i++)
        if (m.source[i] == i) free(m.prepared[i]);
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
    if (w->format == INTEGER) read_integer_row(w, panel, row % PANEL, weights);
    else read_float_row(w, panel, row % PANEL, weights);
}
