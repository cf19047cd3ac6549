/* Cuts moves into bounded jobs, so that an urgent one can always pass, and books their results. */
#include "runtime/internal.h"

/* Large enough to hide a system call or a launch, small enough to wait for. */
#define CHUNK_BYTES (8 * NORIA_MIB)

/* From pinned memory: about a millisecond of PCIe, against the 100 us that a worker takes to wake.
 */
#define UPLOAD_BYTES (32 * NORIA_MIB)

/* A shorter run is not worth the extra reads that its ragged edges take. */
#define LEAST_DIRECT_BYTES (64 * NORIA_KIB)

static noria_place place_in(const noria_slot *slot, const noria_weight *weight, uint64_t position) {
    noria_tier tier = slot->block.segment->tier;
    return (noria_place){.kind = tier == NORIA_TIER_HOST ? AT_HOST : AT_DEVICE,
                         .segment = slot->block.segment,
                         .offset = slot->block.offset + weight->offset[tier] + position,
                         .fence = slot->fence};
}

/* Turns a position in a part into one in its whole, and returns how far both run on together. */
static uint64_t follow_rows(const noria_weight *part, uint64_t *position) {
    uint64_t size = part->row_bytes;
    size_t first = *position / size;
    size_t end = first + 1;
    while (end < part->bytes / size && part->rows[end] == part->rows[end - 1] + 1 &&
           (end - first) * size < 2 * CHUNK_BYTES)
        end++;
    uint64_t run = end * size - *position;
    *position = part->rows[first] * size + *position % size;
    return run;
}

/* A slot that holds the weight's truth, or NULL if it is better read from home. */
static noria_slot *source_slot(const noria_weight *weight, bool anywhere) {
    noria_slot *host = &weight->unit->slots[NORIA_TIER_HOST];
    noria_slot *device = &weight->unit->slots[NORIA_TIER_DEVICE];
    if (host->valid && anywhere) return host;
    if (!weight->edited) return NULL;
    return host->valid ? host : device;
}

/* Sets job->from, and returns how many served bytes lie there in one piece. */
static uint64_t find_source(noria_runtime *rt, noria_job *job, uint64_t position) {
    noria_weight *weight = job->origin = job->weight;
    uint64_t run = weight->bytes - position;
    /* An audit poisons the clean slots that the CPU computes in. */
    bool from_slots = noria_has_device(rt) || !(rt->config.flags & NORIA_AUDIT);
    job->source = source_slot(weight, from_slots);
    if (!job->source && weight->whole) {
        run = follow_rows(weight, &position);
        weight = job->origin = weight->whole;
        job->source = source_slot(weight, from_slots);
    }
    if (job->source) {
        job->source->busy++;
        job->from = place_in(job->source, weight, position);
        return run;
    }
    if (weight->home == HOME_SPILL) {
        uint64_t offset = weight->spill_offset + noria_weight_lead(weight) + position;
        job->from = (noria_place){.kind = AT_SPILL, .offset = offset};
        return run;
    }
    job->cast = weight->cast;
    if (weight->home == HOME_MEMORY) {
        weight->readers++;
        job->from = (noria_place){.kind = AT_MEMORY,
                                  .memory = (char *)weight->memory,
                                  .offset = position / weight->served_size * weight->stored_size};
    } else if (weight->home == HOME_FILES) {
        const noria_extent *extent = noria_extent_at(weight, position);
        uint64_t inside = (position - extent->start) / weight->served_size * weight->stored_size;
        job->from =
            (noria_place){.kind = AT_FILE, .file = extent->file, .offset = extent->offset + inside};
        if (extent + 1 < weight->extents + weight->extent_count)
            run = noria_min(run, extent[1].start - position);
    }
    return run;
}

static bool is_on_disk(const noria_place *place) {
    return place->kind == AT_FILE || place->kind == AT_SPILL;
}

/* A direct read fills whole pages, so only a weight's own two ends may be ragged. */
static uint64_t direct_bytes(noria_job *job, uint64_t position, uint64_t run) {
    uint64_t lead = job->from.offset % NORIA_PAGE;
    if (position > 0 && lead > 0) return noria_min(run, NORIA_PAGE - lead);
    /* A short tail rides with the last chunk, since it would hold a worker for just as long. */
    bool to_the_end = position + run == job->weight->bytes && lead + run <= CHUNK_BYTES * 3 / 2;
    uint64_t end = noria_round_down(noria_min(lead + run, CHUNK_BYTES), NORIA_PAGE);
    job->direct = to_the_end || end > lead;
    return to_the_end || !job->direct ? run : end - lead;
}

