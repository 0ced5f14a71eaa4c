// Sharing loops among threads that may lose their core at any moment.
//
// A loop ends when its work is done, not when every thread has arrived as with OpenMP's barrier. The draft, the
// target and Ray often share the same few cores, and a forward has hundreds of loops to be held up in.
#pragma once

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

// Items, counted over all the loops of one call.
typedef struct { atomic_long num_claimed, num_finished; } Team;

// One thread's view. Every thread goes through the same loops in the same order.
typedef struct {
    Team *team;
    long loop_start;
    long next, end, num_held;  // the run of items that it has claimed
} Worker;

enum { SPINS_BEFORE_YIELDING = 2000 };  // microseconds' worth: the awaited thread may need this very core

// Claim another run, shorter as the loop nears its end; or, with none left, wait for the others' runs.
static int claim_run(Worker *w, long num_items) {
    Team *team = w->team;
    long loop_end = w->loop_start + num_items;
    if (w->num_held) team->num_finished += w->num_held;
    for (long first = team->num_claimed; first < loop_end;) {
        w->num_held = 1 + (loop_end - first - 1) / (2 * omp_get_num_threads());
        if (atomic_compare_exchange_weak(&team->num_claimed, &first, first + w->num_held)) {
            w->next = first - w->loop_start;
            w->end = w->next + w->num_held;
            return 1;
        }
    }
    for (long spins = 0; team->num_finished < loop_end; spins++)
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
    *w = (Worker){team, loop_end};
    return 0;
}

// for (long i = 0; i < num_items; i++), with each i run by one thread.
#define SHARED_FOR(worker, i, num_items) \
    for (long i; ((worker)->next < (worker)->end || claim_run(worker, num_items)) && (i = (worker)->next++, 1);)
