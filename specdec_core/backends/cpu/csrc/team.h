// Sharing loops among threads that may lose their core at any moment.
//
// A loop ends when its work is done, not when every thread has arrived as with OpenMP's barrier. The draft, the
// target and Ray often share the same few cores, and a forward has hundreds of loops to be held up in.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

typedef void Task(const void *context, long item);

enum { MAX_THREADS = 256 };
enum { SPINS_BEFORE_YIELDING = 200 };  // microseconds' worth: the awaited thread may need this very core
enum { AWAKE_NS = 300000 };            // after a call, so that a draft's next step does not wait for a wake-up

// One thread's part of a loop: consecutive items, so that it reads memory in one stream. Others take what it leaves.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t claimed;  // the number of a loop << 32 | the items claimed in it
    struct Team *team;
    pthread_t thread;
} Share;

// The calling thread has share 0, and a helper thread each of the others.
typedef struct Team {
    _Alignas(CACHE_LINE) _Atomic uint64_t loop;  // the number of the latest loop << 32 | its items
    Task *task;
    const void *context;
    long num_threads;
    atomic_bool is_in_call, is_closing;
    _Alignas(CACHE_LINE) atomic_long num_unfinished;
    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_cond_t called;
    Share shares[MAX_THREADS];
} Team;

// The next item of a share, or -1. A thread that has slept through its loop's end gets none.
static long claim(Team *team, long share, uint64_t loop) {
    uint64_t num_items = (uint32_t)loop, start = loop - num_items;
    uint64_t first = CEIL_DIV(num_items * share, team->num_threads);
    uint64_t size = CEIL_DIV(num_items * (share + 1), team->num_threads) - first;
    _Atomic uint64_t *claimed = &team->shares[share].claimed;
    for (uint64_t seen = *claimed, next; (next = MAX(seen, start)) < start + size;)
        if (atomic_compare_exchange_weak(claimed, &seen, next + 1)) return first + next - start;
    return -1;
}

static void work(Team *team, long own_share, uint64_t loop) {
    for (long i = 0; i < team->num_threads && (i == 0 || team->num_unfinished); i++) {
        long num_done = 0;
        for (long item; (item = claim(team, (own_share + i) % team->num_threads, loop)) >= 0; num_done++)
            team->task(team->context, item);
        if (num_done) team->num_unfinished -= num_done;
    }
}

INLINE void wait_a_moment(long num_spins) {
    if (num_spins < SPINS_BEFORE_YIELDING) relax();
    else sched_yield();
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void wait_for_call(Team *team) {
    for (int64_t until = now_ns() + AWAKE_NS; !team->is_in_call && now_ns() < until;) sched_yield();
    pthread_mutex_lock(&team->lock);
    while (!team->is_in_call) pthread_cond_wait(&team->called, &team->lock);
    pthread_mutex_unlock(&team->lock);
}

static void *help(void *argument) {
    Share *share = argument;
    Team *team = share->team;
    for (uint64_t done = 0, num_spins = 0; !team->is_closing; num_spins++) {
        uint64_t loop = team->loop;
        if (loop != done) work(team, share - team->shares, done = loop), num_spins = 0;
        else if (team->is_in_call) wait_a_moment(num_spins);
        else wait_for_call(team);
    }
    return NULL;
}

// task(context, i) for each i under num_items, each run by one thread.
static void share_loop(Team *team, long num_items, Task *task, const void *context) {
    if (num_items <= 1 || team->num_threads == 1) {
        for (long item = 0; item < num_items; item++) task(context, item);
        return;
    }
    team->task = task, team->context = context, team->num_unfinished = num_items;
    uint64_t loop = ((team->loop >> 32) + 1) << 32 | num_items;
    team->loop = loop;
    work(team, 0, loop);
    for (long num_spins = 0; team->num_unfinished; num_spins++) wait_a_moment(num_spins);
}

static void wake(Team *team) {
    pthread_mutex_lock(&team->lock);
    team->is_in_call = 1;
    pthread_cond_broadcast(&team->called);
    pthread_mutex_unlock(&team->lock);
}

static void close_team(void *argument) {
    Team *team = argument;
    team->is_closing = 1;
    wake(team);
    for (long i = 1; i < team->num_threads; i++)
        if (team->shares[i].team) pthread_join(team->shares[i].thread, NULL);
    free(team);
}

static Team *open_team(long num_threads) {
    Team *team = memset(allocate(sizeof(Team)), 0, sizeof(Team));
    team->num_threads = num_threads;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->called, NULL);
    for (Share *share = team->shares + 1; share < team->shares + num_threads; share++) {
        share->team = team;
        if (pthread_create(&share->thread, NULL, help, share)) share->team = NULL;  // the others take its share
    }
    return team;
}

static pthread_key_t own_team;  // each calling thread has one, which ends with it

__attribute__((constructor)) static void make_team_key(void) { pthread_key_create(&own_team, close_team); }

static Team *begin_call(long num_threads) {
    Team *team = pthread_getspecific(own_team);
    num_threads = MIN(num_threads, MAX_THREADS);
    int is_nearly_spent = team && team->loop >> 63;  // the loops' numbers must not wrap around
    if (!team || team->num_threads != num_threads || is_nearly_spent) {
        if (team) close_team(team);
        pthread_setspecific(own_team, team = open_team(num_threads));
    }
    wake(team);
    return team;
}

static void end_call(Team *team) { team->is_in_call = 0; }
