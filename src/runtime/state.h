/* The runtime's state, shared by the files of src/runtime.
 *
 * `lock` guards all of it, and is never held across I/O, an allocation of tier memory, a device's
 * entry or a callback. `backing.lock` and `fences.lock` are taken without `lock`; `lock` may be
 * taken briefly inside `backing.lock`. */
#ifndef NORIA_STATE_H
#define NORIA_STATE_H

#include <stdatomic.h>

#include "base/thread.h"
#include "convert/convert.h"
#include "memory/pool.h"
#include "plan/order.h"
#include "plan/rhythm.h"
#include "storage/lender.h"
#include "storage/spill.h"

typedef struct noria_unit noria_unit;

/* A file range of a weight's home, which holds the served bytes from `start` on. */
typedef struct {
    noria_file *file;
    uint64_t offset;
    uint64_t start;
} noria_extent;

typedef enum { HOME_FILES, HOME_MEMORY, HOME_SPILL, HOME_NONE } noria_home;

typedef struct noria_weight {
    noria_unit *unit;
    struct noria_weight *next; /* in its unit */
    uint32_t id;               /* 0 for a part */
    uint32_t flags;
    uint32_t align_bytes;
    char *name;
    uint64_t bytes; /* as served */
    uint64_t row_bytes;
    uint64_t offset[2]; /* in a slot of each tier; the host's is congruent with the home's */

    noria_home home;
    noria_extent *extents;
    size_t extent_count;
    const char *memory;
    noria_cast_fn cast; /* from the files or the memory; the spill file holds served bytes */
    uint32_t stored_size, served_size; /* of one element */
    uint64_t spill_offset;
    bool has_spill;
    bool edited; /* its home is out of date: the truth is in its unit's valid slots */
    bool removed;
    uint32_t readers; /* jobs that read `memory` now */
    uint64_t edits;

    /* A part is a read-only copy of some rows of `whole`, in a unit of its own. */
    struct noria_weight *whole;
    uint64_t *rows;
    noria_unit **experts; /* NORIA_WEIGHT_EXPERTS: the lasting part of each row */
} noria_weight;

/* A unit's place in one tier. It exists while block.segment is set. */
typedef struct {
    noria_block block;
    noria_unit *unit;
    uint64_t fence; /* the release after which it may be overwritten or downloaded */
    uint32_t busy;  /* moves and jobs that touch it */
    bool valid;     /* holds the current bytes, or will for work queued from now on */
    bool ahead;     /* read ahead into the window, and not leased since */
    bool poisoned;
} noria_slot;

enum { TO_DEVICE = 1 << NORIA_TIER_DEVICE, TO_HOST = 1 << NORIA_TIER_HOST, TO_SPILL = 4 };
enum { LANE_DISK, LANE_LINK, LANES };
enum { MOVE_LOAD, MOVE_SAVE };

/* A unit's bytes on their way somewhere, cut into jobs. A unit has one move at a time. */
typedef struct {
    noria_link link; /* in a queue while there are jobs left to cut */
    unsigned to;     /* 0: no move */
    int kind;
    int lane;
    noria_weight *weight; /* where the next job starts; NULL once all are cut */
    uint64_t position;
    uint32_t open_jobs;
    uint32_t unissued_jobs;
    uint64_t edits; /* the unit's, at the start */
    uint64_t era;   /* rt->era at the start */
    bool started;
    bool insistent; /* goes on although nothing is seen to want it */
    bool abandoned;
} noria_move;

struct noria_unit {
    noria_link link; /* in rt->units */
    uint32_t index;  /* in rt->ordered; 0 for a part */
    uint32_t component;
    uint32_t block;
    noria_weight *weights, *last_weight;
    uint64_t bytes; /* as served */
    uint64_t slot_bytes[2];
    noria_slot slots[2];
    noria_move move;

    uint32_t pins;    /* leases, granted or placed */
    uint32_t writers; /* of those, the granted write leases */
    uint32_t holds;   /* other reasons not to free it: requests, hints, parts, readers */
    uint32_t living;  /* weights not removed; with none, it is freed once idle */
    uint32_t edited;  /* weights that are */
    uint64_t edits;
    uint64_t failed_era[2]; /* a load or a save failed in this era, and has not been reported */
    uint64_t mark;          /* for callers that must count each unit once */
    bool stale;             /* a part whose whole has been edited since */
    bool touched;           /* has had a slot, so its layout is final */

