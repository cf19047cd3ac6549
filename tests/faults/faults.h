/* Makes the C library fail or misbehave for noria alone, with no hook in the product.
 *
 * faults_attach() points the imports of one loaded program or library at stand-ins. So the binary
 * under test is the one that ships, and Python, PyTorch and cmocka go on calling the real thing. */
#ifndef FAULTS_H
#define FAULTS_H

#include <stdbool.h>
#include <stdint.h>

/* tests/python/faults.py mirrors both lists. */
typedef enum {
    FAULT_ALLOC, /* heap, mappings and threads: ENOMEM */
    FAULT_READ,  /* EIO */
    FAULT_WRITE, /* ENOSPC */
    FAULT_OPEN,  /* EMFILE */
    FAULT_DEVICE /* for a test's own device, through faults_strike() */
} fault_kind;

enum {
    QUIRK_NO_DIRECT_OPEN = 1,     /* open() refuses O_DIRECT */
    QUIRK_NO_DIRECT_TRANSFER = 2, /* open() takes it, and transfers refuse it */
    QUIRK_SHORT_TRANSFERS = 4,
    QUIRK_INTERRUPTS = 8, /* every other transfer of a thread gives EINTR */
    QUIRK_NO_TMPFILE = 16,
    QUIRK_OLD_KERNEL = 32,    /* no cachestat() */
    QUIRK_FOREIGN_FILES = 64, /* another user's: no lease, no cachestat(), and mincore() lies */
    QUIRK_NFS = 128,          /* what fstatfs() says */
    QUIRK_OVERLAY = 256,      /* the same; and cachestat() sees no pages, as there */
    QUIRK_TMPFS = 512
};

/* Takes the loaded object whose path ends with `suffix`, or the program if that is NULL. False if
 * there is none. Call these two while none of the object's threads is running. */
bool faults_attach(const char *suffix);
void faults_detach(const char *suffix);

/* The `nth` call of this kind from now fails, counting from 1; if `lasting`, all later ones too. */
void faults_fail(fault_kind kind, uint64_t nth, bool lasting);
void faults_stop(void);
uint64_t faults_fired(void); /* since faults_fail() */

/* Counts a call, and says whether it must fail. */
bool faults_strike(fault_kind kind);

void faults_set_quirks(unsigned chosen);

/* Files under /proc and /sys that tell of memory are read under `root`; NULL ends that. */
void faults_set_root(const char *root);

/* What attached code has taken and not yet given back. Compare two readings. */
typedef struct {
    int64_t heap_blocks, mapped_bytes, descriptors, threads;
} faults_held;

faults_held faults_count_held(void);

#endif
