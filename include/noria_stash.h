/* The stash: keyed, short-lived bytes parked in a lower tier. */
#ifndef NORIA_STASH_H
#define NORIA_STASH_H

#include "noria.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A stash parks keyed, short-lived bytes (gradients, activations) in host memory and a spill file
 * of its own, and brings them back. On the CPU it copies nothing: it holds the caller's memory
 * within its budget, and writes the oldest parcels to the spill file from where they lie. */
typedef struct noria_stash noria_stash;

/* Device memory that changes hands. Whoever holds it last calls release(context), if that is not
 * NULL. The stash does so on any thread, with no lock held. */
typedef struct noria_parcel {
    void *buffer; /* an address, or a handle on a NORIA_DEVICE_OPAQUE device */
    uint64_t offset;
    uint64_t bytes;
    void (*release)(void *context);
    void *context;
} noria_parcel;

typedef struct noria_stash_config {
    size_t size;
    const noria_device *device; /* NULL: the CPU */
    uint64_t ram_bytes;    /* NORIA_AUTO: up to 256 MiB on the CPU, else half of what is free */
    uint64_t pinned_bytes; /* the part of `ram_bytes` that may be page-locked */
    /* Device memory on its way out, and as much on its way back; one parcel may always be on its
     * way. 0 means 256 MiB. Unused on the CPU. */
    uint64_t vram_bytes;
    uint32_t sharers;      /* processes on this machine that split NORIA_AUTO; 0 means 1 */
    const char *spill_dir; /* NULL: the user's cache folder */
    /* Optional, and outlives the stash. `ram_bytes` is reserved from its ram budget, NORIA_AUTO is
     * a share of that budget, and `pinned_bytes` is the limit for both together. */
    noria_runtime *runtime;
    /* Gives memory for bytes to return to, usable on `stream` from now on. Called on a thread that
     * is inside noria_stash_take(). Needed for every device but the CPU, where it is unused. */
    noria_status (*allocate)(void *context, uint64_t bytes, void *stream, noria_parcel *out,
                             noria_error *err);
    void *allocate_context;
} noria_stash_config;

/* Ownership: the stash owns the device from this call on, even if the call fails. The caller hands
 *            *out to noria_stash_close() once.
 * Threads: any. Errors: NORIA_E_INVALID, NORIA_E_BUDGET, NORIA_E_NOMEM, NORIA_E_SPILL, and those
 * of noria_reserve(). */
NORIA_API noria_status noria_stash_open(const noria_stash_config *config, noria_stash **out,
                                        noria_error *err);

/* Forgets what is parked, stops the threads and returns the memory.
 * Ownership: frees `stash` (NULL is allowed). Parcels that were taken stay valid until released.
 * Threads: no other call on `stash` may run or follow. Errors: none. */
NORIA_API void noria_stash_close(noria_stash *stash);

enum {
    /* For noria_stash_park(): one of a series that is taken in about the reverse order, under keys
     * that are not used again (activations). The order of other keys is learned. */
    NORIA_STASH_STACKED = 1
};

typedef struct noria_stash_options {
    size_t size;
    void *stream; /* where the bytes were made, or where they will be used */
    uint32_t flags;
    /* Keys to read ahead when this one is taken. Those given to noria_stash_take() override those
     * given to noria_stash_park(). If both are NULL, the stash predicts them. */
    const uint64_t *next;
    size_t next_count;
    /* Polled about 20 times a second while waiting, on the caller's thread. Non-zero gives up. */
    int (*interrupted)(void *context);
    void *context;
} noria_stash_options;

/* Parks a parcel, as work queued on the stream so far leaves it. The stream never waits; the caller
 * waits only for room in the budget. A parcel may be larger than the budget. `options` may be NULL.
 * Ownership: on success the stash holds the parcel, whose bytes must not change, and releases it
 *            once they have left. On failure it is still the caller's.
 * Threads:   any, concurrently.
 * Errors:    NORIA_E_INVALID, NORIA_E_KEY (already parked), NORIA_E_NOMEM, NORIA_E_INTERRUPTED,
 *            NORIA_E_STATE; NORIA_E_SPILL and NORIA_E_DEVICE, also for an earlier parcel, once.
 *            Nothing that was parked is lost. */
NORIA_API noria_status noria_stash_park(noria_stash *stash, uint64_t key,
                                        const noria_parcel *parcel,
                                        const noria_stash_options *options, noria_error *err);

/* Brings a key's bytes back for work queued on the stream from now on, forgets the key, and reads
 * the next ones ahead. *out is the parcel that was parked if that has not left yet. On the CPU its
 * address keeps its place within a page. With `out` NULL the bytes stay where they are and are
 * forgotten: for a caller who turns out to have them still. `options` may be NULL.
 * Ownership: the caller releases *out once, on any thread, even after closing the stash.
 * Threads:   any, concurrently.
 * Errors:    NORIA_E_INVALID, NORIA_E_KEY, NORIA_E_SPILL, NORIA_E_DEVICE, NORIA_E_NOMEM,
 *            NORIA_E_INTERRUPTED, NORIA_E_STATE. The key is then still parked. */
NORIA_API noria_status noria_stash_take(noria_stash *stash, uint64_t key,
                                        const noria_stash_options *options, noria_parcel *out,
                                        noria_error *err);

/* Forgets a key, if it is parked, or every key, and any failure to park it. Clearing also returns
 * idle buffers and disk space.
 * Ownership: what they held is released now or soon. Threads: any. Errors: none. */
NORIA_API void noria_stash_drop(noria_stash *stash, uint64_t key);
NORIA_API void noria_stash_clear(noria_stash *stash);

/* Waits until nothing moves in the background, and reports a background failure once.
 * Ownership: none. Threads: any. Errors: NORIA_E_BUSY (time ran out), or what failed. */
NORIA_API noria_status noria_stash_drain(noria_stash *stash, uint32_t timeout_ms, noria_error *err);

typedef struct noria_stash_stats {
    size_t size;
    uint64_t entries;      /* keys parked now */
    uint64_t entry_bytes;  /* their size */
    uint64_t bytes_parked; /* this and the next seven add up since the stash was opened */
    uint64_t bytes_from_device;
    uint64_t bytes_to_device;
    uint64_t bytes_spilled;
    uint64_t bytes_read;
    uint64_t hits;   /* taken keys that were there or on their way */
    uint64_t misses; /* taken keys that nobody had asked for yet */
    uint64_t stall_ns;
    uint64_t ram_bytes; /* held now, idle buffers included */
    uint64_t vram_bytes;
    uint64_t peak_ram_bytes;
    uint64_t peak_vram_bytes;
    uint64_t pinned_bytes;
    uint64_t ram_budget_bytes;
} noria_stash_stats;

/* Ownership: none. Threads: any. Errors: NORIA_E_INVALID, NORIA_E_STATE. */
NORIA_API noria_status noria_stash_stats_get(noria_stash *stash, noria_stash_stats *out,
                                             noria_error *err);

#ifdef __cplusplus
}
#endif

#endif
