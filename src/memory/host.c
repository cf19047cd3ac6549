/* Host memory straight from the kernel, fit for direct I/O and for pinning. */
#include "memory/host.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE (2 * NORIA_MIB)

uint64_t noria_host_page_bytes(void) { return (uint64_t)sysconf(_SC_PAGESIZE); }

static noria_status refused(noria_error *err, uint64_t bytes, int code) {
    return noria_fail_native(err, NORIA_E_NOMEM, code,
                             "the system refused %s of memory; close other programs or lower the "
                             "ram budget",
                             noria_size_text(bytes).text);
}

/* A fork makes private pages copy-on-write, which can move them under a direct read or a device's
 * copy; so the child does not get them. */
void noria_host_advise(void *memory, uint64_t bytes) {
    (void)madvise(memory, bytes, MADV_DONTFORK);
    (void)madvise(memory, bytes, MADV_HUGEPAGE);
}

noria_status noria_host_alloc(uint64_t bytes, void **out, noria_error *err) {
    if (bytes > SIZE_MAX / 2) return refused(err, bytes, ENOMEM);
    uint64_t page = noria_host_page_bytes();
    uint64_t size = noria_round_up(noria_max(bytes, 1), page);
    uint64_t align = size >= HUGE_PAGE ? HUGE_PAGE : page;
    uint64_t slack = align - page;
    char *mapped =
        mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return refused(err, bytes, errno);
    uint64_t head = noria_round_up((uintptr_t)mapped, align) - (uintptr_t)mapped;
    if (head) munmap(mapped, head);
    if (slack > head) munmap(mapped + head + size, slack - head);
    noria_host_advise(mapped + head, size);
    *out = mapped + head;
    return NORIA_OK;
}

void noria_host_free(void *memory, uint64_t bytes) {
    if (memory) munmap(memory, noria_max(bytes, 1));
}
