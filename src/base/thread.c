/* Threads and timed waits as a library inside someone else's process needs them. */
#include "base/thread.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    void *(*run)(void *);
    void *argument;
    char name[16];
} launch;

/* The kernel's struct sched_attr, which older C libraries do not declare. */
typedef struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns, deadline_ns, period_ns;
} scheduling;

/* Our threads run for microseconds between waits, beside compute threads that fill every core.
 * Since Linux 6.12 a thread that asks for a short slice may preempt those as soon as it wakes,
 * with no larger share of the processor. Older kernels ignore the request. */
static void ask_for_short_slices(void) {
    scheduling attr = {0};
    if (syscall(SYS_sched_getattr, 0, &attr, sizeof attr, 0) != 0) return;
    if (attr.policy != SCHED_OTHER) return;
    attr.runtime_ns = 500000;
    (void)syscall(SYS_sched_setattr, 0, &attr, 0);
}

static void *enter(void *argument) {
    launch start = *(launch *)argument;
    free(argument);
    (void)pthread_setname_np(pthread_self(), start.name);
    ask_for_short_slices();
    return start.run(start.argument);
}

noria_status noria_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument, noria_error *err) {
    launch *start = malloc(sizeof *start);
    if (!start) return noria_fail_nomem(err);
    *start = (launch){.run = run, .argument = argument};
    (void)snprintf(start->name, sizeof start->name, "%s", name);

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(thread, NULL, enter, start);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == 0) return NORIA_OK;
    free(start);
    return noria_fail_native(err, NORIA_E_NOMEM, code,
                             "cannot start a thread: %s; raise the limit on processes (ulimit -u)",
                             noria_errno_text(code).text);
}

void noria_cond_init(pthread_cond_t *cond) {
    pthread_condattr_t attr;
    pthread_condattr_init(&attr);
    pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attr);
    pthread_condattr_destroy(&attr);
}

bool noria_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns) {
    struct timespec deadline = {.tv_sec = (time_t)(deadline_ns / 1000000000U),
                                .tv_nsec = (long)(deadline_ns % 1000000000U)};
    return pthread_cond_timedwait(cond, mutex, &deadline) == 0;
}

/* Emulators accept the advice without following it; they also accept advice that does not exist. */
static bool wipe_on_fork(void *page) {
    return madvise(page, NORIA_PAGE, -1) != 0 && madvise(page, NORIA_PAGE, MADV_WIPEONFORK) == 0;
}

void noria_fork_guard_open(noria_fork_guard *guard) {
    *guard = (noria_fork_guard){.pid = getpid()};
    void *page = mmap(NULL, NORIA_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return;
    if (!wipe_on_fork(page)) {
        munmap(page, NORIA_PAGE);
        return;
    }
    guard->page = page;
    *guard->page = 1;
}

void noria_fork_guard_close(noria_fork_guard *guard) {
    if (guard->page) munmap((void *)guard->page, NORIA_PAGE);
    guard->page = NULL;
}

bool noria_forked(const noria_fork_guard *guard) {
    return guard->page ? *guard->page == 0 : guard->pid != getpid();
}
