/* What a stash promises on every kind of device. */
#ifndef NORIA_TEST_STASH_CASES_H
#define NORIA_TEST_STASH_CASES_H

#include "support/stash_rig.h"

#define STASH_TEST(test, device)                                                                   \
    cmocka_unit_test_prestate_setup_teardown(test, stash_rig_set_up, stash_rig_tear_down,          \
                                             (void *)(device))

/* Runs the cases as one cmocka group, and returns how many failed. */
int stash_cases_run(const char *name, const stash_rig_device *device);

#endif
