/* Taking: brings an entry back, and gives targets to the entries that should follow it. */
#include <inttypes.h>
#include <string.h>

#include "runtime/stash.h"

/* Takes after which an entry that was read ahead, and not predicted since, gives way. */
#define STALE_TAKES 8

static noria_status fail_unknown(uint64_t key, noria_error *err) {
    return noria_fail(err, NORIA_E_KEY, "key %" PRIu64 " is not parked; park it before taking it",
                      key);
}

/* ---- Targets ---- */

static uint64_t target_bytes(const noria_stash *stash, const stash_entry *entry) {
    return stash->on_host ? noria_stash_block_bytes(entry->skew_bytes + entry->bytes)
                          : entry->bytes;
}

/* The caller's allocator may hand out memory that queued work still uses, hence the fence. */
static noria_status allocate(noria_stash *stash, const stash_entry *entry, void *stream,
                             noria_parcel *out, noria_error *err) {
    const noria_stash_config *config = &stash->config;
    noria_error cause = {.message = "the stash's `allocate` failed; free some device memory"};
    noria_parcel parcel = {0};
    cause.status =
        config->allocate(config->allocate_context, entry->bytes, stream, &parcel, &cause);
    if (cause.status != NORIA_OK) return noria_fail_as(err, &cause);
    noria_status status = NORIA_OK;
    if (entry->fence)
        status = stash->ops.fence_record(stash->device.self, entry->fence, stream, err);
    if (status != NORIA_OK && parcel.release) parcel.release(parcel.context);
    parcel.bytes = entry->bytes;
    if (status == NORIA_OK) *out = parcel;
    return status;
}

/* May drop the lock, so the caller holds the entry. A target that is wanted now is not charged. */
static noria_status give_target(noria_stash *stash, stash_entry *entry, void *stream, bool ahead,
                                noria_error *err) {
    uint64_t bytes = target_bytes(stash, entry);
    noria_parcel target = {.offset = entry->skew_bytes, .bytes = entry->bytes};
    noria_status status;
    stash_lane *lane = &stash->lanes[entry->lane];
    uint64_t charge = ahead ? bytes : 0;
    lane->ahead_bytes += charge;
    if (stash->on_host) {
        status = noria_stash_block_take(stash, bytes, ahead, &entry->target_block, err);
        if (status == NORIA_OK) target.buffer = entry->target_block->data;
    } else {
        entry->preparing = true;
        pthread_mutex_unlock(&stash->lock);
        status = allocate(stash, entry, stream, &target, err);
        pthread_mutex_lock(&stash->lock);
        entry->preparing = false;
    }
    if (status != NORIA_OK) {
        lane->ahead_bytes -= charge;
        return status;
    }
    entry->target = target;
    entry->ahead_bytes = charge;
    if (!entry->dropped)
        stash_list_move(&entry->in_returning, ahead ? &stash->returning : stash->returning.next);
    noria_stash_note_peaks(stash);
    noria_stash_wake(stash);
    return NORIA_OK;
}

/* ---- Reading ahead ---- */

static bool fits_ahead(const noria_stash *stash, const stash_entry *entry, bool named) {
    uint64_t bytes = target_bytes(stash, entry);
    uint64_t limit = stash->config.vram_bytes;
    if (stash->on_host) {
        if (bytes > stash->config.ram_bytes - stash->used_bytes) return false;
        /* The other half holds the blocks that come back, for the next reads to reuse. */
        limit = stash->config.ram_bytes - (named ? 0 : stash->stay_limit_bytes);
    }
    uint64_t own = stash->lanes[entry->lane].ahead_bytes;
    uint64_t all = stash->lanes[STASH_KEYED].ahead_bytes + stash->lanes[STASH_STACKED].ahead_bytes;
    if (!all) return true;
    if (bytes > noria_less(limit, all)) return false;
    /* Guesses never bring back so much that parking would have been in vain. */
    return named || !own || own + bytes <= stash->peak_entry_bytes / 8;
}

static bool revoke_stale(noria_stash *stash) {
    for (stash_entry *at = stash->returning.next->entry; at; at = at->in_returning.next->entry) {
        if (at->claimed || at->revoked) continue;
        if (stash->lanes[at->lane].clock - at->wanted_at <= STALE_TAKES) continue;
        at->revoked = true;
        noria_stash_settle(stash, at);
        return true;
    }
    return false;
}

static bool needs_target(const stash_entry *entry) {
    return entry && !entry->source.bytes && !entry->target.bytes && !entry->preparing &&
           !entry->claimed;
}

static void mark_wanted(noria_stash *stash, stash_entry *entry) {
    entry->wanted_at = stash->lanes[entry->lane].clock;
    /* Do not write what would be read straight back. The next park sends it away again. */
    if (stash->on_host && entry->source.bytes && !entry->too_large)
        noria_stash_set_leaving(stash, entry, false);
}

