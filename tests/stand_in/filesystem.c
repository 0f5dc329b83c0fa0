// The faults of a cluster's shared file system, for LD_PRELOAD.
//
// FLOCK=fails or FLOCK=lies: flock is not supported, or excludes nobody.
// SHARED=FOLDER: that holds only for the files below FOLDER.
// STALE=FOLDER: for each process, a job's notes are at first missing, and then stale. Each fault is noted in FOLDER.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_shared(int file) {
    const char *folder = getenv("SHARED");
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return !folder || (readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, strlen(folder)) == 0);
}

int flock(int file, int operation) {
    const char *fault = getenv("FLOCK");
    if (!fault || !is_shared(file)) return ((int (*)(int, int))dlsym(RTLD_NEXT, "flock"))(file, operation);
    errno = ENOSYS;
    return strcmp(fault, "lies") == 0 ? 0 : -1;
}

int open64(const char *path, int flags, ...) {
    static const char *const notes[] = {"/orders.json", "/address.json", "/end.json"};
    static int tries[3];
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    const char *name = strrchr(path, '/'), *folder = getenv("STALE");
    for (int i = 0; i < 3 && name && folder; i++) {
        if (strcmp(name, notes[i]) == 0 && access(path, F_OK) == 0 && ++tries[i] <= 3) {
            char noted[4096];
            snprintf(noted, sizeof noted, "%s%s", folder, name);
            close(real(noted, O_CREAT | O_WRONLY, 0666));
            errno = tries[i] == 1 && i < 2 ? ENOENT : ESTALE;
            return -1;
        }
    }
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return real(path, flags, mode);
}
