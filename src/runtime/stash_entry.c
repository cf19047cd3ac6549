/* The stash's entries: finding them by key, and letting go of what each no longer needs. */
#include <stdlib.h>
#include <string.h>

#include "runtime/stash.h"

static uint64_t extent_bytes(const stash_entry *entry) { return entry->skew_bytes + entry->bytes; }

static uint64_t cost_bytes(const noria_stash *stash, uint64_t bytes) {
    if (stash->on_host) return bytes;
    uint64_t tail = bytes % stash->piece_bytes;
    return bytes - tail + (tail ? noria_stash_block_bytes(tail) : 0);
}

static noria_status fill(noria_stash *stash, stash_entry *entry, const noria_stash_options *options,
                         noria_error *err) {
    if (options->next) {
        entry->next_count = noria_min(options->next_count, STASH_MAX_AHEAD);
        entry->next = malloc((entry->next_count + 1) * sizeof *entry->next);
        if (!entry->next) return noria_fail_nomem(err);
        memcpy(entry->next, options->next, entry->next_count * sizeof *entry->next);
    }
    if (stash->on_host || !stash->ops.fence_create) return NORIA_OK;
    NORIA_TRY(stash->ops.fence_create(stash->device.self, 0, &entry->fence, err));
    return stash->ops.fence_record(stash->device.self, entry->fence, options->stream, err);
}

noria_status noria_stash_entry_make(noria_stash *stash, uint64_t key, const noria_parcel *parcel,
                                    const noria_stash_options *options, stash_entry **out,
                                    noria_error *err) {
    uint64_t skew = stash->on_host ? ((uintptr_t)parcel->buffer + parcel->offset) % NORIA_PAGE : 0;
    size_t pieces = noria_round_up(skew + parcel->bytes, stash->piece_bytes) / stash->piece_bytes;
    stash_entry *entry = calloc(1, sizeof *entry + pieces * sizeof(stash_piece));
    if (!entry) return noria_fail_nomem(err);
    entry->key = key;
    entry->bytes = parcel->bytes;
    entry->skew_bytes = skew;
    entry->cost_bytes = cost_bytes(stash, parcel->bytes);
    entry->too_large = stash->on_host && entry->cost_bytes > stash->config.ram_bytes;
    entry->lane = options->flags & NORIA_STASH_STACKED ? STASH_STACKED : STASH_KEYED;
    entry->source = *parcel;
    entry->piece_count = pieces;
    stash_list_init(&entry->in_lane, entry);
    stash_list_init(&entry->in_tier, entry);
    stash_list_init(&entry->in_arriving, entry);
    stash_list_init(&entry->in_returning, entry);
    noria_status status = fill(stash, entry, options, err);
    if (status == NORIA_OK)
        *out = entry;
    else
        noria_stash_entry_free(stash, entry);
    return status;
}

void noria_stash_entry_free(noria_stash *stash, stash_entry *entry) {
    if (entry->fence) stash->ops.fence_destroy(stash->device.self, entry->fence);
    free(entry->next);
    free(entry);
}

/* ---- The table ---- */

static stash_entry **link_to(const noria_stash *stash, uint64_t key) {
    stash_entry **link = &stash->table[stash_hash(key, stash->table_size)];
    while (*link && (*link)->key != key) link = &(*link)->chain;
    return link;
}

stash_entry *noria_stash_find(const noria_stash *stash, uint64_t key) {
    return *link_to(stash, key);
}

/* Without memory for a larger table, the chains just get longer. */
static void grow_table(noria_stash *stash) {
    size_t size = stash->table_size * 2;
    stash_entry **table = calloc(size, sizeof(stash_entry *));
    if (!table) return;
    for (size_t i = 0; i < stash->table_size; i++) {
        for (stash_entry *entry; (entry = stash->table[i]);) {
            stash->table[i] = entry->chain;
            entry->chain = table[stash_hash(entry->key, size)];
            table[stash_hash(entry->key, size)] = entry;
        }
    }
    free((void *)stash->table);
    stash->table = table;
    stash->table_size = size;
}

void noria_stash_insert(noria_stash *stash, stash_entry *entry) {
    if (stash->stats.entries >= stash->table_size) grow_table(stash);
    *link_to(stash, entry->key) = entry;
    stash_lane *lane = &stash->lanes[entry->lane];
    entry->serial = ++lane->serial;
    stash_list_move(&entry->in_lane, &lane->entries);
    stash_list_move(&entry->in_tier, &stash->staying);
    stash->staying_bytes += entry->cost_bytes;
    if (entry->cost_bytes > stash->stay_limit_bytes) noria_stash_set_leaving(stash, entry, true);

    if (!stash->on_host) {
        stash_list_move(&entry->in_arriving, &stash->arriving);
        stash->outbound_bytes += entry->bytes;
    } else if (!entry->too_large) {
        noria_stash_charge(stash, entry->bytes);
    }
    stash->stats.entries++;
    stash->stats.entry_bytes += entry->bytes;
    stash->stats.bytes_parked += entry->bytes;
    noria_stash_note_peaks(stash);
}

