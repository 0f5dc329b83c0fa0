// A shared home that stops answering, for LD_PRELOAD.
//
// While the file STALL_WHILE exists, opening, listing or removing anything below STALL_FOLDER waits. Each call that
// waits adds a line to that file.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void stall(const char *path) {
    const char *folder = getenv("STALL_FOLDER"), *mark = getenv("STALL_WHILE");
    if (!folder || !mark || strncmp(path, folder, strlen(folder)) != 0) return;

    int notes = syscall(SYS_openat, AT_FDCWD, mark, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (notes < 0) return;
    dprintf(notes, "%s\n", path);
    close(notes);
    while (access(mark, F_OK) == 0) usleep(20000);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    stall(path);
    return ((int (*)(const char *, int, ...))dlsym(RTLD_NEXT, "open64"))(path, flags, mode);
}

DIR *opendir(const char *path) {
    stall(path);
    return ((DIR *(*)(const char *))dlsym(RTLD_NEXT, "opendir"))(path);
}

int unlink(const char *path) {
    stall(path);
    return ((int (*)(const char *))dlsym(RTLD_NEXT, "unlink"))(path);
}
