// The entry points that library.py binds. Python owns every buffer that crosses here.
#include "decoder.h"

void linear(const Matrix *w, const float *x, float *y, long num_rows, long num_threads) {
    Team team = {0};
#pragma omp parallel num_threads(num_threads)
    multiply(&(Worker){&team}, w, x, y, num_rows, STORE);
}

void attention(const Attention *a, const KvLayer *kv, const Batch *batch, const float *qkv, float *out,
               long num_threads) {
    Team team = {0};
#pragma omp parallel num_threads(num_threads)
    attend(&(Worker){&team}, a, kv, batch, qkv, out);
}

void decoder(const Decoder *d, const KvLayer *kv, const Batch *batch, float *hidden, float *narrow, float *wide,
             float *turns, long num_threads) {
    Team team = {0};
#pragma omp parallel num_threads(num_threads)
    run_layers(&(Worker){&team}, d, kv, batch, hidden, narrow, wide, turns);
}
