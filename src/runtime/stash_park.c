/* Parking: makes room for a parcel, which decides what leaves for the spill file. */
#include <inttypes.h>

#include "runtime/stash.h"

/* Far above any memory, and low enough that no sum of sizes can wrap. */
#define MAX_PARCEL_BYTES ((uint64_t)1 << 48)

/* The oldest entries are wanted last, so they go first. */
static void send_oldest_away(noria_stash *stash, const stash_entry *entry) {
    uint64_t limit = stash->stay_limit_bytes;
    if (entry->cost_bytes > limit) { /* it will not stay itself */
        if (!stash->on_host || entry->too_large) return;
        limit = stash->config.ram_bytes;
    }
    while (stash->staying_bytes + entry->cost_bytes > limit)
        noria_stash_set_leaving(stash, stash->staying.next->entry, true);
    noria_stash_wake(stash);
}

static bool has_room(const noria_stash *stash, const stash_entry *entry) {
    if (stash->on_host)
        return entry->too_large || entry->bytes <= stash->config.ram_bytes - stash->used_bytes;
    return !stash->outbound_bytes ||
           entry->bytes <= noria_less(stash->config.vram_bytes, stash->outbound_bytes);
}

/* On the CPU, what was read ahead shares the budget. It gives way if writing will not do. */
static bool revoke_one(noria_stash *stash) {
    if (!stash->on_host || stash->leaving.next->entry) return false;
    for (stash_entry *at = stash->returning.prev->entry; at; at = at->in_returning.prev->entry) {
        if (at->claimed || at->revoked) continue;
        at->revoked = true;
        noria_stash_settle(stash, at);
        return true;
    }
    return false;
}

static noria_status make_room(noria_stash *stash, const stash_entry *entry, stash_call *call,
                              noria_error *err) {
    for (;;) {
        if (noria_stash_find(stash, entry->key))
            return noria_fail(err, NORIA_E_KEY,
                              "key %" PRIu64 " is already parked; take or drop it first",
                              entry->key);
        NORIA_TRY(noria_stash_report(stash, err));
        noria_stash_resume(stash);
        send_oldest_away(stash, entry);
        if (has_room(stash, entry)) return NORIA_OK;
        if (!revoke_one(stash)) NORIA_TRY(noria_stash_wait(stash, call, err));
    }
}

/* Memory that the budget cannot cover stays the caller's business until it has been written. */
static noria_status write_through(noria_stash *stash, stash_entry *entry, stash_call *call,
                                  noria_error *err) {
    noria_status status = NORIA_OK;
    entry->holds++;
    while (status == NORIA_OK && entry->source.bytes && !entry->dropped) {
        noria_stash_resume(stash);
        status = noria_stash_report(stash, err);
        if (status == NORIA_OK) status = noria_stash_wait(stash, call, err);
    }
    /* Another thread may have taken or dropped it, or the last piece made it after all. */
    if (!entry->source.bytes || entry->dropped) status = NORIA_OK;
    if (status != NORIA_OK) {
        entry->source.release = NULL;
        noria_stash_forget(stash, entry);
        while (entry->jobs) pthread_cond_wait(&stash->changed, &stash->lock);
        stash->stats.bytes_parked -= entry->bytes;
    }
    entry->holds--;
    noria_stash_settle(stash, entry);
    return status;
}

noria_status noria_stash_park(noria_stash *stash, uint64_t key, const noria_parcel *parcel,
                              const noria_stash_options *options, noria_error *err) {
    stash_call call;
    NORIA_TRY(noria_stash_begin(stash, options, &call, err));
    if (!parcel || !parcel->buffer || !parcel->bytes || parcel->bytes > MAX_PARCEL_BYTES)
        return noria_fail(err, NORIA_E_INVALID,
                          "the parcel is empty or its size is wrong; set `buffer` and `bytes`");
    stash_entry *entry;
    NORIA_TRY(noria_stash_entry_make(stash, key, parcel, &call.options, &entry, err));

    pthread_mutex_lock(&stash->lock);
    noria_status status = make_room(stash, entry, &call, err);
    bool accepted = status == NORIA_OK;
    if (accepted) {
        noria_stash_insert(stash, entry);
        noria_stash_wake(stash);
        if (entry->too_large) status = write_through(stash, entry, &call, err);
    }
    pthread_mutex_unlock(&stash->lock);
    if (!accepted) noria_stash_entry_free(stash, entry);
    return status;
}
