/* Leases, from the request to the release. */
#include <stdlib.h>
#include <string.h>

#include "runtime/internal.h"

noria_status noria_request_check(noria_runtime *rt, const noria_request *request,
                                 noria_weight **weight, noria_error *err) {
    NORIA_TRY(noria_weight_find(rt, request->weight, weight, err));
    if (!request->rows) return NORIA_OK;
    const char *name = (*weight)->name;
    uint64_t row_bytes = (*weight)->row_bytes;
    if (!row_bytes || !request->row_count || request->flags & NORIA_REQUEST_WRITE ||
        request->row_count > INT64_MAX / 2 / row_bytes)
        return noria_fail(err, NORIA_E_INVALID,
                          "cannot lease these rows of %s: give the weight a row_bytes, ask for at "
                          "least one row, and lease the whole weight to write",
                          name);
    for (size_t i = 0; i < request->row_count; i++)
        if (request->rows[i] >= (*weight)->bytes / row_bytes)
            return noria_fail(err, NORIA_E_INVALID, "row %llu is past the %llu rows of %s",
                              (unsigned long long)request->rows[i],
                              (unsigned long long)((*weight)->bytes / row_bytes), name);
    return NORIA_OK;
}

/* What serves a request: the weight, one of its lasting parts, or NULL for rows to be gathered.
 * Beside other requests, a whole that happens to be there could make the lease too large. */
static noria_weight *server_of(noria_runtime *rt, noria_weight *weight,
                               const noria_request *request, bool alone) {
    if (!request->rows || (alone && noria_top_slot(rt, weight->unit)->valid)) return weight;
    if (!weight->experts || request->row_count > 1) return NULL;
    noria_unit *part = weight->experts[request->rows[0]];
    if (part->stale) noria_part_outdate(rt, part);
    return part->stale ? NULL : part->weights;
}

static noria_status check_ready(noria_runtime *rt, const noria_request *requests, size_t count,
                                noria_error *err) {
    bool ready = !noria_survey_due(rt) && !rt->warning[0];
    for (size_t i = 0; i < count; i++) {
        noria_weight *weight;
        NORIA_TRY(noria_request_check(rt, &requests[i], &weight, err));
        weight = server_of(rt, weight, &requests[i], count == 1);
        bool write = requests[i].flags & NORIA_REQUEST_WRITE;
        /* A write may have to copy lent pages first. */
        ready =
            ready && weight && noria_is_ready(rt, weight->unit, write) && !(write && rt->lender);
    }
    return ready ? NORIA_OK : noria_fail(err, NORIA_E_BUSY, "the weights are not there yet");
}

static noria_status add_entry(noria_lease *lease, const noria_request *request, bool alone,
                              noria_error *err) {
    noria_weight *weight;
    NORIA_TRY(noria_request_check(lease->rt, request, &weight, err));
    noria_weight *server = server_of(lease->rt, weight, request, alone);
    if (!server) {
        noria_unit *part =
            noria_part_new(lease->rt, weight, request->rows, request->row_count, false);
        if (!part) return noria_fail_nomem(err);
        server = part->weights;
    }
    server->unit->holds++;
    lease->entries[lease->count++] = (noria_entry){.weight = server,
                                                   .write = request->flags & NORIA_REQUEST_WRITE,
                                                   .by_rows = request->rows != NULL};
    return NORIA_OK;
}

static void learn(noria_lease *lease, bool aside) {
    noria_runtime *rt = lease->rt;
    uint64_t need = 0;
    uint64_t mark = ++rt->marks;
    for (size_t i = 0; i < lease->count; i++) {
        noria_unit *unit = lease->entries[i].weight->unit;
        if (unit->mark == mark) continue;
        unit->mark = mark;
        need += unit->slot_bytes[rt->top];
        bool hit = noria_top_slot(rt, unit)->block.segment;
        NORIA_COUNT(rt, unit->component, hits, hit);
        NORIA_COUNT(rt, unit->component, misses, !hit);
        noria_slot_set_ahead(rt, noria_top_slot(rt, unit), false);
    }
    for (size_t i = 0; i < lease->count && !aside; i++) {
        noria_unit *unit = lease->entries[i].weight->unit;
        /* Rows served from a whole that happens to be there say nothing about needing it. */
        if (lease->entries[i].by_rows && !noria_is_part(unit)) continue;
        noria_survey_note_use(rt, unit);
        noria_plan_note_use(rt, unit, need);
        noria_ahead_observe(rt, unit);
    }
    (void)noria_plan_update(rt);
}

