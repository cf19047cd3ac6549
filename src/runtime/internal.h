/* What the files of src/runtime offer each other. Unless a comment says "unlocked", the caller
 * holds rt->lock. Nothing but noria_job_run() and the unlocked functions touches memory, disk or
 * device, so a test can drive the whole scheduler on a virtual clock. */
#ifndef NORIA_INTERNAL_H
#define NORIA_INTERNAL_H

#include "runtime/state.h"

/* ---- runtime.c ---- */

/* As noria_runtime_open(), without starting the workers. Unlocked. */
noria_status noria_runtime_create(const noria_config *config, noria_runtime **out,
                                  noria_error *err);
/* Takes the lock if `rt` can be used. Unlocked. */
static inline noria_status noria_enter(noria_runtime *rt, noria_error *err) {
    if (!rt) return noria_fail(err, NORIA_E_INVALID, "the runtime is NULL");
    if (noria_forked(&rt->fork_guard))
        return noria_fail(err, NORIA_E_STATE,
                          "offloaded weights cannot be used in a forked child; use them in the "
                          "parent, or start the child with spawn and load the model there");
    pthread_mutex_lock(&rt->lock);
    return NORIA_OK;
}
/* Gives the lock back, and passes `status` on. */
static inline noria_status noria_leave(noria_runtime *rt, noria_status status) {
    pthread_mutex_unlock(&rt->lock);
    return status;
}
/* Gives back the lock and one hold on the runtime, which is freed with the last. */
void noria_let_go(noria_runtime *rt);
/* Waits for rt->changed for up to NORIA_POLL_NS. False if nothing changed. */
#define NORIA_POLL_NS ((uint64_t)50000000)
bool noria_await(noria_runtime *rt);
/* Latches a device error and wakes every waiter; other statuses pass. Returns `status`. */
noria_status noria_latch(noria_runtime *rt, noria_status status, const noria_error *cause);
noria_status noria_check_device(noria_runtime *rt, noria_error *err);
/* Latches a device error on its way to a caller, and words it: in full once, briefly afterwards. */
noria_status noria_report_device(noria_runtime *rt, noria_error *cause);

/* ---- units.c, weights.c, components.c ---- */

noria_unit *noria_unit_new(noria_runtime *rt, uint32_t component, uint32_t block);
/* `lead` is where in a page the weight's first byte lies at home. */
void noria_unit_append(noria_unit *unit, noria_weight *weight, uint64_t lead);
/* Frees a unit that has no living weight and is idle. */
void noria_unit_collect(noria_runtime *rt, noria_unit *unit);
void noria_unit_unhold(noria_runtime *rt, noria_unit *unit);
void noria_unit_free(noria_runtime *rt, noria_unit *unit);
/* A part that nothing holds yet, or NULL if malloc fails: an expert, or rows for one lease. */
noria_unit *noria_part_new(noria_runtime *rt, noria_weight *whole, const uint64_t *rows,
                           size_t count, bool lasting);
/* Drops a lasting part's copies, or marks it stale until that is possible. */
void noria_part_outdate(noria_runtime *rt, noria_unit *part);
/* Ends a weight's id. It is freed, with its unit, once nothing uses that. */
void noria_weight_forget(noria_runtime *rt, noria_weight *weight);
void noria_weight_set_edited(noria_weight *weight, bool edited);
/* The top slot is about to change, or just has: every other copy is out of date. */
void noria_weight_note_write(noria_runtime *rt, noria_weight *weight);
const noria_extent *noria_extent_at(const noria_weight *weight, uint64_t position);
noria_status noria_weight_find(noria_runtime *rt, uint32_t id, noria_weight **out,
                               noria_error *err);
noria_status noria_weight_claim_spill(noria_runtime *rt, noria_weight *weight, noria_error *err);
/* These two give up the lock meanwhile. The first copies borrowed memory to the spill file. */
noria_status noria_weight_spill(noria_runtime *rt, noria_weight *weight, noria_error *err);
void noria_weight_end_borrow(noria_runtime *rt, noria_weight *weight, noria_home home);
noria_status noria_component_check(const noria_runtime *rt, uint32_t component, noria_error *err);