void noria_stash_set_leaving(noria_stash *stash, stash_entry *entry, bool leaving) {
    if (entry->leaving == leaving) return;
    entry->leaving = leaving;
    stash_list_move(&entry->in_tier, leaving ? &stash->leaving : &stash->staying);
    if (leaving)
        stash->staying_bytes -= entry->cost_bytes;
    else
        stash->staying_bytes += entry->cost_bytes;
}

void noria_stash_forget(noria_stash *stash, stash_entry *entry) {
    if (entry->dropped) return;
    entry->dropped = true;
    *link_to(stash, entry->key) = entry->chain;
    noria_stash_set_leaving(stash, entry, true);
    stash_list_remove(&entry->in_lane);
    stash_list_remove(&entry->in_tier);
    stash_list_remove(&entry->in_arriving);
    stash_list_remove(&entry->in_returning);
    stash->stats.entries--;
    stash->stats.entry_bytes -= entry->bytes;
}

/* ---- Letting go ---- */

static void refund_source(noria_stash *stash, const stash_entry *entry) {
    if (!stash->on_host)
        stash->outbound_bytes -= entry->bytes;
    else if (!entry->too_large)
        stash->used_bytes -= entry->bytes;
}

noria_parcel noria_stash_detach_source(noria_stash *stash, stash_entry *entry) {
    noria_parcel source = entry->source;
    entry->source = (noria_parcel){0};
    refund_source(stash, entry);
    return source;
}

static void release_block(void *context) {
    stash_block *block = context;
    noria_stash *stash = block->stash;
    if (noria_forked(&stash->guard)) return;
    pthread_mutex_lock(&stash->lock);
    noria_stash_block_give(stash, block, false);
    noria_stash_disown(stash);
}

noria_parcel noria_stash_detach_target(noria_stash *stash, stash_entry *entry) {
    noria_parcel target = entry->target;
    stash->lanes[entry->lane].ahead_bytes -= entry->ahead_bytes;
    if (entry->target_block) {
        stash->used_bytes -= entry->ahead_bytes;
        stash->owners++;
        target.release = release_block;
        target.context = entry->target_block;
    }
    entry->target = (noria_parcel){0};
    entry->target_block = NULL;
    entry->ahead_bytes = 0;
    stash_list_remove(&entry->in_returning);
    return target;
}

static void release(noria_stash *stash, stash_entry *entry, noria_parcel parcel) {
    if (!parcel.release) return;
    entry->holds++;
    pthread_mutex_unlock(&stash->lock);
    parcel.release(parcel.context);
    pthread_mutex_lock(&stash->lock);
    entry->holds--;
}

static bool source_can_go(const noria_stash *stash, const stash_entry *entry) {
    if (!entry->source.bytes || entry->claimed) return false;
    if (entry->dropped) return entry->jobs == 0;
    return stash_reached(entry, stash->on_host ? STASH_WRITTEN : STASH_DOWNLOADED);
}

/* The charge stays until the memory has really gone. */
static void let_source_go(noria_stash *stash, stash_entry *entry) {
    noria_parcel source = entry->source;
    entry->source = (noria_parcel){0};
    if (stash->on_host && !entry->dropped) {
        noria_stash_set_leaving(stash, entry, true);
        stash_list_remove(&entry->in_tier);
    }
    release(stash, entry, source);
    refund_source(stash, entry);
}

static void free_blocks(noria_stash *stash, stash_entry *entry, bool only_written) {
    for (size_t i = 0; i < entry->piece_count; i++) {
        stash_piece *piece = &entry->pieces[i];
        if (!piece->block || (only_written && !piece->reached[STASH_WRITTEN])) continue;
        noria_stash_block_give(stash, piece->block, true);
        piece->block = NULL;
    }
}

static void let_target_go(noria_stash *stash, stash_entry *entry) {
    for (size_t i = 0; i < entry->piece_count; i++)
        entry->pieces[i].reached[STASH_RETURNED] = false;
    entry->done[STASH_RETURNED] = 0;
    entry->revoked = false;
    free_blocks(stash, entry, true);
    stash_block *block = entry->target_block;
    if (block) {
        noria_stash_block_give(stash, block, entry->ahead_bytes > 0);
        entry->target_block = NULL;
    }
    release(stash, entry, noria_stash_detach_target(stash, entry));
}

static void destroy(noria_stash *stash, stash_entry *entry) {
    free_blocks(stash, entry, false);
    if (entry->has_extent) noria_spill_free(stash->spill, entry->spill_offset, extent_bytes(entry));
    pthread_mutex_unlock(&stash->lock);
    noria_stash_entry_free(stash, entry);
    pthread_mutex_lock(&stash->lock);
}

void noria_stash_settle(noria_stash *stash, stash_entry *entry) {
    for (;;) {
        if (source_can_go(stash, entry))
            let_source_go(stash, entry);
        else if (entry->target.bytes && !entry->jobs && (entry->revoked || entry->dropped))
            let_target_go(stash, entry);
        else
            break;
    }
    if (entry->dropped && !entry->jobs && !entry->holds) destroy(stash, entry);
    noria_stash_wake(stash);
}
