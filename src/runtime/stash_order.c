/* Predicts which keys the stash will be asked for next. A wrong guess only costs time. */
#include "runtime/stash.h"

/* One operation saves a few tensors, and asks for them again in the same order, not the reverse. */
#define SAVED_TOGETHER 4

static void learn(noria_stash *stash, uint64_t key) {
    size_t slot = stash_hash(stash->last_key, STASH_SUCCESSORS);
    stash->successors[slot].key = stash->last_key;
    stash->successors[slot].next = key;
    stash->successors[slot].known = stash->lanes[STASH_KEYED].clock > 0;
    stash->last_key = key;
}

/* What followed `key` the last time. */
static size_t list_learned(const noria_stash *stash, uint64_t key, uint64_t *keys) {
    size_t count = 0;
    for (uint64_t at = key; count < STASH_MAX_AHEAD; keys[count++] = at) {
        size_t slot = stash_hash(at, STASH_SUCCESSORS);
        if (!stash->successors[slot].known || stash->successors[slot].key != at) break;
        at = stash->successors[slot].next;
        if (at == key) break;
    }
    return count;
}

static size_t list_newer(const stash_entry *entry, uint64_t within, uint64_t *keys) {
    size_t count = 0;
    for (const stash_entry *at = entry->in_lane.next->entry;
         at && at->serial - entry->serial <= within && count < STASH_MAX_AHEAD;
         at = at->in_lane.next->entry)
        keys[count++] = at->key;
    return count;
}

static size_t add_older(const stash_entry *entry, uint64_t *keys, size_t count) {
    for (const stash_entry *at = entry->in_lane.prev->entry; at && count < STASH_MAX_AHEAD;
         at = at->in_lane.prev->entry)
        keys[count++] = at->key;
    return count;
}

size_t noria_stash_predict(noria_stash *stash, const stash_entry *entry, uint64_t *keys) {
    size_t count;
    if (entry->lane == STASH_STACKED) {
        count = add_older(entry, keys, list_newer(entry, SAVED_TOGETHER, keys));
    } else {
        learn(stash, entry->key);
        count = list_learned(stash, entry->key, keys);
        /* The first time round: whoever starts with the oldest goes on in that order. */
        if (!count) count = add_older(entry, keys, 0);
        if (!count) count = list_newer(entry, UINT64_MAX, keys);
    }
    stash->lanes[entry->lane].clock++;
    return count;
}