static inline bool noria_weight_in_checkpoint(const noria_weight *weight) {
    return weight->home == HOME_FILES && !weight->edited && !weight->cast;
}
static inline uint64_t noria_weight_lead(const noria_weight *weight) {
    return weight->offset[NORIA_TIER_HOST] % NORIA_PAGE;
}

/* ---- room.c ---- */

/* How an attempt to clear or take room went. */
typedef enum { ROOM_DONE, ROOM_SOON, ROOM_NEVER, ROOM_NOMEM } noria_outcome;

void noria_slot_drop(noria_runtime *rt, noria_slot *slot);
void noria_slot_set_ahead(noria_runtime *rt, noria_slot *slot, bool ahead);
/* Drops a slot, or starts what has to happen first: saving its edits, or ending its load. */
noria_outcome noria_slot_evict(noria_runtime *rt, noria_slot *slot);
/* Frees `bytes` of budget. Only with `force` do the window, kept units and read-ahead give way. */
noria_outcome noria_make_room(noria_runtime *rt, noria_tier tier, uint64_t bytes, bool force);
/* Give the unit an empty slot: a segment of its own, in room that is known to be free; one outside
 * the window at nobody's expense; one in the window, at read-ahead's expense only on `demand`. */
noria_outcome noria_place_alone(noria_runtime *rt, noria_unit *unit, noria_tier tier);
noria_outcome noria_place_gently(noria_runtime *rt, noria_unit *unit, noria_tier tier);
/* As noria_place_gently() in the top tier, for a unit that is worth keeping there. */
noria_outcome noria_place_to_stay(noria_runtime *rt, noria_unit *unit);
noria_outcome noria_place_in_window(noria_runtime *rt, noria_unit *unit, bool demand);

/* ---- moves.c ---- */

typedef enum { PRIORITY_AHEAD, PRIORITY_SOON, PRIORITY_NOW } noria_priority;

/* Fills the unit's slot in `tier`, and on the way its host slot if the plan keeps it there. */
void noria_move_load(noria_runtime *rt, noria_unit *unit, noria_tier tier, noria_priority priority);
/* Moves the edits out of this slot, one tier down. False if that failed at once. */
bool noria_move_save(noria_runtime *rt, noria_slot *slot);
/* Puts a move that has jobs left in its turn. */
void noria_move_queue(noria_runtime *rt, noria_unit *unit, noria_priority priority);
/* These two may end the move, which drops an unfilled slot and may free a unit that is not held. */
void noria_move_abandon(noria_runtime *rt, noria_unit *unit);
void noria_move_progress(noria_runtime *rt, noria_unit *unit);
void noria_move_fail(noria_runtime *rt, noria_unit *unit, const noria_error *cause);
/* Reports the pending failure of a load or a save, and lets everything be tried again. */
noria_status noria_move_report(noria_runtime *rt, int kind, noria_error *err);

static inline bool noria_move_failed(const noria_runtime *rt, const noria_unit *unit, int kind) {
    return unit->failed_era[kind] == rt->era;
}

/* ---- jobs.c, batch.c, transfer.c ---- */

typedef enum { AT_NOWHERE, AT_FILE, AT_SPILL, AT_MEMORY, AT_HOST, AT_DEVICE } noria_place_kind;

typedef struct {
    noria_place_kind kind;
    noria_file *file;
    noria_segment *segment;
    char *memory;
    uint64_t offset;
    uint64_t fence; /* AT_DEVICE: the release to wait for */
} noria_place;

enum { SPAN_READ, SPAN_CAST, SPAN_UPLOAD, SPAN_DOWNLOAD, SPAN_WRITE, JOB_SPANS };

/* One bounded piece of one weight, from wherever its truth is to up to three places. */
typedef struct {
    noria_weight *weight;
    noria_weight *origin; /* whose bytes: the weight, or the whole of a part */
    noria_slot *source;   /* the slot that `from` lies in, if any */
    noria_worker *worker; /* NULL on a caller's thread */
    noria_place from, host, device, spill;
    uint64_t bytes;        /* as served */
    uint64_t stored_bytes; /* as read */
    noria_cast_fn cast;
    uint32_t served_size;
    bool direct; /* whole pages go between the disk and the host slot */
    noria_place staging;
    uint64_t staging_bytes;
    bool staged; /* its batch has read the bytes into staging already */
    bool timed;
    /* Results: */
    bool cached;
    bool issued;
    uint64_t spans[JOB_SPANS][2];
    noria_error error;
} noria_job;

