/* Host memory straight from the kernel, fit for direct I/O and for pinning. */
#ifndef NORIA_HOST_H
#define NORIA_HOST_H

#include "base/base.h"

uint64_t noria_host_page_bytes(void);

/* Page-aligned, untouched, left out of forks, and on huge pages where they fit inside it, so it
 * never holds more than `bytes` rounded up to a page. */
noria_status noria_host_alloc(uint64_t bytes, void **out, noria_error *err);
void noria_host_free(void *memory, uint64_t bytes);

/* Gives pages that were mapped anew, inside such memory, the same fork and huge-page advice. */
void noria_host_advise(void *memory, uint64_t bytes);

#endif
