/* Whole transfers on a file that may or may not allow direct I/O. */
#ifndef NORIA_IO_H
#define NORIA_IO_H

#include <stdatomic.h>

#include "base/base.h"

/* Functions return 0 or an errno, and may be called concurrently. */
typedef struct {
    int buffered;
    int direct;          /* or -1 */
    atomic_bool refused; /* the filesystem took O_DIRECT at open, but not in a transfer */
} noria_io;

#define NORIA_IO_ENDED (-1) /* in place of an errno: the file ends too early */

/* Takes over `fd`, and opens its inode again for direct I/O with the access `mode`, if it can.
 * `path`, which may be NULL, is tried where there is no /proc. */
void noria_io_open(noria_io *io, int fd, int mode, const char *path);
void noria_io_close(noria_io *io);

bool noria_io_is_direct(noria_io *io);

/* Offsets and buffers are multiples of NORIA_PAGE. A read may fill `dst` up to the next multiple,
 * and the `bytes` of a write are one. What had to go through the page cache is dropped from it. */
int noria_io_read(noria_io *io, uint64_t offset, uint64_t bytes, void *dst);
int noria_io_write(noria_io *io, uint64_t offset, uint64_t bytes, const void *src);

/* Reads through the page cache, and leaves the pages there. */
int noria_io_read_cached(noria_io *io, uint64_t offset, uint64_t bytes, void *dst);

/* A private, writable mapping of any range; end it with noria_unmap(). */
int noria_io_map(noria_io *io, uint64_t offset, uint64_t bytes, void **data);

#endif
