/* The state that the stash's files share.
 *
 * An entry's bytes move in pieces, each by one job at a time:
 *
 *     the CPU     source -WRITE-> spill file -READ-> target
 *     a device    source -DOWNLOAD-> block [-WRITE-> spill file -READ-> block] -UPLOAD-> target
 *
 * Callers decide what moves: parking picks the entries that leave for the spill file, and taking
 * gives targets to those that come next. Workers only carry that out. A copy is let go only once
 * the next one is complete, so a failed job loses nothing.
 *
 * One lock guards everything. It is never held across a copy, a file access or a call to the
 * caller's code. Functions declared here are called with it held. */
#ifndef NORIA_RUNTIME_STASH_H
#define NORIA_RUNTIME_STASH_H

#include "base/thread.h"
#include "noria.h"
#include "storage/spill.h"

enum {
    STASH_MAX_WORKERS = 6,
    STASH_MAX_AHEAD = 64,    /* entries that one take looks at */
    STASH_SUCCESSORS = 4096, /* keys whose order can be remembered */
    STASH_SIZE_GROUPS = 64
};

typedef enum { STASH_DISK, STASH_DOWN, STASH_UP, STASH_LINKS } stash_link;

/* Stacked keys and the others are taken in unrelated orders, so each kind is predicted alone. */
typedef enum { STASH_KEYED, STASH_STACKED, STASH_LANES } stash_lane_id;

typedef struct stash_entry stash_entry;

/* A circular list. Its head, and a node that is in no list, have no entry beside them. */
typedef struct stash_node {
    struct stash_node *prev, *next;
    stash_entry *entry;
} stash_node;

typedef struct stash_block {
    struct stash_block *next; /* while idle */
    noria_stash *stash;
    void *data;
    uint64_t bytes;
    bool pinned, pin_tried;
} stash_block;

typedef enum { STASH_DOWNLOADED, STASH_WRITTEN, STASH_RETURNED, STASH_STAGES } stash_stage;

typedef struct {
    stash_block *block;
    bool reached[STASH_STAGES];
    bool busy;
} stash_piece;

struct stash_entry {
    uint64_t key, serial, bytes;
    uint64_t skew_bytes; /* on the CPU, the source's place in its page; the file keeps it */
    uint64_t cost_bytes; /* the ram it takes while it stays */
    stash_lane_id lane;
    uint64_t *next; /* keys given with it, or NULL */
    size_t next_count;

    noria_parcel source, target; /* held while `bytes` is not 0 */
    stash_block *target_block;   /* on the CPU, what `target` lies in */
    uint64_t ahead_bytes;        /* what `target` is charged, while it is only read ahead */
    void *fence; /* the caller's stream has made `source`, or is done with `target` */
    uint64_t spill_offset;
    uint64_t wanted_at;   /* its lane's clock when it was last predicted */
    noria_error *failure; /* where a waiting take wants to hear of one */

    uint32_t jobs;  /* under way */
    uint32_t holds; /* threads that will touch it again after dropping the lock */
    bool leaving;   /* chosen for the spill file */
    bool has_extent;
    bool too_large; /* for the CPU's budget: its source is not charged, and its caller waits */
    bool claimed;   /* a caller is deciding its fate: nothing more of it leaves */
    bool preparing; /* a target is being allocated */
    bool revoked;   /* its target goes once its jobs have ended */
    bool dropped;

    stash_entry *chain;
    stash_node in_lane, in_tier, in_arriving, in_returning;
    size_t done[STASH_STAGES]; /* pieces before these have reached the stage */
    size_t piece_count;
    stash_piece pieces[];
};

typedef struct {
    stash_node entries; /* in the order of parking */
    uint64_t serial, clock, ahead_bytes;
} stash_lane;

typedef struct {
    noria_stash *stash;
    stash_link link;
    pthread_t thread;
} stash_worker;

struct noria_stash {
    noria_device device;
    noria_device_ops ops;
    noria_stash_config config;
    noria_spill *spill;
    noria_fork_guard guard;
    bool on_host;
    uint64_t piece_bytes;
    uint64_t stay_limit_bytes; /* the rest of the budget is for bytes on their way through */

    pthread_mutex_t lock;
    pthread_cond_t changed, work[STASH_LINKS];
    stash_worker workers[STASH_MAX_WORKERS];
    size_t worker_count;
    uint32_t working;
    bool closing;
    stash_worker *closer; /* the worker whose callback closed the stash, and which must finish it */
    noria_error failure;  /* of a download or write, until it has been reported */
    uint64_t failed_key;
    bool paused;       /* since that failure: nothing is downloaded or written */
    uint64_t attempts; /* how often a pause has ended */

    stash_entry **table;
    size_t table_size;
    stash_lane lanes[STASH_LANES];
    stash_node staying, leaving; /* oldest first; an entry leaves `leaving` once it is written */
    stash_node arriving;         /* being downloaded */
    stash_node returning;        /* with a target, most urgent first */
    uint64_t staying_bytes, outbound_bytes, peak_entry_bytes;

