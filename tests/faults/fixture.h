/* A cmocka test that runs in an empty folder, with faults at hand, and must leak nothing. */
#ifndef FAULTS_FIXTURE_H
#define FAULTS_FIXTURE_H

#include "faults/devices.h"
#include "faults/faults.h"
#include "support/disk.h"

static faults_held held_at_start;

static inline void assert_nothing_leaked(faults_held before) {
    faults_held now = faults_count_held();
    assert_int_equal(now.heap_blocks, before.heap_blocks);
    assert_int_equal(now.mapped_bytes, before.mapped_bytes);
    assert_int_equal(now.descriptors, before.descriptors);
    assert_int_equal(now.threads, before.threads);
}

static inline int faults_enter(void **state) {
    if (!faults_attach(NULL)) return -1;
    devices_reset();
    held_at_start = faults_count_held();
    return checkpoints_enter(state);
}

static inline int faults_leave(void **state) {
    faults_stop();
    faults_set_quirks(0);
    faults_set_root(NULL);
    int result = checkpoints_leave(state);
    assert_nothing_leaked(held_at_start);
    return result;
}

#define FAULTS_TEST(test) cmocka_unit_test_setup_teardown(test, faults_enter, faults_leave)

#endif
