/* Copies a weight's bytes out without a lease: to the caller, to a mapping or to the spill file.
 * The work is done on the caller's thread, through small buffers that are gone when it returns. */
#include <stdlib.h>

#include "runtime/internal.h"

#define PIECE_BYTES (2 * NORIA_MIB)

struct noria_mapping {
    noria_runtime *rt; /* NULL for a mapping of the checkpoint, which needs nothing of ours */
    void *data;
    uint64_t bytes;
    uint64_t spill_offset;
};

/* Gives up the lock while bytes move. The caller holds the unit. */
static noria_status copy_out(noria_runtime *rt, noria_weight *weight, uint64_t offset,
                             uint64_t bytes, char *dst, noria_error *err) {
    uint64_t staging_bytes =
        noria_min(PIECE_BYTES, noria_round_up(2 * bytes, NORIA_PAGE) + NORIA_PAGE);
    char *staging = aligned_alloc(NORIA_PAGE, staging_bytes);
    if (!staging) return noria_fail_nomem(err);
    noria_job job = {0};
    for (uint64_t done = 0; done < bytes && !job.error.status; done += job.bytes) {
        job = (noria_job){.weight = weight,
                          .host = {.kind = AT_MEMORY, .memory = dst, .offset = done},
                          .staging = {.kind = AT_MEMORY, .memory = staging},
                          .staging_bytes = staging_bytes};
        noria_job_cut(rt, &job, offset + done, bytes - done);
        pthread_mutex_unlock(&rt->lock);
        noria_job_run(rt, &job);
        pthread_mutex_lock(&rt->lock);
        noria_job_settle(rt, &job);
    }
    free(staging);
    if (job.error.status) return noria_fail_as(err, &job.error);
    return rt->lender ? noria_lender_check(rt->lender, err) : NORIA_OK;
}

static noria_status copy_to_spill(noria_runtime *rt, noria_weight *weight, uint64_t spill_offset,
                                  noria_error *err) {
    uint64_t piece_bytes = noria_min(PIECE_BYTES, noria_round_up(weight->bytes, NORIA_PAGE));
    char *piece = aligned_alloc(NORIA_PAGE, piece_bytes);
    if (!piece) return noria_fail_nomem(err);
    noria_status status = NORIA_OK;
    for (uint64_t done = 0; done < weight->bytes && status == NORIA_OK; done += piece_bytes) {
        uint64_t bytes = noria_min(piece_bytes, weight->bytes - done);
        status = copy_out(rt, weight, done, bytes, piece, err);
        pthread_mutex_unlock(&rt->lock);
        if (status == NORIA_OK)
            status = noria_spill_write(rt->spill, spill_offset + done, bytes, piece, err);
        pthread_mutex_lock(&rt->lock);
        if (status == NORIA_OK) NORIA_COUNT(rt, weight->unit->component, bytes_spilled, bytes);
    }
    free(piece);
    return status;
}

noria_status noria_weight_spill(noria_runtime *rt, noria_weight *weight, noria_error *err) {
    uint64_t offset;
    NORIA_TRY(noria_spill_alloc(rt->spill, weight->bytes, &offset, err));
    noria_status status = copy_to_spill(rt, weight, offset, err);
    /* Another thread's edit may have given it a place in the spill file meanwhile. */
    if (status != NORIA_OK || weight->has_spill) {
        noria_spill_free(rt->spill, offset, weight->bytes);
    } else {
        weight->spill_offset = offset;
        weight->has_spill = true;
    }
    if (status == NORIA_OK) noria_weight_end_borrow(rt, weight, HOME_SPILL);
    return status;
}

/* Loads the unit where the plan keeps it. False if it is not kept, or there is no room. */
static bool load_to_keep(noria_runtime *rt, noria_unit *unit) {
    (void)noria_plan_update(rt);
    noria_tier tier = unit->plan;
    while (unit->move.to) noria_await(rt);
    if (tier == NORIA_TIER_DISK) return false;
    noria_slot *slot = &unit->slots[tier];
    if (!slot->block.segment && noria_place_gently(rt, unit, tier) == ROOM_DONE) {
        noria_move_load(rt, unit, tier, PRIORITY_NOW);
        unit->move.insistent = true;
        while (unit->move.to) noria_await(rt);
        if (noria_move_failed(rt, unit, MOVE_LOAD)) (void)noria_move_report(rt, MOVE_LOAD, NULL);
    }
    return slot->valid && !noria_in_window(rt, slot);
}

