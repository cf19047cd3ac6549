/* Kernel read leases, which hold writers off a file, and the thread that hears when one waits. */
#ifndef NORIA_GUARD_H
#define NORIA_GUARD_H

#include <pthread.h>

#include "base/base.h"

/* Starts zeroed. The owner sets the first two fields, and serialises the calls below. */
typedef struct {
    void (*alert)(void *context); /* on the guard's thread: a writer may be waiting */
    void *context;
    pthread_t thread;
    int thread_id; /* 0 until the thread runs */
    _Atomic bool stopping;
} noria_guard;

/* Whether a lease stops every writer of this file, and not just those that come the same way. */
bool noria_guard_can_hold(int fd);

/* Takes the lease, starting the thread at first use. Returns 0 or an errno; EAGAIN means that the
 * file is open for writing. */
int noria_guard_hold(noria_guard *guard, int fd);
void noria_guard_release(int fd);

/* Whether a held lease must be released for a writer to go on. */
bool noria_guard_is_wanted(int fd);

/* Ends the thread. Not under a lock that `alert` takes. */
void noria_guard_stop(noria_guard *guard);

#endif