    noria_rhythm rhythm;
    uint64_t first_use, last_tick;
    uint64_t need_bytes; /* the last request that it was part of */
    uint64_t wanted_tick, wanted_walk;
    bool hinted;
    bool looked_up; /* rows of it have been leased */
    bool repeats;   /* has been leased twice in a row */

    noria_tier plan;
    bool plan_pin;
    bool sized_for; /* the window was chosen with its need in mind */
    const char *reason;
};

typedef struct {
    char *name;
    noria_role role;
    noria_stats stats;
    uint64_t reserved_bytes[2];
    uint32_t moving[2];   /* loads and saves under way, */
    uint64_t since_ns[2]; /* and since when */
    uint32_t units, seen_units;
    uint32_t first_used; /* the index of the unit that its cycle starts with */
} noria_component;

typedef struct {
    noria_weight *weight; /* what the view shows: the weight asked for, or a part of it */
    uint64_t checksum;
    uint64_t edits;
    bool write;
    bool by_rows;
    bool fresh; /* its slot was made by the placement under way */
} noria_entry;

struct noria_lease {
    noria_link link; /* in rt->leases, oldest first */
    noria_runtime *rt;
    uintptr_t owner; /* a thread */
    void *stream;
    bool pinned; /* every unit has a slot, and keeps it */
    bool granted;
    bool detached;
    bool needs_fence;
    bool starved;      /* waits for room */
    bool eager;        /* has waited long enough to evict kept units rather than wait for others */
    bool repack;       /* fits only if its own units are placed anew */
    uint64_t stuck_at; /* rt->releases when it last found that others' leases leave no room */
    uint64_t granted_ns;
    size_t count;
    noria_entry entries[];
};

enum { MOST_WORKERS = 5, FENCE_RING = 256, STALL_SAMPLES = 16 };

typedef struct {
    noria_runtime *rt;
    pthread_t thread;
    int lane;
    void *fence;
    noria_unit *uploading; /* `fence` stands for an upload of this unit that is still in flight */
    noria_ring *ring;      /* opened for its first batch */
    bool ringless;         /* that failed, so it takes no more batches */
} noria_worker;

typedef struct {
    void *from, *to;
    uint32_t component;
    uint32_t stands_for; /* waits; 0: the sample is free */
    bool complete;
} noria_stall;

typedef struct noria_trace noria_trace;

struct noria_runtime {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a move or a lease has ended */
    pthread_cond_t work[LANES];
    noria_fork_guard fork_guard;
    noria_config config;
    noria_device device;
    noria_device_ops ops;
    noria_tier top; /* the tier that leases are served from */
    size_t holders; /* the opener, leases and mappings */
    bool closed;
    bool adjusting; /* a thread is changing a budget */

    noria_file **sources;
    size_t source_count, source_capacity;
    noria_spill *spill;
    noria_lender *lender;
    noria_component *components; /* [0] is the nameless one */
    size_t component_count, component_capacity;
    noria_stats totals;
    noria_weight **weights; /* by id */
    size_t weight_count, weight_capacity;
    noria_unit **ordered; /* by index: all but parts */
    size_t ordered_count, ordered_capacity;
    noria_link units;
    size_t unit_count;

    noria_pool pools[2];
    noria_segment *staging; /* one share for each worker */
    uint64_t staging_bytes; /* of a share */
    uint64_t dropped_fence; /* the last release of anything that has left the window */
    uint64_t marks;
    uint32_t clearing; /* callers that wait for room to be given back */

    noria_link leases;
    size_t lease_count;
    size_t starved_count;
    uint64_t releases;

    noria_worker workers[MOST_WORKERS];
    size_t worker_count, started_workers;
    noria_link urgent[LANES], ahead[LANES];
    size_t open_moves, running_jobs;
    uint32_t pauses; /* no job starts while this is not 0 */

    /* An era ends when a failure is reported. Failures of moves from earlier eras are retried. */
    uint64_t era;
    noria_error failures[2]; /* the latest load's and save's */
    noria_error fatal;       /* a device error, after which nothing works */
    bool fatal_reported;

