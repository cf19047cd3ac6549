/* A checkpoint file, read without filling the page cache and never written. */
#include "storage/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "storage/cache.h"
#include "storage/io.h"

/* As far as kernels are commonly tuned to read ahead. */
#define READ_AHEAD_REACH (16 * NORIA_MIB)

struct noria_file {
    noria_io io;
    struct stat opened;
    noria_cache_probe probe;
    atomic_bool changed;
    char path[];
};

static noria_status cannot_open(noria_error *err, const char *path, int code) {
    const char *fix = "check the path";
    if (code == EACCES || code == EPERM) fix = "check its permissions";
    if (code == EMFILE || code == ENFILE) fix = "raise the limit on open files (ulimit -n)";
    return noria_fail_native(err, NORIA_E_SOURCE, code, "cannot open %s: %s; %s", path,
                             noria_errno_text(code).text, fix);
}

static noria_status require_regular(const struct stat *status, const char *path, noria_error *err) {
    if (S_ISREG(status->st_mode)) return NORIA_OK;
    const char *kind = "a device or a socket";
    if (S_ISDIR(status->st_mode)) kind = "a folder";
    if (S_ISFIFO(status->st_mode)) kind = "a pipe";
    return noria_fail(err, NORIA_E_SOURCE, "%s is %s; name a regular file that holds the weights",
                      path, kind);
}

/* Opening a FIFO can hang and opening a device can act on it, so look first. O_NONBLOCK and the
 * second look cover a swap in between. */
static noria_status open_regular(const char *path, int *out, struct stat *status,
                                 noria_error *err) {
    if (stat(path, status) != 0) return cannot_open(err, path, errno);
    NORIA_TRY(require_regular(status, path, err));
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    /* EWOULDBLOCK: a file server holds a lease on it, which the kernel is now calling back. */
    while (fd < 0 && (errno == EINTR || errno == EWOULDBLOCK))
        fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (fd < 0) return cannot_open(err, path, errno);
    noria_status result = fstat(fd, status) == 0 && fcntl(fd, F_SETFL, 0) == 0
                              ? require_regular(status, path, err)
                              : cannot_open(err, path, errno);
    if (result == NORIA_OK)
        *out = fd;
    else
        close(fd);
    return result;
}

/* Before Linux 6.13, two writes in one clock tick leave the same time, and the second would go
 * unseen. So let the tick of the last write pass. */
static void outwait_tick(struct timespec written) {
    for (int waited_ms = 0; waited_ms < 20; waited_ms++) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME_COARSE, &now);
        if (now.tv_sec != written.tv_sec || now.tv_nsec != written.tv_nsec) return;
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
}

noria_status noria_file_open(const char *path, noria_file **out, noria_error *err) {
    if (!path) return noria_fail(err, NORIA_E_INVALID, "the path is NULL; name a checkpoint file");
    size_t path_bytes = strlen(path) + 1;
    noria_file *file = calloc(1, sizeof *file + path_bytes);
    if (!file) return noria_fail_nomem(err);
    memcpy(file->path, path, path_bytes);
    int fd = -1;
    noria_status status = open_regular(path, &fd, &file->opened, err);
    if (status != NORIA_OK) {
        free(file);
        return status;
    }
    outwait_tick(file->opened.st_mtim);
    noria_io_open(&file->io, fd, O_RDONLY, path);
    file->probe = noria_cache_probe_find(fd, noria_file_size(file));
    *out = file;
    return NORIA_OK;
}

void noria_file_close(noria_file *file) {
    if (!file) return;
    noria_io_close(&file->io);
    free(file);
}

uint64_t noria_file_size(const noria_file *file) { return (uint64_t)file->opened.st_size; }
const char *noria_file_path(const noria_file *file) { return file->path; }
int noria_file_descriptor(const noria_file *file) { return file->io.buffered; }

