// Samples a token from a row of scores by the Gumbel-max trick, with the noise and the filters of sampling/.
//
// Logarithms and sums round differently here than in torch. Where that could change the winner, the row is marked
// unsure and torch decides, so a seed gives the same text with these kernels and without them.
#pragma once

#include "thread_pool.h"

#define MIN_LEAD 1e-4f      // in units of the temperature; rounding moves a noisy score by under a tenth of this
#define TOP_P_MARGIN 1e-3f  // as a share of the nucleus; more than float32 loses in summing a vocabulary

// As `_fields` in sampling/native.py.
typedef struct { double temperature, top_k, top_p, log_min_p, offset, multiplier; } Draw;

typedef struct {
    const float *scores;  // [num_rows, vocab_size]
    const Draw *draws;    // [num_rows], or null if all are greedy
    int32_t *token_ids;   // [num_rows, num_ranks], best first; the first is -1 in an unsure row
    float *confidences;   // the same shape, or null
    long vocab_size, num_ranks;
} SampleTask;

enum { SCAN_BLOCK = 8 * LANES };

// The first index of the greatest value, or -1 if there is a NaN. Here and below, `size` is a whole number of vectors.
static long argmax(const float *x, long size) {
    long best = 0;
    for (long first = 0; first < size; first += SCAN_BLOCK) {
        long end = MIN(first + SCAN_BLOCK, size);
        Ints are_no_better = splat_int(-1);  // a NaN fails this test too
        for (long i = first; i < end; i += LANES) are_no_better &= VEC(x + i) <= x[best];
        if (all_lanes(are_no_better)) continue;
        for (long i = first; i < end; i++) {
            if (isnan(x[i])) return -1;
            if (x[i] > x[best]) best = i;
        }
    }
    return best;
}

// The sum of the weights (1 each, if there are none) of the values from `floor` up.
static float mass_at_least(float floor, const float *x, const float *weights, long size) {
    Vec sums = {0};
    for (long i = 0; i < size; i += LANES)
        sums += blend(VEC(x + i) >= floor, weights ? VEC(weights + i) : splat(1), splat(0));
    return sum_lanes(sums);
}

// The highest floor that keeps this much weight, of values that are at most 0. It bisects the bits of a float.
static float find_threshold(float weight, const float *x, const float *weights, long size) {
    uint32_t near = 0, far = bits_of(INFINITY);
    while (near < far) {
        uint32_t middle = (near + far) / 2;
        if (mass_at_least(-from_bits(middle), x, weights, size) >= weight) far = middle;
        else near = middle + 1;
    }
    return -from_bits(far);
}

// For x = 2^n m with m near 1, ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)).
INLINE Vec log_lanes(Vec x) {
    Ints n = ((Ints)x - (int32_t)bits_of(0.70710678f)) >> 23;
    Vec m = (Vec)((Words)x - ((Words)n << 23)), s = (m - 1.0f) / (m + 1.0f), series = splat(2.0f / 9);
    const float terms[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
    UNROLL for (int i = 0; i < 4; i++) series = fused(series, s * s, splat(terms[i]));
    return fused(to_floats(n), splat(0.69314718f), series * s);
}

INLINE Words hash(Words bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

// As in noise.py.
INLINE Vec gumbel(Ints tokens, uint32_t offset, uint32_t multiplier) {
    Words bits = hash((hash((Words)tokens) ^ offset) * multiplier);
    return -log_lanes(-log_lanes((to_floats((Ints)(bits >> 9)) + 0.5f) * 0x1p-23f));
}

// Turn scores into noisy ones in units of the temperature, with -inf for what the filters drop. Returns the winner,
// or -1. `x` has room for three rows.
static long draw(const Draw *d, float *x, long size, float top) {
    float *tempered = x + size, *weights = x + 2 * size, floor = -INFINITY, nucleus = 0;
    for (long i = 0; i < size; i += LANES) VEC(tempered + i) = (VEC(x + i) - top) / (float)d->temperature;
    if (d->top_k) floor = find_threshold(d->top_k, tempered, NULL, size);
    if (d->top_p < 1) {
        for (long i = 0; i < size; i += LANES) VEC(weights + i) = exp_lanes(VEC(tempered + i));
        nucleus = d->top_p * mass_at_least(floor, tempered, weights, size);
        floor = fmaxf(floor, find_threshold(nucleus * (1 + TOP_P_MARGIN), tempered, weights, size));
    }
    floor = fmaxf(floor, d->log_min_p);

    Ints tokens;
    for (int i = 0; i < LANES; i++) tokens[i] = i;
    for (long i = 0; i < size; i += LANES, tokens += LANES) {
        Ints are_kept = VEC(tempered + i) >= floor;
        Vec noise = all_lanes(~are_kept) ? splat(0) : gumbel(tokens, (int32_t)d->offset, (int32_t)d->multiplier);
        VEC(x + i) = blend(are_kept, VEC(tempered + i) + noise, splat(-INFINITY));
    }
    long winner = argmax(x, size);
    if (winner < 0 || mass_at_least(x[winner] - MIN_LEAD, x, NULL, size) > 1) return -1;
    if (d->top_p >= 1) return winner;
    float just_above = tempered[winner] ? nextafterf(tempered[winner], 0) : 1;
    int is_on_the_edge = mass_at_least(just_above, tempered, weights, size) >= nucleus * (1 - TOP_P_MARGIN);
    return is_on_the_edge ? -1 : winner;
}

// The softmax of x times `scale`, at the winner in token_ids[0] and at the next best few. Overwrites those in x.
static void rank_tokens(float *x, long size, float scale, long num_ranks, int32_t *token_ids, float *confidences) {
    float top = x[token_ids[0]];
    Vec sums = {0};
    for (long i = 0; i < size; i += LANES) sums += exp_lanes((VEC(x + i) - top) * scale);
    for (long i = 0; i < num_ranks; i++) {
        if (i) token_ids[i] = argmax(x, size);
        confidences[i] = expf((x[token_ids[i]] - top) * scale) / sum_lanes(sums);
        x[token_ids[i]] = -INFINITY;
    }
}

static void sample_row(const void *context, long row) {
    const SampleTask *s = context;
    const Draw *d = s->draws && s->draws[row].temperature ? s->draws + row : NULL;
    const float *scores = s->scores + row * s->vocab_size;
    long size = ROUND_UP(s->vocab_size, LANES);
    float *copy = NULL;  // for what overwrites the scores, or needs them in whole vectors
    if (d || s->confidences || size > s->vocab_size) {
        scores = copy = memcpy(allocate_floats(d ? 3 * size : size), scores, s->vocab_size * sizeof(float));
        for (long i = s->vocab_size; i < size; i++) copy[i] = -INFINITY;
    }
    int32_t *token_ids = s->token_ids + row * s->num_ranks;
    long best = argmax(scores, size);
    if (best < 0 || !isfinite(scores[best])) token_ids[0] = -1;
    else token_ids[0] = d ? draw(d, copy, size, scores[best]) : best;
    if (s->confidences && token_ids[0] >= 0)
        rank_tokens(copy, size, d ? d->temperature : 1, s->num_ranks, token_ids, s->confidences + row * s->num_ranks);
    free(copy);
}
