// Preloaded into the workers of a local Ray, so that they check for signals 4 times a second and not 100.
//
// Each worker's main thread does that on a timer of 10 ms, which Ray has no setting for. Six workers then wake 600
// times a second: a third of the service's idle CPU, and as many interruptions of the threads that run the models.
// Tasks reach a worker by another path, so only its response to SIGTERM comes later.

#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { MS = 1000 * 1000, RAYS_PERIOD_NS = 10 * MS, OUR_PERIOD_NS = 250 * MS };

int timerfd_settime(int fd, int flags, const struct itimerspec *wanted, struct itimerspec *old) {
    struct itimerspec timer = *wanted;
    long ns = timer.it_value.tv_nsec;  // a little of the period has passed by the time that it is set
    int is_rays_period = flags == 0 && timer.it_value.tv_sec == 0 && ns > RAYS_PERIOD_NS - MS && ns <= RAYS_PERIOD_NS;
    if (is_rays_period && syscall(SYS_gettid) == getpid()) {
        timer.it_value.tv_nsec = OUR_PERIOD_NS;
    }
    return syscall(SYS_timerfd_settime, fd, flags, &timer, old);
}
