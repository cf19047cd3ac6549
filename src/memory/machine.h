/* What the machine and its cgroup have free, and the "auto" budgets that follow from it. */
#ifndef NORIA_MACHINE_H
#define NORIA_MACHINE_H

#include "base/base.h"

typedef struct {
    uint64_t total_bytes;
    uint64_t available_bytes;
} noria_ram;

/* `root` stands in for "/" in tests; NULL means the real one. */
noria_ram noria_ram_read(const char *root);

/* The budget of one of `sharers` processes, which already holds `held_bytes` of it. Never 0. */
uint64_t noria_auto_ram(noria_ram ram, uint64_t held_bytes, uint32_t sharers);

/* What one of `sharers` processes may page-lock: max(8 GiB, 25% of RAM) stays pageable. */
uint64_t noria_auto_pinned(noria_ram ram, uint32_t sharers);

#endif