    struct {
        noria_order order;
        uint32_t last_index;
        uint32_t block, frontier_block;
        uint64_t blocks, frontier_blocks; /* changes of block, up to now and to the frontier */
        uint64_t walk;                    /* numbers the walks; a wrong guess starts a new one */
        uint64_t frontier;                /* the last tick that has been provided for */
        uint32_t frontier_index;
        size_t slots; /* that are `ahead` */
        bool resting; /* no reading ahead until the next lease or hint */
        noria_unit **hints;
        size_t hint_count, hint_capacity, hints_done;
        uint64_t hint_bytes; /* in the window for hints */
        uint64_t hints_expire;
    } ahead_of;

    struct {
        uint64_t clock; /* bytes leased */
        uint64_t uses, planned_uses;
        size_t changes;       /* units added or removed since the last plan */
        uint64_t spare_bytes; /* room that the last plan had no use for */
        bool has_tables, has_experts;
        bool outdated;        /* the next plan replaces this one, better or not */
        bool strained;        /* something was read that the plan does not keep */
        bool novel, settling; /* first uses, since the last plan and the one before */
    } plan;

    struct {
        bool automatic[2];
        bool warming;           /* vram="auto" has not seen a full cycle yet */
        uint32_t unproven;      /* 1 + a component whose activations have not been seen yet */
        bool proven;            /* it has now, and will grow at the next survey */
        uint64_t ceiling_bytes; /* the device refused more than this */
        uint64_t due_ns;
    } survey;

    struct {
        pthread_mutex_t lock;
        uint64_t pin_budget_bytes;
        _Atomic uint64_t pinned_bytes;
        _Atomic uint64_t device_bytes, host_bytes; /* really allocated */
        _Atomic uint64_t lent_bytes;               /* of segments that have held page-cache pages */
        bool pin_refused;
    } backing;
    char warning[sizeof(((noria_error *)0)->message)]; /* not yet delivered */

    struct {
        pthread_mutex_t lock;
        void *ring[FENCE_RING];
        uint64_t recorded;
        uint64_t awaited[2]; /* by the upload and the download stream */
        noria_stall stalls[STALL_SAMPLES];
        uint64_t waits, sampled_waits;
    } fences;

    noria_trace *trace;
};

static inline noria_slot *noria_slot_of(noria_link *link) {
    return NORIA_OWNER(link, noria_slot, block.link);
}
static inline noria_slot *noria_top_slot(const noria_runtime *rt, noria_unit *unit) {
    return &unit->slots[rt->top];
}
static inline bool noria_in_window(const noria_runtime *rt, const noria_slot *slot) {
    return slot->block.segment && slot->block.segment == rt->pools[rt->top].window;
}
static inline bool noria_has_device(const noria_runtime *rt) {
    return rt->top == NORIA_TIER_DEVICE;
}
static inline bool noria_keeps_nothing(const noria_runtime *rt) {
    return rt->config.flags & NORIA_KEEP_NOTHING || rt->survey.warming;
}
/* The weight that was registered: itself, or the whole of a part. */
static inline const noria_weight *noria_origin(const noria_weight *weight) {
    return weight->whole ? weight->whole : weight;
}
static inline bool noria_is_part(const noria_unit *unit) { return unit->index == 0; }
/* A part that lives for one lease. */
static inline bool noria_is_gathered(const noria_unit *unit) {
    return noria_is_part(unit) && !unit->living;
}

static inline bool noria_meant_for_rows(const noria_unit *unit) {
    return unit->weights == unit->last_weight &&
           (unit->weights->flags & (NORIA_WEIGHT_TABLE | NORIA_WEIGHT_EXPERTS));
}

/* Tables and experts are used by rows, as the data says, unless they have been seen used whole. */
static inline bool noria_used_by_rows(const noria_unit *unit) {
    return !unit->first_use && noria_meant_for_rows(unit);
}

/* Adds to a figure of a component and to the total. */
#define NORIA_COUNT(rt, component, field, amount)                                                  \
    do {                                                                                           \
        uint64_t counted_ = (amount);                                                              \
        (rt)->components[component].stats.field += counted_;                                       \
        (rt)->totals.field += counted_;                                                            \
    } while (0)

#endif
