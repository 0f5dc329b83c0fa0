// A wall clock that a test can set, for LD_PRELOAD.
//
// CLOCK_ERROR=FILE: while that file holds a number, the clock is that many seconds ahead.
// CLOCK_SKIP=FILE: the same for every clock, as if that time had passed.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int outcome = ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime"))(clock, time);
    const char *path = getenv("CLOCK_SKIP");
    if (!path && clock == CLOCK_REALTIME) path = getenv("CLOCK_ERROR");
    int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file >= 0) {
        char seconds[32] = {0};
        if (read(file, seconds, sizeof seconds - 1) > 0) time->tv_sec += atol(seconds);
        close(file);
    }
    return outcome;
}
