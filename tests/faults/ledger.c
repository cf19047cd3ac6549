/* Counts what attached code holds, so that a leak shows in every build. */
#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "faults/internal.h"

/* Blocks are listed, not just counted, because attached code also frees what libc allocated. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uintptr_t blocks[1 << 16]; /* inverted, or LeakSanitizer would take them for references */
static size_t block_count;
static _Atomic int64_t mapped_bytes, threads;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

void *ledger_add_block(void *block) {
    take_lock();
    if (block && block_count < sizeof blocks / sizeof *blocks)
        blocks[block_count++] = ~(uintptr_t)block;
    drop_lock();
    return block;
}

void ledger_remove_block(void *block) {
    if (!block) return;
    take_lock();
    size_t at = block_count;
    while (at > 0 && blocks[at - 1] != ~(uintptr_t)block) at--;
    if (at > 0) blocks[at - 1] = blocks[--block_count];
    drop_lock();
}

void ledger_clear_blocks(void) {
    take_lock();
    block_count = 0;
    drop_lock();
}

void ledger_add_mapped(int64_t bytes) { mapped_bytes += bytes; }
void ledger_add_threads(int64_t count) { threads += count; }

static int64_t count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder) abort();
    int64_t count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

faults_held faults_count_held(void) {
    take_lock();
    int64_t heap_blocks = (int64_t)block_count;
    drop_lock();
    return (faults_held){heap_blocks, mapped_bytes, count_descriptors(), threads};
}
