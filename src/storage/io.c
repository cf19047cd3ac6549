/* Whole transfers on a file that may or may not allow direct I/O. */
#include "storage/io.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "memory/host.h"
#include "storage/file.h"

/* Bounds what a buffered transfer has in the page cache at a time. */
#define BUFFERED_PIECE (8 * NORIA_MIB)
#define LARGEST_PAGE_GROUP (2 * NORIA_MIB)

/* `path` may name anything by now, even a FIFO, which O_NONBLOCK keeps from hanging us. */
static int open_direct(int fd, int mode, const char *path) {
    int direct = open(path, mode | O_DIRECT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (direct < 0) return -1;
    struct stat ours;
    struct stat theirs;
    if (fstat(fd, &ours) == 0 && fstat(direct, &theirs) == 0 && ours.st_dev == theirs.st_dev &&
        ours.st_ino == theirs.st_ino && fcntl(direct, F_SETFL, O_DIRECT) == 0)
        return direct;
    close(direct);
    return -1;
}

void noria_io_open(noria_io *io, int fd, int mode, const char *path) {
    char link[32];
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    io->buffered = fd;
    io->direct = open_direct(fd, mode, link);
    if (io->direct < 0 && path) io->direct = open_direct(fd, mode, path);
    atomic_init(&io->refused, io->direct < 0);
    (void)posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
}

void noria_io_close(noria_io *io) {
    if (io->direct >= 0) close(io->direct);
    close(io->buffered);
}

bool noria_io_is_direct(noria_io *io) { return !atomic_load(&io->refused); }

/* `buffer` is written only by a read. */
static ssize_t transfer(int fd, bool write, uint64_t offset, uint64_t bytes, char *buffer) {
    for (;;) {
        ssize_t moved = write ? pwrite(fd, buffer, bytes, (off_t)offset)
                              : pread(fd, buffer, bytes, (off_t)offset);
        if (moved >= 0 || errno != EINTR) return moved;
    }
}

/* Goes as far as direct I/O will, and leaves the rest to the caller. After a short count it must
 * resume at a whole page, so a count below one is as far as it goes. */
static int move_direct(noria_io *io, bool write, uint64_t offset, uint64_t bytes, char *buffer,
                       uint64_t *done) {
    while (*done < bytes && noria_io_is_direct(io)) {
        ssize_t moved = transfer(io->direct, write, offset + *done,
                                 noria_round_up(bytes, NORIA_PAGE) - *done, buffer + *done);
        if (moved < 0 && errno != EINVAL && errno != EOPNOTSUPP) return errno;
        if (moved < 0)
            atomic_store(&io->refused, true);
        else if (*done + (uint64_t)moved >= bytes)
            *done = bytes;
        else if ((uint64_t)moved < NORIA_PAGE)
            break;
        else
            *done += noria_round_down((uint64_t)moved, NORIA_PAGE);
    }
    return 0;
}

static int move_buffered(noria_io *io, bool write, uint64_t offset, uint64_t bytes, char *buffer) {
    for (uint64_t done = 0; done < bytes;) {
        ssize_t moved = transfer(io->buffered, write, offset + done, bytes - done, buffer + done);
        if (moved < 0) return errno;
        if (moved == 0) return write ? ENOSPC : NORIA_IO_ENDED;
        done += (uint64_t)moved;
    }
    return 0;
}

/* Dirty pages cannot be dropped, and a full disk may show only when they are written. */
static int flush(int fd) {
    while (fdatasync(fd) != 0)
        if (errno != EINTR) return errno == EINVAL ? 0 : errno;
    return 0;
}

/* The cache holds pages in groups, and drops only whole ones. Reaching back catches the group that
 * the transfer before this one ended in. */
static void drop_cached(int fd, uint64_t offset, uint64_t bytes) {
    uint64_t start = noria_round_down(offset, LARGEST_PAGE_GROUP);
    uint64_t end = noria_round_up(offset + bytes, noria_host_page_bytes());
    (void)posix_fadvise(fd, (off_t)start, (off_t)(end - start), POSIX_FADV_DONTNEED);
}

static int move(noria_io *io, bool write, uint64_t offset, uint64_t bytes, char *buffer) {
    uint64_t done = 0;
    int code = move_direct(io, write, offset, bytes, buffer, &done);
    while (code == 0 && done < bytes) {
        uint64_t piece = noria_min(bytes - done, BUFFERED_PIECE);
        code = move_buffered(io, write, offset + done, piece, buffer + done);
        if (code == 0 && write) code = flush(io->buffered);
        drop_cached(io->buffered, offset + done, piece);
        done += piece;
    }
    return code;
}

int noria_io_read(noria_io *io, uint64_t offset, uint64_t bytes, void *dst) {
    return move(io, false, offset, bytes, dst);
}

int noria_io_write(noria_io *io, uint64_t offset, uint64_t bytes, const void *src) {
    return move(io, true, offset, bytes, (char *)src);
}

int noria_io_read_cached(noria_io *io, uint64_t offset, uint64_t bytes, void *dst) {
    return move_buffered(io, false, offset, bytes, dst);
}

/* MAP_NORESERVE, or the kernel would refuse to map a model that is larger than RAM. */
int noria_io_map(noria_io *io, uint64_t offset, uint64_t bytes, void **data) {
    uint64_t head = offset % noria_host_page_bytes();
    char *mapped = mmap(NULL, head + noria_max(bytes, 1), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_NORESERVE, io->buffered, (off_t)(offset - head));
    if (mapped == MAP_FAILED) return errno;
    *data = mapped + head;
    return 0;
}

void noria_unmap(void *data, uint64_t bytes) {
    uint64_t head = (uintptr_t)data % noria_host_page_bytes();
    if (data) munmap((char *)data - head, head + noria_max(bytes, 1));
}
