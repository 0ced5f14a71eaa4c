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

// Blocks are about equal, and all but the last are whole tiles.
INLINE long next_block_rows(long num_left) {
    return MIN(num_left, ROUND_UP(CEIL_DIV(num_left, CEIL_DIV(num_left, BLOCK_ROWS)), MAX_TILE_ROWS));
}

INLINE long prepared_row_bytes(const Matrix *w) {
    if (w->format == INTEGER) return CEIL_DIV(w->num_inputs, SUPER_BLOCK) * sizeof(QuantisedInputs);
    return staged_stride(w) * sizeof(float);
}

INLINE int takes_same_inputs(const Matrix *a, const Matrix *b) {
    return a->format == b->format && a->column_order == b->column_order && a->group_size == b->group_size &&
           a->max_level == b->max_level && a->zero == b->zero && a->kernel == b->kernel;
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
        for (long first = 0; first < w->num_inputs; first += SUPER_BLOCK, out += m->num_rows)
            quantise_inputs(w, x, first, out);
    }
}

// A panel's tiles prefetch the start of the next. So a thread that jumps to a panel has to prefetch that start itself.
INLINE void prefetch_after_jump(const Matrix *w, const char *panel, long product) {
    static _Thread_local const char *next_panels[MAX_PRODUCTS];
    if (w->format == INTEGER && panel != next_panels[product])
        for (long i = 0; i < INTEGER_PREFETCH_BYTES; i += CACHE_LINE) __builtin_prefetch(panel + i);
    next_panels[product] = panel + w->panel_bytes;
}

// sums[row, PANEL] = x[row] . one panel of a product, with its bias.
static void sum_panel(const MatmulTask *m, long product, long panel, float *sums) {
    const Matrix *w = m->products[product].w;
    if (w->is_unread) read_panel(w, panel);
    const char *data = w->panels + panel * w->panel_bytes;
    prefetch_after_jump(w, data, product);
    memset(sums, 0, m->num_rows * PANEL * sizeof(float));
    if (w->format == INTEGER) multiply_integers(w, data, m->prepared[product], m->num_rows, sums);
    else multiply_floats(w, data, m->prepared[product], m->num_rows, sums);
    if (w->bias)
        for (long i = 0; i < m->num_rows * PANEL; i += LANES) VEC(sums + i) += VEC(w->bias + panel * PANEL + i % PANEL);
}

static void store_panel(const MatmulTask *m, long product, long panel, const float *sums) {
    long column = panel * PANEL, count = MIN(PANEL, m->products[product].w->num_outputs - column);
    for (long row = 0; row < m->num_rows; row++, sums += PANEL) {
        float *to = row_of(m->products[product].y, m->first_row + row) + column;
        if (count < PANEL) memcpy(to, sums, count * sizeof(float));
        else UNROLL for (long i = 0; i < PANEL; i += LANES) VEC(to + i) = VEC(sums + i);
    }
}

// Panels are numbered through all the products.
static void multiply_panel(const void *context, long panel) {
    const MatmulTask *m = context;
    long product = 0;
    for (; panel >= num_panels(m->products[product].w); product++) panel -= num_panels(m->products[product].w);
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * PANEL];
    sum_panel(m, product, panel, sums);
    store_panel(m, product, panel, sums);
}

// For each block of rows, prepares x and then runs `task` on the items.
static void run_matmul(ThreadPool *pool, MatmulTask *m, long num_rows, Task *task, long num_items) {
    for (long i = 0; i < m->num_products; i++) {
        const Matrix *w = m->products[i].w;
        while (!takes_same_inputs(m->products[m->source[i]].w, w)) m->source[i]++;
        if (m->source[i] == i) m->prepared[i] = allocate(MIN(num_rows, BLOCK_ROWS) * prepared_row_bytes(w));
        else m->prepared[i] = m->prepared[m->source[i]];
    }
    for (m->first_row = 0; m->first_row < num_rows; m->first_row += m->num_rows) {
        m->num_rows = next_block_rows(num_rows - m->first_row);
        parallel_rows(pool, m->num_rows, m->products->w->num_inputs, prepare_row, m);
        parallel_for(pool, num_items, task, m);
        for (long i = 0; i < m->num_products; i++)
            if (m->products[i].w->is_unread) ((Matrix *)m->products[i].w)->is_unread = 0;
    }
    for (long i = 0; i < m->num_products; i++)
        if (m->source[i] == i) free(m->prepared[i]);
}

// y = xW + bias for each product. They share one loop, because a small model's matrices take microseconds.
static void multiply_all(ThreadPool *pool, Rows x, long num_rows, const Product *products, long num_products) {
    long total_panels = 0;
    for (long i = 0; i < num_products; i++) total_panels += num_panels(products[i].w);
    run_matmul(pool, &(MatmulTask){products, num_products, x}, num_rows, multiply_panel, total_panels);
}

// Both x and y are contiguous.
static void multiply(ThreadPool *pool, const Matrix *w, const float *x, float *y, long num_rows) {
    multiply_all(pool, (Rows){(float *)x, w->num_inputs}, num_rows, &(Product){w, {y, w->num_outputs}}, 1);
}

// As `multiply`, for the product that ends a block. Under tensor parallelism x is this rank's part, and y is whole.
static void multiply_and_gather(ThreadPool *pool, const Matrix *w, Rows x, float *y, long num_rows) {
    if (!w->ranks) return multiply_all(pool, x, num_rows, &(Product){w, {y, w->num_outputs}}, 1);
    float *whole = allocate_floats(num_rows * (w->num_inputs + w->num_outputs));
    float *part = whole + num_rows * w->num_inputs;
    w->ranks->gather(x.data, x.stride, whole, num_rows, w->num_inputs / w->ranks->size);
    multiply(pool, w, whole, part, num_rows);
    w->ranks->gather(part, w->num_outputs, y, num_rows, w->num_outputs);
    free(whole);
}

typedef struct {
    const Matrix *table;
    const int64_t *ids;
    float *y;
} EmbedTask;

static void embed_token(const void *context, long token) {
    const EmbedTask *task = context;
    const Matrix *w = task->table;
    long row = task->ids[token];
    const char *panel = w->panels + row / PANEL * w->panel_bytes;
    float *weights = task->y + token * w->num_inputs;
    if (w->format == INTEGER) read_integer_row(w, panel, row % PANEL, weights);
    else read_float_row(w, panel, row % PANEL, weights);
}