noria_status noria_lease_begin(noria_runtime *rt, const noria_request *requests, size_t count,
                               uint32_t flags, uintptr_t owner, noria_lease **out,
                               noria_error *err) {
    if (flags & NORIA_LEASE_NOWAIT) NORIA_TRY(check_ready(rt, requests, count, err));
    noria_lease *lease = malloc(sizeof *lease + count * sizeof *lease->entries);
    if (!lease) return noria_fail_nomem(err);
    *lease = (noria_lease){.rt = rt, .owner = owner, .stuck_at = UINT64_MAX};
    noria_list_put_last(&rt->leases, &lease->link);
    rt->lease_count++;
    for (size_t i = 0; i < count; i++) {
        noria_status status = add_entry(lease, &requests[i], count == 1, err);
        if (status == NORIA_OK) continue;
        noria_lease_end(lease, 0);
        return status;
    }
    learn(lease, flags & NORIA_LEASE_ASIDE);
    *out = lease;
    return NORIA_OK;
}

static noria_view view_of(const noria_runtime *rt, const noria_weight *weight) {
    const noria_slot *slot = noria_top_slot(rt, weight->unit);
    noria_view view = {.buffer = slot->block.segment->buffer,
                       .offset = slot->block.offset + weight->offset[rt->top],
                       .bytes = weight->bytes};
    if (view.buffer && !(rt->device.flags & NORIA_DEVICE_OPAQUE))
        view.data = (char *)view.buffer + view.offset;
    if (weight->whole) view.flags |= NORIA_VIEW_ROWS;
    if (weight->unit->plan == rt->top && !noria_in_window(rt, slot)) view.flags |= NORIA_VIEW_KEPT;
    return view;
}

static void start_writing(noria_runtime *rt, noria_entry *entry) {
    entry->write = true;
    entry->weight->unit->writers++;
    noria_weight_note_write(rt, entry->weight);
}

void noria_lease_grant(noria_lease *lease, noria_view *views) {
    noria_runtime *rt = lease->rt;
    lease->granted = true;
    if (rt->trace) lease->granted_ns = noria_now_ns();
    for (size_t i = 0; i < lease->count; i++) {
        noria_entry *entry = &lease->entries[i];
        noria_slot *slot = noria_top_slot(rt, entry->weight->unit);
        noria_audit_grant(rt, entry);
        if (entry->write) start_writing(rt, entry);
        views[i] = view_of(rt, entry->weight);
        /* Other slots are never overwritten: they are freed, after the device has gone idle. */
        lease->needs_fence |= entry->write || noria_in_window(rt, slot);
    }
}

void noria_lease_end(noria_lease *lease, uint64_t fence) {
    noria_runtime *rt = lease->rt;
    noria_lease_withdraw(lease);
    noria_list_remove(&lease->link);
    rt->lease_count--;
    rt->releases++;
    for (size_t i = 0; i < lease->count; i++) {
        const noria_entry *entry = &lease->entries[i];
        noria_unit *unit = entry->weight->unit;
        noria_slot *slot = noria_top_slot(rt, unit);
        noria_unit *whole = entry->weight->whole ? entry->weight->whole->unit : NULL;
        if (lease->granted) {
            slot->fence = noria_max(slot->fence, fence);
            unit->writers -= entry->write;
            noria_audit_poison(rt, slot, true);
        }
        if (!unit->living && !unit->pins) noria_move_abandon(rt, unit);
        if (whole) whole->holds++;
        noria_unit_unhold(rt, unit);
        if (whole && lease->granted && !rt->closed) noria_ahead_fill(rt, whole);
        if (whole) noria_unit_unhold(rt, whole);
    }
    free(lease);
    noria_ahead_pump(rt);
    if (rt->starved_count || rt->clearing) pthread_cond_broadcast(&rt->changed);
}

static bool is_interrupted(noria_runtime *rt, const noria_lease_options *options) {
    if (!options->interrupted) return false;
    pthread_mutex_unlock(&rt->lock);
    bool interrupted = options->interrupted(options->context) != 0;
    pthread_mutex_lock(&rt->lock);
    return interrupted;
}