/* Entries are looked up afresh at each step, because the lock is dropped on the way. */
static void read_ahead(noria_stash *stash, const uint64_t *keys, size_t count, bool named,
                       void *stream) {
    for (size_t i = 0; i < count; i++) {
        stash_entry *entry = noria_stash_find(stash, keys[i]);
        if (entry) mark_wanted(stash, entry);
    }
    for (size_t i = 0; i < count;) {
        stash_entry *entry = noria_stash_find(stash, keys[i]);
        if (!needs_target(entry)) {
            i++;
        } else if (fits_ahead(stash, entry, named)) {
            entry->holds++;
            noria_status status = give_target(stash, entry, stream, true, NULL);
            entry->holds--;
            noria_stash_settle(stash, entry);
            if (status != NORIA_OK) return; /* its own take will try again, and tell */
            i++;
        } else if (!revoke_stale(stash)) {
            return;
        }
    }
}

/* ---- Bringing back ---- */

static bool is_back(const stash_entry *entry) {
    if (entry->jobs || entry->revoked) return false;
    return entry->source.bytes || stash_reached(entry, STASH_RETURNED);
}

/* Starts the entry on its way, unless it is, or never left. */
static noria_status ask_for(noria_stash *stash, stash_entry *entry, void *stream,
                            noria_error *err) {
    if (entry->source.bytes || entry->preparing || entry->revoked) return NORIA_OK;
    if (!entry->target.bytes) return give_target(stash, entry, stream, false, err);
    stash_list_move(&entry->in_returning, stash->returning.next);
    return NORIA_OK;
}

static noria_status wait_until_back(noria_stash *stash, stash_entry *entry, stash_call *call,
                                    noria_error *err) {
    for (;;) {
        if (entry->dropped) return fail_unknown(entry->key, err);
        if (entry->failure->status != NORIA_OK) return noria_fail_as(err, entry->failure);
        if (is_back(entry)) return NORIA_OK;
        if (!entry->source.bytes && !entry->target.bytes && !entry->preparing)
            NORIA_TRY(ask_for(stash, entry, call->options.stream, err));
        else
            NORIA_TRY(noria_stash_wait(stash, call, err));
    }
}

/* A target's uploads are complete. A source may have been made on another stream. */
static noria_status order_after_source(noria_stash *stash, stash_entry *entry, void *stream,
                                       noria_error *err) {
    if (!entry->source.bytes || !entry->fence) return NORIA_OK;
    pthread_mutex_unlock(&stash->lock);
    noria_status status = stash->ops.stream_wait(stash->device.self, stream, entry->fence, err);
    pthread_mutex_lock(&stash->lock);
    return status;
}

typedef struct {
    uint64_t keys[STASH_MAX_AHEAD];
    size_t count;
    bool named;
} following;

static following choose_following(noria_stash *stash, const stash_entry *entry,
                                  const noria_stash_options *options) {
    following next = {.named = options->next || entry->next};
    next.count = noria_stash_predict(stash, entry, next.keys);
    if (next.named) {
        next.count = options->next ? options->next_count : entry->next_count;
        next.count = noria_min(next.count, STASH_MAX_AHEAD);
        memcpy(next.keys, options->next ? options->next : entry->next,
               next.count * sizeof *next.keys);
    }
    return next;
}

static noria_status bring_back(noria_stash *stash, stash_entry *entry, const following *next,
                               stash_call *call, noria_parcel *out, noria_error *err) {
    void *stream = call->options.stream;
    NORIA_TRY(ask_for(stash, entry, stream, err));
    /* If this one takes a while, the links should not idle after it. */
    if (!is_back(entry)) read_ahead(stash, next->keys, next->count, next->named, stream);
    NORIA_TRY(wait_until_back(stash, entry, call, err));
    NORIA_TRY(order_after_source(stash, entry, stream, err));
    *out = entry->source.bytes ? noria_stash_detach_source(stash, entry)
                               : noria_stash_detach_target(stash, entry);
    return NORIA_OK;
}

static noria_status take(noria_stash *stash, uint64_t key, stash_call *call, noria_parcel *out,
                         noria_error *err) {
    stash_entry *entry = noria_stash_find(stash, key);
    if (!entry || entry->claimed) return fail_unknown(key, err);
    following next = choose_following(stash, entry, &call->options);
    if (!out || entry->source.bytes || entry->target.bytes)
        stash->stats.hits++;
    else
        stash->stats.misses++;

    noria_error failure = {.status = NORIA_OK};
    entry->failure = &failure;
    entry->claimed = true;
    entry->holds++;
    noria_status status = out ? bring_back(stash, entry, &next, call, out, err) : NORIA_OK;
    entry->holds--;
    entry->claimed = false;
    entry->failure = NULL;
    if (status == NORIA_OK)
        noria_stash_forget(stash, entry);
    else
        entry->revoked = entry->target.bytes > 0;
    noria_stash_settle(stash, entry);
    if (status == NORIA_OK)
        read_ahead(stash, next.keys, next.count, next.named, call->options.stream);
    return status;
}

noria_status noria_stash_take(noria_stash *stash, uint64_t key, const noria_stash_options *options,
                              noria_parcel *out, noria_error *err) {
    stash_call call;
    NORIA_TRY(noria_stash_begin(stash, options, &call, err));
    pthread_mutex_lock(&stash->lock);
    noria_status status = take(stash, key, &call, out, err);
    pthread_mutex_unlock(&stash->lock);
    return status;
}
