/* Many small reads at once, through io_uring. It is only ever a short cut: whatever it leaves
 * undone, for whatever reason, the caller reads in the ordinary way. */
#ifndef NORIA_RING_H
#define NORIA_RING_H

#include "base/base.h"

enum { NORIA_RING_DEPTH = 32 };

/* One thread at a time may use a ring. */
typedef struct noria_ring noria_ring;

typedef struct {
    int fd; /* opened for direct I/O, or -1 to skip this read */
    uint64_t offset, bytes;
    void *dst; /* has room for `bytes` rounded up to NORIA_PAGE */
    bool done;
} noria_ring_read;

/* NULL if liburing is missing, the kernel refuses, or NORIA_NO_IO_URING is set. */
noria_ring *noria_ring_open(void);
void noria_ring_close(noria_ring *ring);

/* Sets `done` on each read that came whole, of at most NORIA_RING_DEPTH. Nothing is in flight
 * afterwards. False if the ring has failed, and must only be closed. */
bool noria_ring_run(noria_ring *ring, noria_ring_read *reads, size_t count);

#endif
