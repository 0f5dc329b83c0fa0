// A shared file system's delays, in front of a local folder. tests/testbed/slow-disk mounts it.
//
// SOURCE: the folder. READ_MS: the wait in each read. LOOKUP_MS: the wait in each look-up and each open.
// OPENS: a file that gets a line for each file that is opened.

#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static int read_ms, lookup_ms, opens = -1;

// The process works in SOURCE.
static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

static int outcome(ssize_t result) { return result < 0 ? -errno : result; }

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
    if (chdir(getenv("SOURCE")) != 0) exit(1);
    // Like NFS, the kernel keeps what it has learnt.
    config->kernel_cache = 1;
    config->entry_timeout = config->attr_timeout = 60;
    config->hard_remove = config->nullpath_ok = 1;
    connection->max_background = 64;
    connection->congestion_threshold = 48;
    return NULL;
}

static int look_up(const char *path, struct stat *status, struct fuse_file_info *file) {
    if (file) return outcome(fstat(file->fh, status));
    usleep(lookup_ms * 1000);
    return outcome(lstat(inside(path), status));
}

static int create_file(const char *path, mode_t mode, struct fuse_file_info *file) {
    usleep(lookup_ms * 1000);
    if (opens >= 0) dprintf(opens, "%s\n", path);
    int descriptor = open(inside(path), file->flags, mode);
    file->fh = descriptor;
    return descriptor < 0 ? -errno : 0;
}

static int open_file(const char *path, struct fuse_file_info *file) { return create_file(path, 0, file); }

static int read_file(const char *path, char *bytes, size_t size, off_t offset, struct fuse_file_info *file) {
    usleep(read_ms * 1000);
    return outcome(pread(file->fh, bytes, size, offset));
}

static int write_file(const char *path, const char *bytes, size_t size, off_t offset, struct fuse_file_info *file) {
    return outcome(pwrite(file->fh, bytes, size, offset));
}

static int release(const char *path, struct fuse_file_info *file) { return outcome(close(file->fh)); }

static int list(const char *path, void *listing, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *file,
                enum fuse_readdir_flags flags) {
    DIR *folder = fdopendir(openat(file->fh, ".", O_RDONLY));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) {
        add(listing, entry->d_name, &(struct stat){.st_mode = DTTOIF(entry->d_type)}, 0, 0);
    }
    return closedir(folder);
}

static int read_link(const char *path, char *target, size_t size) {
    ssize_t length = readlink(inside(path), target, size - 1);
    if (length < 0) return -errno;
    target[length] = 0;
    return 0;
}

static int set_mode(const char *path, mode_t mode, struct fuse_file_info *file) {
    return outcome(file ? fchmod(file->fh, mode) : chmod(inside(path), mode));
}

static int set_size(const char *path, off_t size, struct fuse_file_info *file) {
    return outcome(file ? ftruncate(file->fh, size) : truncate(inside(path), size));
}

static int set_times(const char *path, const struct timespec times[2], struct fuse_file_info *file) {
    return outcome(file ? futimens(file->fh, times) : utimensat(AT_FDCWD, inside(path), times, AT_SYMLINK_NOFOLLOW));
}

static int move(const char *from, const char *to, unsigned flags) {
    return outcome(renameat2(AT_FDCWD, inside(from), AT_FDCWD, inside(to), flags));
}

static int make_folder(const char *path, mode_t mode) { return outcome(mkdir(inside(path), mode)); }
static int remove_folder(const char *path) { return outcome(rmdir(inside(path))); }
static int remove_file(const char *path) { return outcome(unlink(inside(path))); }
static int make_symlink(const char *target, const char *path) { return outcome(symlink(target, inside(path))); }
static int make_link(const char *from, const char *to) { return outcome(link(inside(from), inside(to))); }
static int describe(const char *path, struct statvfs *system) { return outcome(statvfs(".", system)); }

int main(int count, char **arguments) {
    read_ms = atoi(getenv("READ_MS") ?: "0");
    lookup_ms = atoi(getenv("LOOKUP_MS") ?: "0");
    if (getenv("OPENS")) opens = open(getenv("OPENS"), O_WRONLY | O_CREAT | O_APPEND, 0666);
    const struct fuse_operations operations = {
        .init = start, .getattr = look_up, .statfs = describe,
        .create = create_file, .open = open_file, .read = read_file, .write = write_file, .release = release,
        .opendir = open_file, .readdir = list, .releasedir = release, .mkdir = make_folder, .rmdir = remove_folder,
        .readlink = read_link, .symlink = make_symlink, .link = make_link, .unlink = remove_file, .rename = move,
        .chmod = set_mode, .truncate = set_size, .utimens = set_times,
    };
    return fuse_main(count, arguments, &operations, NULL);
}