static noria_status wait_for(noria_lease *lease, const noria_lease_options *options,
                             noria_error *err) {
    noria_runtime *rt = lease->rt;
    uint64_t start_ns = noria_now_ns();
    uint64_t polled_ns = start_ns;
    uint64_t stirred_ns = start_ns;
    noria_status status;
    while ((status = noria_lease_advance(lease, err)) == NORIA_E_BUSY) {
        bool stirred = noria_await(rt) || rt->open_moves || !lease->starved;
        uint64_t now_ns = noria_now_ns();
        if (stirred) stirred_ns = now_ns;
        if (now_ns - polled_ns < NORIA_POLL_NS) continue;
        polled_ns = now_ns;
        lease->eager = !stirred;
        if (is_interrupted(rt, options))
            return noria_fail(err, NORIA_E_INTERRUPTED, "interrupted while waiting for weights");
        /* The thread whose lease is in the way may be waiting for this one, outside noria. */
        if (now_ns - stirred_ns > rt->config.patience_ms * (uint64_t)1000000 && !lease->pinned)
            NORIA_TRY(noria_lease_refuse(lease, HELD_BY_ANYONE, err));
    }
    if (!rt->ops.fence_elapsed)
        NORIA_COUNT(rt, lease->entries->weight->unit->component, stall_ns,
                    noria_now_ns() - start_ns);
    noria_trace_lease(rt, lease, true, start_ns);
    return status;
}

/* The fences of uploads to the lease's units that are queued but not complete. A worker may record
 * its fence again before the stream waits for it; the later record then covers the earlier one. */
static size_t uploads_in_flight(const noria_lease *lease, void *fences[MOST_WORKERS]) {
    size_t count = 0;
    for (size_t w = 0; w < lease->rt->worker_count; w++) {
        const noria_worker *worker = &lease->rt->workers[w];
        bool ours = false;
        for (size_t i = 0; i < lease->count && worker->uploading && !ours; i++)
            ours = worker->uploading == lease->entries[i].weight->unit;
        if (ours) fences[count++] = worker->fence;
    }
    return count;
}

/* Waits on the host until the bytes are there or queued, then makes the stream wait for them. */
static noria_status arrive(noria_lease *lease, const noria_lease_options *options,
                           noria_error *err) {
    noria_runtime *rt = lease->rt;
    void *fences[MOST_WORKERS];
    noria_status status = noria_lease_advance(lease, err);
    if (status != NORIA_E_BUSY && (status != NORIA_OK || !uploads_in_flight(lease, fences)))
        return status;
    uint32_t component = lease->entries->weight->unit->component;
    pthread_mutex_unlock(&rt->lock);
    noria_stall *stall = noria_stall_begin(rt, lease->stream, component);
    pthread_mutex_lock(&rt->lock);
    if (status == NORIA_E_BUSY) status = wait_for(lease, options, err);
    size_t count = status == NORIA_OK ? uploads_in_flight(lease, fences) : 0;
    if (!count && !stall) return status;
    pthread_mutex_unlock(&rt->lock);
    for (size_t i = 0; i < count && status == NORIA_OK; i++)
        status = rt->ops.stream_wait(rt->device.self, lease->stream, fences[i], err);
    noria_stall_end(rt, stall, lease->stream);
    pthread_mutex_lock(&rt->lock);
    return status;
}

/* An edit of a lent page could be lost while the lender replaces it, so it gets its own first. */
static noria_status own_pages(noria_runtime *rt, const noria_weight *weight, noria_error *err) {
    const noria_block *block = &noria_top_slot(rt, weight->unit)->block;
    if (!block->segment->lent || !rt->lender) return NORIA_OK;
    char *start = (char *)block->segment->buffer + block->offset;
    uint64_t bytes = block->bytes;
    pthread_mutex_unlock(&rt->lock);
    noria_status status = noria_lender_copy(rt->lender, start, bytes, err);
    pthread_mutex_lock(&rt->lock);
    return status;
}

