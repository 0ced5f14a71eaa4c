// A work-stealing thread pool with a parallel for loop.
//
// A loop ends when its work is done, not when every thread has arrived as with OpenMP's barrier. The draft, the
// target and Ray often share the same few cores, so a worker may lose its core in any of a forward's many loops.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

typedef void Task(const void *context, long item);

enum { MAX_THREADS = 256 };
enum { SPINS_BEFORE_YIELDING = 200 };  // microseconds' worth: the awaited thread may need this very core
enum { MIN_SHARED_FLOATS = 8192 };
enum { AWAKE_NS = 1000000 };           // how long workers poll after a call, so that the next needs no wake-up

// Each worker starts on its own range of a loop's items, so that it reads memory in one stream. Then it steals.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t claimed;  // the number of a loop << 32 | the items claimed from this range
    struct ThreadPool *pool;
    pthread_t thread;
} Worker;

// Worker 0 is the calling thread.
typedef struct ThreadPool {
    _Alignas(CACHE_LINE) _Atomic uint64_t loop;  // the number of the latest loop << 32 | its count of items
    Task *task;
    const void *context;
    long num_threads;
    long num_calls;                  // under way: a callback into Python may call again
    _Atomic int64_t awake_until_ns;  // INT64_MAX during a call
    atomic_bool is_closing;
    _Alignas(CACHE_LINE) atomic_long num_unfinished;
    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_cond_t woken;
    Worker workers[MAX_THREADS];
} ThreadPool;

// Runs what is left of one worker's range, and returns how many items that was. Each claim takes half of the rest,
// since an atomic step costs as much as a small item. A thread that has slept through its loop's end gets none.
static long run_range(ThreadPool *pool, long worker, uint64_t loop) {
    uint64_t num_items = (uint32_t)loop, start = loop - num_items;
    long first = CEIL_DIV(num_items * worker, pool->num_threads), num_done = 0;
    uint64_t end = start + CEIL_DIV(num_items * (worker + 1), pool->num_threads) - first;
    _Atomic uint64_t *claimed = &pool->workers[worker].claimed;
    for (uint64_t seen = *claimed, next; (next = MAX(seen, start)) < end;) {
        long count = CEIL_DIV(end - next, 2);
        if (!atomic_compare_exchange_weak(claimed, &seen, next + count)) continue;
        for (long i = 0; i < count; i++) pool->task(pool->context, first + (next - start) + i);
        num_done += count;
        seen = next + count;
    }
    return num_done;
}

static void run_items(ThreadPool *pool, long worker, uint64_t loop) {
    for (long i = 0; i < pool->num_threads && (i == 0 || pool->num_unfinished); i++) {
        long num_done = run_range(pool, (worker + i) % pool->num_threads, loop);
        if (num_done) pool->num_unfinished -= num_done;
    }
}

INLINE void back_off(long num_spins) {
    if (num_spins < SPINS_BEFORE_YIELDING) spin_pause();
    else sched_yield();
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void sleep_until_woken(ThreadPool *pool) {
    pthread_mutex_lock(&pool->lock);
    while (pool->awake_until_ns <= now_ns()) pthread_cond_wait(&pool->woken, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void keep_awake(ThreadPool *pool, int64_t until_ns) {
    pthread_mutex_lock(&pool->lock);
    pool->awake_until_ns = until_ns;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->woken);
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    ThreadPool *pool = worker->pool;
    for (uint64_t finished_loop = 0, num_spins = 0; !pool->is_closing; num_spins++) {
        uint64_t loop = pool->loop;
        if (loop != finished_loop) {
            run_items(pool, worker - pool->workers, loop);
            finished_loop = loop;
            num_spins = 0;
        } else if (pool->awake_until_ns == INT64_MAX) {
            back_off(num_spins);
        } else if (now_ns() < pool->awake_until_ns) {
            sched_yield();
        } else {
            sleep_until_woken(pool);
        }
    }
    return NULL;
}

// Run task(context, i) for each i under num_items.
static void parallel_for(ThreadPool *pool, long num_items, Task *task, const void *context) {
    if (num_items <= 1 || pool->num_threads == 1) {
        for (long item = 0; item < num_items; item++) task(context, item);
        return;
    }
    pool->task = task, pool->context = context, pool->num_unfinished = num_items;
    uint64_t loop = ((pool->loop >> 32) + 1) << 32 | num_items;
    pool->loop = loop;
    run_items(pool, 0, loop);
    for (long num_spins = 0; pool->num_unfinished; num_spins++) back_off(num_spins);
}

// For tasks that make one quick pass over a row of floats. A small batch is done before it could be handed out.
static void parallel_rows(ThreadPool *pool, long num_rows, long row_size, Task *task, const void *context) {
    if (num_rows * row_size >= MIN_SHARED_FLOATS) return parallel_for(pool, num_rows, task, context);
    for (long row = 0; row < num_rows; row++) task(context, row);
}

static void destroy_pool(void *argument) {
    ThreadPool *pool = argument;
    pool->is_closing = 1;
    keep_awake(pool, INT64_MAX);
    for (long i = 1; i < pool->num_threads; i++)
        if (pool->workers[i].pool) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

static ThreadPool *create_pool(long num_threads) {
    ThreadPool *pool = memset(allocate(sizeof(ThreadPool)), 0, sizeof(ThreadPool));
    pool->num_threads = num_threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->woken, NULL);
    for (Worker *worker = pool->workers + 1; worker < pool->workers + num_threads; worker++) {
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, run_worker, worker)) worker->pool = NULL;  // others steal its items
    }
    return pool;
}

static pthread_key_t thread_pool_key;  // each calling thread has its own pool, which ends with it

__attribute__((constructor)) static void create_pool_key(void) { pthread_key_create(&thread_pool_key, destroy_pool); }

// The calling thread's pool, with its workers awake until `end_call`. With 0 threads, it keeps the size that it has.
static ThreadPool *begin_call(long num_threads) {
    ThreadPool *pool = pthread_getspecific(thread_pool_key);
    if (pool && pool->num_calls) {
        pool->num_calls++;
        return pool;
    }
    if (num_threads == 0) num_threads = pool ? pool->num_threads : 1;
    num_threads = MIN(num_threads, MAX_THREADS);
    int is_near_overflow = pool && pool->loop >> 63;  // the loops' numbers must not wrap around
    if (!pool || pool->num_threads != num_threads || is_near_overflow) {
        if (pool) destroy_pool(pool);
        pthread_setspecific(thread_pool_key, pool = create_pool(num_threads));
    }
    pool->num_calls = 1;
    keep_awake(pool, INT64_MAX);
    return pool;
}

static void end_call(ThreadPool *pool) {
    if (--pool->num_calls == 0) pool->awake_until_ns = now_ns() + AWAKE_NS;
}