static bool same_inode(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Not the change time: renaming or deleting a file moves that too. */
static bool same_contents(const struct stat *a, const struct stat *b) {
    return a->st_size == b->st_size && a->st_mtim.tv_sec == b->st_mtim.tv_sec &&
           a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

bool noria_file_same(const noria_file *a, const noria_file *b) {
    return same_inode(&a->opened, &b->opened) && same_contents(&a->opened, &b->opened);
}

bool noria_file_is_at(const noria_file *file, const char *path) {
    struct stat there;
    return stat(path, &there) == 0 && same_inode(&file->opened, &there);
}

static noria_status cannot_read(const noria_file *file, int code, noria_error *err) {
    if (code == NORIA_IO_ENDED)
        return noria_fail(err, NORIA_E_SOURCE,
                          "%s ends before the weights in it do; download or copy it again",
                          file->path);
    return noria_fail_native(err, NORIA_E_SOURCE, code,
                             "cannot read %s: %s; check the disk, then try again", file->path,
                             noria_errno_text(code).text);
}

noria_status noria_file_check(noria_file *file, noria_error *err) {
    struct stat now;
    if (fstat(file->io.buffered, &now) != 0) return cannot_read(file, errno, err);
    if (!same_contents(&file->opened, &now)) atomic_store(&file->changed, true);
    if (!atomic_load(&file->changed)) return NORIA_OK;
    return noria_fail(err, NORIA_E_SOURCE,
                      "%s was changed (%s) while in use; load the model again, and save new "
                      "weights under another name",
                      file->path, now.st_size < file->opened.st_size ? "truncated" : "rewritten");
}

/* How much of the range the file has. */
static uint64_t inside(const noria_file *file, uint64_t offset, uint64_t bytes) {
    return noria_min(bytes, noria_less(noria_file_size(file), offset));
}

bool noria_file_is_cached(noria_file *file, uint64_t offset, uint64_t bytes) {
    return noria_cache_holds(file->probe, file->io.buffered, offset, inside(file, offset, bytes));
}

/* Whoever cached a part of the file left a mark near its end, and reading the marked page makes
 * the kernel read on and leave the next mark, whatever we advise. Followed like that, the whole
 * file would end up cached. The kernel does nothing if all within its reach is cached already. */
static bool is_cached_with_reach(noria_file *file, uint64_t offset, uint64_t bytes) {
    return noria_file_is_cached(file, offset, bytes + noria_max(bytes, READ_AHEAD_REACH));
}

noria_status noria_file_read(noria_file *file, uint64_t offset, uint64_t bytes, void *dst,
                             bool *cached, noria_error *err) {
    uint64_t wanted = inside(file, offset, bytes);
    if (noria_round_up(wanted, NORIA_PAGE) < bytes) return cannot_read(file, NORIA_IO_ENDED, err);
    /* Without direct I/O the other way drops the pages, and these are not ours to drop. */
    bool from_cache =
        (cached || !noria_io_is_direct(&file->io)) && is_cached_with_reach(file, offset, wanted);
    int code = from_cache ? noria_io_read_cached(&file->io, offset, wanted, dst)
                          : noria_io_read(&file->io, offset, wanted, dst);
    /* A writer moves the time before the bytes, so a look afterwards sees any that we got. */
    NORIA_TRY(noria_file_check(file, err));
    if (code != 0) return cannot_read(file, code, err);
    if (cached) *cached = from_cache;
    return NORIA_OK;
}

void noria_file_aim(noria_file *file, bool use_cache, noria_ring_read *read) {
    bool direct = noria_io_is_direct(&file->io) &&
                  !(use_cache && is_cached_with_reach(file, read->offset, read->bytes));
    read->fd = direct ? file->io.direct : -1;
}

noria_status noria_file_map(noria_file *file, uint64_t offset, uint64_t bytes, void **data,
                            noria_error *err) {
    NORIA_TRY(noria_file_check(file, err));
    if (inside(file, offset, bytes) < bytes) return cannot_read(file, NORIA_IO_ENDED, err);
    int code = noria_io_map(&file->io, offset, bytes, data);
    if (code == 0) return NORIA_OK;
    if (code == ENOMEM)
        return noria_fail_native(err, NORIA_E_NOMEM, code,
                                 "no address space is left to map %s; raise ulimit -v or "
                                 "vm.max_map_count",
                                 file->path);
    return noria_fail_native(err, NORIA_E_SOURCE, code,
                             "cannot map %s: %s; copy it to a local disk", file->path,
                             noria_errno_text(code).text);
}