    struct {
        uint64_t key, next;
        bool known;
    } successors[STASH_SUCCESSORS];
    uint64_t last_key;

    stash_block *idle[STASH_SIZE_GROUPS];
    uint64_t trimmed_at_bytes; /* how much had crossed the disk link at the last trim of the heap */
    uint64_t used_bytes, idle_bytes, pin_limit_bytes;
    size_t owners; /* the caller, and each block that was handed out */

    noria_stash_stats stats;
};

static inline void stash_list_init(stash_node *node, stash_entry *entry) {
    *node = (stash_node){.prev = node, .next = node, .entry = entry};
}

static inline void stash_list_remove(stash_node *node) {
    node->prev->next = node->next;
    node->next->prev = node->prev;
    node->prev = node->next = node;
}

/* Moves `node` in front of `place`; in front of a head is the end of its list. */
static inline void stash_list_move(stash_node *node, stash_node *place) {
    if (node == place) return;
    stash_list_remove(node);
    node->prev = place->prev;
    node->next = place;
    place->prev->next = node;
    place->prev = node;
}

static inline bool stash_reached(const stash_entry *entry, stash_stage stage) {
    return entry->done[stage] == entry->piece_count;
}

static inline size_t stash_hash(uint64_t key, size_t size) {
    return (size_t)((key * 0x9E3779B97F4A7C15U) >> 32) & (size - 1);
}

/* ---- stash.c: opening, closing and waiting ---- */

/* One call of park or take. */
typedef struct {
    noria_stash_options options;
    uint64_t poll_at_ns;
} stash_call;

/* Checks what park and take have in common. Called without the lock. */
noria_status noria_stash_begin(noria_stash *stash, const noria_stash_options *options,
                               stash_call *call, noria_error *err);
/* Waits for any change, or for a while. Drops the lock. */
noria_status noria_stash_wait(noria_stash *stash, stash_call *call, noria_error *err);
/* Tries again what failed and has been reported. Only a new call does so: an attempt made before
 * the caller could mend the cause would fail its retry too. */
void noria_stash_resume(noria_stash *stash);
/* Gives a background failure, if there is one, once. */
noria_status noria_stash_report(noria_stash *stash, noria_error *err);
/* Frees what is left of a closed stash once it has no owner. Ends the caller's hold on the lock. */
void noria_stash_disown(noria_stash *stash);
/* The rest of noria_stash_close(), once `closing` is set. Called without the lock. */
void noria_stash_finish(noria_stash *stash);

/* ---- stash_pool.c: host memory and the budgets' counters ---- */

uint64_t noria_stash_block_bytes(uint64_t bytes);
/* A block that is not charged is the caller's memory, outside the budget. */
noria_status noria_stash_block_take(noria_stash *stash, uint64_t bytes, bool charged,
                                    stash_block **out, noria_error *err);
void noria_stash_block_give(noria_stash *stash, stash_block *block, bool charged);
void noria_stash_block_pin(noria_stash *stash, stash_block *block); /* drops the lock */
void noria_stash_charge(noria_stash *stash, uint64_t bytes);        /* they must fit */
void noria_stash_trim(noria_stash *stash, uint64_t idle_limit_bytes);
void noria_stash_trim_heap(noria_stash *stash); /* may drop the lock */
void noria_stash_note_peaks(noria_stash *stash);
uint64_t noria_stash_vram_bytes(const noria_stash *stash);

/* ---- stash_entry.c: the entries, and what each holds ---- */

/* Both are called without the lock, on an entry that is not in the stash. */
noria_status noria_stash_entry_make(noria_stash *stash, uint64_t key, const noria_parcel *parcel,
                                    const noria_stash_options *options, stash_entry **out,
                                    noria_error *err);
void noria_stash_entry_free(noria_stash *stash, stash_entry *entry);

stash_entry *noria_stash_find(const noria_stash *stash, uint64_t key);
void noria_stash_insert(noria_stash *stash, stash_entry *entry);
void noria_stash_set_leaving(noria_stash *stash, stash_entry *entry, bool leaving);
void noria_stash_forget(noria_stash *stash, stash_entry *entry); /* settle it afterwards */
/* Move a parcel out of an entry, and out of the budget. */
noria_parcel noria_stash_detach_source(noria_stash *stash, stash_entry *entry);
noria_parcel noria_stash_detach_target(noria_stash *stash, stash_entry *entry);
/* Lets go of whatever the entry no longer needs, itself included. May drop the lock. */
void noria_stash_settle(noria_stash *stash, stash_entry *entry);

/* ---- stash_order.c: which keys come next ---- */

/* Notes that `entry` is being taken, and lists up to STASH_MAX_AHEAD keys that should follow. */
size_t noria_stash_predict(noria_stash *stash, const stash_entry *entry, uint64_t *keys);

/* ---- stash_worker.c: the jobs ---- */

void *noria_stash_work(void *argument);    /* a stash_worker */
void noria_stash_wake(noria_stash *stash); /* after any change */
bool noria_stash_is_idle(noria_stash *stash);

#endif