static noria_status acquire(noria_runtime *rt, const noria_request *requests, size_t count,
                            const noria_lease_options *options, noria_view *views,
                            noria_lease **out, noria_error *err) {
    NORIA_TRY(noria_check_device(rt, err));
    if (rt->lender) NORIA_TRY(noria_lender_check(rt->lender, err));
    noria_lease *lease;
    NORIA_TRY(
        noria_lease_begin(rt, requests, count, options->flags, noria_this_thread(), &lease, err));
    lease->stream = options->stream;
    if (!(options->flags & NORIA_LEASE_NOWAIT) && noria_survey_due(rt)) noria_survey(rt);
    noria_status status = arrive(lease, options, err);
    for (size_t i = 0; i < count && status == NORIA_OK; i++)
        if (lease->entries[i].write) status = own_pages(rt, lease->entries[i].weight, err);
    if (status != NORIA_OK) {
        noria_lease_end(lease, 0);
        return status;
    }
    noria_lease_grant(lease, views);
    rt->holders++;
    *out = lease;
    return NORIA_OK;
}

static void leave_and_warn(noria_runtime *rt, bool may_warn) {
    char message[sizeof rt->warning];
    bool warn = may_warn && rt->warning[0];
    if (warn) {
        memcpy(message, rt->warning, sizeof message);
        rt->warning[0] = 0;
    }
    pthread_mutex_unlock(&rt->lock);
    if (warn && rt->config.warn) rt->config.warn(rt->config.warn_context, message);
}

noria_status noria_lease_acquire(noria_runtime *rt, const noria_request *requests, size_t count,
                                 const noria_lease_options *options, noria_view *views,
                                 noria_lease **out, noria_error *err) {
    if (!requests || !views || !out || !count || count > UINT32_MAX)
        return noria_fail(err, NORIA_E_INVALID, "a lease needs requests, views and a place for it");
    noria_lease_options known = {0};
    if (options) NORIA_TRY(noria_struct_in(&known, sizeof known, options, err));
    noria_error cause;
    noria_status status = NORIA_OK;
    if (rt && rt->ops.stream_check && !noria_forked(&rt->fork_guard))
        status = rt->ops.stream_check(rt->device.self, known.stream, &cause);
    NORIA_TRY(noria_enter(rt, err));
    if (status == NORIA_OK) status = acquire(rt, requests, count, &known, views, out, &cause);
    if (status == NORIA_E_DEVICE) status = noria_report_device(rt, &cause);
    leave_and_warn(rt, status == NORIA_OK);
    return status == NORIA_OK ? NORIA_OK : noria_fail_as(err, &cause);
}

noria_status noria_lease_release(noria_lease *lease, noria_error *err) {
    if (!lease || noria_forked(&lease->rt->fork_guard)) return NORIA_OK;
    noria_runtime *rt = lease->rt;
    noria_error cause;
    uint64_t fence = 0;
    noria_status status = NORIA_OK;
    if (lease->needs_fence) status = noria_fence_release(rt, lease->stream, &fence, &cause);
    pthread_mutex_lock(&rt->lock);
    if (status == NORIA_E_DEVICE) status = noria_report_device(rt, &cause);
    for (size_t i = 0; i < lease->count && status == NORIA_OK; i++)
        status = noria_audit_release(rt, &lease->entries[i], &cause);
    noria_trace_lease(rt, lease, false, lease->granted_ns);
    noria_lease_end(lease, fence);
    noria_let_go(rt);
    return status == NORIA_OK ? NORIA_OK : noria_fail_as(err, &cause);
}

void noria_lease_detach(noria_lease *lease) {
    if (!lease || noria_forked(&lease->rt->fork_guard)) return;
    pthread_mutex_lock(&lease->rt->lock);
    lease->detached = true;
    pthread_cond_broadcast(&lease->rt->changed);
    pthread_mutex_unlock(&lease->rt->lock);
}

noria_status noria_lease_mark_written(noria_lease *lease, size_t index, noria_error *err) {
    if (!lease || index >= lease->count || lease->entries[index].by_rows)
        return noria_fail(err, NORIA_E_INVALID, "only a request for a whole weight can be written");
    noria_runtime *rt = lease->rt;
    noria_entry *entry = &lease->entries[index];
    NORIA_TRY(noria_enter(rt, err));
    if (entry->write) return noria_leave(rt, NORIA_OK);
    lease->needs_fence = true;
    start_writing(rt, entry);
    return noria_leave(rt, own_pages(rt, entry->weight, err));
}
