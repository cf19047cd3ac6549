/* A runtime with its threads, over one file of equal weights. */
#ifndef NORIA_TEST_RIG_H
#define NORIA_TEST_RIG_H

#include "support/disk.h"

#define RIG_FILE "weights.bin"
#define RIG_WEIGHT_BYTES (64 * NORIA_KIB)
enum { RIG_SEED = 5, RIG_WEIGHTS = 32, RIG_ROWS = 16 };

/* What the CPU's workers take for staging under a budget of up to 2 MiB. */
#define RIG_STAGING_BYTES (24 * NORIA_KIB)

/* Weight i, from 1, is the i-th RIG_WEIGHT_BYTES of the file, in blocks of two. The budget holds
 * `slots` of them. `config` may be NULL. */
noria_runtime *rig_open(uint64_t slots, const noria_config *config, uint32_t weight_flags);

/* A lease that must be granted. */
noria_lease *rig_lease(noria_runtime *rt, uint32_t weight, uint32_t flags, noria_view *view);
noria_status rig_try(noria_runtime *rt, uint32_t weight, noria_error *err);

bool rig_is_original(const noria_view *view, uint32_t weight);
void rig_step(noria_runtime *rt); /* leases each weight in turn, and checks its bytes */
noria_stats rig_stats(noria_runtime *rt);

#endif