/* Finds the source and size of the job at `position`, whose destinations and staging are set, and
 * holds that source until noria_job_settle(), which also counts the bytes. */
void noria_job_cut(noria_runtime *rt, noria_job *job, uint64_t position, uint64_t most_bytes);
void noria_job_settle(noria_runtime *rt, noria_job *job);
/* A worker's cycle. noria_job_run() is unlocked, and leaves its status in job->error. */
bool noria_job_take(noria_runtime *rt, noria_worker *worker, noria_job *job);
void noria_job_run(noria_runtime *rt, noria_job *job);
void noria_job_finish(noria_runtime *rt, noria_job *job);
/* Takes the next job of the same move too, with the staging that `before`, a staged read from the
 * disk, does not need. False if there is no such job, or too little staging. */
bool noria_job_follow(noria_runtime *rt, noria_job *before, noria_job *job);
/* As noria_job_take() and noria_job_run(), for one job or a run of small reads. */
enum { NORIA_BATCH = NORIA_RING_DEPTH };
size_t noria_batch_take(noria_runtime *rt, noria_worker *worker, noria_job jobs[NORIA_BATCH]);
void noria_batch_run(noria_runtime *rt, noria_job *jobs, size_t count);
/* The job's upload is queued, and its worker's fence stands for it. Unlocked. */
void noria_job_issued(noria_runtime *rt, noria_job *job);

/* ---- backing.c (unlocked) ---- */

noria_status noria_backing_ensure(noria_runtime *rt, noria_segment *segment, noria_error *err);
/* Frees the segments that are no longer charged. */
void noria_backing_sweep(noria_runtime *rt);
/* The same, without waiting for other threads' turns: for a closed runtime, which allocates no
 * more. A release may hold a lock that a device's entry, called by another thread, is waiting for.
 */
void noria_backing_free(noria_runtime *rt);

/* ---- fences.c, stalls.c (unlocked; they do nothing on a synchronous device) ---- */

noria_status noria_fences_open(noria_runtime *rt, noria_error *err);
void noria_fences_close(noria_runtime *rt);
/* Marks the end of the work queued on `stream` so far, and numbers that release. */
noria_status noria_fence_release(noria_runtime *rt, void *stream, uint64_t *fence,
                                 noria_error *err);
/* Holds the upload or the download stream back until all releases up to `fence` are reached. */
noria_status noria_fence_order(noria_runtime *rt, bool download, uint64_t fence, noria_error *err);
/* Bracket a wait for weights. Only some waits are sampled; the others give NULL. */
noria_stall *noria_stall_begin(noria_runtime *rt, void *stream, uint32_t component);
void noria_stall_end(noria_runtime *rt, noria_stall *stall, void *stream);
void noria_stalls_collect(noria_runtime *rt);

/* ---- ahead.c ---- */

void noria_ahead_observe(noria_runtime *rt, noria_unit *unit);
/* Starts every load that is expected and has room. Call it after anything changes. */
void noria_ahead_pump(noria_runtime *rt);
void noria_ahead_restart(noria_runtime *rt);
bool noria_ahead_wants(const noria_runtime *rt, const noria_unit *unit);
void noria_hints_clear(noria_runtime *rt);
/* Starts filling a kept unit whose rows alone have been asked for, and more than once. */
void noria_ahead_fill(noria_runtime *rt, noria_unit *unit);

/* ---- planning.c ---- */

void noria_plan_note_use(noria_runtime *rt, noria_unit *unit, uint64_t need_bytes);
void noria_plan_note_added(noria_runtime *rt, noria_unit *unit, uint64_t more_bytes);
/* Plans again if that is due. A failure leaves the old plan, which is slower but not wrong. */
bool noria_plan_update(noria_runtime *rt);
/* The room, beside reserves and staging, without which some unit could not be leased. */
uint64_t noria_least_room(const noria_runtime *rt, noria_tier tier, const noria_unit **largest);
noria_status noria_plan_summarize(noria_runtime *rt, const uint64_t budgets[2],
                                  noria_plan_summary *summary, noria_error *err);

/* ---- budget.c, survey.c ---- */