static noria_status adopt(noria_runtime *rt, noria_weight *weight, noria_error *err) {
    if (weight->home != HOME_MEMORY) return NORIA_OK;
    if (!weight->edited && load_to_keep(rt, weight->unit) && !weight->removed)
        noria_weight_set_edited(weight, true);
    NORIA_TRY(noria_check_device(rt, err));
    if (!weight->edited) return noria_weight_spill(rt, weight, err);
    noria_weight_end_borrow(rt, weight, HOME_NONE);
    return NORIA_OK;
}

/* Takes the lock, and holds the weight's unit until leave_weight(). */
static noria_status enter_weight(noria_runtime *rt, uint32_t id, noria_weight **weight,
                                 noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    noria_status status = noria_weight_find(rt, id, weight, err);
    if (status != NORIA_OK) return noria_leave(rt, status);
    (*weight)->unit->holds++;
    return NORIA_OK;
}

static noria_status leave_weight(noria_runtime *rt, noria_weight *weight, noria_status status) {
    noria_unit_unhold(rt, weight->unit);
    return noria_leave(rt, status);
}

noria_status noria_weight_adopt(noria_runtime *rt, uint32_t id, noria_error *err) {
    noria_weight *weight;
    NORIA_TRY(enter_weight(rt, id, &weight, err));
    return leave_weight(rt, weight, adopt(rt, weight, err));
}

static noria_status read_range(noria_runtime *rt, noria_weight *weight, uint64_t offset,
                               uint64_t bytes, void *dst, noria_error *err) {
    if (!dst || offset > weight->bytes || bytes > weight->bytes - offset ||
        offset % weight->served_size || bytes % weight->served_size)
        return noria_fail(err, NORIA_E_INVALID,
                          "read whole elements inside the %llu bytes of %s, into a buffer",
                          (unsigned long long)weight->bytes, weight->name);
    return copy_out(rt, weight, offset, bytes, dst, err);
}

noria_status noria_weight_read(noria_runtime *rt, uint32_t id, uint64_t offset, uint64_t bytes,
                               void *dst, noria_error *err) {
    noria_weight *weight;
    NORIA_TRY(enter_weight(rt, id, &weight, err));
    return leave_weight(rt, weight, read_range(rt, weight, offset, bytes, dst, err));
}

static noria_status map(noria_runtime *rt, noria_weight *weight, noria_mapping *mapping,
                        noria_error *err) {
    mapping->bytes = weight->bytes;
    const noria_extent *extent = weight->extents;
    if (noria_weight_in_checkpoint(weight) && weight->extent_count == 1 &&
        extent->offset % weight->align_bytes == 0)
        return noria_file_map(extent->file, extent->offset, weight->bytes, &mapping->data, err);
    NORIA_TRY(noria_spill_alloc(rt->spill, weight->bytes, &mapping->spill_offset, err));
    noria_status status = copy_to_spill(rt, weight, mapping->spill_offset, err);
    if (status == NORIA_OK)
        status =
            noria_spill_map(rt->spill, mapping->spill_offset, weight->bytes, &mapping->data, err);
    if (status != NORIA_OK) {
        noria_spill_free(rt->spill, mapping->spill_offset, weight->bytes);
        return status;
    }
    mapping->rt = rt;
    rt->holders++;
    return NORIA_OK;
}

noria_status noria_weight_map(noria_runtime *rt, uint32_t id, void **data, noria_mapping **out,
                              noria_error *err) {
    if (!data || !out) return noria_fail(err, NORIA_E_INVALID, "data or out is NULL");
    noria_weight *weight;
    NORIA_TRY(enter_weight(rt, id, &weight, err));
    noria_mapping *mapping = calloc(1, sizeof *mapping);
    noria_status status = mapping ? map(rt, weight, mapping, err) : noria_fail_nomem(err);
    if (status == NORIA_OK) {
        *data = mapping->data;
        *out = mapping;
    } else {
        free(mapping);
    }
    return leave_weight(rt, weight, status);
}

void noria_mapping_release(noria_mapping *mapping) {
    if (!mapping) return;
    noria_runtime *rt = mapping->rt;
    noria_unmap(mapping->data, mapping->bytes);
    if (rt && !noria_forked(&rt->fork_guard)) {
        noria_spill_free(rt->spill, mapping->spill_offset, mapping->bytes);
        noria_spill_trim(rt->spill);
        pthread_mutex_lock(&rt->lock);
        noria_let_go(rt);
    }
    free(mapping);
}
