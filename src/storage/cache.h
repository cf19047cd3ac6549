/* Asks the kernel what the page cache holds of a file, without reading any of it. */
#ifndef NORIA_CACHE_H
#define NORIA_CACHE_H

#include "base/base.h"

typedef enum { NORIA_PROBE_NONE, NORIA_PROBE_CACHESTAT, NORIA_PROBE_MINCORE } noria_cache_probe;

/* The quickest way that gives true answers for this file. */
noria_cache_probe noria_cache_probe_find(int fd, uint64_t file_bytes);

/* Whether every page that the range touches is cached. The range lies inside the file. */
bool noria_cache_holds(noria_cache_probe probe, int fd, uint64_t offset, uint64_t bytes);

#endif
