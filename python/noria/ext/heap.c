/* Keeps dead copies of weights from piling up in the process's heap.
 *
 * glibc keeps a freed tensor's pages, and once anything small lies beside the hole, the next
 * aligned tensor of that size does not fit into it. A loop that casts, edits or saves one weight
 * after another would so come to hold the whole model. */
#include "objects.h"

#include <fcntl.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

/* Smaller holes are soon filled by others. */
#define LEAST_BYTES ((uint64_t)64 << 10)
#define GROWTH_BYTES ((uint64_t)16 << 20)

#ifdef __GLIBC__

/* Resident memory that no file backs, or 0 if the kernel does not say. */
static uint64_t anonymous_bytes(void) {
    char text[128] = "";
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    uint64_t pages[3] = {0}; /* in all, resident, and of those in files */
    char *at = text;
    for (int i = 0; i < 3 && length > 0; i++) pages[i] = strtoull(at, &at, 10);
    return (pages[1] - pages[2]) * (uint64_t)sysconf(_SC_PAGESIZE);
}

void noria_py_tend_heap(uint64_t copy_bytes) {
    static uint64_t lowest = UINT64_MAX; /* since the last trim; the GIL guards it */
    if (copy_bytes < LEAST_BYTES) return;
    uint64_t now = anonymous_bytes();
    if (now < lowest) lowest = now;
    /* The next copy or two reuse their holes for nothing, so those are worth keeping. */
    if (now - lowest < GROWTH_BYTES + 2 * copy_bytes) return;
    (void)malloc_trim(0);
    lowest = anonymous_bytes();
}

#else

void noria_py_tend_heap(uint64_t copy_bytes) { (void)copy_bytes; }

#endif