static uint64_t staged_bytes(const noria_job *job) {
    uint64_t room = job->staging_bytes;
    if (!is_on_disk(&job->from)) return room;
    /* A cast with no slot to go to takes the second half for its result. */
    if (job->cast && !job->host.kind) room = noria_round_down(room / 2, NORIA_PAGE);
    uint64_t readable = room - job->from.offset % NORIA_PAGE;
    if (!job->cast) return readable;
    uint64_t elements = readable / job->origin->stored_size;
    return noria_min(elements * job->origin->served_size, job->host.kind ? UINT64_MAX : room);
}

static uint64_t job_bytes(noria_job *job, uint64_t position, uint64_t run) {
    bool congruent = job->host.kind == AT_HOST && is_on_disk(&job->from) && !job->cast &&
                     job->host.offset % NORIA_PAGE == job->from.offset % NORIA_PAGE;
    bool long_run = run >= LEAST_DIRECT_BYTES || run == job->weight->bytes - position;
    /* Pageable memory reaches the device through staging, whatever fills it. */
    const noria_place *host = job->host.kind ? &job->host : &job->from;
    if (job->device.kind && host->kind == AT_HOST &&
        !(host->segment->ready && host->segment->pinned))
        run = noria_min(run, job->staging_bytes - job->from.offset % NORIA_PAGE);
    if (congruent && long_run) return direct_bytes(job, position, run);

    job->direct = job->from.kind == AT_HOST && job->spill.kind;
    bool unstaged = job->direct || (job->from.kind == AT_HOST && !job->spill.kind);
    uint64_t most = unstaged ? CHUNK_BYTES : staged_bytes(job);
    if (unstaged && job->device.kind) most = UPLOAD_BYTES;
    if (job->spill.kind) most = noria_round_down(most, NORIA_PAGE) - job->spill.offset % NORIA_PAGE;
    return noria_min(run, most);
}

void noria_job_cut(noria_runtime *rt, noria_job *job, uint64_t position, uint64_t most_bytes) {
    uint64_t run = noria_min(find_source(rt, job, position), most_bytes);
    job->origin->unit->holds++;
    job->stored_bytes = job->bytes = job_bytes(job, position, run);
    job->timed = rt->trace != NULL;
    if (!job->cast) return;
    job->served_size = job->origin->served_size;
    job->bytes = noria_round_down(job->bytes, job->served_size);
    job->stored_bytes = job->bytes / job->served_size * job->origin->stored_size;
}

void noria_job_settle(noria_runtime *rt, noria_job *job) {
    uint32_t component = job->weight->unit->component;
    if (job->error.status == NORIA_OK) {
        uint64_t read = is_on_disk(&job->from) ? job->stored_bytes : 0;
        NORIA_COUNT(rt, component, bytes_read, read);
        NORIA_COUNT(rt, component, bytes_cached, job->cached ? read : 0);
        NORIA_COUNT(rt, component, bytes_to_device, job->device.kind ? job->bytes : 0);
        NORIA_COUNT(rt, component, bytes_from_device, job->from.kind == AT_DEVICE ? job->bytes : 0);
        NORIA_COUNT(rt, component, bytes_spilled, job->spill.kind ? job->bytes : 0);
        noria_trace_job(rt, job);
    }
    if (job->source) job->source->busy--;
    if (job->from.kind == AT_MEMORY) job->origin->readers--;
    if (job->source || job->from.kind == AT_MEMORY) pthread_cond_broadcast(&rt->changed);
    noria_unit_unhold(rt, job->origin->unit);
}

static bool is_pointless(const noria_runtime *rt, const noria_unit *unit) {
    const noria_move *move = &unit->move;
    if (rt->fatal.status) return true;
    if (move->kind == MOVE_SAVE) return move->edits != unit->edits || !unit->edited;
    if (unit->pins) return false;
    if (!unit->living) return true;
    if (move->insistent || (move->started && unit->plan == rt->top)) return false;
    return !noria_ahead_wants(rt, unit);
}

/* Moves the cursor on to the next byte that has to travel. */
static void skip_done(noria_unit *unit) {
    noria_move *move = &unit->move;
    while (move->weight &&
           (move->position == move->weight->bytes || move->weight->removed ||
            (move->to & TO_SPILL && !(move->weight->edited && move->weight->has_spill)))) {
        move->weight = move->weight->next;
        move->position = 0;
    }
}