/* The staging of all workers under this ram budget. */
uint64_t noria_staging_bytes(const noria_runtime *rt, uint64_t ram_bytes);
noria_status noria_budgets_open(noria_runtime *rt, noria_error *err);
/* The smallest budget that leaves `room_bytes` beside the reserves and the staging. */
uint64_t noria_budget_for(const noria_runtime *rt, noria_tier tier, uint64_t room_bytes);
/* Bytes of the segments that cannot be freed while these leases last. */
typedef enum { HELD_BY_ANYONE, HELD_FOR_GOOD } noria_holders;
uint64_t noria_held_bytes(noria_runtime *rt, noria_holders holders, uintptr_t thread);
noria_status noria_fail_budget(const noria_runtime *rt, noria_tier tier, uint64_t budget_bytes,
                               uint64_t needed_bytes, const noria_unit *unit, noria_error *err);
/* The smallest budget that this thread could set now. */
uint64_t noria_least_budget(noria_runtime *rt, noria_tier tier, const noria_unit **largest);
/* Plans anew and evicts until the tier is inside its budget. Gives up the lock meanwhile. */
noria_status noria_budget_settle(noria_runtime *rt, noria_tier tier, noria_error *err);
/* What NORIA_AUTO is worth now. Gives up the lock meanwhile. */
noria_status noria_survey_measure(noria_runtime *rt, noria_tier tier, uint64_t *bytes,
                                  noria_error *err);
void noria_survey_note_use(noria_runtime *rt, const noria_unit *unit);
bool noria_survey_due(const noria_runtime *rt);
/* Lets the "auto" budgets follow the machine. Gives up the lock meanwhile. */
void noria_survey(noria_runtime *rt);
/* The device refused memory. True if an "auto" budget has been lowered for another try. */
bool noria_survey_refused(noria_runtime *rt);

/* ---- lease.c, admit.c ---- */

static inline uintptr_t noria_this_thread(void) { return (uintptr_t)pthread_self(); }

/* The bytes are there and, for a write, no job is copying them out. */
static inline bool noria_is_ready(const noria_runtime *rt, noria_unit *unit, bool write) {
    const noria_slot *slot = noria_top_slot(rt, unit);
    uint32_t filling = (unit->move.to >> rt->top) & 1U;
    return slot->valid && !(write && slot->busy > filling);
}

noria_status noria_request_check(noria_runtime *rt, const noria_request *request,
                                 noria_weight **weight, noria_error *err);
/* Makes a lease that is not granted yet, and learns from it. */
noria_status noria_lease_begin(noria_runtime *rt, const noria_request *requests, size_t count,
                               uint32_t flags, uintptr_t owner, noria_lease **out,
                               noria_error *err);
/* Takes the lease as far as it can go without waiting: NORIA_E_BUSY means "again after a change",
 * and NORIA_OK that all its bytes are there. */
noria_status noria_lease_advance(noria_lease *lease, noria_error *err);
void noria_lease_grant(noria_lease *lease, noria_view *views);
/* Gives up whatever the lease holds, and frees it. */
void noria_lease_end(noria_lease *lease, uint64_t fence);
/* NORIA_E_BUDGET if the lease, which is not pinned, cannot fit beside these holders. */
noria_status noria_lease_refuse(noria_lease *lease, noria_holders holders, noria_error *err);
/* Back to neither placed nor starved. */
void noria_lease_withdraw(noria_lease *lease);

/* ---- audit.c (they do nothing without NORIA_AUDIT) ---- */

void noria_audit_grant(noria_runtime *rt, noria_entry *entry);
noria_status noria_audit_release(noria_runtime *rt, const noria_entry *entry, noria_error *err);
void noria_audit_poison(noria_runtime *rt, noria_slot *slot, bool poisoned);
/* Recounts the pools. Returns what is wrong, or NULL. Works without NORIA_AUDIT too. */
const char *noria_audit_books(noria_runtime *rt);

/* ---- trace.c (they do nothing unless tracing) ---- */

void noria_trace_job(noria_runtime *rt, const noria_job *job);
void noria_trace_lease(noria_runtime *rt, const noria_lease *lease, bool stall, uint64_t since_ns);
noria_status noria_trace_finish(noria_runtime *rt, noria_error *err);

#endif
