/* Threads and timed waits as a library inside someone else's process needs them. */
#ifndef NORIA_THREAD_H
#define NORIA_THREAD_H

#include <pthread.h>

#include "base/base.h"

/* Starts a named thread that takes no signals and gets a core quickly when it wakes. */
noria_status noria_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument, noria_error *err);

/* A condition on the monotonic clock, and a wait on it. False means that the time ran out. */
void noria_cond_init(pthread_cond_t *cond);
bool noria_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns);

/* Tells the child of a fork from its parent at the cost of one load, where getpid() would cost a
 * system call on every lease. */
typedef struct {
    volatile char *page; /* the kernel wipes it in a child */
    int pid;             /* for kernels that cannot */
} noria_fork_guard;

void noria_fork_guard_open(noria_fork_guard *guard);
void noria_fork_guard_close(noria_fork_guard *guard);
bool noria_forked(const noria_fork_guard *guard);

#endif