static noria_unit *next_unit(noria_runtime *rt, int lane) {
    for (;;) {
        noria_link *queue =
            noria_list_empty(&rt->urgent[lane]) ? &rt->ahead[lane] : &rt->urgent[lane];
        if (noria_list_empty(queue)) return NULL;
        noria_unit *unit = NORIA_OWNER(queue->next, noria_unit, move.link);
        if (is_pointless(rt, unit)) {
            noria_move_abandon(rt, unit);
        } else {
            skip_done(unit);
            if (unit->move.weight) return unit;
            noria_move_progress(rt, unit);
        }
        noria_ahead_pump(rt);
    }
}

/* The unit's next job, which may use the last `staging_bytes` of its worker's share. */
static void begin_job(noria_runtime *rt, noria_worker *worker, noria_unit *unit,
                      uint64_t staging_bytes, noria_job *job) {
    noria_move *move = &unit->move;
    noria_weight *weight = move->weight;
    uint64_t share = (uint64_t)(worker - rt->workers + 1) * rt->staging_bytes - staging_bytes;
    *job = (noria_job){.weight = weight,
                       .worker = worker,
                       .staging = {.kind = AT_HOST, .segment = rt->staging, .offset = share},
                       .staging_bytes = staging_bytes};
    if (move->to & TO_HOST)
        job->host = place_in(&unit->slots[NORIA_TIER_HOST], weight, move->position);
    if (move->to & TO_DEVICE)
        job->device = place_in(&unit->slots[NORIA_TIER_DEVICE], weight, move->position);
    if (move->to & TO_SPILL) {
        job->spill.kind = AT_SPILL;
        job->spill.offset = weight->spill_offset + noria_weight_lead(weight) + move->position;
    }
    noria_job_cut(rt, job, move->position, UINT64_MAX);
    move->position += job->bytes;
    move->started = true;
    move->open_jobs++;
    move->unissued_jobs++;
    rt->running_jobs++;
    skip_done(unit);
    noria_move_progress(rt, unit);
}

bool noria_job_take(noria_runtime *rt, noria_worker *worker, noria_job *job) {
    noria_unit *unit = rt->pauses ? NULL : next_unit(rt, worker->lane);
    if (!unit) return false;
    begin_job(rt, worker, unit, rt->staging_bytes, job);
    if (!noria_list_empty(&rt->urgent[worker->lane]) || !noria_list_empty(&rt->ahead[worker->lane]))
        pthread_cond_signal(&rt->work[worker->lane]);
    return true;
}

/* The inverse of staged_bytes(), for a read from the disk. */
static uint64_t staging_needed(const noria_job *job) {
    uint64_t bytes = noria_max(job->from.offset % NORIA_PAGE + job->stored_bytes, job->bytes);
    return noria_round_up(bytes, NORIA_PAGE) * (job->cast && !job->host.kind ? 2 : 1);
}

bool noria_job_follow(noria_runtime *rt, noria_job *before, noria_job *job) {
    noria_unit *unit = before->weight->unit;
    uint64_t needed = staging_needed(before);
    uint64_t left = noria_less(before->staging_bytes, needed);
    if (!unit->move.weight || left < noria_max(needed, 4 * NORIA_PAGE)) return false;
    before->staging_bytes = needed;
    begin_job(rt, before->worker, unit, left, job);
    return true;
}

void noria_job_issued(noria_runtime *rt, noria_job *job) {
    noria_unit *unit = job->weight->unit;
    pthread_mutex_lock(&rt->lock);
    job->issued = true;
    job->worker->uploading = unit;
    unit->move.unissued_jobs--;
    noria_move_progress(rt, unit);
    pthread_mutex_unlock(&rt->lock);
}

void noria_job_finish(noria_runtime *rt, noria_job *job) {
    noria_unit *unit = job->weight->unit;
    noria_job_settle(rt, job);
    if (job->error.status != NORIA_OK) noria_move_fail(rt, unit, &job->error);
    job->worker->uploading = NULL;
    if (!job->issued) unit->move.unissued_jobs--;
    unit->move.open_jobs--;
    if (--rt->running_jobs == 0 && rt->pauses) pthread_cond_broadcast(&rt->changed);
    noria_move_progress(rt, unit);
    noria_ahead_pump(rt);
}
